"""The kinds of values of a product, in terms that every format can store.

A weight is a level from -1 to 1, which its format turns into a code, times the scale of its group.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from kernelgate.dtypes import E4M3, F16, I8, cast

from ...define.draws import Draws
from ...formats import fp4, fp8
from ..layers import Shape2, bands, normal, one_hot, scattered, with_outliers

Drawn = Callable[[Draws, Shape2], np.ndarray]
LIVE = 24  # terms of an exact sum, which then stays under 256 units: bf16 holds every part of it
SIZE = 2.0**-5  # of the largest ordinary weight


def _few_signs(draw: Draws, shape: Shape2) -> np.ndarray:
    return draw.signs("x", shape) * scattered(draw, shape, LIVE)


def _all_signs_or_few(draw: Draws, shape: Shape2) -> np.ndarray:
    x = _few_signs(draw, shape)
    x[::3] = draw.signs("x", shape)[::3]
    x[::3, [0, -1]] *= 4
    return x


def _one_signed(draw: Draws, shape: Shape2) -> np.ndarray:
    """Constant rows, from the most negative on, and rows that only keep their sign."""
    x = draw.uniform("x", shape, 0.25, 1) * np.resize([-1, 1, 1, -1, 1], (shape[0], 1))
    x[::2] = np.resize([-1, 1, 0.7, -0.85], (len(x[::2]), 1))
    return x


def _with_holes(draw: Draws, shape: Shape2) -> np.ndarray:
    x, quarter = with_outliers(draw, shape) / 8, shape[1] // 4
    x[1::4], x[::4, :quarter], x[2::4, shape[1] - quarter :] = 0, 0, 0
    return x


def _any_level(draw: Draws, shape: Shape2) -> np.ndarray:
    return draw.uniform("levels", shape)


def _saturated(draw: Draws, shape: Shape2) -> np.ndarray:
    """By output: all at the top, all at the bottom, of one sign, constant, and ordinary."""
    levels = _any_level(draw, shape)
    levels[::5], levels[1::5] = 1, -1
    levels[2::5], levels[3::5] = np.abs(levels[2::5]), levels[3::5, :1]
    return levels


def _varied(draw: Draws, shape: Shape2) -> np.ndarray:
    """Within a factor of 4, so that no group hides behind another."""
    return draw.signs("sign", shape) * draw.uniform("scale", shape, 0.25, 1)


def _powers_of_two(draw: Draws, shape: Shape2) -> np.ndarray:
    """No group has the scale of the one before it."""
    steps = draw.integers("scale", shape, 1, 2).cumsum(axis=1) + np.arange(shape[0])[:, None]
    return np.ldexp(draw.signs("sign", shape), -(steps % 3))


def _by_output(*factors: float) -> Drawn:
    return lambda draw, shape: _varied(draw, shape) * np.resize(factors, (shape[0], 1))


def _some_whole(draw: Draws, shape: Shape2) -> np.ndarray:
    """Every third output has powers of two, under which no profile rounds a weight."""
    scales = _varied(draw, shape)
    scales[1::3] = _powers_of_two(draw, shape)[1::3]
    return scales


def _flat(draw: Draws, shape: Shape2) -> np.ndarray:
    return draw.uniform("scale", (shape[0], 1), 0.5, 1) * np.ones(shape)


@dataclass(frozen=True)
class Kind:
    hazard: str
    rows: Drawn = normal
    levels: Drawn = _any_level
    scales: Drawn = _varied
    tilt: int = 0  # -1: weights at the bottom of their range, and activations at the top; or +1

    @property
    def is_exact(self) -> bool:
        return self.scales is _powers_of_two

    @property
    def is_flat(self) -> bool:
        return self.scales is _flat

    @property
    def has_every_code(self) -> bool:
        return self.rows is one_hot


VALUES = {
    "ordinary": Kind("Ordinary values, under a different scale in every group."),
    "exact": Kind("Short, exact sums: every bit of each code.", _few_signs, scales=_powers_of_two),
    "one-hot": Kind(
        "One product a sum: every bit of a weight and of a scale shows.",
        one_hot,
        scales=_some_whole,
    ),
    "same-sign": Kind(
        "Equal terms and the largest codes: a narrow sum stalls or overflows.",
        _one_signed,
        _saturated,
        _flat,
    ),
    "faint-weights": Kind(
        "Subnormal weights and scales, or ones far under f16's range, meet large activations.",
        scales=_by_output(1, 1 / 4, 1 / 32),
        tilt=-1,
    ),
    "faint-rows": Kind("Subnormal activations meet the largest weights and scales.", tilt=1),
    "holes": Kind(
        "Outliers, zero rows and groups, zero scales, and outputs that are f16 subnormals.",
        _with_holes,
        scales=_by_output(1, 0, 1, 2.0**-13, 1),
    ),
}
BANDED = Kind(
    "Short sums in a large layer: a lost tile would hide in long ones.",
    lambda draw, shape: normal(draw, shape) * bands(shape, 32),
)


def for_a_shape(hazard: str) -> Kind:
    """Every third row meets every weight, and the others have exact sums."""
    return Kind(hazard, _all_signs_or_few, scales=_powers_of_two)


@dataclass(frozen=True)
class Values:
    """Draws the tensors of one case, or the tiles that they repeat."""

    kind: Kind
    draw: Draws
    rows: int
    columns: int
    terms: int
    period: int  # of the codes along K

    def _drawn(self, drawn: Drawn, name: str, shape: Shape2) -> np.ndarray:
        """Cases share what they can, and a file stores it once."""
        return drawn(self.draw.shared(f"gemm/{name}/{shape[0]}x{shape[1]}"), shape)

    def levels(self) -> np.ndarray:
        return self._drawn(self.kind.levels, "levels", (self.columns, self.period))

    def scales(self, shape: Shape2) -> np.ndarray:
        """[outputs, groups], of sizes up to 1."""
        return self._drawn(self.kind.scales, "scales", shape)

    def row_scales(self, shape: Shape2) -> np.ndarray:
        own = self.kind.scales if self.kind.is_exact or self.kind.is_flat else _varied
        return self._drawn(own, "row scales", shape)

    def integers(self, name: str, shape: Shape2, low: int, high: int) -> np.ndarray:
        return self._drawn(lambda draw, _: draw.integers(name, shape, low, high), name, shape)

    def x(self) -> np.ndarray:
        """Of a size near 1."""
        return self._drawn(self.kind.rows, "x", (self.rows, self.terms))

    def term_size(self, result: np.dtype) -> float:
        """Sums of one sign come near the top of f16's range, and in other types pass it."""
        if not self.kind.is_flat:
            return SIZE
        return 2.0 ** ((14 if result == F16 else 24) - (self.terms - 1).bit_length())

    def activations(self, dtype: np.dtype, weight_size: float) -> np.ndarray:
        size = self.term_size(dtype) / weight_size
        return cast(self.x() * (min(size, 2.0**12) if dtype == F16 else size), dtype)

    def bias(self, dtype: np.dtype) -> np.ndarray:
        """Of the size of the products' sum."""
        live = LIVE if self.kind.is_exact else int(np.count_nonzero(self.x()[0]))
        size = self.term_size(dtype) * 2.0 ** (live.bit_length() // 2 - 2)
        drawn = self._drawn(normal, "bias", (1, self.columns))[0]
        return cast(size * (np.rint(4 * drawn) / 4 if self.kind.is_exact else drawn), dtype)

    def tilted(self, dtype: np.dtype, usual: float, low: float, high: float) -> float:
        """The largest scale: `low` and `high` are the ends for f16, which other types far pass."""
        ends = (low, high) if dtype == F16 else (2.0**-40, 2.0**40)
        return ends[self.kind.tilt > 0] if self.kind.tilt else usual

    def bytes(
        self, levels: np.ndarray, dtype: np.dtype, is_faint: bool
    ) -> tuple[np.ndarray, float]:
        """Codes of e4m3 or int8, and a power of two that is about the largest of them."""
        if self.kind.is_exact or is_faint:
            unit = 2.0**-9 if is_faint and dtype == E4M3 else 1.0
            return cast(np.rint(8 * levels) * unit, dtype), 8 * unit
        if dtype == I8:
            return cast(np.where(levels, np.floor(128 * levels), 0), I8), 128
        if self.kind.has_every_code:
            return cast(np.sign(levels) * picked(fp8.VALUES, 2 * np.abs(levels) - 1), E4M3), 512
        return cast(fp8.LARGEST * levels * np.abs(levels), E4M3), 512


def picked(choices: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Each of the ascending choices stands for an equal share of the levels."""
    return choices[np.minimum((levels + 1) * (len(choices) / 2), len(choices) - 1).astype(int)]


def as_levels(x: np.ndarray) -> np.ndarray:
    return x / (np.abs(x).max() or 1)


def fp4_weights(
    v: Values, format: str, dtype: np.dtype, usual: float
) -> tuple[np.ndarray, np.ndarray, float]:
    """Packed codes, their scales, and a power of two that is about the largest weight."""
    shape = v.columns, v.terms // fp4.BLOCKS[format]
    codes = fp4.pack(picked(np.sort(fp4.VALUES), v.levels()))
    if v.kind.has_every_code:
        reach = (0, 126) if format == "nvfp4" else (113, 139) if dtype == F16 else (27, 227)
        return codes, v.integers("scale", shape, *reach).astype(np.uint8), SIZE
    if format == "nvfp4":
        top = (usual, fp8.LARGEST, fp8.SMALLEST_NORMAL)[v.kind.tilt]
    else:
        top = v.tilted(dtype, usual, 2.0**-16, 2.0**13)
    scales = top * np.abs(v.scales(shape))
    if format == "mxfp4":  # it has no scale of 0
        codes = codes * scales.any(axis=1, keepdims=True)
        scales = np.where(scales, scales, top)
    return codes, fp4.pack_scales(scales, format), 2.0 ** math.ceil(math.log2(4 * top))
