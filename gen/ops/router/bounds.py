"""The router's rule in each profile. docs/router.md has the derivation."""

from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from kernelgate.dtypes import F32, F64, I32, cast
from kernelgate.rules import TopK
from kernelgate.rules.topk import margin_of, slacks_of

from ...define.bounds import FLUSHED, U32, UBF16
from ...define.operation import Expected
from .reference import (
    CLAMP,
    best_two,
    gather,
    largest,
    reference,
    row_max,
    row_sum,
    sigmoid,
    softmax,
)

_GUARD = 1e-20  # what engines without the clamp add to the sum, if anything


@dataclass(frozen=True)
class Arithmetic:
    is_clamped: bool = False
    tanh_error: float = 0.0  # absolute, in a sigmoid as (1 + tanh(x / 2)) / 2
    key_rounding: float = 0.0  # which a weight inherits when it is the key less the bias
    rounding: float = 0.0  # of scores and weights, beside float32's
    bias_to: str = "scores"


PROFILES = {
    "ordered": Arithmetic(is_clamped=True),
    "unordered": Arithmetic(is_clamped=True),
    "unclamped": Arithmetic(),
    # tanhf is 2 ulp off, which is 2 U just under 1. Halved that is U, and the sum rounds too.
    "fast": Arithmetic(tanh_error=2 * U32, key_rounding=U32),
    # Here it is tanh that rounds, by half an ulp under 1. That covers tanh.approx's 2^-11 too.
    "bf16": Arithmetic(tanh_error=UBF16 / 4, key_rounding=UBF16, rounding=UBF16),
    "logit_bias": Arithmetic(bias_to="logits"),
    "logit_keys": Arithmetic(bias_to="logit keys"),
}


def _exp_error(argument: np.ndarray) -> np.ndarray:
    """Relative. A fast exp is 2 ulp off, and rounds its argument, log2 e and their product.

    Beyond ±128 the result is flushed or infinite, so the error grows no further.
    """
    return U32 * (4 + 3 * np.fmin(np.abs(argument), 128))


def _score_errors(
    x: np.ndarray, score: np.ndarray, scoring: str, lost: np.ndarray | float
) -> tuple[np.ndarray, np.ndarray]:
    """The relative error of each score, and that of the denominator which a row's scores share.

    `lost` is the relative error of exp(x) that comes from an error in x.
    """
    if scoring == "sigmoid":
        # exp's error reaches the score times 1 - score. The sum rounds, and a division is 2 ulp.
        return (1 - score) * (_exp_error(x) + lost) + 6 * U32, np.zeros((len(x), 1))
    # Logits under 1,024 may be multiplied by log2 e, and rounded, before their peak is subtracted.
    own = _exp_error(x - row_max(x)) + lost + U32 * (np.fmin(np.abs(x), 1024) + 4)
    # A serial addition loses at most U of the total, or its whole term; a tree has 16 levels.
    return own, row_sum(score * own) + row_sum(np.minimum(score, U32)) + 16 * U32


def _rounding(key: np.ndarray, unit: float = U32) -> np.ndarray:
    return np.where(np.isinf(key), 0, unit * np.abs(key))


def _twins(x: np.ndarray, bias: np.ndarray) -> np.ndarray:
    """A number for each expert, equal within a row where both logits and biases are equal."""
    logit_class, bias_class = (np.unique(a, return_inverse=True)[1] for a in (x, bias))
    classes = logit_class.reshape(x.shape) * len(bias) + bias_class
    return np.unique(classes, return_inverse=True)[1].reshape(x.shape).astype(I32)


def _group_outranks(
    key: np.ndarray, margin: np.ndarray, twin: np.ndarray | None, groups: int, rounding: float
) -> np.ndarray:
    if groups == 1:
        return np.zeros((len(key), 1, 1), bool)
    shape = len(key), groups, -1
    key, error = key.astype(F64).reshape(shape), margin.reshape(shape)
    error = error + _rounding(key, U32 + 2 * rounding)  # sums of two round once more
    low, high = key - error, key + error
    ahead = best_two(low)[:, :, None] > best_two(high)[:, None]
    if twin is None:
        return ahead
    # Groups tie exactly when their best two are twins, and no other expert could replace either.
    twin, best = twin.reshape(key.shape), largest(key, 2)
    leaders = np.sort(np.take_along_axis(twin, best, axis=2), axis=2)
    leads = (twin[..., None] == leaders[:, :, None]).any(axis=3)
    settled = (leads | (high < np.take_along_axis(low, best, 2).min(2, keepdims=True))).all(axis=2)
    tied = (leaders[:, :, None] == leaders[:, None]).all(axis=3)
    return ahead | np.triu(tied & settled[:, :, None] & settled[:, None], 1)


def clamp_proof(experts: int, k: int) -> str:
    """The k largest of E scores that sum to 1 sum to at least k/E, and equal scores attain it."""
    premise = f"router top-{k} of {experts}: the sum is at least {k}/{experts}"
    if Fraction(k, experts) >= CLAMP:
        return f"{premise} >= 2^-14, so the clamp is unreachable"
    return f"{premise} < 2^-14, so equal logits reach the clamp"


def expect(
    logits: np.ndarray, k: int, bias: np.ndarray | None = None, scoring: str = "softmax",
    renormalize: bool = True, scale: float = 1.0, groups: int = 1, top_groups: int = 1, *,
    profile: str,
) -> Expected:  # fmt: skip
    """A choice has no error bound that running the formula could give, so its rule is by hand."""
    allowed, x = PROFILES[profile], logits.astype(F64)
    at_clamp = renormalize and scoring == "softmax" and bias is None and groups == 1
    options = scoring, renormalize, scale, groups, top_groups
    exact = reference(logits, k, bias, *options, bias_to=allowed.bias_to)
    lost: np.ndarray | float = 0.0
    if bias is None and allowed.bias_to == "logit keys" and groups > 1:
        # Single experts rank alike by logit and by score, but pairs do not.
        bias = np.zeros(x.shape[1])
    if bias is not None and allowed.bias_to == "logits":
        x, bias = x + bias, None
        lost = 2 * np.expm1(np.fmin(np.abs(np.nan_to_num(x.astype(F32) - x)), 32))
    score = sigmoid(x) if scoring == "sigmoid" else softmax(x)
    specified = ~np.isnan(score).any(axis=1)
    x[~specified], score[~specified] = 0, 0
    own, shared = _score_errors(x, score, scoring, lost)

    # Without bias the shared error scales all keys alike, and cannot reorder them.
    key, key_error = score, score * own + FLUSHED
    if bias is not None and allowed.bias_to == "scores":
        key = score + bias
        key_error += score * shared + _rounding(key)
    elif bias is not None:  # one rounding, which may tie two keys but never swaps them
        key, key_error = (x + bias).astype(F32), np.zeros(x.shape, F32)
        specified &= ~np.isnan(key).any(axis=1)

    # Renormalising cancels the shared error unless the clamp acts, and adds k scores. A division
    # of 2 ulp, the scale's own rounding and its product make 6 U more.
    cancels = renormalize & (row_sum(gather(score, key, exact["ids"])) >= 2 * CLAMP)
    row_error = np.where(cancels, 0, shared) + U32 * (6 + k * renormalize)
    # In bf16 the sum, the quotient, the scale and the product round.
    row_error += (1 + allowed.rounding) ** (2 * renormalize + 2 * (scale != 1)) - 1
    equal_biases = np.zeros(x.shape[1]) if bias is None else bias
    twin = _twins(x, equal_biases) if profile == "ordered" else None
    slacks = {
        "slack": allowed.tanh_error * (scoring == "sigmoid")
        + _GUARD * (renormalize and not allowed.is_clamped),
        # exp, the denominator and the quotient round. So do the bias, which is at most the key
        # and the score together, and the key.
        "score_slack": (1 + allowed.rounding) ** (3 + (bias is not None)) - 1,
        "key_slack": (allowed.key_rounding + allowed.rounding) * (bias is not None),
    }
    margin = margin_of(key, key_error, slacks_of(score, key, **slacks))
    outranks = _group_outranks(key, margin, twin, groups, allowed.rounding)
    if top_groups < groups:
        # A mask of -inf ties the other groups' experts with the excluded ones; dropping does not.
        finite = np.isfinite(key).reshape(len(x), groups, -1).sum(axis=2)
        may_be_kept = outranks.sum(axis=1) < top_groups
        specified &= np.sort(np.where(may_be_kept, finite, k))[:, :top_groups].sum(axis=1) >= k
    rule = TopK(
        ids="ids",
        weights="weights",
        specified=specified,
        key=key,
        key_error=key_error,
        twin=twin,
        group_outranks=outranks & specified[:, None, None],
        top_groups=top_groups,
        score=score,
        score_error=own.astype(F32),
        row_error=row_error[:, 0],
        scale=scale,
        floor=CLAMP if renormalize else None,
        free_below=2 * CLAMP if renormalize and not (at_clamp and allowed.is_clamped) else 0.0,
        **slacks,
    )
    return Expected(
        {"ids": exact["ids"], "weights": cast(exact["weights"], F32)},
        [rule],
        [clamp_proof(x.shape[1], k)] if at_clamp else [],
    )
