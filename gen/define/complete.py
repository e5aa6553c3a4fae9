"""Fills in what an operation leaves out, by trying its formula on small inputs."""

import inspect
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise, product
from operator import mul
from typing import Any

import numpy as np

from kernelgate.dtypes import F32, F64, TYPES
from kernelgate.errors import GateError

from .axes import names_in
from .draws import Draws
from .faults import derived_mistakes, derived_variants
from .fitting import MOST_WORK, Meter, fitted
from .kinds import Kind, draft
from .operation import Arrays, Operation
from .reading import FormulaError, blaming, read
from .replay import replay
from .space import derived_at_shape, derived_cases, settings
from .trace import Program, Step, TooLarge

_PRIMES = (7, 11, 13, 17, 19, 23, 29, 31, 37, 41, 43, 47)  # so that no axis fits in for another
_MULTIPLES = (1, 2, 3, 4, 8, 16, 32, 64, 128, 256)
_POWERS = [1 << bits for bits in range(1, 16)]
_RANGES = {
    (0, np.inf): "drawn from 0 up",
    (0, 1): "drawn from 0 to 1",
    (1, np.inf): "drawn from 1 up",
}


@np.errstate(all="ignore")
def completed(operation: Operation) -> Operation:
    if operation.is_by_hand or not operation.derives_models:
        return operation
    with blaming(operation.place.file, operation.place.line):
        _check_declaration(operation)
        if operation.cases:
            operation = operation.using(separable=operation.separable or [operation.batch_axis])
        else:
            operation = _with_separable_axes(
                _with_ranges(_with_multiples(operation.using(finds_cases=True)))
            )
            operation = _with_sentinels(_with_other_integers(operation))
            operation = operation.using(
                cases=partial(derived_cases, operation),
                at_shape=operation.at_shape or partial(derived_at_shape, operation),
            )
        kinds = [Kind(""), *settings(operation).values()]
        programs = [read(operation, _probe(operation, kind)) for kind in kinds]
        _check_outputs(operation, programs)
    own = {model.name for model in operation.mistakes}
    derived = [model for model in derived_mistakes(operation, programs) if model.name not in own]
    return operation.using(
        variants=[*derived_variants(operation), *operation.variants],
        mistakes=[*operation.mistakes, *derived],
    )


def _refuse(operation: Operation, cause: str) -> GateError:
    return GateError(f"{operation.place}: {cause}")


def _check_declaration(operation: Operation) -> None:
    signature, arguments = operation.signature, inspect.signature(operation.formula).parameters
    refuse = partial(_refuse, operation)
    for name in (operation.name, operation.family, *operation.tensors, *arguments):
        if not re.fullmatch(r"[A-Za-z_]\w{0,62}", name, re.ASCII) or name in (
            "profile",
            "scratch",
            "dtype",
        ):
            raise refuse(f"nothing may be called {name!r}: use another name of ASCII letters")
    for name, one in arguments.items():
        if one.kind not in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY):
            raise refuse(f"arguments bind by name, which {one} cannot")
        if name in operation.tensors and one.default not in (None, one.empty):
            raise refuse(f"{name} is a tensor, so its default can only be None")
        if name not in operation.tensors and name not in operation.usual:
            raise refuse(f'{name} needs axes, as in {name}="rows n", or a default value')
        if not isinstance(operation.usual.get(name), bool | int | float | str | None):
            raise refuse(f"the default of {name} must be a number, a truth, a string or None")
    for name, value in operation.usual.items():
        if isinstance(value, float) and not np.isfinite(value):
            raise refuse(
                f"a file cannot hold {name}={value}; make its default None, and test for that"
            )
    if not (signature.inputs and signature.outputs):
        raise refuse("declare an input and an output; an output is a name that is no argument")
    for name, tensor in operation.tensors.items():
        axes = tensor.axes(operation.usual)
        if not (0 < len(axes) <= 6 and all(re.fullmatch(r"\w+([-+*/]\w+)*", a) for a in axes)):
            raise refuse(f'{name} needs 1 to 6 axes, as in "rows n", "rows 2*n" or "1"')
        if tensor.dtype not in (None, *TYPES, *signature.options):
            raise refuse(f"{name} has no type {tensor.dtype!r}; there are {', '.join(TYPES)}")


def _check_outputs(operation: Operation, programs: list[Program]) -> None:
    """An axis that no input has is the formula's to choose, unless it is another in disguise."""
    sizes, made = (
        _sizes(operation),
        {n: s for p in reversed(programs) for n, s in p.outputs.items()},
    )
    for name in operation.signature.outputs:
        if name not in made:
            raise _refuse(operation, f"{name} is no argument, and the formula does not return it")
        for axis, size in zip(
            operation.tensors[name].axes(operation.usual), made[name].shape, strict=True
        ):
            twins = [other for other in sizes if sizes[other] == size]
            if twins and set(names_in(axis)) - sizes.keys() - operation.usual.keys():
                cause = (
                    f"no input has the axis {axis!r} of {name}, whose size is that of {twins[0]!r}"
                )
                raise _refuse(operation, cause)


def _sizes(operation: Operation, **given: int) -> dict[str, int]:
    steps = [operation.multiples.get(axis, 1) for axis in operation.axes]
    usual = {a: p * step for a, p, step in zip(operation.axes, _PRIMES, steps, strict=False)}
    return fitted(operation, usual | given)


def _probe(operation: Operation, kind: Kind, **given: int) -> dict[str, Any]:
    made = draft(operation, "probe", kind, F32, _sizes(operation, **given))
    return {**made.inputs(Draws(0, made.id)), **made.params}


def _fullest(operation: Operation) -> list[Kind]:
    return [Kind(""), *list(settings(operation).values())[-1:]]


def _with_multiples(operation: Operation) -> Operation:
    """A formula that halves an axis, or cuts it into groups, takes only some sizes."""

    def fault(is_strict: bool = False, **parts: Any) -> FormulaError | None:
        trial = operation.using(**parts)
        try:
            for kind in _fullest(trial):
                if Meter(trial).work(kind, _sizes(trial), 4 * MOST_WORK) == np.inf:
                    raise TooLarge
                if is_strict and any(map(_mixes_axes, read(trial, _probe(trial, kind)).steps)):
                    return FormulaError()
        except FormulaError as error:
            return error
        return None

    def noting(*notes: str, **parts: Any) -> Operation:
        told = (f"{operation.name}: {note}" for note in notes)
        return operation.using(**parts, notes=[*operation.notes, *told])

    if not (first := fault()):
        return operation
    numbers = [v for v in operation.usual.values() if type(v) is int and 0 < v <= 4096]
    steps = sorted({*_MULTIPLES, *numbers, *(2 * n for n in numbers)})
    for is_strict, step in product((True, False), steps[1:]):
        each = [{axis: step} for axis in reversed(operation.axes)]
        for found in *each, dict.fromkeys(operation.axes, step):
            with suppress(TooLarge):
                if not fault(is_strict, multiples=found):
                    for axis in found:
                        fits = (
                            s for s in steps if not fault(is_strict, multiples=found | {axis: s})
                        )
                        found[axis] = next(fits)
                    notes = (f"{a} is a multiple of {s}" for a, s in found.items() if s > 1)
                    return noting(*notes, multiples=found)
    for axis in reversed(operation.axes):
        if not fault(sizes=(sizes := {axis: _POWERS, **operation.sizes})):
            return noting(f"{axis} is a power of two", sizes=sizes)
    if "cannot reshape" in str(first):
        first.add_note("if an axis takes only some sizes, list them in using(sizes={AXIS: [...]})")
    raise first


def _mixes_axes(step: Step) -> bool:
    """Whether a reshape does more than split and merge whole axes, as [6, 4] to [4, 6] does."""
    if step.op != "move" or len(step.args) > 1:
        return False
    shapes = step.args[0].shape, step.shape
    ends = sorted({end for shape in shapes for end in accumulate(shape, mul)} - {0})
    if not any(later % end for end, later in pairwise(ends)):
        return False
    places = np.arange(math.prod(shapes[0]))
    return np.array_equal(np.ravel(step.detail(places.reshape(shapes[0]))), places)


def _with_sentinels(operation: Operation) -> Operation:
    def is_valid(name: str, value: int) -> bool:
        one = operation.tensors[name]
        info = np.iinfo(one.type(F32, {}))
        low, high = one.between or (info.min, -1 if operation.writes_through(name) else info.max)
        return one.role != "offsets" and low <= value <= high

    programs = (read(operation, _probe(operation, kind)) for kind in _fullest(operation))
    return operation.using(sentinels={s for one in programs for s in one.sentinels if is_valid(*s)})


def _with_other_integers(operation: Operation) -> Operation:
    """An integer that shapes nothing, such as a window, is also tried at a small value."""

    def shapes(params: Mapping[str, int]) -> list[Any]:
        with suppress(FormulaError):
            return [
                step.shape
                for step in read(operation, _probe(operation, Kind("", {}, params))).steps
            ]
        return []

    small = {n: 3 + v // 64 for n, v in operation.usual.items() if type(v) is int and v > 4}
    free = {name: value for name, value in small.items() if shapes({name: value}) == shapes({})}
    return operation.using(typical={**free, **operation.typical})


def _results(operation: Operation, arguments: Mapping[str, Any]) -> Arrays:
    return replay(read(operation, arguments), arguments, dtype=F64)


def _with_ranges(operation: Operation) -> Operation:
    """Where a root or a logarithm makes NaN of ordinary values, the fewest inputs are narrowed."""
    free = [n for n in operation.inputs if (t := operation.tensors[n]).is_float and not t.between]

    def narrowed(names: list[str], between: tuple[float, float]) -> Operation:
        changed = {name: replace(operation.tensors[name], between=between) for name in names}
        return operation.using(tensors={**operation.tensors, **changed})

    def is_real(trial: Operation) -> bool:
        results = (_results(trial, _probe(trial, kind)) for kind in _fullest(trial))
        return not any(np.isnan(value).any() for outputs in results for value in outputs.values())

    if is_real(operation):
        return operation
    for between, words in _RANGES.items():
        if is_real(narrowed(names := free, between)):
            for name in free:
                rest = [other for other in names if other != name]
                names = rest if is_real(narrowed(rest, between)) else names
            note = f"{operation.name}: {', '.join(names)} {words}, since other values give NaN"
            return narrowed(names, between).using(notes=[*operation.notes, note])
    return operation  # its first case then says where there is no bound


def _with_separable_axes(operation: Operation) -> Operation:
    """Only along such an axis may a case repeat a tile, or a guard regroup a batch."""
    tensors = operation.tensors.values()
    ragged = [one for one in tensors if one.role == "offsets"]
    pointed = {axis for one in tensors for axis in one.over}
    pointed |= {axis for one in ragged for axis in one.axes(operation.usual)}
    separable = [a for a in operation.axes if a not in pointed and _is_separable(operation, a)]
    is_pooled = ragged or any(map(operation.writes_through, operation.inputs))
    has_batch = is_pooled or operation.batch_axis in separable
    return operation.using(separable=separable, batch=operation.batch if has_batch else "")


def _is_separable(operation: Operation, axis: str) -> bool:
    """Whether the outputs at some places along it follow from the inputs at those alone."""
    spelled = {name: one.axes(operation.usual) for name, one in operation.tensors.items()}
    uses = {name: [a for a in axes if axis in names_in(a)] for name, axes in spelled.items()}
    if axis in {**operation.multiples, **operation.sizes} and operation.multiples.get(axis) != 1:
        return False
    if any(used not in ([], [axis]) for used in uses.values()):
        return False
    if not all(uses[name] for name in operation.signature.outputs):
        return False
    chosen = [66, 2, 0, 0, 65, 33, 1]

    def taken(arrays: Mapping[str, Any]) -> dict[str, Any]:
        return {
            n: v.take(chosen, spelled[n].index(axis)) if uses.get(n) else v
            for n, v in arrays.items()
        }

    def tables(arguments: Mapping[str, Any]) -> list[Any]:
        """A table that grows with the axis, such as its positions, may differ only far along it."""
        given = [
            value for name, value in arguments.items() if uses.get(name) and value.dtype != F32
        ]
        found = [s.detail for s in read(operation, arguments).steps if s.op == "constant"]
        return (
            []
            if given
            else [
                (table.shape, table.tobytes()) for table in found if (table != table.flat[:1]).any()
            ]
        )

    for kind in _fullest(operation):
        whole = _probe(operation, kind, **{axis: 67})
        try:
            want, got = taken(_results(operation, whole)), _results(operation, taken(whole))
        except FormulaError:
            return False
        is_same = all(np.allclose(want[n], got[n], 1e-9, 1e-12, equal_nan=True) for n in want)
        if not is_same or tables(whole) != tables(taken(whole)):
            return False
    return True
