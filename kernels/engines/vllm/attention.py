"""vLLM's Triton attention, with the settings of its back ends `triton_attn` and `triton_mla`."""

from typing import Any

import torch
from torch import Tensor

import kernelgate

from .._engine import require
from ..torch.attention import longest
from . import VLLM

_OPS = "v1.attention.ops"
_SEGMENTS = 16  # NUM_PAR_SOFTMAX_SEGMENTS
_SMALLEST_UNSPLIT_GRID = 128  # MIN_LAUNCH_GRID_SIZE_2D
_MOST_SPLIT_QUERIES = 8  # MAX_3D_QUERY_LEN
_KEYS_A_SPLIT = 512  # _MIN_WORK_PER_SPLIT, of MLA


def takes_pages(q: Tensor, cache: Tensor) -> bool:
    require(cache.shape[1] % 16 == 0, "vLLM's pages are multiples of 16")
    return require(len(q), "a batch has a query")


def paged_plan(
    q_offsets: Tensor, kv_lens: Tensor, page_table: Tensor, cache: Tensor
) -> dict[str, Any]:
    """vLLM widens its table to whole tiles, and its kernels read that far."""
    width, page = page_table.shape[1], cache.shape[1]
    spare = VLLM.call("v1.kv_cache_interface:get_block_table_width", width, page) - width
    return {
        "block_table": torch.nn.functional.pad(page_table, (0, spare)) if spare else page_table,
        "lengths": (longest(q_offsets), int(kv_lens.max())),
    }


def _power_of_two(n: int) -> int:
    return 1 << (max(n, 1) - 1).bit_length()


def _split_buffers(q: Tensor, v_cache: Tensor) -> dict[str, Any]:
    sequences = _SMALLEST_UNSPLIT_GRID // v_cache.shape[2]
    shape = min(len(q), sequences * _MOST_SPLIT_QUERIES), q.shape[1], _SEGMENTS
    width = _power_of_two(v_cache.shape[3])
    return {
        "seq_threshold_3D": sequences,
        "num_par_softmax_segments": _SEGMENTS,
        "softmax_segm_output": q.new_empty(*shape, width, dtype=torch.float32),
        "softmax_segm_max": q.new_empty(shape, dtype=torch.float32),
        "softmax_segm_expsum": q.new_empty(shape, dtype=torch.float32),
    }


def _unified_takes(q: Tensor, k_cache: Tensor, v_cache: Tensor) -> bool:
    require(q.itemsize == 2, "in float32 its products are TF32")
    return takes_pages(q, k_cache) and require(32 <= q.shape[2] <= 256, "D is 32 to 256")


@kernelgate.kernel(
    "paged_attention",
    arrays="torch",
    takes=_unified_takes,
    plan=lambda q_offsets, kv_lens, page_table, k_cache: paged_plan(
        q_offsets, kv_lens, page_table, k_cache
    ),
)
def triton_unified(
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
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> None:
    entry, more = "triton_unified_attention_diffkv:unified_attention_diffkv", {}
    if k_cache.shape == v_cache.shape:
        modes = VLLM.find("v1.kv_cache_interface:KVQuantMode")
        mode = modes.NONE if k_scale is None else modes.FP8_PER_TENSOR
        entry = "triton_unified_attention:unified_attention"
        more = {"max_seqlen_k": lengths[1], "kv_quant_mode": mode}
    VLLM.call(
        f"{_OPS}.{entry}",
        q,
        k_cache,
        v_cache,
        out,
        cu_seqlens_q=q_offsets,
        max_seqlen_q=lengths[0],
        seqused_k=kv_lens,
        softmax_scale=scale,
        causal=True,
        window_size=(window - 1, 0) if window else (-1, -1),
        block_table=block_table,
        softcap=softcap or 0,
        sinks=sinks,
        q_descale=None,
        k_descale=k_scale,
        v_descale=v_scale,
        **_split_buffers(q, v_cache),
        **more,
    )


def _prefill_takes(
    q: Tensor,
    v: Tensor,
    q_offsets: Tensor,
    kv_offsets: Tensor,
    window: int | None,
    softcap: float | None,
    mask: Tensor | None,
) -> bool:
    require(mask is None and not softcap, "it has no mask and no softcap")
    require(q.itemsize == 2 and q.shape[2] == v.shape[2] <= 256, "16 bits, and D = Dv up to 256")
    require(window != 1, "it reads a window of 1 as none")
    return require(len(q) and q_offsets.equal(kv_offsets), "it is for whole prefills")


@kernelgate.kernel(
    "attention",
    arrays="torch",
    takes=_prefill_takes,
    plan=lambda q_offsets: {"lengths": q_offsets.diff(), "most": longest(q_offsets)},
)
def triton_prefill(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_offsets: Tensor,
    out: Tensor,
    lengths: Tensor,
    most: int,
    scale: float,
    causal: bool,
    window: int | None = None,
    sinks: Tensor | None = None,
) -> None:
    VLLM.call(
        f"{_OPS}.triton_prefill_attention:context_attention_fwd",
        *(q, k, v, out, q_offsets, lengths, most),
        is_causal=causal,
        softmax_scale=scale,
        sliding_window_q=window and window - 1,
        sinks=sinks,
    )


def _mla_plan(
    q_offsets: Tensor, kv_lens: Tensor, page_table: Tensor, cache: Tensor
) -> dict[str, Any]:
    """Each query becomes a sequence of its own, as in vLLM's speculative decode."""
    plan, counts = paged_plan(q_offsets, kv_lens, page_table, cache), q_offsets.diff()
    behind = (kv_lens - q_offsets[1:]).repeat_interleave(counts)
    own = torch.arange(1, len(behind) + 1, dtype=behind.dtype, device=behind.device)
    units = torch.cuda.get_device_properties(cache.device).multi_processor_count
    return {
        "block_table": plan["block_table"].repeat_interleave(counts, 0),
        "seq_lens": (behind + own).clamp(min=0),
        "splits": min(_power_of_two(plan["lengths"][1] // _KEYS_A_SPLIT), 2 * units),
        "one": torch.ones((), device=cache.device),
    }


def _mla_takes(q: Tensor, cache: Tensor) -> bool:
    require(q.itemsize == 2, "in float32 its products are TF32")
    return takes_pages(q, cache) and require(len(q) < 65536, "its grid holds 65,535 queries")


@kernelgate.kernel("mla", arrays="torch", takes=_mla_takes, plan=_mla_plan)
def triton_mla(
    q: Tensor,
    cache: Tensor,
    out: Tensor,
    lse: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    splits: int,
    one: Tensor,
    scale: float,
    value_dim: int,
) -> None:
    keys = cache.unsqueeze(2)
    parts = q.new_empty(*q.shape[:2], splits, value_dim + 1, dtype=torch.float32)
    VLLM.call(
        f"{_OPS}.triton_decode_attention:decode_attention_fwd",
        *(q, keys, keys[..., :value_dim], out, lse, block_table, seq_lens, parts, splits, scale),
        page_size=cache.shape[1],
        k_scale=one,
        v_scale=one,
        is_mla=True,
    )
