"""vLLM's kernels that fill the cache and merge two partial results, each in Triton and in CUDA."""

from collections.abc import Callable

import torch
from torch import Tensor

import kernelgate

from .._engine import require
from . import VLLM


def _append_takes(k: Tensor, v: Tensor) -> bool:
    return require(k.shape == v.shape, "Dv is D") and require(len(k), "a batch has a row")


def _declare_append(name: str, entry: str) -> None:
    def append(
        k: Tensor,
        v: Tensor,
        slots: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        one: Tensor,
        k_scale: Tensor | None = None,
        v_scale: Tensor | None = None,
    ) -> None:
        kind = "auto" if k_scale is None else "fp8"
        scales = (one, one) if k_scale is None else (k_scale, v_scale)
        VLLM.call(entry, k, v, k_cache, v_cache, slots, kind, *scales)

    append.__name__ = name
    kernelgate.kernel(
        "kv_append",
        arrays="torch",
        takes=_append_takes,
        plan=lambda k: {"one": torch.ones(1, device=k.device)},
    )(append)


def _merge_takes(parts: Tensor) -> bool:
    require(len(parts) == 2, "it merges two parts")
    return require(parts.shape[1] and parts.shape[3] % 8 == 0, "rows of a multiple of 8")


def _cuda_merge_takes(parts: Tensor, part_lse: Tensor) -> bool:
    copied = parts[0][part_lse.isinf().all(0)]
    return _merge_takes(parts) and require(not copied.any(), "of two empty parts, the first is 0")


def _declare_merge(name: str, entry: str, takes: Callable[..., bool]) -> None:
    def merge(parts: Tensor, part_lse: Tensor, out: Tensor, lse: Tensor) -> None:
        VLLM.call(entry, out, parts[0], part_lse[0].T, parts[1], part_lse[1].T, lse.T)

    merge.__name__ = name
    kernelgate.kernel("merge_attention", arrays="torch", takes=takes)(merge)


_APPEND = "reshape_and_cache_flash"
_declare_append("triton_append", f"v1.attention.ops.triton_{_APPEND}:triton_{_APPEND}")
_declare_append("cuda_append", f"_custom_ops:{_APPEND}")
_declare_merge(
    "triton_merge", "v1.attention.ops.triton_merge_attn_states:merge_attn_states", _merge_takes
)
_declare_merge("cuda_merge", "_custom_ops:merge_attn_states", _cuda_merge_takes)
