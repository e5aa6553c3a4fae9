"""The layouts of RoPE's tensors and tables, for engines that take one of them."""

from collections.abc import Callable

import torch
from torch import Tensor

import kernelgate


def laid_out(x: Tensor, given: str, wanted: str) -> Tensor:
    return torch.einsum(f"{given}->{wanted}", x)


def each_turned(
    turn: Callable[[Tensor], Tensor], q: Tensor, k: Tensor, layout: str, own: str = "BSND"
) -> dict[str, Tensor]:
    """For an entry point that turns one tensor, in its `own` layout."""
    q_out, k_out = (laid_out(turn(laid_out(x, layout, own)), own, layout) for x in (q, k))
    return {"q_out": q_out, "k_out": k_out}


def by_pair(*tables: Tensor) -> list[Tensor]:
    """One column for each pair, where the operation's tables have two."""
    return kernelgate.untimed(
        lambda: [table[..., : table.shape[-1] // 2].contiguous() for table in tables]
    )
