"""The worker's side of `gate bench`.

A kernel is timed by several requests, so that the samples of rivals can alternate: `Probe`,
`BeginTiming`, any number of `TakeSample`, and `EndTiming`.
"""

import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from kernelgate.decorator import Kernel
from kernelgate.errors import Unsupported

from ..protocol import (
    BeginTiming,
    EndTiming,
    Outcome,
    Probe,
    TakeSample,
    TimeDevice,
    Timing,
    TimingRequest,
)
from .arrays import Library, on_gpu, open_library
from .arrays import numpy as host_library
from .buffers import NAN_POISON
from .call import Launch, Resident
from .execute import Announce, execute
from .guards.streams import launch_on_busy_stream
from .guards.trial import Trial

_CACHE_FILLS = 3
_MOST_COPIES = 64  # so weights under 1/64 of the cache stay in it
_MOST_COPIED_BYTES = 4 << 30
_SAMPLE_CALLS = 16  # to hide what starting a sample costs
_SAMPLE_SECONDS = 0.01  # so does this much work; a slow kernel on the host stops there
_EMPTY_LAUNCHES = 64
_DEVICE_SAMPLES = 5


class Timer:
    """Answers the timing requests for the kernels of one process."""

    def __init__(self, kernels: Sequence[Kernel]) -> None:
        self._kernels = kernels
        self._begun: dict[int, _TimedCalls] = {}  # by kernel

    def answer(self, request: TimingRequest, announce: Announce) -> Outcome:
        match request:
            case Probe(job):
                return execute(self._kernels[job.kernel], job, announce, _probe)
            case BeginTiming(job, capture):
                begin = partial(self._begin, capture)
                return execute(self._kernels[job.kernel], job, announce, begin)
            case TimeDevice(index, work):
                return _time_device(open_library(self._kernels[index].arrays), work)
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


class _TimedCalls:
    """Calls over enough copies of the weights to overflow the cache."""

    def __init__(self, trial: Trial, capture: bool) -> None:
        kernel, library, job = trial.kernel, trial.library, trial.job
        cache_bytes = library.cache_bytes()
        weight_bytes = sum(t.nbytes for name, t in job.inputs.items() if job.is_resident(name))
        self._moved = job.moved_bytes
        read = min(weight_bytes, self._moved)  # unused pages and experts do not fill the cache
        needed = math.ceil(_CACHE_FILLS * cache_bytes / read) if read else 1
        copies = min(needed, _MOST_COPIES, 1 + _MOST_COPIED_BYTES // (weight_bytes or 1))
        self.job, self._library = job, library
        self._copies = [Resident(kernel, library, job) for _ in range(copies)]
        self._in_cache = self._moved + (copies - 1) * read <= cache_bytes

        self._launch = launch = Launch(kernel, library, job, self._copies[0])
        callers = [launch.caller(weights) for weights in self._copies]
        launch.poison(NAN_POISON)
        start = time.perf_counter()
        launch.call()
        enough = math.inf if library.ON_GPU else _SAMPLE_SECONDS / (time.perf_counter() - start)
        callers *= math.ceil(min(_SAMPLE_CALLS, enough) / len(callers))
        # Not an attribute: a cycle through `self` would keep the GPU's memory until a collection.
        returned: list[Any] = [None]

        def calls() -> None:
            for caller in callers:
                returned[0] = caller()

        self._method, self._stopwatch = library.stopwatch(calls, capture=capture)
        self._returned, self._calls = returned, len(callers)
        self._samples: list[float] = []
        launch.poison(NAN_POISON)  # so the last outputs come from the timed calls
        library.synchronize()

    def sample(self) -> Outcome:
        if self._launch.updated:  # else its values would drift from sample to sample
            self._launch.restore()
            self._library.synchronize()
        self._samples.append(self._stopwatch() / self._calls)
        return Outcome()

    def end(self) -> Outcome:
        timing = Timing(self._method, self._samples, self._moved, len(self._copies), self._in_cache)
        remark = "right at first, but not in the timed calls"  # shown only if these outputs fail
        launch = self._launch
        if (
            launch.updated
        ):  # each timed call went on from the last one's state, so one more is judged
            launch.poison(NAN_POISON)
        outputs = launch.run() if launch.updated else launch.collect(self._returned[0])
        return Outcome(lines=[remark], outputs=[outputs], timing=timing)


def _time_device(library: Library, work: str) -> Outcome:
    try:
        return _copy(library) if work == "copy" else _empty(library)
    except Exception as error:  # the device's limits are a remark, and no kernel's verdict
        return Outcome("skip", [str(error)])


def _copy(library: Library) -> Outcome:
    """A large copy.

    By the wall clock: inside a graph, a driver may copy by other and slower means.
    """
    if library.IMMUTABLE:
        raise Unsupported("its buffers are not on its device")
    cache_fills, times = (16, 8) if library.ON_GPU else (4, 1)
    source, target = (library.empty(cache_fills * library.cache_bytes()) for _ in range(2))
    library.fill(source, 1)

    def copies() -> None:
        for _ in range(times):
            target[:] = source
        library.synchronize()

    copies()
    return _sampled(*host_library.stopwatch(copies), calls=times, moved=2 * len(source))


def _empty(library: Library) -> Outcome:
    """The seconds from one launch to the next, of a kernel that does nothing."""
    if not library.ON_GPU:
        raise Unsupported("only a GPU has launches")

    def launches() -> None:
        for _ in range(_EMPTY_LAUNCHES):
            on_gpu(library).stall(0)

    return _sampled(*library.stopwatch(launches), calls=_EMPTY_LAUNCHES, moved=0)


def _sampled(method: str, stopwatch: Callable[[], float], calls: int, moved: int) -> Outcome:
    samples = [stopwatch() / calls for _ in range(_DEVICE_SAMPLES)]
    return Outcome(timing=Timing(method, samples, moved))
