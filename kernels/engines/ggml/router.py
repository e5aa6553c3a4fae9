"""The router, node for node as in llama.cpp's build_moe_ffn, since back ends fuse that graph."""

import numpy as np

import kernelgate

from .._engine import require
from .graph import Node, fill, op, plus


def _in_best_groups(keys: Node, tokens: int, experts: int, groups: int, top_groups: int) -> Node:
    size = experts // groups
    grouped = op("reshape_3d", keys, size, groups, tokens)
    as_rows = op("reshape_4d", grouped, 1, size, groups, tokens)
    best_two = op("get_rows", as_rows, op("argsort_top_k", grouped, 2))
    sums = op("sum_rows", op("reshape_3d", best_two, 2, groups, tokens))
    best = op("argsort_top_k", op("reshape_2d", sums, groups, tokens), top_groups)
    kept = op("set_rows", op("fill", grouped, -np.inf), op("get_rows", grouped, best), best)
    return op("reshape_2d", kept, experts, tokens)


def _takes(logits: np.ndarray, groups: int) -> bool:
    return require(groups == 1 or logits.shape[1] >= 2 * groups, "a group has two experts")


@kernelgate.kernel("router", profile="unordered", takes=_takes)
def argsort_top_k(
    logits: np.ndarray,
    ids: np.ndarray,
    weights: np.ndarray,
    k: int,
    bias: np.ndarray | None = None,
    scoring: str = "softmax",
    renormalize: bool = True,
    scale: float = 1.0,
    groups: int = 1,
    top_groups: int = 1,
) -> None:
    tokens, experts = logits.shape
    scores = op("soft_max" if scoring == "softmax" else "sigmoid", logits)
    keys = plus(scores, bias)
    if groups > 1:
        keys = _in_best_groups(keys, tokens, experts, groups, top_groups)
    chosen = op("argsort_top_k", keys, k)
    shares = op("get_rows", op("reshape_3d", scores, 1, experts, tokens), chosen)
    if renormalize:
        shares = op("reshape_2d", shares, k, tokens)
        total = op("clamp", op("sum_rows", shares), 2.0**-14, np.inf)
        shares = op("reshape_3d", op("div", shares, total), 1, k, tokens)
    if scale != 1:
        shares = op("scale", shares, float(scale))
    fill((weights, shares), (ids, op("cont", chosen)))
