"""What a hunt has judged and covered, in memory that does not grow with its length."""

from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace

from kernelgate.terminal import count

from ..results import Result
from ..symptoms import without_numbers
from .order import Order
from .points import Point, Wish

MOST_LISTED = 20_000
_MOST_CLASSES = 1000
_MOST_NAMED = 4
_UNNAMED = "the kernel takes no "


@dataclass
class Tally:
    """Results that the summary does not tell apart are only counted."""

    room: int  # for those that a report lists
    listed: list[Result] = field(default_factory=list)
    total: int = 0
    judged: int = 0
    _first: dict[Hashable, Result] = field(default_factory=dict)
    _counts: Counter[Hashable] = field(default_factory=Counter)

    def add(self, result: Result) -> None:
        self.total += 1
        self.judged += result.verdict != "skip"
        if result.verdict == "skip" and result.lines[0].startswith(_UNNAMED):
            result = replace(result, lines=[result.lines[0].partition(",")[0]])  # one is enough
        key: tuple[object, ...] = result.op, result.kernel, result.status, result.known_failure
        if len(self._first) < _MOST_CLASSES:
            why = without_numbers(result.lines[0]) if result.verdict == "skip" else ""
            key += why, *result.guards, *result.guards_not_run
        if not result.failed and (key not in self._first or len(self.listed) < self.room):
            self.listed.append(result)
        self._first.setdefault(key, result)
        self._counts[key] += 1

    def as_results(self) -> list[Result]:
        """Each class by its first member, as often as it came."""
        return [self._first[key] for key in self._counts.elements()]


@dataclass
class Coverage:
    """Of the cases that one kernel took."""

    order: Order
    cases: int = 0
    _cells: set[tuple[int, Hashable, str]] = field(default_factory=set)
    _ends: dict[str, tuple[int, int]] = field(default_factory=dict)
    _choices: dict[str, dict[Hashable, None]] = field(default_factory=dict)

    def add(self, wish: Wish, point: Point) -> None:
        self.cases += 1
        self._cells.add((wish.range, point.values.get(self.order.type.name), point.kind))
        for one in self.order.space.dimensions:
            if not one.sizes:
                self._choices.setdefault(one.name, {})[point.values[one.name]] = None
            elif size := point.values[one.name]:
                low, high = self._ends.get(one.name, (size, size))
                self._ends[one.name] = min(low, size), max(high, size)

    def lines(self, title: str) -> Iterator[str]:
        ranges, _, kinds = (len({cell[i] for cell in self._cells}) for i in range(3))
        yield (
            f"covered {title}: {count(self.cases, 'case')}, {count(ranges, 'range')} of sizes, "
            f"{count(kinds, 'kind')} of values; {len(self._cells):,} of range x type x kind"
        )
        sizes = [f"{name} {low:,} to {high:,}" for name, (low, high) in self._ends.items()]
        options = []
        for one in self.order.space.dimensions:
            met = [str(v) for v in one.choices if v in self._choices.get(one.name, ())]
            if met and len(one.choices) > 1:
                is_short = len(met) <= _MOST_NAMED and max(map(len, met)) < 16
                spelled = " ".join(met) if is_short else f"{len(met)} of {len(one.choices)}"
                options.append(f"{one.name} {spelled}")
        yield from (f"      {'; '.join(parts)}" for parts in (sizes, options) if parts)
