"""Launches `softmax`."""

import cupy

import kernelgate

from ..runtime.rows import launch_rows, rows_scratch_bytes


@kernelgate.kernel(
    "softmax",
    arrays="cupy",
    batch_invariant=True,
    strided=True,
    unaligned=True,
    in_place={"y": "x"},
    scratch=rows_scratch_bytes,
)
def softmax(
    x: cupy.ndarray,
    y: cupy.ndarray,
    scratch: cupy.ndarray,
    *,
    scale: float = 1.0,
    out_dtype: str | None = None,  # y carries its type
) -> None:
    # Twice what a norm holds, whose elements have weights.
    launch_rows("softmax/softmax.cu", "softmax", scratch, (x, y), (x, y), (scale,), most_held=32)
