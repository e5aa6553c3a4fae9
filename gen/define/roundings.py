"""Ways to round and narrow values, for variants and known mistakes."""

from collections.abc import Callable
from functools import partial

import numpy as np

from kernelgate.dtypes import BF16, F16, F64, rounded, ulp

to_f16, to_bf16 = partial(rounded, dtype=F16), partial(rounded, dtype=BF16)


def without_f16_subnormals(values: np.ndarray) -> np.ndarray:
    return values * (np.abs(values) >= 2.0**-14)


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
