"""vLLM's own copies of the gated delta rule and the causal convolution, in Triton."""

from functools import partial

import torch
from torch import Tensor

import kernelgate

from .._domains import has_16_bits
from .._engine import require
from .._states import in_chunks, is_decode, states_by_sequence
from . import VLLM
from .steps import FLA_OPS

_CONV = "model_executor.layers.mamba.ops.causal_conv1d"


def _chunk_takes(q: Tensor) -> bool:
    return require(
        len(q) and q.shape[2] <= 256, "it has a token, and Dk up to 256"
    ) and has_16_bits(q)


@kernelgate.kernel(
    "gated_delta_rule",
    arrays="torch",
    takes=_chunk_takes,
    plan=in_chunks(partial(VLLM.call, f"{FLA_OPS}.index:prepare_chunk_indices")),
)
def chunk(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor,
    cu_seqlens: Tensor,
    sources: Tensor,
    real: Tensor,
    targets: Tensor,
    chunk_indices: Tensor,
    scale: float,
    l2norm: bool = False,
) -> dict[str, Tensor]:
    """Its states are transposed."""
    out, last = VLLM.call(
        f"{FLA_OPS}:chunk_gated_delta_rule",
        *(x[None] for x in (q, k, v, g, beta)),
        scale=scale,
        initial_state=kernelgate.untimed(lambda: state[sources].mT.contiguous()),
        output_final_state=True,
        use_qk_l2norm_in_kernel=l2norm,
        cu_seqlens=cu_seqlens,
        chunk_indices=chunk_indices,
    )
    kernelgate.untimed(lambda: state.index_copy_(0, targets, last[real].mT))
    return {"out": out[0]}


@kernelgate.kernel(
    "gated_delta_rule", arrays="torch", profile="f32", takes=is_decode, plan=states_by_sequence
)
def fused_recurrent(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor,
    cu_seqlens: Tensor,
    sources: Tensor,
    real: Tensor,
    targets: Tensor,
    scale: float,
    l2norm: bool = False,
) -> dict[str, Tensor]:
    """It updates a pool of transposed states, whose slot 0 stands for padding."""
    pool = kernelgate.untimed(lambda: torch.cat([state[:1], state[sources]]).mT.contiguous())
    out, _ = VLLM.call(
        f"{FLA_OPS}:fused_recurrent_gated_delta_rule",
        *(x[None] for x in (q, k, v, g, beta)),
        scale=scale,
        initial_state=pool,
        cu_seqlens=cu_seqlens,
        ssm_state_indices=cu_seqlens[1:],
        use_qk_l2norm_in_kernel=l2norm,
    )
    kernelgate.untimed(lambda: state.index_copy_(0, targets, pool[1:][real].mT))
    return {"out": out[0]}


def _conv_takes(x: Tensor, weight: Tensor) -> bool:
    return require(len(x) and weight.shape[1] <= 7, "it has a token, and W up to 7")


@kernelgate.kernel(
    "causal_conv1d",
    arrays="torch",
    profile="half",
    takes=lambda x, weight, offsets: is_decode(offsets) and _conv_takes(x, weight),
)
def causal_conv1d_update(
    x: Tensor,
    weight: Tensor,
    slots: Tensor,
    state: Tensor,
    y: Tensor,
    silu: bool,
    bias: Tensor | None = None,
) -> None:
    entry = f"{_CONV}:causal_conv1d_update"
    VLLM.call(entry, x, state, weight, bias, silu, slots, null_block_id=-1, out=y)


@kernelgate.kernel("causal_conv1d", arrays="torch", profile="half", takes=_conv_takes)
def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    slots: Tensor,
    state: Tensor,
    silu: bool,
    bias: Tensor | None = None,
) -> dict[str, Tensor]:
    y = VLLM.call(
        f"{_CONV}:causal_conv1d_fn",
        *(x.T, weight, bias, state, offsets, slots),
        has_initial_state=torch.ones_like(slots, dtype=torch.bool),
        activation="silu" if silu else None,
        null_block_id=-1,
    )
    return {"y": y.T}
