"""The usual test, for `gate audit --allclose`: normal random inputs and allclose(1e-2, 1e-2)."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from kernelgate.case import Case
from kernelgate.dtypes import BF16, F16, F32, F64, cast
from kernelgate.entry import Entry
from kernelgate.rules import Drawn, Finding, Packed, Scaled
from kernelgate.rules.rule import worst_index
from kernelgate.tiled import Tiled

from ..define.derive import Unbounded, expected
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
        if not want.size:
            return Finding(self.output)
        used = np.abs(got - want) / (TOLERANCE + TOLERANCE * np.abs(want))
        used = np.where(got == want, 0, np.where(np.isnan(used), np.inf, used))
        used[np.isnan(got) & np.isnan(want)] = 0
        index = worst_index(used)
        detail = f"got {got[index]:.4g}, want {want[index]:.4g}"
        return Finding(self.output, float(used[index]), "the tolerance", index, detail)


def has_allclose(entry: Entry) -> bool:
    """Two correct quantizers give different bytes, and two samplers different draws."""
    kinds = {rule["kind"] for rule in entry.rules[entry.profiles[0]]}
    return not kinds & {Packed.kind, Scaled.kind, Drawn.kind}


def with_allclose(operation: Operation, case: Case) -> Case:
    """The case with its own shapes, parameters, weights and positions, but normal activations.

    It keeps the profiles in which those have a result.
    """
    names = [n for n, t in case.tiles.items() if n in case.batch and t.dtype in (F32, F16, BF16)]
    # Beside the values, a tensor with a type of its own is a setting, such as a temperature.
    names = [name for name in names if not operation.tensors[name].dtype] or names
    draw, tiles = Draws(0, case.id), dict(case.tiles)
    for name in names:
        normal = draw.normal(name, tiles[name].tile.shape)
        tiles[name] = Tiled(cast(normal, tiles[name].dtype), tiles[name].shape)
    rules = {}
    for profile in case.profiles:
        with suppress(Unbounded):
            outputs = expected(operation, tiles, case.params, profile).outputs
            rules[profile] = [Allclose(*pair) for pair in outputs.items()]
    return replace(case, tiles=tiles, rules=rules)
