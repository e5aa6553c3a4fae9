"""The usual test, for `gate audit --allclose`: normal random inputs and allclose(1e-2, 1e-2)."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from kernelgate.case import Case
from kernelgate.dtypes import BF16, F16, F32, F64, cast
from kernelgate.entry import Entry
from kernelgate.rules import Finding, Packed, Scaled
from kernelgate.rules.rule import worst_index
from kernelgate.tiled import Tiled

from ..define.derive import expected
from ..define.draws import Draws
from ..define.operation import Operation

TOLERANCE = 1e-2


@dataclass(frozen=True)
class Allclose:
    kind: ClassVar[str] = "allclose"
    output: str
    want: np.ndarray

    @property
    def outputs(self) -> tuple[str, ...]:
        return (self.output,)

    def judge(self, outputs: Mapping[str, np.ndarray]) -> Finding:
        got, want = outputs[self.output].astype(F64), self.want.astype(F64)
        used = np.abs(got - want) / (TOLERANCE + TOLERANCE * np.abs(want))
        used = np.where(got == want, 0, np.where(np.isnan(used), np.inf, used))
        used[np.isnan(got) & np.isnan(want)] = 0
        index = worst_index(used)
        detail = f"got {got[index]:.4g}, want {want[index]:.4g}"
        return Finding(self.output, float(used[index]), "the tolerance", index, detail)


def has_allclose(entry: Entry) -> bool:
    """Two correct quantizers give different bytes, so nobody compares those."""
    return all(
        rule["kind"] not in (Packed.kind, Scaled.kind) for rule in entry.rules[entry.profiles[0]]
    )


def with_allclose(operation: Operation, case: Case) -> Case:
    """The case with its own shapes, parameters, weights and positions, but normal activations."""
    draw = Draws(0, case.id)
    tiles = {
        name: Tiled(cast(draw.normal(name, tiled.tile.shape), tiled.tile.dtype), tiled.shape)
        for name, tiled in case.tiles.items()
        if name in case.batch and tiled.tile.dtype in (F32, F16, BF16)
    }
    case = replace(case, tiles={**case.tiles, **tiles})
    rules = {
        profile: [
            Allclose(*pair)
            for pair in expected(operation, case.tiles, case.params, profile).outputs.items()
        ]
        for profile in case.profiles
    }
    return replace(case, rules=rules)
