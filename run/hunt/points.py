"""Turns a wish for one size and one type into a whole point of a space, which is valid and cheap.

An operation says only whether it takes a shape. Its multiples and ratios are found by trial.
"""

import random
from bisect import bisect_right
from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import combinations, product
from typing import Any

from kernelgate.case import Case
from kernelgate.space import Dimension, Offer, Space, Values

from .ranges import LARGEST, alignment, ranges_of

# The unit of cost is a small case, some 3 ms of one core. Each of these adds one.
_STORED, _ELEMENTS, _FLOPS = 20_000, 200_000, 60_000_000
_GPU_GAIN = 40  # for elements; for flops, its square
_DEAR, _MOST_COST = 16, 200
_MOST_STORED = 1 << 21
_ROOMS = (1,) * 27 + (8,) * 4 + (64,)  # what the other sizes may add: now and then, two are large
_LEAST_GROWTH = 4
_TRIES = 3
_USUAL = (64, 128, 256, 1024, 2048, 4096, 4096, 8192)
_POWERS = [1 << power for power in range(12)]


@dataclass(frozen=True)
class Point:
    values: Values
    kind: str
    seed: int  # of its inputs

    def moved(self, **values: Any) -> "Point":
        return replace(self, values={**self.values, **values})


@dataclass(frozen=True)
class Wish:
    range: int  # its place in the order
    fixed: Values  # a size and a type
    turn: int  # which kind of values
    seed: int
    avoided: Collection[Hashable]  # the traits of cases that the kernel has always declined
    example: Values  # a point that the kernel took, if there is one yet
    stays_near: bool  # that example


@dataclass(frozen=True)
class Drawn:
    point: Point
    case: Case
    cost: float
    kinds: int  # that its shape has


def traits(name: str, value: Any) -> Iterator[Hashable]:
    """What a kernel may decline a case for. There are few, however long a hunt is."""
    if type(value) is int:
        yield name, "aligned", min(alignment(value), 256)
        yield name, "octave", value.bit_length()
    if type(value) is not int or value <= 256 or (value <= 1 << 14 and value % 64 == 0):
        yield name, value


def type_of(space: Space) -> Dimension:
    """The option that each range meets in turn: the type, or else the one with the most choices."""
    options = [one for one in space.dimensions if not one.sizes] or [Dimension("", None, [None])]
    return max(options, key=lambda one: (one.name in ("dtype", "qtype"), len(one.choices)))


class Points:
    """Of one space, for one kernel."""

    def __init__(self, space: Space, profile: str, on_gpu: bool) -> None:
        self.space, self._profile, self._gain = space, profile, _GPU_GAIN if on_gpu else 1
        self.sizes = {one.name: one.sizes for one in space.dimensions if one.sizes}
        self.options = {one.name: one.choices for one in space.dimensions if not one.sizes}
        self.defaults = {one.name: one.choices[0] for one in space.dimensions if one.choices}
        self._ranges = {one.name: ranges_of(one) for one in space.dimensions if one.sizes}
        self._smallest = lru_cache(1 << 10)(self._find_smallest)

    def cost(self, offer: Offer) -> float:
        kernel = offer.elements / _ELEMENTS + offer.flops / _FLOPS / self._gain
        return 1 + offer.stored / _STORED + kernel / self._gain

    def offers(self, values: Values) -> Iterator[Offer]:
        """Those that a hunt can afford."""
        if all(values[name] is None or values[name] in own for name, own in self.sizes.items()):
            for offer in self.space.offers(values):
                if self.cost(offer) <= _MOST_COST and offer.stored <= _MOST_STORED:
                    yield offer

    def draw(self, wish: Wish) -> Drawn | None:
        """None if no case fits the wish."""
        rng = random.Random(wish.seed)
        if not all(self._is_liked(wish, name, value) for name, value in wish.fixed.items()):
            return None
        starts = filter(None, (self._start(wish, rng) for _ in range(_TRIES)))
        if not (values := next(starts, None)):
            return None
        values = self._filled(values, wish, rng)
        offers = [one for one in self.offers(values) if ("kind", one.kind) not in wish.avoided]
        offer = offers[wish.turn % len(offers)] if offers else None
        if not (offer and (case := offer.build(wish.seed, self._profile))):
            return None
        return Drawn(Point(values, offer.kind, wish.seed), case, self.cost(offer), len(offers))

    def _cost_at(self, values: Values) -> float | None:
        offer = next(self.space.offers(values), None)
        return self.cost(offer) if offer else None

    def _is_valid(self, values: Values) -> bool:
        inside = all(values[n] is None or values[n] in own for n, own in self.sizes.items())
        return inside and self._cost_at(values) is not None

    def _is_liked(self, wish: Wish, name: str, value: Any) -> bool:
        return not any(trait in wish.avoided for trait in traits(name, value))

    def _start(self, wish: Wish, rng: random.Random) -> Values | None:
        """Random options, the wished size, and the least of the other sizes that goes with it."""
        options = {}
        for name, choices in self.options.items():
            liked = [one for one in choices if self._is_liked(wish, name, one)] or choices
            options[name] = liked[0] if rng.random() < 1 / 3 else rng.choice(liked)
        options |= {name: value for name, value in wish.fixed.items() if name in options}
        if wish.example and wish.stays_near:
            base: Values | None = wish.example
        elif base := self._smallest(tuple(options.items())):
            for name in self.sizes.keys() - wish.fixed.keys():
                if wish.example and not self._is_liked(wish, name, base[name]):
                    base = {**base, name: wish.example[name]}
        values = base and self.repaired(base, wish.fixed, ())
        if values and wish.stays_near and not wish.example:  # it may take only the usual sizes
            for name in (n for n in self.sizes if n not in wish.fixed and rng.random() < 0.7):
                usual = {**values, name: rng.choice(_USUAL)}
                values = usual if self._is_valid(usual) else values
            return values
        for name in (n for n in self.sizes if n in self.defaults and n not in wish.fixed):
            if values and (self._cost_at(values) or 0) > _DEAR:  # then even a default must give way
                least = {**values, name: self.sizes[name].start}
                is_fit = self._is_liked(wish, name, least[name]) and self._is_valid(least)
                values = least if values[name] and is_fit else values
        return values

    def _find_smallest(self, options: tuple[tuple[str, Any], ...]) -> Values | None:
        """Small sizes that are valid with these options. One that has a default keeps it."""
        rng, base = random.Random(0), {**self.defaults, **dict(options)}

        def fitted(name: str, size: int) -> int:
            own = self.sizes[name]
            return own[min(bisect_right(own, size - 1), len(own) - 1)]

        free = [name for name in self.sizes if name not in base]
        alike = ({name: fitted(name, size) for name in free} for size in _POWERS)
        mixed = ({n: fitted(n, rng.choice(_POWERS[:9])) for n in self.sizes} for _ in range(100))
        tries = (base | sizes for each in (alike, mixed) for sizes in each)
        if not (values := next(filter(self._is_valid, tries), None)):
            return None
        for name in free * 2:
            smaller = (values | {name: fitted(name, n)} for n in _POWERS if n < values[name])
            values = next(filter(self._is_valid, smaller), values)
        return values

    def repaired(self, values: Values, new: Values, settled: Collection[str]) -> Values | None:
        """With the new values. If need be, one or two other sizes grow to go with a new size."""
        if self._is_valid(values := {**values, **new}):
            return values
        free = [name for name in self.sizes if name not in new and name not in settled]
        for size in (value for name, value in new.items() if name in self.sizes and value):
            for names in *combinations(free, 1), *combinations(free, 2):
                for sizes in product((size, 2 * size), repeat=len(names)):
                    if self._is_valid(other := values | dict(zip(names, sizes, strict=True))):
                        return other
        return None

    def _filled(self, values: Values, wish: Wish, rng: random.Random) -> Values:
        """The other sizes grow in turn, while the case stays cheap."""
        cost = (self._cost_at(values) or 1) - 1
        most = min(max(rng.choice(_ROOMS), _LEAST_GROWTH * cost), _MOST_COST / 2)
        settled, free = [*wish.fixed], [name for name in self.sizes if name not in wish.fixed]
        for name in rng.sample(free, len(free)):
            if rng.random() < (0.75 if wish.stays_near else 0.5 * (name in self.defaults)):
                continue
            room = most / max(cost, 1e-4)
            for number, size in enumerate(self._candidates(values, name, room, wish, rng)):
                kept = self.sizes if number else settled
                other = self.repaired(values, {name: size}, kept)
                if other and (own := (self._cost_at(other) or 1) - 1) <= max(most, cost):
                    values, cost = other, own
                    break
            settled.append(name)
        return values

    def _candidates(
        self, values: Values, name: str, room: float, wish: Wish, rng: random.Random
    ) -> Iterator[int]:
        """Any size that there is room for; or a multiple of the present one; or a divisor."""
        size, ranges = values[name] or self.sizes[name].start, self._ranges[name]
        largest = min(size * max(room, 1), LARGEST)
        within = ranges[: max(bisect_right(ranges, largest, key=lambda sizes: sizes[0]), 1)]
        found = [rng.choice(rng.choice(within)) for _ in range(2)]
        found.append(size * round(min(max(room, 1), 64) ** rng.random()))
        other = values[rng.choice(list(self.sizes))] or 1
        found.append(rng.choice([other // n for n in range(1, 17) if other % n == 0]))
        if wish.avoided:  # the kernel may take only a few sizes, which need not be small
            found += sorted(rng.choice(rng.choice(ranges)) for _ in range(16))
        return (one for one in found if self._is_liked(wish, name, one))
