"""Launches `kv_append`."""

import math

import cupy
import numpy as np

import kernelgate

from ..runtime.gpu import ceil_div
from ..runtime.launch import launch
from ..runtime.radix import radix
from ..runtime.type_names import TYPE_NAMES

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
    dtype = TYPE_NAMES[k.dtype.name]
    name = f"append<{dtype}, {dtype if k_scale is None else 'u8'}, {vector}>"
    tensors = k, v, slots, k_scale, v_scale, k_cache, v_cache
    if grid := ceil_div(len(k) * max(widths) // vector, _THREADS):
        arguments = radix(max(widths) // vector), *tensors, np.int64(len(k)), *widths
        launch("attention/append.cu", name, grid, _THREADS, *arguments)
