"""FlashInfer's softmax, its top-k and top-p renormalisation, and its rejection samplers."""

from torch import Tensor

import kernelgate

from .._engine import require
from .._sampling import divisor, ids_or_greedy, kept_by_top_k, kept_by_top_p, probs_or_greedy
from . import call


def _softmax(logits: Tensor, temperature: Tensor) -> Tensor:
    return call("sampling:softmax", logits.float(), divisor(temperature))


def _filtered(logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    probs, counts = _softmax(logits, temperature), kept_by_top_k(top_k, logits)
    probs = call("sampling:top_k_renorm_probs", probs, counts, is_deterministic=True)
    cut = call("sampling:top_p_renorm_probs", probs, kept_by_top_p(top_p), is_deterministic=True)
    return cut.where(top_p[:, None] < 1, probs)  # it is documented for p below 1


def _has_no_min_p(min_p: Tensor) -> bool:
    return require(not min_p.any(), "min-p is a sampler of its own")


@kernelgate.kernel("filter_logits", arrays="torch", takes=_has_no_min_p)
def renorm(logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    return probs_or_greedy(_filtered(logits, temperature, top_k, top_p), logits, temperature)


@kernelgate.kernel("sample", arrays="torch", takes=_has_no_min_p)
def top_k_top_p(
    logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, seed: int
) -> Tensor:
    arguments = _softmax(logits, temperature), kept_by_top_k(top_k, logits), kept_by_top_p(top_p)
    ids = call("sampling:top_k_top_p_sampling_from_probs", *arguments, seed=seed, offset=0)
    return ids_or_greedy(ids, logits, temperature)


@kernelgate.kernel("sample", arrays="torch")
def renorm_then_min_p(
    logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor, seed: int
) -> Tensor:
    """As SGLang chains them."""
    probs = _filtered(logits, temperature, top_k, top_p)
    ids = call("sampling:min_p_sampling_from_probs", probs, min_p, seed=seed, offset=0)
    return ids_or_greedy(ids, logits, temperature)
