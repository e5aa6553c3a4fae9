"""Turns an operation's error model into a `Bounded` rule. docs/rules.md has the derivation."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from kernelgate.dtypes import F32, F64, rounded, ulp
from kernelgate.errors import GateError
from kernelgate.rules.elementwise import Bounded, per_bound, row_rms, row_slope

SIGMAS = 7  # a correct kernel breaks one limit with probability under exp(-7² / 2) = 2e-11
U32 = 2.0**-24  # the largest relative error of one rounding to float32
U16 = 2.0**-11  # ... to f16
UBF16 = 2.0**-8  # ... to bf16
FLUSHED = 2.0**-126  # kernels may flush float32 subnormals
_NEGLIGIBLE = 1e-12  # keeps every limit positive, and above float64's own rounding
_RESIDUE = 1e-9  # of an element's bound


def row_sum(terms: np.ndarray) -> np.ndarray:
    return terms.sum(axis=-1, keepdims=True)


def share_of(part: Any, whole: Any, most: float = 1) -> Any:
    """0 where there is no whole."""
    return np.where(whole > 0, np.minimum(np.abs(part) / whole, most), 0)


def rounding_noise(values: ArrayLike, dtype: np.dtype) -> np.ndarray:
    """The standard deviation of one rounding to `dtype`: uniform over an ulp."""
    return ulp(values, dtype) / np.sqrt(12)


def same_sign_part(sums: np.ndarray, squares: np.ndarray) -> np.ndarray:
    """What of a sum its terms cannot explain if their signs are random. Its errors add linearly."""
    return np.maximum(np.abs(sums) - 6 * np.sqrt(squares), 0)


def bounded(
    output: str,
    want: np.ndarray,
    dtype: np.dtype,
    *,
    noise: ArrayLike = 0.0,
    drift: ArrayLike = 0.0,
    apart: ArrayLike = 0.0,
    also: Sequence[np.ndarray] = (),
    shifts: Sequence[Sequence[np.ndarray]] = (),
    leans: bool = False,
    span: int | None = None,
    specified: np.ndarray | None = None,
) -> Bounded:
    """The rule for an output whose exact value is `want`, and which is rounded to `dtype` last.

    noise: the standard deviation of errors that are independent from one distinct value to another.
    drift: the worst case of errors that may be shared or one-sided.
    apart: the part of that which is shared only along the last axis, and random between rows.
    also: exact values of other legitimate formulas, each with the same noise and drift.
    shifts: errors that are known, sign and all. A kernel may make one of each group.
    leans: work out the last rounding too, since a factor near 1 rounds a whole row one way.
    span: the length of a row; by default, the last axis.
    specified: False where any value passes.

    An element with no noise or drift and a representable value must be exact. So must NaN and
    infinity.
    """
    narrow = rounded(want, dtype)
    graded = np.isfinite(narrow) & (True if specified is None else specified)
    stored = np.where(graded, want, narrow).astype(F64 if dtype == F32 else F32)

    def where_graded(values: ArrayLike) -> np.ndarray:
        return np.where(graded, values, 0.0)

    centre, noise = where_graded(stored.astype(F64)), where_graded(noise)
    drift = where_graded(drift + np.abs(want - centre))
    groups = [[where_graded(other - want) for other in also]] * bool(also)
    groups += [[where_graded(shift) for shift in group] for group in shifts]
    slack = sum((np.abs(group).max(axis=0) for group in groups), SIGMAS * noise + drift)
    if not np.isfinite(slack).all():
        raise GateError(f"a correct kernel's error in {output} has no finite bound")
    nearest = rounded(centre, dtype)
    inexact = (slack > 0) | (nearest != centre)
    drift = drift + FLUSHED * inexact
    step = ulp(np.abs(centre) + slack, dtype) * inexact
    # Rounding the bound to float32 must not make it smaller.
    bound = ((step / 2 + slack + FLUSHED * inexact) * (1 + 4 * U32)).astype(F32)

    sigma = np.hypot(noise, step / np.sqrt(12))
    ends = [centre + side * np.sign(centre) * drift for side in (-1, 1)] if leans else []
    ends += [centre + shift for group in groups for shift in group] * leans
    errors = [rounded(end, dtype) - end for end in ends]
    errors = [np.where(np.isfinite(error), error, 0.0) for error in errors]
    signal, sigma, noise, drift = (per_bound(v, bound) for v in (centre, sigma, noise, drift))
    # A sum that cancels leaves float64's residue, which differs between machines: one sample, 0.
    nearest = np.where(np.abs(signal) < _RESIDUE, 0.0, nearest)
    *groups, errors = ([per_bound(one, bound) for one in group] for group in (*groups, errors))

    def limits(length: int) -> np.ndarray:
        def rows(values: np.ndarray) -> np.ndarray:
            return values.reshape(-1, length)

        def worst(group: Sequence[np.ndarray]) -> np.ndarray:
            both = [[row_rms(rows(one)), row_slope(rows(one), rows(signal))] for one in group]
            return np.abs(both).max(axis=0)

        error, slope = _chance_limits(rows(nearest), rows(signal), rows(sigma))
        if errors:
            rms, lean = worst(errors)
            error = np.maximum(error, rms + np.minimum(error, SIGMAS * row_rms(rows(noise))))
            slope = slope + lean
        own = [error + row_rms(rows(drift)), slope + row_slope(rows(drift), np.abs(rows(signal)))]
        return np.transpose(sum(map(worst, groups), np.array(own))).copy() + _NEGLIGIBLE

    span = span or want.shape[-1]
    if not want.size:
        return Bounded(output, stored, bound, span or 1, np.zeros((0, 2)), _NEGLIGIBLE, specified)
    row_limits, gain_limit = limits(span), limits(want.size)[0, 1]
    if np.any(apart):
        slopes = (per_bound(where_graded(apart), bound) * np.abs(signal)).sum(axis=-1)
        gain_limit -= (slopes.sum() - np.sqrt((slopes**2).sum())) / max((signal**2).sum(), 1e-300)
    return Bounded(output, stored, bound, span, row_limits, float(gain_limit), specified)


def _chance_limits(
    nearest: np.ndarray, signal: np.ndarray, sigma: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The RMS and the slope that each row's noise can reach, in units of the bounds.

    Elements that round to the same magnitude may share one error, so they count as one sample.
    """
    rows, span = nearest.shape
    magnitudes = np.abs(nearest).astype(F32)
    order = np.argsort(magnitudes, axis=1) + span * np.arange(rows)[:, None]
    is_first = np.diff(magnitudes.ravel()[order], axis=1, prepend=-1) != 0
    samples = np.flatnonzero(is_first)
    row_starts = np.searchsorted(samples, span * np.arange(rows))

    def by_sample(values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values.ravel()[order.ravel()], samples)

    def norm(values: np.ndarray) -> np.ndarray:
        return np.sqrt(np.add.reduceat(values**2, row_starts))

    # Laurent and Massart's tail for a weighted sum of squares, at the probability of SIGMAS.
    weights, tail = by_sample(sigma**2), SIGMAS**2 / 2
    largest = np.maximum.reduceat(weights, row_starts)
    squares = (sigma**2).sum(axis=1) + 2 * np.sqrt(tail) * norm(weights) + 2 * tail * largest
    spread = SIGMAS * norm(by_sample(np.abs(signal) * sigma))
    return np.sqrt(squares / span), per_bound(spread, (signal**2).sum(axis=1))
