"""`case_from`: a case from a user's own arrays, to check at once or to save."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import click
import numpy as np

from kernelgate.case import Case
from kernelgate.dtypes import U8, label
from kernelgate.errors import GateError
from kernelgate.files import check_vector_target
from kernelgate.host import on_host
from kernelgate.writer import write_vectors

from ..build import build_case
from ..define.axes import size_of
from ..define.complete import completed
from ..define.derive import Unbounded
from ..define.draws import Draws
from ..define.geometry import converted, kinds_of, require
from ..define.operation import Arrays, Draft, Operation
from ..registry import operations

MOST_BATCH, MOST_ELEMENTS = 1 << 24, 1 << 28  # of an input that arrives with the batch; of any
_OWN = {"arrays": "a user's own"}
_KINDS: dict[str, dict[str, click.ParamType[Any]]] = {  # of parameters that no geometry has
    "sample": {"seed": click.IntRange(-(2**63), 2**64 - 1)},
    "gated_delta_rule": {"scale": click.FLOAT},
    "scaled_quant": {"rule": click.Choice(["ceil"])},
}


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
        check_types(operation, arrays, params)
        _check_shapes(operation, arrays, params)
        admitted = operation.admit(**arrays, **params) or {}
    except GateError as error:
        raise GateError(f"{operation.name}: {error}") from error
    tiled = {name: one for name, one in admitted.items() if name in operation.tensors}
    params = {n: v for n, v in {**params, **admitted}.items() if n not in tiled and v is not None}
    tiles = {name: (tiled[name].tile if name in tiled else a).copy() for name, a in arrays.items()}
    repeated = {name: one.shape for name, one in tiled.items()}
    draft = own_draft(operation, tiles, params, repeated=repeated)
    digest = hashlib.sha256(repr(params).encode())
    for name, array in draft.inputs(Draws(0, "")).items():
        digest.update(f"{name} {array.dtype} {array.shape}".encode() + array.tobytes())
    try:
        return own_case(operation, replace(draft, id=f"{draft.id}/{digest.hexdigest()[:8]}"))
    except Unbounded as error:
        raise GateError(f"{error}; zero any padding that holds NaN or huge values") from error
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


def save(path: str | PathLike[str], *cases: Case) -> None:
    """Write cases to a vector file. It replaces only one that `save` wrote."""
    are_cases = cases and all(isinstance(case, Case) for case in cases)
    require(isinstance(path, str | PathLike) and are_cases, "give a path, and then cases")
    check_vector_target(Path(path), "save", ())
    write_vectors(Path(path), cases, _OWN)


def own_draft(
    operation: Operation, arrays: Arrays, params: Mapping[str, Any], kind: str = "own", **more: Any
) -> Draft:
    """A profile that has no bound for these very values does not judge them."""
    name, first = next(iter(arrays.items()))
    shape = "x".join(map(str, more.get("repeated", {}).get(name, first.shape)))
    more = {"hazard": "A user's own arrays.", "is_dispensable": True, **more}
    case_id = f"{operation.name}/{label(first.dtype)}/{kind}/{shape}"
    return Draft(case_id, inputs=lambda _: arrays, params=params, **more)


def own_case(operation: Operation, draft: Draft) -> Case:
    """A sampler's case must tell some token from another."""
    case = build_case(operation, draft, 0)
    for rule in case.draw_rules(case.profiles[0]):
        shape, tokens = case.outputs[rule.output].shape, rule.logits.shape[1]
        ends = (rule.judge({rule.output: np.full(shape, end)}) for end in (0, tokens - 1))
        cause = "every row is NaN, masked or wholly tied, so any token would pass"
        require(not all(one.passed for one in ends), f"{cause}, in case {case.id}")
    return case


def _operation(op: str | Operation) -> Operation:
    if isinstance(op, Operation):
        if id(op) not in _COMPLETED:
            _COMPLETED[id(op)] = op, completed(op)  # the key stays taken while `op` lives
        return _COMPLETED[id(op)][1]
    is_known = isinstance(op, str) and op in operations()
    require(is_known, f"no operation is called {op!r}; there are {', '.join(operations())}")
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
    kinds = _KINDS.get(operation.name, {}) | (kinds_of(geometry) if geometry else {})
    params = {name: signature.options[name] for name in signature.params if name not in given}
    for name, value in given.items():
        value = value.item() if getattr(value, "shape", None) == () else value
        is_plain = isinstance(value, bool | int | float | str | Mapping)
        require(is_plain, f"{name} is a parameter, and no {type(value).__name__}")
        value = converted(name, value, kinds[name]) if name in kinds else value
        if name in signature.params or value != signature.options[name]:
            params[name] = value
    return params


def check_types(operation: Operation, arrays: Arrays, params: Mapping[str, Any]) -> None:
    (lead, first), known = next(iter(arrays.items())), operation.with_defaults(params)
    for name, array in arrays.items():
        tensor, own, beside = operation.tensors[name], operation.input_types.get(name, ()), ""
        if tensor.dtype:
            wanted = [label(tensor.type(first.dtype, known))]
            beside = f", unless {tensor.dtype} names another" * (tensor.dtype in known)
        elif name == lead:
            wanted = [*own] or ["f32", "f16", "bf16"]
        else:
            wanted = [label(first.dtype), *own]
            beside = f" beside {lead} of type {wanted[0]}"
        got = label(array.dtype)
        require(got in wanted, f"{name} has type {got}, but must be {' or '.join(wanted)}{beside}")


def _check_shapes(operation: Operation, arrays: Arrays, params: Mapping[str, Any]) -> None:
    known, layouts = operation.with_defaults(params), _layouts(operation, arrays, params)
    sizes, roles = {n: v for n, v in known.items() if v is not None}, operation.roles(params)
    for name, array in arrays.items():
        tensor, axes = operation.tensors[name], operation.tensors[name].axes(known)
        require(array.ndim == len(axes), f"{name} has shape {list(array.shape)}; {layouts}")
        is_batched = roles[name].batch is not None
        has_no_row = is_batched and not array.shape[roles[name].batch or 0]
        require(array.size or has_no_row or roles[name].kind == "index", f"{name} is empty")
        limit = MOST_BATCH if is_batched and not operation.expect_all else MOST_ELEMENTS
        require(array.size <= limit, f"{name} has over {limit:,} elements; give a part of it")
        if tensor.dtype or array.dtype != U8:  # else it is packed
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
            padding = [-1, *(value for own, value in operation.sentinels if own == name)]
            is_valid = np.isin(array, padding) | (array >= 0) & (array < places)
            require(is_valid.all(), f"{name} must lie from -1 to {places - 1}")
            used = array[array >= 0]
            is_distinct = not operation.writes_through(name) or len(np.unique(used)) == used.size
            require(is_distinct, f"{name} must be distinct, except for -1")


def _layouts(operation: Operation, arrays: Arrays, params: Mapping[str, Any]) -> str:
    known = operation.with_defaults(params)
    spelled = (f"{name} [{', '.join(operation.tensors[name].axes(known))}]" for name in arrays)
    return f"the axes are {', '.join(spelled)}"
