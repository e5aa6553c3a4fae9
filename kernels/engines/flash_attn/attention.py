"""FlashAttention 2, on a ragged batch and on a paged cache."""

from typing import Any

import torch
from torch import Tensor

import kernelgate

from .._engine import OnReading, require
from ..torch.attention import longest
from . import FLASH_ATTN


def _takes(q: Tensor, k: Tensor, v: Tensor, *absent: Tensor | None) -> bool:
    require(all(one is None for one in absent), "it has no sinks and no mask")
    require(q.dtype == k.dtype and q.itemsize == 2, "it has one 16-bit type")
    require(q.shape[-1] == v.shape[-1] <= 256, "D is Dv, and at most 256")
    return require(len(q) and len(k), "a batch has a query and a key")


def _options(scale: float, window: int | None, softcap: float | None) -> dict[str, object]:
    sides = (window - 1, 0) if window else (-1, -1)
    return {"softmax_scale": scale, "window_size": sides, "softcap": softcap or 0.0}


def _results(out: Tensor, lse: Tensor) -> OnReading:
    """It spells the lse of a row without keys as +inf."""
    by_token = lse.mT
    return OnReading(
        out=lambda: out.flatten(0, -3),
        lse=lambda: by_token.masked_fill(by_token.isposinf(), -torch.inf).flatten(0, -2),
    )


def _ragged(*batch: Any, **options: Any) -> OnReading:
    entry = ":flash_attn_varlen_func"
    out, lse, _ = FLASH_ATTN.call(entry, *batch, return_attn_probs=True, **options)
    return _results(out, lse)


@kernelgate.kernel(
    "attention",
    arrays="torch",
    takes=lambda q, k, v, sinks, mask: _takes(q, k, v, sinks, mask),
    plan=lambda q_offsets, kv_offsets: {"lengths": (longest(q_offsets), longest(kv_offsets))},
)
def varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_offsets: Tensor,
    kv_offsets: Tensor,
    lengths: tuple[int, int],
    scale: float,
    causal: bool,
    window: int | None = None,
    softcap: float | None = None,
) -> OnReading:
    batch = q, k, v, q_offsets, kv_offsets, *lengths
    return _ragged(*batch, causal=causal, **_options(scale, window, softcap))


def _pages_take(q: Tensor, k_cache: Tensor, v_cache: Tensor, sinks: Tensor | None) -> bool:
    require(k_cache.shape[1] % 256 == 0, "a page is a multiple of 256")
    return _takes(q, k_cache, v_cache, sinks)


def _paged_plan(q_offsets: Tensor, kv_lens: Tensor) -> dict[str, Any]:
    kv_offsets = torch.nn.functional.pad(kv_lens.cumsum(0, dtype=torch.int32), (1, 0))
    return {"kv_offsets": kv_offsets, "lengths": (longest(q_offsets), longest(kv_offsets))}


@kernelgate.kernel("paged_attention", arrays="torch", takes=_pages_take, plan=_paged_plan)
def varlen_paged(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    q_offsets: Tensor,
    kv_offsets: Tensor,
    page_table: Tensor,
    lengths: tuple[int, int],
    scale: float,
    window: int | None = None,
    softcap: float | None = None,
) -> OnReading:
    batch = q, k_cache, v_cache, q_offsets, kv_offsets, *lengths
    return _ragged(*batch, causal=True, block_table=page_table, **_options(scale, window, softcap))


def _cache_takes(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, q_offsets: Tensor, sinks: Tensor | None
) -> bool:
    require(len(q_offsets.diff().unique()) == 1, "each sequence has as many queries")
    return _pages_take(q, k_cache, v_cache, sinks)


@kernelgate.kernel("paged_attention", arrays="torch", takes=_cache_takes)
def kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    kv_lens: Tensor,
    page_table: Tensor,
    scale: float,
    window: int | None = None,
    softcap: float | None = None,
) -> OnReading:
    out, lse = FLASH_ATTN.call(
        ":flash_attn_with_kvcache",
        *(q.unflatten(0, (len(kv_lens), -1)), k_cache, v_cache),
        cache_seqlens=kv_lens,
        block_table=page_table,
        causal=True,
        return_softmax_lse=True,
        **_options(scale, window, softcap),
    )
    return _results(out, lse)
