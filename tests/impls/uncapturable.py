"""Right kernels that keep a GPU busy for one time, most of them in ways that no graph can hold."""

import cupy

import kernelgate
from kernelgate.run.worker.arrays.cupy import stall

CYCLES = 400_000
PRIVATE = cupy.cuda.Stream(non_blocking=True)


def slow_softmax(x):
    stall(CYCLES)
    powers = cupy.exp(x - x.max(1, keepdims=True))
    return powers / powers.sum(1, keepdims=True)


softmax = kernelgate.kernel("softmax", arrays="cupy")


@softmax
def plain(x):
    return slow_softmax(x)


@softmax
def reads_back(x):
    return cupy.asarray(slow_softmax(x).get())


@softmax
def on_the_default_stream(x):
    with cupy.cuda.Stream.null:
        return slow_softmax(x)


@softmax
def on_its_own_stream(x, y):
    with PRIVATE:
        y[:] = slow_softmax(x)


@softmax
def half_on_the_default_stream(x):
    return on_the_default_stream(x).copy()
