"""The FlashAttention 3 that vLLM ships, which is its default on Hopper."""

from typing import Any

import torch
from torch import Tensor

import kernelgate

from .._engine import require
from ..torch.attention import longest
from . import VLLM
from .attention import paged_plan, takes_pages

_PACKAGE = "vllm_flash_attn"


def _takes(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> bool:
    require(VLLM.call(f"{_PACKAGE}:is_fa_version_supported", 3), "it needs Hopper")
    require(q.dtype == k.dtype != torch.float32 and mask is None, "one 16-bit type, and no mask")
    require(len(q) and len(k), "a batch has a query and a key")
    widths = k.shape[-1], v.shape[-1]
    return require(widths[0] == widths[1] <= 256 or widths in ((192, 128), (64, 512)), "its widths")


def _takes_sinks(q: Tensor, sinks: Tensor | None) -> bool:
    fit = sinks is None or (q.dtype == torch.bfloat16 and sinks.bfloat16().float().equal(sinks))
    return require(fit, "its sinks are bf16, beside bf16 queries")


def _attend(
    *qkv: Tensor,
    lengths: tuple[int, int],
    scale: float,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    **others: Any,
) -> dict[str, Tensor]:
    _, lse = VLLM.call(
        f"{_PACKAGE}:flash_attn_varlen_func",
        *qkv,
        max_seqlen_q=lengths[0],
        max_seqlen_k=lengths[1],
        softmax_scale=scale,
        window_size=(window - 1, 0) if window else None,
        softcap=softcap or 0.0,
        s_aux=None if sinks is None else sinks.bfloat16(),
        return_softmax_lse=True,
        fa_version=3,
        **others,
    )
    return {"lse": lse.T}


@kernelgate.kernel(
    "attention",
    arrays="torch",
    takes=lambda q, k, v, mask, sinks: _takes(q, k, v, mask) and _takes_sinks(q, sinks),
    plan=lambda q_offsets, kv_offsets: {"lengths": (longest(q_offsets), longest(kv_offsets))},
)
def fa3(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_offsets: Tensor,
    kv_offsets: Tensor,
    out: Tensor,
    lengths: tuple[int, int],
    scale: float,
    causal: bool,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> dict[str, Tensor]:
    batch = {"cu_seqlens_q": q_offsets, "cu_seqlens_k": kv_offsets, "causal": causal, "out": out}
    return _attend(
        q, k, v, lengths=lengths, scale=scale, window=window, softcap=softcap, sinks=sinks, **batch
    )


def _pages(q_offsets: Tensor, kv_lens: Tensor, block_table: Tensor, out: Tensor) -> dict[str, Any]:
    batch = {"cu_seqlens_q": q_offsets, "seqused_k": kv_lens, "block_table": block_table}
    return batch | {"causal": True, "out": out}


@kernelgate.kernel(
    "paged_attention",
    arrays="torch",
    takes=lambda q, k_cache, v_cache, sinks: (
        takes_pages(q, k_cache) and _takes(q, k_cache, v_cache) and _takes_sinks(q, sinks)
    ),
    plan=lambda q_offsets, kv_lens, page_table, k_cache: paged_plan(
        q_offsets, kv_lens, page_table, k_cache
    ),
)
def fa3_paged(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    q_offsets: Tensor,
    kv_lens: Tensor,
    out: Tensor,
    block_table: Tensor,
    lengths: tuple[int, int],
    scale: float,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> dict[str, Tensor]:
    batch = _pages(q_offsets, kv_lens, block_table, out)
    batch |= {"window": window, "softcap": softcap, "sinks": sinks}
    return _attend(q, k_cache, v_cache, lengths=lengths, scale=scale, **batch)


def _mla_takes(q: Tensor, cache: Tensor, value_dim: int) -> bool:
    latent, rotary = cache.tensor_split([value_dim], -1)
    fits = rotary.shape[-1] <= 64 and value_dim >= 256  # flash_api.cpp checks both for q_v
    require(fits, "the rotary part is at most 64 wide, and the latent at least 256")
    return takes_pages(q, cache) and _takes(q, rotary, latent)


@kernelgate.kernel("mla", arrays="torch", takes=_mla_takes, plan=paged_plan)
def fa3_mla(
    q: Tensor,
    cache: Tensor,
    q_offsets: Tensor,
    kv_lens: Tensor,
    out: Tensor,
    block_table: Tensor,
    lengths: tuple[int, int],
    scale: float,
    value_dim: int,
) -> dict[str, Tensor]:
    (latent_q, rotary_q), (latent, rotary) = (
        x.tensor_split([value_dim], -1) for x in (q, cache.unsqueeze(2))
    )
    batch = _pages(q_offsets, kv_lens, block_table, out)
    return _attend(rotary_q, rotary, latent, q_v=latent_q, lengths=lengths, scale=scale, **batch)
