"""vLLM's routers in CUDA: `grouped_topk`, `topk_softmax` and `topk_sigmoid`."""

import torch
from torch import Tensor

import kernelgate

from .._engine import require
from . import VLLM

_ROUTERS = "model_executor.layers.fused_moe.router"


def _declare_grouped(name: str, profile: str, dtype: torch.dtype) -> None:
    def takes(logits: Tensor, k: int, groups: int, top_groups: int) -> bool:
        require(logits.dtype == dtype, "its other kernel has logits of this type")
        require(groups <= 32 and k <= 32, "it has at most 32 groups and 32 ids")
        size = logits.shape[1] // groups
        return require(size >= 2 and k <= size * top_groups, "the best groups hold k experts")

    def grouped_topk(
        logits: Tensor,
        bias: Tensor,
        k: int,
        scoring: str = "softmax",
        renormalize: bool = True,
        scale: float = 1.0,
        groups: int = 1,
        top_groups: int = 1,
    ) -> dict[str, Tensor]:
        weights, ids = VLLM.call(
            f"{_ROUTERS}.grouped_topk_router:fused_grouped_topk",
            *(logits, logits, k, renormalize, bias, groups, top_groups, scoring, scale),
        )
        return {"ids": ids, "weights": weights}

    grouped_topk.__name__ = name
    kernelgate.kernel("router", arrays="torch", profile=profile, takes=takes)(grouped_topk)


_declare_grouped("grouped_topk", "fast", torch.float32)
_declare_grouped("grouped_topk_bf16", "bf16", torch.bfloat16)


@kernelgate.kernel(
    "router",
    arrays="torch",
    profile="unclamped",
    takes=lambda groups: require(groups == 1, "it has no groups"),
)
def topk_softmax(
    logits: Tensor,
    k: int,
    bias: Tensor | None = None,
    scoring: str = "softmax",
    renormalize: bool = True,
    scale: float = 1.0,
) -> dict[str, Tensor]:
    """And `topk_sigmoid`."""
    entry = f"{_ROUTERS}.fused_topk_bias_router:fused_topk_bias"
    arguments = logits, logits, scoring, bias, k, renormalize
    weights, ids = VLLM.call(entry, *arguments, routed_scaling_factor=scale)
    return {"ids": ids, "weights": weights}
