"""The router modules of Qwen3-MoE, DeepSeek-V3, ERNIE 4.5, gpt-oss and Kolibri."""

from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

import kernelgate

from .._engine import require
from ._models import has_model, holding, of_model

_BIAS = "e_score_correction_bias"
_BIASES = {"gpt_oss": "bias", "ernie4_5_moe": f"moe_statics.{_BIAS}"}


def _routed(
    model: str,
    name: str,
    logits: Tensor,
    k: int,
    bias: Tensor | None = None,
    renormalize: bool = True,
    scale: float = 1.0,
    groups: int = 1,
    top_groups: int = 1,
) -> dict[str, Tensor]:
    tokens, experts = logits.shape
    config = SimpleNamespace(
        hidden_size=1, num_experts=experts, num_local_experts=experts, n_routed_experts=experts,
        num_experts_per_tok=k, norm_topk_prob=renormalize, moe_norm_min=2**-14,
        routed_scaling_factor=scale, n_group=groups, topk_group=top_groups,
    )  # fmt: skip
    with logits.device:
        module = of_model(model, name)(config)
    if bias is not None:
        holding(module, **{_BIASES.get(model, _BIAS): bias[None] if "ernie" in model else bias})

    def projected(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Each module begins with its own projection, whose product the case supplies."""
        return logits if bias is None else (logits + bias).to(logits.dtype)

    with patch("torch.nn.functional.linear", projected):
        _, weights, ids = module.requires_grad_(False)(logits.new_empty(tokens, 1))
    return {"ids": ids.int(), "weights": weights.float()}


def _takes(bias: Tensor | None, scoring: str, renormalize: bool, groups: int, scale: float) -> bool:
    by_softmax = groups == 1 and scale == 1 and (bias is None or renormalize)
    return require(scoring == "sigmoid" or by_softmax, "no model has softmax with these options")


@kernelgate.kernel("router", arrays="torch", profile="unclamped", takes=_takes)
def router_module(
    logits: Tensor, bias: Tensor | None = None, scoring: str = "softmax", **others: Any
) -> dict[str, Tensor]:
    model = "ernie4_5_moe", "Ernie4_5_MoeTopKRouter"
    if scoring == "sigmoid":
        model = "deepseek_v3", "DeepseekV3TopkRouter"
    elif bias is None:
        model = "qwen3_moe", "Qwen3MoeTopKRouter"
    return _routed(*model, logits.float(), bias=bias, **others)


def _gpt_oss_takes(scoring: str, renormalize: bool, groups: int, scale: float) -> bool:
    is_its_own = (scoring, renormalize, groups, scale) == ("softmax", True, 1, 1)
    return require(is_its_own, "it is a softmax over the k largest logits")


@kernelgate.kernel(
    "router",
    arrays="torch",
    profile="bf16",
    takes=lambda bias, scoring, renormalize, groups, scale: (
        require(bias is None, "its other kernel has a bias")
        and _gpt_oss_takes(scoring, renormalize, groups, scale)
    ),
)
def gpt_oss(logits: Tensor, scoring: str = "softmax", **others: Any) -> dict[str, Tensor]:
    return _routed("gpt_oss", "GptOssTopKRouter", logits, **others)


@kernelgate.kernel("router", arrays="torch", profile="logit_bias", takes=_gpt_oss_takes)
def gpt_oss_biased(
    logits: Tensor, bias: Tensor, scoring: str = "softmax", **others: Any
) -> dict[str, Tensor]:
    """Its bias is part of the projection."""
    return _routed("gpt_oss", "GptOssTopKRouter", logits.float(), bias=bias, **others)


def _kolibri_takes(scoring: str, groups: int, scale: float) -> bool:
    is_its_own = (scoring, groups, scale) == ("sigmoid", 1, 1)
    return require(is_its_own, "it has a sigmoid, and no groups or scale")


def kolibri(logits: Tensor, scoring: str = "softmax", **others: Any) -> dict[str, Tensor]:
    with torch.enable_grad():  # else its projection on a GPU is not `linear`
        return _routed("kolibri1", "Kolibri1TopKRouter", logits.float(), **others)


if has_model("kolibri1"):
    kernelgate.kernel("router", arrays="torch", profile="logit_keys", takes=_kolibri_takes)(kolibri)
