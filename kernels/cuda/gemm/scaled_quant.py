"""Launches `scaled_quant`."""

import cupy
import numpy as np

import kernelgate

from ..runtime.gpu import ceil_div
from ..runtime.launch import launch
from ..runtime.type_names import TYPE_NAMES

_THREADS = 128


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
    vector = 16 if group % 16 == 0 else 2 if format.endswith("fp4") else 1
    held = 1 if vector == 16 and group <= 32 * vector else 2
    wanted = ceil_div(group, vector * held)
    lanes = 1 << (wanted - 1).bit_length() if wanted <= 32 else min(wanted + -wanted % 32, 1024)
    threads = _THREADS if lanes <= 32 else lanes
    name = f"scaled_quant<{TYPE_NAMES[x.dtype.name]}, {format.upper()}, {vector}, {held}>"
    settings = np.int64(groups), group, lanes, int(rule == "ceil")
    grid, tensors = ceil_div(groups, threads // lanes), (x, global_scale, a, scale)
    launch("gemm/scaled_quant.cu", name, grid, threads, *tensors, *settings)
