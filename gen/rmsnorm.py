"""rmsnorm: x [rows, n], weight [n] -> y [rows, n], all of one type: f32, f16 or bf16.

    y = x / √(mean(x²) + eps) · (weight_offset + weight)

With `residual` [rows, n], residual_out = x + residual rounded once, and either it or the unrounded
sum takes x's place. A row that holds NaN or infinity is unspecified, and changes no other row.

f32:  float32 arithmetic; the normalised x may be rounded to the type before its weight.
half: any elementwise result may be rounded to the type; the sum of squares is still float32.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from kernelgate.case import Signature
from kernelgate.dtypes import BF16, F16, F32, F64, cast, rounded
from kernelgate.errors import Unsupported
from kernelgate.gen.bounds import U32, bounded
from kernelgate.gen.draws import Draws
from kernelgate.gen.operation import Arrays, Draft, Expected, Model, Operation
from kernelgate.gen.roundings import ties_away, truncated
from kernelgate.gen.rows import (
    AXES,
    PROFILES,
    TYPES,
    WRONG_SUMS,
    Interval,
    Stage,
    case_id,
    down_rows,
    few_columns,
    in_lanes,
    maybe_rounded,
    sizes,
    sum_drift,
    total,
    without_tail,
)
from kernelgate.rules import Rule
from kernelgate.rules.elementwise import Exact


def reference(
    x: np.ndarray,
    weight: np.ndarray,
    residual: np.ndarray | None = None,
    *,
    eps: float,
    weight_offset: float = 0.0,
    source: Stage = lambda x, residual, dtype: x + residual,
    residual_out: Stage = lambda x, residual, dtype: rounded(x + residual, dtype),
    mean_square: Stage = lambda h, dtype: total(h**2) / h.shape[1],
    rstd: Stage = lambda mean, eps, dtype: 1 / np.sqrt(mean + eps),
    gain: Stage = lambda weight, offset, dtype: offset + weight,
    product: Stage = lambda h, rstd, gain, dtype: h * rstd * gain,
) -> Arrays:
    """Every stage is also given the tensors' type."""
    h, outputs = x.astype(F64), {}
    if residual is not None:
        outputs["residual_out"] = residual_out(h, residual.astype(F64), x.dtype)
        h = source(h, residual.astype(F64), x.dtype)
    factor = rstd(mean_square(h, x.dtype), eps, x.dtype)
    y = product(h, factor, gain(weight.astype(F64), weight_offset, x.dtype), x.dtype)
    return {"y": y} | outputs


def _rstd_range(sources: list[np.ndarray], eps: float, narrow: np.dtype | None) -> Interval:
    """Each row's least and greatest legitimate rstd. `narrow` is the type of profile `half`."""

    def step(low: Any, high: Any, roundings: int) -> Interval:
        low, high = low * (1 - roundings * U32), high * (1 + roundings * U32)
        return maybe_rounded(low, high, narrow) if narrow else (low, high)

    squares = [h**2 for h in sources]
    squares += [rounded(terms, narrow) for terms in squares] if narrow else []
    means = [(total(t) + side * sum_drift(t)) / t.shape[1] for t in squares for side in (-1, 1)]
    # x + residual (twice over, being squared), the square, 1 / n and its product.
    low, high = step(np.min(means, axis=0), np.max(means, axis=0), 5)
    eps_low, eps_high = step(eps, eps, 1)
    low, high = step(low + eps_low, high + eps_high, 1)
    # An approximate root and an approximate reciprocal are good to 2 ulp, or 4 U, each.
    low, high = step(np.sqrt(low), np.sqrt(high), 4)
    return step(1 / high, 1 / low, 4)


def _rounding_first(h: np.ndarray, rstd: Any, gain: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return rounded(h * rstd, dtype) * gain


def _weight_first(h: np.ndarray, rstd: Any, gain: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return rounded(h * gain, dtype) * rstd


def _factors_first(h: np.ndarray, rstd: Any, gain: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return h * rounded(rstd * gain, dtype)


def expect(
    x: np.ndarray,
    weight: np.ndarray,
    residual: np.ndarray | None = None,
    *,
    eps: float,
    weight_offset: float = 0.0,
    profile: str,
) -> Expected:
    exact = reference(x, weight, residual, eps=eps, weight_offset=weight_offset)
    outputs = {name: cast(values, x.dtype) for name, values in exact.items()}
    sources, gain = [x.astype(F64)], weight_offset + weight.astype(F64)
    rules: list[Rule] = []
    if residual is not None:
        sources = [sources[0] + residual.astype(F64), exact["residual_out"]]
        rules.append(Exact("residual_out", outputs["residual_out"]))

    is_half = profile == "half" and x.dtype != F32
    low, high = _rstd_range(sources, eps, x.dtype if is_half else None)
    # 16-bit roundings are worked out, not modelled as noise: where a factor is near 1, a whole row
    # rounds one way. Each product is monotonic in rstd, so the ends of its range cover the rest.
    products: list[Stage] = [lambda h, rstd, gain, dtype: h * rstd * gain]
    products += [_rounding_first] * (x.dtype != F32) + [_weight_first, _factors_first] * is_half
    gains = [gain, rounded(gain, x.dtype)] if is_half and weight_offset else [gain]
    choices = itertools.product(products, sources, (low, high), gains)
    also = [product(*operands, x.dtype) for product, *operands in choices]
    also = also if x.dtype == F32 else [rounded(y, x.dtype) for y in also]
    # x + residual, the offset, its sum and the first product; h · rstd may multiply each part.
    drift = 4 * U32 * np.abs(sources[0]) * high * (abs(weight_offset) + np.abs(weight.astype(F64)))
    finite = np.isfinite(sources[0]).all(axis=1, keepdims=True)
    specified = None if finite.all() else finite.repeat(x.shape[1], axis=1)
    rules.insert(0, bounded("y", exact["y"], x.dtype, drift=drift, also=also, specified=specified))
    batch = dict.fromkeys(["x", "residual", *outputs], 0)
    return Expected(outputs, rules, dict.fromkeys(outputs, AXES), batch)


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
    t.weight[1] = -1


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


def _inputs(draw: Draws, kind: _Kind, dtype: np.dtype, rows: int, n: int) -> Arrays:
    weight = draw.signs("weight sign", n) * draw.uniform("weight", n, 0.25, 2)
    x = draw.normal("x", (rows, n))
    residual = draw.normal("residual", x.shape) if kind.residual else np.zeros(x.shape)
    if kind.edit:
        kind.edit(_Tensors(draw, dtype, x, weight, residual))
    inputs = {"x": x, "weight": weight} | ({"residual": residual} if kind.residual else {})
    return {name: cast(values, dtype) for name, values in inputs.items()}


def _draft(
    name: str,
    kind: _Kind,
    dtype: np.dtype,
    rows: int,
    n: int,
    stored_rows: int | None = None,
    timed: bool = False,
) -> Draft:
    return Draft(
        case_id("rmsnorm", dtype, name, rows, n),
        kind.hazard,
        partial(_inputs, kind=kind, dtype=dtype, rows=stored_rows or rows, n=n),
        {"eps": 1e-5, **kind.params},
        repeated=dict.fromkeys(["x", "residual", "y", "residual_out"], (rows, n)),
        profiles=None if kind.fits_f16 or dtype != F16 else ["f32"],
        flops=4 * rows * n if timed else None,
    )


def drafts() -> Iterator[Draft]:
    for dtype in TYPES:
        yield _draft("basic", _Kind("Ordinary values."), dtype, 4, 32)
    for size in sizes():
        kind = _Kind(size.hazard, _probes)
        yield _draft(size.kind, kind, size.dtype, size.rows, size.n, size.stored_rows)
    for name, kind in _KINDS.items():
        # Narrow rows show the most. Every kind meets each type, and one vectorised width.
        wide = F16 if name in ("large-sum", "huge", "outliers") else BF16
        for dtype in TYPES:
            yield _draft(name, kind, dtype, 5, 2048 if dtype == wide else 33)

    kind = _Kind("The fused add and the offset, on each path.", _probes, _GEMMA, residual=True)
    shapes = (3, 1), (3, 128), (7, 769), (3, 3584), (3, 4096), (2, 8193), (2, 16392), (1, 33001)
    for dtype, (rows, n) in zip(itertools.cycle((F16, BF16, F32)), shapes):
        yield _draft("residual-tails", kind, dtype, rows, n)

    kind = _Kind("A model's shape, in decoding and in prefill.")
    yield _draft("model", kind, BF16, 1, 4096, timed=True)
    yield _draft("model", kind, BF16, 8192, 4096, stored_rows=7, timed=True)


def _summed(lanes: int) -> Stage:
    return lambda h, dtype: rounded(in_lanes(h**2, lanes) * rounded(1 / h.shape[1], F32), F32)


def _float32_rstd(mean: np.ndarray, eps: float, dtype: np.dtype, ulps: int = 0) -> np.ndarray:
    root = np.sqrt(mean.astype(F32) + np.float32(eps))
    return rounded(1 / root * np.float32(1 + 2 * ulps * U32), F32)


def _rounded_sum(x: np.ndarray, residual: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return rounded(x + residual, dtype)


def _in(stage: Stage, dtype: np.dtype | None = None) -> Stage:
    """The stage with its result rounded, by default to the tensors' type."""
    return lambda *arguments: rounded(stage(*arguments), dtype or arguments[-1])


_ROUNDED_GAIN = _in(lambda weight, offset, dtype: offset + weight)
_CORRECT: dict[str, dict[str, Stage]] = {
    "one serial float32 sum": {"mean_square": _summed(1), "rstd": _float32_rstd},
    "32 lanes, a high fast rsqrt, and the weight first": {
        "mean_square": _summed(32),
        "rstd": partial(_float32_rstd, ulps=2),
        "product": lambda h, rstd, gain, dtype: rounded(h * rounded(gain, F32), F32) * rstd,
    },
    "1,024 lanes, a low fast rsqrt, and the rounded residual": {
        "source": _rounded_sum,
        "mean_square": _summed(1024),
        "rstd": partial(_float32_rstd, ulps=-2),
    },
    "Llama's rounding before the weight": {"rstd": _float32_rstd, "product": _rounding_first},
    "the rounded residual, rounded again before the weight": {
        "source": _rounded_sum,
        "mean_square": _summed(8),
        "product": _rounding_first,
    },
}
_CORRECT_IN_HALF: dict[str, dict[str, Stage]] = {
    "rstd in the tensors' type": {"rstd": _in(_float32_rstd), "product": _rounding_first},
    "the weight first, in the tensors' type": {"gain": _ROUNDED_GAIN, "product": _weight_first},
    "every step in the tensors' type": {
        "source": _rounded_sum,
        "mean_square": _in(lambda h, dtype: in_lanes(rounded(h**2, dtype), 32) / h.shape[1]),
        "rstd": _in(lambda mean, eps, dtype: rounded(mean + eps, dtype) ** -0.5),
        "gain": _ROUNDED_GAIN,
        "product": _rounding_first,
    },
}


def _mean(mean_square: Callable[[np.ndarray, int], np.ndarray]) -> dict[str, Stage]:
    return {"mean_square": lambda h, dtype: mean_square(h, h.shape[1])}


def _sum_of_squares(summed: Stage) -> dict[str, Stage]:
    return _mean(lambda h, n: summed(h**2) / n)


def _rstd(rstd: Callable[[np.ndarray, float], np.ndarray]) -> dict[str, Stage]:
    return {"rstd": lambda mean, eps, dtype: rstd(mean, eps)}


def _gain(gain: Callable[[np.ndarray, float], np.ndarray]) -> dict[str, Stage]:
    return {"gain": lambda weight, offset, dtype: gain(weight, offset)}


def _stored(store: Stage) -> dict[str, Stage]:
    return {"product": lambda h, rstd, gain, dtype: store(h * rstd * gain, dtype)}


def _one_newton_step(mean: np.ndarray, eps: float) -> np.ndarray:
    variance = (mean + eps).astype(F32)
    guess = (0x5F3759DF - (variance.view(np.int32) >> 1)).view(F32)
    return guess * (1.5 - 0.5 * variance * guess * guess)


def _flushed(h: np.ndarray, rstd: np.ndarray, gain: np.ndarray, dtype: np.dtype) -> np.ndarray:
    y = h * rstd * gain
    return y * (np.abs(y) >= 2.0**-14) if dtype == F16 else y


_WRONG: dict[str, dict[str, Stage]] = {
    "eps is added outside the root": _rstd(lambda mean, eps: 1 / (np.sqrt(mean) + eps)),
    "eps is left out": _rstd(lambda mean, eps: mean**-0.5),
    "eps is a floor, not an addend": _rstd(lambda mean, eps: np.maximum(mean, eps) ** -0.5),
    "eps is fixed at 1e-6": _rstd(lambda mean, eps: (mean + 1e-6) ** -0.5),
    "eps is fixed at 1e-5": _rstd(lambda mean, eps: (mean + 1e-5) ** -0.5),
    "an eps of 0 is taken for unset": _rstd(lambda mean, eps: (mean + (eps or 1e-6)) ** -0.5),
    "eps is rounded to f16": _rstd(lambda mean, eps: (mean + rounded(eps, F16)) ** -0.5),
    "the root is left out": _rstd(lambda mean, eps: 1 / (mean + eps)),
    "rsqrt is a bit trick with one Newton step": _rstd(_one_newton_step),
    "rsqrt is a 12-bit estimate": _rstd(lambda mean, eps: truncated((mean + eps) ** -0.5, F16)),
    "the mean divides by n - 1": _mean(lambda h, n: total(h**2) / (n - 1)),
    "the mean divides by a padded width": _mean(lambda h, n: total(h**2) / (n + -n % 32)),
    "the sum of squares is not divided by n": _mean(lambda h, n: total(h**2)),
    "the variance stands for the mean square": _mean(lambda h, n: h.var(axis=1, keepdims=True)),
    "the mean of |x| stands for the RMS": _mean(lambda h, n: (total(np.abs(h)) / n) ** 2),
    "the sum of squares is stored as f16": _mean(lambda h, n: rounded(total(h**2), F16) / n),
    "the weight is ignored": _gain(lambda w, offset: np.ones_like(w)),
    "weight_offset is ignored": _gain(lambda w, offset: w),
    "1 is always added to the weight": _gain(lambda w, offset: 1 + w),
    "any weight_offset counts as 1": _gain(lambda w, offset: bool(offset) + w),
    "the weight's index wraps at 1,024": _gain(
        lambda w, offset: offset + np.resize(w[:1024], len(w))
    ),
    "neighbouring weights are swapped": _gain(
        lambda w, offset: offset + w.take(np.arange(len(w)) ^ 1, mode="clip")
    ),
    "the weight is rounded to bf16": _gain(lambda w, offset: offset + rounded(w, BF16)),
    "the mean is subtracted, as in LayerNorm": {
        **_mean(lambda h, n: h.var(axis=1, keepdims=True)),
        "product": lambda h, rstd, gain, dtype: (h - h.mean(axis=1, keepdims=True)) * rstd * gain,
    },
    "y is truncated, not rounded": _stored(truncated),
    "y passes through f16": _stored(lambda y, dtype: rounded(y, F16)),
    "y passes through bf16": _stored(lambda y, dtype: rounded(y, BF16)),
    "y is zero past the last whole vector": _stored(lambda y, dtype: without_tail(y)),
    "f16 subnormals are flushed in y": {"product": _flushed},
    "x is normalised without its residual": {"source": lambda x, residual, dtype: x},
    "the residual is added twice": {"source": lambda x, residual, dtype: x + 2 * residual},
    "residual_out is the old residual": {"residual_out": lambda x, residual, dtype: residual},
    "residual_out is truncated": {"residual_out": lambda x, r, dtype: truncated(x + r, dtype)},
    "residual_out rounds ties away": {"residual_out": lambda x, r, dtype: ties_away(x + r, dtype)},
    **{f"the sum of squares {how}": _sum_of_squares(wrong) for how, wrong in WRONG_SUMS.items()},
}
_WRONG_IN_F32: dict[str, dict[str, Stage]] = {
    "the squares are rounded to the tensors' type": {
        "mean_square": lambda h, dtype: total(rounded(h**2, dtype)) / h.shape[1]
    },
    "rstd is rounded to the tensors' type": {"rstd": _in(_float32_rstd)},
    "weight_offset is added in the tensors' type": {"gain": _ROUNDED_GAIN},
    "x · weight is rounded to the tensors' type": {"product": _weight_first},
}


def _eps_in_the_sum(x: np.ndarray, *, eps: float, **case: Any) -> Arrays:
    return reference(x, eps=eps / x.shape[1], **case)


def _weight_before_the_norm(weight: np.ndarray, weight_offset: float = 0.0, **case: Any) -> Arrays:
    weighted = _mean(lambda h, n: total((h * (weight_offset + weight.astype(F64))) ** 2) / n)
    return reference(weight=weight, weight_offset=weight_offset, **case, **weighted)


def _residual_after_the_norm(residual: np.ndarray | None = None, **case: Any) -> Arrays:
    if residual is None:
        raise Unsupported("no residual")
    y = reference(**case)["y"] + residual.astype(F64)
    return reference(residual=residual, **case) | {"y": y}


def _models(table: Mapping[str, dict[str, Stage]], profiles: list[str]) -> list[Model]:
    return [Model(name, partial(reference, **stages), profiles) for name, stages in table.items()]


OPERATION = Operation(
    "rmsnorm",
    Signature(
        "rmsnorm",
        1,
        ["x", "weight"],
        ["eps"],
        {"residual": None, "weight_offset": 0.0},
        ["y", "residual_out"],
        PROFILES,
    ),
    expect,
    drafts,
    _models(_CORRECT, PROFILES) + _models(_CORRECT_IN_HALF, ["half"]),
    [
        *_models(_WRONG, PROFILES),
        *_models(_WRONG_IN_F32, ["f32"]),
        Model("eps is added to the sum, not the mean", _eps_in_the_sum),
        Model("the weight is applied before the norm", _weight_before_the_norm),
        Model("the residual is added after the norm", _residual_after_the_norm),
    ],
)
