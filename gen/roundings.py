"""Ways to round other than correctly, for variants and known mistakes."""

from collections.abc import Callable

import numpy as np

from kernelgate.dtypes import F64, rounded, ulp


def stepped(
    values: np.ndarray, dtype: np.dtype, to_integer: Callable[..., np.ndarray]
) -> np.ndarray:
    """Round each magnitude to `dtype`, choosing the neighbour with `to_integer`."""
    wide = np.asarray(values, F64)
    step = ulp(wide, dtype)
    return rounded(np.copysign(to_integer(np.abs(wide) / step) * step, wide), dtype)


def truncated(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return stepped(values, dtype, np.floor)


def ties_away(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return stepped(values, dtype, lambda steps: np.floor(steps + 0.5))
