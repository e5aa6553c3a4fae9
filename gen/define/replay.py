"""Runs a formula's steps on values, with any of them changed."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from kernelgate.dtypes import BF16, F16, F32

from .operation import Arrays
from .trace import Program, Step
from .traced import LOGIC, erf

# Given a step, its arguments and its usual result, the result to go on with.
Change = Callable[[Step, list[np.ndarray], np.ndarray], Any]

_STEPS: dict[str, Any] = {
    "sum": lambda a: a.sum(axis=-1, keepdims=True),
    "max": lambda a: a.max(axis=-1, keepdims=True),
    "cumsum": lambda a: a.cumsum(axis=-1),
    "may_round": lambda a: a,
    "mark": lambda value, *_: value,
    "either": lambda *forms: forms[0],
    "erf": erf,
}


def replay(
    program: Program, inputs: Mapping[str, Any], change: Change | None = None, dtype: np.dtype = F32
) -> Arrays:
    """Every value, a truth too, has this type."""

    def compute(step: Step, args: list[np.ndarray]) -> np.ndarray:
        if step.op in ("input", "constant"):
            result = inputs[step.detail] if step.op == "input" else step.detail
        elif step.op in ("move", "gather"):
            result = step.detail(*args)
        else:
            function = _STEPS.get(step.op) or getattr(np, step.op)
            result = function(*(a != 0 if step.op in LOGIC else a for a in args))
        result = np.asarray(result).astype(dtype, copy=False)
        if change:
            result = np.broadcast_to(np.asarray(change(step, args, result), dtype), step.shape)
        return result

    return program.evaluate(compute)


def roundable(program: Program, profile: str, dtype: np.dtype) -> set[Step]:
    """The steps whose results a kernel of this profile may hold in the tensors' type.

    They are the marks. In `half`, unless a mark names it, they are all steps on tensors, and the
    constants and tables that go into those.
    """
    if dtype not in (F16, BF16):
        return set()
    marks = [step for step in program.steps if step.op == "may_round"]
    found = {step for step in marks if profile in (step.detail.profiles or [profile])}
    naming = marks + [step for step in program.steps if step.op == "mark"]
    if profile == "half" and not any(profile in step.detail.profiles for step in naming):
        steps = [step for step in program.steps if step.is_data and not step.is_inner]
        found = {step for step in steps if step.op != "may_round" or not step.args[0].is_data}
        found |= {argument for step in steps for argument in step.args if not argument.is_data}
    return {step for step in found if not (step.is_inner or step.is_truth)}


def admitted(program: Program, profile: str, dtype: np.dtype) -> Hashable:
    """Equal for profiles that allow a kernel the same."""
    marks = (step.detail.admits(profile, dtype) for step in program.steps if step.op == "mark")
    return frozenset(roundable(program, profile, dtype)), *marks
