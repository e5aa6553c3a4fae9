"""Launches `merge_attention`, which also joins the splits of the other attention kernels."""

import cupy
import numpy as np

import kernelgate

from ..runtime.gpu import ceil_div
from ..runtime.launch import gpu, launch
from ..runtime.radix import radix
from ..runtime.type_names import TYPE_NAMES

_THREADS = 128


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
    threads, sharing = out.size // vector, 0
    room = 256 * gpu().multiprocessors
    # Threads of one warp share cheaply. More warps join only to save a round of loads.
    while (
        sharing < 4 and (2 if sharing < 2 else 8) << sharing < count and threads << sharing < room
    ):
        sharing += 1
    at_once = 2 if count <= 2 << sharing else 8  # parts that a thread loads together
    name = f"merge<{TYPE_NAMES[out.dtype.name]}, {vector}, {at_once}, {int(count == 2)}>"
    sizes = count, sharing, np.int64(out.size // width), radix(width // vector)
    grid, tensors = ceil_div(threads << sharing, _THREADS), (parts, part_lse, out, lse)
    launch("attention/merge.cu", name, grid, _THREADS, *tensors, *sizes, overlap=overlap)
