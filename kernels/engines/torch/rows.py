"""PyTorch's RMSNorm and softmax."""

from collections.abc import Callable

import torch
from torch import Tensor

import kernelgate

TYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


def add_then(
    norm: Callable[[Tensor], Tensor], x: Tensor, residual: Tensor | None
) -> dict[str, Tensor]:
    if residual is None:
        return {"y": norm(x)}
    total = x + residual
    return {"y": norm(total), "residual_out": total}


@kernelgate.kernel("rmsnorm", arrays="torch")
def rms_norm(
    x: Tensor,
    weight: Tensor,
    residual: Tensor | None = None,
    *,
    eps: float,
    weight_offset: float = 0.0,
    weight_dtype: str | None = None,
    out_dtype: str | None = None,
) -> dict[str, Tensor]:
    def norm(h: Tensor) -> Tensor:
        # PyTorch's takes one type, and no offset.
        common = torch.float32 if weight_offset or weight_dtype or out_dtype else x.dtype
        gain = kernelgate.untimed(lambda: weight.to(common) + weight_offset)
        y = torch.nn.functional.rms_norm(h.to(common), weight.shape, gain, eps)
        return y.to(TYPES[out_dtype] if out_dtype else x.dtype)

    return add_then(norm, x, residual)


@kernelgate.kernel("softmax", arrays="torch")
def softmax(x: Tensor, *, scale: float = 1.0, out_dtype: str | None = None) -> Tensor:
    if scale == 1 and not out_dtype:
        return torch.softmax(x, dim=-1)
    # Not softmax's own `dtype`, which would round the logits to that type first.
    return torch.softmax(x.float() * scale, dim=-1).to(TYPES[out_dtype] if out_dtype else x.dtype)
