"""The sizes at which an axis is tried, as rows of a width."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, product
from typing import Any

import numpy as np

from kernelgate.dtypes import BF16, DTYPES, F16, F32

from . import popular
from .kinds import Kind, draft
from .operation import Draft, Operation

TYPES = (F32, F16, BF16)
PATHS = (24, 256, 1001, 4096)  # kernels choose a path by width: under a warp, one, no vectors, more


@dataclass(frozen=True)
class Size:
    """Rows of a width. Only `period` rows and `tile` columns are stored, and repeat."""

    dtype: np.dtype
    rows: int
    n: int
    period: int | None = None
    tile: int | None = None


def row_sizes(widths: Sequence[int] = popular.WIDTHS) -> Iterator[tuple[str, str, Size]]:
    """The name, hazard and size of cases on both sides of likely tiles and dispatch thresholds."""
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
    thrice = {
        (next(types), n) for n in (896, 1536, 2560, 2880, 3584, 4096, 5120, 7168, 8192, 12288)
    }
    for n, dtype in product(sorted({*widths, *popular.HEAD_DIMS, *(n for _, n in thrice)}), TYPES):
        yield "widths", hazard, Size(dtype, 3 if (dtype, n) in thrice else 2, n)

    hazard = "Rows too long for one block's registers or shared memory, or for a 16-bit index."
    for dtype, n in (
        (BF16, 16384), (F32, 16385), (F16, 16392), (F32, 32000), (BF16, 32776), (F16, 50257),
        (F16, 70001), (F32, 131076), (BF16, 151936), (F32, 262147),
    ):  # fmt: skip
        yield "long-rows", hazard, Size(dtype, 2, n)

    hazard = "More rows than one wave of blocks covers, or than a grid's second axis holds."
    for dtype, rows, n in (F32, 70001, 5), (F16, 66000, 64), (BF16, 8209, 1032), (F32, 259, 20000):
        yield "many-rows", hazard, Size(dtype, rows, n, period=13 if n < 2000 else 3)
    for rows, narrow in zip(popular.MANY_ROWS, cycle((64, 8, 128, 3, 16))):
        for dtype in TYPES if rows < 1 << 18 else [next(types)]:
            yield "many-rows", hazard, Size(dtype, rows, min(narrow, (1 << 23) // rows + 1), 13)


def on_each_path(rows: int, longest: int, tile: int | None = None) -> list[Size]:
    """Each path handles the options and the range of values anew."""
    return [
        Size(t, rows, n, tile=tile if n > 256 else None) for t in TYPES for n in (*PATHS, longest)
    ]


def rows_draft(operation: Operation, name: str, kind: Kind, size: Size, flops: int = 0) -> Draft:
    """For an operation of two axes. With `flops` for each element, `gate bench` times the case."""
    rows, n = operation.axes
    sizes, stored = (
        {rows: size.rows, n: size.n},
        {rows: size.period or size.rows, n: min(size.tile or size.n, size.n)},
    )
    made = draft(operation, name, kind, size.dtype, sizes, stored)
    return replace(made, flops=flops * size.rows * size.n or None)


def rows_at(geometry: Any) -> list[Size]:
    """A typed shape in its type, or in each. The wider its rows, the fewer are stored."""
    period = min(geometry.rows, 7 if geometry.n <= 8192 else 3)
    types = [DTYPES[geometry.dtype]] if geometry.dtype else TYPES
    return [Size(dtype, geometry.rows, geometry.n, period) for dtype in types]
