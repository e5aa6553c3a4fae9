"""FlashInfer's batch prefill, decode and MLA. Each wrapper is planned on the host, then run."""

import math
from functools import cache
from typing import Any

import torch
from torch import Tensor

import kernelgate

from .._engine import OnReading, require
from . import FLASHINFER, call

_WORKSPACE_BYTES = 1 << 29
_WIDTHS = {(64, 64), (128, 128), (192, 128), (256, 256)}
_CUDA_CORE_GROUPS = (1, 2, 3, 4, 6, 8, 16)  # DISPATCH_GQA_GROUP_SIZE


@cache
def _workspace(device: torch.device) -> Tensor:
    return torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=device)


def _takes(backend: str, q: Tensor, k: Tensor, v: Tensor, *absent: Tensor | None) -> bool:
    require(all(option is None for option in absent), "it has no sinks and no additive mask")
    require((k.shape[-1], v.shape[-1]) in _WIDTHS, "D is 64, 128, 256, or 192 with Dv 128")
    return _takes_types(backend, q, k)


def _takes_types(backend: str, q: Tensor, k: Tensor) -> bool:
    if backend == "fa3":
        require(FLASHINFER.call("utils:is_sm90a_supported", q.device), "fa3 needs Hopper")
        require(q.dtype == k.dtype, "fa3 takes an e4m3 cache only with e4m3 queries")
    return require(q.itemsize == 2, "queries have 16 bits") and require(len(q), "it needs a query")


def _options(
    q: Tensor, k: Tensor, scale: float, window: int | None, softcap: float | None
) -> dict[str, Any]:
    return {
        "num_qo_heads": q.shape[1],
        "num_kv_heads": k.shape[-2],
        "sm_scale": scale,
        "window_left": window - 1 if window else -1,
        "logits_soft_cap": softcap,
        "q_data_type": q.dtype,
        "kv_data_type": k.dtype,
    }


def _page_lists(kv_lens: Tensor, page_table: Tensor, page: int) -> tuple[Tensor, Tensor, Tensor]:
    """The table as ragged lists: their offsets, the pages, and the keys in each last page."""
    pages = (kv_lens + page - 1) // page
    used = torch.arange(page_table.shape[1], device=pages.device) < pages[:, None]
    offsets = torch.nn.functional.pad(pages.cumsum(0, dtype=torch.int32), (1, 0))
    return offsets, page_table[used], kv_lens - (pages - 1).clamp(min=0) * page


def _declare_ragged(backend: str) -> None:
    def plan(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        q_offsets: Tensor,
        kv_offsets: Tensor,
        scale: float,
        causal: bool,
        window: int | None = None,
        softcap: float | None = None,
    ) -> dict[str, Any]:
        kind = ":BatchPrefillWithRaggedKVCacheWrapper"
        wrapper = call(kind, _workspace(q.device), backend=backend)
        options = _options(q, k, scale, window, softcap)
        options |= {"head_dim_qk": q.shape[2], "head_dim_vo": v.shape[2], "causal": causal}
        call(wrapper.plan, q_offsets, kv_offsets, **options)
        return {"wrapper": wrapper}

    def prefill(q: Tensor, k: Tensor, v: Tensor, out: Tensor, wrapper: Any) -> OnReading:
        return _in_base_e(call(wrapper.run, q, k, v, out=out, return_lse=True)[1])

    prefill.__name__ = f"prefill_{backend}"
    kernelgate.kernel(
        "attention",
        arrays="torch",
        takes=lambda q, k, v, sinks, mask: _takes(backend, q, k, v, sinks, mask),
        plan=plan,
    )(prefill)


def _in_base_e(lse: Tensor) -> OnReading:
    return OnReading(lse=lambda: lse * math.log(2))


def _declare_paged(name: str, backend: str, decode: bool, tensor_cores: bool = True) -> None:
    def takes(
        q: Tensor, k_cache: Tensor, v_cache: Tensor, q_offsets: Tensor, sinks: Tensor | None
    ) -> bool:
        if decode:
            require((q_offsets.diff() == 1).all(), "decode has one query a sequence")
            require(k_cache.shape == v_cache.shape, "decode has Dv = D")
            group = q.shape[1] // k_cache.shape[2]
            require(tensor_cores or group in _CUDA_CORE_GROUPS, "groups of 1 to 4, 6, 8 or 16")
        return _takes(backend, q, k_cache, v_cache, sinks)

    def plan(
        q: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        q_offsets: Tensor,
        kv_lens: Tensor,
        page_table: Tensor,
        scale: float,
        window: int | None = None,
        softcap: float | None = None,
        k_scale: Tensor | None = None,
        v_scale: Tensor | None = None,
    ) -> dict[str, Any]:
        workspace, page = _workspace(q.device), k_cache.shape[1]
        lists = _page_lists(kv_lens, page_table, page)
        options = _options(q, k_cache, scale, window, softcap) | {"page_size": page}
        if decode:
            kind = ":BatchDecodeWithPagedKVCacheWrapper"
            wrapper = call(kind, workspace, use_tensor_cores=tensor_cores, backend=backend)
            call(wrapper.plan, *lists, head_dim=q.shape[2], **options)
        else:
            wrapper = call(":BatchPrefillWithPagedKVCacheWrapper", workspace, backend=backend)
            widths = {"head_dim_qk": q.shape[2], "head_dim_vo": v_cache.shape[3]}
            call(wrapper.plan, q_offsets, *lists, causal=True, **widths, **options)
        scales = {"k_scale": k_scale, "v_scale": v_scale}
        scales = {which: one.item() for which, one in scales.items() if one is not None}
        return {"wrapper": wrapper, "scales": scales}

    def paged(
        q: Tensor, k_cache: Tensor, v_cache: Tensor, out: Tensor, wrapper: Any, scales: Any
    ) -> OnReading:
        _, lse = call(wrapper.run, q, (k_cache, v_cache), out=out, return_lse=True, **scales)
        return _in_base_e(lse)

    paged.__name__ = name
    kernelgate.kernel("paged_attention", arrays="torch", takes=takes, plan=plan)(paged)


def _declare_mla(backend: str) -> None:
    def takes(q: Tensor, cache: Tensor, value_dim: int) -> bool:
        require((q.shape[2], value_dim) == (576, 512), "it has DeepSeek's widths")
        return _takes_types(backend, q, cache)

    def plan(
        q: Tensor,
        cache: Tensor,
        q_offsets: Tensor,
        kv_lens: Tensor,
        page_table: Tensor,
        scale: float,
        value_dim: int,
    ) -> dict[str, Any]:
        wrapper = call("mla:BatchMLAPagedAttentionWrapper", _workspace(q.device), backend=backend)
        offsets, pages, _ = _page_lists(kv_lens, page_table, cache.shape[1])
        call(
            wrapper.plan,
            metadata=call("mla:MLAPlanMetadata.csr", q_offsets, offsets, pages, kv_lens),
            num_heads=q.shape[1],
            head_dim_ckv=value_dim,
            head_dim_kpe=q.shape[2] - value_dim,
            page_size=cache.shape[1],
            causal=True,
            sm_scale=scale,
            q_data_type=q.dtype,
            kv_data_type=cache.dtype,
            lse_mode="basee",
        )
        return {"wrapper": wrapper}

    def mla(q: Tensor, cache: Tensor, out: Tensor, lse: Tensor, wrapper: Any) -> None:
        outputs = {"out": out, "lse": lse, "return_lse": True, "return_lse_base_on_e": True}
        call(wrapper.run, query=q, kv_cache=cache, **outputs)

    mla.__name__ = f"mla_{backend}"
    kernelgate.kernel("mla", arrays="torch", takes=takes, plan=plan)(mla)


for _backend in "fa2", "fa3":
    _declare_ragged(_backend)
    _declare_paged(f"paged_{_backend}", _backend, decode=False)
    _declare_mla(_backend)
_declare_paged("decode", "fa2", decode=True, tensor_cores=False)
_declare_paged("decode_tensor_cores", "fa2", decode=True)
