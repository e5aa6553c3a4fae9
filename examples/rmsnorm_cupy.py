"""A plain .cu file, launched through CuPy.

gate run vectors/rmsnorm.h5 --impl examples/rmsnorm_cupy.py
"""

from pathlib import Path

import cupy

import kernelgate

launch = cupy.RawKernel(Path(__file__).with_name("rmsnorm.cu").read_text(), "rmsnorm")


@kernelgate.kernel("rmsnorm", arrays="cupy", batch_invariant=True)
def rmsnorm(x, weight, y, *, eps):
    if x.dtype != cupy.float32:
        raise kernelgate.Unsupported("float32 only")
    rows, n = x.shape
    launch((rows,), (256,), (x, weight, y, cupy.int32(n), cupy.float32(eps)))
