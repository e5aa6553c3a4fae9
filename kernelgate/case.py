"""A test case, and the signature of its operation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from kernelgate.dtypes import E4M3, U8, label
from kernelgate.error_map import error_map
from kernelgate.errors import GateError, Mismatch
from kernelgate.judge import Judgement, misfit, worst_finding
from kernelgate.pattern import describe
from kernelgate.roles import Role
from kernelgate.rules import Bounded, Exact, Rule
from kernelgate.tiled import Layout, Tiled


@dataclass(frozen=True)
class Signature:
    """An operation's public names."""

    name: str
    revision: int  # rises when the operation's meaning changes
    inputs: Sequence[str]
    params: Sequence[str]
    options: Mapping[str, Any]  # optional inputs and parameters, with their defaults
    outputs: Sequence[str]
    profiles: Sequence[str]  # the first is the default
    optional_outputs: Sequence[str] = ()  # judged only if a kernel names or returns them


@dataclass(frozen=True)
class Case:
    id: str
    signature: Signature
    hazard: str
    params: Mapping[str, Any]
    tiles: Mapping[str, Tiled] = field(repr=False)  # the inputs, as stored
    outputs: Mapping[str, Layout] = field(repr=False)
    roles: Mapping[str, Role] = field(repr=False)  # of each input and output
    rules: Mapping[str, Sequence[Rule]] = field(repr=False)  # by profile
    notes: Sequence[str] = ()  # what the generator proved
    flops: int | None = None  # given for model-sized cases, which `gate bench` times
    moved: int | None = None  # the bytes that such a case must move, if not all of its tensors

    @property
    def op(self) -> str:
        return self.signature.name

    @property
    def profiles(self) -> list[str]:
        """The profiles in which this case is judged."""
        return [profile for profile in self.signature.profiles if profile in self.rules]

    @property
    def batch(self) -> dict[str, int]:
        """The batch axis of each tensor that has one."""
        return {name: role.batch for name, role in self.roles.items() if role.batch is not None}

    @cached_property
    def inputs(self) -> dict[str, np.ndarray]:
        """The inputs at full size."""
        return {name: tiled.whole() for name, tiled in self.tiles.items()}

    def check(self, *, profile: str | None = None, **outputs: Any) -> Judgement:
        """Raise Mismatch, an AssertionError, unless the outputs pass."""
        judgement = self.judge(profile=profile, **outputs)
        if not judgement:
            raise Mismatch(f"{self.id}   {judgement}")
        return judgement

    def judge(self, *, profile: str | None = None, **outputs: Any) -> Judgement:
        """Judge host arrays, by default in the case's first profile. False if they fail."""
        tiled = {}
        for name, value in outputs.items():
            array = np.asarray(value)
            if array.dtype == U8 and name in self.outputs and self.outputs[name].dtype == E4M3:
                array = array.view(E4M3)
            tiled[name] = Tiled(array, array.shape)
        return self.judge_tiled(tiled, profile or self.profiles[0])

    def judge_tiled(self, outputs: Mapping[str, Tiled], profile: str) -> Judgement:
        if profile not in self.rules:
            known = ", ".join(self.profiles)
            raise GateError(f"{self.id} has no profile {profile!r}; it has {known}")
        if outputs.keys() != self.outputs.keys():
            names = f"got outputs {sorted(outputs)}, want {sorted(self.outputs)}"
            return Judgement(np.inf, (names,))
        for name, got in outputs.items():
            if problem := misfit(name, label(got.tile.dtype), got.shape, self.outputs[name]):
                return Judgement(np.inf, (problem,))

        worst = worst_finding(self.rules[profile], self.outputs, outputs)
        if worst.passed:
            return Judgement(worst.used)
        wants = {r.output: r.want for r in self.rules[profile] if isinstance(r, Exact | Bounded)}
        name = worst.output
        pattern = describe(outputs[name].tile, wants.get(name), worst.wrong, self.roles[name].axes)
        met = [
            f"it would pass in profile {other!r}"
            for other in self.profiles
            if other != profile and worst_finding(self.rules[other], self.outputs, outputs).passed
        ]
        picture = error_map(name, self.outputs[name].shape, self.roles[name].axes, worst.wrong)
        return Judgement(worst.used, (str(worst), *pattern, *met[:1]), picture)
