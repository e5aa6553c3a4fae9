"""What rmsnorm, softmax and the router share: sums of non-negative terms along each row."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from kernelgate.dtypes import BF16, F16, F32, F64, rounded

from ..define.bounds import U32
from ..define.operation import Stage
from ..define.roundings import without_f16_subnormals

PROFILES = ["f32", "half"]
AXES = ("row", "column")
CHAIN = 16384  # the most float32 additions in series that the bounds allow for

Interval = tuple[np.ndarray, np.ndarray]


def total(terms: np.ndarray) -> np.ndarray:
    return terms.sum(axis=1, keepdims=True)


def peak(values: np.ndarray) -> np.ndarray:
    return values.max(axis=1, keepdims=True)


def sum_drift(terms: np.ndarray) -> np.ndarray:
    """How far each row's float32 sum may be off, in any order.

    An addition loses at most U of the whole sum, and at most the term that it adds. So a row with
    few large terms is held tightly at any width.
    """
    rounding = U32 * total(terms)
    return np.minimum(total(np.minimum(terms, rounding)), CHAIN * rounding)


def maybe_rounded(low: ArrayLike, high: ArrayLike, dtype: np.dtype) -> Interval:
    """Where a value from an interval lies if a kernel is free to round it or not."""
    return np.minimum(low, rounded(low, dtype)), np.maximum(high, rounded(high, dtype))


def then_rounded(stage: Stage, dtype: np.dtype | None = None) -> Stage:
    """The stage with its result rounded, by default to its last argument, the tensors' type."""
    return lambda *arguments: rounded(stage(*arguments), dtype or arguments[-1])


def in_lanes(terms: np.ndarray, lanes: int, dtype: np.dtype = F32) -> np.ndarray:
    """Sum as a kernel does: `lanes` serial chains in `dtype`, then a tree."""
    padded = np.pad(terms, ((0, 0), (0, -terms.shape[1] % lanes))).astype(dtype)
    sums = np.add.accumulate(padded.reshape(len(terms), -1, lanes), axis=1, dtype=dtype)[:, -1]
    while sums.shape[1] > 1:
        sums = sums[:, ::2] + sums[:, 1::2]
    return sums.astype(F64)


def _counting(times: Callable[[np.ndarray, int], np.ndarray]) -> Stage:
    """A sum that takes column i of n `times(i, n)` times."""
    return lambda terms: total(terms * times(np.arange(terms.shape[1]), terms.shape[1]))


def _whole_tree_levels(column: np.ndarray, n: int) -> np.ndarray:
    """With 8 elements to a thread, a halving tree reaches only a power of two of the warps."""
    return column // 256 < 1 << ((n + 255) // 256).bit_length() - 1


def _into_next_row(terms: np.ndarray) -> np.ndarray:
    return total(terms) + total(np.roll(terms, -1, axis=0)[:, : -terms.shape[1] % 8])


# Each completes "the sum ...".
WRONG_SUMS: dict[str, Stage] = {
    "misses the last element": _counting(lambda i, n: i < n - 1),
    "misses the elements past a multiple of 8": _counting(lambda i, n: i < n - n % 8),
    "repeats the last element to fill a warp": _counting(lambda i, n: 1 + (i == n - 1) * (-n % 32)),
    "counts the first element twice": _counting(lambda i, n: 1 + (i == 0)),
    "covers only the first warp's elements": _counting(lambda i, n: i % 256 < 32),
    "covers only the first 1,024 elements": _counting(lambda i, n: i < 1024),
    "covers only the first 65,536 elements": _counting(lambda i, n: i < 65536),
    "loses the warps past a power of two": _counting(_whole_tree_levels),
    "runs into the next row to fill a vector": _into_next_row,
    "is not reset between rows": lambda terms: np.cumsum(total(terms), axis=0),
    "of the first row serves every row": lambda terms: total(terms[:1]).repeat(len(terms), axis=0),
    "is accumulated in f16": lambda terms: in_lanes(terms, 32, F16),
    "is accumulated in bf16": lambda terms: in_lanes(terms, 32, BF16),
}


def without_tail(y: np.ndarray) -> np.ndarray:
    """Zeros past the last whole vector of 8."""
    return np.where(np.arange(y.shape[1]) < y.shape[1] // 8 * 8, y, 0)


def flushed_in_f16(y: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return without_f16_subnormals(y) if dtype == F16 else y
