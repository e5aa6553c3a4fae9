"""rope: q [B, S, Hq, D], k [B, S, Hkv, D], positions int32 [B, S] -> q_out, k_out.

    frequency = theta^(-2i / rotary_dim)                for pair i of the first rotary_dim elements
    scaled    = frequency · (kept + (1 - kept) / factor)   `scaling` says how much of each is kept
    cos, sin  = of position · scaled, times YaRN's attention_factor

Pairs then turn as in rope_apply, and the elements from rotary_dim on are copied.
"""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np

from kernelgate.dtypes import F32, F64, cast, rounded

from ...define.axes import tensor
from ...define.bounds import U32, bounded
from ...define.geometry import require
from ...define.operation import Arrays, Expected, Model, Stage, Stages, models, operation
from ...define.primitives import SINE_ERROR
from ...define.roundings import to_bf16, to_f16, truncated
from . import rope_apply
from .cases import (
    CONTEXT,
    LAST_POSITION,
    RopeGeometry,
    explicit_scaling,
    rope_at_shape,
    rope_drafts,
)
from .rope_apply import Pair, rotate

Scaling = Mapping[str, Any]


def frequencies(theta: float, rotary_dim: int, width: int) -> np.ndarray:
    return theta ** (-np.arange(0, rotary_dim, 2) / rotary_dim)


def llama3_kept(frequency: np.ndarray, theta: float, scaling: Scaling) -> np.ndarray:
    """Rises with the turns that a pair makes in the original context."""
    low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
    return np.clip((scaling[CONTEXT] * frequency / math.tau - low) / (high - low), 0, 1)


def yarn_ends(count: int, theta: float, scaling: Scaling) -> tuple[float, float]:
    """The pairs that make beta_fast and beta_slow turns in the original context."""
    low, high = (
        count * math.log(scaling[CONTEXT] / (math.tau * scaling[beta]), theta)
        for beta in ("beta_fast", "beta_slow")
    )
    return (math.floor(low), math.ceil(high)) if scaling["truncate"] else (low, high)


def yarn_range(count: int, theta: float, scaling: Scaling) -> tuple[float, float]:
    low, high = yarn_ends(count, theta, scaling)
    return max(low, 0), min(high, 2 * count - 1)


def yarn_kept(
    frequency: np.ndarray, theta: float, scaling: Scaling, ends: Stage = yarn_range
) -> np.ndarray:
    low, high = ends(len(frequency), theta, scaling)
    pair = np.arange(len(frequency), dtype=frequency.dtype)
    return 1 - np.clip((pair - low) / (high - low or 0.001), 0, 1)


def rescale(
    frequency: np.ndarray,
    theta: float,
    scaling: Scaling,
    llama3: Stage = llama3_kept,
    yarn: Stage = yarn_kept,
) -> np.ndarray:
    share: dict[str, Stage] = {"linear": lambda *_: 0, "llama3": llama3, "yarn": yarn}
    kept = share[scaling["rope_type"]](frequency, theta, scaling)
    return frequency * (kept + (1 - kept) / scaling["factor"])


def angles(positions: np.ndarray, frequency: np.ndarray) -> np.ndarray:
    return positions[..., None].astype(frequency.dtype) * frequency


def cos_sin(angle: np.ndarray) -> Pair:
    return np.cos(angle), np.sin(angle)


def gain(scaling: Scaling) -> float:
    return scaling.get("attention_factor", 1.0)


def reference(
    q: np.ndarray, positions: np.ndarray, theta: float, rotary_dim: int | None = None,
    scaling: Scaling | None = None, *, frequencies: Stage = frequencies, rescale: Stage = rescale,
    angles: Stage = angles, cos_sin: Stage = cos_sin, gain: Stage = gain, **rest: Any,
) -> Arrays:  # fmt: skip
    frequency = frequencies(theta, rotary_dim or q.shape[-1], q.shape[-1])
    if scaling:
        frequency = rescale(frequency, theta, scaling)
    tables = cos_sin(angles(positions, frequency))
    cos, sin = (table.astype(F64) * (gain(scaling) if scaling else 1) for table in tables)
    return rotate(q, cos=cos, sin=sin, **rest)


# The bounds are derived by hand. Running the formula would give pair 0's angle an error, which
# hides a sine without range reduction, and would not admit frequencies by repeated multiplication.


def _frequency_and_error(
    theta: float, dim: int, scaling: Scaling | None, last: int, is_fast: bool
) -> Pair:
    """Each pair's frequency, and the error of its angle for each unit of position."""
    frequency = frequencies(theta, dim, dim)
    # Repeated multiplication costs 2 U a pair: the ratio's own error, and a rounding. A power,
    # its reciprocal and the product with the position cost 4 U.
    # Three roundings of the exponent cost 3 U · ln(1 / frequency), which is more in a narrow head.
    # Up to position 7 that moves an angle by under 7 · 3 / e U, which SINE_ERROR has to spare.
    per_pair = 2 if last <= 7 else max(2, 6 * math.log(theta) / dim)
    relative = U32 * (per_pair * np.arange(len(frequency)) + 4)
    if is_fast:
        # __powf's exponent has a logarithm and a division of 2 ulp each, and a product. Its exp2 is
        # 2 ulp, and 1 / theta and the angle round. The sine cuts a product with a float32 1/2π.
        relative = np.maximum(relative, U32 * (9 * np.abs(np.log(frequency)) + 6)) + 3 * U32
    if not scaling:
        relative[0] = 3 * U32 * is_fast  # the angle is the position itself
        return frequency, frequency * relative

    # `kept` takes four roundings of its own, and its slope magnifies the errors of its arguments.
    kept_error: Any = 0
    if scaling["rope_type"] == "llama3":
        low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
        turns = np.minimum(scaling[CONTEXT] * frequency / math.tau, high)
        kept_error = 4 * U32 + turns * (relative + 4 * U32) / (high - low)
    elif scaling["rope_type"] == "yarn":
        low, high = yarn_range(len(frequency), theta, scaling)
        kept_error = 4 * U32 * (1 + max(low, abs(high)) / (abs(high - low) or 1))
    scaled = rescale(frequency, theta, scaling)
    return scaled, scaled * (relative + 4 * U32) + frequency * kept_error


def _product_drift(values: np.ndarray, table: Pair, profile: str) -> np.ndarray:
    """The worst error of values times a table, given as its exact entries and their errors.

    Every head shares a table's error, so none of it averages out. Rounding is monotonic: whatever
    lies between two ends is rounded to something between their roundings.
    """
    wide, (exact, error) = values.astype(F64), (part[:, :, None] for part in table)
    drift = np.abs(wide) * error
    if profile == "half" and values.dtype != F32:
        for end in exact - error, exact + error:
            for factor in end, rounded(end, values.dtype):
                for product in wide * factor, rounded(wide * factor, values.dtype):
                    drift = np.maximum(drift, np.abs(product - wide * exact))
    # In float32 the product rounds, and so does the sum, by at most U of its terms.
    return drift + 2 * U32 * (np.abs(wide * exact) + drift)


def expect(
    q: np.ndarray, k: np.ndarray, positions: np.ndarray, theta: float, mode: str = "half",
    layout: str = "BSND", rotary_dim: int | None = None, scaling: Scaling | None = None, *,
    profile: str,
) -> Expected:  # fmt: skip
    dim = rotary_dim or q.shape[-1]
    last, is_fast = positions.max(), profile == "fast"
    frequency, frequency_error = _frequency_and_error(theta, dim, scaling, last, is_fast)
    waves = cos_sin(angles(positions, frequency))
    off, factor = np.abs(angles(positions, frequency_error)), gain(scaling or {})
    # A gain and its product round. Applied after the tables, products or sums have been rounded, it
    # moves those three roundings to values that the bounds do not follow.
    unit = float(ml_dtypes.finfo(q.dtype if profile == "half" else F32).eps) / 2
    gain_error = 0 if factor == 1 else 4 * unit

    def table(value: np.ndarray, slope: np.ndarray) -> Pair:
        error = np.abs(slope) * off + off**2 / 2 + SINE_ERROR  # Taylor's theorem
        return factor * value, factor * (error + gain_error * (np.abs(value) + error))

    def turn_drift(x: np.ndarray, y: np.ndarray, *_: Any) -> Pair:
        of = partial(_product_drift, profile=profile)
        return of(x, cos) + of(y, sin), of(y, cos) + of(x, sin)

    cos, sin = table(*waves), table(*waves[::-1])
    turned = partial(rotate, q, k, cos[0], sin[0], mode, layout)
    exact, drifts = turned(), turned(turn=turn_drift)
    for drift in drifts.values():
        drift[..., dim:] = 0  # copies must be exact
    rules = [bounded(name, want, q.dtype, drift=drifts[name]) for name, want in exact.items()]
    return Expected({name: cast(want, q.dtype) for name, want in exact.items()}, rules)


def _exponents(dim: int) -> np.ndarray:
    return np.arange(0, dim, 2, dtype=F32) / dim


def _by_power(theta: float, dim: int, width: int) -> np.ndarray:
    return 1 / np.float32(theta) ** _exponents(dim)


def _by_exp2(theta: float, dim: int, width: int) -> np.ndarray:
    return np.exp2(-_exponents(dim) * np.log2(np.float32(theta)))


def _by_fast_power(theta: float, dim: int, width: int) -> np.ndarray:
    """As __powf may give it, with its logarithm and its exp2 each an ulp too large."""
    logarithm = np.nextafter(np.log2(1 / np.float32(theta)), 0, dtype=F32)
    power = np.exp2(_exponents(dim) * logarithm)
    return np.minimum(np.nextafter(power, 2, dtype=F32), 1)


def _by_ratio(theta: float, dim: int, width: int) -> np.ndarray:
    ratio = np.float32(theta) ** np.float32(-2 / dim)
    return np.cumprod(np.array([1] + [ratio] * (dim // 2 - 1), F32))


def _fast_cos_sin(angle: np.ndarray) -> Pair:
    """As the hardware does it: a float32 count of turns, whose sine is good to 2^-21."""
    turns = truncated(rounded(angle, F32) * rounded(1 / math.tau, F32), F32)
    cos, sin = np.rint(np.multiply(cos_sin(turns * math.tau), 2**21)) / 2**21
    return cos, sin


def _reduced_by(period: Any) -> Stage:
    return lambda angle: angle - period * np.rint(angle / period)


def _on_angles(edit: Stage, then: Stage = cos_sin) -> Stages:
    return {"cos_sin": lambda angle: then(edit(angle))}


def _on_positions(edit: Stage) -> Stages:
    return {"angles": lambda positions, frequency: angles(edit(positions), frequency)}


def _on_frequencies(edit: Stage) -> Stages:
    return {"frequencies": lambda *arguments: edit(frequencies(*arguments))}


def _assuming(**keys: Any) -> Stages:
    return {"rescale": lambda f, theta, scaling: rescale(f, theta, {**scaling, **keys})}


def _keeping(**shares: Any) -> Stages:
    return {"rescale": partial(rescale, **shares)}


def _yarn_between(ends: Stage) -> Stages:
    return _keeping(yarn=partial(yarn_kept, ends=ends))


def _split_at_half_head(mode: str, count: int, width: int) -> tuple[slice, slice]:
    first, second = rope_apply.pairs(mode, count, width)
    return first, slice(width // 2, width // 2 + count) if mode == "half" else second


def _at_end_of_head(mode: str, count: int, width: int) -> list[np.ndarray]:
    return [np.arange(width - 2 * count, width)[at] for at in rope_apply.pairs(mode, count, width)]


def _to_tf32(positions: np.ndarray) -> np.ndarray:
    return to_f16(positions / 1024) * 1024  # f16's digits, with more range


def _uncopied(**case: Any) -> Arrays:
    outputs = reference(**case)
    for out in outputs.values():
        out[..., case.get("rotary_dim") or out.shape[-1] :] = 0
    return outputs


def _gain_on_whole_head(**case: Any) -> Arrays:
    factor = gain(case.get("scaling") or {})
    return {name: factor * out for name, out in reference(**case, gain=lambda _: 1).items()}


_CORRECT_ANGLES: dict[str, Stages] = {
    "float32 powers of theta": {"frequencies": _by_power},
    "float32 exp2 of a logarithm": {"frequencies": _by_exp2},
    "repeated multiplication in float32": {"frequencies": _by_ratio},
    "fast sine after range reduction": _on_angles(_reduced_by(math.tau), _fast_cos_sin),
}
_CORRECT_IF_FAST: dict[str, Stages] = {
    "fast sine without range reduction": {"cos_sin": _fast_cos_sin},
    "angles are reduced by a float32 2π": _on_angles(_reduced_by(rounded(math.tau, F32))),
    "a fast power of theta and a fast sine": {
        "frequencies": _by_fast_power,
        "cos_sin": _fast_cos_sin,
    },
}
_WRONG_ANGLES: dict[str, Stages] = {
    "theta is fixed at 10,000": {"theta": 1e4},
    "theta is rounded to bf16": {"frequencies": lambda t, *d: frequencies(float(to_bf16(t)), *d)},
    "the exponent is i, not 2i": _on_frequencies(np.sqrt),
    "frequencies are in reverse order": _on_frequencies(np.flip),
    "frequencies are rounded to bf16": _on_frequencies(to_bf16),
    "frequencies are rounded to f16": _on_frequencies(to_f16),
    "the exponent is over D, not rotary_dim": {
        "frequencies": lambda theta, dim, width: frequencies(theta, width, width)[: dim // 2]
    },
    "rotary_dim is ignored": {"rotary_dim": None},
    "pairs are split at D/2, not rotary_dim/2": {"pairs": _split_at_half_head},
    "the last rotary_dim elements turn, not the first": {"pairs": _at_end_of_head},
    "positions count from 1": _on_positions(lambda p: p + 1),
    "the token's index is its position": _on_positions(lambda p: np.indices(p.shape)[1]),
    "positions are taken to be consecutive": _on_positions(
        lambda p: p[:, :1] + np.arange(p.shape[1])
    ),
    "every sequence has the first one's positions": _on_positions(lambda p: p[:1]),
    "positions are read as [S, B]": _on_positions(lambda p: p.reshape(p.shape[::-1]).T),
    "positions are rounded to bf16": _on_positions(to_bf16),
    "positions are rounded to tf32": _on_positions(_to_tf32),
    "positions wrap at 16 bits": _on_positions(lambda p: p % 65536),
    "positions stop at 131,071": _on_positions(partial(np.minimum, 131071)),
    "angles are rounded to bf16": _on_angles(to_bf16),
    "scaling is ignored": {"scaling": None},
    "every scaling is taken for linear": _assuming(rope_type="linear"),
    "the factor multiplies frequencies": {
        "rescale": lambda f, theta, s: rescale(f, theta, {**s, "factor": 1 / s["factor"]})
    },
    "the original context is fixed at 8,192": _assuming(**{CONTEXT: 8192}),
    "llama3's bands are fixed at 1 and 4": _assuming(low_freq_factor=1, high_freq_factor=4),
    "llama3's middle band is not blended": _keeping(llama3=lambda *a: llama3_kept(*a) > 0),
    "YaRN's ramp is reversed": _keeping(yarn=lambda *a: 1 - yarn_kept(*a)),
    "YaRN's betas are fixed at 32 and 1": _assuming(beta_fast=32, beta_slow=1),
    "YaRN's range is always truncated": _assuming(truncate=True),
    "YaRN's range is never truncated": _assuming(truncate=False),
    "YaRN's range may start below 0": _yarn_between(yarn_ends),
    "YaRN's range stops at the last pair": _yarn_between(
        lambda count, *a: np.clip(yarn_ends(count, *a), 0, count - 1)
    ),
    "attention_factor is ignored": {"gain": lambda _: 1},
    "attention_factor is squared": {"gain": lambda scaling: gain(scaling) ** 2},
    "attention_factor is derived from the factor": {
        "gain": lambda s: 1 + 0.1 * math.log(s["factor"]) * (s["rope_type"] == "yarn")
    },
}


def _admit(q: Any, positions: Any, scaling: Any = None, **more: Any) -> dict[str, Any]:
    RopeGeometry(1, 1, 1, q.shape[-1], rotary_dim=more.get("rotary_dim"), scaling=scaling)
    is_within = ((positions >= 0) & (positions <= LAST_POSITION)).all()
    require(is_within, f"positions must lie from 0 to {LAST_POSITION:,}")
    whole = explicit_scaling(scaling or {}, LAST_POSITION + 1)
    require(not whole or CONTEXT not in whole or scaling.get(CONTEXT), f"scaling lacks {CONTEXT}")
    return {"scaling": whole}


OPERATION = operation(**rope_apply.TENSORS, positions=tensor("sequences tokens", "i32"))(
    reference
).using(
    name="rope",
    family="rope",
    batch="tokens",
    profiles=["f32", "half", "fast"],
    expect=expect,
    admit=_admit,
    cases=rope_drafts,
    at_shape=rope_at_shape,
    variants=models(reference, _CORRECT_ANGLES)
    + models(reference, _CORRECT_IF_FAST, "fast")
    + rope_apply.correct_turns(partial(reference, frequencies=_by_power)),
    mistakes=[
        *models(reference, _WRONG_ANGLES),
        *models(reference, _CORRECT_IF_FAST, "f32", "half"),
        *rope_apply.wrong_turns(reference, "fast"),
        Model("elements from rotary_dim on are not copied", _uncopied),
        Model("attention_factor scales the copied elements", _gain_on_whole_head),
    ],
)
