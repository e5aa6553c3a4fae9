"""A test case, and the signature of its operation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from kernelgate.batch import Batch
from kernelgate.dtypes import U8, label, type_of
from kernelgate.error_map import error_map
from kernelgate.errors import GateError, Mismatch
from kernelgate.host import on_host
from kernelgate.judge import Judgement, misfit, worst_finding
from kernelgate.pattern import describe
from kernelgate.roles import Role
from kernelgate.rules import Bounded, Drawn, Exact, Finding, Rule
from kernelgate.state import kept_rules
from kernelgate.tiled import Layout, Tiled
from kernelgate.whereabouts import whereabouts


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
    optional_inputs: Sequence[str] = ()  # the options that are tensors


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
    marks: Sequence[str] = ()  # the costly guards that a default run gives it; the writer chooses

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
        """The inputs at full size. They are copies, since a kernel may work in place."""
        wholes = ((name, tiled.tile, tiled.whole()) for name, tiled in self.tiles.items())
        return {name: whole.copy() if whole is tile else whole for name, tile, whole in wholes}

    @property
    def unspecified(self) -> dict[str, Tiled]:
        """A mask for each output that has elements of which nothing is asked, such as padding."""
        masks = {}
        for rule in self.rules[self.profiles[0]]:
            name, specified = rule.outputs[0], getattr(rule, "specified", None)
            tile, shape = self.outputs[name].tile, self.outputs[name].shape
            if specified is None or name in self.tiles or specified.all():
                continue
            if specified.shape == tile[: specified.ndim]:  # by element, or by row
                mask = ~specified.reshape(specified.shape + (1,) * (len(tile) - specified.ndim))
                masks[name] = Tiled(mask, shape)
        return masks

    def check(self, *, profile: str | None = None, **outputs: Any) -> Judgement:
        """Raise Mismatch, an AssertionError, unless the outputs pass."""
        judgement = self.judge(profile=profile, **outputs)
        if not judgement:
            raise Mismatch(f"{self.id}   {judgement}")
        return judgement

    def judge(self, *, profile: str | None = None, **outputs: Any) -> Judgement:
        """Judge NumPy or PyTorch tensors, by default in the first profile. False if they fail.

        State is given under its name, like any output. Optional outputs may be left out.
        """
        tiled = {}
        for name, value in outputs.items():
            if value is None and name in self.signature.optional_outputs:
                continue
            array, layout = on_host(value), self.outputs.get(name)
            if layout and array.dtype == U8 and type_of(layout.dtype).travels_as_bytes:
                array = array.view(layout.dtype)
            tiled[name] = Tiled(array, array.shape)
        return self.judge_tiled(tiled, profile or self.profiles[0])

    def judge_tiled(self, outputs: Mapping[str, Tiled], profile: str) -> Judgement:
        if profile not in self.rules:
            known = ", ".join(self.profiles)
            raise GateError(f"{self.id} has no profile {profile!r}; it has {known}")
        needed = self.outputs.keys() - self.signature.optional_outputs
        if not (outputs and needed <= outputs.keys() <= self.outputs.keys()):
            names = f"got outputs {sorted(outputs)}, want {sorted(self.outputs)}"
            return Judgement(np.inf, (names,))
        for name, got in outputs.items():
            if problem := misfit(name, label(got.tile.dtype), got.shape, self.outputs[name]):
                return Judgement(np.inf, (problem,))

        worst = self._worst(outputs, profile)
        if worst.passed:
            return Judgement(worst.used)
        wants = {r.output: r.want for r in self.rules[profile] if isinstance(r, Exact | Bounded)}
        name = worst.output
        pattern = describe(outputs[name].tile, wants.get(name), worst.wrong, self.roles[name].axes)
        layouts = {name: tiled.layout for name, tiled in self.tiles.items()}
        batch = Batch({**layouts, **self.outputs}, self.roles, self.outputs)
        where = whereabouts(batch, self.tiles, worst)
        met = [
            f"it would pass in profile {other!r}"
            for other in self.profiles
            if other != profile and self._worst(outputs, other).passed
        ]
        picture = error_map(name, self.outputs[name].shape, self.roles[name].axes, worst.wrong)
        return Judgement(worst.used, (str(worst), *pattern, *where, *met[:1]), picture)

    def draw_rules(self, profile: str) -> list[Drawn]:
        return [rule for rule in self.rules[profile] if isinstance(rule, Drawn)]

    def _worst(self, outputs: Mapping[str, Tiled], profile: str) -> Finding:
        rules = [rule for rule in self.rules[profile] if outputs.keys() >= set(rule.outputs)]
        # Of equal findings the first is told, and that state changed says more than a wrong value.
        kept = kept_rules(rules, self.tiles, self.roles)
        return worst_finding([*kept, *rules], self.outputs, outputs)
