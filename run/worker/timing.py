"""The worker's side of `gate bench`.

A kernel is timed by several requests, so that the samples of rivals can alternate: `Probe`,
`BeginTiming`, any number of `TakeSample`, and `EndTiming`.
"""

import math
from collections.abc import Sequence
from functools import partial

from kernelgate.decorator import Kernel
from kernelgate.errors import Unsupported
from kernelgate.layout_changes import UntimedSteps

from ..job import Job
from ..protocol import (
    BeginTiming,
    EndTiming,
    Outcome,
    Outputs,
    Probe,
    TakeSample,
    TimeDevice,
    Timing,
    TimingRequest,
)
from .arrays import on_gpu, open_library
from .buffers import NAN_POISON
from .call import Launch, Resident
from .ceilings import time_device
from .execute import Announce, execute
from .guards.streams import launch_on_busy_stream
from .guards.trial import Trial
from .stopwatches import Stopwatches

_CACHE_FILLS = 3
_MOST_COPIES = 64  # so weights under 1/64 of the cache stay in it
_FEWEST_CACHE_FILLS = 1 / 8  # copies that reach less are as much in the cache as one is
_MOST_COPIED_BYTES = 4 << 30
_BYTES_BETWEEN_RELEASES = 1 << 28  # of the cases' tensors


class Timer:
    """Answers the timing requests for the kernels of one process."""

    def __init__(self, kernels: Sequence[Kernel]) -> None:
        self._kernels = kernels
        self._begun: dict[int, _TimedCalls] = {}  # by kernel
        self._unreleased_bytes = 0

    def answer(self, request: TimingRequest, announce: Announce) -> Outcome:
        outcome = self._outcome(request, announce)
        if isinstance(request, Probe | BeginTiming):
            self._unreleased_bytes += request.job.moved_bytes
        if isinstance(request, Probe | EndTiming) and not (outcome.verdict or self._begun):
            self._release(request.job.kernel if isinstance(request, Probe) else request.kernel)
        return outcome

    def _release(self, index: int) -> None:
        """The rivals' processes need the memory that lies idle in this one's pool."""
        library = open_library(self._kernels[index].arrays)
        if library.ON_GPU and self._unreleased_bytes > _BYTES_BETWEEN_RELEASES:
            on_gpu(library).free_bytes()
            self._unreleased_bytes = 0

    def _outcome(self, request: TimingRequest, announce: Announce) -> Outcome:
        match request:
            case Probe(job):
                return execute(self._kernels[job.kernel], job, announce, _probe)
            case BeginTiming(job, capture):
                begin = partial(self._begin, capture)
                return execute(self._kernels[job.kernel], job, announce, begin)
            case TimeDevice(index):
                return time_device(self._kernels[index].arrays, request)
            case TakeSample(index) | EndTiming(index) if index in self._begun:
                is_end = isinstance(request, EndTiming)
                calls = self._begun.pop(index) if is_end else self._begun[index]
                step = calls.end if is_end else calls.sample
                return execute(self._kernels[index], calls.job, announce, lambda _: step())
        return Outcome("skip", ["another kernel of its file ended the process during the timing"])

    def _begin(self, capture: bool, trial: Trial) -> Outcome:
        self._begun[trial.job.kernel] = _TimedCalls(trial, capture)
        return Outcome()


def _probe(trial: Trial) -> Outcome:
    """Work on another stream, which a capture would silently leave out, spoils these outputs."""
    if not (trial.library.ON_GPU and launch_on_busy_stream(trial)):
        raise Unsupported("the call does not just queue work on a GPU")
    return trial.outcome()


def _copies_of_weights(job: Job, cache_bytes: int) -> tuple[int, bool]:
    """How many overflow the cache, and whether all tensors fit there even so."""
    weight_bytes = sum(t.nbytes for name, t in job.inputs.items() if job.is_resident(name))
    read = min(weight_bytes, job.moved_bytes)  # unused pages and experts do not fill the cache
    copies = 1
    if _MOST_COPIES * read >= _FEWEST_CACHE_FILLS * cache_bytes:
        needed = math.ceil(_CACHE_FILLS * cache_bytes / read)
        copies = min(needed, _MOST_COPIES, 1 + _MOST_COPIED_BYTES // weight_bytes)
    return copies, job.moved_bytes + (copies - 1) * read <= cache_bytes


class _TimedCalls:
    """Calls over enough copies of the weights to overflow the cache."""

    def __init__(self, trial: Trial, capture: bool) -> None:
        kernel, library, job = trial.kernel, trial.library, trial.job
        copies, self._in_cache = _copies_of_weights(job, library.cache_bytes())
        self.job, self._library = job, library
        self._copies = [Resident(kernel, library, job, watched=not n) for n in range(copies)]
        self._launch = launch = Launch(kernel, library, job, self._copies[0])
        self._untimed = UntimedSteps()
        launch.poison(NAN_POISON)
        library.synchronize()
        calls = [partial(self._untimed.call, launch.caller(weights)) for weights in self._copies]
        calls[0]()  # what it keeps must not lie in memory that a rival's graph uses
        self._stopwatches = Stopwatches(library, calls, capture)
        self._samples: list[tuple[float, float]] = []

    def sample(self) -> Outcome:
        if self._launch.updated:  # else its values would drift from sample to sample
            self._launch.restore()
            self._library.synchronize()
        self._samples.append(self._stopwatches.sample())
        return Outcome(timing=self._timing())

    def end(self) -> Outcome:
        outputs = self._last_outputs()
        return Outcome(
            lines=["right at first, but not in the timed calls"],  # shown only if these fail
            outputs=outputs,
            circumstances=["in a chain of calls", "after an unrelated kernel"][: len(outputs)],
            timing=self._timing(),
        )

    def _last_outputs(self) -> list[Outputs]:
        launch, outputs = self._launch, []
        if launch.updated:  # each timed call went on from the last one's state, so one more counts
            launch.restore()
            launch.poison(NAN_POISON)
            return [launch.run()]
        for series in self._stopwatches.series:
            launch.poison(NAN_POISON)
            self._library.synchronize()
            series.seconds()
            outputs.append(launch.collect(series.result))
        return outputs

    def _timing(self) -> Timing:
        spaced, chained = zip(*self._samples, strict=True)
        return Timing(
            self._stopwatches.method,
            spaced,
            self.job.moved_bytes,
            len(self._copies),
            self._in_cache,
            chained,
            has_untimed_steps=bool(self._untimed.results),
        )
