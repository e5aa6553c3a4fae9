"""`--save-failures`: a failing case as one .npz file, for a notebook or a debugger."""

import json
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np

from kernelgate.case import Case
from kernelgate.dtypes import F32, label, type_of
from kernelgate.files import replacing
from kernelgate.tiled import Tiled

from .protocol import Outputs
from .results import Result


def save_failure(path: Path, case: Case, result: Result, got: Outputs) -> None:
    arrays = {
        **case.inputs,
        **{f"{name}.got": tiled.whole() for name, tiled in got.items()},
        **dict(_rule_tensors(case, result.profile)),
    }
    dtypes = {name: label(array.dtype) for name, array in arrays.items()}
    about = {"id": case.id, "params": case.params, "dtypes": dtypes, "lines": result.lines}
    # NumPy's files have neither bf16 nor fp8, and float32 holds both exactly.
    stored: dict[str, Any] = {
        name: array if type_of(array.dtype).is_standard else array.astype(F32)
        for name, array in arrays.items()
    }
    with replacing(path) as partial, partial.open("wb") as stream:
        np.savez(stream, case=json.dumps(about), **stored)


def _rule_tensors(case: Case, profile: str) -> Iterator[tuple[str, np.ndarray]]:
    """Such as y.want and y.bound; those that go element by element have the output's full size."""
    for rule in case.rules[profile]:
        layout = case.outputs[output := rule.outputs[0]]
        for field in fields(rule):
            if isinstance(value := getattr(rule, field.name), np.ndarray):
                shape = layout.shape if value.shape == layout.tile else value.shape
                yield f"{output}.{field.name}", Tiled(value, shape).whole()
