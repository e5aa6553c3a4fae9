"""`quantize` for the K types and q8_0. quantize.cu describes the method."""

import cupy
import numpy as np

import kernelgate

from ..runtime.gpu import ceil_div
from ..runtime.launch import launch
from .dequantize import BLOCK_WEIGHTS

_THREADS = 128


@kernelgate.kernel("quantize", arrays="cupy", profile="search")
def quantize(x: cupy.ndarray, q: cupy.ndarray, *, qtype: str) -> None:
    group = 32 if qtype in ("q4_K", "q5_K") else 16  # the values that one thread takes
    grid, blocks = ceil_div(x.size, _THREADS * group), np.int64(x.size // BLOCK_WEIGHTS[qtype])
    launch("quant/quantize.cu", f"quantize<{qtype.upper()}>", grid, _THREADS, x, q, blocks)
