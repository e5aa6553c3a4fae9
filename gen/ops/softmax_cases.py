"""The cases of softmax. Each kind edits normal logits in place."""

from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Annotated

import click
import ml_dtypes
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


def _probes(draw: Draws, x: np.ndarray, dtype: np.dtype) -> None:
    """In row 0 the two ends hold much of the sum. Row 1 is sparse, so its bounds are tight."""
    x[0, [0, -1]] = x.shape[1].bit_length() * np.array([0.55, 0.65])
    x[1::3, ~few_columns(draw, x.shape[1])] = -np.inf


def _masked_slices(draw: Draws, x: np.ndarray, dtype: np.dtype) -> None:
    n, column = x.shape[1], np.arange(x.shape[1])
    masks = [
        column < n - 3,
        column >= n // 4,
        column % 32 != 5,
        column // 8 % 2 == 0,
        column < n // 2,
    ]
    x[np.resize(masks, x.shape)] = -np.inf


def _causal(draw: Draws, x: np.ndarray, dtype: np.dtype) -> None:
    x[np.arange(x.shape[1]) > np.arange(len(x))[:, None] ** 2] = -np.inf


def _finite_masks(draw: Draws, x: np.ndarray, dtype: np.dtype) -> None:
    masks = down_rows([float(ml_dtypes.finfo(dtype).min), -1e4, -6e4], len(x))
    x[:, : x.shape[1] // 2] = masks


def _degenerate_rows(draw: Draws, x: np.ndarray, dtype: np.dtype) -> None:
    x[1:2], x[3:4, 0], x[5:6, -1] = -np.inf, np.nan, np.inf


def _shifted(draw: Draws, x: np.ndarray, dtype: np.dtype, by: list[float]) -> None:
    x += np.clip(down_rows(by, len(x)), -6e4 if dtype == F16 else None, None)


def _far_below(draw: Draws, x: np.ndarray, dtype: np.dtype) -> None:
    """Each row's peak is a huge negative power of two, and the rest lie far under it."""
    top = -np.ldexp(1.0, down_rows([10, 14, 15] if dtype == F16 else [31, 70, 100, 126], len(x)))
    x[:] = 1.5 * top
    x[np.arange(len(x)), draw.integers("peak", len(x), 0, x.shape[1] - 1)] = top[:, 0]


def _lone_peak(draw: Draws, x: np.ndarray, dtype: np.dtype) -> None:
    x[np.arange(len(x)), np.linspace(x.shape[1] - 1, 0, len(x)).astype(int)] = 120


def _uniform(draw: Draws, x: np.ndarray, dtype: np.dtype) -> None:
    """Odd rows are masked from some column on, so that each has another sum."""
    x[:] = x[:, :1]
    kept = draw.integers("kept", (len(x[1::2]), 1), x.shape[1] // 2, x.shape[1])
    x[1::2][np.arange(x.shape[1]) >= kept] = -np.inf


def _long_tail(draw: Draws, x: np.ndarray, dtype: np.dtype) -> None:
    x[:] = -down_rows([6, 8, 10, 13, 17], len(x))
    x[:, 0] = 0


def _spread(draw: Draws, x: np.ndarray, dtype: np.dtype) -> None:
    x[:] = draw.uniform("spread", x.shape) * down_rows([10, 20, 40, 60], len(x))


def _ramps(draw: Draws, x: np.ndarray, dtype: np.dtype) -> None:
    x[:] = np.arange(x.shape[1]) / x.shape[1] * down_rows([8, -8, 1, 150, -150], len(x))


def _scaled_range(draw: Draws, x: np.ndarray, dtype: np.dtype, scale: float) -> None:
    """z reaches ±110, where a peak that is scaled twice or not at all overflows."""
    x[:] = (x + down_rows([0, 110, 0, -110, 0], len(x))) / scale
    x[2::5, 1::3] = -np.inf


@dataclass(frozen=True)
class _Kind:
    hazard: str
    edit: Callable[[Draws, np.ndarray, np.dtype], None] | None = None
    scale: float | None = None


def _scaled(hazard: str, scale: float) -> _Kind:
    return _Kind(hazard, partial(_scaled_range, scale=scale), scale)


_KINDS = {
    "masked-slices": _Kind("A thread, warp or block sees nothing but -inf.", _masked_slices),
    "causal": _Kind("Rows with one live element, or a few.", _causal),
    "finite-masks": _Kind("Masks of -10,000 and of the type's lowest value.", _finite_masks),
    "degenerate-rows": _Kind("A masked, NaN or infinite row changes no other.", _degenerate_rows),
    "high": _Kind(
        "exp overflows unless the peak goes first.", partial(_shifted, by=[12, 0, 90, 700, 3e4])
    ),
    "low": _Kind("The peak is negative.", partial(_shifted, by=[-20, 0, -110, -12e3, -1e5])),
    "far-below": _Kind("No finite number may stand for -inf.", _far_below),
    "lone-peak": _Kind("The peak may be anywhere, and to miss it overflows.", _lone_peak),
    "uniform": _Kind("Equal logits share one error.", _uniform),
    "long-tail": _Kind("Many small terms that a narrow sum or a cut-off would lose.", _long_tail),
    "spread": _Kind("Small probabilities keep their relative accuracy.", _spread),
    "ramps": _Kind("An online softmax rescales at every step, or never.", _ramps),
    "scale-attention": _scaled("The scale of heads of 128.", 0.08838834764831845),
    "scale-temperature": _scaled("A temperature of 0.7.", 1 / 0.7),
    "scale-sharp": _scaled("A temperature near 0.", 50.0),
}


def _inputs(draw: Draws, kind: _Kind, size: Size) -> Arrays:
    x = 2 * draw.normal("x", size.stored)
    if kind.edit:
        kind.edit(draw, x, size.dtype)
    return {"x": cast(x, size.dtype)}


def _draft(name: str, kind: _Kind, size: Size) -> Draft:
    return Draft(
        size.case_id("softmax", name),
        kind.hazard,
        partial(_inputs, kind=kind, size=size),
        {"scale": kind.scale} if kind.scale else {},
        repeated={"x": size.whole, "y": size.whole},
    )


def drafts() -> Iterator[Draft]:
    for dtype in TYPES:
        yield _draft("basic", _Kind("One row, positive and summing to 1."), Size(dtype, 1, 32))
    for name, hazard, size in shape_cases():
        yield _draft(name, _Kind(hazard, _probes), size)
    for name, kind in _KINDS.items():
        for dtype, n in (F32, 1100), (F16, 72), (BF16, 255):
            yield _draft(name, kind, Size(dtype, 7, n))
    # Narrow rows have the tightest bounds. Long ones test how blocks' partial results meet.
    for name, dtype, rows, n in (
        ("low", F32, 5, 33), ("spread", F32, 5, 33), ("uniform", F16, 9, 7),
        ("uniform", BF16, 3, 12000), ("long-tail", F16, 5, 4096), ("ramps", F32, 4, 16388),
        ("masked-slices", F32, 3, 33000), ("lone-peak", BF16, 3, 20001),
        ("lone-peak", F16, 5, 4100), ("far-below", BF16, 2, 16392),
        ("scale-temperature", F16, 2, 32000),
    ):  # fmt: skip
        yield _draft(name, _KINDS[name], Size(dtype, rows, n))
    kind = _scaled("The scale, and peaks far above and below 0, on each path.", 1 / 0.6)
    yield from (_draft("scale-paths", kind, size) for size in on_each_path(4, 40000))
    kind = _Kind("The sum passes 65,504, and every y is an f16 subnormal.", _uniform)
    yield replace(_draft("large-sum", kind, Size(F16, 1, 66000)), profiles=["f32"])

    kind = _Kind("A model's shape: a vocabulary, and rows of attention scores.")
    for size in Size(F32, 1, 151936), Size(F32, 8192, 4096, period=7):
        yield replace(_draft("model", kind, size), flops=5 * size.rows * size.n)


@dataclass(frozen=True)
class SoftmaxGeometry:
    rows: Count
    n: Width
    _: KW_ONLY
    dtype: FloatType = None
    scale: Annotated[float | None, click.FloatRange(2.0**-8, 2.0**8)] = None


def _under_scale(kind: _Kind, scale: float) -> _Kind:
    """The kind's logits become z, so that its hazard holds at any scale."""

    def edit(draw: Draws, x: np.ndarray, dtype: np.dtype) -> None:
        if kind.edit:
            kind.edit(draw, x, dtype)
        x /= scale

    return _Kind(kind.hazard, edit, scale)


# Long rows fill a file fast, so they get the kinds that test how partial results meet. Those of
# equal terms stop at CHAIN, as in the default cases: past it they would outlaw a serial sum.
_FOR_LONG_ROWS = ("masked-slices", "lone-peak", "ramps", "scale-temperature")
_AT_A_TYPES_LIMITS = ("finite-masks", "high", "low", "far-below")


def at_shape(g: SoftmaxGeometry) -> Iterator[Draft]:
    kinds = {
        "model": _Kind("Ordinary logits."),
        "tails": _Kind("The ends of a row hold much of its sum.", _probes),
        **{name: kind for name, kind in _KINDS.items() if g.n <= CHAIN or name in _FOR_LONG_ROWS},
    }
    if g.scale:
        kinds = {
            name: _under_scale(kind, g.scale)
            for name, kind in kinds.items()
            if not kind.scale and name not in _AT_A_TYPES_LIMITS
        } | {"scale": _scaled("A peak that is scaled twice, or never, overflows.", g.scale)}
    for size in sizes(g.dtype, g.rows, g.n):
        profiles = ["f32"] if size.dtype == F16 and g.n > 65504 else None  # the sum may reach n
        for name, kind in kinds.items():
            flops = 5 * g.rows * g.n if name == "model" else None
            yield replace(_draft(name, kind, size), profiles=profiles, flops=flops)
