"""FlashInfer's kernels that fill the cache and merge partial results."""

import math
from typing import Any

import torch
from torch import Tensor

import kernelgate

from .._engine import OnReading, require
from . import call

_WIDTHS = (64, 128, 256, 512)  # DISPATCH_HEAD_DIM


def _merge_takes(parts: Tensor) -> bool:
    require(parts.itemsize == 2 and parts.numel(), "it has 16-bit parts")
    return require(parts.shape[3] in _WIDTHS, "Dv is 64, 128, 256 or 512")


@kernelgate.kernel("merge_attention", arrays="torch", profile="flash", takes=_merge_takes)
def merge_states(parts: Tensor, part_lse: Tensor) -> OnReading:
    by_token = kernelgate.untimed(
        lambda: [x.transpose(0, 1).contiguous() for x in (parts, part_lse / math.log(2))]
    )
    out, lse = call(":merge_states", *by_token)
    return OnReading(out=lambda: out, lse=lambda: lse * math.log(2))


def _append_takes(k: Tensor, v: Tensor, slots: Tensor, k_scale: Tensor | None) -> bool:
    require(k_scale is None and k.itemsize == 2, "it copies 16-bit rows")
    require(k.shape[2] == v.shape[2] in _WIDTHS, "D = Dv is 64, 128, 256 or 512")
    return require(len(slots) and slots.min() >= 0, "it skips no row")


def _append_plan(slots: Tensor, k_cache: Tensor) -> dict[str, Any]:
    """The pool as one sequence, whose positions are the slots."""
    pages, page = k_cache.shape[:2]
    positions = slots.int()
    return {
        "rows": (torch.zeros_like(positions), positions),
        "sequence": (
            torch.arange(pages, dtype=torch.int32, device=slots.device),
            positions.new_tensor([0, pages]),
            positions.new_tensor([page]),
        ),
    }


@kernelgate.kernel("kv_append", arrays="torch", takes=_append_takes, plan=_append_plan)
def append(
    k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, rows: Any, sequence: Any
) -> None:
    call(":append_paged_kv_cache", k, v, *rows, (k_cache, v_cache), *sequence)
