"""How and where a case went wrong, to tell two faults of one kernel apart without their names.

One fault looks different on different sizes and values. So two failures are alike unless something
that both show for certain differs.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

from kernelgate.dtypes import type_of, ulp
from kernelgate.terminal import plural

from .only_when import Trait, Traits, traits_of
from .verdict import Finished

# Indices, values, and counts with their nouns: what differs between two reports of one fault.
_NUMBERS = re.compile(r"\[[^\]]*\]|(?<![a-z\d])[-+]?(0x[\da-f]+|\d[\d,.e+-]*|nan\b|inf\b)( \w+)?")
_MADE_UP = re.compile(r"(?<!\w)/\S+|\b(?=[a-f]*\d)[\da-f]{8,}\b")  # paths, and digests
_GOT_WANT = re.compile(r"got (\S+), want ([-+]?(?:\d\S*|nan|inf))( for|$)")
_DRAWS = re.compile(r"its (frequency|variety|independence) limit")
_GAIN = re.compile(r"a constant gain: they are (\S+) times")
_SLIGHT = 2.0**-21  # about the least share of its value that a bound is
_ROUNDING = 0.01  # of a value, in the coarsest type
_FAR_APART = 50  # times, between the errors of two faults
_STRAY = 8  # one or two cases are no fault of their own among so many times more
_IMPURE = 3  # cases on the smaller path, for each one that lies on the wrong side
_TINY = 8  # places along an axis
_CLEARLY = 8  # times its limit. Under that, chance decides which elements are out of bounds
_MOST_GAINS = 2  # more are those of one fault, whose gain depends on the case


@dataclass(frozen=True)
class Symptom:
    words: tuple[str, ...]  # the verdict, and what a guard, an exception or a special rule says
    is_finite: bool = True
    ratio: float | None = None  # of the worst element to its expected value
    gain: float | None = None  # that all wrong elements share; 0 if they are zeros
    error: float | None = None  # roughly, as a share of the values, whatever their type
    confined: tuple[str, str] | None = None  # to the end of an axis, or to a period along it
    everywhere: bool = False
    lengths: tuple[tuple[str, int], ...] = ()  # of the output's axes

    def is_of_a_kind(self, other: "Symptom") -> bool:
        return (self.words, self.is_finite) == (other.words, other.is_finite)

    def is_like(self, other: "Symptom") -> bool:
        if not self.is_of_a_kind(other) or self.rules_out(other) or other.rules_out(self):
            return False
        low, high = sorted([self.error or math.nan, other.error or math.nan])
        return not _is_far(low, high)

    def rules_out_gain(self, other: "Symptom") -> bool:
        theirs = other.ratio if other.gain is None else other.gain
        if self.gain is None or theirs is None:
            return False
        slack = abs(self.gain - 1) * (0.75 if other.gain is None else 0.2) + _ROUNDING
        return abs(theirs - self.gain) > slack if self.gain and theirs else theirs != self.gain

    def rules_out(self, other: "Symptom") -> bool:
        if self.rules_out_gain(other):
            return True
        if not self.confined:
            return False
        axis = self.confined[0]
        is_as_long = dict(other.lengths).get(axis, 0) >= dict(self.lengths)[axis]
        return other.confined not in (None, self.confined) or (other.everywhere and is_as_long)


def without_numbers(line: str) -> str:
    return _NUMBERS.sub("", _MADE_UP.sub("", line))


def symptom_of(failure: Finished) -> Symptom:
    result, entry = failure.result, failure.task.entry
    if _DRAWS.search(result.lines[0]):  # chance decides which of their tests fails worst
        return Symptom((result.verdict, "draws"))
    if not (failure.wrong and result.error_map):
        return Symptom((result.verdict, without_numbers(result.lines[0])))
    headline, text = result.lines[0], "\n".join(result.lines[1:])
    values, detail = _GOT_WANT.search(headline), headline.partition(": ")[2]
    said = [detail] * (not values and "limit" not in headline) + [*failure.asides[:1]]
    got, want = map(float, values.groups()[:2]) if values else (1.0, 0.0)
    gain = float(found[1]) if (found := _GAIN.search(text)) else None
    dtype, used = entry.outputs[result.error_map["output"]].dtype, result.used or math.inf
    step = max(float(ulp(1, dtype)), _SLIGHT) if type_of(dtype).is_float else math.inf
    lengths = tuple(zip(result.error_map["axes"], result.error_map["shape"], strict=False))
    is_ragged = any(role.kind == "offsets" for role in entry.roles.values())
    places = _confinements(text, lengths, is_ragged) if used > _CLEARLY else iter(())
    return Symptom(
        (result.verdict, *map(without_numbers, said)),
        is_finite=math.isfinite(got),
        ratio=got / want if want and math.isfinite(got / want) else None,
        gain=0.0 if "all zeros" in text else gain,
        error=used * step if math.isfinite(used * step) else None,
        confined=next(places, None),
        everywhere="out of bounds: everywhere" in text,
        lengths=lengths,
    )


def _confinements(
    text: str, axes: Sequence[tuple[str, int]], is_ragged: bool
) -> Iterator[tuple[str, str]]:
    """Values and sequences vary along the first axis, so there only a long one's end counts."""
    for place, (axis, length) in reversed(list(enumerate(axes))):
        noun = f"(?:{re.escape(axis)}|{re.escape(plural(axis))})"
        if (place or (length >= _TINY and not is_ragged)) and re.search(f"the last {noun},", text):
            yield axis, "end"
        if place and (period := re.search(rf"{noun} [\d, to]+ of every (\d+)", text)):
            yield axis, period[1]


def grouped(failures: Sequence[Finished]) -> list[list[Finished]]:
    """Failures that are alike, each group in the order given."""
    symptoms = [symptom_of(one) for one in failures]
    kinds: dict[object, list[int]] = {}
    for place, one in enumerate(symptoms):
        kinds.setdefault((one.words, one.is_finite), []).append(place)
    traits = [traits_of(one.task.vectors, one.task.entry) for one in failures]
    parts = [part for kind in kinds.values() for part in _parted(kind, symptoms, traits)]
    return [[failures[place] for place in part] for part in sorted(parts)]


def _parted(
    group: list[int], symptoms: Sequence[Symptom], traits: Sequence[Traits]
) -> list[list[int]]:
    """One fault looks different on other values. So two parts must also lie on different paths."""
    for belongs in _tests([symptoms[place] for place in group]):
        marked = {place for place in group if belongs(symptoms[place])}
        for side in marked, set(group) - marked:
            if side and len(side) >= min(len(group) / _STRAY, 3):
                path = _path(side, group, traits)
                rest = [place for place in group if place not in path]
                strays = len(side.symmetric_difference(path))
                if path and rest and _IMPURE * strays <= min(len(path), len(rest)):
                    return [*_parted(path, symptoms, traits), *_parted(rest, symptoms, traits)]
    return [group]


def _path(side: set[int], group: list[int], traits: Sequence[Traits]) -> list[int]:
    """The cases with those two types, options or ranges of sizes that best single out this side."""

    def narrowed(cases: list[int], trait: Trait) -> Iterator[list[int]]:
        values: dict[int, Any] = {place: traits[place].get(trait) for place in cases}
        own = [values[place] for place in cases if place in side]
        if not own or any(type(value) is not int for value in values.values()):
            ours, every = Counter(map(str, own)), Counter(map(str, values.values()))
            yield cases
            for share in 2, _STRAY:
                yield [i for i in cases if share * ours[str(values[i])] > every[str(values[i])]]
        elif max(own) >= _TINY or len(group) <= _STRAY:  # on tiny cases, one fault looks different
            for spare in 0, len(own) // _STRAY:
                low, high = sorted(own)[spare], sorted(own)[~spare]
                yield [i for i in cases if low <= values[i] <= high]
            if tile := 2 * max(size & -size for size in own):
                yield [i for i in cases if values[i] % tile]

    path = group
    for _ in range(2):
        of_paths = (trait for trait in traits[min(side)] if "of the id" not in trait.before)
        tries = (cases for trait in of_paths for cases in narrowed(path, trait))
        path = min(tries, key=lambda cases: len(side.symmetric_difference(cases)), default=path)
    return path


def _tests(symptoms: Sequence[Symptom]) -> Iterator[Callable[[Symptom], bool]]:
    """Ways to cut them in two: by a gain or a place that several share, or at a wide gap."""
    for place, _ in Counter(one.confined for one in symptoms if one.confined).most_common(3):
        yield partial(lambda place, one: one.confined == place, place)
    yield lambda one: one.gain == 0
    gains = Counter(f"{one.gain - 1:.1g}" for one in symptoms if one.gain)
    for gain in (gain for gain in gains if gains[gain] > 1 and len(gains) <= _MOST_GAINS):
        leader = next(one for one in symptoms if one.gain and f"{one.gain - 1:.1g}" == gain)
        yield partial(lambda leader, one: not leader.rules_out_gain(one), leader)
    errors = sorted(min(one.error, 1) for one in symptoms if one.error)
    for low, high in pairwise(errors):
        if _is_far(low, high):
            yield partial(lambda low, one: (one.error or 1) <= low, low)


def _is_far(low: float, high: float) -> bool:
    """Whether one error is of the size of a rounding, and the other gross."""
    return low < 0.05 < high and high > _FAR_APART * low
