"""The RMSNorm modules of Llama and Gemma, and the softmax of eager attention."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import kernelgate

from ..torch.rows import add_then
from ._models import of_model


def norm_module(model: str, name: str) -> Callable[..., dict[str, Any]]:
    """A `prepare` that gives the kernel a model's norm, with the case's weight."""

    def prepare(weight: Tensor, eps: float) -> dict[str, Any]:
        norm = of_model(model, name)(len(weight), eps)
        norm.weight = torch.nn.Parameter(weight, requires_grad=False)
        return {"norm": norm}

    return prepare


@kernelgate.kernel("rmsnorm", arrays="torch", prepare=norm_module("llama", "LlamaRMSNorm"))
def llama(x: Tensor, norm: Any, residual: Tensor | None = None) -> dict[str, Tensor]:
    return add_then(norm, x, residual)


@kernelgate.kernel(
    "rmsnorm",
    arrays="torch",
    takes=lambda weight_offset: weight_offset == 1,
    prepare=norm_module("gemma", "GemmaRMSNorm"),
)
def gemma(
    x: Tensor,
    norm: Any,
    weight_offset: float,
    residual: Tensor | None = None,
    weight_dtype: str | None = None,
) -> dict[str, Tensor]:
    return add_then(norm, x, residual)


@kernelgate.kernel("softmax", arrays="torch", profile="half")
def eager_softmax(x: Tensor, *, scale: float = 1.0) -> Tensor:
    """Eager attention scales its scores in their own type."""
    return torch.softmax(x * scale, dim=-1, dtype=torch.float32).to(x.dtype)
