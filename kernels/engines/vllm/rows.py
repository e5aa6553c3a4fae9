"""vLLM's RMSNorm in PyTorch, which it compiles by default."""

from torch import Tensor

import kernelgate

from .._engine import require
from . import VLLM


def _takes(x: Tensor, weight: Tensor, weight_offset: float, out_dtype: str | None) -> bool:
    require(not weight_offset and not out_dtype, "it has no offset, and y has x's type")
    return require(
        weight.dtype == x.dtype or weight.itemsize == 4, "it rounds to the weight's type"
    )


@kernelgate.kernel("rmsnorm", arrays="torch", takes=_takes)
def native(
    x: Tensor,
    weight: Tensor,
    eps: float,
    residual: Tensor | None = None,
    weight_dtype: str | None = None,
) -> dict[str, Tensor]:
    if residual is None:
        return {"y": VLLM.find("ir.ops:rms_norm").impls["native"].impl_fn(x, weight, eps)}
    norm = VLLM.find("ir.ops:fused_add_rms_norm").impls["native"].impl_fn
    y, total = norm(x, residual, weight, eps)
    return {"y": y, "residual_out": total}
