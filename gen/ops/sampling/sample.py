"""sample: draws ids int32 [B] from the probabilities of filter_logits, with the same profiles.

The generator is the kernel's own, seeded by `seed`, and rows are independent. A row with NaN, or
all masked, needs only an id in range.
"""

from typing import Any

import numpy as np

from kernelgate.dtypes import F32, I32, bits_of
from kernelgate.errors import Unsupported
from kernelgate.rules import Drawn
from kernelgate.tiled import Tiled, repeats

from ...define.axes import tensor
from ...define.draws import Draws
from ...define.geometry import require
from ...define.operation import Expected, Stage, Stages, models, operation
from ...define.roundings import to_bf16
from . import filter_logits
from .cases import sample_drafts, samples_at
from .cuts import rule_fields

CHANCE = 1e-12  # so that a whole run, with every guard's launches, stays under 1e-6
_MOST_NOISE = 1 << 19


def uniforms(seed: int, size: Any) -> np.ndarray:
    return Draws(seed, "sample").uniform("u", size, 0, 1)


def inverse_cdf(probs: np.ndarray, u: np.ndarray) -> np.ndarray:
    sums = np.cumsum(probs)
    return np.searchsorted(sums, u * sums[-1], "right").clip(max=len(probs) - 1)


def reference(
    logits: np.ndarray, temperature: np.ndarray, top_k: np.ndarray, top_p: np.ndarray,
    min_p: np.ndarray, seed: int, *, profile: str = "any", uniforms: Stage = uniforms,
    pick: Stage = inverse_cdf, store: Stage = lambda ids, logits: ids, **stages: Any,
) -> np.ndarray:  # fmt: skip
    """The formula. Variants and mistakes replace its keyword-only stages, or the filter's."""
    given = logits, temperature, top_k, top_p, min_p
    probs, rows = filter_logits.reference(*given, profile=profile, **stages), max(map(len, given))
    u, ids = uniforms(seed, rows), np.zeros(rows, I32)
    for row, own in enumerate(probs):
        if len(tokens := np.flatnonzero(own > 0)):
            ids[row :: len(probs)] = tokens[pick(own[tokens], u[row :: len(probs)])]
    return np.asarray(store(ids, logits))


def expect(
    logits: np.ndarray, temperature: np.ndarray, top_k: np.ndarray, top_p: np.ndarray,
    min_p: np.ndarray, seed: int, *, profile: str,
) -> Expected:  # fmt: skip
    given = logits, temperature, top_k, top_p, min_p
    fields, _, chosen = rule_fields(*given, profile)
    u = uniforms(seed, max(map(len, given)))
    ids, period = np.zeros(len(u), I32), len(chosen)
    for row in np.flatnonzero(fields["specified"]):
        z = logits[row % len(logits), chosen[row]].astype(float) / fields["temperature"][row]
        ids[row::period] = chosen[row][inverse_cdf(filter_logits.softmax(z), u[row::period])]
    return Expected({"ids": ids}, [Drawn("ids", **fields, chance=CHANCE)])


def _racing(score: Stage) -> Stages:
    """The token with the best score wins, given its probability and a uniform of its own."""

    def pick(probs: np.ndarray, u: np.ndarray) -> np.ndarray:
        if len(u) * len(probs) > _MOST_NOISE:
            raise Unsupported
        noise = uniforms(int(u[0] * 2**32), (len(u), len(probs)))
        return np.asarray(np.argmax(score(probs, noise), axis=1))

    return {"pick": pick}


def _gumbel(probs: np.ndarray, u: np.ndarray) -> np.ndarray:
    return np.asarray(np.log(probs) - np.log(-np.log(u)))


def _uniform(edit: Stage) -> Stages:
    return {"uniforms": lambda seed, rows: edit(uniforms(seed, rows))}


def _of_bits(bits: int) -> Stage:
    return lambda u: np.floor(u * 2**bits) / 2**bits


def _stream(row_of: Stage) -> Stages:
    return _uniform(lambda u: u[row_of(np.arange(len(u)))])


def _descending(probs: np.ndarray, u: np.ndarray) -> np.ndarray:
    order = np.argsort(-probs)
    return order[inverse_cdf(probs[order], u)]


def _serial(probs: np.ndarray, u: np.ndarray) -> np.ndarray:
    """What the sum falls short of 1 goes to the last token."""
    return np.searchsorted(np.cumsum(probs, dtype=F32), u).clip(max=len(probs) - 1)


def _lost_rows(ids: np.ndarray, logits: np.ndarray) -> np.ndarray:
    return np.where(np.resize(np.isfinite(logits.astype(F32).max(axis=1)), len(ids)), ids, -1)


_CORRECT: dict[str, Stages] = {
    "a float32 running sum, and a uniform of 24 bits": {"dtype": F32, "pick": _serial}
    | _uniform(_of_bits(24)),
}
_OTHER_DRAWS: dict[str, Stages] = {  # the profiles do not bear on these, so one is enough
    "the running sum descends": {"pick": _descending},
    "Gumbel noise in float32": _racing(lambda probs, u: _gumbel(probs, u).astype(F32)),
}
_WRONG: dict[str, Stages] = {
    "the likeliest token is always drawn": {"pick": lambda probs, u: np.argmax(probs)},
    "kept tokens are all as likely": {"pick": lambda probs, u: inverse_cdf(probs**0, u)},
    "the token after the right one is drawn": {
        "pick": lambda probs, u: (inverse_cdf(probs, u) + 1).clip(max=len(probs) - 1)},
    "what was cut goes to the last token": {
        "finish": lambda z, kept: filter_logits.softmax(z)[kept], "pick": _serial},
    "the running sum is kept in f16": {"pick": lambda probs, u: np.searchsorted(
        np.cumsum(probs, dtype=np.float16), u).clip(max=len(probs) - 1)},
    "the uniform has 8 bits": _uniform(_of_bits(8)),
    "the uniform has 16 bits": _uniform(_of_bits(16)),
    "the uniform is rounded to bf16": _uniform(to_bf16),
    "the uniform lies under one half": _uniform(lambda u: u / 2),
    "the uniforms are evenly spaced": _uniform(lambda u: (u[0] + 0.618034 * np.arange(len(u))) % 1),
    "all rows have one uniform": _stream(np.zeros_like),
    "neighbouring rows share a uniform": _stream(lambda row: row // 2),
    "the stream repeats after 132 rows": _stream(lambda row: row % 132),
    "the stream repeats after 1,024 rows": _stream(lambda row: row % 1024),
    "the stream repeats after 65,536 rows": _stream(lambda row: row % 65536),
    "Gumbel noise comes from 8 bits": _racing(lambda p, u: _gumbel(p, _of_bits(8)(u) + 2.0**-9)),
    "Gumbel noise is added to logits of 20 in bf16": _racing(
        lambda p, u: to_bf16(20 + _gumbel(p, u))),
    "Gumbel noise has the wrong sign": _racing(lambda p, u: p * -np.log(u)),
    "the noise is uniform, not exponential": _racing(np.divide),
    "a row's noise is that of the row before, moved by a token": _racing(lambda p, u: _gumbel(
        p, u.ravel()[np.arange(len(u))[:, None] + np.arange(len(p))])),
    "ids are kept in 16 bits": {"store": lambda ids, logits: ids & 0xFFFF},
    "a row with nothing to draw gives -1": {"store": _lost_rows},
}  # fmt: skip

_tie_variants, _tie_mistakes = filter_logits.tie_models(reference)


def _admit(seed: int, **arrays: Any) -> dict[str, Tiled]:
    """The rows that repeat. A rule on frequencies sees all at once, so one input stays whole."""
    filter_logits.check_settings(**arrays)
    periods = range(1, min(len(arrays["logits"]) // 256, 64) + 1)
    period = next(
        (n for n in periods if all(repeats(bits_of(a), (n,)) for a in arrays.values())), 0
    )
    advice = "repeat up to 64 rows at least 256 times, as np.tile does"
    require(period, f"draws are judged by their frequencies, so {advice}")
    return {name: Tiled(a[:period], a.shape) for name, a in arrays.items() if name != "temperature"}


OPERATION = operation(**filter_logits.INPUTS, ids=tensor("rows", "i32"))(reference).using(
    name="sample",
    family="sampling",
    profiles=filter_logits.PROFILES,
    expect=expect,
    input_types=filter_logits.OPERATION.input_types,
    admit=_admit,
    cases=sample_drafts,
    at_shape=samples_at,
    variants=models(reference, _CORRECT)
    + models(reference, _OTHER_DRAWS, "any")
    + _tie_variants[:2],
    mistakes=models(reference, _WRONG | filter_logits.WRONG) + _tie_mistakes,
)
