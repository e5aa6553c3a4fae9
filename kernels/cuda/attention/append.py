"""Launches `kv_append`."""

import math

import cupy
import numpy as np

import kernelgate

from ..runtime.gpu import ceil_div
from ..runtime.launch import launch
from ..runtime.type_names import type_name

_THREADS = 128


@kernelgate.kernel("kv_append", arrays="cupy")
def kv_append(
    k: cupy.ndarray,
    v: cupy.ndarray,
    slots: cupy.ndarray,
    k_cache: cupy.ndarray,
    v_cache: cupy.ndarray,
    k_scale: cupy.ndarray | None = None,
    v_scale: cupy.ndarray | None = None,
) -> None:
    widths = math.prod(k.shape[1:]), math.prod(v.shape[1:])
    vector = 1 if math.gcd(*widths) * k.itemsize % 16 else 16 // k.itemsize
    vectors, dtype = max(widths) // vector, type_name(k.dtype)
    tokens = 1 if vectors > _THREADS // 2 else 8  # of a block
    name = f"append<{dtype}, {dtype if k_scale is None else 'u8'}, {vector}, {tokens}>"
    grid = ceil_div(len(k), tokens), ceil_div(vectors, _THREADS // tokens)
    if grid[1] >= 2**16:
        raise kernelgate.Unsupported("over 8 million vectors to a token")
    if all(grid):
        arguments = k, v, slots, *widths, k_cache, v_cache, k_scale, v_scale, np.int64(len(k))
        launch("attention/append.cu", name, grid, _THREADS, *arguments)
