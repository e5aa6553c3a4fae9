"""What must hold among a case's tensors and roles, for the guards to rely on them.

Each check raises ValueError, with words that follow the case's id.
"""

import math
from collections.abc import Iterator, Mapping
from typing import get_args

import numpy as np

from kernelgate.dtypes import type_of
from kernelgate.entry import Entry
from kernelgate.roles import Role, RoleKind
from kernelgate.tiled import Layout, Tiled


def check_roles(entry: Entry) -> None:
    tensors = {**entry.inputs, **entry.outputs}
    if entry.roles.keys() != tensors.keys():
        raise ValueError(f"{entry.id} has not a role for each tensor")
    for name, role in entry.roles.items():
        if problem := next(_own_faults(entry, name, role, tensors[name]), None):
            raise ValueError(f"{name} of {entry.id} {problem}")
    for name, role in entry.roles.items():
        if role.over and len(_extents(role, entry.roles, tensors)) != 1:
            axes = " and ".join(role.over)
            raise ValueError(f"{name} of {entry.id} is over {axes}, which has no single size")
    is_ragged = any(role.kind == "offsets" for role in entry.roles.values())
    divided = {role.over[0] for role in entry.roles.values() if role.kind == "offsets"}
    counts = {
        tensors[name].shape[role.batch] - (role.kind == "offsets")
        for name, role in entry.roles.items()
        if role.batch is not None and not (is_ragged and role.batch_noun in divided)
    }
    if len(counts) > 1:
        raise ValueError(f"{entry.id} has batch axes of unequal lengths")


def _own_faults(entry: Entry, name: str, role: Role, layout: Layout) -> Iterator[str]:
    rank, points = len(layout.shape), role.kind in ("index", "offsets")
    if role.kind not in get_args(RoleKind):
        yield f"has an unknown role, {role.kind!r}"
    if len(role.axes) not in (0, rank) or not all(isinstance(noun, str) for noun in role.axes):
        yield "has not a noun for each axis"
    if role.batch is not None and (type(role.batch) is not int or role.batch not in range(rank)):
        yield f"has no axis {role.batch!r} to be its batch axis"
    if role.kind == "weight" and (role.batch is not None or name in entry.outputs):
        yield "is a weight, which is no output and has no batch axis"
    if (role.kind == "state") != (name in entry.inputs and name in entry.outputs):
        yield "must be state if it is both an input and an output, and only then"
    if role.kind == "state" and entry.inputs[name] != entry.outputs[name]:
        yield "is state, but changes its type, shape or tile"
    if points != bool(role.over):
        yield "must be over some axis if it is an index or offsets, and only then"
    if points and type_of(layout.dtype).kind != "integer":
        yield "must hold integers"
    if role.kind == "offsets" and (rank, len(role.over), name in entry.inputs) != (1, 1, True):
        yield "must be an input of one axis, which divides one other"


def check_values(entry: Entry, inputs: Mapping[str, Tiled]) -> None:
    """Indices and offsets must stay inside the axes that they are over."""
    for name, tiled in inputs.items():
        role = entry.roles[name]
        if not role.over:
            continue
        (extent,) = _extents(role, entry.roles, {**entry.inputs, **entry.outputs})
        if role.kind == "index" and (tiled.tile >= extent).any():
            raise ValueError(f"{name} of {entry.id} points past the last of {extent:,} places")
        if role.kind == "offsets":
            steps = np.diff(tiled.whole().astype(np.int64), prepend=0, append=extent)
            if not tiled.shape[0] or (steps < 0).any():
                raise ValueError(f"{name} of {entry.id} does not ascend within 0 to {extent:,}")


def _extents(role: Role, roles: Mapping[str, Role], tensors: Mapping[str, Layout]) -> set[int]:
    """The number of places in the axes `role.over`, by each tensor that has them."""
    return {
        math.prod(tensors[name].shape[axis] for axis in places)
        for name, other in roles.items()
        if other is not role and (places := other.places(role.over))
    }
