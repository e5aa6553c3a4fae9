"""PyTorch's RMSNorm and softmax, and the forms that Hugging Face's models use.

gate run vectors/rmsnorm.h5 vectors/softmax.h5 --impl peers/torch_rows.py
"""

from typing import Any

import torch
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import kernelgate

_TYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


def _module(kind: Any, weight: torch.Tensor, eps: float) -> dict[str, Any]:
    norm = kind(len(weight), eps)
    norm.weight = torch.nn.Parameter(weight, requires_grad=False)
    return {"norm": norm}


def llama_module(weight: torch.Tensor, *, eps: float) -> dict[str, Any]:
    return _module(LlamaRMSNorm, weight, eps)


def gemma_module(weight: torch.Tensor, *, eps: float, weight_offset: float) -> dict[str, Any]:
    if weight_offset != 1:
        raise kernelgate.Unsupported("Gemma's weight_offset is 1")
    return _module(GemmaRMSNorm, weight, eps)


def _add_then(norm: Any, x: torch.Tensor, residual: torch.Tensor | None) -> dict[str, torch.Tensor]:
    if residual is None:
        return {"y": norm(x)}
    total = x + residual
    return {"y": norm(total), "residual_out": total}


@kernelgate.kernel("rmsnorm", arrays="torch")
def rms_norm(
    x: torch.Tensor,
    weight: torch.Tensor,
    residual: torch.Tensor | None = None,
    *,
    eps: float,
    weight_offset: float = 0.0,
    weight_dtype: str | None = None,
    out_dtype: str | None = None,
) -> dict[str, torch.Tensor]:
    def norm(h: torch.Tensor) -> torch.Tensor:
        # PyTorch's takes one type, and no offset.
        common = torch.float32 if weight_offset or weight_dtype or out_dtype else x.dtype
        gain = weight.to(common) + weight_offset
        y = torch.nn.functional.rms_norm(h.to(common), weight.shape, gain, eps)
        return y.to(_TYPES.get(out_dtype, x.dtype))

    return _add_then(norm, x, residual)


@kernelgate.kernel("rmsnorm", arrays="torch", prepare=llama_module)
def llama(
    x: torch.Tensor, norm: Any, residual: torch.Tensor | None = None
) -> dict[str, torch.Tensor]:
    return _add_then(norm, x, residual)


@kernelgate.kernel("rmsnorm", arrays="torch", prepare=gemma_module)
def gemma(
    x: torch.Tensor,
    norm: Any,
    residual: torch.Tensor | None = None,
    weight_dtype: str | None = None,
) -> dict[str, torch.Tensor]:
    return _add_then(norm, x, residual)


@kernelgate.kernel("softmax", arrays="torch")
def softmax(x: torch.Tensor, *, scale: float = 1.0, out_dtype: str | None = None) -> torch.Tensor:
    if scale == 1 and not out_dtype:
        return torch.softmax(x, dim=-1)
    # Not softmax's own `dtype`, which would round the logits to that type first.
    return torch.softmax(x.float() * scale, dim=-1).to(_TYPES.get(out_dtype, x.dtype))


@kernelgate.kernel("softmax", arrays="torch", profile="half")
def eager_attention(x: torch.Tensor, *, scale: float = 1.0) -> torch.Tensor:
    """Eager attention scales its scores in their own type."""
    return torch.softmax(x * scale, dim=-1, dtype=torch.float32).to(x.dtype)
