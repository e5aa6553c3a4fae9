"""RoPE through transformers: Llama's tables, with GPT-NeoX's and GLM's rotations."""

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

import kernelgate

from .._rope import laid_out
from . import TRANSFORMERS
from ._models import of_model

_MODELS = {"half": "gpt_neox", "interleaved": "glm"}


@kernelgate.kernel("rope_apply", arrays="torch", profile="half")
def rope_apply(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *, mode: str = "half", layout: str = "BSND"
) -> dict[str, Tensor]:
    """Each step rounds to the tables' type. Tables of [B, S, rotary_dim] work too."""
    heads_first = (laid_out(x, layout, "BNSD") for x in (q, k))
    apply = of_model(_MODELS[mode], "apply_rotary_pos_emb")
    turned = TRANSFORMERS.call(apply, *heads_first, cos, sin, unsqueeze_dim=-3)
    q_out, k_out = (laid_out(x, "BNSD", layout).to(q.dtype) for x in turned)
    return {"q_out": q_out, "k_out": k_out}


@kernelgate.kernel("rope_apply", arrays="torch", profile="f32")
def rope_apply_in_float32(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *, mode: str = "half", layout: str = "BSND"
) -> dict[str, Tensor]:
    return rope_apply(q, k, cos.float(), sin.float(), mode=mode, layout=layout)


@cache
def _embedding(device: torch.device, rotary_dim: int, **parameters: Any) -> Any:
    context = parameters.get("factor", 1) * parameters.get("original_max_position_embeddings", 1)
    config = TRANSFORMERS.find(":LlamaConfig")(
        head_dim=rotary_dim, max_position_embeddings=int(context), rope_parameters=parameters
    )
    return of_model("llama", "LlamaRotaryEmbedding")(config).to(device)


@kernelgate.kernel("rope", arrays="torch", profile="half")
def rope(
    q: Tensor,
    k: Tensor,
    positions: Tensor,
    *,
    theta: float,
    mode: str = "half",
    layout: str = "BSND",
    rotary_dim: int | None = None,
    scaling: dict[str, Any] | None = None,
) -> dict[str, Tensor]:
    embedding = partial(_embedding, q.device, rotary_dim or q.shape[-1], rope_theta=theta)
    cos, sin = embedding(**scaling or {"rope_type": "default"})(q, positions)
    return rope_apply(q, k, cos, sin, mode=mode, layout=layout)


@kernelgate.kernel("rope", arrays="torch", profile="f32")
def rope_in_float32(q: Tensor, k: Tensor, **others: Any) -> dict[str, Tensor]:
    return {name: out.to(q.dtype) for name, out in rope(q.float(), k.float(), **others).items()}
