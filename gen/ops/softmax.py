"""softmax: x [rows, n] -> y [rows, n], both of one type: f32, f16 or bf16.

    z = x · scale                   scale is positive
    y = exp(z - max z) / Σ exp(z - max z)        along each row

-inf masks an element, whose y is exactly 0. A row that is all masked, or holds NaN or +inf, is
unspecified, and changes no other row.

f32:  float32 arithmetic.
half: scale, z, z - max z, the terms, their float32 sum and its reciprocal may be 16-bit.
"""

from collections.abc import Callable
from functools import partial

import ml_dtypes
import numpy as np

from kernelgate.dtypes import BF16, F16, F32, F64, cast, rounded, ulp

from ..define.bounds import FLUSHED, U32, bounded
from ..define.operation import Expected, Model, Stage, Stages, models, operation
from ..define.roundings import truncated
from .rows import (
    WRONG_SUMS,
    flushed_in_f16,
    in_lanes,
    maybe_rounded,
    peak,
    sum_drift,
    then_rounded,
    total,
    without_tail,
)
from .softmax_cases import at_shape, drafts

LOG2_E = 1 / np.log(2)
_UNDERFLOW = 200  # this far under the peak, no type holds the result
_LARGEST_INEXACT = 2.0**18  # any larger peak in a case is a power of two, whose products are exact


def exp(power: np.ndarray) -> np.ndarray:
    """Exact, but with float32's range, so that a wrong peak overflows as it would in a kernel."""
    terms = np.exp(power)
    return np.where(power > 88.72, np.inf, terms * (power > -103.97))


def reference(
    x: np.ndarray,
    *,
    scale: float = 1.0,
    logits: Stage = lambda x, scale, dtype: x * scale,
    peak: Stage = peak,
    terms: Stage = lambda z, peak, dtype: exp(z - peak),
    total: Stage = total,
    divide: Stage = lambda terms, total, dtype: terms / total,
) -> np.ndarray:
    z = logits(x.astype(F64), scale, x.dtype)
    e = terms(z, peak(z), x.dtype)
    return divide(e, total(e), x.dtype)


def _rescalings(z: np.ndarray, y: np.ndarray) -> np.ndarray:
    """How often an online softmax rescales the average term: at later records, and in a tree."""
    is_record = np.diff(np.maximum.accumulate(z, axis=1), axis=1, prepend=-np.inf) > 0
    return total(y * (total(is_record) - is_record.cumsum(axis=1))) + np.log2(z.shape[1])


def _drift(x: np.ndarray, scale: float, y: np.ndarray, narrow: np.dtype | None) -> np.ndarray:
    """The worst error of y before its last rounding. `narrow` is the type of profile `half`."""
    z = x.astype(F64) * scale
    depth = np.minimum(peak(z) - z, _UNDERFLOW)
    size, peak_size = (np.minimum(np.abs(v), _LARGEST_INEXACT) for v in (peak(z) - depth, peak(z)))
    # An error in a power is a relative error in its term. z and its peak may each be rounded twice,
    # by scale and by log2 e; their difference by both constants and two operations; exp by 4 ulp.
    power_error = U32 * (2 * size + 2 * peak_size + 4 * depth + 8)
    e, e_error = np.exp(-depth), np.zeros(y.shape)
    if narrow:
        # The difference; with a scale also z or a second product, and the scale itself.
        rounding = float(ml_dtypes.finfo(narrow).eps) / 2
        power_error += rounding * (depth + (scale != 1) * (size + 2 * depth))
        e_error = np.minimum(ulp(e * np.exp(power_error), narrow) / 2, e) * (depth > 0)

    # The sum's own error; 4 U a rescaling; 4 U for the division, or for each unit of log Σ.
    relative = sum_drift(y) + 4 * U32 * (_rescalings(z, y) + 1 + np.log(total(e)))
    e_low = np.maximum(e * np.exp(-power_error) - e_error, 0)
    e_high = e * np.exp(power_error) + e_error
    low, high = total(e_low) * (1 - relative), total(e_high) * (1 + relative)
    least, most = 1 / high, 1 / low
    if narrow:  # the sum and its reciprocal
        low, high = maybe_rounded(low, high, narrow)
        least, most = maybe_rounded(1 / high, 1 / low, narrow)
    return np.where(np.isfinite(z), np.maximum(e_high * most - y, y - e_low * least) + FLUSHED, 0)


def expect(x: np.ndarray, *, scale: float = 1.0, profile: str) -> Expected:
    y = reference(x, scale=scale)
    drift = _drift(x, scale, y, x.dtype if profile == "half" and x.dtype != F32 else None)
    specified = None if np.isfinite(y).all() else np.isfinite(peak(y)).repeat(x.shape[1], axis=1)
    rule = bounded("y", y, x.dtype, drift=drift, specified=specified)
    return Expected({"y": cast(y, x.dtype)}, [rule])


_SCALED = then_rounded(lambda x, scale, dtype: x * rounded(scale, F32), F32)


def _float32_terms(z: np.ndarray, peak: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return np.exp((z - peak).astype(F32))


def _base_two(x: np.ndarray, *, scale: float = 1.0, fused: bool) -> np.ndarray:
    """log2 e is folded into the scale, as in FlashAttention, and exp2 is 2 ulp off either way."""
    wide, factor = x.astype(F64), rounded(rounded(scale, F32) * rounded(LOG2_E, F32), F32)
    power = wide * factor if fused else rounded(wide * factor, F32)
    e = np.exp2(rounded(power - rounded(peak(wide) * factor, F32), F32))
    e = rounded(e * (1 + 4 * U32 * (-1) ** np.arange(x.shape[1])), F32) * (e >= FLUSHED)
    return e * rounded(1 / in_lanes(e, 32), F32)


def _online(
    x: np.ndarray,
    *,
    scale: float = 1.0,
    lowest: float = float(np.finfo(F32).min),
    rescale: Stage = np.exp,
    merge: Stage = np.exp,
) -> np.ndarray:
    """Lanes keep a running peak and sum in float32, and merge them at the end."""
    z = x.astype(F32) * np.float32(scale)
    lanes = 32 if z.shape[1] <= 4096 else 1024
    padded = np.pad(z, ((0, 0), (0, -z.shape[1] % lanes)), constant_values=-np.inf)
    top, sums = np.full((len(z), lanes), lowest, F32), np.zeros((len(z), lanes), F32)
    for step in np.split(padded, padded.shape[1] // lanes, axis=1):
        previous, top = top, np.maximum(top, step)
        sums = sums * rescale(previous - top) + np.exp(step - top)
    return np.exp(z - peak(top)) / total(sums * merge(top - peak(top)))


def _log_sum_exp(x: np.ndarray, *, scale: float = 1.0) -> np.ndarray:
    z = x.astype(F32) * np.float32(scale)
    return np.exp(z - (peak(z) + np.log(total(np.exp(z - peak(z))))))


_ROUNDED_LOGITS: Stages = {"logits": then_rounded(_SCALED)}
_ROUNDED_TERMS: Stages = {"terms": then_rounded(_float32_terms)}
_ROUNDED_DIFFERENCE: Stages = {"terms": lambda z, peak, dtype: exp(rounded(z - peak, dtype))}
_ROUNDED_SUM: Stages = {"divide": lambda e, total, dtype: e / rounded(total, dtype)}
_CORRECT_IN_HALF: dict[str, Stages] = {
    "x · scale in the tensors' type": _ROUNDED_LOGITS,
    "exponentials in the tensors' type": _ROUNDED_TERMS,
    "every step in the tensors' type": {
        "logits": then_rounded(lambda x, scale, dtype: x * rounded(scale, dtype)),
        "terms": then_rounded(_ROUNDED_DIFFERENCE["terms"]),
        "total": partial(in_lanes, lanes=32),
        "divide": lambda e, total, dtype: e * rounded(1 / rounded(total, dtype), dtype),
    },
}


def _logits(logits: Callable[[np.ndarray, float], np.ndarray]) -> Stages:
    return {"logits": lambda x, scale, dtype: logits(x, scale)}


def _exp(function: Stage) -> Stages:
    return {"terms": lambda z, peak, dtype: function(z - peak)}


def _stored(store: Stage) -> Stages:
    return {"divide": lambda e, total, dtype: store(e / total, dtype)}


def _peak_from(start: float) -> Stages:
    return {"peak": lambda z: np.maximum(peak(z), start)}


def _polynomial_exp(power: np.ndarray, coefficients: list[float]) -> np.ndarray:
    """2 to the whole part of the power, times a polynomial in its fraction."""
    whole, fraction = np.divmod(np.maximum(power, -_UNDERFLOW) * LOG2_E, 1)
    return np.exp2(whole) * np.polyval(coefficients, fraction) * (power > -_UNDERFLOW)


_WRONG: dict[str, Stages] = {
    "scale is ignored": _logits(lambda x, scale: x),
    "x is divided by scale, as by a temperature": _logits(lambda x, scale: x / scale),
    "scale is applied twice": _logits(lambda x, scale: x * scale**2),
    "scale is rounded to bf16": _logits(lambda x, scale: x * rounded(scale, BF16)),
    "x passes through f16": _logits(lambda x, scale: rounded(x, F16) * scale),
    "x is clamped to ±65,504": _logits(lambda x, scale: np.clip(x, -65504, 65504) * scale),
    "masked elements count as 0": _logits(lambda x, scale: np.where(x == -np.inf, 0, x) * scale),
    "the peak is not subtracted": {"peak": lambda z: np.zeros((len(z), 1))},
    "the peak starts at 0": _peak_from(0),
    "the peak starts at -10,000": _peak_from(-1e4),
    "the peak starts at -1e20": _peak_from(-1e20),
    "the peak is the largest magnitude": {
        "peak": lambda z: peak(np.abs(np.where(z > -np.inf, z, 0)))
    },
    "the peak misses the last element": {"peak": lambda z: peak(z[:, : max(z.shape[1] - 1, 1)])},
    "the peak covers only the first 1,024 elements": {"peak": lambda z: peak(z[:, :1024])},
    "one peak serves every row": {"peak": lambda z: np.full((len(z), 1), z.max())},
    "exp2 is used without log2 e": _exp(np.exp2),
    "log2 e is cut to 1.44": _exp(lambda power: np.exp2(1.44 * power)),
    "exp is a linear bit trick": _exp(partial(_polynomial_exp, coefficients=[1, 1])),
    "exp is a cubic": _exp(partial(_polynomial_exp, coefficients=[0.0771, 0.2276, 0.6951, 1])),
    "exp comes from an f16 table": _exp(lambda power: rounded(exp(rounded(power, F16)), F16)),
    "terms under exp(-20) are dropped": _exp(lambda power: exp(power) * (power > -20)),
    "the power is clamped at -80, so masks leak": _exp(lambda power: exp(np.maximum(power, -80))),
    "an epsilon of 1e-5 is added to the sum": {"total": lambda e: total(e) + 1e-5},
    "the sum starts at 1": {"total": lambda e: total(e) + 1},
    "the sum is stored as f16": {"total": then_rounded(total, F16)},
    "the terms are not divided by their sum": {"divide": lambda e, total, dtype: e},
    "y is the logarithm of the softmax": _stored(lambda y, dtype: np.log(y)),
    "y is all zeros": _stored(lambda y, dtype: np.zeros_like(y)),
    "y is truncated, not rounded": _stored(truncated),
    "y passes through bf16": _stored(lambda y, dtype: rounded(y, BF16)),
    "y is zero past the last whole vector": _stored(lambda y, dtype: without_tail(y)),
    "f16 subnormals are flushed in y": _stored(flushed_in_f16),
    **{f"the sum {how}": {"total": wrong} for how, wrong in WRONG_SUMS.items()},
}
_WRONG_IN_F32: dict[str, Stages] = {
    "x · scale is rounded to the tensors' type": _ROUNDED_LOGITS,
    "x - peak is rounded to the tensors' type": _ROUNDED_DIFFERENCE,
    "the exponentials are rounded to the tensors' type": _ROUNDED_TERMS,
    "the sum is rounded to the tensors' type": _ROUNDED_SUM,
}


def _zero_padding(x: np.ndarray, *, scale: float = 1.0) -> np.ndarray:
    return reference(np.pad(x, ((0, 0), (0, -x.shape[1] % 32))), scale=scale)[:, : x.shape[1]]


def _unscaled_peak(x: np.ndarray, *, scale: float = 1.0) -> np.ndarray:
    return reference(x, scale=scale, peak=lambda z: peak(z) / scale)


OPERATION = operation(x="rows columns", y="rows columns")(reference).using(
    name="softmax",
    family="softmax",
    expect=expect,
    cases=drafts,
    at_shape=at_shape,
    variants=[
        Model(
            "three passes and one serial float32 sum",
            partial(
                reference, logits=_SCALED, terms=_float32_terms, total=partial(in_lanes, lanes=1)
            ),
        ),
        Model("a fast exp2 of x · c - peak · c", partial(_base_two, fused=False)),
        Model("a fast exp2 of a fused multiply-add", partial(_base_two, fused=True)),
        Model("online, in lanes", _online),
        Model("exp(z - log Σ exp z)", _log_sum_exp),
        *models(reference, _CORRECT_IN_HALF, "half"),
    ],
    mistakes=[
        *models(reference, _WRONG),
        *models(reference, _WRONG_IN_F32, "f32"),
        Model("padding to a warp counts as logits of 0", _zero_padding),
        Model("the peak is taken before scaling", _unscaled_peak),
        Model("an online sum gives NaN on a slice of -inf", partial(_online, lowest=-np.inf)),
        Model(
            "an online sum is not rescaled at a new peak", partial(_online, rescale=np.ones_like)
        ),
        Model("lanes' sums are merged without rescaling", partial(_online, merge=np.ones_like)),
        Model("each column is normalised", lambda x, scale=1.0: reference(x.T, scale=scale).T),
    ],
)
