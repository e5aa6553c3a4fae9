"""Launches `glu`."""

import math
import struct

import cupy
import numpy as np

import kernelgate

from ..runtime.elementwise import THREADS, grid_for, vector_for
from ..runtime.launch import gpu, launch
from ..runtime.type_names import type_name


def glu_settings(limit: float | None, alpha: float, beta: float) -> tuple[float, float, float]:
    return math.inf if limit is None else limit, alpha, beta


@kernelgate.kernel("glu", arrays="cupy", batch_invariant=True, in_place={"y": "gate"})
def glu(
    gate: cupy.ndarray,
    up: cupy.ndarray,
    y: cupy.ndarray,
    *,
    kind: str,
    limit: float | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
) -> None:
    if not y.size:
        return
    vector, is_plain = vector_for(y.size, y.itemsize, gpu()), (limit, alpha, beta) == (None, 1, 0)
    name = f"glu<{type_name(y.dtype)}, {vector}, Gate::{kind}, {int(is_plain)}>"
    settings = struct.pack("3f", *glu_settings(limit, alpha, beta))
    grid = grid_for(y.size, vector)
    launch("moe/glu.cu", name, grid, THREADS, gate, up, y, np.int64(y.size), settings)
