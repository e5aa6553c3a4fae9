"""The softmax attention of its hybrid models, which is causal self-attention."""

from torch import Tensor

import kernelgate

from .._domains import has_16_bits
from .._engine import require
from . import FLA


def _takes(
    q: Tensor, k: Tensor, v: Tensor, q_offsets: Tensor, kv_offsets: Tensor, causal: bool
) -> bool:
    require(causal and q_offsets.equal(kv_offsets), "it is causal, with a query for each key")
    require(len(q), "it has a token")
    require(max(q.shape[2], v.shape[2]) <= 128, "wider heads may not fit in shared memory")
    return require(q.dtype == k.dtype, "it has one type") and has_16_bits(q)


@kernelgate.kernel(
    "attention",
    arrays="torch",
    takes=_takes,
    plan=lambda q_offsets: {"cu_seqlens": q_offsets.unique_consecutive().long()},
)
def parallel_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: Tensor,
    scale: float,
    window: int | None = None,
    sinks: Tensor | None = None,
) -> dict[str, Tensor]:
    options = {"scale": scale, "window_size": window, "cu_seqlens": cu_seqlens, "sink_bias": sinks}
    return {"out": FLA.call("ops.attn:parallel_attn", q[None], k[None], v[None], **options)[0]}
