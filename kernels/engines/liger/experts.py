"""SwiGLU and GEGLU, and the fused experts."""

from torch import Tensor

import kernelgate

from .._domains import is_plain, takes_plain_experts
from .._engine import require
from . import LIGER
from .rows import fits_a_block

_FUNCTIONS = {"silu": "ops:LigerSiLUMulFunction", "gelu_tanh": "ops:LigerGELUMulFunction"}


def _glu_takes(gate: Tensor, kind: str, limit: float | None, alpha: float, beta: float) -> bool:
    require(kind in _FUNCTIONS, "it has SwiGLU, and GEGLU by tanh")
    return is_plain(limit, alpha, beta) and fits_a_block(gate)


@kernelgate.kernel("glu", arrays="torch", takes=_glu_takes)
def glu(gate: Tensor, up: Tensor, kind: str) -> Tensor:
    return LIGER.find(_FUNCTIONS[kind]).apply(gate, up)


def _experts_take(
    x: Tensor,
    w1: Tensor,
    ids: Tensor,
    b1: Tensor | None,
    b2: Tensor | None,
    limit: float | None,
    alpha: float,
    beta: float,
) -> bool:
    require(x.itemsize == 2, "in float32 its products are TF32")
    return is_plain(limit, alpha, beta) and takes_plain_experts(x, w1, ids, b1, b2)


@kernelgate.kernel("moe", arrays="torch", takes=_experts_take)
def fused_moe(x: Tensor, w1: Tensor, w2: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    return LIGER.call("ops:LigerFusedMoEFunction.apply", x, w1, w2, ids, weights)
