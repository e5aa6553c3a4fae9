"""FlashInfer's norms, softmax and gated activations."""

import torch
from torch import Tensor

import kernelgate

from .._domains import has_16_bits, is_plain
from .._engine import require
from . import call


def _norm_takes(x: Tensor, weight: Tensor, weight_offset: float, out_dtype: str | None) -> bool:
    require(weight.dtype == x.dtype and not out_dtype, "it has one type")
    return require(weight_offset in (0, 1), "its offset is 0 or 1") and has_16_bits(x)


@kernelgate.kernel("rmsnorm", arrays="torch", takes=_norm_takes)
def rmsnorm(x: Tensor, weight: Tensor, y: Tensor, eps: float, weight_offset: float = 0.0) -> None:
    call("norm:gemma_rmsnorm" if weight_offset else "norm:rmsnorm", x, weight, eps, out=y)


@kernelgate.kernel(
    "rmsnorm",
    arrays="torch",
    takes=_norm_takes,
    only_in_place={"y": "x", "residual_out": "residual"},
)
def fused_add_rmsnorm(
    x: Tensor, weight: Tensor, residual: Tensor, eps: float, weight_offset: float = 0.0
) -> None:
    entry = "norm:gemma_fused_add_rmsnorm" if weight_offset else "norm:fused_add_rmsnorm"
    call(entry, x, residual, weight, eps)


def _in_float32(weight: Tensor, bias: Tensor | None = None) -> dict[str, Tensor]:
    shift = torch.zeros_like(weight) if bias is None else bias
    return {"gamma": weight.float(), "beta": shift.float()}


@kernelgate.kernel(
    "layer_norm",
    arrays="torch",
    takes=lambda x: require(x.dtype == torch.bfloat16, "it takes bf16"),
    prepare=_in_float32,
)
def layernorm(x: Tensor, gamma: Tensor, beta: Tensor, eps: float) -> Tensor:
    return call("norm:layernorm", x, gamma, beta, eps)


def _softmax_takes(x: Tensor, scale: float, out_dtype: str | None) -> bool:
    require(scale > 0, "its temperature is positive")
    return require(out_dtype == "f32" or (x.itemsize == 4 and not out_dtype), "it gives float32")


@kernelgate.kernel("softmax", arrays="torch", takes=_softmax_takes)
def softmax(x: Tensor, scale: float = 1.0, out_dtype: str | None = None) -> Tensor:
    return call("sampling:softmax", x, 1 / scale)


@kernelgate.kernel(
    "glu",
    arrays="torch",
    profile="fast",
    takes=lambda gate, limit, alpha, beta: is_plain(limit, alpha, beta) and has_16_bits(gate),
)
def act_and_mul(gate: Tensor, up: Tensor, y: Tensor, kind: str) -> None:
    call(f"activation:{kind}_and_mul", kernelgate.untimed(lambda: torch.cat([gate, up], 1)), out=y)
