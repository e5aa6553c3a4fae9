"""Runs an operation's variants and known mistakes on the stored tiles of a file's cases."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from kernelgate.case import Case, Signature
from kernelgate.dtypes import cast
from kernelgate.errors import Unsupported
from kernelgate.rules import Finding, Rule

from ..define.operation import Arrays, Model, Operation, call


def operation_of(signature: Signature, operations: Mapping[str, Operation]) -> Operation | None:
    """None unless this package has the very revision: another one's models mean something else."""
    operation = operations.get(signature.name)
    return operation if operation and operation.signature.revision == signature.revision else None


def in_profile(models: Iterable[Model], profile: str) -> list[Model]:
    return [model for model in models if model.profiles is None or profile in model.profiles]


def outputs_of(model: Model, case: Case, profile: str) -> Arrays | None:
    """What a kernel like `model` would store, or None where the model does not apply."""
    inputs = {name: tiled.tile.copy() for name, tiled in case.tiles.items()}
    try:
        result = call(model.compute, {**inputs, **case.params}, profile)
    except Unsupported:
        return None
    named = result if isinstance(result, Mapping) else dict.fromkeys(case.outputs, result)
    with np.errstate(all="ignore"):
        return {
            name: cast(named[name], layout.dtype).reshape(layout.tile)
            for name, layout in case.outputs.items()
        }


@np.errstate(all="ignore")
def findings(rules: Sequence[Rule], outputs: Arrays) -> list[Finding]:
    return [rule.judge(outputs) for rule in rules]
