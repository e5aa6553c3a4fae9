"""The pass rules of attention, by hand. docs/attention.md has the derivation.

A formula's steps cannot say that keys are split and rescaled in any way, nor that a score's error
enters the numerator and the denominator alike, which leaves only its product with v - out.
Equal keys are computed once, with their number, and share their errors.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from kernelgate.dtypes import BF16, F16, F32, F64, cast

from ...define.bounds import SIGMAS, U16, U32, UBF16, bounded, row_sum
from ...define.geometry import require
from ...define.operation import Expected
from .reference import Stages, fetch, score, sequences

_F16_LEAST, _F16_MOST = 2.0**-25, 64000  # its error among the subnormals; nearly its largest value
_LIFT = 8  # a running maximum may stand up to ln 8 over the true one
_TANH = 2.0**-11  # of tanh.approx
_VAST = 40  # exp of an error past this says no more, and its powers would overflow
_CHUNK = 1 << 17  # scores at a time, which stay in the cache
_BINS, _MANY_KEYS = 2048, 256


@dataclass(frozen=True)
class _Arithmetic:
    unit: float = 0.0  # the largest relative error of one of its 16-bit roundings
    least: float = 0.0  # ... and the absolute one
    rounds_scores: bool = False
    sums_in_f16: bool = False  # and converts q, k, v, the mask and the scale to it


def _arithmetics(dtype: np.dtype) -> dict[str, _Arithmetic]:
    flash = {F16: _Arithmetic(U16, _F16_LEAST), BF16: _Arithmetic(UBF16)}.get(dtype, _Arithmetic())
    return {
        "flash": flash,
        "f32": _Arithmetic(),
        "half": replace(flash, rounds_scores=dtype != F32),
        "f16_sums": _Arithmetic(max(flash.unit, U16), _F16_LEAST, sums_in_f16=True),
    }


def expect(**case: Any) -> dict[str, Expected]:
    s = Stages(case, {}, F64)
    _check(s, case)
    is_padding = np.repeat(s.kv_lens == 0, s.q_lens)[:, None, None]
    s.q = np.where(is_padding & ~np.isfinite(s.q), 0, s.q)
    by_profile = _arithmetics(s.dtype)
    shape = (*s.q.shape[:2], s.v.shape[-1])
    out, lse = np.zeros(shape), np.zeros(shape[:2])
    errors = {a: (np.zeros((3, *shape)), np.zeros(shape[:2])) for a in by_profile.values()}
    q_rows = np.abs(s.q).reshape(-1, s.q.shape[-1])
    rows_differ = len(np.unique(q_rows, axis=0)) == len(q_rows)
    for rows, counts in _chunks(s):
        chunk = _Rows(s, counts, rows_differ)
        out[rows], lse[rows] = chunk.out.swapaxes(0, 1), chunk.lse[..., 0].T
        for arithmetic, (parts, lse_drift) in list(errors.items()):
            if chunk.overflows(arithmetic):
                del errors[arithmetic]
                continue
            *found, of_lse = chunk.errors(arithmetic)
            parts[:, rows], lse_drift[rows] = np.swapaxes(found, 1, 2), of_lse[..., 0].T

    outputs = {"out": cast(out, s.dtype), "lse": cast(lse, F32)}
    span = shape[2] * (shape[1] if shape[2] < 32 else 1)  # enough for its statistics to tell
    expected = {}
    for arithmetic, ((noise, drift, apart), lse_drift) in errors.items():
        leans = s.dtype != F32
        out_rule = bounded(
            "out", out, s.dtype, noise=noise, drift=drift, apart=apart, span=span, leans=leans
        )
        lse_rule = bounded("lse", lse, F32, drift=lse_drift, span=lse.size)
        expected[arithmetic] = Expected(outputs, [out_rule, replace(lse_rule, any_infinity=True)])
    return {profile: expected[a] for profile, a in by_profile.items() if a in expected}


def _check(s: Stages, case: Mapping[str, Any]) -> None:
    """What a user's own arrays may get wrong."""
    kv_heads = 1 if "cache" in case else case["k_cache" if s.page else "k"].shape[-2]
    require(s.heads % kv_heads == 0, f"{kv_heads} KV heads do not divide {s.heads} heads")
    require(s.causal or not s.window, "a window comes only with causal")
    require(s.mask is None or len(s.q_lens) == 1, "a mask is for one sequence only")
    require((s.k_scale is None) == (s.v_scale is None), "k_scale and v_scale come together")
    require(case.get("value_dim", 0) <= s.dim, "value_dim is past the width of the cache")
    if s.page:
        room = f"a page table of {s.page_table.shape[1]} entries of {s.page}"
        is_within = s.most_keys <= s.page_table.shape[1] * s.page
        require(is_within, f"a length of {s.most_keys} is past {room}")
        require((s.page_table >= 0).all(), "every entry of the page table must be a page")
        counts = (s.kv_lens >= s.q_lens) | (s.kv_lens == 0)
        require(counts.all(), "kv_lens must count the queries' own tokens, or be 0")


def _chunks(s: Stages) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Score a few rows at a time. Yields them, and how often each sees each distinct key."""
    period = math.lcm(len(s.k), len(s.v))
    for rows in sequences(s):
        labels = s.j if s.mask is not None else s.places % max(period, 1)
        distinct, firsts, label = np.unique(labels, return_index=True, return_inverse=True)
        in_order = np.argsort(firsts)
        codes, starts = np.sort(label * (s.kv_len + 1) + s.j), in_order * (s.kv_len + 1)
        fetch(s, distinct if s.mask is None else s.places)
        s.largest_key = np.fmax.reduce(np.abs(s.keys), axis=1, keepdims=True, initial=0)
        step = max(_CHUNK // (len(s.head) * (len(distinct) + 1)), 4)
        for some in (slice(start, start + step) for start in range(0, len(rows), step)):
            below, upto = (np.searchsorted(codes, starts + at[some]) for at in (s.first, s.end))
            counts = np.maximum(upto - below, 0)
            keys = firsts[in_order][used := counts.any(axis=0)]
            fetch(s, s.places[keys])
            score(s, rows[some], keys)
            yield rows[some], counts[:, used]


def _or_zero(logarithms: np.ndarray) -> np.ndarray:
    return np.where(logarithms == -np.inf, 0, logarithms)


def _slope(x: np.ndarray) -> np.ndarray:
    """Of tanh."""
    return 1 - np.tanh(x) ** 2


def _ratio(part: Any, whole: np.ndarray) -> np.ndarray:
    return part / np.maximum(whole, 1e-300)


def _with_last(array: np.ndarray, axis: int, last: Any = 0.0) -> np.ndarray:
    shape = [*array.shape]
    shape[axis] = 1
    return np.concatenate([array, np.broadcast_to(last, shape)], axis)


class _Rows:
    """Some queries of one sequence, as [heads, queries, keys or channels].

    The sink is one more key, whose k and v are 0.
    """

    def __init__(self, s: Stages, counts: np.ndarray, rows_differ: bool) -> None:
        self.rows_differ = rows_differ  # no two have the same scores, and so the same errors
        self.s, self.q = s, s.queries * s.repeats * s.scale
        self.k, self.v = _with_last(s.keys, 1), _with_last(s.values, 1)
        sink = -np.inf if s.sinks is None else s.sinks[s.head, None, None]
        scores = _with_last(np.where(counts > 0, s.biased, -np.inf), 2, sink)
        self.n = _with_last(counts.astype(F64), 1, 1)
        self.peak = _or_zero(scores.max(axis=-1, keepdims=True))
        terms = np.exp(scores - self.peak)
        self.total = row_sum(terms * self.n)
        self.lse, self.p = self.peak + np.log(self.total), _ratio(terms, self.total)
        self.log_p = scores - _or_zero(self.lse)
        self.w = self.p * self.n
        self.out = self.w @ self.v
        self._measure_values()
        self._measure_scores(scores)

    def _measure_values(self) -> None:
        w, v, out = self.w, self.v, self.out
        self.w2, self.v2, self.v_sizes = w * w, v * v, np.abs(v)
        self.is_term = (v != 0).astype(F64)
        self.sizes, self.squares = w @ self.v_sizes, self.w2 @ self.v2
        self.deviation = np.minimum(np.sqrt(self._centred(w)), self.sizes + np.abs(out))
        self.centred_squares = self._centred(self.w2)
        # Where stretches of keys lean away from the mean, their errors may add with one sign.
        self.leaning = np.zeros(out.shape)
        length = max(-(-w.shape[-1] // 4), 32)
        for start in range(0, w.shape[-1] * (w.shape[-1] > length), length):
            keys = slice(start, start + length)
            lean = np.abs(w[..., keys] @ v[:, keys] - out * row_sum(w[..., keys]))
            self.leaning += np.maximum(lean - 3 * np.sqrt(self._centred(self.w2, keys)), 0)
        self.coherent = np.abs(out) + self.leaning
        self.partial = np.minimum(self.sizes, np.sqrt(self.coherent**2 + self.squares))

    def _centred(self, weights: np.ndarray, keys: slice = slice(None)) -> np.ndarray:
        """Σ weights · (v - out)²."""
        weights, out = weights[..., keys], self.out
        mean, squares = weights @ self.v[:, keys], weights @ self.v2[:, keys]
        mean *= 2
        mean -= out * row_sum(weights)
        squares -= np.multiply(mean, out, out=mean)
        return np.maximum(squares, 0, out=squares)

    def _measure_scores(self, scores: np.ndarray) -> None:
        s = self.s
        # Among f16's subnormals, q · scale errs as a larger value would.
        least = _F16_LEAST / (UBF16 if s.dtype == BF16 else U16) * s.repeats * (self.q != 0)
        self.q_sizes = np.maximum(np.abs(self.q), least)
        q2 = self.q_sizes**2
        self.scaled, self.capped = (np.abs(_with_last(a, 2)) for a in (s.scaled, s.capped))
        self.magnitude = np.abs(_or_zero(scores))
        self.below_peak = np.abs(_or_zero(scores - self.peak))
        squares = q2 @ (self.k**2).mT
        self.whole_norm = self.product_norm = np.sqrt(squares)
        if s.k_scale is not None:  # e4m3 has 8 mantissas, and each is always rounded alike
            mantissas = np.abs(np.frexp(_with_last(s.stored_keys, 1))[0]) * 16
            sums = (self.q @ (self.k * (mantissas == m)).mT for m in range(8, 16))
            self.product_norm = np.sqrt(sum(one**2 for one in sums))
        # What a rounded q adds to all the scores of a row cancels.
        self.slope: Any = _slope(self.scaled / s.softcap) if s.softcap else 1.0
        mean = (self.w * self.slope) @ self.k
        common, mixed = row_sum(q2 * mean**2), (q2 * mean) @ self.k.mT
        self.common_size = row_sum(self.q_sizes * np.abs(mean))
        own = self.slope * (self.slope * squares - 2 * mixed) + common
        self.own_norm = np.sqrt(np.maximum(own, 0))
        products = row_sum((self.q != 0) * s.repeats)
        self.dot_error = 2 * U32 * products * np.sqrt(squares + self.scaled**2)
        self.records = sum(
            row_sum(np.diff(np.maximum.accumulate(order, axis=-1), axis=-1) > 0)
            for order in (self.p, self.p[..., ::-1])
        )

    @cached_property
    def _beyond_chance(self) -> np.ndarray:
        """What errors of q, of relative size 1, do to out where k and v go together, as in mla.

        Channel d brings its error times q_d · Cov(k_d, v). Chance alone is counted key by key.
        """
        w, slopes, v = self.w, self.w * self.slope, self.v
        sizes, squares, alike = np.zeros((3, *self.out.shape))
        step = max(4 * _CHUNK // max(w.size, self.out.size), 1)
        for some in (slice(d, d + step) for d in range(0, self.q.shape[-1], step)):
            terms = slopes[:, :, None] * self.k.mT[:, None, some]
            each = (terms.reshape(len(v), -1, w.shape[-1]) @ v).reshape(*terms.shape[:3], -1)
            each -= row_sum(terms) * self.out[:, :, None]
            q, q_sizes = self.q[:, :, None, some], self.q_sizes[:, :, None, some]
            alike += (np.sign(q) * q_sizes @ each)[:, :, 0]  # equal q round alike
            sizes += (q_sizes @ np.abs(each, out=each))[:, :, 0]
            squares += (q_sizes**2 @ np.square(each, out=each))[:, :, 0]
        by_chance = self._centred((w * self.own_norm) ** 2)
        reach = np.minimum(sizes, SIGMAS * np.sqrt(squares / 3) + np.abs(alike))
        return np.maximum(reach - SIGMAS * np.sqrt(by_chance / 3), 0)

    def overflows(self, a: _Arithmetic) -> bool:
        s = self.s
        if a.sums_in_f16:
            reached = [s.queries, s.largest_key, self.v, self.sizes * self.total]
        else:
            reached = [np.abs(s.queries * s.repeats) @ s.largest_key.mT * max(s.scale, 1)]
        is_narrow = a.sums_in_f16 or (a.rounds_scores and s.dtype == F16)
        return is_narrow and any(np.abs(one).max(initial=0) > _F16_MOST for one in reached)

    def _score_errors(self, a: _Arithmetic) -> tuple[np.ndarray, np.ndarray]:
        """A score's errors that are even over their range, and the norm of those that are sums."""
        s, unit = self.s, a.unit
        even, sums = self.dot_error, unit * self.own_norm
        if s.k_scale is not None or (a.sums_in_f16 and s.dtype == F32):
            sums = sums + unit * self.product_norm * self.slope
        if a.rounds_scores or a.sums_in_f16:
            even = even + unit * self.scaled * (1 + a.rounds_scores * (2 + bool(s.softcap)))
        if s.softcap:
            reach = even + 4 * unit * (self.whole_norm + self.product_norm)
            steepest = _slope(np.maximum(self.scaled - reach, 0) / s.softcap)
            bend = reach * (steepest - _slope((self.scaled + reach) / s.softcap))
            tanh = _TANH * bool(unit) + 2 * unit * a.rounds_scores + 8 * U32
            even = even * self.slope + bend + tanh * self.capped + 8 * U32 * s.softcap
        even = even + 8 * U32 * (2 + self.magnitude + np.abs(self.peak))
        if a.rounds_scores:
            even = even + unit * (self.below_peak + 1)
            even[..., -1] += unit * self.magnitude[..., -1]
        if s.mask is not None and (a.rounds_scores or a.sums_in_f16):
            even = even + unit * (self.magnitude + self.capped * a.sums_in_f16)
        return even, sums

    def _alike(self, unit: float) -> Any:
        """The share of a rounding of the probabilities that may act as a gain.

        Scores within half a unit of each other have one error, so it averages out over bins.
        """
        if self.w.shape[-1] < _MANY_KEYS * (1 if self.rows_differ else 4):
            return 1.0
        rows = np.arange(self.total.size).reshape(self.total.shape)
        bins = (self.below_peak.clip(max=100) * (2 / unit)).astype(int) % _BINS + rows * _BINS
        shares = (
            np.bincount(bins.ravel(), weights.ravel(), rows.size * _BINS).reshape(-1, _BINS)
            for weights in (self.w, _ratio(self.w2, row_sum(self.w2)))
        )
        concentration = sum(row_sum(share**2) for share in shares).reshape(rows.shape)  # type: ignore[union-attr]
        return np.minimum(SIGMAS / 2 * np.sqrt(concentration), 1)

    def errors(self, a: _Arithmetic) -> tuple[np.ndarray, ...]:
        """The noise, the drift and its part that is `apart` of out, and the drift of lse."""
        s, unit, w, size = self.s, a.unit, self.w, np.abs(self.out)

        # Scores and probabilities: each key's error reaches all the channels.
        even, sums = self._score_errors(a)
        typical, most = even + sums, even + 4 * sums
        raised = self.log_p + most
        growth = self.n * np.exp(np.minimum(raised, _VAST)) - w
        shrink = np.exp(np.minimum(row_sum(w * most), _VAST))
        parts = (growth * typical / most * shrink) ** 2
        variance = self._centred(parts) + unit**2 * np.maximum(self.squares, self.centred_squares)
        cap = (growth @ self.v_sizes + size * row_sum(growth)) * shrink
        cap += unit * np.maximum(self.sizes, self.deviation)
        parts = (parts + unit**2 * self.w2) * self.v2.mean(axis=-1)[:, None]
        in_few = np.minimum(_ratio(np.sqrt(row_sum(parts**2)), row_sum(parts)), 1)
        gain = unit * self._alike(unit) if unit else 0.0
        noise, drift = _noise_or_drift(variance, cap, in_few, gain * self.coherent)
        apart = (drift - gain * self.coherent * (gain >= unit)) * (noise > 0)
        systematic = unit * self._beyond_chance if unit else 0.0
        apart = (apart + systematic) * self.rows_differ
        drift += row_sum(w * typical) * self.leaning + row_sum(w * self.dot_error) * size
        drift += systematic
        if s.sinks is not None:  # all keys may err one way against it
            against = _ratio(row_sum((w * even)[..., :-1]), row_sum(w[..., :-1])) + even[..., -1:]
            drift += size * w[..., -1:] * np.expm1(np.minimum(against, _VAST))

        # Values and normalised outputs that are rounded: each channel has errors of its own.
        rounds_v = s.v_scale is not None or (a.sums_in_f16 and s.dtype == F32)
        times = 2 + (rounds_v or a.rounds_scores)  # splits may be merged in two levels
        variance = times * unit**2 * (self.squares + self.coherent**2)
        own_noise, own_drift = _noise_or_drift(variance, times * unit * self.sizes)
        drift += own_drift + (times + 1) * a.least * (self.sizes > 0)
        drift += unit * size * (2 * a.rounds_scores + (s.v_scale is not None) / 2)

        # Small probabilities may underflow, or be lost beside a sum.
        add = U16 if a.sums_in_f16 else U32
        counts = self.p >= add / 64
        floor = a.least * np.maximum(_ratio(_LIFT, self.total), a.rounds_scores)
        lost = (
            np.where(counts, np.minimum(self.p, floor) * (self.p * unit < floor), self.p) * self.n
        )
        drift += lost @ self.v_sizes + size * row_sum(lost)

        # The running sums. Tensor cores cut theirs after every 8 keys.
        counted = counts * self.n
        terms, cuts = counted @ self.is_term, row_sum(self.n) / 8 * bool(unit)
        in_series = U32 * (row_sum(counted) + cuts + 8 * self.records + 16)
        one_way = np.minimum(_ratio(self.coherent, self.sizes), 1)
        drift += self.partial * (
            add * (terms * one_way + 2 * self.records) + in_series + U32 * cuts
        )
        drift += terms * floor * a.sums_in_f16
        sum_noise = (
            0.85 * add * self.partial * np.sqrt(counted**2 @ self.is_term * (1 - one_way**2))
        )
        noise = np.sqrt(noise**2 + own_noise**2 + sum_noise**2)

        # Whatever the weights, the result is a mean of values.
        reach = 1.1 * (self.v_sizes.max(axis=1, keepdims=True) + size) + 4 * a.least
        is_vague = SIGMAS * noise + drift > reach
        noise, drift = np.where(is_vague, 0, noise), np.where(is_vague, reach, drift)

        far = np.abs(self.peak) + np.abs(_or_zero(self.lse))
        lse = np.log1p(row_sum(growth)) + np.maximum(raised.max(axis=-1, keepdims=True) - _VAST, 0)
        lse += unit * self.common_size + gain + row_sum(lost) + in_series + 8 * U32 * far
        lse += 2 * unit * (far + 1) * a.rounds_scores
        return noise, drift, apart * ~is_vague, lse


def _noise_or_drift(
    squares: np.ndarray, cap: np.ndarray, shared: Any = 0.0, coherent: Any = 0.0
) -> tuple[np.ndarray, np.ndarray]:
    """Of errors that are each even over their range. A few have a worst case under 7 sigma."""
    sigma = np.sqrt(squares / 3)
    is_noise = SIGMAS * sigma + coherent < cap
    drift = np.where(is_noise, SIGMAS * sigma * shared + coherent, cap)
    return np.where(is_noise, sigma * (1 - shared), 0), drift
