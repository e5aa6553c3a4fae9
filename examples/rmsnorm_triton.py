"""RMSNorm in Triton, with one program for each row.

gate run vectors/rmsnorm.h5 --impl examples/rmsnorm_triton.py
"""

import triton
import triton.language as tl

import kernelgate


@triton.jit
def normalize(x, weight, y, n, eps, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) * n
    squares = tl.zeros([BLOCK], tl.float32)
    for start in range(0, n, BLOCK):
        i = start + tl.arange(0, BLOCK)
        values = tl.load(x + row + i, mask=i < n, other=0).to(tl.float32)
        squares += values * values
    rstd = tl.rsqrt(tl.sum(squares) / n + eps)
    for start in range(0, n, BLOCK):
        i = start + tl.arange(0, BLOCK)
        values = tl.load(x + row + i, mask=i < n).to(tl.float32)
        weights = tl.load(weight + i, mask=i < n).to(tl.float32)
        tl.store(y + row + i, values * rstd * weights, mask=i < n)


@kernelgate.kernel("rmsnorm", arrays="torch", batch_invariant=True)
def rmsnorm(x, weight, y, *, eps):
    rows, n = x.shape
    normalize[(rows,)](x, weight, y, n, eps, BLOCK=1024)
