"""The router modules of Qwen3-MoE, DeepSeek-V3 and ERNIE 4.5."""

from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

import kernelgate

from ._models import of_model


@kernelgate.kernel("router", arrays="torch", profile="unordered")
def router_module(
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
            module = owner = of_model("deepseek_v3", "DeepseekV3TopkRouter")(config)
        elif groups == 1 and bias is None:
            module = owner = of_model("qwen3_moe", "Qwen3MoeTopKRouter")(config)
        elif groups == 1 and renormalize:
            module = of_model("ernie4_5_moe", "Ernie4_5_MoeTopKRouter")(config)
            owner = module.moe_statics
        else:
            raise kernelgate.Unsupported("no model routes by softmax with these options")
    if bias is not None:
        owner.e_score_correction_bias.copy_(bias)
    # Each module begins with its own projection, whose result the case supplies.
    with patch("torch.nn.functional.linear", lambda *_: logits.float()):
        _, weights, ids = module(logits.new_empty(tokens, 1, dtype=torch.float32))
    return {"ids": ids.int(), "weights": weights * scale}
