"""The RMSNorm modules of Llama and Gemma, and the softmax of eager attention."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from torch import Tensor

import kernelgate

from ..torch.rows import add_then
from ._models import holding, of_model


def norm_module(model: str, name: str) -> Callable[..., dict[str, Any]]:
    """A `prepare` that gives the kernel a model's norm, with the case's weight."""

    def prepare(weight: Tensor, eps: float) -> dict[str, Any]:
        return {"norm": holding(of_model(model, name)(len(weight), eps), weight=weight)}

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
    """Llama's attention weights, for a query of 1 and keys of one channel. It scales its scores
    in their own type."""
    layer, keys = SimpleNamespace(num_key_value_groups=1, training=False), x[:, None, :, None]
    forward = of_model("llama", "eager_attention_forward")
    _, weights = forward(layer, x.new_ones(len(x), 1, 1, 1), keys, keys, None, scale)
    return weights[:, 0, 0]
