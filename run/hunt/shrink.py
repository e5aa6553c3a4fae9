"""Follows one failure to a small case, and probes around that for the edges of what fails."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import permutations
from typing import Any

from kernelgate import huge
from kernelgate.case import Case

from ..pool.schedule import Pool
from ..results import Result
from ..symptoms import Symptom, symptom_of
from ..verdict import Finished
from .points import Point
from .quarry import Quarry
from .region import TIMES, Condition, Region, among, edges, near

SMALL = 4  # a smaller size would hide where and how an output is wrong
# Work is counted, in small cases, so that the hunt goes on alike on a loaded machine.
_WORK = 5000
_DEAR_PROBE = 40
_VERDICT_COST = {"crash": 40, "timeout": 1000}
_MARK_COST = 30
_CLEARLY = 4  # times its limit: such a case fails on any machine
_OTHER_SEEDS = range(1, 6)
_KEPT_ELEMENTS = 1 << 21  # of the probes that are kept as evidence
_HUGE_GUARDS = {huge.PAST_8192_ROWS, huge.PAST_65535_ROWS, huge.PAST_2_31, huge.FAR_POOL}
_IN_HUGE_BATCH = "that repeats the case's", "past 2^31 elements"


class _Spent(Exception):
    pass


class Lead:
    """A failure that no find explains. At any moment, `point` is the smallest that shows it."""

    def __init__(self, quarry: Quarry, point: Point, failure: Finished, cost: float) -> None:
        self._quarry, self._points = quarry, quarry.points
        self.point, self.failure, self._cost = point, failure, cost
        self.symptom = symptom_of(failure)
        self.region = Region({}, is_whole=False)
        self.evidence: dict[str, Finished] = {}  # probes that passed, or failed in some way
        self.repeats = True  # it fails again, whatever ran before
        self.before: list[Case] = []  # if not: a case after which it does
        self._marks = failure.task.entry.marks
        self._work, self._room = float(_WORK), _KEPT_ELEMENTS
        self._probes: dict[str, tuple[Finished, float] | None] = {}

    def follow(
        self,
        pool: Pool,
        is_known: Callable[[Point, Symptom], bool],
        is_over: Callable[[], bool],
    ) -> None:
        """It stops early if the failure turns out to be one that `is_known`."""
        self._pool, self._is_known, self._is_over = pool, is_known, is_over
        with suppress(_Spent):
            self._begin()
            for _ in range(2 * self.repeats):
                self._simplify()
                if is_known(self.point, self.symptom):
                    return
                self._shrink()
            if not is_known(self.point, self.symptom):
                self._confirm()
                if self.repeats:
                    self._find_edges()

    def _confirm(self) -> None:
        """A kernel that keeps something between calls fails only after other cases."""
        case = self.failure.task.vectors.read(self.failure.task.entry)
        if self.failure.result.verdict == "timeout" or self._is_over():
            return
        if self._quarry.fails_alone([case]):
            return
        self.repeats, offers = False, self._points.offers(self.point.values)
        offer = next(one for one in offers if one.kind == self.point.kind)
        twin = offer.build(self.point.seed + 1, None)
        if twin and self._quarry.task.profile in twin.rules:
            self.before = [twin] * self._quarry.fails_alone([twin, case])

    def _begin(self) -> None:
        marks, self._marks = self._marks, ()
        if not self._move([self.point]) and marks:
            self._marks, self._probes = marks, {}
        again = self._probe(self.point)
        self.repeats = not again or again[0].result.failed

    def _simplify(self) -> None:
        """To ordinary values and the usual options, where it fails with those too."""
        for offer in list(self._points.offers(self.point.values))[:1]:
            self._move([replace(self.point, kind=offer.kind)], is_strict=False)
        for name, value in self._points.defaults.items():
            self._move([self.point.moved(**{name: value})])
        self._move([replace(self.point, seed=0)])

    def _shrink(self) -> None:
        sizes = {name: self.point.values[name] or 0 for name in self._points.sizes}
        for name in sorted(sizes, key=lambda name: -sizes[name]):
            if (size := sizes[name]) and size != self._points.defaults.get(name):
                steps = range(size.bit_length())
                tries = {*(1 << n for n in steps), *(near(size, size >> n) for n in steps)}
                smaller = sorted(n for n in tries if SMALL < n < size)
                self._move(self.point.moved(**{name: n}) for n in (SMALL, *smaller))

    def _find_edges(self) -> None:
        conditions: dict[str, Condition] = {}
        self.region = Region(conditions, is_whole=False)
        is_dear = self.failure.result.verdict in _VERDICT_COST

        def note(name: str, condition: Condition | None) -> None:
            conditions.update({name: condition} if condition else {})

        def fails_with(name: str, value: Any) -> bool | None:
            return self._fails(self.point.moved(**{name: value}))

        def fails_in_one(one: str, other: str, size: int) -> bool | None:
            return self._fails(self.point.moved(**{one: 1, other: size}))

        def is_fickle(name: str, size: int) -> bool:
            others = (replace(self.point.moved(**{name: size}), seed=n) for n in _OTHER_SEEDS)
            return bool(self.failure.wrong) and any(map(self._fails, others))

        for name in sorted(self._points.sizes, key=lambda name: -(self.point.values[name] or 0)):
            if size := self.point.values[name]:
                probes = partial(fails_with, name), partial(is_fickle, name)
                condition, lowest = edges(name, size, *probes, is_dear)
                note(name, condition)
                if size > lowest >= SMALL:
                    self._move([self.point.moved(**{name: lowest})])
        for a, b in permutations([name for name in self._points.sizes if name in conditions], 2):
            if a in conditions and b in conditions and not conditions[a].holds(1):
                whole = self.point.values[a] * self.point.values[b]
                if fails_in_one(a, b, whole):  # so only their product matters
                    del conditions[a], conditions[b]
                    name = a + TIMES + b
                    note(name, edges(name, whole, partial(fails_in_one, a, b))[0])
        for name, choices in self._points.options.items():
            note(name, among(name, {value: fails_with(name, value) for value in choices}))
        ordinary, *others = (offer.kind for offer in self._points.offers(self.point.values))
        kinds = {k: self._fails(replace(self.point, kind=k)) for k in (ordinary, *others)}
        note("", None if kinds[ordinary] else among("values", kinds))
        self.region = Region(conditions)

    def _move(self, points: Iterable[Point], is_strict: bool = True) -> bool:
        """To the first that fails in the same way, and no less clearly."""
        least = min(_CLEARLY, 0.9 * (self.failure.result.used or 0))
        for point in points:
            if (probe := self._probe(point)) and (other := probe[0]).result.failed:
                symptom, mine = symptom_of(other), self.symptom
                is_same = mine.is_like(symptom) if is_strict else mine.is_of_a_kind(symptom)
                if is_same and not (other.wrong and (other.result.used or 0) < least):
                    self.point, (self.failure, self._cost) = point, probe
                    self.symptom = mine if is_strict else symptom
                    return True
        return False

    def _fails(self, point: Point) -> bool | None:
        """Where only another fault shows, this one does not."""
        if not (probe := self._probe(point)):
            return None
        if not probe[0].result.failed:
            is_tried = probe[0].result.verdict == "pass" and self._had_the_guard(probe[0].result)
            return False if is_tried else None
        symptom = symptom_of(probe[0])
        if self.symptom.is_like(symptom):
            return True
        if self.failure.wrong and probe[0].result.verdict != "fail":  # it left no values to judge
            return None
        is_another = self._is_known(point, symptom) and not self._is_known(point, self.symptom)
        return False if is_another else None

    def _had_the_guard(self, probe: Result) -> bool:
        """A case that is too large to repeat says nothing of a fault in a huge batch."""
        failure = self.failure.result
        is_huge = any(words in line for words in _IN_HUGE_BATCH for line in failure.lines)
        return not is_huge or _HUGE_GUARDS.intersection(failure.guards) <= {*probe.guards}

    def _probe(self, point: Point) -> tuple[Finished, float] | None:
        if (key := repr(point)) in self._probes:
            return self._probes[key]
        if self._work < 0 or self._is_over():
            raise _Spent
        offer = next((o for o in self._points.offers(point.values) if o.kind == point.kind), None)
        if not offer or (cost := self._points.cost(offer)) > max(_DEAR_PROBE, 2 * self._cost):
            return None
        case = offer.build(point.seed, self._quarry.task.profile)
        if not case:
            return self._probes.setdefault(key, None)
        (finished,) = self._quarry.run(self._pool, [replace(case, marks=self._marks)])
        result, stored = finished.result, finished.task.entry.stored_elements
        self._work -= cost + _VERDICT_COST.get(result.verdict, 0) + _MARK_COST * len(self._marks)
        if stored < self._room / 16:
            self._room -= stored
            self._probes[key], self.evidence[result.id] = (finished, cost), finished
        return finished, cost
