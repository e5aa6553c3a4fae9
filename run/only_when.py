"""Finds what failing cases share and passing ones lack: "only when y has more than 64 rows"."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from kernelgate.dtypes import label
from kernelgate.entry import Entry
from kernelgate.reader import VectorFile
from kernelgate.terminal import plural

_MOST_VALUES = 3
_TILE_SIZES = [1 << power for power in range(1, 13)]


@dataclass(frozen=True)
class Trait:
    """Something that a case has a value of, as the words on both sides of that value."""

    before: str
    after: str = ""


Traits = dict[Trait, Any]


@dataclass(frozen=True)
class Condition:
    trait: Trait
    words: str
    test: Callable[[Any], bool]

    def holds(self, traits: Traits) -> bool:
        return self.trait in traits and self.test(traits[self.trait])

    def __str__(self) -> str:
        return f"{self.trait.before} {self.words} {self.trait.after}".rstrip()


def traits_of(vectors: VectorFile, entry: Entry) -> Traits:
    """Those that say most come first, and win a tie."""
    signature = vectors.signatures[entry.op]
    traits: Traits = {}
    given = {**signature.options, **entry.params, **dict.fromkeys(entry.inputs, "given")}
    for name in *signature.params, *signature.options:
        value = given.get(name)
        if isinstance(value, dict):
            traits |= {Trait(f"{name}'s {key} is"): item for key, item in value.items()}
            value = "given"
        traits[Trait(f"{name} is")] = "not given" if value is None else value
    for name, layout in entry.inputs.items():
        traits[Trait(f"{name} has type")] = label(layout.dtype)
    for name, layout in entry.outputs.items():
        for axis, size in zip(entry.roles[name].axes, layout.shape, strict=False):
            traits[Trait(f"{name} has", plural(axis))] = size
    for name, layout in entry.inputs.items():
        traits |= {Trait(f"{name}.shape[{axis}] is"): n for axis, n in enumerate(layout.shape)}
    for place, word in enumerate(entry.id.split("/")[1:-1], 2):
        traits[Trait(f"part {place} of the id is")] = word
    return traits


def only_when(failing: Sequence[Traits], passing: Sequence[Traits]) -> str | None:
    """One condition, or two, that every failing case meets and hardly any passing one does."""
    if min(len(failing), len(passing)) < 2:
        return None
    conditions = [
        condition
        for trait in failing[0]
        if all(trait in case for case in failing)
        for condition in _conditions(
            trait, [case[trait] for case in failing], [case.get(trait) for case in passing]
        )
    ]
    chosen, spared = [], list(passing)
    for _ in range(1 if len(failing) < 4 else 2):  # two conditions can single out any few cases
        best = min(conditions, key=lambda condition: sum(map(condition.holds, spared)))
        if len(left := list(filter(best.holds, spared))) < len(spared) - 1:
            chosen.append(best)
            spared = left
    if len(spared) > min(len(failing), len(passing)) / 3:
        return None
    some = f" ({len(failing)} of {len(failing) + len(spared)} such cases)" * bool(spared)
    return f"only when {' and '.join(map(str, chosen))}{some}"


def _conditions(trait: Trait, values: Sequence[Any], others: Sequence[Any]) -> Iterator[Condition]:
    """Conditions that all of `values` meet, the plainest first."""
    distinct = list(dict.fromkeys(map(str, values)))
    listed = Condition(trait, " or ".join(distinct), lambda value: str(value) in distinct)
    if len(distinct) == 1:
        yield listed
    if all(type(value) in (int, float) for value in [*values, *filter(None, others)]):
        high, below = max(values), [other for other in others if other and other < min(values)]
        if low := max(below, default=0):
            yield Condition(trait, f"more than {low}", lambda value: value > low)
        yield Condition(trait, f"at most {high}", lambda value: value <= high)
        if tile := next((n for n in _TILE_SIZES if all(value % n for value in values)), 0):
            yield Condition(trait, f"no multiple of {tile}", lambda value: value % tile != 0)
        period = max(
            (n for n in _TILE_SIZES if len({value % n for value in values}) == 1), default=1
        )
        if (rest := values[0] % period) and period > 2 and len(distinct) > _MOST_VALUES:
            words = f"{period}k + {rest}"
            yield Condition(trait, words, lambda value: value % period == rest)
        if whole := max((n for n in _TILE_SIZES if not any(v % n for v in values)), default=0):
            yield Condition(trait, f"a multiple of {whole}", lambda value: value % whole == 0)
    if 1 < len(distinct) <= min(_MOST_VALUES, len(values) - 1):  # else it only lists the cases
        yield listed
