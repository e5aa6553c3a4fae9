"""How an operation declares its tensors: named axes, types and roles."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kernelgate.dtypes import TYPES
from kernelgate.roles import Role, RoleKind

Axes = str | Callable[..., str]  # names with spaces between, or a function of named parameters


@dataclass(frozen=True)
class Tensor:
    spelled: Axes
    dtype: str | Callable[..., str] | None = (
        None  # a label, or the parameter that names one; by default the case's
    )
    role: RoleKind | None = None  # by default, an activation if it has the batch axis
    over: tuple[str, ...] = ()
    between: tuple[float, float] | None = None
    optional: bool = False
    exact: bool = False
    any_infinity: bool = False

    @property
    def is_float(self) -> bool:
        return self.dtype not in TYPES or TYPES[self.dtype].is_float

    def type(self, usual: np.dtype, params: Mapping[str, Any]) -> np.dtype:
        spelled = _given(self.dtype, params)
        own = spelled if spelled in TYPES else params.get(spelled)
        return TYPES[own].dtype if own else usual

    def shape(self, known: Mapping[str, Any]) -> tuple[Any, ...]:
        """From the sizes of axes and the parameters. None where those do not say."""
        shape = tuple(size_of(axis, known) for axis in self.axes(known))
        return (shape[0] + 1,) if self.role == "offsets" and shape[0] is not None else shape

    def axes(self, params: Mapping[str, Any]) -> list[str]:
        return _given(self.spelled, params).split()


def _given(value: Any, params: Mapping[str, Any]) -> Any:
    """A function stands for what it gives, from the parameters that it names."""
    if not callable(value):
        return value
    return value(**{name: params[name] for name in inspect.signature(value).parameters})


def tensor(
    axes: Axes,
    dtype: str | Callable[..., str] | None = None,
    *,
    role: RoleKind | None = None,
    between: tuple[float, float] | None = None,
    optional: bool = False,
    exact: bool = False,
    any_infinity: bool = False,
) -> Tensor:
    """A tensor that needs more than its axes.

    dtype: a type of its own, such as "f32"; or the name of a parameter that may give one.
    role: "weight" or "activation", where the batch axis would mislead.
    between: the least and the greatest value that an input may hold.
    optional: an output that a kernel may leave out.
    exact: an output that must be the formula's value, correctly rounded.
    any_infinity: an output whose infinities may have either sign.
    """
    return Tensor(axes, dtype, role, (), between, optional, exact, any_infinity)


def index(axes: Axes, into: str, dtype: str = "i32") -> Tensor:
    """Integers that point into an axis of another tensor, or into several taken as one."""
    return Tensor(axes, dtype, "index", tuple(into.split()))


def offsets(sequences: str, of: str) -> Tensor:
    """Sequence b owns rows offsets[b] to offsets[b + 1] of the axis `of`."""
    return Tensor(sequences, "i32", "offsets", (of,))


def state(axes: Axes, dtype: str | None = None) -> Tensor:
    """An input that the kernel updates. The formula returns its new value under the same name."""
    return Tensor(axes, dtype, "state")


def names_in(axis: str) -> list[str]:
    """An axis is a name, a number, or arithmetic on those, such as 2*n."""
    return re.findall(r"[^\W\d]\w*", axis)


def size_of(axis: str, known: Mapping[str, Any]) -> int | None:
    if (size := known.get(axis)) is not None:
        return int(size)
    if any(known.get(name) is None for name in names_in(axis)):
        return None
    spelled = re.sub(r"[^\W\d]\w*", lambda name: str(int(known[name[0]])), axis)
    return int(spelled if spelled.isdecimal() else eval(spelled, {}))


def bound_sizes(
    tensors: Mapping[str, Tensor], shapes: Mapping[str, Sequence[int]], params: Mapping[str, Any]
) -> dict[str, Any]:
    """The parameters, and the size of each axis that one of these shapes has as it is."""
    return dict(params) | {
        axis: size - (tensors[name].role == "offsets")
        for name, shape in shapes.items()
        for axis, size in zip(tensors[name].axes(params), shape, strict=True)
    }


def noun(axis: str) -> str:
    """The word for one place along an axis, as in "row 3" or "n index 3"."""
    if re.fullmatch(r"\w{2,}[^s]s", axis):
        return re.sub(r"(?<=ch|ss)es$|s$", "", re.sub(r"ies$", "y", axis)).replace("_", " ")
    return "element" if axis.isdecimal() else f"{axis} index"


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
    # A letter says nothing in a failure, so the outputs' last axis gets the usual word.
    every = {axis for one in tensors.values() for axis in one.axes(params)}
    nouns = {axis: noun(axis) for axis in every}
    last = tensors[outputs[0]].axes(params)[1:][-1:]
    if last and len(last[0]) == 1 and "column" not in nouns.values():
        nouns[last[0]] = "column"
    roles = {}
    for name, one in tensors.items():
        axes = one.axes(params)
        place = next((i for i, axis in enumerate(axes) if axis in batch), None)
        kind = one.role or ("weight" if place is None else "activation")
        roles[name] = Role(
            "activation" if name in outputs and kind == "weight" else kind,
            tuple(nouns[axis] for axis in axes),
            None if kind == "weight" else place,
            tuple(nouns.get(axis) or noun(axis) for axis in one.over),
        )
    return roles
