"""The shapes and building blocks that the cases of rmsnorm and softmax share."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import cycle

import numpy as np
from numpy.typing import ArrayLike

from kernelgate.dtypes import BF16, DTYPES, F16, F32, label

from ..define.draws import Draws

TYPES = (F32, F16, BF16)


@dataclass(frozen=True)
class Size:
    dtype: np.dtype
    rows: int
    n: int
    period: int | None = None  # this many rows are stored, and repeat

    @property
    def whole(self) -> tuple[int, int]:
        return self.rows, self.n

    @property
    def stored(self) -> tuple[int, int]:
        return self.period or self.rows, self.n

    def case_id(self, op: str, kind: str) -> str:
        return f"{op}/{label(self.dtype)}/{kind}/{self.rows}x{self.n}"


def sizes(dtype: str | None, rows: int, n: int) -> list[Size]:
    """A given shape in one type, or in each. The wider its rows, the fewer are stored."""
    period = min(rows, 7 if n <= 8192 else 3)
    return [Size(each, rows, n, period) for each in ([DTYPES[dtype]] if dtype else TYPES)]


def down_rows(values: ArrayLike, rows: int) -> np.ndarray:
    """A column that takes the values in turn."""
    return np.resize(values, (rows, 1))


def few_columns(draw: Draws, n: int) -> np.ndarray:
    """A mask of the first and last columns and about 30 others."""
    chosen = np.zeros(n, bool)
    chosen[[0, -1]] = chosen[draw.integers("few", min(30, n // 4), 0, n - 1)] = True
    return chosen


def on_each_path(rows: int, longest: int) -> list[Size]:
    """Kernels choose a path by type and width: part of a warp, a warp, no vectors, a block, more.

    Each path handles the options and the range of values anew.
    """
    return [Size(dtype, rows, n) for dtype in TYPES for n in (24, 256, 1001, 4096, longest)]


def shape_cases() -> Iterator[tuple[str, str, Size]]:
    """The kind, hazard and size of cases on both sides of likely tiles and dispatch thresholds."""
    hazard = "Widths that fill no whole vector, warp or block, and odd row counts."
    for rows, n in (
        (3, 1), (5, 2), (3, 3), (5, 7), (9, 8), (3, 31), (9, 33), (5, 100), (33, 128), (3, 255),
        (7, 769),
    ):  # fmt: skip
        yield from (("tails", hazard, Size(dtype, rows, n)) for dtype in TYPES)
    types = cycle((BF16, F32, F16))
    for n in (
        12, 16, 17, 63, 64, 65, 96, 127, 129, 256, 257, 511, 512, 513, 520, 1023, 1024, 1025, 1032,
        2047, 2049, 2050, 4095, 4097, 4100, 8191, 8193, 8200,
    ):  # fmt: skip
        yield "tails", hazard, Size(next(types), 3, n)

    hazard = "Models' widths: most are no power of two, and give odd numbers of warps or passes."
    for n in 896, 1536, 2560, 2880, 3584, 4096, 5120, 7168, 8192, 12288:
        yield "widths", hazard, Size(next(types), 3, n)

    hazard = "Rows too long for one block's registers or shared memory, or for a 16-bit index."
    for dtype, n in (
        (BF16, 16384), (F32, 16385), (F16, 16392), (F32, 32000), (BF16, 32776), (F16, 50257),
        (F32, 131076), (BF16, 151936), (F32, 262147),
    ):  # fmt: skip
        yield "long-rows", hazard, Size(dtype, 2, n)

    hazard = "More rows than one wave of blocks covers, or than a grid's second axis holds."
    for size in (
        Size(F32, 70001, 5, period=13),
        Size(F16, 66000, 64, period=13),
        Size(BF16, 8209, 1032, period=13),
        Size(F32, 259, 20000, period=3),
    ):
        yield "many-rows", hazard, size
