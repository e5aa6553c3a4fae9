"""The space of an operation's cases: sizes, types, options and kinds of values.

The default cases cover it so that every pair of those meets.
"""

import inspect
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, product
from typing import Any, Literal, get_args, get_origin

import numpy as np

from kernelgate.dtypes import BF16, DTYPES, F16, F32

from . import popular
from .draws import Draws
from .kinds import EQUAL_TERMS, HAZARDS, Kind, as_drawn, draft, probes
from .operation import Draft, Operation
from .primitives import CHAIN
from .reading import FormulaError, read
from .trace import TooLarge

TYPES = (F32, F16, BF16)
PATHS = (24, 256, 1001, 4096)  # kernels choose a path by width: under a warp, one, no vectors, more
_PERIODS = (61, 13, 5, 3, 2)
_OTHER_SIZES = ((16, 64, 8, 32, 128), (3, 33, 5, 17, 7))  # aligned, and odd
_EASY_WORK, _MOST_WORK, _MOST_WHOLE_WORK = 1 << 17, 1 << 23, 1 << 28  # elements of all steps


@dataclass(frozen=True)
class Size:
    """Rows of a width. Only `period` rows and `tile` columns are stored, and repeat."""

    dtype: np.dtype
    rows: int
    n: int
    period: int | None = None
    tile: int | None = None


def row_sizes(widths: Sequence[int] = popular.WIDTHS) -> Iterator[tuple[str, str, Size]]:
    """The name, hazard and size of cases on both sides of likely tiles and dispatch thresholds."""
    hazard = "Widths that fill no whole vector, warp or block, and odd row counts."
    for rows, n in (
        (3, 1), (5, 2), (3, 3), (5, 7), (9, 8), (3, 31), (9, 33), (5, 100), (33, 128), (3, 255),
        (7, 769),
    ):  # fmt: skip
        yield from (("tails", hazard, Size(dtype, rows, n)) for dtype in TYPES)
    types = cycle((BF16, F32, F16))
    for n in (
        12, 16, 17, 63, 64, 65, 96, 127, 129, 256, 257, 511, 512, 513, 520, 1023, 1024, 1025, 1032,
        2047, 2049, 2050, 4095, 4097, 4100, 8191, 8193, 8200,
    ):  # fmt: skip
        yield "tails", hazard, Size(next(types), 3, n)

    hazard = "Models' widths: most are no power of two, and give odd numbers of warps or passes."
    thrice = {
        (next(types), n) for n in (896, 1536, 2560, 2880, 3584, 4096, 5120, 7168, 8192, 12288)
    }
    for n, dtype in product(sorted({*widths, *popular.HEAD_DIMS, *(n for _, n in thrice)}), TYPES):
        yield "widths", hazard, Size(dtype, 3 if (dtype, n) in thrice else 2, n)

    hazard = "Rows too long for one block's registers or shared memory, or for a 16-bit index."
    for dtype, n in (
        (BF16, 16384), (F32, 16385), (F16, 16392), (F32, 32000), (BF16, 32776), (F16, 50257),
        (F32, 131076), (BF16, 151936), (F32, 262147),
    ):  # fmt: skip
        yield "long-rows", hazard, Size(dtype, 2, n)

    hazard = "More rows than one wave of blocks covers, or than a grid's second axis holds."
    for dtype, rows, n in (F32, 70001, 5), (F16, 66000, 64), (BF16, 8209, 1032), (F32, 259, 20000):
        yield "many-rows", hazard, Size(dtype, rows, n, period=13 if n < 2000 else 3)
    for rows, narrow in zip(popular.MANY_ROWS, cycle((64, 8, 128, 3, 16))):
        for dtype in TYPES if rows < 1 << 18 else [next(types)]:
            yield "many-rows", hazard, Size(dtype, rows, min(narrow, (1 << 23) // rows + 1), 13)


def on_each_path(rows: int, longest: int, tile: int | None = None) -> list[Size]:
    """Each path handles the options and the range of values anew."""
    return [
        Size(t, rows, n, tile=tile if n > 256 else None) for t in TYPES for n in (*PATHS, longest)
    ]


def rows_draft(operation: Operation, name: str, kind: Kind, size: Size, flops: int = 0) -> Draft:
    """For an operation of two axes. With `flops` for each element, `gate bench` times the case."""
    rows, n = operation.axes
    sizes, stored = (
        {rows: size.rows, n: size.n},
        {rows: size.period or size.rows, n: size.tile or size.n},
    )
    made = draft(operation, name, kind, size.dtype, sizes, stored)
    return replace(made, flops=flops * size.rows * size.n or None)


def rows_at(geometry: Any) -> list[Size]:
    """A typed shape in its type, or in each. The wider its rows, the fewer are stored."""
    period = min(geometry.rows, 7 if geometry.n <= 8192 else 3)
    types = [DTYPES[geometry.dtype]] if geometry.dtype else TYPES
    return [Size(dtype, geometry.rows, geometry.n, period) for dtype in types]


def settings(operation: Operation) -> dict[str, Kind]:
    """Each option's other values, and all of them at once, by a name for the ids."""
    arguments = inspect.signature(operation.formula, eval_str=True).parameters
    found: dict[str, Kind] = {}
    hazard = "An option may be lost, or be right on only one path."
    for name in (*operation.signature.params, *operation.signature.options):
        usual, annotation = operation.usual.get(name), arguments[name].annotation
        if name in operation.tensors:
            found[f"with-{name}"] = Kind(hazard, {name: as_drawn})
            continue
        others: Sequence[Any] = [operation.typical[name]] if name in operation.typical else []
        if name in operation.type_parameters:
            others = ["f32", "f16", "bf16"]
        elif get_origin(annotation) is Literal:
            others = get_args(annotation)
        elif isinstance(usual, bool | float) and not (others and others != [usual]):
            others = [not usual if isinstance(usual, bool) else float(f"{0.7 * usual or 0.3:.3g}")]
        found |= {f"{name}={v}": Kind(hazard, {}, {name: v}) for v in others if v != usual}
    if len(found) > 1:
        found["all-options"] = Kind(
            hazard,
            {name: edit for one in found.values() for name, edit in one.edits.items()},
            {name: value for one in found.values() for name, value in one.params.items()},
        )
    return found


def work_of(operation: Operation, made: Draft, most: float, *, whole: bool = False) -> float:
    """What a case costs, infinite past `most`. Raises FormulaError if the formula refuses it."""
    shapes = made.repeated if whole else made.tiles
    inputs = {name: shapes[name] for name in made.tiles}
    if (size := sum(map(math.prod, inputs.values()))) > most:
        return math.inf
    needs_values = any(not operation.tensors[name].is_float for name in inputs)
    drawn = made.inputs(Draws(0, made.id)) if needs_values else {}
    arguments = {
        name: np.resize(drawn[name], shape)
        if not operation.tensors[name].is_float
        else np.broadcast_to(F32.type(0), shape)
        for name, shape in inputs.items()
    }
    try:
        return size + read(operation, {**arguments, **made.params}, most).work
    except TooLarge:
        return math.inf


def fitted(operation: Operation, sizes: Mapping[str, int]) -> dict[str, int]:
    """The nearest sizes that the operation takes."""
    fit = {}
    for axis in operation.axes:
        size, step = sizes[axis], operation.multiples.get(axis, 1)
        allowed = operation.sizes.get(axis) or [-(-size // step) * step]
        fit[axis] = min(allowed, key=lambda one: abs(math.log(one / size)))
    for name in filter(operation.writes_through, operation.inputs):  # a place for each
        one = operation.tensors[name]
        count = math.prod(one.shape({**operation.usual, **fit}))
        if (lacking := count / math.prod(fit.get(axis, 1) for axis in one.over)) > 0.75:
            fit[one.over[0]] = math.ceil(fit[one.over[0]] * lacking * 1.5)
    return fit


def tiled_draft(
    operation: Operation,
    name: str,
    kind: Kind,
    dtype: np.dtype,
    sizes: Mapping[str, int],
    easy: float,
) -> tuple[Draft, float]:
    """With the largest tiles that keep its work easy, or else the smallest; and that work."""
    for period in _PERIODS:
        stored = {
            a: period for a in operation.separable if sizes[a] > max(period, 4 * period - 200)
        }
        made = draft(operation, name, kind, dtype, sizes, stored)
        if (work := work_of(operation, made, _MOST_WORK)) <= easy:
            break
    return made, work


def _case(
    operation: Operation, name: str, kind: Kind, dtype: np.dtype, given: Mapping[str, int]
) -> Iterator[Draft]:
    """At most one. The axes that are not given get small sizes, the smaller if it costs much."""
    number = sum(given.values()) + len(name) + dtype.num
    pool = _OTHER_SIZES[any(size % 8 for size in given.values() if size > 9)]
    for shrink in 1, 4, 16, 128:
        others = {
            a: -(-pool[(number + i) % len(pool)] // shrink) for i, a in enumerate(operation.axes)
        }
        sizes = fitted(operation, others | dict(given))
        try:
            made, work = tiled_draft(operation, name, kind, dtype, sizes, 8 * _EASY_WORK)
        except FormulaError:
            if min(sizes.values()) >= 5:  # a formula may well need a few elements
                raise
            continue
        if work <= (_MOST_WORK if shrink == 128 else 8 * _EASY_WORK) and (
            work_of(operation, made, _MOST_WHOLE_WORK, whole=True) < math.inf
        ):
            yield replace(made, is_dispensable=name != "basic")
            return


def _on(operation: Operation, name: str, inputs: Sequence[str]) -> Kind:
    hazard, edit = HAZARDS[name]
    return Kind(hazard, dict.fromkeys(inputs, edit))


def _floats(operation: Operation) -> tuple[list[str], list[str]]:
    """The floating inputs, and those of them that every case has and that are no weights."""
    roles = operation.roles(operation.usual)
    floats = [name for name in operation.inputs if operation.tensors[name].is_float]
    needed = [name for name in floats if name in operation.signature.inputs]
    return floats, [name for name in needed if roles[name].kind != "weight"] or needed


def _popular(operation: Operation, axis: str) -> Sequence[int]:
    if axis in operation.sizes:
        return operation.sizes[axis]
    if "vocab" in axis:
        return popular.VOCABULARIES
    return popular.WIDTHS + popular.FFN_WIDTHS * (axis in operation.separable)


def _covering(operation: Operation) -> Iterator[Draft]:
    (floats, activations), options = _floats(operation), settings(operation)
    types = TYPES if any(not t.dtype for t in operation.tensors.values()) else TYPES[:1]
    batch = operation.batch_axis
    inner = [axis for axis in operation.axes if axis != batch] or operation.axes

    def case(name: str, kind: Kind, size: Size, axis: str) -> Iterator[Draft]:
        sizes = (
            {batch: size.rows, axis: size.n}
            if batch and batch != axis
            else {axis: size.n * size.rows}
        )
        if size.n <= CHAIN or not any(word in name for word in EQUAL_TERMS):
            yield from _case(
                operation, name, kind, size.dtype if size.dtype in types else F32, sizes
            )

    for dtype in types:
        yield from case("basic", Kind("Ordinary values."), Size(dtype, 8, 32), inner[-1])
    for axis in inner:
        for name, hazard, size in row_sizes(_popular(operation, axis)):
            if name != "many-rows" or axis == inner[-1]:
                yield from case(name, Kind(hazard, dict.fromkeys(activations, probes)), size, axis)
    turn, axes = cycle(types), cycle(inner)
    for name in HAZARDS:
        kind = _on(operation, name, activations)
        for axis, dtype, n in product(inner, types, PATHS):
            yield from case(name, kind, Size(dtype, 4, n), axis)
        yield from case(name, kind, Size(next(turn), 2, 16384), next(axes))
        groups = {one: [one] for one in floats if [one] != activations} | {"all": floats}
        for (target, inputs), dtype, n in product(groups.items(), types, (33, 128)):
            if len(floats) > 1:
                yield from case(
                    f"{name}-{target}", _on(operation, name, inputs), Size(dtype, 5, n), next(axes)
                )
        for (setting, other), n in product(options.items(), (40, 257)):
            both = other.plus({}, **kind.edits)
            yield from case(f"{setting}/{name}", both, Size(next(turn), 4, n), next(axes))
        next(turn)
    for (setting, kind), dtype, n in product(options.items(), types, (*PATHS, 16400)):
        tiny = _on(operation, "tiny", activations).edits  # where an eps shows
        rows = {name: lambda v, e=edit: v.by_row(v.x, e(v)) for name, edit in tiny.items()}
        yield from case(setting, kind.plus(**rows), Size(dtype, 2, n), next(axes))
    for dtype, rows_timed in product(types[-1:], (1, 8192)):
        for made in case(
            "model", Kind("A model's shape."), Size(dtype, rows_timed, 4096), inner[-1]
        ):
            yield _timed(operation, made)


def _timed(operation: Operation, made: Draft) -> Draft:
    return replace(made, flops=int(min(work_of(operation, made, 2.0**50, whole=True), 2.0**50)))


def derived_cases(operation: Operation) -> list[Draft]:
    """Sizes that the operation does not take become ones that it does, and then may repeat."""
    return list({made.id: made for made in _covering(operation)}.values())


def derived_at_shape(operation: Operation, geometry: Any) -> Iterator[Draft]:
    sizes = {axis: getattr(geometry, axis) for axis in operation.axes}
    params = {
        n: getattr(geometry, n)
        for n, usual in operation.usual.items()
        if getattr(geometry, n) != usual
    }
    _, activations = _floats(operation)
    kinds = {"model": Kind("Ordinary values.")}
    kinds["tails"] = Kind(
        "The ends of a row hold much of a sum.", dict.fromkeys(activations, probes)
    )
    is_long = any(size > CHAIN for axis, size in sizes.items() if axis not in operation.separable)
    kinds |= {
        n: _on(operation, n, activations) for n in HAZARDS if not (is_long and n in EQUAL_TERMS)
    }
    kinds |= {name: kind for name, kind in settings(operation).items() if not kind.params}
    has_types = any(not one.dtype for one in operation.tensors.values())
    types = [DTYPES[geometry.dtype]] if geometry.dtype else TYPES if has_types else TYPES[:1]
    for dtype, (name, kind) in product(types, kinds.items()):
        made, work = tiled_draft(operation, name, kind.plus(params), dtype, sizes, 8 * _EASY_WORK)
        if work == math.inf and work_of(operation, made, 64 * _MOST_WORK) == math.inf:
            raise FormulaError(f"the formula would compute over {64 * _MOST_WORK:,} values")
        yield _timed(operation, made) if name == "model" else replace(made, is_dispensable=True)
