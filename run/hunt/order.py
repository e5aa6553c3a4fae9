"""The order in which a hunt visits one kernel's space.

It depends on the seed and on the verdicts so far, never on the time that anything took.
"""

import heapq
import math
import random
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from kernelgate.space import Space, Values

from .points import Point, Wish, traits, type_of
from .ranges import ranges_of

_CHEAP_SIZE = 1024  # until a range has given a case, this many are guessed to cost one more unit
_REPEAT_DELAY = 4  # for a range that has met every type and kind
_BARREN_DELAY = 16  # for one that gives no case which the kernel takes
_CERTAIN = 4  # cases with a trait that the kernel should have taken by now
_SECOND_LOOK = 32  # one wish in so many ignores what the kernel has declined


@dataclass
class _Range:
    axis: str
    sizes: Sequence[int]
    cost: float
    visits: int = 0
    kinds: int = 1 << 10
    misses: int = 0  # since the last case that the kernel took


class Order:
    """Each range of each size goes through every type and kind. The dearer it is, the slower."""

    def __init__(
        self, space: Space, seed: int, shard: tuple[int, int], unnamed: Iterable[Hashable] = ()
    ) -> None:
        """`unnamed` are the options, each with a value, that the kernel has no argument for."""
        self.space, self._shard, self._unnamed = space, shard, frozenset(unnamed)
        self._seed = f"{seed} {space.signature.name}"
        self.type = type_of(space)
        self.ranges = [
            _Range(one.name, sizes, 1 + sizes[0] / _CHEAP_SIZE)
            for one in space.dimensions
            for sizes in ranges_of(one)
        ] or [_Range("", [0], 1)]
        rng = random.Random(self._seed)
        self._offsets = [rng.getrandbits(24) for _ in self.ranges]
        self._due = sorted((one.cost - rng.random(), i) for i, one in enumerate(self.ranges))
        self._tried, self._taken = Counter[Hashable](), Counter[Hashable]()
        self._example: tuple[float, Values] = math.inf, {}  # the cheapest that it took

    def wishes(self) -> Iterator[tuple[Wish, float]]:
        """Without end, each with its likely cost. It heeds what was learnt before the first."""
        declined, types = self._declined(), self.type.choices
        is_picky, example = 2 * self._taken[None] < self._tried[None], self._example[1]
        while True:
            due, place = self._due[0]
            one, offset = self.ranges[place], self._offsets[place]
            turn, which = divmod(offset + one.visits, len(types))
            rng = random.Random(f"{self._seed} {place} {one.visits}")
            avoided = declined if rng.randrange(_SECOND_LOOK) else frozenset()
            one.visits += 1
            if (self.type.name, types[which]) in avoided:
                continue
            delay = _BARREN_DELAY if one.misses > len(types) else 1
            delay *= _REPEAT_DELAY if one.visits > len(types) * one.kinds else 1
            heapq.heapreplace(self._due, (due + one.cost * delay, place))
            if (turn + which + place) % self._shard[1] == self._shard[0] - 1:
                fixed = {self.type.name: types[which], one.axis: rng.choice(one.sizes)}
                fixed.pop("", None)
                seed, stays_near = rng.getrandbits(31), is_picky and rng.random() < 0.5
                yield Wish(place, fixed, turn, seed, avoided, example, stays_near), one.cost

    def missed(self, wish: Wish) -> None:
        self.ranges[wish.range].misses += 1

    def learn(self, wish: Wish, point: Point, cost: float, kinds: int, is_taken: bool) -> None:
        one = self.ranges[wish.range]
        one.cost, one.kinds = (one.cost + cost) / 2, kinds
        one.misses = 0 if is_taken else one.misses + 1
        own = [t for name, value in point.values.items() for t in traits(name, value)]
        self._tried.update(own := [None, *own, ("kind", point.kind)])
        if is_taken:
            self._taken.update(own)
            if cost < self._example[0]:
                self._example = cost, point.values

    def _declined(self) -> frozenset[Hashable]:
        rate = self._taken[None] / max(self._tried[None], 1)
        often = {trait for trait, number in self._tried.items() if number * rate >= _CERTAIN}
        return (self._unnamed | often).difference(self._taken)
