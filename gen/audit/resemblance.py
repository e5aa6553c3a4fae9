"""Measures how well a mistake's outputs predict a kernel's wrong ones.

A real kernel adds its own noise to its mistake, so they are compared within the rule's tolerance.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from kernelgate import ggml
from kernelgate.dtypes import F32, F64, cast, ulp
from kernelgate.rules import Bounded, Drawn, Exact, Filtered, Packed, Rule, Scaled, TopK

from ..define.operation import Arrays

_SHARE = 0.02  # a mistake that enlarges or moves values does the same to their noise
_FAR = 4.0  # tolerances; so 1 element in 16 may lie across a tie or an overflow from the mistake's
_SAMPLE = 512
_EXPLAINED = 1 / 3  # of the error, at most, may be left


@dataclass(frozen=True)
class Fit:
    close: bool  # the outputs are within tolerance of the mistake's
    left: float  # the share of their error that the mistake does not predict
    matters: bool  # the mistake puts some element out of bounds
    variety: int  # how many different wrong values the kernel gave, up to a few hundred

    @property
    def agrees(self) -> bool:
        """A quiet mistake is close to any quiet fault, even to one that errs the other way."""
        return self.close and self.left <= 1

    @property
    def explains(self) -> bool:
        return self.close and self.left <= _EXPLAINED


@dataclass(frozen=True)
class _Elements:
    """Flat arrays over one output. Distances are in tolerances."""

    got: np.ndarray
    residual: np.ndarray  # from the kernel's value to the mistake's
    error: np.ndarray  # from the kernel's value to the right one
    got_wrong: np.ndarray
    guess_wrong: np.ndarray


@np.errstate(all="ignore")
def fit(rules: Sequence[Rule], got: Arrays, guess: Arrays) -> Fit:
    parts = [part for rule in rules for part in _compare(rule, got, guess)]
    every = _Elements(*map(np.concatenate, zip(*(vars(p).values() for p in parts), strict=True)))
    wrong = every.got_wrong | every.guess_wrong
    # A sparse fault shows only among the wrong elements; a quiet one best among all.
    views = [(every.residual, every.error)]
    if wrong.any():
        views.append((every.residual[wrong], every.error[wrong]))
    left = min(float(np.sqrt((r @ r + 1e-300) / (e @ e + 1e-300))) for r, e in views)
    if left <= _EXPLAINED and all(rule.judge(guess).passed for rule in rules):
        left = 1  # what passes cannot be why the case fails
    return Fit(
        close=all(np.mean(np.minimum(residual, _FAR) ** 2) <= 1 for residual, _ in views),
        left=left,
        matters=bool(every.guess_wrong.any()),
        variety=variety(every.got[every.got_wrong] if every.got_wrong.any() else every.got),
    )


def variety(values: np.ndarray) -> int:
    """The number of different values in a sample. All NaNs are one, and so are ±0."""
    return len(np.unique(values.ravel()[:: 1 + values.size // _SAMPLE].astype(F64)))


def _compare(rule: Rule, got: Arrays, guess: Arrays) -> Iterator[_Elements]:
    match rule:
        case Exact(output, want):
            yield _values(got[output], guess[output], want, np.zeros(want.shape))
        case Bounded(output, want, bound, specified=specified):
            bound = bound if specified is None else np.where(specified, bound, np.inf)
            yield _values(got[output], guess[output], want, bound)
        case TopK():
            yield from _choices(rule, got, guess)
        case Scaled():
            own, guessed = (rule.ranges(outputs).values() for outputs in (got, guess))
            for (values, least, most), (others, *_) in zip(own, guessed, strict=True):
                half = np.nan_to_num((most - least) / 2)
                yield _values(values.astype(F32), others, least + half, half * (1 + 2.0**-20))
        case Filtered(output):
            yield _values(got[output], guess[output], *rule.nearest(got[output]))
        case Drawn(output):  # each kernel has its own generator, so no mistake predicts its draws
            far, none = np.full(1, 1 / _SHARE), np.zeros(1, bool)
            yield _Elements(got[output][:1], far, far, none, none)
        case Packed():
            yield from _blocks(rule, got[rule.output], guess[rule.output])


def _distance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """0 between equal values, NaNs included, and infinite between a NaN and a number."""
    gap = np.abs(a - b)
    if np.isfinite(gap).all():
        return gap
    return np.where((a == b) | np.isnan(a) & np.isnan(b), 0, np.where(np.isnan(gap), np.inf, gap))


def _values(got: np.ndarray, guess: np.ndarray, want: np.ndarray, bound: np.ndarray) -> _Elements:
    """Elements with an infinite bound are left out."""
    dtype, judged = got.dtype, np.isfinite(bound)
    got, guess, right = (a[judged].astype(F64) for a in (got, guess, cast(want, dtype)))
    bound, error, shift = bound[judged], _distance(got, right), _distance(guess, right)
    tolerance = bound + ulp(guess, dtype) + _SHARE * shift
    tolerance[~(np.isfinite(shift) & np.isfinite(guess))] = 0
    residual, scaled_error = (
        np.where(gap > 0, np.minimum(gap / tolerance, 1 / _SHARE), 0)
        for gap in (_distance(got, guess), error)
    )
    return _Elements(got, residual, scaled_error, error > bound, shift > bound)


def _choices(rule: TopK, got: Arrays, guess: Arrays) -> Iterator[_Elements]:
    """Wrong ids must be the same ones, and each weight is compared with that of the same id."""
    ids, guessed = got[rule.ids], guess[rule.ids]
    got_wrong, guess_wrong = (_wrong_ids(rule, outputs) for outputs in (got, guess))
    pairs = ids[:, :, None] == guessed[:, None]
    if rule.twin is None:  # any order
        differ = got_wrong & ~pairs.any(axis=2) | guess_wrong & ~pairs.any(axis=1)
    else:
        differ = (got_wrong | guess_wrong) & (ids != guessed)
    differ |= got_wrong.any(axis=1, keepdims=True) != guess_wrong.any(axis=1, keepdims=True)
    differ &= got_wrong | guess_wrong
    arrays = ids, differ / _SHARE, got_wrong / _SHARE, got_wrong, guess_wrong
    yield _Elements(*(array.ravel() for array in arrays))

    known = pairs.any(axis=2) & rule.specified[:, None] & ~got_wrong.any(axis=1, keepdims=True)
    want, bound = rule.weight_bounds(ids.clip(0, rule.key.shape[1] - 1))
    paired = np.take_along_axis(guess[rule.weights], pairs.argmax(axis=2), axis=1)
    # Where any finite weight passes, an infinite one must still count.
    bound = np.where(known, np.minimum(bound, np.finfo(F32).max), np.inf)
    yield _values(got[rule.weights], paired, want, bound)


def _wrong_ids(rule: TopK, outputs: Arrays) -> np.ndarray:
    finding = rule.judge(outputs)
    if finding.output == rule.ids and finding.wrong is not None:
        return finding.wrong
    return np.zeros(outputs[rule.ids].shape, bool)


def _blocks(rule: Packed, got: np.ndarray, guess: np.ndarray) -> Iterator[_Elements]:
    """Quantizers differ in their bytes, so what those decode to is compared."""
    peaks = rule.block_limits[:, 1:]
    decoded, guessed = (ggml.decode(q, rule.qtype).reshape(len(peaks), -1) for q in (got, guess))
    bound = np.broadcast_to(peaks, decoded.shape)
    yield _values(decoded, guessed, rule.want.reshape(decoded.shape), bound)
    if rule.qtype == "q8_K":
        blocks, others = (q.view(ggml.Q8_K).ravel() for q in (got, guess))
        # Each has its own codes, so it is how far the sums are off that must agree.
        off, guessed = ((b["bsums"] - ggml.group_sums(b)).astype(F32) for b in (blocks, others))
        yield _values(off, guessed, np.zeros(off.shape), np.zeros(off.shape))
