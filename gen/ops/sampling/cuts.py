"""Where a correct float32 sampler may cut each row. docs/sampling.md has the derivation.

A choice has no error bound that running the formula could give, so its rule is by hand. All that
is kept is a prefix of the descending logits, so a cut is a count of tokens.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from kernelgate.dtypes import F32, F64, I32

from ...define.bounds import U32
from ...define.primitives import CHAIN

_VISIBLE = -68  # under this power, a probability may be flushed to 0 in a row of 2^20
_BY_POWER = 12 * U32  # the division by the temperature, the subtraction and a fast exp
_MOST_ERROR = 4.0


class Cut(NamedTuple):
    required: int  # the first so many must be kept,
    least: int  # at least so many in all,
    allowed: int  # and none past these


@dataclass
class Row:
    peak: float
    gaps: np.ndarray  # how far under it each logit lies that is not masked, in ascending order
    temperature: float
    profile: str

    @cached_property
    def error(self) -> float:
        """The peak's power's. A kernel may scale the logits before it subtracts their peak."""
        return min(U32 * (8 + 4 * abs(self.peak) / self.temperature), _MOST_ERROR)

    def power(self, ranks: Any) -> Any:
        return np.maximum(-self.gaps[ranks] / self.temperature, -200)

    def error_at(self, power: Any) -> Any:
        return self.error - _BY_POWER * power

    def above(self, power: float, side: Any = "left") -> int:
        """The number of tokens with a larger power; with side "right", or an equal one."""
        return int(np.searchsorted(self.gaps, -power * self.temperature, side))

    def after(self, n: int) -> Cut:
        """A cut after n tokens, across which equal or nearly equal ones may lie."""
        if n >= len(self.gaps):
            return Cut(*[len(self.gaps)] * 3)
        last, following = self.power(n - 1), self.power(n)
        if last < _VISIBLE:
            return Cut(n, n, len(self.gaps))
        required = min(self.above(following + 2 * self.error_at(following)), n)
        allowed = max(self.above(last - 2 * self.error_at(last), "right"), n)
        if self.profile == "any" or self.gaps[min(required, n - 1)] != self.gaps[allowed - 1]:
            return Cut(required, n, allowed)
        return Cut(*[allowed if self.profile == "all_ties" else n] * 3)

    def top_p(self, p: float, n: int) -> list[int]:
        """How many of the first n tokens are kept at least, and at most."""
        power = self.power(slice(n))
        terms = np.exp(power)
        sums, errors = np.cumsum(terms), np.cumsum(terms * np.expm1(self.error_at(power)))
        share = sums / sums[-1]
        own = (errors * (1 - share) + (errors[-1] - errors) * share) / sums[-1]
        leeway = np.maximum(np.maximum(own, 1e-5), np.arange(2, n + 2) * 2.0**-24)
        stops = share >= p - leeway, share >= p + leeway
        return [1 + int(np.argmax(own)) if own.any() else n for own in stops]

    def min_p(self, ratio: float) -> Cut:
        power, peaks = math.log(ratio), self.above(0, "right")
        required = max(self.above(power + 2 * self.error_at(power)), peaks)
        allowed = max(self.above(power - 2 * self.error_at(power), "right"), peaks)
        return Cut(required, required, allowed)

    def cuts(self, k: int, p: float, ratio: float) -> Iterator[Cut]:
        yield (first := self.after(k if k > 0 else len(self.gaps)))
        if p < 1:
            counts = {n: self.top_p(p, n) for n in {first.least, first.allowed}}
            fewest, most = self.after(counts[first.least][0]), self.after(counts[first.allowed][1])
            yield fewest._replace(allowed=most.allowed)
        if ratio > 0:
            yield self.min_p(ratio)
        yield Cut(visible := self.above(_VISIBLE), visible, len(self.gaps))

    def shared_error(self, cut: Cut) -> float:
        """That of the sum: its terms', and the additions', which lose at most a term each."""
        power = self.power(slice(cut.allowed))
        terms = np.exp(power)
        p = terms / terms[: cut.least].sum()
        additions = min(np.minimum(p, U32).sum(), CHAIN * U32) + 24 * U32
        return float(p @ self.error_at(power) / p.sum() + additions)


def period_of(logits: np.ndarray, *settings: np.ndarray) -> int:
    """After how many rows these tiles repeat together. The longest may itself repeat."""
    *others, longest = sorted((logits, *settings), key=len)
    period = math.lcm(*map(len, others))
    if longest.ndim == 1 and np.array_equal(longest[period:], longest[:-period]):
        return min(period, len(longest))
    return math.lcm(period, len(longest))


def is_specified(x: np.ndarray) -> bool:
    return bool(np.isfinite(x.max()))


def inside(x: np.ndarray, level: float, last: int) -> np.ndarray:
    return (x > level) | (x == level) & (np.arange(len(x)) <= last)


def _marker(x: np.ndarray, ranked: np.ndarray, n: int) -> tuple[float, int]:
    """The logit and the index of the nth token, where the lowest index wins a tie."""
    if not n:
        return np.inf, -1
    equal = np.flatnonzero(x == -ranked[n - 1])
    return -ranked[n - 1], equal[n - 1 - np.searchsorted(ranked, ranked[n - 1])]


def rule_fields(
    logits: np.ndarray, temperature: np.ndarray, top_k: np.ndarray, top_p: np.ndarray,
    min_p: np.ndarray, profile: str,
) -> tuple[dict[str, Any], np.ndarray, list[np.ndarray]]:  # fmt: skip
    """What both rules store; each row's least and most tokens; and a choice that passes."""
    rows, values = period_of(logits, temperature, top_k, top_p, min_p), logits.astype(F32)
    ranked = [np.sort(-x[x > -np.inf]).astype(F64) for x in values]
    gaps = [own - own[:1] for own in ranked]
    settings = [np.resize(a, rows) for a in (temperature, top_k, top_p, min_p)]
    markers, errors, counts = np.zeros((rows, 2, 2)), np.zeros((rows, 2)), np.zeros((rows, 2), I32)
    specified = np.resize([is_specified(x) for x in values], rows)
    chosen = [np.zeros(1, int)] * rows
    for i in map(int, np.flatnonzero(specified)):
        x, (t, k, p, ratio) = values[i % len(values)], (a[i].item() for a in settings)
        own = ranked[i % len(values)]
        row = Row(-own[0], gaps[i % len(values)], t or 1, profile)
        if t:
            cut = Cut(*map(min, zip(*row.cuts(k, p, ratio), strict=True)))
            errors[i] = min(row.error + row.shared_error(cut), _MOST_ERROR), _BY_POWER
        else:
            cut, errors[i] = Cut(0, 1, row.above(0, "right")), (8 * U32, 0)
        required, least, allowed = (_marker(x, own, n) for n in cut)
        markers[i], counts[i] = (required, allowed), (cut.least, cut.allowed if t else 1)
        chosen[i] = np.flatnonzero(inside(x, *least))
    fields = {
        "logits": logits,
        "temperature": np.where(settings[0], settings[0], 1).astype(F32),
        "specified": specified,
        "levels": markers[..., 0].astype(F32),
        "lasts": markers[..., 1].astype(I32),
        "errors": errors,
    }
    return fields, counts, chosen
