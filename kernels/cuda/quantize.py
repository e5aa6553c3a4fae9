"""Launches quantize.cu."""

import cupy
import numpy as np

import kernelgate
from kernelgate.kernels.cuda.launch import ceil_div, launch

THREADS = 128
# Each type's struct in quantize.cu, the values in its block, and those that one thread takes.
FORMATS = {
    "q2_K": ("Q2K", 256, 16),
    "q3_K": ("Q3K", 256, 16),
    "q4_K": ("Q4K", 256, 32),
    "q5_K": ("Q5K", 256, 32),
    "q6_K": ("Q6K", 256, 16),
    "q8_K": ("Q8K", 256, 16),
    "q8_0": ("Q8", 32, 16),
}


@kernelgate.kernel("quantize", arrays="cupy", profile="search")
def quantize(x: cupy.ndarray, q: cupy.ndarray, *, qtype: str) -> None:
    name, block, group = FORMATS[qtype]
    grid = ceil_div(x.size, THREADS * group)
    launch("quantize.cu", f"quantize<{name}>", grid, THREADS, x, q, np.int64(x.size // block))
