"""The worker's side of `gate bench`.

A kernel is timed in steps, so that the samples of rivals can alternate: "begin", any number of
"sample", and "end", which gives the outputs of the timed calls. The steps "copy" and "empty" time
the device itself.
"""

import math
from collections.abc import Callable, Generator
from typing import Any

from kernelgate.decorator import Kernel
from kernelgate.errors import Unsupported
from kernelgate.run.arrays import Library, on_gpu
from kernelgate.run.arrays import numpy as host_library
from kernelgate.run.buffers import NAN_POISON
from kernelgate.run.launch import Launch, Weights
from kernelgate.run.messages import Job, Outcome, Timing, TimingStep

_CACHE_FILLS = 3
_MOST_COPIES = 64  # so weights under 1/64 of the cache stay in it
_FEWEST_CALLS = 16
_FEWEST_SAMPLES = 3
_SECONDS_OF_SAMPLES = 0.25  # after this long, a slow kernel sits out the remaining rounds
_EMPTY_LAUNCHES = 64
_DEVICE_SAMPLES = 5

_Steps = Generator[Outcome, TimingStep | None, None]
_begun: dict[int, _Steps] = {}  # by kernel


def run_timed(kernel: Kernel, library: Library, job: Job) -> Outcome:
    if job.timed == "copy":
        return _copy(library)
    if job.timed == "empty":
        return _empty(library)
    if job.timed == "begin":
        _begun[job.kernel] = _steps(kernel, library, job)
        return next(_begun[job.kernel])
    if job.kernel not in _begun:
        raise Unsupported("another kernel of its file ended the process during the timing")
    steps = _begun.pop(job.kernel) if job.timed == "end" else _begun[job.kernel]
    return steps.send(job.timed)


def _steps(kernel: Kernel, library: Library, job: Job) -> _Steps:
    """Times calls over enough copies of the weights to overflow the cache."""
    weight_bytes = sum(tiled.nbytes for name, tiled in job.inputs.items() if name not in job.batch)
    needed = math.ceil(_CACHE_FILLS * library.cache_bytes() / weight_bytes) if weight_bytes else 1
    copies = [Weights(kernel, library, job) for _ in range(min(needed, _MOST_COPIES))]
    launch = Launch(kernel, library, job, copies[0])
    callers = [launch.caller(weights) for weights in copies]
    callers *= math.ceil(_FEWEST_CALLS / len(callers))
    result: Any = None

    def calls() -> None:
        nonlocal result
        for caller in callers:
            result = caller()

    launch.poison(NAN_POISON)
    first = launch.run()
    method, stopwatch = library.stopwatch(calls)
    launch.poison(NAN_POISON)  # so the last outputs come from the timed calls
    library.synchronize()

    samples: list[float] = []
    step = yield Outcome(outputs=[first])
    while step == "sample":
        if len(samples) < _FEWEST_SAMPLES or sum(samples) < _SECONDS_OF_SAMPLES:
            samples.append(stopwatch())
        step = yield Outcome()
    timing = Timing(method, len(copies), [sample / len(callers) for sample in samples])
    yield Outcome(outputs=[launch.collect(result)], timing=timing)


def _copy(library: Library) -> Outcome:
    """The seconds that a large copy takes for each byte that it reads or writes.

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
    return _sampled(*host_library.stopwatch(copies), units=times * 2 * len(source))


def _empty(library: Library) -> Outcome:
    """The seconds from one launch to the next, of a kernel that does nothing."""
    if not library.ON_GPU:
        raise Unsupported("only a GPU has launches")

    def launches() -> None:
        for _ in range(_EMPTY_LAUNCHES):
            on_gpu(library).stall(0)

    return _sampled(*library.stopwatch(launches), units=_EMPTY_LAUNCHES)


def _sampled(method: str, stopwatch: Callable[[], float], units: int) -> Outcome:
    return Outcome(timing=Timing(method, 1, [stopwatch() / units for _ in range(_DEVICE_SAMPLES)]))
