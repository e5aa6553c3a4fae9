"""The router's correct variants and known mistakes, over the stages of reference.py."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from kernelgate.dtypes import F32, F64, I32

from ...define.axes import tensor
from ...define.bounds import FLUSHED, U32
from ...define.operation import Model, Stage, Stages, models, operation, varied
from ...define.roundings import to_bf16, to_f16
from .bounds import PROFILES, expect
from .cases import RouterGeometry, at_shape, drafts
from .reference import (
    CLAMP,
    best_two,
    gather,
    keep_groups,
    largest,
    reference,
    row_max,
    row_sum,
    sigmoid,
    softmax,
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


def _by_tanh(x: np.ndarray, held: Stage = np.asarray) -> np.ndarray:
    return held(1 + held(np.tanh(x / 2))) / 2


def _less_bias(held: Stage) -> Stages:
    """The weights are the keys less the bias, so no score need be kept."""
    return {"gather": lambda s, key, ids: gather(held(held(key) - held(key - s)), key, ids)}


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


_IN_BF16 = _in_float32(
    softmax=lambda x: to_bf16(
        softmax(x, exp=lambda a: to_bf16(np.exp(a)), total=lambda p: to_bf16(row_sum(p)))
    ),
    sigmoid=lambda x: to_bf16(1 / to_bf16(1 + to_bf16(np.exp(-x)))),
    add_bias=lambda score, bias: to_bf16(score + to_bf16(bias)),
    keep_groups=partial(keep_groups, rank=lambda grouped: to_bf16(best_two(grouped))),
    normalize=lambda chosen: to_bf16(chosen / to_bf16(row_sum(chosen))),
    rescale=lambda weights, scale: to_bf16(weights * to_bf16(scale)),
)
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
_CORRECT_IF_BF16 = {
    "every step in bf16": _IN_BF16,
    "tanh, and the keys less the bias, in bf16": _IN_BF16
    | _less_bias(to_bf16)
    | {"sigmoid": partial(_by_tanh, held=to_bf16)},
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
    "softmax is used in place of sigmoid": {"scoring": "softmax"},
    "sigmoid overflows as e/(1+e)": _in_float32(sigmoid=lambda x: np.exp(x) / (1 + np.exp(x))),
    "the bias is ignored": {"bias": None},
    "the bias is subtracted": {"add_bias": np.subtract},
    "a bias of -inf is taken for 0": {"add_bias": lambda s, b: s + np.nan_to_num(b, neginf=0)},
    "groups are ignored": {"groups": 1, "top_groups": 1},
    "groups are strided, not contiguous": {"keep_groups": _strided_groups},
    "groups rank by their largest key": _ranking_groups(rank=partial(np.max, axis=2)),
    "groups rank by all their keys": _ranking_groups(rank=partial(np.sum, axis=2)),
    "a group's equal best keys count once": _ranking_groups(rank=_best_two_distinct),
    "groups are masked with 0, not -inf": _ranking_groups(masked=0.0),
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
    "weights are sorted apart from their ids": {"gather": lambda *a: -np.sort(-gather(*a))},
    "weights are not renormalised": {"renormalize": False},
    "weights are always renormalised": {"renormalize": True},
    "2^-14 is added to the sum": _guarded_by(CLAMP),
    "the sum covers 32 weights at most": {"normalize": lambda w: w / row_sum(w[:, :32] + 1e-30)},
    "weights are 1% too large": {"rescale": lambda weights, scale: weights * scale * 1.01},
    "the scale is ignored": {"scale": 1.0},
    "the scale is applied twice": {"rescale": lambda weights, scale: weights * scale**2},
    "weights are rounded to f16": {"rescale": lambda w, scale: to_f16(w * scale)},
}
_WRONG_IN_FLOAT32: dict[str, Stages] = {
    "a penalty by index breaks ties of groups": _ranking_groups(
        rank=lambda grouped: _less_by_index(best_two(grouped), 1e-6)
    ),
    "a penalty by index breaks ties": {"add_bias": lambda *a: _less_by_index(np.add(*a), 1e-8)},
    "the index is packed over a key's low 9 bits": _selecting_by(
        lambda key: (key.astype(F32).view(I32) & -512).view(F32)
    ),
    "1e-6 is added to the sum": _guarded_by(1e-6),
    "the bias is added in f16": {"add_bias": lambda score, bias: to_f16(score + bias)},
}
# What a later profile admits is a mistake in those before it.
_ADMITTED_FROM: dict[str, dict[str, Stages]] = {
    "unclamped": {
        "the sum has no clamp, but 1e-20 added": _guarded_by(1e-20),
        "a sum of 0 is not guarded": _in_float32(**_guarded_by(0)),
    },
    "fast": {
        "sigmoid through tanh cancels": _in_float32(sigmoid=_by_tanh),
        "weights are the keys less the bias": _less_bias(partial(np.asarray, dtype=F32)),
    },
    "bf16": {
        "scores are rounded to bf16": _on_scores(to_bf16),
        "the bias is rounded to bf16": {"add_bias": lambda score, bias: score + to_bf16(bias)},
        "keys are compared in bf16": _selecting_by(to_bf16),
        "weights are rounded to bf16": {"rescale": lambda w, scale: to_bf16(w * scale)},
    },
}
_BIASES_ELSEWHERE = {
    "logit_bias": "the bias is added to the logits",
    "logit_keys": "the keys are the logits plus the bias",
}
_CHAIN = [profile for profile in PROFILES if profile not in _BIASES_ELSEWHERE]


def _variants() -> Iterator[Model]:
    yield from models(reference, _CORRECT, *_CHAIN)
    yield from models(reference, _CORRECT_IF_UNORDERED, *_CHAIN[1:])
    yield from models(reference, _CORRECT_IF_BF16, "bf16")
    for first, table in _ADMITTED_FROM.items():
        yield from models(reference, table, *_CHAIN[_CHAIN.index(first) :])
    for profile in _BIASES_ELSEWHERE:
        yield from _with_bias_of(profile, _CORRECT | _ADMITTED_FROM["unclamped"])


def _mistakes() -> Iterator[Model]:
    yield from models(reference, _WRONG, *_CHAIN)
    yield from models(reference, _WRONG_IF_ORDERED, "ordered")
    yield from models(reference, _WRONG_IN_FLOAT32, *_CHAIN[:-1])
    for first, table in _ADMITTED_FROM.items():
        yield from models(reference, table, *_CHAIN[: _CHAIN.index(first)])
    for profile, name in _BIASES_ELSEWHERE.items():
        others = (other for other in PROFILES if other != profile)
        yield varied(reference, name, *others, bias_to=PROFILES[profile].bias_to)
        yield from _with_bias_of(
            profile, {n: _WRONG[n] for n in _WRONG if n.startswith("the bias")}
        )
    yield varied(reference, "the bias is added to the scores", *_BIASES_ELSEWHERE)


def _with_bias_of(profile: str, table: dict[str, Stages]) -> list[Model]:
    return models(partial(reference, bias_to=PROFILES[profile].bias_to), table, profile)


def _admit(logits: Any, bias: Any = None, **options: Any) -> None:
    RouterGeometry(*logits.shape, bias=bias is not None, **options)


OPERATION = operation(
    logits="tokens experts",
    bias=tensor("experts", "f32"),
    ids=tensor("tokens slots", "i32"),
    weights=tensor("tokens slots", "f32"),
)(reference).using(
    name="router",
    family="router",
    profiles=list(PROFILES),
    expect=expect,
    input_types={"logits": ["f32", "bf16"]},
    admit=_admit,
    cases=drafts,
    at_shape=at_shape,
    variants=list(_variants()),
    mistakes=list(_mistakes()),
)
