"""The small steps that vLLM has a kernel for."""

import torch
from torch import Tensor

import kernelgate

from .._domains import fits_64_kib
from .._engine import OnReading, require
from . import VLLM

FLA_OPS = "third_party.flash_linear_attention.ops"


@kernelgate.kernel("layer_norm", arrays="torch", takes=fits_64_kib)
def layernorm_fn(x: Tensor, weight: Tensor, eps: float, bias: Tensor | None = None) -> Tensor:
    return VLLM.call(f"{FLA_OPS}.layernorm_guard:layernorm_fn", x, weight, bias, eps=eps)


@kernelgate.kernel("gated_rmsnorm", arrays="torch", takes=fits_64_kib)
def rmsnorm_fn(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    return VLLM.call(f"{FLA_OPS}.layernorm_guard:rmsnorm_fn", x, weight, None, gate, eps)


@kernelgate.kernel(
    "delta_gates",
    arrays="torch",
    takes=lambda a: require(a.shape[1] <= 256, "a program holds all heads of 64 tokens"),
)
def post_conv_gating(a: Tensor, b: Tensor, a_log: Tensor, dt_bias: Tensor) -> dict[str, Tensor]:
    g, beta = VLLM.call(f"{FLA_OPS}:fused_post_conv_gating", a, b, a_log, dt_bias)
    return {"g": g, "beta": beta}


def _activation_takes(x: Tensor, kind: str) -> bool:
    require(kind != "gelu", "its exact GELU is PyTorch's")
    return require(kind == "relu2" or x.itemsize == 4, "in 16 bits gelu_new rounds each step")


@kernelgate.kernel("activate", arrays="torch", takes=_activation_takes)
def activation(x: Tensor, y: Tensor, kind: str) -> None:
    VLLM.call(f"_custom_ops:torch.ops._C.{'relu_squared' if kind == 'relu2' else 'gelu_new'}", y, x)


@kernelgate.kernel("cap_logits", arrays="torch")
def soft_cap(x: Tensor, cap: float) -> OnReading:
    y = torch.empty_like(x, dtype=torch.float32)
    VLLM.call("_custom_ops:torch.ops._C.muse_spark_mul_tanh_soft_cap", y, x, 1.0, cap)
    return OnReading(y=lambda: y.to(x.dtype))
