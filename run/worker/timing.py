"""The worker's side of `gate bench`.

A kernel is timed in steps, so that the samples of rivals can alternate:

    "probe"             one launch on a busy stream; it passes if a graph can hold the whole call
    "capture", "begin"  get ready, with a graph or without
    "sample"            any number of times
    "end"               gives the samples, and the outputs of the timed calls

The steps "copy" and "empty" time the device itself.
"""

import math
import time
from collections.abc import Callable, Generator
from typing import Any

from kernelgate.errors import Unsupported

from ..job import TimingStep
from ..protocol import Outcome, Timing
from .arrays import Library, on_gpu
from .arrays import numpy as host_library
from .buffers import NAN_POISON
from .call import Launch, Weights
from .guards.streams import launch_on_busy_stream
from .guards.trial import Trial

_CACHE_FILLS = 3
_MOST_COPIES = 64  # so weights under 1/64 of the cache stay in it
_SAMPLE_CALLS = 16  # to hide what starting a sample costs
_SAMPLE_SECONDS = 0.01  # so does this much work; a slow kernel on the host stops there
_EMPTY_LAUNCHES = 64
_DEVICE_SAMPLES = 5

_Steps = Generator[Outcome, TimingStep | None, None]
_begun: dict[int, _Steps] = {}  # by kernel


def run_timed(trial: Trial) -> Outcome:
    step, index = trial.job.timed, trial.job.kernel
    if step == "copy":
        return _copy(trial.library)
    if step == "empty":
        return _empty(trial.library)
    if step == "probe":
        return _probe(trial)
    if step in ("capture", "begin"):
        _begun[index] = _steps(trial)
        return next(_begun[index])
    if index not in _begun:
        raise Unsupported("another kernel of its file ended the process during the timing")
    return (_begun.pop(index) if step == "end" else _begun[index]).send(step)


def _probe(trial: Trial) -> Outcome:
    """Work on another stream, which a capture would silently leave out, spoils these outputs."""
    if not (trial.library.ON_GPU and launch_on_busy_stream(trial)):
        raise Unsupported("the call does not just queue work on a GPU")
    return trial.outcome()


def _steps(trial: Trial) -> _Steps:
    """Times calls over enough copies of the weights to overflow the cache."""
    kernel, library, job = trial.kernel, trial.library, trial.job
    weight_bytes = sum(tiled.nbytes for name, tiled in job.inputs.items() if name not in job.batch)
    needed = math.ceil(_CACHE_FILLS * library.cache_bytes() / weight_bytes) if weight_bytes else 1
    copies = [Weights(kernel, library, job) for _ in range(min(needed, _MOST_COPIES))]
    launch = Launch(kernel, library, job, copies[0])
    callers = [launch.caller(weights) for weights in copies]
    launch.poison(NAN_POISON)
    start = time.perf_counter()
    launch.call()
    enough = math.inf if library.ON_GPU else _SAMPLE_SECONDS / (time.perf_counter() - start)
    callers *= math.ceil(min(_SAMPLE_CALLS, enough) / len(callers))
    result: Any = None

    def calls() -> None:
        nonlocal result
        for caller in callers:
            result = caller()

    method, stopwatch = library.stopwatch(calls, capture=job.timed == "capture")
    launch.poison(NAN_POISON)  # so the last outputs come from the timed calls
    library.synchronize()

    samples = []
    while (yield Outcome()) == "sample":
        samples.append(stopwatch() / len(callers))
    moved = sum(tiled.nbytes for tiled in job.inputs.values())
    moved += sum(layout.nbytes for layout in job.outputs.values())
    in_cache = moved + (len(copies) - 1) * weight_bytes <= library.cache_bytes()
    timing = Timing(method, samples, moved, len(copies), in_cache)
    remark = "right at first, but not in the timed calls"  # shown only if these outputs fail
    yield Outcome(lines=[remark], outputs=[launch.collect(result)], timing=timing)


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
