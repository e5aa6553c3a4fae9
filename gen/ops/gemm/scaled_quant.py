"""scaled_quant: each `group` values of a row of x [M, K] become codes `a` under one `scale`.

    format   a                                  scale [M, K / group]
    e4m3     x / scale                          f32: peak / 448
    int8     x / scale, within ±127             f32: peak / 127
    nvfp4    x · global_scale / scale, packed   uint8: e4m3(global_scale · peak / 6)
    mxfp4    x / scale, packed                  uint8: 127 + ⌊log2 peak⌋ - 2

With rule="ceil", the scale is the power of two at or above peak / 448, / 127 or / 6. Codes
saturate. Either neighbour of a near-tie passes. A group whose peak is under 1e-4, or whose nvfp4
scale rounds to 0, may have any scale, and must decode to within its peak + 1e-4.
"""

import numpy as np

from kernelgate.dtypes import E4M3, F32, F64, I8, cast, rounded
from kernelgate.rules.scaled import LEAST_PEAK, NEAR_TIE, Scaled, nearest_codes

from ...define.axes import tensor
from ...define.geometry import require
from ...define.operation import Arrays, Expected, Stage, Stages, models, operation
from ...define.roundings import to_bf16, to_f16, without_f16_subnormals
from ...formats import fp4, fp8
from ..edits import only, stored_transposed
from .quant_cases import LEVELS, ScaledQuant, at_shape, drafts


def peak_of(groups: np.ndarray) -> np.ndarray:
    return np.abs(groups).max(axis=-1, keepdims=True)


def scale_of(peak: np.ndarray, format: str, rule: str | None) -> np.ndarray:
    ideal = peak / LEVELS[format][-1]
    if format == "nvfp4":
        return rounded(ideal, E4M3)
    if rule == "ceil":
        fraction, exponent = np.frexp(ideal)
        return np.ldexp(1.0, (exponent - (fraction == 0.5)).clip(-127, 127))
    if format == "mxfp4":
        return np.ldexp(1.0, (np.frexp(peak)[1] - 3).clip(-127, 127))
    return rounded(ideal, F32)


def divide(groups: np.ndarray, scale: np.ndarray) -> np.ndarray:
    return np.where(scale == 0, 0, groups / scale)


def scaled_quant(
    x: np.ndarray,
    global_scale: np.ndarray | None = None,
    *,
    format: str,
    group: int,
    rule: str | None = None,
    read: Stage = lambda x, gain: x * gain,
    peak_of: Stage = peak_of,
    scale_of: Stage = scale_of,
    divide: Stage = divide,
    encode: Stage = nearest_codes,
    pack: Stage = fp4.pack,
    store: Stage = np.asarray,
) -> Arrays:
    gain = 1.0 if global_scale is None else float(global_scale[0])
    groups = read(x.astype(F64), gain).reshape(len(x), -1, group)
    scale = scale_of(peak_of(groups), format, rule)
    a = encode(divide(groups, scale), format).reshape(x.shape)
    scale = store(np.broadcast_to(scale, (*groups.shape[:2], 1))[..., 0])
    if format in fp4.BLOCKS:
        return {"a": pack(a), "scale": fp4.pack_scales(scale, format)}
    return {"a": cast(a, I8 if format == "int8" else E4M3), "scale": cast(scale, F32)}


def expect(
    x: np.ndarray,
    global_scale: np.ndarray | None = None,
    *,
    format: str,
    group: int,
    rule: str | None = None,
) -> Expected:
    gain = 1.0 if global_scale is None else float(global_scale[0])
    peak = peak_of(x.astype(F64).reshape(len(x), -1, group))[..., 0]
    limits = np.array([scale_of(gain * peak * (1 + s * NEAR_TIE), format, rule) for s in (-1, 1)])
    if rule or format == "mxfp4":  # a power of two is no midpoint: it is its own floor and ceiling
        edge = peak / (LEVELS[format][-1] if rule else 1)
        limits = np.where(np.frexp(edge)[0] == 0.5, scale_of(peak, format, rule), limits)
    limits[:, (peak < LEAST_PEAK) | (limits[0] == 0)] = np.nan
    outputs = scaled_quant(x, global_scale, format=format, group=group, rule=rule)
    return Expected(outputs, [Scaled("a", "scale", format, x, gain, limits.astype(F32))])


def _in_f32(values: np.ndarray) -> np.ndarray:
    return rounded(values, F32)


def _with_scale(change: Stage, *formats: str) -> Stages:
    """The change gets the right scale, the peak and the largest code."""

    def changed(peak: np.ndarray, format: str, rule: str | None) -> np.ndarray:
        scale = scale_of(peak, format, rule)
        applies = not formats or format in formats or rule in formats
        return change(scale, peak, LEVELS[format][-1]) if applies else scale

    return {"scale_of": changed}


def _by_reciprocal(peak: np.ndarray, format: str, rule: str | None) -> np.ndarray:
    top = LEVELS[format][-1]
    is_divided = rule or format != "mxfp4"
    return scale_of(_in_f32(peak * _in_f32(1 / top)) * top if is_divided else peak, format, rule)


def _stepping(to_level: Stage) -> Stages:
    """`to_level` rounds a place among the format's magnitudes."""

    def encode(values: np.ndarray, format: str) -> np.ndarray:
        levels = LEVELS[format]
        place = np.interp(np.abs(values), levels, np.arange(len(levels)))
        return np.copysign(levels[to_level(place).astype(int)], values)

    return {"encode": encode}


def _of_part(keep: Stage) -> Stages:
    """The peak sees only some places i of the group's n."""
    return {"peak_of": lambda g: peak_of(only(keep, 2)(g))}


def _power(log: Stage, to_integer: Stage) -> Stage:
    return lambda _, peak, top: np.exp2(to_integer(log(np.maximum(peak, 1e-10) / top)))


_CORRECT: dict[str, Stages] = {
    "the reference": {},
    "float32 reciprocals": {
        "read": lambda x, gain: _in_f32(x * gain),
        "scale_of": _by_reciprocal,
        "divide": lambda groups, scale: _in_f32(groups * _in_f32(divide(1.0, scale))),  # type: ignore[arg-type]
    },
    "a peak of at least 1e-10": {"peak_of": lambda groups: peak_of(groups).clip(1e-10)},
    "a scale of 1 for a tiny peak": _with_scale(lambda s, peak, _: np.where(peak < 1e-6, 1, s)),
    "ties round away from zero": _stepping(lambda place: np.floor(place + 0.5)),
}
_WRONG: dict[str, Stages] = {
    "the peak is the largest value, not magnitude":
        {"peak_of": lambda g: g.max(2, keepdims=True).clip(0)},
    "the peak misses the last element": _of_part(lambda i, n: i < n - 1),
    "the peak misses the elements past a multiple of 8": _of_part(lambda i, n: i < n & -8),
    "the peak covers only half of the group's threads": _of_part(lambda i, n: i % 16 < 8),
    "the peak covers only the first 8,192 elements": _of_part(lambda i, n: i < 8192),
    "a row's peak serves all its groups": {"peak_of": lambda g: peak_of(g).max(1, keepdims=True)},
    "the peak is not reset between rows": {"peak_of": lambda g: np.maximum.accumulate(peak_of(g))},
    "the peak is kept in bf16": {"peak_of": lambda g: to_bf16(peak_of(g))},
    "x passes through f16": {"read": lambda x, gain: to_f16(x) * gain},
    "f16 subnormals are flushed in x": {"read": lambda x, gain: without_f16_subnormals(x) * gain},
    "a group of zeros divides by zero": {"divide": np.divide},
    "the peak is at least 1 / 512": {"peak_of": lambda groups: peak_of(groups).clip(2.0**-9)},
    "an epsilon of 1e-6 is added to the peak": {"peak_of": lambda g: peak_of(g) + 1e-6},
    "the scale takes the peak to 240, as for e4m3fnuz":
        _with_scale(lambda s, *_: s * 448 / 240, "e4m3"),
    "the scale takes the peak to 127.5": _with_scale(lambda s, *_: s * 127 / 127.5, "int8"),
    "the scale passes through f16": _with_scale(lambda s, *_: to_f16(s), "e4m3", "int8"),
    "the scale's reciprocal is stored":
        {"store": lambda scale: divide(1.0, scale)},  # type: ignore[arg-type]
    "the scales are stored column-major": {"store": stored_transposed},
    "the reciprocal is kept in f16":
        {"divide": lambda g, s: g * to_f16(divide(1.0, s))},  # type: ignore[arg-type]
    "the quotient passes through f16": {"divide": lambda g, s: to_f16(divide(g, s))},
    "the quotient passes through bf16": {"divide": lambda g, s: to_bf16(divide(g, s))},
    "codes are made before the scale is rounded": {"divide": lambda g, s: g * divide(
        np.ceil(np.abs(divide(g, s)).max(2, keepdims=True)), peak_of(g))},
    "codes are truncated": _stepping(np.floor),
    "halves round up, not away from zero, after a cut":
        {"encode": lambda v, f: np.trunc(v + 0.5) if f == "int8" else nearest_codes(v, f)},
    "subnormal codes are flushed": {"encode": lambda v, f:
        (c := nearest_codes(v, f)) * (np.abs(c) >= (fp8.SMALLEST_NORMAL if f == "e4m3" else 1))},
    "a code past the largest wraps": {"encode": lambda v, f:
        nearest_codes(v, f) * ((np.abs(v) <= 7) | (f not in fp4.BLOCKS))},
    "the even element goes into the high nibble":
        {"pack": lambda a: (b := fp4.pack(a)) >> 4 | b << 4},
    "rule is ignored": {"rule": None},
    "rule ceil rounds to the nearest power": _with_scale(_power(np.log2, np.rint), "ceil"),
    "rule ceil doubles a power of two":
        _with_scale(_power(np.log2, lambda e: np.floor(e) + 1), "ceil"),
    "mxfp4 rounds mantissas from 1.75 up": {"scale_of": lambda peak, format, rule:
        scale_of(peak * (8 / 7 if (format, rule) == ("mxfp4", None) else 1), format, rule)},
    "mxfp4's exponent lacks its - 2": _with_scale(lambda s, *_: 4 * s, "mxfp4"),
    "global_scale is ignored": {"global_scale": None},
    "global_scale divides": {"read": lambda x, gain: x / gain},
    "nvfp4's subnormal scales are flushed":
        _with_scale(lambda s, *_: fp8.without_subnormals(s), "nvfp4"),
    "nvfp4's scale is at least 2^-6": _with_scale(lambda s, *_: s.clip(2.0**-6), "nvfp4"),
    "nvfp4's scale becomes NaN past 448":
        _with_scale(lambda s, peak, _: np.where(peak > 6 * 464, np.nan, s), "nvfp4"),
}  # fmt: skip

_CODE_TYPES = {"e4m3": "e4m3", "int8": "i8"}


def _admit(x: np.ndarray, format: str, group: int, rule: str | None = None, **more: object) -> None:
    require(rule in (None, "ceil"), 'rule must be "ceil", or not given')
    (m, k), is_scaled = x.shape, "global_scale" in more
    ScaledQuant(m, k, format=format, group=group, ceil=bool(rule), global_scale=is_scaled)
    require(np.isfinite(x.astype(F32)).all(), "x must be finite")


OPERATION = operation(
    x="rows terms",
    global_scale=tensor("1", "f32"),
    a=tensor(
        lambda format: "rows bytes" if format in fp4.BLOCKS else "rows terms",
        lambda format: _CODE_TYPES.get(format, "u8"),
    ),
    scale=tensor("rows groups", lambda format: "u8" if format in fp4.BLOCKS else "f32"),
)(scaled_quant).using(
    family="gemm",
    profiles=["f32"],
    expect=expect,  # by hand: the codes that are right depend on the scale that a kernel stored
    admit=_admit,
    cases=drafts,
    at_shape=at_shape,
    variants=models(scaled_quant, _CORRECT),
    mistakes=models(scaled_quant, _WRONG),
)
