"""The small steps that have an operator of their own, and the cast to fp8."""

import torch
from torch import Tensor
from torch.nn import functional

import kernelgate

from .._engine import require


@kernelgate.kernel("layer_norm", arrays="torch")
def layer_norm(x: Tensor, weight: Tensor, eps: float, bias: Tensor | None = None) -> Tensor:
    return functional.layer_norm(x, weight.shape, weight, bias, eps)


@kernelgate.kernel("sigmoid_gate", arrays="torch")
@kernelgate.kernel("row_gate", arrays="torch")
def sigmoid_glu(x: Tensor, gate: Tensor) -> Tensor:
    return functional.glu(kernelgate.untimed(lambda: torch.cat([x, gate.expand_as(x)], 1)))


@kernelgate.kernel("activate", arrays="torch")
def activate(x: Tensor, kind: str) -> Tensor:
    if kind == "relu2":
        return x.relu().square()
    return functional.gelu(x, approximate="tanh" if kind == "gelu_tanh" else "none")


@kernelgate.kernel("multiply", arrays="torch")
def mul(x: Tensor, factor: float) -> Tensor:
    return torch.mul(x, factor)


def _cast_takes(x: Tensor) -> bool:
    saturates = torch.__version__ >= "2.13"
    return require(saturates or not (x.abs() > 464).any(), "this version does not saturate")


@kernelgate.kernel("cast_e4m3", arrays="torch", takes=_cast_takes)
def to_e4m3(x: Tensor) -> Tensor:
    return x.to(torch.float8_e4m3fn)
