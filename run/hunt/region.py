"""The part of a space in which a kernel fails, fitted to probes along each dimension."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, groupby, islice, pairwise
from typing import Any

from .points import Point
from .ranges import LARGEST, alignment

_MOST_RUNS = 2
_ALIGNMENTS = [1 << power for power in range(9)]
_PERIODS = [3, *_ALIGNMENTS[2:]]
_FACTORS = 1 / 256, 1 / 16, 1 / 4, 1 / 2, 2, 4, 16, 64, 1024, 16384
TIMES = " * "  # joins the names of two sizes, of which only the product matters

Fails = Callable[[int], bool | None]  # at a size; None where there is no telling


@dataclass(frozen=True)
class Condition:
    words: str
    holds: Callable[[Any], bool]
    is_closed: bool = False  # a range of sizes with an upper end


_ANY = Condition("", lambda _: True)


@dataclass(frozen=True)
class Region:
    conditions: Mapping[str, Condition]  # by dimension, and "" for the kind of values
    is_whole: bool = True  # every dimension was probed

    def holds(self, point: Point) -> bool:
        return all(one.holds(_value(point, name)) for name, one in self.conditions.items())

    def shuts_out(self, point: Point) -> bool:
        """Whether a size of the point lies outside a range that is closed."""
        closed = ((n, one) for n, one in self.conditions.items() if one.is_closed)
        return any(not one.holds(_value(point, name)) for name, one in closed)

    def __str__(self) -> str:
        words = ", ".join(one.words for one in self.conditions.values())
        if self.is_whole:
            return words or "every size, type and option that was tried"
        return f"{words or 'this case'}; the search for its edges was cut short"


def _value(point: Point, name: str) -> Any:
    if TIMES in name:
        return math.prod(point.values[one] or 1 for one in name.split(TIMES))
    return point.values[name] if name else point.kind


def among(name: str, fails: Mapping[Any, bool | None]) -> Condition | None:
    """For an option. None if it fails with every choice that could be tried or, by chance, none."""
    failing = [value for value in fails if fails[value]]
    passing = [value for value in fails if fails[value] is False]
    if not (failing and passing):
        return None

    def listed(values: Sequence[Any]) -> str:
        spelled = " or ".join("none" if value is None else str(value) for value in values)
        return spelled if name in ("dtype", "qtype") else f"{name} {spelled}"

    is_few = len(failing) <= max(len(passing), 2)
    words = f"{listed(failing)} only" if is_few else f"not {listed(passing)}"
    return Condition(words, lambda value: value not in passing)


def near(size: int, target: float) -> int:
    """A size near the target with the same alignment."""
    unit = min(alignment(size), _ALIGNMENTS[-1])
    return (int(target / unit) | (unit < _ALIGNMENTS[-1])) * unit


def edges(
    name: str, size: int, probe: Fails, is_fickle: Fails = lambda _: False, is_dear: bool = False
) -> tuple[Condition | None, int]:
    """For a size at which it fails. Also gives the lower edge of the run that holds it.

    is_fickle: whether a size that passed fails on other inputs. An edge there is mere chance.
    is_dear: each failure costs a process, so a size that shows no edge at first is let be.
    """
    samples: dict[int, bool | None] = {size: True}

    def fails(other: int) -> bool | None:
        if other not in samples:
            samples[other] = probe(other) if 0 < other <= LARGEST else None
        return samples[other]

    for factor in _FACTORS:
        if fails(near(size, size * factor)) is None:  # the kernel may take only round sizes
            fails(1 << max(round(math.log2(size * factor)), 0))
    for other in 1, size // 16, size // 2, size - 1, size + 1, size + alignment(size):
        fails(other)
    if is_dear and False not in samples.values():
        return None, size
    for _ in range(2):  # each alignment, at both ends of what has failed so far
        failing = [other for other in samples if samples[other]]
        for unit in (unit for unit in _ALIGNMENTS if unit <= 2 * max(failing)):
            for start in min(failing), min(max(failing) // 2, 1 << 10):
                fails((max(start, min(failing)) // unit + 1 | 1) * unit)
    remainders = list(_remainders(size, fails))
    rules = (
        rule
        for rule in (*_alignments(samples), *remainders)
        if all(rule.holds(other) for other in samples if samples[other])
    )
    rule = min(rules, key=lambda rule: len(_runs(samples, rule)))
    if len(_runs(samples, rule)) <= _MOST_RUNS:
        known = sorted(n for n in samples if samples[n] is not None and rule.holds(n))
        for low, high in pairwise(known):
            if samples[low] != samples[high]:
                _bisect(low, high, rule, fails)
    runs = _runs(samples, rule)
    passing = [n for n in samples if samples[n] is False and rule.holds(n)]
    lowest = max(low for low, _ in runs if low <= size)
    ordered = sorted(n for n in samples if samples[n] is not None)
    steps = [(a, b) for a, b in pairwise(ordered) if samples[a] != samples[b]]
    if any(is_fickle(b if samples[a] else a) for a, b in steps[:2] + steps[2:][-2:]):
        return None, size
    if len(runs) > _MOST_RUNS:
        words = f"only some sizes of {name}, from {runs[0][0]:,} to {runs[-1][1]:,}"
        return Condition(words, lambda _: True), size
    least = runs[0][0] if any(n < runs[0][0] for n in passing) else 0
    most = runs[-1][1] if any(n > runs[-1][1] for n in passing) else math.inf
    ends = [least, *[end for run in runs for end in run][1:-1], most]
    return _condition(name, list(zip(ends[::2], ends[1::2], strict=True)), rule), lowest


def _alignments(samples: Mapping[int, bool | None]) -> Iterator[Condition]:
    """The plainest first."""
    units = {min(alignment(size), _ALIGNMENTS[-1]) for size in samples if samples[size]}
    yield _ANY
    low, high = min(units), 2 * max(units)
    if low > 1:
        yield Condition(f"a multiple of {low}", lambda n: n % low == 0)
    if high <= _ALIGNMENTS[-1]:
        yield Condition("odd" if high == 2 else f"no multiple of {high}", lambda n: n % high > 0)
        if low > 1:
            words = f"a multiple of {low} but not of {high}"
            yield Condition(words, lambda n: n % low == 0 and n % high > 0)


def _remainders(size: int, fails: Fails) -> Iterator[Condition]:
    """The shortest period with which it fails and passes again, and the remainders that fail."""
    steps = sorted(unit * factor for unit in _ALIGNMENTS[:-1] for factor in (1, 3))
    gap = next((step for step in steps if fails(size + step) is False), math.inf)
    for period in (period for period in _PERIODS if period > gap):
        turns = [size + turn * period for turn in (1, 2, 3)]
        if all(fails(turn) and fails(turn + int(gap)) is False for turn in turns):
            break
    else:
        return
    passing = size + int(gap)
    last = _bisect(size, passing, _ANY, fails)[0] % period
    first = _bisect(passing, size + period, _ANY, fails)[1] % period
    for factor in _FACTORS:
        fails(int(size * factor) // period * period + size % period)
    span = f"{first}" if first == last else f"{first - period * (first > last)} to {last}"
    words = f"{span} past a multiple of {period}"
    yield Condition(words, lambda n: (n - first) % period <= (last - first) % period)


def _runs(samples: Mapping[int, bool | None], rule: Condition) -> list[tuple[int, int]]:
    known = sorted(size for size in samples if samples[size] is not None and rule.holds(size))
    runs = [list(sizes) for fails, sizes in groupby(known, samples.get) if fails]
    return [(sizes[0], sizes[-1]) for sizes in runs]


def _bisect(low: int, high: int, rule: Condition, fails: Fails) -> tuple[int, int]:
    """Round sizes go first: they are the likeliest edges, and valid wherever any size is."""
    while True:
        unit = 1 << (low ^ high - 1).bit_length() >> 1
        middle = (high - 1) // max(unit, 1) * unit
        steps = 0, *sorted({alignment(low), alignment(high)}), *_ALIGNMENTS
        nearby = (middle + sign * step for step in steps for sign in (1, -1))
        half = (low + high) // 2  # no round size need have the rule's remainder
        rest = islice(filter(rule.holds, chain(range(half, high), range(half, low, -1))), 1)
        tries = [size for size in (*nearby, *rest) if low < size < high and rule.holds(size)]
        if not (size := next((size for size in tries if fails(size) is not None), 0)):
            return low, high
        low, high = (size, high) if fails(size) == fails(low) else (low, size)


def _condition(name: str, runs: list[tuple[float, float]], rule: Condition) -> Condition | None:
    def span(low: float, high: float) -> str:
        if high == 1:
            return "1"
        if not low or high == math.inf:
            return f"at least {low:,}" if low else f"at most {high:,}"
        return f"{low:,}" if low == high else f"{low:,} to {high:,}"

    def holds(size: int | None) -> bool:
        return size is not None and rule.holds(size) and any(a <= size <= b for a, b in runs)

    if runs == [(0, math.inf)]:
        return Condition(f"{name} {rule.words}", holds) if rule.words else None
    spans = " or ".join(span(*run) for run in runs)
    is_noun = name.endswith("s") and TIMES not in name and spans != "1"
    words = f"{spans} {name}" if is_noun else f"{name} {spans}"
    return Condition(words + f" ({rule.words})" * bool(rule.words), holds, runs[-1][1] < math.inf)
