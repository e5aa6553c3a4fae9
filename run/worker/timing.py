"""The worker's side of `gate bench`.

A kernel is timed by several requests, so that the samples of rivals can alternate: `Probe`,
`BeginTiming`, any number of `TakeSample`, and `EndTiming`.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from kernelgate.decorator import Kernel
from kernelgate.errors import Unsupported
from kernelgate.layout_changes import UntimedSteps

from ..job import Job
from ..protocol import (
    BeginTiming,
    EndTiming,
    NextLaunch,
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


def _weight_bytes(job: Job) -> tuple[int, int]:
    """All of them, and those that a call reads: unused pages and experts do not fill the cache."""
    held = sum(t.nbytes for name, t in job.inputs.items() if job.is_resident(name))
    return held, min(held, job.moved_bytes)


def _copies_to_overflow(job: Job, cache_bytes: int) -> int:
    held, read = _weight_bytes(job)
    if _MOST_COPIES * read < _FEWEST_CACHE_FILLS * cache_bytes:
        return 1
    needed = math.ceil(_CACHE_FILLS * cache_bytes / read)
    return min(needed, _MOST_COPIES, 1 + _MOST_COPIED_BYTES // held)


class _TimedCalls:
    """Calls over enough copies of the weights to overflow the cache."""

    def __init__(self, trial: Trial, capture: bool) -> None:
        kernel, library, job = trial.kernel, trial.library, trial.job
        self.job, self._library, self._has_plan = job, library, bool(kernel.plan)
        self._restart_deadline = partial(trial.announce, NextLaunch())
        self._copies: list[Resident] = []
        for _ in range(_copies_to_overflow(job, library.cache_bytes())):
            self._restart_deadline()
            self._copies.append(Resident(kernel, library, job, watched=not self._copies))
        self._launch = launch = Launch(kernel, library, job, self._copies[0])
        self._untimed = UntimedSteps(
            [one.arguments[name] for one in self._copies for name in (*one.buffers, *one.prepared)]
        )
        launch.poison(NAN_POISON)
        library.synchronize()
        calls = [partial(self._untimed.call, launch.caller(weights)) for weights in self._copies]
        # Before any graph, since what a first call keeps must not lie in memory that one uses.
        for call in calls:
            self._restart_deadline()
            call()
            if not self._untimed.read_weights:
                break
        self._stopwatches = Stopwatches(library, calls, capture, self._restart_deadline)
        self._samples: list[tuple[float, float]] = []

    def sample(self) -> Outcome:
        if self._launch.updated:  # else its values would drift from sample to sample
            self._launch.restore()
            self._library.synchronize()
        self._samples.append(self._stopwatches.sample(self._restart_deadline))
        return Outcome(timing=self._timing())

    def end(self) -> Outcome:
        outputs = self._last_outputs()
        remarks = ["right at first, but not in the timed calls"]  # shown only if these fail
        if self._untimed.are_taken:
            remarks.append("an untimed step runs only once, so it must not write or give an output")
        return Outcome(
            lines=remarks,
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
            self._restart_deadline()
            launch.poison(NAN_POISON)
            if self._untimed.are_taken and not self._library.IMMUTABLE:
                self._poison_returned(series.result)
            self._library.synchronize()
            series.seconds()
            outputs.append(launch.collect(series.result))
        return outputs

    def _poison_returned(self, result: Any) -> None:
        """An output that an untimed step gave would still be right, whatever the timed calls do."""
        outputs = self._launch.collect_on_device(result)
        for name in self._launch.returned:
            self._library.fill(outputs[name], NAN_POISON)

    def _timing(self) -> Timing:
        spaced, chained = zip(*self._samples, strict=True)
        copies, moved = self._stopwatches.copies, self.job.moved_bytes
        in_cache = moved + (copies - 1) * _weight_bytes(self.job)[1] <= self._library.cache_bytes()
        has_steps = self._untimed.are_taken or self._has_plan
        return Timing(self._stopwatches.method, spaced, moved, copies, in_cache, chained, has_steps)
