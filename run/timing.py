"""Times a kernel in the worker, over enough copies of its weights to overflow the cache."""

import math

from kernelgate.decorator import Kernel
from kernelgate.run.arrays import Library
from kernelgate.run.buffers import NAN_POISON
from kernelgate.run.launch import Launch, Weights
from kernelgate.run.messages import Job, Outcome, Timing

_CACHE_FILLS = 3
_MOST_COPIES = 64  # so weights under 1/64 of the cache stay in it
_FEWEST_CALLS = 16
_SAMPLES = 15
_SECONDS_OF_SAMPLES = 1.0  # a slow kernel stops after this long, with three samples at least


def run_timed(kernel: Kernel, library: Library, job: Job) -> Outcome:
    weight_bytes = sum(tiled.nbytes for name, tiled in job.inputs.items() if name not in job.batch)
    needed = math.ceil(_CACHE_FILLS * library.cache_bytes() / weight_bytes) if weight_bytes else 1
    copies = [Weights(kernel, library, job) for _ in range(min(needed, _MOST_COPIES))]
    launch = Launch(kernel, library, job, copies[0])
    callers = [launch.caller(weights) for weights in copies]
    callers *= math.ceil(_FEWEST_CALLS / len(callers))
    result = None

    def calls() -> None:
        nonlocal result
        for caller in callers:
            result = caller()

    launch.poison(NAN_POISON)
    launch.run()  # compiles
    method, stopwatch = library.stopwatch(calls)
    launch.poison(NAN_POISON)  # so the outputs that are judged come from the timed calls
    library.synchronize()
    samples: list[float] = []
    while len(samples) < (_SAMPLES if sum(samples) < _SECONDS_OF_SAMPLES else 3):
        samples.append(stopwatch())
    timing = Timing(method, len(copies), [sample / len(callers) for sample in samples])
    return Outcome(outputs=[launch.collect(result)], timing=timing)
