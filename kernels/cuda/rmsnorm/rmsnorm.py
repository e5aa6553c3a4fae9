"""Launches `rmsnorm`."""

import cupy

import kernelgate

from ..runtime.rows import launch_rows, rows_scratch_bytes


@kernelgate.kernel(
    "rmsnorm",
    arrays="cupy",
    batch_invariant=True,
    strided=True,
    unaligned=True,
    in_place={"y": "x", "residual_out": "residual"},
    scratch=rows_scratch_bytes,
)
def rmsnorm(
    x: cupy.ndarray,
    weight: cupy.ndarray,
    y: cupy.ndarray,
    scratch: cupy.ndarray,
    residual: cupy.ndarray | None = None,
    residual_out: cupy.ndarray | None = None,
    *,
    eps: float,
    weight_offset: float = 0.0,
    weight_dtype: str | None = None,  # the tensors carry their types
    out_dtype: str | None = None,
) -> None:
    tensors, typed = (x, residual, weight, y, residual_out), (x, weight, y)
    launch_rows("rmsnorm/rmsnorm.cu", "rmsnorm", scratch, tensors, typed, (eps, weight_offset))
