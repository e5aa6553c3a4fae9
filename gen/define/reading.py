"""Reads an operation's formula at given shapes, and blames its faults on the user's line."""

import math
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import numpy as np

from kernelgate.dtypes import F32, type_of
from kernelgate.errors import GateError

from .axes import bound_sizes, size_of
from .bounds import U32
from .operation import Operation
from .trace import RECORDING, Program, Refused, TooLarge, record
from .traced import CAST, Traced, TracingNumPy, constant

_latest: dict[object, Program] = {}


class FormulaError(GateError):
    """The formula cannot be run at these shapes."""


@contextmanager
def blaming(file: str, line: int | None = None) -> Iterator[None]:
    """Any exception becomes one that names the innermost line of this file."""
    try:
        yield
    except (GateError, TooLarge):
        raise
    except (Exception, SystemExit) as error:
        if isinstance(code := getattr(error, "code", None), int) and code > 128:
            raise  # a signal, which ends the command as an exit
        lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == file]
        line = (lines or [getattr(error, "lineno", line)])[-1]
        cause = error if isinstance(error, Refused) else f"{type(error).__name__}: {error}"
        place = f"{file}, line {line}" if line else file
        raise FormulaError(f"{place}: {' '.join(str(cause).split())}") from error


def read(
    operation: Operation, arguments: Mapping[str, Any], most_work: float = math.inf
) -> Program:
    """Of floating inputs, only the shapes matter."""
    formula, code = operation.formula, operation.formula.__code__
    program = Program(formula, most_work)
    own_numpy = {name: TracingNumPy() for name, value in formula.__globals__.items() if value is np}
    token = RECORDING.set(program)
    try:
        with (
            patch.dict(formula.__globals__, own_numpy),
            blaming(code.co_filename, code.co_firstlineno),
        ):
            given = {
                name: _traced(name, value, not operation.tensors[name].dtype)
                if name in operation.tensors and value is not None
                else value
                for name, value in arguments.items()
            }
            named = operation.named(formula(**given))
            for name, value in named.items():
                step = constant(value).step
                is_stored_so = step.detail is CAST and not operation.tensors[name].dtype
                program.outputs[name] = step.args[0] if is_stored_so else step
    finally:
        RECORDING.reset(token)
    variables = program.frame.f_locals if program.frame else {}
    program.named = {name: v.step for name, v in variables.items() if isinstance(v, Traced)}
    program.keep_needed()
    _check_axes(operation, arguments, program)
    return program


@np.errstate(all="ignore")
def read_for_bounds(operation: Operation, arguments: Mapping[str, Any]) -> Program:
    """Python computes with parameters in float64, and a kernel in float32. So each that float32
    cannot hold is moved by an ulp, to see how far that moves the formula's constants."""
    program = read(operation, arguments)
    for name, value in arguments.items() if operation.finds_cases else ():
        if isinstance(value, float) and float(F32.type(value)) != value:
            other = read(operation, {**arguments, name: value * (1 + 2 * U32)})
            for own, moved in zip(program.steps, other.steps, strict=False):
                is_real = own.op == "constant" == moved.op and own.known is None
                if is_real and own.shape == moved.shape:
                    change = np.nan_to_num(abs(moved.detail - own.detail))
                    program.folding[own] = program.folding.get(own, 0) + change
    return program


def read_again(operation: Operation, case: Mapping[str, Any]) -> Program:
    """A case meets many models in a row, and tracing its formula takes longer than running it."""

    def traced_part(value: Any) -> object:
        if not isinstance(value, np.ndarray):
            return repr(value)
        return value.shape, value.dtype, type_of(value.dtype).is_float or value.tobytes()

    key = operation.name, operation.formula, *((n, traced_part(v)) for n, v in case.items())
    if key not in _latest:
        _latest.clear()
        _latest[key] = read(operation, case)
    return _latest[key]


def _traced(name: str, array: np.ndarray, has_case_type: bool) -> Traced:
    if not type_of(array.dtype).is_float:
        if array.dtype != bool:
            array = RECORDING.get().integers[name] = array.astype(np.int64)
        return constant(array)
    return Traced(record("input", [], array.shape, name, is_data=True), has_case_type)


def _check_axes(operation: Operation, arguments: Mapping[str, Any], program: Program) -> None:
    params = operation.with_defaults(arguments)
    shapes = {name: v.shape for name, v in arguments.items() if isinstance(v, np.ndarray)}
    sizes = bound_sizes(operation.tensors, shapes, params)
    for name, step in program.outputs.items():
        axes = operation.tensors[name].axes(params)
        want = [size_of(axis, sizes) for axis in axes]
        if len(want) != len(step.shape) or any(
            size not in (None, got) for size, got in zip(want, step.shape, strict=True)
        ):
            known = ", ".join(f"{axis} is {n}" for axis, n in zip(axes, want, strict=True) if n)
            cause = f"{name} has shape {list(step.shape)}, but its axes are {' '.join(axes)!r}"
            place = step.place if step.place.file == operation.place.file else operation.place
            raise FormulaError(f"{place}: {cause}" + f", where {known}" * bool(known))
