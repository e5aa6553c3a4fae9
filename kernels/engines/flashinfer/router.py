"""DeepSeek-V3's router."""

from torch import Tensor

import kernelgate

from .._engine import require
from . import call


def _takes(
    logits: Tensor, k: int, scoring: str, renormalize: bool, groups: int, top_groups: int
) -> bool:
    require(scoring == "sigmoid" and renormalize, "it renormalises sigmoids")
    require(k <= min(8, groups * top_groups), "k is at most 8, and at most groups · top_groups")
    size = logits.shape[1] // groups
    if groups == 1:
        return require(size <= 384, "there are at most 384 experts")
    require(groups <= 32, "there are at most 32 groups")
    require(logits.shape[1] <= 256, "groups hold at most 256 experts")  # invokeNoAuxTc checks it
    return require(2 <= size <= 32 and k <= size * top_groups <= 128, "the sizes of its groups")


@kernelgate.kernel("router", arrays="torch", profile="fast", takes=_takes)
def fused_topk_deepseek(
    logits: Tensor,
    bias: Tensor,
    ids: Tensor,
    weights: Tensor,
    k: int,
    scoring: str = "softmax",
    scale: float = 1.0,
    groups: int = 1,
    top_groups: int = 1,
) -> None:
    """Its weights have the logits' type."""
    entry = "fused_moe.fused_routing_dsv3:fused_topk_deepseek"
    call(entry, kernelgate.untimed(logits.float), bias, groups, top_groups, k, scale, weights, ids)
