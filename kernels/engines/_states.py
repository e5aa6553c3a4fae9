"""For recurrences that take a state for each sequence, where the operation has a pool."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ._engine import require


def states_by_sequence(offsets: Tensor, slots: Tensor) -> dict[str, Any]:
    """A plan. Empty sequences are left out, and padding starts from slot 0 and is not put back."""
    filled = offsets.diff() > 0
    slots = slots[filled].long()
    real = (slots >= 0).nonzero()[:, 0]
    return {
        "cu_seqlens": offsets.unique_consecutive().long(),
        "sources": slots.clamp(min=0),
        "real": real,
        "targets": slots[real],
    }


def in_chunks(find_indices: Callable[[Tensor, int], Tensor]) -> Callable[..., dict[str, Any]]:
    """That plan, with the engine's table of chunks of 64, which it makes on the host."""

    def plan(offsets: Tensor, slots: Tensor) -> dict[str, Any]:
        planned = states_by_sequence(offsets, slots)
        return planned | {"chunk_indices": find_indices(planned["cu_seqlens"], 64)}

    return plan


def is_decode(offsets: Tensor) -> bool:
    return require((offsets.diff() == 1).all(), "each sequence has one token")
