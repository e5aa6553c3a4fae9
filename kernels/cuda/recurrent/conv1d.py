"""The causal convolution. conv1d.cu describes the method."""

import struct

import cupy
import numpy as np

import kernelgate

from ..runtime.gpu import ceil_div
from ..runtime.launch import gpu, launch
from ..runtime.type_names import TYPE_NAMES

_THREADS = 128
_VECTOR_BYTES = 8
_LONGEST_RUN = 32  # each run reads W - 1 rows that are not its own
_THREADS_WANTED = 1024  # on each multiprocessor, before runs grow


@kernelgate.kernel("causal_conv1d", arrays="cupy", batch_invariant=True)
def causal_conv1d(
    x: cupy.ndarray,
    weight: cupy.ndarray,
    offsets: cupy.ndarray,
    slots: cupy.ndarray,
    state: cupy.ndarray,
    y: cupy.ndarray,
    bias: cupy.ndarray | None = None,
    *,
    silu: bool,
) -> None:
    (tokens, channels), width, vector = x.shape, weight.shape[1], _VECTOR_BYTES // x.itemsize
    if not (x.size and slots.size):
        return
    name, across = f"convolve_any<{TYPE_NAMES[x.dtype.name]}>", channels
    if 2 <= width <= 4 and channels % vector == 0:
        name, across = f"convolve_vectors<{TYPE_NAMES[x.dtype.name]}, {width}>", channels // vector
    threads = min(_THREADS, 32 * ceil_div(across, 32))
    run = min(ceil_div(tokens * across, gpu().multiprocessors * _THREADS_WANTED), _LONGEST_RUN)
    pointers = (0 if a is None else a.data.ptr for a in (x, weight, bias, offsets, slots, state, y))
    sizes = tokens, slots.size, channels, width, run, silu
    grid = ceil_div(tokens, run) * ceil_div(across, threads)
    arguments = np.void(struct.pack("7Q6i", *pointers, *sizes))
    launch("recurrent/conv1d.cu", name, grid, threads, arguments, overlap=True)
