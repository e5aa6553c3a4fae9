"""The logits processors of `generate`, in its order, and its draw."""

import torch
from torch import Tensor

import kernelgate

from .._engine import OnReading
from .._sampling import has_a_token, ids_or_greedy, probs_or_greedy
from ..torch.sampling import drawn
from . import TRANSFORMERS


def _filtered(logits: Tensor, *settings: Tensor) -> Tensor:
    """A processor has one setting, so rows that share theirs go together."""
    scores = logits.to(torch.float32, copy=True)
    by_row = torch.stack([setting.cpu().double() for setting in settings], 1)
    distinct, kind_of_row = by_row.unique(dim=0, return_inverse=True)
    for kind, (temperature, top_k, top_p, min_p) in enumerate(distinct.tolist()):
        rows = (kind_of_row == kind).to(scores.device)
        steps = {"Temperature": temperature, "TopK": int(top_k), "TopP": top_p, "MinP": min_p}
        off = {"Temperature": (0, 1), "TopK": (0,), "TopP": (1,), "MinP": (0,)}
        for name, value in steps.items():
            if value not in off[name]:
                scores[rows] = TRANSFORMERS.call(f":{name}LogitsWarper", value)(None, scores[rows])
    return scores.softmax(1)


@kernelgate.kernel("filter_logits", arrays="torch")
def processors(
    logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor
) -> OnReading:
    return probs_or_greedy(_filtered(logits, temperature, top_k, top_p, min_p), logits, temperature)


@kernelgate.kernel("sample", arrays="torch", takes=has_a_token)
def multinomial(
    logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor, seed: int
) -> OnReading:
    probs = _filtered(logits, temperature, top_k, top_p, min_p)
    return ids_or_greedy(drawn(probs, seed), logits, temperature)
