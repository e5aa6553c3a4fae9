"""Chooses the few cases of a file on which a default run tries the costly guards.

A kernel may take only some of its operation's cases: one type, one format, no options, one profile,
aligned widths. Each such class gets the case that the most kernels are likely to take.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from kernelgate import huge
from kernelgate.batch import Batch
from kernelgate.case import Case, Signature
from kernelgate.dtypes import bits_of, type_of
from kernelgate.entry import Entry

STREAMS, MANY_ROWS, MANY_ELEMENTS, FAR_POOL = "streams", "many-rows", "many-elements", "far-pool"
HUGE = frozenset({MANY_ROWS, MANY_ELEMENTS, FAR_POOL})

_USUAL_WIDTH = 128  # the narrowest that is aligned for any kernel, and so the cheapest
_OTHER_WIDTHS = (64, 4096)  # kernels have limits on the width, and other code for long rows
_MOST_CHOICES = 8  # an integer parameter with more values than this is a size
_COMMON_WIDTHS = 2
_SAMPLE = 1 << 12


def is_telling(case: Case) -> bool:
    """Whether rows that are mixed up or lost would show: its values are finite and varied."""
    for name, tiled in case.tiles.items():
        if type_of(tiled.tile.dtype).is_float and case.roles[name].kind == "activation":
            sample = tiled.tile.flat[:: 1 + tiled.tile.size // _SAMPLE | 1]
            with np.errstate(invalid="ignore"):
                is_finite = np.isfinite(sample).all()
            if not is_finite or _distinct(bits_of(sample)) < min(sample.size // 2, 16):
                return False
        elif case.roles[name].kind == "index" and _distinct(tiled.tile[tiled.tile >= 0]) < 2:
            return False
    return _has_varied_lengths(case)


def _distinct(values: np.ndarray) -> int:
    """Sorting is several times as fast as the hashing of `np.unique`."""
    return int(np.count_nonzero(np.diff(np.sort(values)))) + bool(values.size)


def _has_varied_lengths(case: Case) -> bool:
    """Of a ragged batch: else it has nothing to read, or no other order gives it other lengths."""
    kinds = {name: case.roles[name].kind for name, t in case.tiles.items() if len(t.shape) == 1}
    rows = [np.diff(case.tiles[name].whole()) for name in kinds if kinds[name] == "offsets"]
    others = (case.tiles[name].tile for name in kinds if kinds[name] in ("activation", "index"))
    lengths = [*rows, *(tile for tile in others if type_of(tile.dtype).kind == "integer")]
    are_filled = all(one.any() for one in lengths)
    return not rows or (are_filled and any(len(np.unique(one)) > 1 for one in lengths))


@dataclass(frozen=True)
class Candidate:
    entry: Entry
    signature: Signature
    is_telling: bool

    @cached_property
    def batch(self) -> Batch:
        return Batch(
            {**self.entry.inputs, **self.entry.outputs}, self.entry.roles, self.entry.outputs
        )

    @cached_property
    def options(self) -> list[str]:
        """Those that a kernel must name to get this case."""
        used, signature = [*self.entry.inputs, *self.entry.params], self.signature
        return [name for name in used if name in signature.options and name not in signature.params]

    @cached_property
    def affordable(self) -> set[str]:
        """The marks whose guards it can meet in full, the rows even on a CPU."""
        batch, marks = self.batch, {STREAMS}
        if batch.pools and huge.pool_copies(batch):
            marks.add(FAR_POOL)
        if not batch.obstacle and huge.many_elements(batch):
            marks.add(MANY_ELEMENTS)
        if self.rows_guard(huge.MARKED_ON_CPU) == huge.PAST_65535_ROWS:
            marks.add(MANY_ROWS)
        return marks

    def rows_guard(self, budget: huge.Budget) -> str | None:
        reached = None if self.batch.obstacle else huge.many_rows(self.batch, budget)
        return reached[0] if reached else None

    @property
    def types(self) -> tuple[np.dtype, ...]:
        tensors, names = self.batch.tensors, self.signature.inputs
        first_output = next(iter(self.entry.outputs.values()))
        return (*(tensors[name].dtype for name in names if name in tensors), first_output.dtype)

    @property
    def width(self) -> int:
        """The last axis of its largest tensor of the batch."""
        batch = self.batch
        tensors = [batch.tensors[name] for name in batch.axes or batch.tensors]
        return max(tensors, key=lambda layout: math.prod(layout.shape)).shape[-1]

    @property
    def is_decoding(self) -> bool:
        """A ragged batch with a row for each sequence, which often has a kernel of its own."""
        batch = self.batch
        rows = [batch.tensors[n].shape[batch.axes[n]] for n in batch.divided if n in batch.outputs]
        return rows[:1] == [batch.size]

    @property
    def page(self) -> int | None:
        """The second axis of a pool, if the batch has no such axis."""
        roles = self.entry.roles
        nouns = {noun for name in self.batch.axes for noun in roles[name].axes}
        for name, axis in self.batch.pools.items():
            if set(roles[name].axes[axis + 1 : axis + 2]) - nouns and len(roles[name].axes) > 2:
                return self.batch.tensors[name].shape[axis + 1]
        return None

    def unusual_lengths(self, width: int) -> int:
        """A count of what might make a kernel decline its sizes."""
        entry, batch = self.entry, self.batch
        if batch.offsets or batch.pools:  # heads and channels; the other axes are free
            floats = [n for n in batch.divided or batch.axes if not entry.roles[n].over]
            lengths = {length for name in floats for length in batch.tensors[name].shape[1:]}
            return sum(length.bit_count() != 1 for length in lengths)
        steps = 8, 32, min(width, _USUAL_WIDTH)
        return sum(
            length % step > 0
            for name, layout in entry.inputs.items()
            for axis, length in enumerate(layout.shape)
            if name not in batch.axes or batch.axes[name] != axis == len(layout.shape) - 1
            for step in steps
        )

    def rank(self, width: int) -> tuple[float | str, ...]:
        """The smallest is the best."""
        entry, batch = self.entry, self.batch
        octaves = abs(math.log2(max(self.width, 1) / width))
        is_ragged = bool(batch.offsets)
        return (
            bool(batch.obstacle),
            len(self.options),
            bool(is_ragged or batch.pools) and not self.is_telling,
            MANY_ELEMENTS not in self.affordable,
            self.rows_guard(huge.ON_GPU) is None and width <= _USUAL_WIDTH and not is_ragged,
            self.unusual_lengths(width),
            not batch.obstacle and batch.period == 1,
            octaves > 1 and width != _USUAL_WIDTH,
            not self.is_telling,
            octaves,
            MANY_ROWS not in self.affordable,
            not batch.obstacle and not huge.shows_wrap(batch),
            entry.elements,
            entry.id,
        )


def choose_marks(candidates: Sequence[Candidate]) -> dict[str, list[str]]:
    """The marks, by case id."""
    values = defaultdict(set)
    for one in candidates:
        for name, value in one.entry.params.items():
            values[one.entry.op, name].add(repr(value))
    classes = defaultdict(list)
    for one in candidates:
        for width, types, choices in _classes(one, values):
            for profile in one.entry.profiles:
                classes[width, (one.entry.op, profile, types, choices)].append(one)

    marks: dict[str, set[str]] = defaultdict(set)
    for (width, _), members in classes.items():
        best, *others = sorted(members, key=partial(Candidate.rank, width=width))
        marks[best.entry.id] |= best.affordable
        if not best.is_telling and (telling := next((o for o in others if o.is_telling), None)):
            marks[telling.entry.id] |= telling.affordable
        if width == _USUAL_WIDTH:  # a guard that even the best cannot meet then says why
            marks[best.entry.id] |= {MANY_ROWS, MANY_ELEMENTS}
            narrow = next((o for o in (best, *others) if MANY_ROWS in o.affordable), best)
            marks[narrow.entry.id].add(MANY_ROWS)
            if best.batch.pools:
                roomy = next((o for o in (best, *others) if FAR_POOL in o.affordable), best)
                marks[roomy.entry.id].add(FAR_POOL)
    for members in _ragged_classes(candidates):
        best = min(members, key=partial(Candidate.rank, width=_USUAL_WIDTH))
        if best.is_telling:
            marks[best.entry.id] |= best.affordable & {STREAMS, FAR_POOL}
    return {case_id: sorted(its) for case_id, its in marks.items()}


def _ragged_classes(candidates: Sequence[Candidate]) -> Iterable[list[Candidate]]:
    """A kernel for a ragged batch is often built for one width or page size, or for decoding."""
    plain = [one for one in candidates if one.batch.offsets and not one.batch.obstacle]
    widths = Counter((one.entry.op, one.width) for one in plain)
    commonest = {
        op: [width for (own, width), _ in widths.most_common() if own == op][:_COMMON_WIDTHS]
        for op, _ in widths
    }
    classes: dict[Hashable, list[Candidate]] = defaultdict(list)
    for one in plain:
        if one.width in commonest[one.entry.op]:
            classes[one.entry.op, one.types, one.width, one.is_decoding].append(one)
            classes[one.entry.op, one.types, one.page].append(one)
    return classes.values()


def _classes(
    one: Candidate, values: Mapping[tuple[str, str], set[str]]
) -> Iterator[tuple[int, Hashable, Hashable]]:
    """The width to aim at, and what the cases of the class share."""
    entry, types = one.entry, one.types
    tensors = {**entry.inputs, **entry.outputs}
    choices = {name: value for name, value in entry.params.items() if isinstance(value, str | bool)}
    yield _USUAL_WIDTH, types, frozenset(c for c in choices.items() if c[0] not in one.options)
    yield from ((width, types, None) for width in _OTHER_WIDTHS)
    paths = [name for name in one.options if name in choices or name in tensors]
    yield _USUAL_WIDTH, types, frozenset((name, choices.get(name)) for name in paths)
    yield from ((_USUAL_WIDTH, None, name) for name in one.options if name not in paths)
    for name, value in entry.params.items():
        is_choice = type(value) is int and len(values[entry.op, name]) <= _MOST_CHOICES
        if is_choice and name not in one.options:
            yield _USUAL_WIDTH, None, (name, value)
