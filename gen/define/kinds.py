"""Kinds of values, and the draft of a case with one kind at given sizes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from kernelgate.dtypes import BF16, F16, cast, label
from kernelgate.tiled import Shape

from .axes import Tensor, size_of
from .draws import Draws
from .operation import Arrays, Draft, Operation

# Where a case has no finite bound it is drawn again, milder: each kind's strength, and a scale.
_MILDER = ((0.7, 1), (0.45, 1), (0.25, 1 / 4), (0, 1 / 64))


@dataclass(frozen=True)
class Values:
    """One input, as an edit gets it. `row` and `column` are indices that broadcast to `x`."""

    x: np.ndarray  # ordinary values, in float64
    row: np.ndarray  # along the batch axis; without one, a random number
    column: np.ndarray  # along the longest other axis
    last: int  # the column whose repeat ends the whole tensor
    draw: Draws
    dtype: np.dtype
    inputs: Arrays  # those before it
    strength: float

    n = property(lambda self: self.column.size)

    def by_row(self, *levels: Any) -> np.ndarray:
        """The levels in turn. Each may be a row, such as a mask."""
        return np.choose(self.row % len(levels), levels)

    def scaled(self, *exponents: int, f16: Sequence[int] = ()) -> np.ndarray:
        """x times a power of two for each row. f16, whose range is narrow, may have its own."""
        chosen = self.by_row(*(f16 if f16 and self.dtype == F16 else exponents))
        return np.ldexp(self.x, (chosen * self.strength).astype(int))

    def few(self) -> np.ndarray:
        """A mask of the first and last columns and about 30 others."""
        others = self.draw.integers("few", min(30, self.n // 4), 0, self.n - 1)
        return np.isin(self.column, [0, self.last, *others])

    def anywhere(self, name: str) -> np.ndarray:
        """A mask of one random column in each row."""
        return self.column == self.draw.integers(name, self.row.shape, 0, self.n - 1)

    def ends(self, first: float, last: float) -> np.ndarray:
        """x, with these values at the ends of row 0."""
        edited = np.where((self.row == 0) & (self.column == 0), first, self.x)
        return np.where((self.row == 0) & (self.column == self.last), last, edited)


Edit = Callable[[Values], Any]


@dataclass(frozen=True)
class Kind:
    hazard: str  # the fault that it hunts, in a sentence
    edits: Mapping[str, Edit] = field(default_factory=dict)  # an optional input named here is given
    params: Mapping[str, Any] = field(default_factory=dict)
    profiles_in_f16: Sequence[str] | None = None  # if only some keep its values within range

    def plus(self, params: Mapping[str, Any] = {}, **edits: Edit) -> "Kind":
        return replace(self, edits={**self.edits, **edits}, params={**self.params, **params})


def kind(hazard: str, params: Mapping[str, Any] = {}, **edits: Edit) -> Kind:
    """A kind of values: its parameters, and a function that gives each input that it changes."""
    return Kind(hazard, edits, params)


def as_drawn(v: Values) -> np.ndarray:
    return v.x


def probes(v: Values, height: tuple[float, float] | None = None) -> np.ndarray:
    """In row 0 the two ends hold much of a sum. Row 1 is sparse, so its bounds are tight."""
    top = min(1 + np.sqrt(v.n) / 4, 24) * v.strength
    return v.ends(*height or (top, 1.125 * top)) * v.by_row(1, v.few() | (v.strength < 0.5), 1)


def _offset(v: Values) -> np.ndarray:
    """As far from 0 as leaves the values a few bits."""
    levels = {BF16: (128, -250, 8, -30), F16: (1000, -250, 8, -30)}.get(
        v.dtype, (4000, -250, 30, -1000)
    )
    return v.x + v.by_row(*levels) * v.strength**4


def _constant(v: Values) -> np.ndarray:
    return v.by_row(41, -0.7, 3.3, -190) * v.strength + v.x * v.few() * (v.row % 4 != 1)


def _outliers(v: Values) -> np.ndarray:
    where = np.where(v.row == 0, v.column == v.last, v.anywhere("outlier"))
    return np.where(where, v.by_row(240, -240, 100) * v.strength**4, v.x / 8)


HAZARDS: dict[str, tuple[str, Edit]] = {
    "tiny": ("Values near the usual eps.", lambda v: v.scaled(-9, -13, -7, -4)),
    "minute": (
        "Values that a floor or a flush would lose.",
        lambda v: v.scaled(-20, -32, -45, f16=(-15, -12, -18)),
    ),
    "large": ("Values where a naive exp overflows.", lambda v: v.scaled(6, 4, 7, 2)),
    "huge": ("Squares past f16's range.", lambda v: v.scaled(17, 8, 30, 50, f16=(8, 12, 10))),
    "offset": ("Rows far from 0, where sums cancel and peaks are negative.", _offset),
    "constant": ("Rows of equal values, or nearly: errors do not average out.", _constant),
    "one-signed": ("Terms of one sign: errors add up.", lambda v: np.abs(v.x) * v.by_row(1, -1, 1)),
    "sparse": ("A few values among zeros have the tightest bounds.", lambda v: v.x * v.few()),
    "zeros": ("Whole rows of zeros.", lambda v: v.x * (v.row % 2 if v.row.size > 1 else 0)),
    "outliers": ("One massive value in a row, which may lie anywhere.", _outliers),
    "ramps": (
        "Values that rise or fall along the row.",
        lambda v: v.x / 8 + v.column / v.n * v.by_row(8, -8, 150) * v.strength**2,
    ),
}


def _runs(v: Values) -> np.ndarray:
    """Every row has both truths, since either may be the one that hides."""
    is_last, quarter = v.column == v.last, max(v.n // 4, 1)
    runs = (
        v.column >= v.n - quarter,
        v.column < quarter,
        is_last,
        (v.column // 64 % 2 > 0) | is_last,
    )
    return v.by_row(*runs)


_RUNS = "Long runs in a mask: a whole first block may be hidden."
MASKS: dict[str, tuple[str, Edit]] = {
    "mask-runs": (_RUNS, _runs),
    "mask-gaps": (_RUNS, lambda v: ~_runs(v)),
    "mask-true": ("A mask that is all true.", lambda v: True),
    "mask-false": ("A mask that is all false.", lambda v: False),
}


def far_below(v: Values) -> np.ndarray:
    return 8 * v.x - 20_000 * v.strength**4


def with_sentinel(value: int, one: Tensor, v: Values) -> np.ndarray:
    """At every third place. An index gets only one that NumPy can look up."""
    fits = one.role != "index" or -v.x.max() - 1 <= value <= v.x.max()
    return np.where(fits & (np.arange(v.x.size).reshape(v.x.shape) % 3 == 1), value, v.x)


def draft(
    operation: Operation,
    name: str,
    kind: Kind,
    dtype: np.dtype,
    sizes: Mapping[str, int],
    stored: Mapping[str, int] = {},
) -> Draft:
    """A case at these sizes of the axes. Along those in `stored`, a tile of that size repeats."""
    params = {**{n: operation.usual[n] for n in operation.signature.params}, **kind.params}
    known = operation.with_defaults(params)
    shapes = {n: one.shape({**known, **sizes}) for n, one in operation.tensors.items()}
    given = [n for n in operation.inputs if n in operation.signature.inputs or n in kind.edits]
    tiles = {n: operation.tensors[n].shape({**known, **sizes, **stored}) for n in given}
    inputs = partial(_inputs, operation, kind, dtype, {**known, **sizes}, tiles, shapes)
    return Draft(
        f"{operation.name}/{label(dtype)}/{name}/{'x'.join(map(str, sizes.values()))}",
        kind.hazard,
        partial(inputs, 1, 1),
        params,
        repeated=shapes,
        tiles=tiles,
        profiles=kind.profiles_in_f16 if dtype == F16 else None,
        milder=[partial(inputs, *step) for step in _MILDER] * operation.finds_cases,
    )


def _inputs(
    operation: Operation,
    kind: Kind,
    dtype: np.dtype,
    known: Mapping[str, Any],
    tiles: Mapping[str, Any],
    shapes: Mapping[str, Any],
    strength: float,
    scale: float,
    draw: Draws,
) -> Arrays:
    draw = draw if strength == 1 else draw.shared(f"{draw.scope} at {strength}")
    roles, values, arrays = operation.roles(known), Arrays(), Arrays()
    for name, shape in tiles.items():
        one, batch = operation.tensors[name], roles[name].batch
        x = (
            _floats(operation, name, shape, draw, known)
            if one.is_float
            else integers(operation, name, shape, draw, known)
        )
        if name in kind.edits and x.size:
            grids = np.indices(shape, sparse=True)
            along = max(reversed(range(x.ndim)), key=lambda axis: (axis != batch, shape[axis]))
            row = draw.integers("row", (1,) * x.ndim, 0, 11) if batch is None else grids[batch]
            last = (shapes[name][along] - 1) % shape[along]
            edited = kind.edits[name](
                Values(x, row, grids[along], last, draw, one.type(dtype, known), values, strength)
            )
            x = np.broadcast_to(edited, shape).copy()
        values[name] = x = _within(x * scale, one) if one.is_float else x
        arrays[name] = cast(x, one.type(dtype, known))
    return arrays


def _floats(
    operation: Operation, name: str, shape: Shape, draw: Draws, known: Mapping[str, Any]
) -> np.ndarray:
    """Normal, but a vector of weights keeps away from 0, and a matrix keeps its product near 1."""
    roles = operation.roles(known)
    if roles[name].kind != "weight":
        return draw.normal(name, shape)
    if len(shape) == 1:
        return draw.signs(f"{name} sign", shape) * draw.uniform(name, shape, 0.25, 2)
    return np.ldexp(draw.normal(name, shape), -(max(shape).bit_length() // 2))


def _within(x: np.ndarray, one: Tensor) -> np.ndarray:
    """Into the tensor's range, keeping small and large values apart."""
    low, high = one.between or (-np.inf, np.inf)
    if np.isinf(low) or np.isinf(high):
        return x if low == -high else low + np.abs(x) if np.isinf(high) else high - np.abs(x)
    centre = float(np.clip(0, low, high))
    x = x if low < centre < high else np.abs(x) * (1 if centre == low else -1)
    reach = np.where(x < 0, centre - low, high - centre)
    return centre + reach * x / (1 + np.abs(x))


def integers(
    operation: Operation, name: str, shape: Shape, draw: Draws, known: Mapping[str, Any]
) -> np.ndarray:
    one = operation.tensors[name]
    size = int(np.prod([size_of(axis, known) for axis in one.over]))  # type: ignore[arg-type]
    if one.role == "offsets":  # some sequences are empty
        cuts = np.sort(draw.integers(name, shape, 0, size))
        cuts[2:-1:4] = cuts[1:-2:4]
        cuts[0], cuts[-1] = 0, size
        return cuts
    if one.role == "index":
        order = draw.permutation(name, size)
        values = np.resize(np.roll(order, -int(order.argmax())), shape)  # the last place first
        repeats = draw.integers(f"{name} again", shape, 0, 7) == 0
        return values if operation.writes_through(name) else np.where(repeats, 0, values)
    usual = {"bool": (0, 1), "i8": (-128, 127), "u8": (0, 255)}.get(str(one.dtype), (0, 4095))
    return draw.integers(name, shape, *map(int, one.between or usual))
