"""`topk`, `softmax` and `multinomial`. PyTorch has no top-p and no min-p."""

import torch
from torch import Tensor

import kernelgate

from .._engine import OnReading, require
from .._sampling import divisor, has_a_token, kept_by_top_k, probs_or_greedy


def _filters(top_p: Tensor, min_p: Tensor) -> bool:
    return require((top_p == 1).all() and not min_p.any(), "it has no top-p and no min-p")


def _planned(logits: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor) -> dict[str, Tensor]:
    """[B, the largest k]: the ranks past a row's own k."""
    counts = kept_by_top_k(top_k, logits)
    return {"is_cut": torch.arange(int(counts.max()), device=counts.device) >= counts[:, None]}


@kernelgate.kernel("filter_logits", arrays="torch", takes=_filters, plan=_planned)
def topk_softmax(logits: Tensor, temperature: Tensor, is_cut: Tensor) -> OnReading:
    kept, ids = logits.float().topk(is_cut.shape[1])
    shares = torch.softmax(kept.masked_fill(is_cut, -torch.inf) / divisor(temperature)[:, None], 1)
    return probs_or_greedy(
        kept.new_zeros(logits.shape).scatter_(1, ids, shares), logits, temperature
    )


@kernelgate.kernel(
    "sample",
    arrays="torch",
    takes=lambda logits, top_p, min_p: _filters(top_p, min_p) and has_a_token(logits),
    plan=_planned,
)
def multinomial(logits: Tensor, temperature: Tensor, is_cut: Tensor, seed: int) -> Tensor:
    return drawn(topk_softmax(logits, temperature, is_cut)["probs"], seed)


def drawn(probs: Tensor, seed: int) -> Tensor:
    generator = torch.Generator(probs.device).manual_seed(seed)
    return probs.multinomial(1, generator=generator)[:, 0].int()
