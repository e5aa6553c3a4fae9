"""rmsnorm: x [rows, n], weight [n] -> y [rows, n], all of one type: f32, f16 or bf16.

    y = x / √(mean(x²) + eps) · (weight_offset + weight)

With `residual` [rows, n], residual_out = x + residual rounded once, and either it or the unrounded
sum takes x's place. A row that holds NaN or infinity is unspecified, and changes no other row.

f32:  float32 arithmetic; the normalised x may be rounded to the type before its weight.
half: so may the squares, their mean, each step to rstd, the gain and the products, but not the sum.
"""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from kernelgate.dtypes import BF16, F16, F32, F64, cast, rounded
from kernelgate.errors import Unsupported
from kernelgate.rules import Rule
from kernelgate.rules.elementwise import Exact

from ..define.bounds import U32, bounded
from ..define.operation import Arrays, Expected, Model, Stage, Stages, models, operation
from ..define.roundings import ties_away, truncated
from .rmsnorm_cases import at_shape, drafts
from .rows import (
    WRONG_SUMS,
    Interval,
    flushed_in_f16,
    in_lanes,
    maybe_rounded,
    sum_drift,
    then_rounded,
    total,
    without_tail,
)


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
    return Expected(outputs, rules)


def _summed(lanes: int) -> Stage:
    return lambda h, dtype: rounded(in_lanes(h**2, lanes) * rounded(1 / h.shape[1], F32), F32)


def _float32_rstd(mean: np.ndarray, eps: float, dtype: np.dtype, ulps: int = 0) -> np.ndarray:
    root = np.sqrt(mean.astype(F32) + np.float32(eps))
    return rounded(1 / root * np.float32(1 + 2 * ulps * U32), F32)


def _rounded_sum(x: np.ndarray, residual: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return rounded(x + residual, dtype)


_ROUNDED_GAIN = then_rounded(lambda weight, offset, dtype: offset + weight)
_CORRECT: dict[str, Stages] = {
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
_CORRECT_IN_HALF: dict[str, Stages] = {
    "rstd in the tensors' type": {"rstd": then_rounded(_float32_rstd), "product": _rounding_first},
    "the weight first, in the tensors' type": {"gain": _ROUNDED_GAIN, "product": _weight_first},
    "every step in the tensors' type": {
        "source": _rounded_sum,
        "mean_square": then_rounded(
            lambda h, dtype: in_lanes(rounded(h**2, dtype), 32) / h.shape[1]
        ),
        "rstd": then_rounded(lambda mean, eps, dtype: rounded(mean + eps, dtype) ** -0.5),
        "gain": _ROUNDED_GAIN,
        "product": _rounding_first,
    },
}


def _mean(mean_square: Callable[[np.ndarray, int], np.ndarray]) -> Stages:
    return {"mean_square": lambda h, dtype: mean_square(h, h.shape[1])}


def _sum_of_squares(summed: Stage) -> Stages:
    return _mean(lambda h, n: summed(h**2) / n)


def _rstd(rstd: Callable[[np.ndarray, float], np.ndarray]) -> Stages:
    return {"rstd": lambda mean, eps, dtype: rstd(mean, eps)}


def _gain(gain: Callable[[np.ndarray, float], np.ndarray]) -> Stages:
    return {"gain": lambda weight, offset, dtype: gain(weight, offset)}


def _stored(store: Stage) -> Stages:
    return {"product": lambda h, rstd, gain, dtype: store(h * rstd * gain, dtype)}


def _one_newton_step(mean: np.ndarray, eps: float) -> np.ndarray:
    variance = (mean + eps).astype(F32)
    guess = (0x5F3759DF - (variance.view(np.int32) >> 1)).view(F32)
    return guess * (1.5 - 0.5 * variance * guess * guess)


_WRONG: dict[str, Stages] = {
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
    "f16 subnormals are flushed in y": _stored(flushed_in_f16),
    "x is normalised without its residual": {"source": lambda x, residual, dtype: x},
    "the residual is added twice": {"source": lambda x, residual, dtype: x + 2 * residual},
    "residual_out is the old residual": {"residual_out": lambda x, residual, dtype: residual},
    "residual_out is truncated": {"residual_out": lambda x, r, dtype: truncated(x + r, dtype)},
    "residual_out rounds ties away": {"residual_out": lambda x, r, dtype: ties_away(x + r, dtype)},
    **{f"the sum of squares {how}": _sum_of_squares(wrong) for how, wrong in WRONG_SUMS.items()},
}
_WRONG_IN_F32: dict[str, Stages] = {
    "the squares are rounded to the tensors' type": {
        "mean_square": lambda h, dtype: total(rounded(h**2, dtype)) / h.shape[1]
    },
    "rstd is rounded to the tensors' type": {"rstd": then_rounded(_float32_rstd)},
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


OPERATION = operation(
    x="rows columns",
    weight="columns",
    residual="rows columns",
    y="rows columns",
    residual_out="rows columns",
)(reference).using(
    name="rmsnorm",
    family="rmsnorm",
    expect=expect,
    cases=drafts,
    at_shape=at_shape,
    variants=models(reference, _CORRECT) + models(reference, _CORRECT_IN_HALF, "half"),
    mistakes=[
        *models(reference, _WRONG),
        *models(reference, _WRONG_IN_F32, "f32"),
        Model("eps is added to the sum, not the mean", _eps_in_the_sum),
        Model("the weight is applied before the norm", _weight_before_the_norm),
        Model("the residual is added after the norm", _residual_after_the_norm),
    ],
)
