"""PyTorch's quickest forms of the small operations, each eager and under torch.compile.

gate bench vectors --impl cuda --impl peers/torch_speed.py

They take only the options of the timed cases.
`--impl torch` and `--impl transformers` cover the rest.
"""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor

import kernelgate

# Each case gets code for its own shape, and none falls back to eager.
torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 1 << 16


def topk(
    logits: Tensor,
    *,
    k: int,
    bias: Tensor | None = None,
    scoring: str = "softmax",
    scale: float = 1.0,
    groups: int = 1,
    top_groups: int = 1,
) -> dict[str, Tensor]:
    scores = logits.softmax(1, torch.float32) if scoring == "softmax" else logits.float().sigmoid()
    keys = scores if bias is None else scores + bias
    if groups > 1:
        grouped = keys.unflatten(1, (groups, -1))
        best = grouped.topk(2).values.sum(2).topk(top_groups, sorted=False).indices
        shut = torch.ones_like(grouped[..., 0], dtype=torch.bool).scatter_(1, best, False)
        keys = grouped.masked_fill(shut[..., None], -torch.inf).flatten(1)
    chosen, ids = keys.topk(k, sorted=False)
    if bias is not None:
        chosen = scores.gather(1, ids)
    weights = chosen / chosen.sum(1, True).clamp(min=2**-14)
    return {"ids": ids.int(), "weights": weights if scale == 1 else weights * scale}


def rmsnorm(x: Tensor, weight: Tensor, *, eps: float) -> Tensor:
    return torch.nn.functional.rms_norm(x, weight.shape, weight, eps)


def softmax(x: Tensor) -> Tensor:
    return x.softmax(-1)


def rope_apply(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> dict[str, Tensor]:
    """As in Llama: each step rounds to the tables' type."""

    def turned(x: Tensor) -> Tensor:
        head, rest = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
        first, second = head.chunk(2, -1)
        head = head * cos.unsqueeze(-2) + torch.cat((-second, first), -1) * sin.unsqueeze(-2)
        return torch.cat((head.to(x.dtype), rest), -1) if rest.numel() else head.to(x.dtype)

    return {"q_out": turned(q), "k_out": turned(k)}


def rope(q: Tensor, k: Tensor, positions: Tensor, *, theta: float) -> dict[str, Tensor]:
    width = q.shape[-1]
    angles = positions[..., None] / theta ** (torch.arange(0, width, 2, device=q.device) / width)
    angles = torch.cat((angles, angles), -1)
    return rope_apply(q, k, angles.cos().to(q.dtype), angles.sin().to(q.dtype))


def eager_and_compiled(op: str, profile: str, function: Callable[..., Any]) -> None:
    compiled = torch.compile(function, fullgraph=True, dynamic=False)
    for name, form in ("eager", function), ("compiled", compiled):
        named = wraps(function)(partial(form))
        named.__name__ = name
        kernelgate.kernel(op, arrays="torch", profile=profile)(named)


eager_and_compiled("router", "unordered", topk)
eager_and_compiled("rmsnorm", "f32", rmsnorm)
eager_and_compiled("softmax", "f32", softmax)
eager_and_compiled("rope_apply", "half", rope_apply)
eager_and_compiled("rope", "half", rope)
