"""The small steps that are a module of their own. The others are lines within a `forward`."""

from typing import Any

import torch
from torch import Tensor

import kernelgate

from .._engine import require
from . import TRANSFORMERS
from ._models import holding, of_model
from .rows import norm_module

_ACTIVATIONS = {"gelu_tanh": "gelu_pytorch_tanh"}


def activation(kind: str) -> Any:
    known, name = TRANSFORMERS.find("activations:ACT2FN"), _ACTIVATIONS.get(kind, kind)
    TRANSFORMERS.require_names("ACT2FN", known, [name])
    return known[name]


@kernelgate.kernel(
    "layer_norm",
    arrays="torch",
    takes=lambda bias: require(bias is None, "it has no bias"),
    prepare=norm_module("cohere", "CohereLayerNorm"),
)
def cohere(x: Tensor, norm: Any) -> Tensor:
    return norm(x)


@kernelgate.kernel(
    "gated_rmsnorm", arrays="torch", prepare=norm_module("qwen3_next", "Qwen3NextRMSNormGated")
)
def qwen3_next(x: Tensor, gate: Tensor, norm: Any) -> Tensor:
    return norm(x, gate)


@kernelgate.kernel("activate", arrays="torch")
def act2fn(x: Tensor, kind: str) -> Tensor:
    return activation(kind)(x)


def _embedding_takes(x: Tensor, factor: float) -> bool:
    is_kept = torch.tensor(factor).to(x.dtype) == torch.tensor(factor)
    return require(is_kept, "Gemma rounds its factor to x's type, on purpose")


@kernelgate.kernel("multiply", arrays="torch", takes=_embedding_takes)
def scaled_embedding(x: Tensor, factor: float) -> Tensor:
    embedding = of_model("gemma3", "Gemma3TextScaledWordEmbedding")(*x.shape, None, factor)
    return holding(embedding, weight=x).to(x.device)(torch.arange(len(x), device=x.device))
