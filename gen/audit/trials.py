"""Runs an operation's variants and known mistakes on the stored tiles of a file's cases."""

import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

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
    with np.errstate(all="ignore"):
        tiles = tiles_of(result, case, case.outputs)
        return {name: cast(tile, case.outputs[name].dtype) for name, tile in tiles.items()}


def tiles_of(result: Any, case: Case, names: Iterable[str]) -> Arrays:
    """One tile of these outputs, from what a model returns."""
    named = result if isinstance(result, Mapping) else dict.fromkeys(case.outputs, result)
    return {name: _tile_of(np.asarray(named[name]), case.outputs[name].tile) for name in names}


def _tile_of(values: np.ndarray, tile: Shape) -> np.ndarray:
    return values.reshape(tile) if values.size == math.prod(tile) else values[corner(tile)]


def judged_by(rules: Sequence[Rule], outputs: Arrays) -> list[Rule]:
    """A kernel may leave out an optional output."""
    return [rule for rule in rules if outputs.keys() >= set(rule.outputs)]


@np.errstate(all="ignore")
def findings(rules: Sequence[Rule], outputs: Arrays) -> list[Finding]:
    return [rule.judge(outputs) for rule in rules]
