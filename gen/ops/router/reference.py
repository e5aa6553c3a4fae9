"""router: logits f32 or bf16 [T, E] -> ids int32 [T, k], weights f32 [T, k].

    score   = softmax(logits) or sigmoid(logits)
    key     = score + bias             -inf outside the top_groups best of `groups` contiguous
                                       groups, which rank by the sum of their two largest keys
    ids     = the k largest keys       descending; the smallest index wins a tie
    weights = scale · score[ids] / max(sum of score[ids], 2^-14), or undivided if not `renormalize`

The clamp binds only for softmax without bias or groups; elsewhere a row whose sum is under 2^-13
need only have finite weights. bounds.py has what the other profiles change.
A bias of -inf ranks an expert last. A row with a NaN score, or whose best groups may hold fewer
than k finite keys, need only have distinct ids in range, and changes no other row.
"""

from functools import partial

import numpy as np

from kernelgate.dtypes import F64, I32

from ...define.operation import Arrays, Stage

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
    bias_to: str = "scores",
) -> Arrays:  # fmt: skip
    """The formula. Variants and mistakes replace its keyword-only stages."""
    x = logits.astype(dtype)
    if bias is not None and bias_to == "logits":
        x, bias = add_bias(x, bias), None
    score = {"softmax": softmax, "sigmoid": sigmoid}[scoring](x)
    key = x if bias_to == "logit keys" else score
    key = key if bias is None else add_bias(key, bias)
    ids = select(keep_groups(key, groups, top_groups), k)
    chosen = gather(score, key, ids)
    weights = rescale(normalize(chosen) if renormalize else chosen, scale)
    return {"ids": ids.astype(I32), "weights": weights}
