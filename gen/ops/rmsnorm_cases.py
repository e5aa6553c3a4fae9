"""The cases of rmsnorm."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from itertools import cycle
from typing import Annotated

import click
import numpy as np

from kernelgate.dtypes import BF16, F16, F32, cast

from ..define.draws import Draws
from ..define.geometry import Count, FloatType, Width
from ..define.operation import Arrays, Draft
from .rows import CHAIN
from .rows_cases import (
    TYPES,
    Size,
    down_rows,
    few_columns,
    on_each_path,
    shape_cases,
    sizes,
)


@dataclass(frozen=True)
class _Tensors:
    """A case's inputs in float64, which each kind of case edits in place."""

    draw: Draws
    dtype: np.dtype
    x: np.ndarray
    weight: np.ndarray
    residual: np.ndarray


def _probes(t: _Tensors) -> None:
    """In row 0 the two ends hold much of the sum. Row 1 is sparse, so its bounds are tight."""
    t.x[0, [0, -1]] = np.array([1, -1]) * np.sqrt(t.x.shape[1]) / 4
    t.x[1::3] *= few_columns(t.draw, t.x.shape[1])


def _row_sizes(t: _Tensors, in_f16: list[int], otherwise: list[int] | None = None) -> None:
    exponents = down_rows(in_f16 if t.dtype == F16 else otherwise or in_f16, len(t.x))
    t.x[:], t.residual[:] = np.ldexp(t.x, exponents), np.ldexp(t.residual, exponents)


def _zero_rows(t: _Tensors) -> None:
    t.x[::2] = 0


def _non_finite_rows(t: _Tensors) -> None:
    t.x[1::4, 0], t.x[3::4, -1] = np.nan, np.inf


def _large_sum(t: _Tensors) -> None:
    t.x[:] = np.sign(t.x) * t.draw.uniform("large", t.x.shape, 100, 250)


def _outliers(t: _Tensors) -> None:
    t.x[:] /= 64
    t.x[np.arange(len(t.x)), t.draw.integers("outlier", len(t.x), 0, t.x.shape[1] - 1)] = -240


def _same_sign(t: _Tensors) -> None:
    t.x[:] = 3 + t.x[:, :1] / 2 + t.x * down_rows([0, 1 / 8], len(t.x))
    t.weight[:] = t.weight[0]


def _odd_weights(t: _Tensors) -> None:
    t.weight[:] = np.ldexp(t.weight, t.draw.integers("exponent", len(t.weight), -20, 10))
    t.weight[::5] = 0
    t.x[:] *= 64


def _near_zero_weights(t: _Tensors) -> None:
    """Even columns' are just under half an ulp of 1, and one column's cancels the offset."""
    t.weight[:] /= 4
    t.weight[::2] = np.abs(t.weight[::2]) / 4 + 0.35
    t.weight[::2] *= 2.0**-10 if t.dtype == F16 else 2.0**-7
    t.weight[1:2] = -1


def _fine_weights(t: _Tensors) -> None:
    """All are just under half an ulp of 1."""
    t.weight[:] = 0.49 * (2.0**-10 if t.dtype == F16 else 2.0**-7)


def _cancelling(t: _Tensors) -> None:
    t.residual[:] = t.residual * down_rows([2.0**-6, 0, 2.0**-9], len(t.x)) - t.x


@dataclass(frozen=True)
class _Kind:
    hazard: str
    edit: Callable[[_Tensors], None] | None = None
    params: Mapping[str, float] = field(default_factory=dict)
    residual: bool = False
    fits_f16: bool = True  # False if a square, a product or rstd leaves f16's range


_NEAR_EPS = partial(_row_sizes, in_f16=[-7, -8, -9, -10, -13])
_MINUTE = partial(_row_sizes, in_f16=[-12, -15, -18], otherwise=[-12, -20, -24, -32, -45])
_HUGE = partial(_row_sizes, in_f16=[8, 11, 13], otherwise=[8, 17, 30, 50])
_UNEVEN = partial(_row_sizes, in_f16=[0, 4, -4, 2, -7])
_GEMMA = {"eps": 1e-6, "weight_offset": 1.0}
_KINDS = {
    "tiny": _Kind("The mean square is near eps, so its place matters.", _NEAR_EPS),
    "eps-1e-12": _Kind("eps is not one's own.", _MINUTE, {"eps": 1e-12}, fits_f16=False),
    "eps-0": _Kind("No hidden floor; f16 subnormals.", _MINUTE, {"eps": 0.0}, fits_f16=False),
    "eps-large": _Kind("eps keeps float32's precision.", _UNEVEN, {"eps": 0.3}),
    "zero-rows": _Kind("A row of zeros gives zeros.", _zero_rows),
    "non-finite-rows": _Kind("A NaN or infinite row changes no other.", _non_finite_rows),
    "large-sum": _Kind("The sum of squares passes 65,504; no one square does.", _large_sum),
    "huge": _Kind("Squares past f16's range.", _HUGE, fits_f16=False),
    "outliers": _Kind("One massive activation holds nearly all of the sum.", _outliers),
    "same-sign": _Kind("Constant rows and large means: errors do not average out.", _same_sign),
    "odd-weights": _Kind("Zero, subnormal and large weights.", _odd_weights, fits_f16=False),
    "offset": _Kind("Gemma's weights lie near 0, and 1 is added.", _near_zero_weights, _GEMMA),
    "offset-fine": _Kind("1 + weight is lost in 16 bits.", _fine_weights, _GEMMA),
    "offset-other": _Kind("The offset is a number, not a flag.", None, {"weight_offset": -0.3}),
    "residual": _Kind("The sum is normalised, and rounded once.", _UNEVEN, residual=True),
    "residual-cancels": _Kind("The sum is far smaller than x.", _cancelling, residual=True),
    "residual-huge": _Kind("Sums past f16's squares.", _HUGE, residual=True, fits_f16=False),
    "residual-offset": _Kind("Both options at once.", _near_zero_weights, _GEMMA, residual=True),
}

_NEAR_EPS_AND_HUGE = partial(_row_sizes, in_f16=[-9, 10], otherwise=[-9, 30])
_ON_EACH_PATH = {
    "paths": _Kind(
        "A row near eps and a huge one, on each path.",
        _NEAR_EPS_AND_HUGE,
        {"eps": 3e-6},
        fits_f16=False,
    ),
    "residual-paths": _Kind(
        "A sum near eps and a huge one, on each path.",
        _NEAR_EPS_AND_HUGE,
        {"eps": 3e-6},
        residual=True,
        fits_f16=False,
    ),
    "offset-paths": _Kind("The offset is added in float32, on each path.", _fine_weights, _GEMMA),
}


def _inputs(draw: Draws, kind: _Kind, size: Size) -> Arrays:
    weight = draw.signs("weight sign", size.n) * draw.uniform("weight", size.n, 0.25, 2)
    x = draw.normal("x", size.stored)
    residual = draw.normal("residual", x.shape) if kind.residual else np.zeros(x.shape)
    if kind.edit:
        kind.edit(_Tensors(draw, size.dtype, x, weight, residual))
    inputs = {"x": x, "weight": weight} | ({"residual": residual} if kind.residual else {})
    return {name: cast(values, size.dtype) for name, values in inputs.items()}


def _draft(name: str, kind: _Kind, size: Size) -> Draft:
    return Draft(
        size.case_id("rmsnorm", name),
        kind.hazard,
        partial(_inputs, kind=kind, size=size),
        {"eps": 1e-5, **kind.params},
        repeated=dict.fromkeys(["x", "residual", "y", "residual_out"], size.whole),
        profiles=None if kind.fits_f16 or size.dtype != F16 else ["f32"],
    )


def drafts() -> Iterator[Draft]:
    for dtype in TYPES:
        yield _draft("basic", _Kind("Ordinary values."), Size(dtype, 4, 32))
    for name, hazard, size in shape_cases():
        yield _draft(name, _Kind(hazard, _probes), size)
    for name, kind in _KINDS.items():
        # Narrow rows show the most, but wide ones take other paths. Range matters most in f16.
        wide = F16 if name in ("large-sum", "huge", "outliers") else BF16
        for dtype in TYPES:
            yield _draft(name, kind, Size(dtype, 5, 2048 if dtype == wide else 33))

    kind = _Kind("The fused add, on each path.", _probes, residual=True)
    shapes = (3, 1), (3, 128), (7, 769), (3, 3584), (3, 4096), (2, 8193), (2, 16392), (2, 33001)
    for dtype, (rows, n) in zip(cycle((F16, BF16, F32)), shapes):
        yield _draft("residual-tails", kind, Size(dtype, rows, n))
    yield _draft("residual-tails", kind, Size(BF16, 513, 2560, period=5))
    kind = _Kind("The offset, on the paths of wide rows.", _probes, _GEMMA)
    for size in Size(F32, 3, 2304), Size(F16, 2, 16392):
        yield _draft("offset-tails", kind, size)
    for name, kind in _ON_EACH_PATH.items():
        yield from (_draft(name, kind, size) for size in on_each_path(2, 16400))

    kind = _Kind("A model's shape, in decoding and in prefill.")
    for size in Size(BF16, 1, 4096), Size(BF16, 8192, 4096, period=7):
        yield replace(_draft("model", kind, size), flops=4 * size.rows * size.n)


@dataclass(frozen=True)
class NormGeometry:
    rows: Count
    n: Width
    _: KW_ONLY
    dtype: FloatType = None
    eps: Annotated[float, click.FloatRange(1e-30, 1)] = 1e-5
    weight_offset: Annotated[float, click.FloatRange(-2, 2)] = 0.0


def at_shape(g: NormGeometry) -> Iterator[Draft]:
    params = {"eps": g.eps} | ({"weight_offset": g.weight_offset} if g.weight_offset else {})
    kinds = {
        "model": _Kind("Ordinary values."),
        "tails": _Kind("The ends of a row hold much of its sum.", _probes),
        "residual-tails": _Kind("The fused add, at the ends of a row.", _probes, residual=True),
        "minute": _Kind("Values so small that eps alone counts.", _MINUTE, fits_f16=False),
        **{name: kind for name, kind in _KINDS.items() if not kind.params},
    }
    if g.n > CHAIN:  # so many equal terms would outlaw a serial sum
        del kinds["same-sign"]
    if g.weight_offset:
        kinds |= {name: kind for name, kind in _KINDS.items() if kind.params == _GEMMA}
    for size in sizes(g.dtype, g.rows, g.n):
        for name, kind in kinds.items():
            fits_f16 = kind.fits_f16 and g.eps >= 2.0**-24
            draft = _draft(name, replace(kind, params=params, fits_f16=fits_f16), size)
            yield replace(draft, flops=4 * g.rows * g.n if name == "model" else None)
