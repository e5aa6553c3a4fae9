"""The router in plain PyTorch, and in the router modules of transformers' models."""

from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3TopkRouter
from transformers.models.ernie4_5_moe.modeling_ernie4_5_moe import Ernie4_5_MoeTopKRouter
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeTopKRouter

import kernelgate


@kernelgate.kernel("router", arrays="torch", profile="ordered")
def stable_sort(logits: Tensor, *, k: int) -> dict[str, Tensor]:
    """torch.topk promises nothing about ties; a stable sort does."""
    scores, ids = logits.float().softmax(1).sort(dim=1, descending=True, stable=True)
    chosen = scores[:, :k]
    return {"ids": ids[:, :k].int(), "weights": chosen / chosen.sum(1, True).clamp(min=2**-14)}


@kernelgate.kernel("router", arrays="torch", profile="unordered")
def transformers_module(
    logits: Tensor,
    *,
    k: int,
    bias: Tensor | None = None,
    scoring: str = "softmax",
    renormalize: bool = True,
    scale: float = 1.0,
    groups: int = 1,
    top_groups: int = 1,
) -> dict[str, Tensor]:
    tokens, experts = logits.shape
    config: Any = SimpleNamespace(
        hidden_size=1, num_experts=experts, num_local_experts=experts, n_routed_experts=experts,
        num_experts_per_tok=k, norm_topk_prob=renormalize, moe_norm_min=2**-14,
        routed_scaling_factor=1.0, n_group=groups, topk_group=top_groups,
    )  # fmt: skip
    with logits.device:
        if scoring == "sigmoid":
            module = owner = DeepseekV3TopkRouter(config)
        elif groups == 1 and bias is None:
            module = owner = Qwen3MoeTopKRouter(config)
        elif groups == 1 and renormalize:
            module = Ernie4_5_MoeTopKRouter(config)
            owner = module.moe_statics
        else:
            raise kernelgate.Unsupported("no model routes by softmax with these options")
    if bias is not None:
        owner.e_score_correction_bias.copy_(bias)
    # Each module begins with its own projection, whose result the case supplies.
    with patch("torch.nn.functional.linear", lambda *_: logits.float()):
        _, weights, ids = module(logits.new_empty(tokens, 1, dtype=torch.float32))
    return {"ids": ids.int(), "weights": weights * scale}
