"""What a vector file's manifest says of a case: all but the values of its tensors."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any, Self

from kernelgate.dtypes import DTYPES
from kernelgate.roles import Role
from kernelgate.tiled import Layout


@dataclass(frozen=True)
class Entry:
    id: str
    op: str
    hazard: str
    notes: Sequence[str]
    flops: int | None
    moved: int | None
    params: Mapping[str, Any]
    inputs: Mapping[str, Layout] = field(repr=False)
    outputs: Mapping[str, Layout] = field(repr=False)
    roles: Mapping[str, Role] = field(repr=False)
    datasets: Mapping[str, str] = field(repr=False)  # where each input is stored
    rules: Mapping[str, Sequence[Mapping[str, Any]]] = field(repr=False)  # as stored, by profile
    marks: Sequence[str] = ()  # the costly guards that a default run gives it

    @classmethod
    def from_record(cls, record: Mapping[str, Any], tensors: Mapping[str, Any]) -> Self:
        """Given one of the manifest's `cases`, and its `tensors`."""
        stored = {name: tensors[spec["tensor"]] for name, spec in record["inputs"].items()}
        plain = "id", "op", "hazard", "notes", "flops", "moved", "params", "rules"
        return cls(
            **{key: record[key] for key in plain},
            inputs={
                name: _layout(stored[name]["dtype"], spec["shape"], stored[name]["shape"])
                for name, spec in record["inputs"].items()
            },
            outputs={
                name: _layout(spec["dtype"], spec["shape"], spec["tile"])
                for name, spec in record["outputs"].items()
            },
            roles={
                name: Role(role["kind"], tuple(role["axes"]), role["batch"], tuple(role["over"]))
                for name, role in record["roles"].items()
            },
            datasets={name: spec["tensor"] for name, spec in record["inputs"].items()},
            marks=tuple(record.get("marks", ())),
        )

    @property
    def profiles(self) -> list[str]:
        return list(self.rules)

    @property
    def batch(self) -> dict[str, int]:
        """The batch axis of each tensor that has one."""
        return {name: role.batch for name, role in self.roles.items() if role.batch is not None}

    @cached_property
    def elements(self) -> int:
        """Of all its inputs and outputs, at full size."""
        return sum(math.prod(one.shape) for one in (*self.inputs.values(), *self.outputs.values()))

    @property
    def stored_elements(self) -> int:
        """Of one tile of each, which is about what a reference costs."""
        return sum(math.prod(one.tile) for one in (*self.inputs.values(), *self.outputs.values()))

    @property
    def is_tiled(self) -> bool:
        return any(layout.tile != layout.shape for layout in self.outputs.values())


def matching(pattern: str, ids: Collection[str]) -> set[str]:
    """Those that a glob matches. Without a wildcard: that whole id, or else all that hold it."""
    if any(wildcard in pattern for wildcard in "*?["):
        return {one for one in ids if fnmatchcase(one, pattern)}
    return {pattern} if pattern in ids else {one for one in ids if pattern and pattern in one}


def _layout(dtype: str, shape: Sequence[int], tile: Sequence[int]) -> Layout:
    return Layout(DTYPES[dtype], tuple(shape), tuple(tile))
