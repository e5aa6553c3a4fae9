"""Launches `glu`."""

import math
import struct

import cupy
import numpy as np

import kernelgate

from ..runtime.elementwise import grid_and_block
from ..runtime.gpu import ceil_div
from ..runtime.launch import gpu, launch
from ..runtime.type_names import TYPE_NAMES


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
    vector = 16 // y.itemsize
    name = f"glu<{TYPE_NAMES[y.dtype.name]}, {vector}, Gate::{kind}>"
    settings = np.void(struct.pack("3f", *glu_settings(limit, alpha, beta)))
    grid, threads = grid_and_block(ceil_div(y.size, vector), gpu())
    launch("moe/glu.cu", name, grid, threads, gate, up, y, np.int64(y.size), settings)
