"""The PyTorch path of vLLM's `grouped_topk`."""

import inspect
from typing import Any
from unittest.mock import patch

from torch import Tensor

import kernelgate

from .._engine import require
from . import VLLM


def _takes(logits: Tensor, bias: Tensor | None, groups: int) -> bool:
    is_ranked = bias is None and groups == 1
    return require(is_ranked or logits.shape[1] >= 2 * groups, "a group has two experts")


@kernelgate.kernel("router", arrays="torch", profile="bf16", takes=_takes)
def native(
    logits: Tensor,
    k: int,
    bias: Tensor | None = None,
    scoring: str = "softmax",
    renormalize: bool = True,
    scale: float = 1.0,
    groups: int = 1,
    top_groups: int = 1,
) -> dict[str, Tensor]:
    if bias is None and groups > 1:  # without one it ranks a group by its best key, as in V2
        bias = logits.new_zeros(logits.shape[1]).float()
    route = VLLM.find("model_executor.layers.fused_moe.router.grouped_topk_router:grouped_topk")
    with patch.object(VLLM.find("envs"), "VLLM_USE_FUSED_MOE_GROUPED_TOPK", False):
        weights, ids = inspect.unwrap(route)(
            logits, logits, k, renormalize, groups, top_groups, scoring, scale, bias
        )
    return {"ids": ids, "weights": weights}


@kernelgate.kernel("router", arrays="torch", profile="unclamped", takes=_takes)
def native_in_float32(logits: Tensor, **others: Any) -> dict[str, Tensor]:
    return native(logits.float(), **others)
