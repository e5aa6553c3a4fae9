"""Runs an operation's variants and known mistakes on the stored tiles of a file's cases."""

import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from kernelgate.case import Case
from kernelgate.dtypes import cast
from kernelgate.errors import Unsupported
from kernelgate.reader import VectorFile
from kernelgate.rules import Finding, Rule
from kernelgate.tiled import Shape, corner

from ..define.operation import Arrays, Model, Operation, call
from ..registry import operations


def operation_of(vectors: VectorFile, op: str, ops: Sequence[Path]) -> Operation | None:
    """None unless it is the very revision: another one's models mean something else."""
    is_own = "ops" in vectors.manifest["origin"]  # a user's may bear a bundled one's name
    operation = None if is_own and not ops else operations(*ops if is_own else ()).get(op)
    revision = vectors.signatures[op].revision
    return operation if operation and operation.signature.revision == revision else None


def in_profile(models: Iterable[Model], profile: str) -> list[Model]:
    return [model for model in models if model.profiles is None or profile in model.profiles]


def outputs_of(
    model: Model, case: Case, profile: str, operation: Operation | None = None
) -> Arrays | None:
    """What a kernel like `model` would store, or None where the model does not apply."""
    operation = operation or operations()[case.op]
    inputs = {name: a.copy() for name, a in operation.operands(case.tiles, case.params).items()}
    try:
        result = call(model.compute, {**inputs, **case.params}, profile)
    except Unsupported:
        return None
    named = result if isinstance(result, Mapping) else dict.fromkeys(case.outputs, result)
    with np.errstate(all="ignore"):
        return {
            name: cast(_tile_of(np.asarray(named[name]), layout.tile), layout.dtype)
            for name, layout in case.outputs.items()
        }


def _tile_of(values: np.ndarray, tile: Shape) -> np.ndarray:
    return values.reshape(tile) if values.size == math.prod(tile) else values[corner(tile)]


@np.errstate(all="ignore")
def findings(rules: Sequence[Rule], outputs: Arrays) -> list[Finding]:
    return [rule.judge(outputs) for rule in rules]
