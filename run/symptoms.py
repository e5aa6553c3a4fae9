"""How and where a case went wrong, to tell two faults of one kernel apart without their names.

One fault looks different on different sizes and values. So two failures are alike unless something
that both show for certain differs.
"""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from kernelgate.dtypes import type_of, ulp
from kernelgate.terminal import plural

from .verdict import Finished

# Indices, values, and counts with their nouns: what differs between two reports of one fault.
_NUMBERS = re.compile(r"\[[^\]]*\]|(?<![a-z\d])[-+]?(0x[\da-f]+|\d[\d,.e+-]*|nan\b|inf\b)( \w+)?")
_GOT_WANT = re.compile(r"got (\S+), want ([-+]?(?:\d\S*|nan|inf))( for|$)")
_GAIN = re.compile(r"a constant gain: they are (\S+) times")
_SLIGHT = 2.0**-21  # about the least share of its value that a bound is
_FAR_APART = 50  # times, between the errors of two faults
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
        return not (low < 0.02 and high > 0.1 and high > _FAR_APART * low)

    def rules_out(self, other: "Symptom") -> bool:
        if self.gain is not None and (gain := other.ratio if other.gain is None else other.gain):
            slack = abs(self.gain - 1) * (0.2 if other.gain else 0.75) if self.gain else 0
            if abs(gain - self.gain) > slack + 0.01 * (other.gain is None and self.gain != 0):
                return True
        if self.gain and other.gain == 0:
            return True
        if not self.confined:
            return False
        axis = self.confined[0]
        is_as_long = dict(other.lengths).get(axis, 0) >= dict(self.lengths)[axis]
        return other.confined not in (None, self.confined) or (other.everywhere and is_as_long)


def without_numbers(line: str) -> str:
    return _NUMBERS.sub("", line)


def symptom_of(failure: Finished) -> Symptom:
    result, entry = failure.result, failure.task.entry
    if not (failure.wrong and result.error_map):
        return Symptom((result.verdict, without_numbers(result.lines[0])))
    headline, text = result.lines[0], "\n".join(result.lines[1:])
    values, detail = _GOT_WANT.search(headline), headline.partition(": ")[2]
    said = [detail] * (not values and "limit" not in headline) + [*failure.asides[:1]]
    got, want = map(float, values.groups()[:2]) if values else (1.0, 0.0)
    gain = float(found[1]) if (found := _GAIN.search(text)) else None
    dtype, used = entry.outputs[result.error_map["output"]].dtype, result.used or math.inf
    step = max(float(ulp(1, dtype)), _SLIGHT) if type_of(dtype).is_float else math.inf
    axes = result.error_map["axes"]
    return Symptom(
        (result.verdict, *map(without_numbers, said)),
        is_finite=math.isfinite(got),
        ratio=got / want if want and math.isfinite(got / want) else None,
        gain=0.0 if "all zeros" in text else gain,
        error=used * step if math.isfinite(used * step) else None,
        confined=next(_confinements(text, axes), None),
        everywhere="out of bounds: everywhere" in text,
        lengths=tuple(zip(axes, result.error_map["shape"], strict=False)),
    )


def _confinements(text: str, axes: Sequence[str]) -> Iterator[tuple[str, str]]:
    """The kinds of values vary along the first axis, so a period there says nothing."""
    for place, axis in reversed(list(enumerate(axes))):
        noun = f"(?:{re.escape(axis)}|{re.escape(plural(axis))})"
        if re.search(f"the last {noun},", text):
            yield axis, "end"
        if place and (period := re.search(rf"{noun} [\d, to]+ of every (\d+)", text)):
            yield axis, period[1]


def grouped(failures: Sequence[Finished]) -> list[list[Finished]]:
    """Failures that are alike, each group in the order given."""
    symptoms = [symptom_of(one) for one in failures]
    gains = {f"{one.gain - 1:.1g}" for one in symptoms if one.gain}
    if len(gains) > _MOST_GAINS:
        symptoms = [replace(one, gain=None) if one.gain else one for one in symptoms]
    leaders = _leaders(symptoms, [one.result.hazard for one in failures])
    groups: dict[object, list[int]] = {}
    for place, one in enumerate(symptoms):
        alike = (s for s in leaders if s.is_of_a_kind(one) and not s.rules_out(one))
        leader = next((s for s in alike if not (one.gain and one.rules_out(s))), None)
        groups.setdefault(leader or (one.words, one.is_finite), []).append(place)
    parts = [part for group in groups.values() for part in _by_error(group, symptoms)]
    return [[failures[place] for place in part] for part in sorted(parts)]


def _leaders(symptoms: Sequence[Symptom], hazards: Sequence[str]) -> list[Symptom]:
    """One for each gain or place that is the kernel's, and not just that of one kind of values."""

    def label(one: Symptom) -> object:
        gain = None if one.gain is None else f"{one.gain - 1:.1g}"
        return one.words, one.is_finite, gain, one.confined

    support = Counter(map(label, symptoms))
    kinds = Counter(key for key, _ in set(zip(map(label, symptoms), hazards, strict=True)))
    first: dict[object, Symptom] = {}
    for one in symptoms:
        is_common = kinds[label(one)] > 1 or 5 * support[label(one)] >= len(symptoms)
        if is_common and (one.confined or one.gain == 0 or (one.gain and support[label(one)] > 1)):
            first.setdefault(label(one), one)
    return sorted(first.values(), key=lambda one: -support[label(one)])


def _by_error(group: list[int], symptoms: Sequence[Symptom]) -> list[list[int]]:
    """A wide gap parts a slight fault from a gross one."""
    errors = sorted(min(error, 1) for place in group if (error := symptoms[place].error))
    gap, low = max(((b / a, a) for a, b in pairwise(errors)), default=(0, 0))
    if gap < _FAR_APART:
        return [group]
    slight = [place for place in group if (symptoms[place].error or 1) <= low]
    return [slight, [place for place in group if place not in slight]]
