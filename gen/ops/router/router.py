"""router: logits f32 or bf16 [T, E] -> ids int32 [T, k], weights f32 [T, k].

    score   = softmax(logits) or sigmoid(logits)
    key     = score + bias             -inf outside the top_groups best of `groups` contiguous
                                       groups, which rank by the sum of their two largest keys
    ids     = the k largest keys       descending; the smallest index wins a tie
    weights = scale · score[ids] / max(sum of score[ids], 2^-14), or undivided if not `renormalize`

Profile `unordered` admits any order and any choice among ties. The clamp binds only for softmax
without bias or groups; elsewhere a row whose sum is under 2^-13 need only have finite weights.
A bias of -inf ranks an expert last. A row with a NaN score, or whose best groups may hold fewer
than k finite keys, need only have distinct ids in range, and changes no other row.
"""

from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np

from kernelgate.dtypes import F32, F64, I32, cast
from kernelgate.rules import TopK

from ...define.axes import tensor
from ...define.bounds import FLUSHED, U32
from ...define.operation import Arrays, Expected, Model, Stage, Stages, models, operation
from ...define.roundings import to_bf16, to_f16
from .cases import at_shape, drafts

CLAMP = 2.0**-14

row_max: Stage = partial(np.max, axis=1, keepdims=True)
row_sum: Stage = partial(np.sum, axis=1, keepdims=True)


def softmax(
    x: np.ndarray, peak: Stage = row_max, exp: Stage = np.exp, total: Stage = row_sum
) -> np.ndarray:
    powers = exp(x - peak(x))
    return powers / total(powers)


def sigmoid(x: np.ndarray, exp: Stage = np.exp) -> np.ndarray:
    return 1 / (1 + exp(-x))


def largest(key: np.ndarray, k: int) -> np.ndarray:
    return np.argsort(-key, axis=-1, kind="stable")[..., :k]


def best_two(grouped: np.ndarray) -> np.ndarray:
    return np.sort(grouped, axis=2)[:, :, -2:].sum(axis=2)


def keep_groups(
    key: np.ndarray, groups: int, top_groups: int,
    rank: Stage = best_two, select: Stage = largest, masked: float = -np.inf,
) -> np.ndarray:  # fmt: skip
    grouped = key.reshape(len(key), groups, -1)
    kept = np.zeros((len(key), groups), bool)
    np.put_along_axis(kept, select(rank(grouped), top_groups), True, axis=1)
    return np.where(kept[:, :, None], grouped, masked).reshape(key.shape)


def gather(score: np.ndarray, key: np.ndarray, ids: np.ndarray) -> np.ndarray:
    return np.take_along_axis(score, ids, axis=1)


def normalize(chosen: np.ndarray) -> np.ndarray:
    return chosen / np.maximum(row_sum(chosen), CLAMP)


def reference(
    logits: np.ndarray, k: int, bias: np.ndarray | None = None, scoring: str = "softmax",
    renormalize: bool = True, scale: float = 1.0, groups: int = 1, top_groups: int = 1, *,
    dtype: np.dtype = F64, softmax: Stage = softmax, sigmoid: Stage = sigmoid,
    add_bias: Stage = np.add, keep_groups: Stage = keep_groups, select: Stage = largest,
    gather: Stage = gather, normalize: Stage = normalize, rescale: Stage = np.multiply,
) -> Arrays:  # fmt: skip
    """The formula. Variants and mistakes replace its keyword-only stages."""
    score = {"softmax": softmax, "sigmoid": sigmoid}[scoring](logits.astype(dtype))
    key = score if bias is None else add_bias(score, bias)
    ids = select(keep_groups(key, groups, top_groups), k)
    chosen = gather(score, key, ids)
    weights = rescale(normalize(chosen) if renormalize else chosen, scale)
    return {"ids": ids.astype(I32), "weights": weights}


def _exp_error(argument: np.ndarray) -> np.ndarray:
    """Relative. A fast exp is 2 ulp off, and rounds its argument, log2 e and their product.

    Beyond ±128 the result is flushed or infinite, so the error grows no further.
    """
    return U32 * (4 + 3 * np.fmin(np.abs(argument), 128))


def _score_errors(x: np.ndarray, score: np.ndarray, scoring: str) -> tuple[np.ndarray, np.ndarray]:
    """The relative error of each score, and that of the denominator which a row's scores share."""
    if scoring == "sigmoid":
        # exp's error reaches the score times 1 - score. The sum rounds, and a division is 2 ulp.
        return (1 - score) * _exp_error(x) + 6 * U32, np.zeros((len(x), 1))
    # Logits under 1,024 may be multiplied by log2 e, and rounded, before their peak is subtracted.
    own = _exp_error(x - row_max(x)) + U32 * (np.fmin(np.abs(x), 1024) + 4)
    # A serial addition loses at most U of the total, or its whole term; a tree has 16 levels.
    return own, row_sum(score * own) + row_sum(np.minimum(score, U32)) + 16 * U32


def _rounding(key: np.ndarray) -> np.ndarray:
    return np.where(np.isinf(key), 0, U32 * np.abs(key))


def _twins(x: np.ndarray, bias: np.ndarray) -> np.ndarray:
    """A number for each expert, equal within a row where both logits and biases are equal."""
    logit_class, bias_class = (np.unique(a, return_inverse=True)[1] for a in (x, bias))
    classes = logit_class.reshape(x.shape) * len(bias) + bias_class
    return np.unique(classes, return_inverse=True)[1].reshape(x.shape).astype(I32)


def _group_outranks(
    key: np.ndarray, error: np.ndarray, twin: np.ndarray | None, groups: int
) -> np.ndarray:
    key, error = (a.reshape(len(a), groups, -1) for a in (key, error))
    error = error + _rounding(key)  # sums of two round once more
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
    exact = reference(logits, k, bias, scoring, renormalize, scale, groups, top_groups)
    x = logits.astype(F64)
    score = sigmoid(x) if scoring == "sigmoid" else softmax(x)
    specified = ~np.isnan(score).any(axis=1)
    x[~specified], score[~specified] = 0, 0
    own, shared = _score_errors(x, score, scoring)

    # Without bias the shared error scales all keys alike, and cannot reorder them.
    key, key_error = score, score * own + FLUSHED
    if bias is not None:
        key = score + bias
        key_error += score * shared + _rounding(key)
    twin = _twins(x, np.zeros(x.shape[1]) if bias is None else bias)
    ties = twin if profile == "ordered" else None
    group_outranks = _group_outranks(key, key_error, ties, groups)
    if top_groups < groups:
        # A mask of -inf ties the other groups' experts with the excluded ones; dropping does not.
        finite = np.isfinite(key).reshape(len(x), groups, -1).sum(axis=2)
        may_be_kept = group_outranks.sum(axis=1) < top_groups
        specified &= np.sort(np.where(may_be_kept, finite, k))[:, :top_groups].sum(axis=1) >= k

    clamps = renormalize and scoring == "softmax" and bias is None and groups == 1
    # Renormalising cancels the shared error unless the clamp acts, and adds k scores. A division
    # of 2 ulp, the scale's own rounding and its product make 6 U more.
    cancels = renormalize & (row_sum(gather(score, key, exact["ids"])) >= 2 * CLAMP)
    row_error = np.where(cancels, 0, shared) + U32 * (6 + k * renormalize)
    rule = TopK(
        ids="ids",
        weights="weights",
        specified=specified,
        key=key,
        key_error=key_error,
        twin=ties,
        group_outranks=group_outranks & specified[:, None, None],
        top_groups=top_groups,
        score=score,
        score_error=own.astype(F32),
        row_error=row_error[:, 0],
        scale=scale,
        floor=CLAMP if renormalize else None,
        free_below=2 * CLAMP if renormalize and not clamps else 0.0,
    )
    return Expected(
        {"ids": exact["ids"], "weights": cast(exact["weights"], F32)},
        [rule],
        [clamp_proof(x.shape[1], k)] if clamps else [],
    )


def _fast_exp(x: np.ndarray) -> np.ndarray:
    power = np.exp2(x * np.float32(np.log2(np.e))) * np.float32(1 + 2 * U32)
    return np.where(power < FLUSHED, 0, power)


def _serial_sum(x: np.ndarray) -> np.ndarray:
    return np.cumsum(x, axis=1)[:, -1:]


def _online_softmax(x: np.ndarray, start: float = -3e38) -> np.ndarray:
    peak, total = np.full((len(x), 1), start, x.dtype), np.zeros((len(x), 1), x.dtype)
    for part in np.array_split(x, min(8, x.shape[1]), axis=1):
        raised = np.maximum(peak, row_max(part))
        peak, total = raised, total * np.exp(peak - raised) + row_sum(np.exp(part - raised))
    return np.exp(x - peak) * (1 / total)


def _last_of_ties(key: np.ndarray, k: int) -> np.ndarray:
    return key.shape[1] - 1 - largest(key[:, ::-1], k)


def _lane_order(key: np.ndarray, k: int) -> np.ndarray:
    order = np.argsort(np.arange(key.shape[1]) % 32, kind="stable")
    return order[largest(key[:, order], k)]


def _repeated_argmax(
    mark: float = -np.inf, strike: Stage = lambda key, index, winner: index == winner
) -> Stages:
    """After each of k searches, the experts that `strike` names get the mark for a key."""

    def select(key: np.ndarray, k: int) -> np.ndarray:
        winners, index = [], np.arange(key.shape[1])
        for _ in range(k):
            winners.append(np.argmax(key, axis=1, keepdims=True))
            key = np.where(strike(key, index, winners[-1]), mark, key)
        return np.hstack(winners)

    return {"select": select}


def _selecting_by(edit: Stage) -> Stages:
    return {"select": lambda key, k: largest(edit(key), k)}


def _less_by_index(values: np.ndarray, step: float) -> np.ndarray:
    return values - step * np.arange(values.shape[1])


def _whole_warps(x: np.ndarray) -> np.ndarray:
    return np.arange(x.shape[1]) < max(32, x.shape[1] // 32 * 32)


def _padded_softmax(x: np.ndarray) -> np.ndarray:
    return softmax(np.pad(x, ((0, 0), (0, -x.shape[1] % 32))))[:, : x.shape[1]]


def _strided_groups(key: np.ndarray, groups: int, top_groups: int) -> np.ndarray:
    order = np.argsort(np.arange(key.shape[1]) % groups, kind="stable")
    return keep_groups(key[:, order], groups, top_groups)[:, np.argsort(order)]


def _best_two_distinct(grouped: np.ndarray) -> np.ndarray:
    best = grouped.max(axis=2, keepdims=True)
    return best[:, :, 0] + np.where(grouped < best, grouped, -np.inf).max(axis=2)


def _bias_in_logits(logits: np.ndarray, bias: np.ndarray | None = None, **case: Any) -> Arrays:
    return reference(logits if bias is None else logits.astype(F64) + bias, **case)


def _guarded_by(epsilon: float) -> Stages:
    return {"normalize": lambda chosen: chosen / (row_sum(chosen) + epsilon)}


def _in_float32(**changes: Stage) -> Stages:
    return {"dtype": F32, **changes}


def _on_logits(edit: Stage) -> Stages:
    return {"softmax": lambda x: softmax(edit(x)), "sigmoid": lambda x: sigmoid(edit(x))}


def _on_scores(edit: Stage) -> Stages:
    return {"softmax": lambda x: edit(softmax(x)), "sigmoid": lambda x: edit(sigmoid(x))}


def _ranking_groups(**changes: Any) -> Stages:
    return {"keep_groups": partial(keep_groups, **changes)}


_IN_INDEX_ORDER = _in_float32(select=lambda key, k: np.sort(largest(key, k), axis=1))
_CORRECT = {
    "float32": _in_float32(),
    "fast exp, flushed subnormals and serial sums": _in_float32(
        softmax=partial(softmax, exp=_fast_exp, total=_serial_sum),
        sigmoid=partial(sigmoid, exp=_fast_exp),
        normalize=lambda chosen: chosen * (1 / np.maximum(_serial_sum(chosen), CLAMP)),
    ),
    "online softmax": _in_float32(softmax=_online_softmax),
    "logits scaled by log2 e first": _in_float32(
        softmax=lambda x: softmax(x * np.float32(np.log2(np.e)), exp=np.exp2)
    ),
    "other groups are dropped, not masked": _ranking_groups(masked=np.nan),
}
_CORRECT_IF_UNORDERED = {
    "winners in index order": _IN_INDEX_ORDER,
    "ties to the largest index": {"select": _last_of_ties} | _ranking_groups(select=_last_of_ties),
}
_WRONG_IF_ORDERED: dict[str, Stages] = {
    "group ties go to the largest index": _ranking_groups(select=_last_of_ties),
    "ties go to the largest index": {"select": _last_of_ties},
    "ties go to the smallest lane, not index": {"select": _lane_order},
    "winners are in index order": _IN_INDEX_ORDER,
    "winners ascend": {"select": lambda key, k: largest(key, k)[:, ::-1]},
}
_WRONG: dict[str, Stages] = {
    "the peak is not subtracted": _in_float32(softmax=partial(softmax, peak=np.zeros_like)),
    "the search for the peak starts at 0": _in_float32(
        softmax=partial(softmax, peak=lambda x: np.maximum(row_max(x), 0))
    ),
    "one peak serves every row": _in_float32(softmax=partial(softmax, peak=np.max)),
    "exp2 is used without log2 e": {"softmax": partial(softmax, exp=np.exp2)},
    "padding counts as logits of 0": {"softmax": _padded_softmax},
    "a slice of -inf gives NaN": {"softmax": partial(_online_softmax, start=-np.inf)},
    "logits are rounded to bf16": _on_logits(to_bf16),
    "logits are rounded to f16": _on_logits(to_f16),
    "scores are rounded to bf16": _on_scores(to_bf16),
    "softmax is used in place of sigmoid": {"scoring": "softmax"},
    "sigmoid overflows as e/(1+e)": _in_float32(sigmoid=lambda x: np.exp(x) / (1 + np.exp(x))),
    "sigmoid through tanh cancels": _in_float32(sigmoid=lambda x: (1 + np.tanh(x / 2)) / 2),
    "the bias is ignored": {"bias": None},
    "the bias is subtracted": {"add_bias": np.subtract},
    "the bias is rounded to bf16": {"add_bias": lambda score, bias: score + to_bf16(bias)},
    "the bias is added in f16": {"add_bias": lambda score, bias: to_f16(score + bias)},
    "a penalty by index breaks ties": {"add_bias": lambda *a: _less_by_index(np.add(*a), 1e-8)},
    "a bias of -inf is taken for 0": {"add_bias": lambda s, b: s + np.nan_to_num(b, neginf=0)},
    "groups are ignored": {"groups": 1, "top_groups": 1},
    "groups are strided, not contiguous": {"keep_groups": _strided_groups},
    "groups rank by their largest key": _ranking_groups(rank=partial(np.max, axis=2)),
    "groups rank by all their keys": _ranking_groups(rank=partial(np.sum, axis=2)),
    "a group's equal best keys count once": _ranking_groups(rank=_best_two_distinct),
    "a penalty by index breaks ties of groups": _ranking_groups(
        rank=lambda grouped: _less_by_index(best_two(grouped), 1e-6)
    ),
    "groups are masked with 0, not -inf": _ranking_groups(masked=0.0),
    "keys are compared in bf16": _selecting_by(to_bf16),
    "the index is packed over a key's low 9 bits": _selecting_by(
        lambda key: (key.astype(F32).view(I32) & -512).view(F32)
    ),
    "negative keys are compared as integers": _selecting_by(
        lambda key: key.astype(F32).view(I32).astype(F64)
    ),
    "the search for the best key starts at -1": _selecting_by(partial(np.maximum, -1)),
    "experts past the last whole warp are never chosen": _selecting_by(
        lambda key: np.where(_whole_warps(key), key, -np.inf)
    ),
    "a chosen key is marked with 0": _repeated_argmax(0),
    "a chosen key is marked with -inf, which other keys may be": _repeated_argmax(),
    "keys equal to a chosen one are dropped with it": _repeated_argmax(
        strike=lambda key, i, won: key == row_max(key)
    ),
    "each lane offers only its best expert": _repeated_argmax(
        strike=lambda _, i, won: i % 32 == won % 32
    ),
    "a NaN row chooses expert 0 in every slot": {
        "select": lambda key, k: largest(key, k) * ~np.isnan(row_max(key))
    },
    "ids are kept in 8 bits": {"select": lambda key, k: largest(key, k) % 256},
    "weights include the bias": {"gather": lambda score, key, ids: gather(key, key, ids)},
    "weights are the keys less the bias": {
        "gather": lambda s, key, ids: gather(key.astype(F32) - (key - s).astype(F32), key, ids)
    },
    "weights are sorted apart from their ids": {"gather": lambda *a: -np.sort(-gather(*a))},
    "weights are not renormalised": {"renormalize": False},
    "weights are always renormalised": {"renormalize": True},
    "the sum has no clamp, but 1e-20 added": _guarded_by(1e-20),
    "a sum of 0 is not guarded": _in_float32(**_guarded_by(0)),
    "2^-14 is added to the sum": _guarded_by(CLAMP),
    "1e-6 is added to the sum": _guarded_by(1e-6),
    "the sum covers 32 weights at most": {"normalize": lambda w: w / row_sum(w[:, :32] + 1e-30)},
    "the scale is ignored": {"scale": 1.0},
    "the scale is applied twice": {"rescale": lambda weights, scale: weights * scale**2},
    "weights are rounded to bf16": {"rescale": lambda weights, scale: to_bf16(weights * scale)},
    "weights are rounded to f16": {"rescale": lambda weights, scale: to_f16(weights * scale)},
}

OPERATION = operation(
    logits="tokens experts",
    bias=tensor("experts", "f32"),
    ids=tensor("tokens slots", "i32"),
    weights=tensor("tokens slots", "f32"),
)(reference).using(
    name="router",
    family="router",
    profiles=["ordered", "unordered"],
    expect=expect,
    cases=drafts,
    at_shape=at_shape,
    variants=models(reference, _CORRECT) + models(reference, _CORRECT_IF_UNORDERED, "unordered"),
    mistakes=[
        *models(reference, _WRONG),
        *models(reference, _WRONG_IF_ORDERED, "ordered"),
        Model("the bias is added to the logits", _bias_in_logits),
    ],
)
