"""What a vector file's manifest says of a case: all but the values of its tensors."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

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

    @property
    def profiles(self) -> list[str]:
        return list(self.rules)

    @property
    def batch(self) -> dict[str, int]:
        """The batch axis of each tensor that has one."""
        return {name: role.batch for name, role in self.roles.items() if role.batch is not None}

    @property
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
