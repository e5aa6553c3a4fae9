"""filter_logits: logits f32 or bf16 [B, V] -> probs f32 [B, V]. Each row has settings of its own.

1. Divide by `temperature`. At 0, keep any one largest logit, and stop.
2. Keep the `top_k` largest; 0, or V and more, keeps all.
3. Keep the shortest descending prefix whose share of those reaches `top_p`; 1 keeps all.
4. Keep the tokens whose probability is at least `min_p` times the largest.
5. Renormalise.

Of equal logits across a cut, `all_ties` keeps all, `first_ties` the lowest indices, and `any` any
choice that keeps enough. -inf masks a token. A row with NaN, or all masked, is unspecified.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from kernelgate.dtypes import F32, F64, I32
from kernelgate.rules import Filtered

from ...define.axes import tensor
from ...define.geometry import require
from ...define.operation import Expected, Model, Stage, Stages, models, operation
from ...define.roundings import to_bf16, to_f16
from .cases import filter_drafts, filters_at
from .cuts import is_specified, period_of, rule_fields

PROFILES = ["any", "all_ties", "first_ties"]
INPUTS: dict[str, Any] = {
    "logits": "rows tokens",
    "temperature": tensor("rows", "f32"),
    "top_k": tensor("rows", "i32"),
    "top_p": tensor("rows", "f32"),
    "min_p": tensor("rows", "f32"),
}


def _same(values: np.ndarray) -> np.ndarray:
    return values


def softmax(z: np.ndarray, exp: Stage = np.exp, total: Stage = np.sum) -> np.ndarray:
    terms = exp(z - z.max())
    return np.asarray(terms / total(terms))


def by_top_k(ranked: np.ndarray, k: int) -> int:
    return k or len(ranked)


def by_top_p(ranked: np.ndarray, p: float, sums: Stage = np.cumsum) -> int:
    return 1 + int(np.sum(sums(softmax(ranked)) < p)) if p < 1 else len(ranked)


def by_min_p(ranked: np.ndarray, ratio: float) -> int:
    return int(np.sum(np.exp(ranked - ranked[0]) >= ratio)) if ratio else len(ranked)


def first_of(equal: np.ndarray, count: int) -> np.ndarray:
    return equal[:count]


def reference(
    logits: np.ndarray, temperature: np.ndarray, top_k: np.ndarray, top_p: np.ndarray,
    min_p: np.ndarray, *, profile: str = "any", dtype: np.dtype = F64, load: Stage = _same,
    settings: Stage = lambda *own: own, greedy: Stage = np.argmax, divide: Stage = np.divide,
    key: Stage = lambda z, t: z, by_top_k: Stage = by_top_k, by_top_p: Stage = by_top_p,
    by_min_p: Stage = by_min_p, order: Sequence[int] = (0, 1, 2),
    extends: Sequence[int] | None = None, among_ties: Stage = first_of,
    finish: Stage = lambda z, kept: softmax(z[kept]),
) -> np.ndarray:  # fmt: skip
    """The formula. Variants and mistakes replace its keyword-only stages.

    Each filter says how many of the descending logits stay. Those in `extends` keep their ties.
    """
    rows = period_of(logits, temperature, top_k, top_p, min_p)
    given = settings(*(np.resize(a, rows) for a in (temperature, top_k, top_p, min_p)))
    extends = (0, 1) if extends is None and profile == "all_ties" else extends or ()
    values, probs = load(logits.astype(dtype)), np.zeros((rows, logits.shape[1]), dtype)
    for row, (t, *limits) in enumerate(zip(*(a.tolist() for a in given), strict=True)):
        if not t or not is_specified(x := values[row % len(values)]):
            probs[row, greedy(values[row % len(values)])] = 1
            continue
        keys = key(z := divide(x, t), t)
        ranked = -np.sort(-keys)
        for step in order:
            count = min((by_top_k, by_top_p, by_min_p)[step](ranked, limits[step]), len(ranked))
            if step in extends and count:
                count = np.count_nonzero(ranked >= ranked[count - 1])
            ranked = ranked[:count] if count else np.array([np.nan])
        kept = keys > ranked[-1]
        kept[among_ties(np.flatnonzero(keys == ranked[-1]), len(ranked) - kept.sum())] = True
        probs[row, kept] = finish(z, kept) if kept.any() else 0
    return probs


def expect(
    logits: np.ndarray, temperature: np.ndarray, top_k: np.ndarray, top_p: np.ndarray,
    min_p: np.ndarray, *, profile: str,
) -> Expected:  # fmt: skip
    fields, counts, chosen = rule_fields(logits, temperature, top_k, top_p, min_p, profile)
    probs = np.zeros((len(chosen), logits.shape[1]), F32)
    for row in np.flatnonzero(fields["specified"]):
        x = logits[row % len(logits), chosen[row]].astype(F64)
        probs[row, chosen[row]] = softmax(x / fields["temperature"][row])
    return Expected({"probs": probs}, [Filtered("probs", **fields, counts=counts)])


def _fast_exp(power: np.ndarray) -> np.ndarray:
    terms = np.exp2(power * np.float32(np.log2(np.e)))
    return np.where(terms < 2.0**-126, 0, terms)


def _from_the_tail(ranked: np.ndarray, p: float) -> int:
    """As transformers does. PyTorch's running sum is no float32 chain, but a tree or in float64."""
    dropped = np.sum(np.cumsum(softmax(ranked)[::-1], dtype=F64).astype(F32) <= 1 - np.float32(p))
    return max(len(ranked) - int(dropped), 1) if p < 1 else len(ranked)


def _setting(place: int, edit: Stage) -> Stages:
    return {"settings": lambda *own: [edit(a) if i == place else a for i, a in enumerate(own)]}


def _only(live: Stage) -> Stages:
    """Tokens for whose index and count `live` is false are never seen."""
    return {"load": lambda x: np.where(live(np.arange(x.shape[1]), x.shape[1]), x, -np.inf)}


def _best_of_each_lane(x: np.ndarray) -> np.ndarray:
    lanes = np.pad(x, ((0, 0), (0, -x.shape[1] % 256)), constant_values=-np.inf)
    floor = np.sort(lanes.reshape(len(x), -1, 256), axis=1)[:, -4:][:, 0]
    return np.where(x >= floor[:, np.arange(x.shape[1]) % 256], x, -np.inf)


def _bisected(ranked: np.ndarray, p: float) -> int:
    """The threshold on the probability is found only to 2^-20."""
    probs = softmax(ranked)
    last = probs[min(by_top_p(ranked, p), len(ranked)) - 1]
    return int(np.sum(probs >= np.floor(last * 2**20) / 2**20))


def _signed_zeros(z: np.ndarray, _: float) -> np.ndarray:
    return np.where((z == 0) & np.signbit(z), -1e-30, z)


_temperature, _k, _p, _ratio = (partial(_setting, place) for place in range(4))
CORRECT: dict[str, Stages] = {
    "float32, with a serial running sum": {"dtype": F32},
    "a reciprocal temperature, a fast exp, and min-p on the logits": {
        "dtype": F32,
        "divide": lambda x, t: x * (1 / np.float32(t)),
        "by_min_p": lambda ranked, ratio: np.sum(ranked >= ranked[0] + np.log(F32.type(ratio))),
        "finish": lambda z, kept: softmax(z[kept], _fast_exp),
        "greedy": lambda x: len(x) - 1 - np.argmax(x[::-1]),
    },
    "the softmax first, and top-p from the tail": {
        "dtype": F32,
        "by_top_p": _from_the_tail,
        "finish": lambda z, kept: (probs := softmax(z)[kept]) / probs.sum(),
    },
}  # fmt: skip
_LAST_OF_TIES: Stages = {"extends": (), "among_ties": lambda equal, count: equal[-count:]}
_TIES: dict[str, tuple[Stages, str | None]] = {  # and the other profile in which each is correct
    "all ties are kept": ({"extends": (0, 1)}, "all_ties"),
    "ties go to the lowest indices": ({"extends": ()}, "first_ties"),
    "ties go to the highest indices": (_LAST_OF_TIES, None),
    "top-k keeps its ties, but top-p does not": ({"extends": (0,)}, None),
}
WRONG: dict[str, Stages] = {
    "the temperature is ignored": _temperature(np.sign),
    "the logits are multiplied by the temperature": {"divide": np.multiply},
    "the temperature is applied twice": _temperature(np.square),
    "the temperature comes after the filters": {"key": np.multiply},
    "a temperature of 0 is taken for 1": _temperature(lambda t: np.where(t, t, 1)),
    "a temperature under 0.1 is taken for 0": _temperature(lambda t: t * (t >= 0.1)),
    "the temperature is at least 0.01": _temperature(lambda t: np.where(t, t.clip(0.01), 0)),
    "every row has the first one's temperature": _temperature(lambda t: t[:1] + 0 * t),
    "every row has the batch's largest top_k": _k(lambda k: np.full_like(k, k.max())),
    "every row has the first one's top_p": _p(lambda p: p[:1] + 0 * p),
    "top_k is ignored": _k(np.zeros_like),
    "top-k keeps one token too many": {"by_top_k": lambda ranked, k: by_top_k(ranked, k) + 1},
    "top-k keeps one token too few": _k(lambda k: k - (k > 1)),
    "top_k is capped at 1,024": _k(lambda k: k.clip(max=1024)),
    "a top_k of 0 keeps one token": _k(lambda k: k.clip(1)),
    "a top_k of 0 keeps 256 tokens": _k(lambda k: np.where(k, k, 256)),
    "top_k is kept in 16 bits": _k(lambda k: k & 0xFFFF),
    "top_p is ignored": _p(np.ones_like),
    "top-p drops the token that reaches p": {
        "by_top_p": lambda ranked, p: max(by_top_p(ranked, p) - (p < 1), 1)},
    "top-p keeps one token too many": {"by_top_p": lambda ranked, p: by_top_p(ranked, p) + 1},
    "a top_p of 0 keeps nothing": {"by_top_p": lambda ranked, p: by_top_p(ranked, p) * (p > 0)},
    "a top_p of 0 keeps everything": _p(lambda p: np.where(p, p, 1)),
    "top-p counts the mass from before top-k": {"order": (1, 0, 2)},
    "top-p's running sum is kept in f16": {
        "by_top_p": partial(by_top_p, sums=partial(np.cumsum, dtype=np.float16))},
    "min_p is ignored": _ratio(np.zeros_like),
    "min-p comes before top-p": {"order": (2, 0, 1)},
    "min_p is not scaled by the largest probability": {
        "by_min_p": lambda ranked, ratio: max(int(np.sum(softmax(ranked) >= ratio)), 1)},
    "min-p demands more than its share": {"by_min_p": lambda ranked, ratio:
        max(int(np.sum(np.exp(ranked - ranked[0]) > ratio)), 1)},
    "ties across a cut are all dropped": {"extends": (),
        "among_ties": lambda equal, count: equal[: count * (count >= len(equal))]},
    "negative logits are ranked by their bits": {
        "key": lambda z, t: np.where((z < 0) & (z > -np.inf), z[z > -np.inf].min() - 1 - z, z)},
    "the search for the greedy token starts at 0": {"greedy": lambda x: np.argmax(x.clip(0))},
    "the greedy token's index is kept in 16 bits": {"greedy": lambda x: np.argmax(x) & 0xFFFF},
    "masked tokens count as 0": {"load": lambda x: np.where(x == -np.inf, 0, x)},
    "the peak is not subtracted": {
        "dtype": F32, "finish": lambda z, kept: np.exp(z[kept]) / np.exp(z[kept]).sum()},
    "tokens past the last whole vector are lost": _only(lambda i, n: i < max(n // 4 * 4, 4)),
    "tokens past 131,072 are lost": _only(lambda i, n: i < 1 << 17),
    "each of 256 lanes offers only its best four": {"load": _best_of_each_lane},
    "logits are rounded to bf16": {"load": to_bf16},
}  # fmt: skip
_SUBTLE: dict[str, Stages] = {  # too slight for draws to show
    "logits pass through f16": {"load": to_f16},
    "the logits over the temperature are rounded to bf16": {"divide": lambda x, t: to_bf16(x / t)},
    "tokens are ranked by their top 24 bits": {
        "key": lambda z, t: (z.astype(F32).view(I32) & -256).view(F32)},
    "1e-5 is added to the temperature": _temperature(lambda t: t + 1e-5 * (t > 0)),
    "top_p is rounded to bf16": _p(to_bf16),
    "a top_p over 0.999 is taken for 1": _p(lambda p: np.where(p > 0.9991, 1, p)),
    "a min_p under 1e-4 is taken for 0": _ratio(lambda ratio: ratio * (ratio >= 1e-4)),
    "a top_p of 1 is cut like any other": _p(lambda p: p.clip(max=1 - 2.0**-24)),
    "top-p's threshold is bisected 20 times": {"by_top_p": _bisected},
    "min_p is rounded to f16": _ratio(to_f16),
    "the kept probabilities are not renormalised": {"finish": lambda z, kept: softmax(z)[kept]},
    "1e-5 is added to the sum": {
        "finish": lambda z, kept: softmax(z[kept], total=lambda terms: terms.sum() + 1e-5)},
    "probabilities are rounded to f16": {"finish": lambda z, kept: to_f16(softmax(z[kept]))},
    "probabilities under exp(-20) are dropped": {
        "finish": lambda z, kept: softmax(z[kept], lambda power: np.exp(power) * (power > -20))},
}  # fmt: skip


def tie_models(reference: Stage) -> tuple[list[Model], list[Model]]:
    """Each way with ties is a variant in some profiles, and a mistake in the others."""
    variants, mistakes = [], []
    for name, (stages, own) in _TIES.items():
        if own != "first_ties":  # as the other variants do
            variants += models(reference, {name: stages}, "any")
        mistakes += models(reference, {name: stages}, *(p for p in PROFILES[1:] if p != own))
    zeros = {"-0 ranks under +0": {"key": _signed_zeros}}
    return variants, mistakes + models(reference, zeros, *PROFILES[1:])


_tie_variants, _tie_mistakes = tie_models(reference)


def check_settings(temperature: Any, top_k: Any, top_p: Any, min_p: Any, **_: Any) -> None:
    require((np.isfinite(temperature) & (temperature >= 0)).all(), "temperature must be 0 or more")
    require((top_k >= 0).all(), "top_k must be 0 or more")
    for name, values in ("top_p", top_p), ("min_p", min_p):
        require(((values >= 0) & (values <= 1)).all(), f"{name} must lie from 0 to 1")


OPERATION = operation(**INPUTS, probs=tensor("rows tokens", "f32"))(reference).using(
    name="filter_logits",
    family="sampling",
    profiles=PROFILES,
    expect=expect,
    input_types={"logits": ["f32", "bf16"]},
    admit=check_settings,
    cases=filter_drafts,
    at_shape=filters_at,
    variants=models(reference, CORRECT) + _tie_variants,
    mistakes=models(reference, WRONG | _SUBTLE) + _tie_mistakes,
)
