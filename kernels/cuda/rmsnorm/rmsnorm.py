"""Launches `rmsnorm`."""

import cupy

import kernelgate

from ..runtime.rows import launch_rows, rows_scratch_bytes, types_of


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
    name = f"rmsnorm<{types_of(x, weight, y)}, {int(residual is not None)}, {{}}>"
    inputs, outputs = (x, weight, residual), (y, residual_out)
    launch_rows("rmsnorm/rmsnorm.cu", name, (eps, weight_offset), inputs, outputs, scratch)
