"""What every sampler leaves to its caller: rows of temperature 0, and settings that mean "off"."""

from typing import NamedTuple

import torch
from torch import Tensor

import kernelgate

from ._engine import OnReading, require


class Used(NamedTuple):
    """The filters that some row has. An engine's sampler knows that on the host."""

    top_k: bool
    top_p: bool
    min_p: bool
    top_p_in_each_row: bool


def used_filters(top_k: Tensor, top_p: Tensor, min_p: Tensor) -> dict[str, Used]:
    """A plan."""
    cuts = top_p < 1
    return {"used": Used(*map(bool, (top_k.any(), cuts.any(), min_p.any(), cuts.all())))}


def has_a_token(logits: Tensor) -> bool:
    return require(logits.amax(1).isfinite().all(), "no row has a NaN, or is all masked")


def kept_by_top_k(top_k: Tensor, logits: Tensor) -> Tensor:
    return kernelgate.untimed(
        lambda: top_k.where(top_k > 0, logits.shape[1]).clamp(max=logits.shape[1])
    )


def kept_by_top_p(top_p: Tensor) -> Tensor:
    """Engines want it above 0. The largest token alone has more mass than this."""
    return kernelgate.untimed(lambda: top_p.clamp(min=2**-30))


def divisor(temperature: Tensor) -> Tensor:
    return kernelgate.untimed(lambda: temperature.where(temperature > 0, 1))


def ids_or_greedy(ids: Tensor, logits: Tensor, temperature: Tensor) -> OnReading:
    greedy = kernelgate.untimed(lambda: (temperature > 0, logits.argmax(1)))
    return OnReading(ids=lambda: ids.where(*greedy).int())


def probs_or_greedy(probs: Tensor, logits: Tensor, temperature: Tensor) -> OnReading:
    is_drawn, best = kernelgate.untimed(
        lambda: (temperature[:, None] > 0, logits.argmax(1, keepdim=True))
    )
    return OnReading(
        probs=lambda: probs.where(is_drawn, torch.zeros_like(probs).scatter_(1, best, 1))
    )
