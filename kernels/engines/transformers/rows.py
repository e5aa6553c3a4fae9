"""The RMSNorm modules of Llama and Gemma, and the softmax of eager attention."""

from typing import Any

import torch
from torch import Tensor

import kernelgate

from ..torch.rows import add_then
from . import TRANSFORMERS
from ._models import of_model


def _module(model: str, name: str, weight: Tensor, eps: float) -> dict[str, Any]:
    norm = TRANSFORMERS.call(of_model(model, name), len(weight), eps)
    norm.weight = torch.nn.Parameter(weight, requires_grad=False)
    return {"norm": norm}


@kernelgate.kernel(
    "rmsnorm",
    arrays="torch",
    prepare=lambda weight, eps: _module("llama", "LlamaRMSNorm", weight, eps),
)
def llama(x: Tensor, norm: Any, residual: Tensor | None = None) -> dict[str, Tensor]:
    return add_then(norm, x, residual)


@kernelgate.kernel(
    "rmsnorm",
    arrays="torch",
    takes=lambda weight_offset: weight_offset == 1,
    prepare=lambda weight, eps, weight_offset: _module("gemma", "GemmaRMSNorm", weight, eps),
)
def gemma(
    x: Tensor, norm: Any, residual: Tensor | None = None, weight_dtype: str | None = None
) -> dict[str, Tensor]:
    return add_then(norm, x, residual)


@kernelgate.kernel("softmax", arrays="torch", profile="half")
def eager_softmax(x: Tensor, *, scale: float = 1.0) -> Tensor:
    """Eager attention scales its scores in their own type."""
    return torch.softmax(x * scale, dim=-1, dtype=torch.float32).to(x.dtype)
