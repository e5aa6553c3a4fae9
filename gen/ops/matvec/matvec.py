"""matvec: y f32 [n, rows] = x f32 [n, cols] @ Wᵀ, with W [rows, cols] packed in GGUF blocks.

Profile f32:    float32's accuracy, by any means: tensor cores, x in parts, the minimum factored out
Profile f16:    both operands may be rounded to f16 or bf16; sums are float32
Profile q8:     x may be quantized to 8 bits in blocks of 32 to 256, with f16 scales

A column (a row of x) that holds NaN or infinity is unspecified, and changes no other.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial

import numpy as np

from kernelgate.dtypes import BF16, F16, F32, F64, cast, rounded, ulp
from kernelgate.rules import Exact, Rule

from ...define.accumulators import serial, summed_in, tensor_cores
from ...define.axes import tensor
from ...define.bounds import SIGMAS, U16, U32, UBF16, bounded, same_sign_part
from ...define.operation import Expected, Model, Stage, operation, varied
from ...define.roundings import to_bf16, to_f16, truncated, without_f16_subnormals
from ...formats.gguf import FORMATS, WITH_SIGNS, Format, Unpacked, unpack
from ...formats.gguf_mistakes import MISREADINGS, NARROWINGS, misreading_models, only_for
from ..edits import moved, only, parts_of, stored_transposed, whole_tiles
from .cases import at_shape, drafts

TRUNCATING_CHAIN = 1024  # in profile f32, the most products that a truncating accumulator may take


@dataclass(frozen=True)
class Weights:
    """W = scaled - minimum. The offset of unsigned codes, such as q4_0's 8, counts as a minimum."""

    unpacked: Unpacked
    offset: int

    @cached_property
    def values(self) -> np.ndarray:
        return self.unpacked.values

    @cached_property
    def scaled(self) -> np.ndarray:
        u = self.unpacked
        return (u.steps * (u.codes + self.offset)).reshape(len(u.codes), -1)

    @cached_property
    def minimum(self) -> np.ndarray:
        return self.scaled - self.values

    @cached_property
    def squares(self) -> np.ndarray:
        """Of each weight, or of its two terms where a kernel that keeps them apart risks more."""
        return np.maximum(self.values**2, self.scaled**2 + self.minimum**2)


def weights(w: np.ndarray, qtype: str) -> Weights:
    return _weights(w.tobytes(), w.dtype, len(w), qtype)


@lru_cache(maxsize=2)  # profiles, models and neighbouring cases share their weights
def _weights(data: bytes, dtype: np.dtype, rows: int, qtype: str) -> Weights:
    w = np.frombuffer(data, dtype).reshape(rows, -1)
    return Weights(unpack(w, qtype), FORMATS[qtype].codes.zero if qtype in FORMATS else 0)


def reference(
    w: np.ndarray,
    x: np.ndarray,
    *,
    qtype: str,
    decode: Stage = lambda w, qtype: weights(w, qtype).values,
    on_w: Stage = np.asarray,
    on_x: Stage = np.asarray,
    product: Stage = np.matmul,
) -> np.ndarray:
    return product(on_x(x.astype(F64)), on_w(decode(w, qtype)).T)


def _per_block(reduce: np.ufunc, x: np.ndarray, size: int) -> np.ndarray:
    return reduce.reduceat(x, np.arange(0, x.shape[1], size), axis=1)


def _in_block(reduce: np.ufunc, x: np.ndarray, size: int) -> np.ndarray:
    """For each element, the reduction of its block."""
    return np.repeat(_per_block(reduce, x, size), size, axis=1)[:, : x.shape[1]]


def _x_variance(x: np.ndarray, profile: str) -> np.ndarray:
    """Of what the profile may do to each activation."""
    # Two f16 parts, or three int8 digits, hold x to 2^-22 of its column's peak.
    variance = (4 * U32 * np.abs(x).max(axis=1, keepdims=True)) ** 2 / 3
    if profile == "f16":  # bf16's precision, or f16's subnormals
        variance = variance + np.maximum(UBF16 * np.abs(x), 2.0**-25) ** 2 / 3
    if profile == "q8":  # the widest block's step; 127 times the error of a subnormal f16 scale
        step = _in_block(np.maximum, np.abs(x), 256) / 127
        variance = variance + np.minimum(step**2 / 12, x**2) + 2.0**-36 / 3
    return variance * (x != 0)


# The largest relative error of each of a weight's roundings: two parts of 11 bits; bf16; and in q8
# the f16 scales of x and of a group, two roundings in a row.
_WEIGHT_ROUNDING = {"f32": 4 * U32, "f16": UBF16, "q8": 2 * U16}


def _overshoot(w: Weights, x: np.ndarray) -> np.ndarray:
    """How far partial sums can pass the total, over the blocks of 256 in which x keeps one sign.
    There they follow the weights' own sums, and so take the same course in every column."""
    one_signed = same_sign_part(_per_block(np.add, x, 256), _per_block(np.add, x**2, 256)) > 0
    total, sizes = np.zeros((2, len(x), len(w.values)))
    for group in np.flatnonzero(one_signed.any(axis=0).repeat(8)):  # of 32, which share a scale
        terms = slice(32 * group, 32 * group + 32)
        own = x[:, terms] @ w.values[:, terms].T * one_signed[:, group // 8, None]
        total, sizes = total + own, sizes + np.abs(own)
    return (sizes - np.abs(total)) / 2


def _errors(w: Weights, x: np.ndarray, profile: str) -> tuple[np.ndarray, np.ndarray]:
    """The noise and drift of y."""
    live = (x != 0).astype(F64)
    terms = live.sum(axis=1, keepdims=True)
    squares = x**2 @ w.squares.T
    sums = np.abs(x @ w.scaled.T) + np.abs(x @ w.minimum.T)
    # The squares of the blocks' sums, which far exceed `squares` where x keeps one sign.
    block_sums = _in_block(np.add, x, 256) ** 2 / np.maximum(_in_block(np.add, live, 256), 1)
    block_squares = (live * block_sums) @ w.squares.T
    same_sign = same_sign_part(sums, squares)

    # Every row sees the same errors of x. Those of one activation, or through the minimum those of
    # one group, do not average out along a column of y, so the largest such share is drift.
    x_variance = _x_variance(x, profile)
    variance = x_variance @ w.squares.T
    groups = _per_block(np.add, x_variance, 32 if w.minimum.any() else 1)
    share = np.nan_to_num(groups.max(axis=1, keepdims=True) / groups.sum(axis=1, keepdims=True))
    drift = np.sqrt(variance * np.minimum(SIGMAS**2 * share, 3 * terms))

    # A weight is rounded twice and its block's scale once. Equal terms share all of their errors.
    rounding = _WEIGHT_ROUNDING[profile]
    variance += rounding**2 / 3 * (2 * squares + block_squares)
    drift += 3 * rounding * same_sign
    if profile == "f16":  # a weight among f16's subnormals
        variance += 2.0**-50 / 3 * (x**2 @ (w.squares > 0).T)
        # A step of d / 4 or d / 8 may fall between them too, and its codes multiply that error.
        u = w.unpacked
        gains = ((u.steps % 2.0**-24 != 0) * np.maximum(u.codes**2 - 1, 0)).reshape(w.values.shape)
        variance += 2.0**-50 / 3 * (x**2 @ gains.T)

    # Each term may lose up to an ulp (1.47 U in RMS) of a partial sum, whose square averages
    # under `partials`. Terms of one sign lose up to U of it, all in one direction.
    partials = (squares + block_squares + sums**2) / 2
    variance += terms * (1.47 * U32) ** 2 / 3 * partials
    drift += terms * U32 / 2 * same_sign

    # A tensor core cuts its sum toward zero after every 8 products of each of 3 parts, by half an
    # ulp (at most U) on average. The mean partial sum is half the total, ± √(squares / 12).
    cuts = 3 * _per_block(np.maximum, live, 8).sum(axis=1, keepdims=True)
    if profile == "f32":
        cuts = np.minimum(cuts, 3 * TRUNCATING_CHAIN // 8)
    variance += (U32 * cuts) ** 2 * squares / 12
    drift += U32 * cuts * (sums / 2 + _overshoot(w, x))
    return np.sqrt(variance), drift


def _holds(dtype: np.dtype, rows: np.ndarray) -> np.ndarray:
    return (rounded(rows, dtype) == rows).all(axis=1)


def _is_exact(w: Weights, x: np.ndarray, profile: str) -> np.ndarray:
    """Where the profile's roundings change nothing, and no order of summation needs a 25th bit."""
    peaks = _per_block(np.maximum, np.abs(x), 32)
    # Integers up to 256 fit bf16. Only a peak of 127 gives an 8-bit quantizer a step of 1.
    kept = peaks <= 256 if profile == "f16" else peaks == 127
    columns = (x == np.rint(x)).all(axis=1) & kept.all(axis=1)
    if not columns.any():
        return np.zeros((len(x), len(w.values)), bool)
    u = w.unpacked
    factors = np.hstack([u.steps, u.minimums])[..., 0]
    fraction, exponent = np.frexp(factors)  # a row's unit is the lowest bit of any of its factors
    digits = np.ldexp(fraction, 53).astype(np.int64)
    unit = np.where(digits, np.ldexp(digits & -digits, exponent - 53), np.inf).min(axis=1)
    fits = np.abs(x) @ (np.abs(w.scaled) + np.abs(w.minimum)).T < 2**24 * unit

    if profile == "q8":
        fits &= _holds(F16, factors)
    if profile == "f16":
        stages = np.hstack([factors, (u.steps * u.codes).reshape(w.values.shape), w.values])
        fits &= _holds(F16, stages) & _holds(BF16, stages)
    return fits & columns[:, None]


def expect(w: np.ndarray, x: np.ndarray, *, qtype: str, profile: str) -> Expected:
    finite = np.isfinite(x).all(axis=1, keepdims=True)
    x = np.where(finite, x, 0).astype(F64)
    y, decoded = reference(w, x, qtype=qtype), weights(w, qtype)
    exact = _is_exact(decoded, x, profile)
    rule: Rule = Exact("y", cast(y, F32))
    if not exact.all():
        noise, drift = _errors(decoded, x, profile)
        specified = None if finite.all() else np.repeat(finite, len(w), axis=1)
        rule = bounded("y", y, F32, noise=noise * ~exact, drift=drift * ~exact, specified=specified)
    return Expected({"y": cast(y, F32)}, [rule])


def _tf32(values: np.ndarray) -> np.ndarray:
    step = ulp(values, F32) * 2**13
    return np.rint(values / step) * step


def _column_scale(x: np.ndarray) -> np.ndarray:
    """The power of two above each column's peak."""
    return np.ldexp(1.0, np.frexp(np.abs(x).max(axis=1, keepdims=True))[1])


def _f16_parts(x: np.ndarray) -> list[np.ndarray]:
    scale = _column_scale(x)
    return [part * scale for part in parts_of(x / scale, to_f16, 2)]


def _digits(x: np.ndarray, bits: int) -> np.ndarray:
    step = _column_scale(x) * 2.0 ** (1 - bits)
    return np.rint(x / step) * step


def _q8(
    x: np.ndarray,
    size: int = 32,
    top: int = 127,
    to_integer: Stage = np.rint,
    stored: np.dtype = F16,
) -> np.ndarray:
    step = _in_block(np.maximum, np.abs(x), size) / top
    return np.where(step == 0, 0, to_integer(x / step)) * rounded(step, stored)


def _factored(
    w: np.ndarray, x: np.ndarray, *, qtype: str, on_x: Stage = np.asarray, sum_type: np.dtype = F32
) -> np.ndarray:
    """The minimum multiplies each group's sum of the original x, in an accumulator of its own."""
    decoded, x = weights(w, qtype), x.astype(F64)
    group = decoded.unpacked.codes.shape[2]
    sums = rounded(_per_block(np.add, x, group), sum_type)
    sums[:, ~decoded.minimum[:, ::group].any(axis=0)] = 0
    return serial(on_x(x), decoded.scaled.T) - serial(sums, decoded.minimum[:, ::group].T)


def _decoded_in(narrow: Stage) -> Stage:
    def decode(w: np.ndarray, qtype: str) -> np.ndarray:
        u = weights(w, qtype).unpacked
        return narrow(narrow(narrow(u.steps) * u.codes) - narrow(u.minimums)).reshape(len(w), -1)

    return decode


def _read_as(w: np.ndarray, x: np.ndarray, *, qtype: str, layout: Format) -> np.ndarray:
    return reference(w, x, qtype=qtype, decode=lambda *_: unpack(w, qtype, layout).values)


def _then(finish: Stage) -> Stage:
    return lambda x, w: finish(x @ w)


def _wrapping(w: np.ndarray, x: np.ndarray, *, qtype: str) -> np.ndarray:
    """Integer dot products of each group's codes, in 16 bits."""
    u, x = weights(w, qtype).unpacked, x.astype(F64)
    group = u.codes.shape[2]
    step = _per_block(np.maximum, np.abs(x), group) / 127
    codes = np.nan_to_num(np.rint(x.reshape(len(x), -1, group) / step[..., None]))
    dots = (np.einsum("ngk,rgk->nrg", codes, u.codes) + 2**15) % 2**16 - 2**15
    groups = dots * u.steps[..., 0] - codes.sum(axis=2)[:, None] * u.minimums[..., 0]
    return (groups * step[:, None]).sum(axis=2)


def signs_on_x(w: np.ndarray, x: np.ndarray, *, qtype: str, negated: Stage) -> np.ndarray:
    """Each block's peak takes the code -128, and the weights' signs go to the codes of x."""
    values, blocks = weights(w, qtype).values, x.astype(F64).reshape(-1, 32)
    step = np.take_along_axis(blocks, np.abs(blocks).argmax(axis=1)[:, None], axis=1) / -128
    codes = np.minimum(np.nan_to_num(np.rint(blocks / step)), 127)
    plus, minus = ((c * step).reshape(x.shape) for c in (codes, negated(codes)))
    return plus @ values.clip(min=0).T - minus @ values.clip(max=0).T


def _floats_as(qtypes: Sequence[str], decode: Stage) -> Stage:
    return only_for(qtypes, partial(reference, decode=decode))


_model = partial(varied, reference)

VARIANTS = (
    _model("one serial float32 sum", product=serial),
    _model("a float32 BLAS product", on_x=partial(cast, dtype=F32), on_w=partial(cast, dtype=F32)),
    Model("the minimum factored out", _factored),
    _model("two f16 parts on tensor cores", "f32", product=tensor_cores(_f16_parts, 16, 256)),
    _model(
        "three bf16 parts in the longest truncating chain",
        "f32",
        product=tensor_cores(partial(parts_of, narrow=to_bf16, count=3), 8, TRUNCATING_CHAIN),
    ),
    _model("three int8 digits", "f32", on_x=partial(_digits, bits=23), product=summed_in(F32, 32)),
    _model("f16 operands", "f16", on_x=to_f16, on_w=to_f16),
    _model("bf16 operands", "f16", on_x=to_bf16, on_w=to_bf16),
    _model("weights decoded in f16", "f16", on_x=to_f16, decode=_decoded_in(to_f16)),
    _model("weights decoded in bf16", "f16", on_x=to_bf16, decode=_decoded_in(to_bf16)),
    _model("blocks of 32 with f16 scales", "q8", on_x=_q8),
    _model("blocks of 256 with float32 scales", "q8", on_x=partial(_q8, size=256, stored=F32)),
    Model("the minimum times the unquantized sum", partial(_factored, on_x=_q8), ["q8"]),
)

MISTAKES = (
    *misreading_models(_read_as, MISREADINGS),
    *misreading_models(_read_as, NARROWINGS, "f32"),
    _model("both operands are rounded to tf32", "f32", on_x=_tf32, on_w=_tf32),
    _model("x is split in two bf16 parts", "f32", on_x=lambda x: sum(parts_of(x, to_bf16, 2))),
    _model("x is split in f16 parts unscaled", "f32", on_x=lambda x: sum(parts_of(x, to_f16, 2))),
    _model("x is split in two int8 digits", "f32", on_x=partial(_digits, bits=16)),
    _model("x is rounded to f16", "f32", on_x=to_f16),
    _model("weights are rounded to f16", "f32", on_w=to_f16),
    _model("x is quantized to 8 bits", "f32", "f16", on_x=_q8),
    _model("x is truncated to bf16", "f32", "f16", on_x=partial(truncated, dtype=BF16)),
    _model("x is quantized toward zero", "q8", on_x=partial(_q8, to_integer=np.trunc)),
    _model("x is quantized to 7 bits", "q8", on_x=partial(_q8, top=63)),
    _model("one 8-bit scale serves a whole column", "q8", on_x=lambda x: _q8(x, x.shape[1])),
    _model(
        "the peak of x becomes +128, which wraps",
        "q8",
        on_x=partial(_q8, top=128, to_integer=lambda v: (np.rint(v) + 128) % 256 - 128),
    ),
    _model(
        "a block of zeros in x divides by zero",
        on_x=lambda x: np.where(_in_block(np.maximum, np.abs(x), 32) == 0, np.nan, x),
    ),
    Model("a group's sum of x is kept in f16", partial(_factored, sum_type=F16)),
    Model(
        "a weight's sign goes to an int8 code of x, where -128 has no opposite",
        only_for(
            (*WITH_SIGNS, "q8_0"),
            partial(signs_on_x, negated=lambda c: np.where(c == -128, c, -c)),
        ),
        ["q8"],
    ),
    Model(
        "f16 weights are read as bf16", _floats_as(["f16"], lambda w, _: w.view(BF16).astype(F64))
    ),
    Model(
        "bf16 weights are read as f16", _floats_as(["bf16"], lambda w, _: w.view(F16).astype(F64))
    ),
    Model(
        "subnormal f16 weights are flushed to zero",
        _floats_as(["f16"], lambda w, _: without_f16_subnormals(w.view(F16).astype(F64))),
    ),
    Model("integer sums wrap at 16 bits", _wrapping, ["q8"]),
    _model("sums are kept in f16", product=summed_in(F16, 32)),
    _model("sums are kept in bf16", product=summed_in(BF16, 32)),
    _model("y passes through f16", product=_then(to_f16)),
    _model("y is stored as [rows, n]", product=_then(stored_transposed)),
    _model("every column gets the first one's result", on_x=moved(np.zeros_like, 0)),
    _model("a NaN column spoils the others", on_x=lambda x: x + 0 * x.sum(axis=0)),
    _model("the last of an odd number of rows is left out", product=_then(whole_tiles(2, 1))),
    _model("columns past the last whole 8 are left out", product=_then(whole_tiles(8, 0))),
    _model("products past the last whole 256 are left out", on_x=whole_tiles(256, 1)),
    _model("the last product is left out", on_x=only(lambda k, n: k < n - 1, 1)),
)

OPERATION = operation(
    w=tensor(
        lambda qtype: "rows terms" if qtype == "f32" else "rows bytes",
        lambda qtype: "f32" if qtype == "f32" else "u8",
    ),
    x=tensor("columns terms", "f32"),
    y=tensor("columns rows", "f32"),
)(reference).using(
    name="matvec",
    family="matvec",
    profiles=["f32", "f16", "q8"],
    expect=expect,  # by hand: kernels split x into parts, and sum the minimum apart
    cases=drafts,
    at_shape=at_shape,
    variants=VARIANTS,
    mistakes=MISTAKES,
)
