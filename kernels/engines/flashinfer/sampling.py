"""FlashInfer's softmax, its top-k and top-p renormalisation, and its rejection samplers."""

from torch import Tensor

import kernelgate

from .._engine import OnReading, require
from .._sampling import (
    Used,
    divisor,
    ids_or_greedy,
    kept_by_top_k,
    kept_by_top_p,
    probs_or_greedy,
    used_filters,
)
from . import call


def _softmax(logits: Tensor, temperature: Tensor) -> Tensor:
    return call("sampling:softmax", logits, divisor(temperature))


def _filtered(
    logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, used: Used
) -> Tensor:
    probs = _softmax(logits, temperature)
    if used.top_k:
        counts = kept_by_top_k(top_k, logits)
        probs = call("sampling:top_k_renorm_probs", probs, counts, is_deterministic=True)
    if not used.top_p:
        return probs
    cut = call("sampling:top_p_renorm_probs", probs, kept_by_top_p(top_p), is_deterministic=True)
    # It is documented for p below 1.
    return cut if used.top_p_in_each_row else cut.where(top_p[:, None] < 1, probs)


def _has_no_min_p(min_p: Tensor) -> bool:
    return require(not min_p.any(), "min-p is a sampler of its own")


@kernelgate.kernel("filter_logits", arrays="torch", takes=_has_no_min_p, plan=used_filters)
def renorm(
    logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, used: Used
) -> OnReading:
    return probs_or_greedy(_filtered(logits, temperature, top_k, top_p, used), logits, temperature)


@kernelgate.kernel("sample", arrays="torch", takes=_has_no_min_p, plan=used_filters)
def top_k_top_p(
    logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, used: Used, seed: int
) -> OnReading:
    limits = [kept_by_top_k(top_k, logits)] * used.top_k + [kept_by_top_p(top_p)]
    entry = f"sampling:{'top_k_' * used.top_k}top_p_sampling_from_probs"
    ids = call(entry, _softmax(logits, temperature), *limits, seed=seed, offset=0)
    return ids_or_greedy(ids, logits, temperature)


@kernelgate.kernel("sample", arrays="torch", plan=used_filters)
def renorm_then_min_p(
    logits: Tensor,
    temperature: Tensor,
    top_k: Tensor,
    top_p: Tensor,
    min_p: Tensor,
    used: Used,
    seed: int,
) -> OnReading:
    """As SGLang chains them."""
    probs = _filtered(logits, temperature, top_k, top_p, used)
    ids = call("sampling:min_p_sampling_from_probs", probs, min_p, seed=seed, offset=0)
    return ids_or_greedy(ids, logits, temperature)
