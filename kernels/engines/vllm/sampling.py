"""vLLM's top-k and top-p, in Triton and in PyTorch, its min-p, and its draw by Gumbel noise.

vLLM's own sampler applies min-p first. Here its kernels run in the operation's order.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

import kernelgate

from .._devices import is_interpreted
from .._engine import OnReading, require
from .._interpreter import compiled_range
from .._sampling import (
    Used,
    divisor,
    ids_or_greedy,
    kept_by_top_k,
    kept_by_top_p,
    probs_or_greedy,
    used_filters,
)
from . import VLLM

Entry = str | Callable[..., Tensor]

_STEPS = "v1.worker.gpu.sample"
_PYTORCH = "v1.sample.ops.topk_topp_sampler:apply_top_k_top_p_pytorch"


def _in_triton(scores: Tensor, top_k: Tensor | None, top_p: Tensor | None) -> Tensor:
    module = VLLM.find("v1.sample.ops.topk_topp_triton")
    with ExitStack() as stand_ins:
        if is_interpreted():  # programs run in turn there, so only one can pass a barrier
            stand_ins.enter_context(patch.object(module, "capacity", lambda *_: 1))
            stand_ins.enter_context(patch.object(Tensor, "is_cuda", True))
            stand_ins.enter_context(patch.object(module, "range", compiled_range, create=True))
        return module.apply_top_k_top_p_triton(scores, top_k, top_p)


def _rows(logits: Tensor) -> Tensor:
    return kernelgate.untimed(lambda: torch.arange(len(logits), device=logits.device))


def _filtered(
    entry: Entry,
    logits: Tensor,
    temperature: Tensor,
    top_k: Tensor,
    top_p: Tensor,
    min_p: Tensor,
    used: Used,
) -> Tensor:
    scores = logits.to(torch.float32, copy=True)
    VLLM.call(f"{_STEPS}.gumbel:apply_temperature", scores, _rows(logits), divisor(temperature))
    counts = kept_by_top_k(top_k, logits) if used.top_k else None
    scores = VLLM.call(entry, scores, counts, kept_by_top_p(top_p) if used.top_p else None)
    if used.min_p:
        VLLM.call(f"{_STEPS}.min_p:apply_min_p", scores, _rows(logits), min_p)
    return scores


def _declare_filter(name: str, entry: Entry, **promises: Any) -> None:
    def filter_logits(
        logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor, used: Used
    ) -> OnReading:
        probs = _filtered(entry, logits, temperature, top_k, top_p, min_p, used).softmax(1)
        return probs_or_greedy(probs, logits, temperature)

    filter_logits.__name__ = name
    kernelgate.kernel("filter_logits", arrays="torch", plan=used_filters, **promises)(filter_logits)


def _triton_takes(logits: Tensor) -> bool:
    is_cheap = not is_interpreted() or logits[:, ::4096].numel() <= 32
    require(is_cheap, "Triton's interpreter takes too long over its sorts")
    return require(1 < logits.shape[1] < 1 << 20, "V is from 2 to under 2^20")


_declare_filter("triton_filter", _in_triton, profile="first_ties", takes=_triton_takes)
_declare_filter("pytorch_filter", _PYTORCH)


@kernelgate.kernel("sample", arrays="torch", plan=used_filters)
def gumbel(
    logits: Tensor,
    temperature: Tensor,
    top_k: Tensor,
    top_p: Tensor,
    min_p: Tensor,
    used: Used,
    seed: int,
) -> OnReading:
    """Each row is another position of a request with this seed."""
    scores, rows = (
        _filtered(_PYTORCH, logits, temperature, top_k, top_p, min_p, used),
        _rows(logits),
    )
    ids = VLLM.call(
        f"{_STEPS}.gumbel:gumbel_sample",
        *(scores, rows, temperature, kernelgate.untimed(lambda: torch.full_like(rows, seed)), rows),
        apply_temperature=False,
        is_drafting=False,
    )
    return ids_or_greedy(ids, logits, temperature)
