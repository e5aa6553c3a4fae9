"""`case_from`: a case from a user's own arrays, to check at once or to save."""

import hashlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache
from itertools import tee
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from kernelgate.case import Case
from kernelgate.dtypes import DTYPES, bits_of, label, type_of
from kernelgate.errors import GateError
from kernelgate.files import check_vector_target
from kernelgate.host import on_host
from kernelgate.tiled import Shape, repeats
from kernelgate.writer import write_vectors

from ..build import build_case
from ..define.axes import size_of
from ..define.complete import completed
from ..define.draws import Draws
from ..define.geometry import converted, kinds_of, require
from ..define.operation import Arrays, Draft, Operation
from ..ops.rope.cases import LAST_POSITION, explicit_scaling
from ..registry import operations
from .contracts import CONTRACTS

MOST_BATCH, MOST_ELEMENTS = 1 << 24, 1 << 28  # of an input that arrives with the batch; of any
_LEAST_DRAWS = 256
_OWN = {"arrays": "a user's own"}


def case_from(op: str | Operation, /, **inputs_and_parameters: Any) -> Case:
    """A case of this operation, with rules derived for these NumPy or PyTorch tensors.

    The tensors are copied. Raises GateError if a name, a type or a shape is wrong.
    """
    operation = _operation(op)
    given = {name: value for name, value in inputs_and_parameters.items() if value is not None}
    try:
        _check_names(operation, given)
        arrays = {name: _array(name, given[name]) for name in operation.inputs if name in given}
        params = _parameters(operation, {n: v for n, v in given.items() if n not in arrays})
        _check_types(operation, arrays, params)
        _check_shapes(operation, arrays, params)
        if operations().get(operation.name) is operation and operation.name in CONTRACTS:
            CONTRACTS[operation.name](**arrays, **params)
        shapes = _as_draws(arrays) if isinstance(op, str) and op == "sample" else {}
    except GateError as error:
        raise GateError(f"{operation.name}: {error}") from error
    draft = own_draft(
        operation, {name: a.copy() for name, a in arrays.items()}, params, repeated=shapes
    )
    digest = hashlib.sha256(repr(params).encode())
    for name, array in draft.inputs(Draws(0, "")).items():
        digest.update(name.encode() + array.tobytes())
    try:
        return build_case(operation, replace(draft, id=f"{draft.id}/{digest.hexdigest()[:8]}"), 0)
    except (AssertionError, LookupError, ValueError) as error:
        cause = f"{operation.name} cannot take these inputs ({error})"
        raise GateError(f"{cause}; {_layouts(operation, arrays, params)}") from error


def _array(name: str, tensor: Any) -> np.ndarray:
    try:
        array = on_host(tensor)
    except (RuntimeError, TypeError, ValueError) as error:
        raise GateError(f"{name} is no dense tensor with values: {error}") from error
    require(array.ndim, f"{name} is a tensor, and no single number")
    return array


def _as_draws(arrays: Arrays) -> dict[str, Shape]:
    """Cut a sampler's inputs to the rows that repeat, and give their whole shapes."""
    rows, shapes = len(arrays["logits"]), {name: array.shape for name, array in arrays.items()}

    def is_period(period: int) -> bool:
        return all(repeats(bits_of(array), (period,)) for array in arrays.values())

    period = next(filter(is_period, range(1, min(rows // _LEAST_DRAWS, 64) + 1)), None)
    advice = f"repeat up to 64 rows at least {_LEAST_DRAWS} times, as np.tile does"
    require(period, f"draws are judged by their frequencies, so {advice}")
    arrays |= {name: array[:period] for name, array in arrays.items() if name != "temperature"}
    return shapes | {"ids": (rows,)}


def save(path: str | PathLike[str], *cases: Case) -> None:
    """Write cases to a vector file. It replaces only one that `save` wrote."""
    is_right = not isinstance(path, Case) and cases and all(isinstance(c, Case) for c in cases)
    require(is_right, "give a path, and then cases")
    check_vector_target(Path(path), "save", ())
    write_vectors(Path(path), {case.id: case for case in cases}.values(), _OWN)


def own_draft(
    operation: Operation, arrays: Arrays, params: Mapping[str, Any], kind: str = "own", **more: Any
) -> Draft:
    """A profile that has no bound for these very values does not judge them."""
    name, first = next(iter(arrays.items()))
    shape = "x".join(map(str, more.get("repeated", {}).get(name, first.shape)))
    more = {"hazard": "A user's own arrays.", "is_dispensable": True, **more}
    case_id = f"{operation.name}/{label(first.dtype)}/{kind}/{shape}"
    return Draft(case_id, inputs=lambda _: arrays, params=params, **more)


def _operation(op: str | Operation) -> Operation:
    if isinstance(op, Operation):
        if id(op) not in _COMPLETED:
            _COMPLETED[id(op)] = op, completed(op)  # the key stays taken while `op` lives
        return _COMPLETED[id(op)][1]
    require(
        op in operations(), f"no operation is called {op!r}; there are {', '.join(operations())}"
    )
    return operations()[op]


_COMPLETED: dict[int, tuple[Operation, Operation]] = {}


def _check_names(operation: Operation, given: Mapping[str, Any]) -> None:
    signature = operation.signature
    needed = [n for n in (*signature.inputs, *signature.params) if n not in signature.options]
    names = f"it takes {', '.join(needed)}"
    names += f", and optionally {', '.join(signature.options)}" * bool(signature.options)
    for name in given.keys() - {*needed, *signature.options}:
        is_output = name in signature.outputs
        cause = f"give the output {name} to the case's check" if is_output else f"it has no {name}"
        raise GateError(f"{cause}; {names}")
    missing = [name for name in needed if name not in given]
    require(not missing, f"{', '.join(missing)} must be given; {names}")


def _parameters(operation: Operation, given: Mapping[str, Any]) -> dict[str, Any]:
    """An option at its default is left out, so that a kernel without it takes the case."""
    signature, geometry = operation.signature, operation.geometry
    kinds = kinds_of(geometry) if geometry else {}
    params = {name: signature.options[name] for name in signature.params if name not in given}
    for name, value in given.items():
        value = value.item() if getattr(value, "shape", None) == () else value
        is_plain = isinstance(value, bool | int | float | str | Mapping)
        require(is_plain, f"{name} is a parameter, and no {type(value).__name__}")
        value = converted(name, value, kinds[name]) if name in kinds else value
        if (operation.name, name) == ("rope", "scaling"):
            value = explicit_scaling(value, LAST_POSITION + 1)
        if name in signature.params or value != signature.options[name]:
            params[name] = value
    return params


def _default_types(operation: Operation) -> Iterator[tuple[str, str, str]]:
    """The first input's type in each default case, with each input's name and type."""
    drafts = sorted(operation.drafts(), key=lambda d: hashlib.sha256(d.id.encode()).digest())
    for draft in drafts:
        arrays = draft.inputs(Draws(0, draft.id))
        first = label(arrays[operation.inputs[0]].dtype)
        yield from ((first, name, label(array.dtype)) for name, array in arrays.items())


@cache
def _remembered_types(op: str) -> list[Iterator[tuple[str, str, str]]]:
    return [_default_types(operations()[op])]


def _check_types(operation: Operation, arrays: Arrays, params: Mapping[str, Any]) -> None:
    """A bundled operation takes the types that its default cases have."""
    (lead, first), known = next(iter(arrays.items())), operation.with_defaults(params)
    for name, array in arrays.items():
        tensor, got = operation.tensors[name], label(array.dtype)
        if tensor.dtype:
            wanted = {label(tensor.type(first.dtype, known))}
        elif operations().get(operation.name) is not operation:
            wanted = {"f32", "f16", "bf16"} if name == lead else {label(first.dtype)}
        else:
            memory, wanted = _remembered_types(operation.name), set()
            memory[0], found = tee(memory[0])
            for usual, own, its_type in found:
                if own == name and (name == lead or usual == label(first.dtype)):
                    wanted.add(its_type)
                    if its_type == got:
                        break
        beside = f" beside {lead} of type {label(first.dtype)}" * (
            name != lead and not tensor.dtype
        )
        listed = " or ".join(one for one in DTYPES if one in wanted)
        require(got in wanted, f"{name} has type {got}, but must be {listed}{beside}")


def _check_shapes(operation: Operation, arrays: Arrays, params: Mapping[str, Any]) -> None:
    known, layouts = operation.with_defaults(params), _layouts(operation, arrays, params)
    sizes, roles = {n: v for n, v in known.items() if v is not None}, operation.roles(params)
    for name, array in arrays.items():
        tensor, axes = operation.tensors[name], operation.tensors[name].axes(known)
        require(array.ndim == len(axes), f"{name} has shape {list(array.shape)}; {layouts}")
        limit = (
            MOST_BATCH
            if roles[name].batch is not None and not operation.expect_all
            else MOST_ELEMENTS
        )
        require(array.size <= limit, f"{name} has over {limit:,} elements; give a part of it")
        if tensor.dtype or type_of(array.dtype).is_float:  # else it is packed
            for axis, size in zip(axes, array.shape, strict=True):
                size -= tensor.role == "offsets"
                want = sizes.setdefault(axis, size) if axis.isidentifier() else size_of(axis, sizes)
                cause = f"{name} has {size} along {axis}, where {want} must be"
                require(want in (None, size), f"{cause}; {layouts}")
    for name, array in arrays.items():
        tensor = operation.tensors[name]
        places = math.prod(sizes.get(axis, math.inf) for axis in tensor.over)
        if tensor.role == "offsets":
            is_right = [*array[:1], *array[-1:]] == [0, places] and (np.diff(array) >= 0).all()
            require(is_right, f"{name} must ascend from 0 to {places}")
        elif tensor.role == "index":
            require(
                ((array >= -1) & (array < places)).all(), f"{name} must lie from -1 to {places - 1}"
            )
            used = array[array >= 0]
            is_distinct = not operation.writes_through(name) or len(np.unique(used)) == used.size
            require(is_distinct, f"{name} must be distinct, except for -1")


def _layouts(operation: Operation, arrays: Arrays, params: Mapping[str, Any]) -> str:
    known = operation.with_defaults(params)
    spelled = (f"{name} [{', '.join(operation.tensors[name].axes(known))}]" for name in arrays)
    return f"the axes are {', '.join(spelled)}"
