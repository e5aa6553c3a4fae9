"""The error model of each primitive step, in float32. docs/rules.md has the derivations.

Each takes the estimates of its arguments, and gives that of its result.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np

from kernelgate.dtypes import F32, rounded

from .bounds import FLUSHED, U32, row_sum, share_of
from .estimate import Estimate, Shared, combined, rearranged
from .trace import Step
from .traced import STAIRS, erf

# The most float32 additions in series that a bound allows for, where an operation's own cases keep
# equal terms out of longer rows. Else any number may be.
CHAIN = 16384
# CUDA's fast sine is 9 U off within ±π; reducing an angle to that range, and from there to the
# turns that the hardware takes, rounds values of up to 2π several times.
SINE_ERROR = 24 * U32
_AS_INFINITE = 138  # exp of this is far past float32, and its errors would be past float64


@dataclass(frozen=True)
class WorkedOut:
    """Names a shared error whose value is known. A kernel makes at most one of a step's."""

    step: Step
    form: int = 0


def constant(value: np.ndarray, folding: Any = 0.0) -> Estimate:
    """One that float32 cannot hold may be computed there, as 1 / √n is, to 2 ulp.

    folding: what float32 parameters make of it, which is more where they cancel, as in 1 - beta.
    """
    wide = value.astype(float)
    if not np.any(folding) and np.array_equal(wide.astype(F32), wide):
        return Estimate(wide)
    own = 4 * U32 * np.abs(wide)
    drift = np.where(folding > own, folding + own, np.where(wide.astype(F32) == wide, 0, own))
    return Estimate(wide, drift).settled()


def _rounding(result: Estimate, units: Any, absolute: Any = 0.0) -> Estimate:
    return result.erring(absolute + FLUSHED * (result.value != 0), units * U32)


def add(a: Estimate, b: Estimate, sign: int = 1) -> Estimate:
    total = combined(a.value + sign * b.value, a, b.times(sign))
    if sign > 0 and (a.ends or b.ends):
        total = replace(total, ends=(a.least + b.least, a.most + b.most))
    if a.value.shape == b.value.shape:
        return _rounding(total, 1)
    # Where one term serves many, a kernel may multiply it out: x · c - peak · c. That rounds each
    # term twice. A huge power of two is the exception, so that a case can have a huge peak.
    sizes = (np.abs(term.value) for term in (a, b))
    apart = sum(size * ((size < 2.0**18) | (np.frexp(size)[0] != 0.5)) for size in sizes)
    return _rounding(total, 1, 2 * U32 * apart)


def negative(a: Estimate) -> Estimate:
    return combined(-a.value, a.times(-1))


def multiply(a: Estimate, b: Estimate, units: int = 1) -> Estimate:
    product = combined(a.value * b.value, a.times(b.value), b.times(a.value))
    product = product.erring(a.radius * b.radius)
    if a is b and np.any(a.radius):
        product = replace(product, ends=(0.0, np.inf))
    elif b.ends and np.all(a.value == 1) and not np.any(a.radius):
        product = replace(product, ends=b.ends)
    return _rounding(product, units)


@dataclass(frozen=True)
class Function:
    exact: Callable[[Any], Any]
    slope: Callable[[Any, Any], Any]  # of the argument and the result, as is `units`
    units: Callable[[Any, Any], Any]  # its relative error, in U
    absolute: float = 0.0
    is_monotonic: bool = True  # if not, |f'| is at most 1
    is_wave: bool = False  # ... and so are |f| and |f''|

    def __call__(self, a: Estimate) -> Estimate:
        x, y = a.value, self.exact(a.value)
        result = Estimate(y)
        if np.any(a.radius):
            low, high = a.least, a.most
            ends = self.exact(low), self.exact(high)
            # An infinity has no error, so one that a kernel may not reach stands as a huge number.
            is_unsure = np.isinf(y) & np.isfinite(x) & np.isfinite(ends).any(axis=0)
            y = np.where(is_unsure, np.copysign(math.exp(_AS_INFINITE), y), y)
            slope = self.slope(x, y)
            down, up = ends[0] - y, ends[1] - y
            reach = np.maximum(np.abs(down), np.abs(up))
            bend = np.maximum(np.abs(down - slope * (low - x)), np.abs(up - slope * (high - x)))
            if self.is_wave:
                reach, bend = np.minimum(a.radius, 2), a.radius**2 / 2
            # Where it bends too much for its slope to say anything, its range is all that is known.
            is_straight = bend < reach / 4
            rest = np.where(is_straight, bend, np.where(np.isfinite(x) & (a.radius != 0), reach, 0))
            a = a if np.isfinite(a.radius).all() else a.only(is_straight)  # inf · 0
            result = combined(y, a.times(np.where(is_straight, slope, 0.0))).erring(rest)
            if self.is_monotonic:
                result = replace(result, ends=(np.minimum(*ends), np.maximum(*ends)))
        return _rounding(result, self.units(x, y), self.absolute)


def _exp(x: np.ndarray) -> np.ndarray:
    return np.exp(np.where(x > _AS_INFINITE, np.inf, x))


def _exp_units(x: np.ndarray, _: np.ndarray) -> np.ndarray:
    """exp2 is good to 4 ulp, after x and log2 e are rounded, and their product."""
    return 8 + 3 * np.minimum(np.abs(x), 2 * _AS_INFINITE)


# The absolute errors admit the usual fast forms: __logf, tanh from exp, erf from a polynomial.
FUNCTIONS = {
    "exp": Function(_exp, lambda x, y: y, _exp_units),
    "expm1": Function(np.expm1, lambda x, y: y + 1, lambda x, y: _exp_units(np.maximum(x, 0), y)),
    "log": Function(np.log, lambda x, y: 1 / x, lambda x, y: 6, 7 * U32),
    "log1p": Function(np.log1p, lambda x, y: 1 / (1 + x), lambda x, y: 8),
    "sqrt": Function(lambda x: np.sqrt(np.maximum(x, 0)), lambda x, y: 0.5 / y, lambda x, y: 4),
    "tanh": Function(np.tanh, lambda x, y: 1 - y * y, lambda x, y: 4, 8 * U32),
    "erf": Function(
        erf, lambda x, y: np.exp(-x * x) * 2 / math.sqrt(math.pi), lambda x, y: 4, 12 * U32
    ),
    "sin": Function(
        np.sin, lambda x, y: np.cos(x), lambda x, y: 0, SINE_ERROR, is_monotonic=False, is_wave=True
    ),
    "cos": Function(
        np.cos,
        lambda x, y: -np.sin(x),
        lambda x, y: 0,
        SINE_ERROR,
        is_monotonic=False,
        is_wave=True,
    ),
    "absolute": Function(np.abs, lambda x, y: np.sign(x), lambda x, y: 0, is_monotonic=False),
    **{name: Function(getattr(np, name), lambda x, y: 0.0, lambda x, y: 0) for name in STAIRS},
}
_RECIPROCAL = Function(np.reciprocal, lambda x, y: -y * y, lambda x, y: 2)


def function(name: str, a: Estimate) -> Estimate:
    result = FUNCTIONS[name](a)
    if name == "sqrt":  # its errors stop at 0, but its value does not
        return replace(result, value=np.sqrt(a.value))
    is_exact = name in STAIRS | {"absolute"} and not np.any(a.radius)
    return Estimate(result.value) if is_exact else result


def reciprocal(a: Estimate) -> Estimate:
    """Good to 1 ulp. The product with it gets another, which makes the 2 ulp of a fast division."""
    has_pole = (a.least <= 0) & (a.most >= 0)
    return _RECIPROCAL(a).erring(np.where(has_pole, np.inf, 0.0) if has_pole.any() else 0.0)


def compare(ufunc: np.ufunc, a: Estimate, b: Estimate) -> Estimate:
    """A truth is 0 or 1, with a drift of 1 where a kernel may find the other."""
    reach = a.radius + b.radius
    is_open = (reach != 0) & ~(np.abs(a.value - b.value) > reach)
    return Estimate(ufunc(a.value, b.value).astype(float), is_open.astype(float))


def logic(ufunc: np.ufunc, *truths: Estimate) -> Estimate:
    value = ufunc(*(truth.value != 0 for truth in truths)).astype(float)
    return Estimate(value, np.minimum(sum(truth.radius for truth in truths), 1))


def where(truth: Estimate, a: Estimate, b: Estimate, *, jumps: bool = True) -> Estimate:
    first, is_open = np.not_equal(truth.value, 0), np.greater(truth.radius, 0)
    value = np.where(first, a.value, b.value)
    result = combined(value, a.only(first & ~is_open), b.only(~first & ~is_open))
    if not np.any(is_open):
        return result
    gap = np.abs(a.value - b.value) if jumps else 0
    return result.erring(np.where(is_open, gap + np.maximum(a.radius, b.radius), 0))


def maximum(ufunc: np.ufunc, a: Estimate, b: Estimate) -> Estimate:
    first = compare(np.greater if ufunc is np.maximum else np.less, a, b)
    return replace(where(first, a, b, jumps=False), value=ufunc(a.value, b.value))


def peak(a: Estimate) -> Estimate:
    """It has the errors of the largest element, or those of any that may overtake it."""
    a = a.keeping(lambda _, one: not one.is_noise).for_a_sum(-1)
    best = np.argmax(a.value, axis=-1, keepdims=True)
    value = np.take_along_axis(a.value, best, -1)
    if not np.any(a.radius):
        return Estimate(value)
    shared = {
        k: Shared(np.take_along_axis(s.slope, best, -1), s.label) for k, s in a.shared.items()
    }
    own = sum((np.abs(s.slope - shared[k].slope) for k, s in a.shared.items()), a.spread + a.drift)
    is_out = a.most < a.least.max(axis=-1, keepdims=True)
    return Estimate(value, np.where(is_out, 0, own).max(axis=-1, keepdims=True), shared=shared)


def _carried(a: Estimate, signed: Any, absolute: Any, squared: Any) -> Estimate:
    """The errors of a weighted sum's terms. The functions sum by the weights, |them| and them².

    Equal terms share a rounding, and so do those that a factor near 1 rounds back: so the worst
    case of the noise counts as drift, as far as it acts like a gain.
    """
    shared = {key: Shared(signed(one.slope), one.label) for key, one in a.shared.items()}
    drift = absolute(a.whole(a.drift)) if np.any(a.drift) else 0.0
    if not a.sources:
        return Estimate(a.value, drift, shared=shared)
    gain = np.abs(signed(np.sign(a.value) * a.spread))
    noise, cap = np.sqrt(squared(a.whole(a.noise) ** 2)), absolute(a.whole(a.spread))
    return Estimate(a.value, drift + gain, noise, np.maximum(cap - gain, 0), a.sources, shared)


def _partial_sums(total: Any, sizes: Any, squares: Any) -> tuple[Any, Any]:
    """A typical partial sum, in an order that knows nothing of the signs; and the largest."""
    largest = (sizes + np.abs(total)) / 2
    return np.minimum(largest, np.sqrt(total**2 + squares)), largest


def summed(step: Step, a: Estimate, *, chain: float, rescales: bool, updates: bool) -> Estimate:
    """An addition loses at most U of its partial sum, and at most the term that it adds.

    Terms of one sign may all lose one way. So a row with few large terms is held tightly at any
    width. `rescales` if the terms are relative to a peak, which an online sum finds as it goes.
    `updates` if a kernel may keep a running mean, as Welford's method does: zeros round that too.
    """
    a, t, running = a.for_a_sum(-1), a.value, step.op == "cumsum"
    total: Any = (lambda terms: np.cumsum(terms, axis=-1)) if running else row_sum
    value, sizes = total(t), total(np.abs(t))
    result = combined(value, _carried(a, total, total, total))
    if a.ends:
        result = replace(result, ends=(total(a.whole(a.least)), total(a.whole(a.most))))
    usual, largest = _partial_sums(value, sizes, total(t * t))
    if running:  # a scan adds the sums of stretches, which are differences of prefixes
        usual = np.clip(2 * np.maximum.accumulate(np.abs(value), axis=-1), usual, largest)
        losses, one_way = U32 * usual * total(t != 0), share_of(value, sizes)
    else:
        if t.size and (t < 0).any():  # the given order may know the signs
            usual = np.maximum(usual, np.abs(np.cumsum(t, axis=-1)).mean(axis=-1, keepdims=True))
        lost = np.clip(t, -U32 * usual, U32 * usual)
        losses = total(np.abs(lost))
        one_way = np.maximum(share_of(value, sizes), share_of(total(lost), losses))
    drift = np.fmin(one_way * losses, (np.inf if running else chain) * U32 * usual)
    if updates:
        drift = np.maximum(drift, min(t.shape[-1], chain) * U32 * usual)
    if rescales and t.size:  # 4 U at each later record, and at each level of a tree
        is_record = np.diff(np.maximum.accumulate(t, axis=-1), axis=-1, prepend=0) > 0
        later = row_sum(is_record) - is_record.cumsum(axis=-1)
        drift = drift + 4 * U32 * (row_sum(t * later) + value * math.log2(t.shape[-1]))
    result = result.erring(np.where(value == 0, drift, 0), share_of(drift, np.abs(value), np.inf))
    if np.any(one_way[losses > 0] < 1):
        noise = np.sqrt(losses * U32 * usual * (1 - one_way**2) / 3)
        result = result.noisy(step, noise, losses * (np.nan_to_num(largest / usual) - one_way))
    # Each prefix holds the errors of those before it.
    return (
        Estimate(value, result.spread + result.drift, shared=result.shared) if running else result
    )


def _largest_errors(dtype: np.dtype) -> tuple[float, float]:
    """Of one rounding: the relative one, and the absolute one among the subnormals."""
    info = ml_dtypes.finfo(dtype)
    return float(info.eps) / 2, float(info.smallest_subnormal) / 2


def _through_product(
    a: Estimate, b: np.ndarray, sizes: np.ndarray, squares: np.ndarray
) -> Estimate:
    """The errors that `a` brings to a @ b. The sizes and squares are those of b."""
    a = a.for_a_sum(-1)
    result = _carried(a, lambda e: e @ b, lambda e: e @ sizes, lambda e: e @ squares)
    if not a.sources:
        return result
    # Every column sees the same errors of `a`. They are alike where few terms hold them, or where
    # the columns of b are; that share is drift.
    variance = a.whole(a.noise) ** 2
    parts = variance * squares.mean(axis=-1)[..., None, :]
    common = row_sum(variance * b.mean(axis=-1)[..., None, :] ** 2)
    alike = share_of(row_sum(parts**2), row_sum(parts) ** 2) + share_of(common, row_sum(parts))
    drift = result.spread * np.sqrt(np.minimum(alike, 1))
    return replace(result, drift=result.drift + drift, cap=result.cap - drift)


def matmul(step: Step, a: Estimate, b: Estimate, narrow: np.dtype | None) -> Estimate:
    """On tensor cores, which cut their sums toward zero. Each term may be rounded to `narrow`."""
    x, w = a.value, b.value
    flip: Any = np.matrix_transpose
    x_sizes, w_sizes, x_squares, w_squares = np.abs(x), np.abs(w), x * x, w * w
    parts = [_through_product(a, w, w_sizes, w_squares)] if np.any(a.radius) else []
    if np.any(b.radius):
        flipped = _through_product(rearranged(flip, [b]), *map(flip, (x, x_sizes, x_squares)))
        parts.append(rearranged(flip, [replace(flipped, value=flip(w) @ flip(x))]))
    result = combined(value := x @ w, *parts)
    if len(parts) == 2:
        result = result.erring(a.whole(a.radius) @ b.whole(b.radius))
    sizes, squares = x_sizes @ w_sizes, x_squares @ w_squares
    terms = np.minimum(row_sum(x != 0), flip(row_sum(flip(w) != 0)))
    usual, largest = _partial_sums(value, sizes, squares)
    # Each term may lose up to an ulp of a partial sum (1.47 U in RMS). After every 8 of them the
    # sum is cut by U on average; the mean partial sum is half the total, ± √(squares / 12).
    cuts = np.minimum(terms, math.ceil(x.shape[-1] / 8))
    drift = U32 * (terms * usual * share_of(value, sizes) + cuts * np.abs(value) / 2)
    noise = U32 * np.sqrt(terms * (1.47 * usual) ** 2 / 3 + cuts**2 * squares / 12)
    result = result.erring(drift + FLUSHED * terms * (sizes > 0))
    if narrow:
        relative, absolute = _largest_errors(narrow)
        result = result.erring(absolute * terms, relative)
        result = result.noisy(step, relative * np.sqrt(squares / 3), relative * sizes)
    return result.noisy(step, noise, 2 * U32 * (terms * largest + sizes))


def rounded_as_it_is(step: Step, a: Estimate, dtype: np.dtype) -> Estimate:
    """A rounding of this very value is worked out: it is made, or it is not."""
    low, nearest, high = (
        np.where(np.isfinite(near := rounded(v, dtype)), near, v)
        for v in (a.least, a.value, a.most)
    )
    is_sure, low, high = low == high, np.minimum(low, a.least), np.maximum(high, a.most)
    drift = np.where(
        is_sure,
        np.maximum(a.most - a.value, a.value - a.least),
        np.maximum(high - a.value, a.value - low),
    )
    made = Shared(np.where(is_sure, nearest - a.value, 0.0))
    return Estimate(a.value, drift, shared={WorkedOut(step): made}, ends=(low, high))


def rounded_at_any_scale(step: Any, a: Estimate, dtype: np.dtype) -> Estimate:
    """Where a kernel may round the value times some factor, only the size of the error is known."""
    (relative, absolute), size = _largest_errors(dtype), np.abs(a.value) + a.radius
    cap = np.minimum(np.maximum(relative * size, absolute), size)
    return a.noisy(step, cap / math.sqrt(3), cap, (absolute, relative))


def absorbing(step: Step, a: Estimate, dtype: np.dtype) -> Estimate:
    """A rounded addition may lose its small term, whose sign may be the same all along a row."""
    lost = np.nan_to_num(rounded(a.value, dtype) - a.value, posinf=0, neginf=0)
    return replace(a, shared={**a.shared, (step, "lost"): Shared(lost, is_noise=True)})


def either(step: Step, *forms: Estimate) -> Estimate:
    """Of the forms' errors, the largest counts. Each keeps the sign of its chief rounding."""
    reaches = []
    shared: dict[Any, Shared] = {}
    for form in forms:
        known = [key for key in form.shared if isinstance(key, WorkedOut)]
        last = sorted(known, key=lambda key: np.count_nonzero(form.shared[key].slope))[-1:]
        kept = form.keeping(lambda key, _, last=last: key in last)  # type: ignore[misc]
        reaches.append(kept.spread + kept.drift + np.abs(form.value - forms[0].value))
        shared |= {WorkedOut(step, len(reaches)): one for one in kept.shared.values()}
    return Estimate(forms[0].value, np.max(np.broadcast_arrays(*reaches), axis=0), shared=shared)
