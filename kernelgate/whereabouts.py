"""Says which sequences a wrong output belongs to, and which pages or slots those use."""

from collections.abc import Iterator, Mapping

import numpy as np

from kernelgate.batch import Batch
from kernelgate.dtypes import type_of
from kernelgate.roles import Role
from kernelgate.rules import Finding
from kernelgate.terminal import count, plural
from kernelgate.tiled import Tiled

_MOST_LISTED = 8


def whereabouts(batch: Batch, inputs: Mapping[str, Tiled], worst: Finding) -> Iterator[str]:
    """Nothing for a plain batch of rows, where the index says it all."""
    name, role = worst.output, batch.roles[worst.output]
    if not (batch.offsets or batch.pools) or not len(worst.index) == len(role.axes) > 0:
        return
    index = dict(zip(role.axes, worst.index, strict=True))
    words, member = [f"{noun} {place}" for noun, place in index.items()], None
    if offsets := batch.divided.get(name):
        ends, axis = inputs[offsets].whole(), batch.axes[name]
        member = int(_owners(ends, worst.index[axis]))
        if 0 <= member < batch.size:
            rows = f"{worst.index[axis] - ends[member]} of its {ends[member + 1] - ends[member]:,}"
            words[axis] = f"sequence {member}, {role.axes[axis]} {rows}"
            yield from _wrong_sequences(ends, worst.wrong, axis)
    elif name in batch.axes:
        member = worst.index[batch.axes[name]]
    elif pointer := _pointer_to(batch, inputs, name, index):
        member, text = pointer
        words.append(text)
    yield f"the worst is at {', '.join(words)}"
    is_member = member is not None and 0 <= member < batch.size
    if member is not None and is_member and (facts := list(_facts(batch, inputs, member))):
        yield f"{batch.noun} {member} has {'; '.join(facts)}"


def _owners(ends: np.ndarray, rows: np.ndarray | int) -> np.ndarray:
    return np.asarray(np.searchsorted(ends, rows, side="right") - 1)


def _wrong_sequences(ends: np.ndarray, wrong: np.ndarray | None, axis: int) -> Iterator[str]:
    if wrong is not None and wrong.any() and len(ends) > 2:
        rows = np.flatnonzero(np.moveaxis(wrong, axis, 0).reshape(wrong.shape[axis], -1).any(1))
        owners = np.unique(_owners(ends, rows))
        yield f"wrong in {len(owners):,} of {len(ends) - 1:,} sequences: {_listed(owners)}"


def _pointer_to(
    batch: Batch, inputs: Mapping[str, Tiled], pool: str, index: Mapping[str, int]
) -> tuple[int | None, str] | None:
    """The member whose index points to this place of a state, and the words for that."""
    for name in (name for name, pools in batch.indices.items() if pool in pools):
        over = batch.roles[name].over
        if axes := batch.roles[pool].places(over):
            sizes = [batch.tensors[pool].shape[axis] for axis in axes]
            flat = np.ravel_multi_index([index[noun] for noun in over], sizes)
            if not len(found := np.argwhere(inputs[name].whole() == flat)):
                return None, f"to which no entry of {name} points"
            member = None if name in batch.divided else int(found[0][batch.axes[name]])
            return member, f"to which {name}[{','.join(map(str, found[0]))}] points"
    return None


def _facts(batch: Batch, inputs: Mapping[str, Tiled], member: int) -> Iterator[str]:
    """Its lengths, and its row of each small tensor of integers."""
    for name in (name for name in batch.axes if name in inputs and name not in batch.divided):
        role, tiled = batch.roles[name], inputs[name]
        if role.kind == "offsets":
            start, end = tiled.whole()[member : member + 2]
            yield count(int(end - start), role.over[0])
        elif _is_told(role, tiled):
            row = tiled.whole().take(member, batch.axes[name]).reshape(-1)
            noun = role.over[0] if role.over and len(tiled.shape) > 1 else ""
            what = noun and f"{plural(noun) if len(row) > 1 else noun} "
            yield f"{name}[{':,' * batch.axes[name]}{member}] = {what}{_listed(row)}"


def _is_told(role: Role, tiled: Tiled) -> bool:
    is_integer = type_of(tiled.tile.dtype).kind == "integer"
    return is_integer and (role.kind == "index" or len(tiled.shape) == 1)


def _listed(numbers: np.ndarray) -> str:
    shown = ", ".join(map(str, numbers[:_MOST_LISTED]))
    return shown + f" and {len(numbers) - _MOST_LISTED:,} more" * (len(numbers) > _MOST_LISTED)
