"""State that an operation does not write must keep its very bits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from kernelgate.dtypes import F64, bits_of, type_of
from kernelgate.roles import Role
from kernelgate.rules import Bounded, Exact, Finding, Rule
from kernelgate.rules.rule import worst_index
from kernelgate.tiled import Tiled


@dataclass(frozen=True)
class Kept:
    """A rule that no file stores, since it follows from the state and its stored rule."""

    kind: ClassVar[str] = "kept"
    output: str
    before: np.ndarray
    unwritten: np.ndarray

    @property
    def outputs(self) -> tuple[str, ...]:
        return (self.output,)

    def judge(self, outputs: Mapping[str, np.ndarray]) -> Finding:
        got = outputs[self.output]
        wrong = self.unwritten & (bits_of(got) != bits_of(self.before))
        if not wrong.any():
            return Finding(self.output)
        index = worst_index(wrong)
        old, new = (f"{float(a[index]):.9g} ({bits_of(a)[index]:#x})" for a in (self.before, got))
        detail = f"{old} became {new}, but the operation does not write there"
        return Finding(self.output, np.inf, "changed state", index, detail, wrong)


def kept_rules(
    rules: Sequence[Rule], inputs: Mapping[str, Tiled], roles: Mapping[str, Role]
) -> list[Kept]:
    return [
        Kept(rule.output, inputs[rule.output].tile, _unwritten(rule, inputs, roles))
        for rule in rules
        if isinstance(rule, Exact | Bounded) and rule.output in inputs
    ]


@np.errstate(invalid="ignore")
def _unwritten(
    rule: Exact | Bounded, inputs: Mapping[str, Tiled], roles: Mapping[str, Role]
) -> np.ndarray:
    """Where the rule demands the old value exactly.

    A plain 0 or NaN may also be the result of arithmetic, which is free to give other bits for it.
    So may -0, in a state that is computed. Those count only in places that no index points to.
    """
    before = inputs[rule.output].tile
    old, want = before.astype(F64), rule.want.astype(F64)
    is_nan = np.isnan(old) & np.isnan(want)
    unwritten = is_nan | (bits_of(old) == bits_of(want))
    if isinstance(rule, Bounded):
        unwritten &= (rule.bound == 0) | ~np.isfinite(want)
        if rule.specified is not None:
            unwritten &= rule.specified
    is_plain = old == 0 if isinstance(rule, Bounded) else bits_of(before) == 0
    if type_of(before.dtype).has_nan:
        is_plain |= bits_of(before) == bits_of(np.array(np.nan).astype(before.dtype))
    return unwritten & ~(is_plain & _pointed_to(rule.output, inputs, roles))


def _pointed_to(name: str, inputs: Mapping[str, Tiled], roles: Mapping[str, Role]) -> np.ndarray:
    """A mask that broadcasts over the state. All of it, if no index points into it."""
    state, masks = inputs[name], []
    for other, role in roles.items():
        places = roles[name].places(role.over) if role.kind == "index" and other in inputs else None
        if places and all(state.tile.shape[axis] == state.shape[axis] for axis in places):
            mask = np.zeros([n if a in places else 1 for a, n in enumerate(state.shape)], bool)
            values = inputs[other].tile
            np.moveaxis(mask, places, range(len(places))).flat[values[values >= 0]] = True
            masks.append(np.broadcast_to(mask, state.tile.shape))
    return np.any(masks, axis=0) if masks else np.array(True)
