"""Launches `softmax`."""

import cupy

import kernelgate

from ..runtime.rows import launch_rows, rows_scratch_bytes, types_of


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
    name = f"softmax<{types_of(x, y)}, {{}}>"
    # Twice what a norm holds, whose elements have weights.
    launch_rows("softmax/softmax.cu", name, [scale], [x], [y], scratch, most_held=32)
