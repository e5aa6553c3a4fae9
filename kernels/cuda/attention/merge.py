"""Launches `merge_attention`, which also joins the splits of the other attention kernels."""

import cupy

import kernelgate

from ..runtime.gpu import ceil_div
from ..runtime.launch import gpu, launch
from ..runtime.schedule import excluding_more
from ..runtime.type_names import type_name

_MOST_SHARERS = 32


@kernelgate.kernel("merge_attention", arrays="cupy")
def merge_attention(
    parts: cupy.ndarray, part_lse: cupy.ndarray, out: cupy.ndarray, lse: cupy.ndarray | None = None
) -> None:
    merge_splits(parts, part_lse, out, lse, overlap=False)


def merge_splits(
    parts: cupy.ndarray,
    part_lse: cupy.ndarray,
    out: cupy.ndarray,
    lse: cupy.ndarray | None,
    overlap: bool = True,
) -> None:
    if not out.size:
        return
    count, width = len(parts), out.shape[-1]
    vector = 1 if width * out.itemsize % 16 else 16 // out.itemsize
    rows, vectors = out.size // width, width // vector
    at_once, sharers = _shares(count, rows * vectors)
    across = (128 if sharers < 16 else 256) // sharers
    shift = (min(vectors, across) - 1).bit_length()
    grid = ceil_div(rows, across >> shift), ceil_div(vectors, 1 << shift)
    if rows >= 2**31 or grid[1] >= 2**16:
        raise kernelgate.Unsupported("2^31 heads in one tensor, or a head of 2^19 elements")
    name = f"merge<{type_name(out.dtype)}, {vector}, {at_once}, {sharers}, {across}>"
    shared = sharers * (across + 1) * (4 * vector + 8) * (sharers > 1)
    if overlap and gpu().arch >= 90:
        even_share = ceil_div(grid[0] * grid[1], gpu().multiprocessors)
        shared = max(shared, excluding_more(gpu(), even_share))
    block = "attention/merge.cu", name, grid, across * sharers
    arguments = parts, part_lse, out, lse, rows, vectors, count, shift
    launch(*block, *arguments, shared_bytes=shared, overlap=overlap)


def _shares(count: int, vectors: int) -> tuple[int, int]:
    """The parts that a thread loads together, and the threads that share a vector's parts."""
    if count == 2:
        return 2, 1
    sharers, room = 1, 1024 * gpu().multiprocessors
    while sharers < _MOST_SHARERS and 4 * sharers < count and vectors * sharers < room:
        sharers *= 2
    return 4 if 4 * sharers >= count else 8, sharers
