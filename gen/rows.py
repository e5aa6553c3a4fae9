"""What rmsnorm and softmax share: both sum non-negative terms along each row of x [rows, n]."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import cycle

import numpy as np
from numpy.typing import ArrayLike

from kernelgate.dtypes import BF16, F16, F32, F64, label, rounded
from kernelgate.gen.bounds import U32
from kernelgate.gen.draws import Draws

TYPES = (F32, F16, BF16)
PROFILES = ["f32", "half"]
AXES = ("row", "column")
CHAIN = 16384  # the most float32 additions in series that the bounds allow for

Stage = Callable[..., np.ndarray]
Interval = tuple[np.ndarray, np.ndarray]


def total(terms: np.ndarray) -> np.ndarray:
    return terms.sum(axis=1, keepdims=True)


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


def case_id(op: str, dtype: np.dtype, kind: str, rows: int, n: int) -> str:
    return f"{op}/{label(dtype)}/{kind}/{rows}x{n}"


def down_rows(values: ArrayLike, rows: int) -> np.ndarray:
    """A column that takes the values in turn."""
    return np.resize(values, (rows, 1))


def few_columns(draw: Draws, n: int) -> np.ndarray:
    """A mask of the first and last columns and about 30 others."""
    chosen = np.zeros(n, bool)
    chosen[[0, -1]] = chosen[draw.integers("few", min(30, n // 4), 0, n - 1)] = True
    return chosen


@dataclass(frozen=True)
class Size:
    kind: str
    hazard: str
    dtype: np.dtype
    rows: int
    n: int
    stored_rows: int


def sizes() -> Iterator[Size]:
    """Shapes on both sides of every likely tile and dispatch threshold."""
    hazard = "Widths that fill no whole vector, warp or block, and odd row counts."
    for rows, n in (
        (3, 1), (5, 2), (3, 3), (5, 7), (9, 8), (3, 31), (9, 33), (5, 100), (33, 128), (3, 255),
        (7, 769),
    ):  # fmt: skip
        yield from (Size("tails", hazard, dtype, rows, n, rows) for dtype in TYPES)
    types = cycle((BF16, F32, F16))
    for n in (
        12, 16, 17, 63, 64, 65, 96, 127, 129, 256, 257, 511, 512, 513, 520, 1023, 1024, 1025, 1032,
        2047, 2049, 2050, 4095, 4097, 4100, 8191, 8193, 8200,
    ):  # fmt: skip
        yield Size("tails", hazard, next(types), 3, n, 3)

    hazard = "Models' widths: most are no power of two, and give odd numbers of warps or passes."
    for n in 896, 1536, 2560, 2880, 3584, 4096, 5120, 7168, 8192, 12288:
        yield Size("widths", hazard, next(types), 3, n, 3)

    hazard = "Rows too long for one block's registers or shared memory, or for a 16-bit index."
    for dtype, rows, n in (
        (BF16, 2, 16384), (F32, 2, 16385), (F16, 2, 16392), (F32, 2, 32000), (BF16, 1, 32776),
        (F16, 2, 50257), (BF16, 2, 151936), (F32, 1, 262147),
    ):  # fmt: skip
        yield Size("long-rows", hazard, dtype, rows, n, rows)

    hazard = "More rows than one wave of blocks covers, or than a grid's second axis holds."
    for dtype, rows, n in (F32, 70001, 5), (F16, 66000, 64), (BF16, 8209, 1032), (F32, 259, 20000):
        yield Size("many-rows", hazard, dtype, rows, n, 3 if n > 10000 else 13)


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
