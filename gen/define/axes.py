"""How an operation declares its tensors: named axes, types and roles."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kernelgate.roles import Role, RoleKind

Axes = str | Callable[..., str]  # names with spaces between, or a function of named parameters


@dataclass(frozen=True)
class Tensor:
    spelled: Axes
    dtype: str | None = None  # by default, the case's type
    role: RoleKind | None = None  # by default, an activation if it has the batch axis
    over: tuple[str, ...] = ()
    between: tuple[float, float] | None = None
    optional: bool = False

    def axes(self, params: Mapping[str, Any]) -> list[str]:
        if isinstance(self.spelled, str):
            return self.spelled.split()
        named = inspect.signature(self.spelled).parameters
        return self.spelled(**{name: params[name] for name in named}).split()


def tensor(
    axes: Axes,
    dtype: str | None = None,
    *,
    role: RoleKind | None = None,
    between: tuple[float, float] | None = None,
    optional: bool = False,
) -> Tensor:
    """A tensor that needs more than its axes.

    dtype: a type of its own, such as "f32".
    role: "weight" or "activation", where the batch axis would mislead.
    between: the least and the greatest value that an input may hold.
    optional: an output that a kernel may leave out.
    """
    return Tensor(axes, dtype, role, (), between, optional)


def index(axes: Axes, into: str, dtype: str = "i32") -> Tensor:
    """Integers that point into an axis of another tensor, or into several taken as one."""
    return Tensor(axes, dtype, "index", tuple(into.split()))


def offsets(sequences: str, of: str) -> Tensor:
    """Sequence b owns rows offsets[b] to offsets[b + 1] of the axis `of`."""
    return Tensor(sequences, "i32", "offsets", (of,))


def state(axes: Axes, dtype: str | None = None) -> Tensor:
    """An input that the kernel updates. The formula returns its new value under the same name."""
    return Tensor(axes, dtype, "state")


def noun(axis: str) -> str:
    """The word for one place along an axis, as in "row 3" or "n index 3"."""
    if re.fullmatch(r"\w{2,}[^s]s", axis):
        return re.sub(r"(?<=ch|ss)es$|s$", "", re.sub(r"ies$", "y", axis)).replace("_", " ")
    return f"{axis} index"


def batch_axes(
    tensors: Mapping[str, Tensor], outputs: Sequence[str], params: Mapping[str, Any]
) -> set[str]:
    """The axis of independent rows; in a ragged batch, the sequences and what they divide."""
    ragged = [one for one in tensors.values() if one.role == "offsets"]
    if ragged:
        return {axis for one in ragged for axis in (*one.axes(params), *one.over)}
    leaders = [tensors[name] for name in outputs if tensors[name].role != "state"]
    leaders = leaders or [one for one in tensors.values() if one.role == "index"]
    return {axis for one in leaders[:1] for axis in one.axes(params)[:1]}


def roles_of(
    tensors: Mapping[str, Tensor],
    outputs: Sequence[str],
    params: Mapping[str, Any],
    batch_axis: str | None,
) -> dict[str, Role]:
    batch = batch_axes(tensors, outputs, params) if batch_axis is None else {batch_axis}
    roles = {}
    for name, one in tensors.items():
        axes = one.axes(params)
        place = next((i for i, axis in enumerate(axes) if axis in batch), None)
        kind = one.role or ("weight" if place is None else "activation")
        roles[name] = Role(
            "activation" if name in outputs and kind == "weight" else kind,
            tuple(map(noun, axes)),
            None if kind == "weight" else place,
            tuple(map(noun, one.over)),
        )
    return roles
