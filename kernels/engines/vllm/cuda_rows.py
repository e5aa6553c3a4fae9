"""vLLM's RMSNorm and RoPE in CUDA, and its softmax in Triton."""

from typing import Any

from torch import Tensor

import kernelgate

from .._engine import require
from . import VLLM
from .rope import planned_embedding, takes_positions


@kernelgate.kernel("rmsnorm", arrays="torch")
def cuda_rms_norm(x: Tensor, weight: Tensor, y: Tensor, eps: float) -> None:
    VLLM.call("_custom_ops:rms_norm", y, x, weight, eps)


@kernelgate.kernel("rmsnorm", arrays="torch", only_in_place={"y": "x", "residual_out": "residual"})
def fused_add_rms_norm(x: Tensor, weight: Tensor, residual: Tensor, eps: float) -> None:
    VLLM.call("_custom_ops:fused_add_rms_norm", x, residual, weight, eps)


def _rope_takes(
    q: Tensor, k: Tensor, positions: Tensor, layout: str, scaling: dict[str, Any] | None
) -> bool:
    require(layout == "BSND", "its layout is BSND")
    require(q.shape[2] % k.shape[2] == 0, "its heads are in whole groups")
    return takes_positions(positions, scaling)


@kernelgate.kernel(
    "rope",
    arrays="torch",
    profile="half",
    takes=_rope_takes,
    plan=planned_embedding,
    only_in_place={"q_out": "q", "k_out": "k"},
)
def rotary_embedding(q: Tensor, k: Tensor, indices: Tensor, embedding: Any) -> None:
    tables = embedding.head_size, embedding.cos_sin_cache, embedding.is_neox_style
    VLLM.call("_custom_ops:rotary_embedding", indices, q, k, *tables)


@kernelgate.kernel("softmax", arrays="torch", batch_invariant=True)
def softmax_batch_invariant(x: Tensor) -> Tensor:
    return VLLM.call("model_executor.determinism.batch_invariant:softmax_batch_invariant", x, -1)
