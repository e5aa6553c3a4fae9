"""cast_e4m3: x f32 [rows, n] -> a e4m3fn, exactly: to nearest even, saturating at ±448.

Infinity saturates too, and NaN stays NaN, as in CUDA's cvt.rn.satfinite.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from kernelgate.dtypes import BF16, E4M3, F16, F32, F64, rounded

from ...define.axes import tensor
from ...define.draws import Draws
from ...define.geometry import Count, Width
from ...define.operation import Draft, Model, operation
from ...define.popular import MANY_ROWS
from ...define.roundings import stepped, ties_away, truncated
from ...formats.fp8 import LARGEST, SMALLEST_NORMAL, TIES, VALUES, without_subnormals


@operation(x=tensor("rows columns", "f32"), a=tensor("rows columns", "e4m3", exact=True))
def cast_e4m3(x: Any) -> Any:
    return x  # storing it rounds it


_BESIDE_TIES = np.concatenate([np.nextafter(TIES, F32.type(limit)) for limit in (0, 512)])
_MAGNITUDES: dict[str, tuple[str, ArrayLike]] = {
    "every-value": ("Each e4m3 value is its own cast.", VALUES),
    "ties": ("Exact ties go to the even neighbour.", TIES),
    "beside-ties": ("One float32 step from a tie: rounding twice goes wrong.", _BESIDE_TIES),
    "top-binade": ("256 to 448 use the exponent that IEEE reserves.", np.arange(240, 449)),
    "subnormal": ("Under 2^-6 the step stays 2^-9.", np.arange(300) * 2.0**-14),
    "underflow": ("Far under the smallest step is zero.", np.ldexp(1.5, np.arange(-126, -9))),
    "overflow": ("Past 448 saturates.", [448, 449, 463, 464, 465, 480, 512, 7e4, 1e30, 3e38]),
    "non-finite": ("Infinity saturates, and NaN stays NaN.", [1, np.inf, 2, np.nan, 3]),
}


def _draft(kind: str, hazard: str, rows: int, n: int, tile: np.ndarray | None = None) -> Draft:
    """Without a tile, x has random values of every size. A big case stores 7 rows of them."""

    def spread(draw: Draws) -> np.ndarray:
        size = (rows if rows * n < 1 << 16 else 7, n)
        return np.ldexp(draw.uniform("x", size), draw.integers("e", size, -10, 9)).astype(F32)

    return Draft(
        f"cast_e4m3/{kind}/{rows}x{n}",
        hazard,
        lambda draw: {"x": spread(draw) if tile is None else tile},
        repeated={"x": (rows, n), "a": (rows, n)},
    )


def drafts() -> Iterator[Draft]:
    everything = [np.zeros(1, F32)]  # so that the count is odd, and values change lanes
    for kind, (hazard, magnitudes) in _MAGNITUDES.items():
        row = np.asarray(magnitudes, F32)
        yield _draft(kind, hazard, 2, len(row), np.stack([row, -row]))
        yield _draft(f"scalar-{kind}", hazard, 1, 3, -row[None, [1, -2, len(row) // 5]])
        everything += row, -row
    for rows, n in (1, 1), (1, 3), (3, 5), (1, 255), (1, 256), (1, 257), (7, 769), (33, 1025):
        yield _draft("tails", "Lengths that fill no whole vector, warp or block.", rows, n)
    hazard, mixed = "More elements than one wave of blocks covers.", np.concatenate(everything)
    yield _draft("large", hazard, 2048, 4096)
    yield _draft("large", hazard, 257, 8192, mixed[None])
    for rows in MANY_ROWS[-5::2]:
        yield _draft("many-rows", hazard, rows, 1, mixed[:, None])


@dataclass(frozen=True)
class CastGeometry:
    rows: Count
    n: Width


def at_shape(g: CastGeometry) -> Iterator[Draft]:
    yield _draft("spread", "Random values of every size.", g.rows, g.n)
    for kind, (hazard, magnitudes) in _MAGNITUDES.items():
        row = np.asarray(magnitudes, F32)
        values = np.concatenate([row[::-1], -row, np.zeros(1, F32)])  # odd, so they change lanes
        yield _draft(kind, hazard, g.rows, g.n, np.resize(values, (min(g.rows, 7), g.n)))


def _by_search(x: np.ndarray) -> np.ndarray:
    below, above = (np.searchsorted(TIES, np.abs(x), side) for side in ("left", "right"))
    nearest = VALUES[np.where(below % 2, above, below)]
    return np.where(np.isnan(x), x, np.copysign(nearest, x))


def _by_magic_sum(x: np.ndarray) -> np.ndarray:
    """Adding 2^20 times the binade makes float32's own rounding drop the surplus bits."""
    magnitude = np.minimum(np.abs(x), F32.type(LARGEST))
    binade = (magnitude.view(np.uint32) & np.uint32(0xFF800000)).view(F32)
    magic = np.maximum(binade, F32.type(SMALLEST_NORMAL)) * F32.type(2**20)
    return np.copysign(magnitude + magic - magic, x)


def _unclamped_tail(x: np.ndarray) -> np.ndarray:
    in_tail = np.arange(x.size).reshape(x.shape) >= x.size & -4
    return np.where(in_tail & (abs(x) > 464), np.nan, x)


VARIANTS = (
    Model("ml_dtypes after clipping", lambda x: x.clip(-LARGEST, LARGEST).astype(E4M3).astype(F64)),
    Model("binary search among the ties", _by_search),
    Model("float32 addition of a magic number", _by_magic_sum),
)

MISTAKES = (
    Model("the cast truncates", lambda x: truncated(x, E4M3)),
    Model("ties round away from zero", lambda x: ties_away(x, E4M3)),
    Model("ties round toward zero", lambda x: stepped(x, E4M3, lambda n: np.ceil(n - 0.5))),
    Model("the cast rounds to f16 first", lambda x: rounded(x, F16)),
    Model("the cast rounds to bf16 first", lambda x: rounded(x, BF16)),
    Model("overflow gives NaN instead of 448", lambda x: np.where(abs(x) > 464, np.nan, x)),
    Model("values past the last whole 4 overflow to NaN", _unclamped_tail),
    Model("the cast saturates at 240, as e4m3fnuz does", lambda x: x.clip(-240, 240)),
    Model("subnormals are flushed to zero", lambda x: without_subnormals(rounded(x, E4M3))),
    Model("a min/max clamp turns NaN into a number", lambda x: np.fmin(x, LARGEST)),
)

OPERATION = cast_e4m3.using(
    family="act",
    profiles=["exact"],
    cases=drafts,
    at_shape=at_shape,
    variants=VARIANTS,
    mistakes=MISTAKES,
)
