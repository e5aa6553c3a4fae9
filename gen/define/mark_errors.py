"""The error model of each mark in marks.py. docs/gemm.md has the derivations."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import ml_dtypes
import numpy as np

from kernelgate.dtypes import BF16, E4M3, F16, F32, rounded

from ..formats import fp8
from .accumulators import FP8_SUM_STEP, aligned_sizes
from .bounds import U32, share_of
from .estimate import Estimate, Shared
from .trace import Step

MOST_PARTS = 32  # of a split sum, where each may be rounded as it joins the others
_TANH_APPROX = 2.0**-16  # tanh.approx.f32 errs by up to 1.1e-5, though PTX promises only 2^-11
_TF32_STEP = 2.0**-10  # of a value, at most
_FP8_DEPTH = 32  # products that one instruction sums


def _narrows(profiles: Sequence[str], profile: str, dtype: np.dtype) -> bool:
    return profile in profiles and dtype in (F16, BF16)


def _rounding(sizes: Any, dtype: np.dtype) -> np.ndarray:
    """The most that rounding a value of up to this size can lose, in any binade."""
    info = ml_dtypes.finfo(dtype)
    subnormal = np.minimum(float(info.smallest_subnormal) / 2, sizes)
    return np.maximum(float(info.eps) / 2 * sizes, subnormal)


def _with(total: Estimate, source: Any, noise: Any, drift: Any, worst: Any) -> Estimate:
    drift = np.minimum(drift, worst)
    return total.erring(drift).noisy(source, noise, worst - drift)


@dataclass(frozen=True)
class _Terms:
    """What the errors of a sum depend on."""

    total: np.ndarray
    sizes: np.ndarray
    squares: np.ndarray
    count: np.ndarray  # of those that are not zero

    @property
    def largest(self) -> np.ndarray:
        """Of the partial sums, in any order."""
        return (self.sizes + np.abs(self.total)) / 2

    @property
    def usual(self) -> np.ndarray:
        return np.minimum(self.largest, np.sqrt(self.total**2 + self.squares))

    @property
    def one_way(self) -> np.ndarray:
        return share_of(self.total, self.sizes)


def _terms(a: np.ndarray, b: np.ndarray) -> _Terms:
    count = np.minimum((a != 0).sum(-1, keepdims=True), (b != 0).sum(-2, keepdims=True))
    return _Terms(a @ b, np.abs(a) @ np.abs(b), (a * a) @ (b * b), count)


def _in_parts(
    t: _Terms, start: Any, dtype: np.dtype, most: float = MOST_PARTS
) -> tuple[Any, Any, Any]:
    """Each part is rounded, and the running sum as each joins it. Equal parts lean one way."""
    parts = np.minimum(t.count, most) * (t.count + (start != 0) > 1)
    each = _rounding(t.usual + start, dtype)
    drift = (parts + 1) / 2 * each * np.maximum(t.one_way, share_of(start, t.usual + start)) ** 2
    reach = np.minimum(t.largest, np.abs(t.total) + 7 * np.sqrt(t.squares)) + start
    drift = np.where(reach > float(ml_dtypes.finfo(dtype).max), np.inf, drift)
    worst = (parts + 1) * _rounding(t.largest + start, dtype) * (parts > 0)
    return each * np.sqrt((parts / 2 + 1) / 3), drift, np.where(np.isinf(drift), np.inf, worst)


def _subnormal_peak(a: np.ndarray, b: np.ndarray, a_size: np.ndarray, b_size: np.ndarray) -> Any:
    """At least the largest aligned size of a product that has a subnormal factor."""
    a_low, b_low = a_size > np.abs(a), b_size > np.abs(b)
    if not (a_low.any() or b_low.any()):
        return 0.0
    squares = (a_size * a_low) ** 2 @ b_size**2 + (a_size * ~a_low) ** 2 @ (b_size * b_low) ** 2
    peaks = a_size.max(-1, keepdims=True) * b_size.max(-2, keepdims=True)
    return np.minimum(np.sqrt(squares), peaks)


def _in_fp8_chains(
    a: np.ndarray, b: np.ndarray, a_size: np.ndarray, b_size: np.ndarray, chain: float
) -> tuple[Any, Any, Any]:
    """Each product, and the sum after each instruction, is cut toward zero by under one step.

    The products' losses have their signs, so they cancel as far as the signs do.
    """
    length = int(min(chain, a.shape[-1]))
    chains, spare = -(-a.shape[-1] // length), -a.shape[-1] % length

    def cut(rows: np.ndarray) -> np.ndarray:
        padded = np.pad(rows, [(0, 0)] * (rows.ndim - 1) + [(0, spare)])
        return padded.reshape(*rows.shape[:-1], chains, length).swapaxes(-2, -3)

    x, w = cut(a), cut(b.mT).mT
    t = _terms(x, w)
    peak = _subnormal_peak(x, w, cut(a_size), cut(b_size.mT).mT) * (t.count > 1)
    step, largest = FP8_SUM_STEP * np.maximum(t.usual, peak), np.maximum(t.largest, peak)
    cuts, alike = np.minimum(t.count, math.ceil(length / _FP8_DEPTH)), t.count * t.one_way**2 / 2
    leaning = step * (np.sign(x) @ np.sign(w) / 2 + np.sign(t.total) * (alike + cuts))
    variance = step**2 * (t.count + alike**2 + cuts**2) / 3
    worst = np.minimum(FP8_SUM_STEP * largest * np.maximum(t.count + 2 * cuts - 2, 0), t.sizes)
    return np.sqrt(variance.sum(-3)), np.abs(leaning.sum(-3)), worst.sum(-3)


def _decoding(
    total: Estimate, source: Any, a: np.ndarray, b: np.ndarray, offset: Any, dtype: np.dtype
) -> Estimate:
    """Two roundings of each weight and of its offset.

    A column has none if the type holds it, and its offsets are powers of two. Equal weights share
    their errors, as a group shares its offset's. A rounded scale is a gain, which keeps its sign.
    """
    is_plain = offset is None or np.isin(np.frexp(offset)[0], (0, 0.5))
    is_rounded = ~((rounded(b, dtype) == b) & is_plain).all(-2, keepdims=True)
    if not is_rounded.any():
        return total
    cap = 2 * _rounding(np.abs(b), dtype) * is_rounded
    gain, worst, squares = a @ np.copysign(cap, b), np.abs(a) @ cap, cap * cap
    drift = np.abs(gain) * share_of(gain, worst) / 2
    if offset is not None:
        cap = 2 * _rounding(offset, dtype) * is_rounded
        drift, worst, squares = (
            drift + np.abs(a @ cap),
            worst + np.abs(a) @ cap,
            squares + cap * cap,
        )
    total = replace(total, shared={**total.shared, source: Shared(gain / 2)})
    return _with(total, source, np.sqrt((a * a) @ squares / 6), drift, worst - np.abs(gain) / 2)


def _cuts(values: np.ndarray) -> list[np.ndarray]:
    """What an operand gains if it is truncated to TF32, rounded to it, or rounded to f16."""
    step = np.ldexp(_TF32_STEP / 2, np.frexp(values)[1])
    down, nearest = (to_integer(values / step) * step for to_integer in (np.trunc, np.rint))
    in_f16 = np.where(np.isfinite(half := rounded(values, F16)), half, nearest)
    return [cut - values for cut in (down, nearest, in_f16)]


def _in_tf32(operand: Estimate, other: np.ndarray) -> tuple[Any, Any, Any]:
    """Of operand @ other. The cuts of an exact operand are known. Those of a computed one may
    each be a whole step, and as a gain."""
    cuts, is_computed = _cuts(operand.value), operand.whole(operand.radius) > 0
    sizes = (np.abs(operand.value) + operand.radius) * is_computed
    cap = np.maximum(np.abs(cuts).max(axis=0), 2 * _rounding(sizes, F16))
    other = other * (1 + _TF32_STEP)  # it is cut too
    gain = _TF32_STEP * np.abs((operand.value * is_computed) @ other)
    drift = np.max([np.abs(cut @ other) for cut in cuts], axis=0) + gain
    return np.sqrt((cap * cap) @ (other * other) / 3), drift, cap @ np.abs(other)


def _unit(values: np.ndarray, axis: int) -> np.ndarray:
    """The largest power of two that divides all the values along an axis."""
    fraction, exponent = np.frexp(values)
    digits = np.ldexp(fraction, 53).astype(np.int64)
    lowest = np.where(digits, np.ldexp(digits & -digits, exponent - 53), np.inf)
    return lowest.min(axis, keepdims=True)


@dataclass(frozen=True)
class Product:
    split: Sequence[str]
    decoded_in: Sequence[str]
    fp8_chain: Mapping[str, float]
    cut_in: Sequence[str]
    f16_chain: Sequence[str]
    given: Sequence[str] = field(default_factory=list)

    @property
    def profiles(self) -> Sequence[str]:
        return [*self.split, *self.decoded_in, *self.cut_in, *self.f16_chain]

    def admits(self, profile: str, dtype: np.dtype) -> tuple[float, bool, float | None, bool]:
        """The most narrow parts of a sum, decoding, the length of an fp8 chain, and TF32."""
        splits, decodes = (_narrows(own, profile, dtype) for own in (self.split, self.decoded_in))
        parts = math.inf if profile in self.f16_chain and dtype == F16 else MOST_PARTS * splits
        return parts, decodes, self.fp8_chain.get(profile), profile in self.cut_in and dtype == F32

    def estimate(self, step: Step, profile: str, dtype: np.dtype, *args: Estimate) -> Estimate:
        result, left, right, *rest = args
        a, b = left.value, right.value
        given = {name: np.abs(one.value) for name, one in zip(self.given, rest, strict=True)}
        start, offset = given.get("start", 0.0), given.get("offset")
        count = np.count_nonzero(a, axis=-1, keepdims=True)
        if offset is not None:  # either sum may lose an ulp at each term
            held = np.abs(a @ offset) + np.sqrt((a * a) @ (offset * offset))
            noise = 3 * U32 * held * np.sqrt(count / 3)
            drift = 2 * U32 * count * held * share_of(a @ offset, sizes := np.abs(a) @ offset)
            result = _with(result, (step, "offset"), noise, drift, 4 * U32 * (count + 1) * sizes)
        result = result.erring(2 * U32 * count * start) if "start" in given else result
        parts, decodes, chain, cuts = self.admits(profile, dtype)
        if cuts:
            result = _with(result, (step, "cut a"), *_in_tf32(left, b))
            swapped = Estimate(b.mT, right.whole(right.radius).mT)
            result = _with(result, (step, "cut b"), *(e.mT for e in _in_tf32(swapped, a.mT)))
        if decodes:
            result = _decoding(result, (step, "b"), a, b, offset, dtype)

        if not (parts or chain):
            return result
        # Partial sums that are few multiples of one unit lose nothing.
        t, unit = _terms(a, b), 0.0
        if not (left.sources or right.sources) and (_unit(a, -1) * 2**12 > np.abs(a)).all(-1).any():
            unit = _unit(a, -1) * _unit(b, -2)
        if chain:
            a_size = aligned_sizes(a, given.get("a_scale", 0.0))
            b_size = aligned_sizes(b, given.get("b_scale", 0.0))
            largest = np.maximum(t.largest, _subnormal_peak(a, b, a_size, b_size))
            is_cut = largest * FP8_SUM_STEP >= unit
            errors = _in_fp8_chains(a, b, a_size, b_size, chain)
            result = _with(result, (step, "fp8"), *(np.where(is_cut, e, 0) for e in errors))
        if parts:
            info = ml_dtypes.finfo(dtype)
            unit = np.minimum(unit, _unit(start[None], 0)) if "start" in given else unit
            fits = (
                t.largest + start <= np.minimum(2 * unit / float(info.eps), float(info.max))
            ) & (unit >= float(info.smallest_subnormal))
            errors = _in_parts(t, start, dtype, parts)
            result = _with(result, (step, "split"), *(np.where(fits, 0, e) for e in errors))
        return result


@dataclass(frozen=True)
class Sum:
    profiles: Sequence[str]

    def admits(self, profile: str, dtype: np.dtype) -> bool:
        return _narrows(self.profiles, profile, dtype)

    def estimate(self, step: Step, profile: str, dtype: np.dtype, *args: Estimate) -> Estimate:
        total, t = args[0], args[1].value
        if not self.admits(profile, dtype):
            return total
        terms = _Terms(total.value, np.abs(t).sum(-1), (t * t).sum(-1), (t != 0).sum(-1))
        return _with(total, step, *_in_parts(terms, 0.0, dtype))


def _near(step: Step, a: Estimate, cap: np.ndarray, closer: np.ndarray) -> Estimate:
    """A rounding of at most `cap`, and no more than the way to a value that it would keep."""
    return a.noisy(step, np.minimum(cap / math.sqrt(3), closer), np.minimum(cap, closer))


@dataclass(frozen=True)
class Narrow:
    profiles: Sequence[str]

    def admits(self, profile: str, dtype: np.dtype) -> bool:
        return _narrows(self.profiles, profile, dtype)

    def estimate(self, step: Step, profile: str, dtype: np.dtype, a: Estimate) -> Estimate:
        if not self.admits(profile, dtype):
            return a
        sizes = np.abs(a.value) + a.radius
        nearest = rounded(a.value, dtype)
        is_open = rounded(a.least, dtype) != rounded(a.most, dtype)
        a = _near(step, a, _rounding(sizes, dtype), np.abs(nearest - a.value) + a.radius * is_open)
        is_lost = sizes > float(ml_dtypes.finfo(dtype).max)
        return a.erring(np.where(is_lost, np.inf, 0)) if is_lost.any() else a


@dataclass(frozen=True)
class Quantized:
    profiles: Sequence[str]
    group: int

    def admits(self, profile: str, dtype: np.dtype) -> bool:
        return profile in self.profiles

    def estimate(self, step: Step, profile: str, dtype: np.dtype, a: Estimate) -> Estimate:
        """The scale is peak / 448, or the power of two above that. A tiny peak may be raised."""
        if not self.admits(profile, dtype):
            return a
        sizes = np.abs(a.value) + a.radius
        peak = fp8.group_peaks(np.abs(a.value), self.group)
        most = fp8.group_peaks(sizes, self.group)
        scales = [
            fp8.scale_of(peak),
            *(fp8.scale_of(one, ceil=True) for one in (peak, np.maximum(most, fp8.LEAST_PEAK))),
        ]
        moves = [np.abs(rounded(a.value / scale, E4M3) * scale - a.value) for scale in scales]
        slip = sizes * (share_of(most - peak, peak) + 4 * U32)  # the scale has the peak's error
        cap = _rounding(sizes / scales[-1], E4M3) * scales[-1]
        closer = np.max(moves, axis=0) + slip + a.radius
        return _near(step, a, cap, np.where(peak < fp8.LEAST_PEAK, cap, closer))


@dataclass(frozen=True)
class Estimated:
    profiles: Sequence[str]

    def admits(self, profile: str, dtype: np.dtype) -> bool:
        return profile in self.profiles

    def estimate(self, step: Step, profile: str, dtype: np.dtype, a: Estimate) -> Estimate:
        return a.erring(0.0, _TANH_APPROX) if self.admits(profile, dtype) else a
