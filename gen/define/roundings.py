"""Ways to round and narrow values, for variants and known mistakes."""

from collections.abc import Callable
from functools import partial

import numpy as np

from kernelgate.dtypes import BF16, F16, F32, F64, rounded, ulp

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


def in_lanes(terms: np.ndarray, lanes: int, dtype: np.dtype = F32) -> np.ndarray:
    """Sum the last axis as a kernel does: `lanes` serial chains in `dtype`, then a tree."""
    padded = np.pad(terms, [(0, 0)] * (terms.ndim - 1) + [(0, -terms.shape[-1] % lanes)])
    chains = padded.astype(dtype).reshape(*terms.shape[:-1], -1, lanes)
    sums = np.add.accumulate(chains, axis=-2, dtype=dtype)[..., -1, :]
    while sums.shape[-1] > 1:
        sums = sums[..., ::2] + sums[..., 1::2]
    return sums.astype(F64)
