"""The causal convolution. conv1d.cu describes the method."""

import struct

import cupy

import kernelgate

from ..runtime.gpu import ceil_div
from ..runtime.launch import gpu, launch
from ..runtime.type_names import type_name

_THREADS = 128
_DRAFTED = 4  # tokens a sequence, up to which a batch is decoding
_MOST_DRAFTS = 32  # in such a batch, since they may all be one thread's
_MOST_DECODED = 1 << 22  # channels, whose blocks fit a grid's second axis
_VECTOR_BYTES = 8
_LONGEST_RUN = 32  # each run reads W - 1 rows that are not its own
_THREADS_WANTED = 768  # on each multiprocessor, before runs grow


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
    has_vectors = 2 <= width <= 4 and channels % vector == 0
    across = channels // vector if has_vectors else channels
    threads = min(_THREADS, 32 * ceil_div(across, 32))
    run = min(ceil_div(tokens * across, gpu().multiprocessors * _THREADS_WANTED), _LONGEST_RUN)
    element, blocks = type_name(x.dtype), ceil_div(across, threads)
    name = f"convolve_vectors<{element}, {width}>" if has_vectors else f"convolve_any<{element}>"
    grid = ceil_div(tokens, run) * blocks, 1
    is_decoding = tokens <= min(_DRAFTED * slots.size, slots.size + _MOST_DRAFTS)
    if has_vectors and is_decoding and channels <= _MOST_DECODED:
        ahead = 1 if tokens <= slots.size else _DRAFTED
        across *= 2  # its vectors are half as wide
        # Starting a block takes time, which counts once every multiprocessor has one.
        is_crowded = slots.size * across > _THREADS * gpu().multiprocessors
        threads = min(2 * _THREADS if is_crowded else _THREADS, 32 * ceil_div(across, 32))
        name = f"convolve_sequences<{element}, {width}, {ahead}>"
        grid = slots.size, ceil_div(across, threads)
    pointers = (0 if a is None else a.data.ptr for a in (x, weight, bias, offsets, slots, state, y))
    sizes = tokens, slots.size, channels, width, run, silu
    arguments = struct.pack("7Q6i", *pointers, *sizes)
    launch("recurrent/conv1d.cu", name, grid, threads, arguments)
