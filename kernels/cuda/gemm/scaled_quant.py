"""Launches `scaled_quant`."""

import cupy
import numpy as np

import kernelgate

from ..runtime.gpu import ceil_div, next_power_of_two
from ..runtime.launch import gpu, launch
from ..runtime.type_names import type_name

_WARP = 32
_THREADS = 128
_MOST_THREADS = 1024
_SPREAD = 4  # blocks that share one of a few long groups


def _split(groups: int, group: int, in_a_byte: int) -> tuple[int, int, int, int]:
    """The values in a vector, the vectors that a thread holds, a group's threads and its blocks."""
    vector = 16 if group % 16 == 0 else in_a_byte
    is_tiny = groups * group <= 4 * _THREADS * gpu().multiprocessors
    if vector == 16 and group <= 4 * _WARP and is_tiny:
        vector = 4  # idle multiprocessors take some of each thread's work
    if (held := ceil_div(group, vector * _WARP)) <= 2:
        return vector, held, next_power_of_two(ceil_div(group, vector * held)), 1
    vector, is_spread = min(vector, 8), 2 * _SPREAD * groups <= gpu().multiprocessors
    for held in (_SPREAD,) if is_spread else (2, 4):
        threads = _WARP * max(ceil_div(group, vector * held * _WARP), 2)
        if threads <= _MOST_THREADS:
            return vector, held, threads, _SPREAD if is_spread else 1
    return vector, 0, _MOST_THREADS, 1


@kernelgate.kernel("scaled_quant", arrays="cupy", batch_invariant=True)
def scaled_quant(
    x: cupy.ndarray,
    a: cupy.ndarray,
    scale: cupy.ndarray,
    global_scale: cupy.ndarray | None = None,
    *,
    format: str,
    group: int,
    rule: str | None = None,
) -> None:
    if not x.size:
        return
    groups = x.size // group
    vector, held, lanes, blocks = _split(groups, group, 2 if format.endswith("fp4") else 1)
    threads = _THREADS if lanes <= _WARP else lanes
    split = f"{vector}, {held}, {lanes if lanes <= _WARP else 0}, {blocks > 1:d}"
    name = f"scaled_quant<{type_name(x.dtype)}, {format.upper()}, {split}>"
    settings = np.int64(groups), group, int(rule == "ceil")
    grid, tensors = (ceil_div(groups, threads // lanes), blocks), (x, global_scale, a, scale)
    launch("gemm/scaled_quant.cu", name, grid, threads, *tensors, *settings)
