"""A gated MLP's activation, and experts as two calls of `grouped_mm` around it."""

import torch
from torch import Tensor
from torch.nn import functional

import kernelgate

from .._domains import is_plain, takes_plain_experts
from .._engine import require
from .steps import activate


@kernelgate.kernel("glu", arrays="torch", takes=is_plain)
def glu(gate: Tensor, up: Tensor, kind: str) -> Tensor:
    return (functional.silu(gate) if kind == "silu" else activate(gate, kind)) * up


def has_aligned_rows(*weights: Tensor) -> bool:
    aligned = all(w.shape[2] * w.itemsize % 16 == 0 for w in weights)
    return require(aligned, "a grouped product has rows of 16 bytes")


def _takes(
    x: Tensor,
    w1: Tensor,
    w2: Tensor,
    ids: Tensor,
    b1: Tensor | None,
    b2: Tensor | None,
    limit: float | None,
    alpha: float,
    beta: float,
) -> bool:
    takes_plain_experts(x, w1, ids, b1, b2)
    return is_plain(limit, alpha, beta) and has_aligned_rows(w1, w2)


@kernelgate.kernel("moe", arrays="torch", profile="half", takes=_takes)
def grouped_mm(x: Tensor, w1: Tensor, w2: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    experts, order = ids.flatten().sort(stable=True)
    every = torch.arange(len(w1), dtype=ids.dtype, device=ids.device)
    ends = torch.searchsorted(experts, every, right=True, out_int32=True)
    gate, up = functional.grouped_mm(x[order // ids.shape[1]], w1.mT, offs=ends).chunk(2, 1)
    outs = functional.grouped_mm(glu(gate, up, "silu"), w2.mT, offs=ends)
    by_token = outs[order.argsort()].unflatten(0, ids.shape)
    return (by_token * weights[..., None]).sum(1).to(x.dtype)
