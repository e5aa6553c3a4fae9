"""The plain formulas of small operations, as torch.compile fuses them: --impl torch:compiled

Each shape is compiled anew, which takes a second or two.
"""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import kernelgate

from .._engine import require

Formula = Callable[..., Any]

# Each case gets code for its own shape, and none falls back to eager.
torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 1 << 16


def compiled(op: str, **promises: Any) -> Callable[[Formula], Formula]:
    def declare(formula: Formula) -> Formula:
        fused = wraps(formula)(partial(torch.compile(formula, fullgraph=True, dynamic=False)))
        return kernelgate.kernel(op, arrays="torch", **promises)(fused)

    return declare


def _activated(x: Tensor, kind: str) -> Tensor:
    if kind == "silu":
        return functional.silu(x)
    if kind == "relu2":
        return x.relu().square()
    return functional.gelu(x, approximate="tanh" if kind == "gelu_tanh" else "none")


def _normed(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return functional.rms_norm(x.float(), weight.shape, weight.float(), eps)


@compiled("glu")
def glu(gate: Tensor, up: Tensor, kind: str) -> Tensor:
    return (_activated(gate.float(), kind) * up).to(gate.dtype)


@compiled("activate")
def activate(x: Tensor, kind: str) -> Tensor:
    return _activated(x.float(), kind).to(x.dtype)


@compiled("sigmoid_gate")
def sigmoid_gate(x: Tensor, gate: Tensor) -> Tensor:
    return (x * gate.float().sigmoid()).to(x.dtype)


@compiled("rmsnorm")
def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _normed(x, weight, eps).to(x.dtype)


@compiled("gated_rmsnorm")
def gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    return (_normed(x, weight, eps) * functional.silu(gate.float())).to(x.dtype)


@compiled("layer_norm")
def layer_norm(x: Tensor, weight: Tensor, eps: float, bias: Tensor | None = None) -> Tensor:
    return functional.layer_norm(x, weight.shape, weight, bias, eps)


@compiled("softmax")
def softmax(x: Tensor) -> Tensor:
    return x.softmax(-1)


@compiled("rope_apply", takes=lambda q, cos: require(q.shape[3] == cos.shape[-1], "all of D turns"))
def rotate_half(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> dict[str, Tensor]:
    def turned(x: Tensor) -> Tensor:
        first, second = x.float().chunk(2, -1)
        swapped = torch.cat((-second, first), -1)
        return (x.float() * cos.unsqueeze(-2) + swapped * sin.unsqueeze(-2)).to(x.dtype)

    return {"q_out": turned(q), "k_out": turned(k)}


@compiled("scaled_quant", takes=lambda format: require(format == "e4m3", "it writes e4m3"))
def quantize(x: Tensor, format: str, group: int) -> dict[str, Tensor]:
    groups = x.float().unflatten(1, (-1, group))
    scale = groups.abs().amax(2, keepdim=True) / 448
    codes = (groups / scale.where(scale > 0, 1)).clamp(-448, 448)
    return {"a": codes.flatten(1).to(torch.float8_e4m3fn), "scale": scale[..., 0]}
