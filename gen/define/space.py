"""The space of an operation's cases: sizes, types, options and kinds of values.

The default cases cover it so that every pair of those meets.
"""

import inspect
import math
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, cycle, product
from typing import Any, Literal, get_args, get_origin

import numpy as np

from kernelgate.dtypes import DTYPES, F32
from kernelgate.terminal import say

from . import popular
from .fitting import EASY_WORK, MOST_WORK, Meter, Sizes, fitted
from .geometry import require
from .kinds import HAZARDS, MASKS, Kind, as_drawn, draft, far_below, probes, with_sentinel
from .operation import Draft, Operation
from .reading import FormulaError
from .sizes import PATHS, TYPES, Size, row_sizes

_OTHER_SIZES = ((16, 64, 8, 32, 128), (3, 33, 5, 17, 7))  # aligned, and odd
_FILE_WORK = 16 * MOST_WORK  # about ten seconds of one core, and 150 MB
_KERNEL_WORK = 1 << 31  # of a case at its full size, which a kernel in NumPy must get through


@dataclass(frozen=True)
class _Point:
    """`size.n` is that of `axis`, and `size.rows` that of the batch."""

    name: str
    kind: Kind
    size: Size
    axis: str
    most: float = MOST_WORK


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


def _patterns(operation: Operation) -> dict[str, Kind]:
    """Of masks and integers, where independent draws would miss a branch of the formula."""
    masks = [name for name in operation.inputs if operation.tensors[name].dtype == "bool"]
    found = {n: Kind(why, dict.fromkeys(masks, edit)) for n, (why, edit) in MASKS.items() if masks}
    if masks:
        hazard = "Values so low that a finite number cannot stand in for -inf."
        found["mask-low"] = Kind(
            hazard, dict.fromkeys(masks, as_drawn) | dict.fromkeys(_floats(operation)[1], far_below)
        )
    for name, value in sorted(operation.sentinels):
        edit = partial(with_sentinel, value, operation.tensors[name])
        found[f"{name}={value}"] = Kind("A value that the formula tests for.", {name: edit})
    return found


def _floats(operation: Operation) -> tuple[list[str], list[str]]:
    """The floating inputs, and those of them that every case has and that are no weights."""
    roles = operation.roles(operation.usual)
    floats = [name for name in operation.inputs if operation.tensors[name].is_float]
    needed = [name for name in floats if name in operation.signature.inputs]
    return floats, [name for name in needed if roles[name].kind != "weight"] or needed


def _types(operation: Operation) -> Sequence[np.dtype]:
    return TYPES if any(not one.dtype for one in operation.tensors.values()) else [F32]


def _on(name: str, inputs: Sequence[str]) -> Kind:
    hazard, edit = HAZARDS[name]
    return Kind(hazard, dict.fromkeys(inputs, edit))


def popular_sizes(operation: Operation, axis: str) -> tuple[Sequence[int], float]:
    """The sizes that models give an axis of this name, and the largest that is worth trying."""
    if axis in operation.sizes:
        return operation.sizes[axis], math.inf
    if "vocab" in axis:
        return popular.VOCABULARIES, math.inf
    if axis.endswith("heads"):
        return sorted({count for geometry in popular.HEADS for count in geometry[:2]}), 257
    if axis in ("head_dim", "head_size"):
        return popular.HEAD_DIMS, 1025
    return popular.WIDTHS + popular.FFN_WIDTHS * (axis in operation.separable), math.inf


def _points(operation: Operation) -> Iterator[_Point]:
    (floats, activations), types = _floats(operation), _types(operation)
    inner = [axis for axis in operation.axes if axis != operation.batch_axis] or operation.axes
    for dtype in types:
        yield _Point("basic", Kind("Ordinary values."), Size(dtype, 8, 32), inner[-1])
    for rows in 1, 8192:
        yield _Point("model", Kind("A model's shape."), Size(types[-1], rows, 4096), inner[-1])
    for axis in inner:
        for name, hazard, size in row_sizes(popular_sizes(operation, axis)[0]):
            if name != "many-rows" or axis == inner[-1]:
                yield _Point(name, Kind(hazard, dict.fromkeys(activations, probes)), size, axis)

    for axis, dtype, edge in product(inner, types, operation.usual.values()):
        if type(edge) is int and 64 < edge <= 1 << 16:
            kind = Kind(
                "A size just past an integer parameter.", dict.fromkeys(activations, probes)
            )
            yield _Point("edges", kind, Size(dtype, 1, edge + 9), axis, 2 * MOST_WORK)

    options, turn, axes = settings(operation), cycle(types), cycle(inner)
    targets = {f"-{one}": [one] for one in floats if [one] != activations}
    targets |= {"-all": floats} if floats != activations else {}
    for name in HAZARDS:
        kind = _on(name, activations)
        for axis, dtype, n in product(inner, types, PATHS):
            yield _Point(name, kind, Size(dtype, 4, n), axis)
        yield _Point(name, kind, Size(next(turn), 2, 20000), next(axes))
        for (target, inputs), dtype, n in product(targets.items(), types, (33, 128)):
            yield _Point(name + target, _on(name, inputs), Size(dtype, 5, n), next(axes))
        for (setting, other), dtype in product(options.items(), types):
            both = replace(other, edits={**other.edits, **kind.edits})
            yield _Point(f"{setting}/{name}", both, Size(dtype, 4, 40), next(axes))
    half_tiny = dict.fromkeys(activations, lambda v: v.scaled(0, -9))  # where an eps shows
    for (setting, kind), dtype, n in product(options.items(), types, (*PATHS, 16400)):
        yield _Point(setting, kind.plus({}, **half_tiny), Size(dtype, 2, n), next(axes))
    for (name, kind), axis, dtype in product(_patterns(operation).items(), inner, types):
        yield from (_Point(name, kind, Size(dtype, 4, n), axis) for n in (*PATHS, 16400))


def _placed(meter: Meter, point: _Point) -> tuple[Sizes, Sizes, float] | None:
    """Its sizes, tiles and work. The other axes are small, and the smaller if it costs much."""
    operation, size, batch = meter.operation, point.size, meter.operation.batch_axis
    n = int(min(size.n, popular_sizes(operation, point.axis)[1]))
    given = {batch: size.rows, point.axis: n} if batch != point.axis else {batch: n * size.rows}
    if not batch and point.name == "many-rows":
        given[operation.axes[0]] = size.rows
    if point.name == "model":
        return _at_a_models_size(meter, point)
    pool = _OTHER_SIZES[n % 8 > 0]
    turn, found = zlib.crc32(f"{point.name} {size.rows} {n}".encode()), None
    for shrink in 1, 4, 16, 128:
        others = {}
        for place, axis in enumerate(operation.axes):
            usual = pool[(turn + place) % len(pool)]
            others[axis] = usual if axis in operation.separable else max(usual // shrink, 2)
            if axis.startswith("head_") and (found or shrink < 128):  # kernels take few others
                others[axis] = 64
        if (
            shrink > 4
            and batch != point.axis
            and point.name != "many-rows"
            and not (found and found[2] < MOST_WORK / 8)
        ):
            given[batch] = min(size.rows, 2 if shrink < 128 or found else 1)
        sizes = fitted(operation, others | given)
        try:
            stored, work = meter.tiled(point.kind, sizes, point.most)
            if work < math.inf and meter.work(point.kind, sizes, _KERNEL_WORK) < math.inf:
                found = sizes, stored, work
        except FormulaError:
            if min(sizes.values()) >= 5:  # a formula may well need a few elements
                raise
        if found and found[2] <= EASY_WORK:
            break
    return found


def _at_a_models_size(meter: Meter, point: _Point) -> tuple[Sizes, Sizes, float] | None:
    """Every axis is as large as models have it, or as the generator can afford."""
    operation = meter.operation
    for rows, n in product((point.size.rows, 512, 16), (4096, 1024, 256)):
        usual = {
            a: 128 if a.startswith("head_") else 32 if a.endswith("heads") else n
            for a in operation.axes
        }
        sizes = fitted(operation, usual | {operation.batch_axis: min(rows, point.size.rows)})
        stored, work = meter.tiled(point.kind, sizes)
        if work + meter.work(point.kind, sizes, _KERNEL_WORK) < math.inf and (
            n > 256 or rows < 512
        ):
            return sizes, stored, work
    return None


def _timed(meter: Meter, kind: Kind, sizes: Sizes, made: Draft) -> Draft:
    return replace(made, flops=int(min(meter.work(kind, sizes, 2.0**50), 2.0**50)))


def _affordable(found: Mapping[str, tuple[Draft, float, _Point]]) -> set[str]:
    """The cheapest cases first. A dear size keeps one type, and each type its longest row."""
    seen, rank, longest = Counter[Any](), {}, {}
    for case_id in sorted(found, key=lambda i: (found[i][2].size.n, zlib.crc32(i.encode()))):
        _, work, point = found[case_id]
        seen[size := (point.name, point.axis, point.size.n)] += 1
        rank[case_id] = work * seen[size] ** 2 * (point.name not in ("edges", "model"))
        if point.name in ("tails", "long-rows"):
            longest[point.axis, point.size.dtype if work < MOST_WORK / 2 else None] = case_id
    order = sorted(rank, key=lambda case_id: rank[case_id] * (case_id not in longest.values()))
    spent = accumulate(found[case_id][1] for case_id in order)
    return {case_id for case_id, total in zip(order, spent, strict=True) if total <= _FILE_WORK}


def derived_cases(operation: Operation) -> list[Draft]:
    """Within a file's budget."""
    meter, types = Meter(operation), _types(operation)
    found: dict[str, tuple[Draft, float, _Point]] = {}
    for point in _points(operation):
        if placed := _placed(meter, point):
            sizes, stored, work = placed
            dtype = point.size.dtype if point.size.dtype in types else F32
            made = draft(operation, point.name, point.kind, dtype, sizes, stored)
            made = _timed(meter, point.kind, sizes, made) if point.name == "model" else made
            found[made.id] = replace(made, is_dispensable=point.name != "basic"), work, point

    kept = _affordable(found)
    for place, axis in enumerate(operation.axes):
        longest = max((int(i.rpartition("/")[2].split("x")[place]) for i in kept), default=0)
        if (
            longest < 8192
            and popular_sizes(operation, axis)[1] == math.inf
            and axis not in operation.sizes
        ):
            say(f"{operation.name}: {axis} is too dear past {longest:,}; --shape goes further")
    return [made for made, *_ in found.values() if made.id in kept]


def derived_at_shape(operation: Operation, geometry: Any) -> Iterator[Draft]:
    sizes = {axis: getattr(geometry, axis) for axis in operation.axes}
    for name in filter(operation.writes_through, operation.inputs):
        index = operation.tensors[name]
        places = math.prod(sizes.get(axis, 1) for axis in index.over)
        needed = math.prod(index.shape({**operation.usual, **sizes}))
        require(needed <= places, f"{name} needs {needed:,} distinct places, but has {places:,}")
    given = {name: getattr(geometry, name) for name in operation.usual}
    params = {name: value for name, value in given.items() if value != operation.usual[name]}
    meter, activations = Meter(operation), _floats(operation)[1]
    kinds = {
        "model": Kind("Ordinary values."),
        "tails": Kind("The ends of a row hold much of a sum.", dict.fromkeys(activations, probes)),
        **{name: _on(name, activations) for name in HAZARDS},
        **{name: kind for name, kind in settings(operation).items() if not kind.params},
        **_patterns(operation),
    }
    types = [DTYPES[geometry.dtype]] if geometry.dtype else _types(operation)
    for dtype, (name, kind) in product(types, kinds.items()):
        stored, work = meter.tiled(kind := kind.plus(params), sizes, _FILE_WORK)
        if work == math.inf:
            raise FormulaError(f"the formula would compute over {_FILE_WORK:,} values")
        made = draft(operation, name, kind, dtype, sizes, stored)
        yield (
            _timed(meter, kind, sizes, made)
            if name == "model"
            else replace(made, is_dispensable=True)
        )
