"""What every sampler leaves to its caller: rows of temperature 0, and settings that mean "off"."""

import torch
from torch import Tensor

from ._engine import require


def has_a_token(logits: Tensor) -> bool:
    return require(logits.amax(1).isfinite().all(), "no row has a NaN, or is all masked")


def kept_by_top_k(top_k: Tensor, logits: Tensor) -> Tensor:
    return top_k.where(top_k > 0, logits.shape[1]).clamp(max=logits.shape[1])


def kept_by_top_p(top_p: Tensor) -> Tensor:
    """Engines want it above 0. The largest token alone has more mass than this."""
    return top_p.clamp(min=2**-30)


def divisor(temperature: Tensor) -> Tensor:
    return temperature.where(temperature > 0, 1)


def ids_or_greedy(ids: Tensor, logits: Tensor, temperature: Tensor) -> Tensor:
    return ids.where(temperature > 0, logits.argmax(1)).int()


def probs_or_greedy(probs: Tensor, logits: Tensor, temperature: Tensor) -> Tensor:
    greedy = torch.zeros_like(probs).scatter_(1, logits.argmax(1, keepdim=True), 1)
    return probs.where(temperature[:, None] > 0, greedy)
