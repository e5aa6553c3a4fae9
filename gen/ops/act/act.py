"""act: the trellis-quantized linear layer. x bf16 [M, IC] -> y bf16 [M, OC].

Profile e4m3:   a, scale = rotate_quant(x, s_in, rin)
                c = scale · (a @ e4m3(W))       W = trellis_decode(code); c may be rounded to bf16
                y = H(c) · rout · s_out
Profile f16:    c = H(x · s_in · rin) @ W       with f16 intermediates and float32 sums
Profile int8:   the same, with H(...) quantized to int8 under the peak of its row or of a slice

A row of x that holds NaN or infinity is unspecified, and changes no other row.
"""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from kernelgate.dtypes import BF16, E4M3, F16, F32, F64, cast, rounded
from kernelgate.rules.elementwise import row_slope
from kernelgate.tiled import Shape

from ...define.accumulators import FP8_SUM_STEP, fp8_tensor_cores, summed_in
from ...define.axes import tensor
from ...define.bounds import (
    SIGMAS,
    U16,
    U32,
    bounded,
    rounding_noise,
    row_sum,
    same_sign_part,
    share_of,
)
from ...define.operation import Expected, Stage, models, operation, varied
from ...define.roundings import to_bf16, to_f16, truncated
from ...formats import trellis
from . import rotate_quant
from .cases import at_shape, drafts
from .rotate_quant import BLOCK, block_mean, butterflies, hadamard
from .trellis_decode import WRONG_HALF_BITS


def weights(
    code: np.ndarray,
    bits: float,
    codebook: str,
    profile: str,
    ic: int,
    states: Stage = trellis.states,
) -> np.ndarray:
    """W in the profile's type. A case may store only the first rows of a code that repeats."""
    w = _weights(code.tobytes(), code.shape, bits, codebook, profile, states)
    return w if len(w) == ic else np.resize(w, (ic, w.shape[1]))


@lru_cache(maxsize=3)  # model-sized cases share their code
def _weights(
    words: bytes, shape: Shape, bits: float, codebook: str, profile: str, states: Stage
) -> np.ndarray:
    table = rounded(trellis.table(codebook), E4M3 if profile == "e4m3" else F16)
    w = table.take(trellis.place(states(np.frombuffer(words, np.uint32).reshape(shape), bits)))
    w.flags.writeable = False
    return w


def rotate_out(c: np.ndarray, rout: np.ndarray, s_out: np.ndarray) -> np.ndarray:
    return hadamard(c) * rout * s_out


def reference(
    x: np.ndarray,
    code: np.ndarray,
    s_in: np.ndarray,
    rin: np.ndarray,
    rout: np.ndarray,
    s_out: np.ndarray,
    *,
    bits: int,
    codebook: str = "mcg",
    half_bit: bool = False,
    profile: str = "e4m3",
    rotate: Stage = rotate_quant.rotate,
    weights: Stage = weights,
    product: Stage = np.matmul,
    rotate_out: Stage = rotate_out,
    **quantizer: Stage,
) -> np.ndarray:
    w = weights(code, bits + half_bit / 2, codebook, profile, x.shape[1])
    if profile == "e4m3":
        quantized = rotate_quant.reference(x, s_in, rin, rotate=rotate, **quantizer)
        c = quantized["scale"][:, None] * product(quantized["a"], w)
    else:
        c = product(rotate(x.astype(F64), s_in.astype(F64), rin.astype(F64)), w)
    return rotate_out(c, rout.astype(F64), s_out.astype(F64))


class _Errors(NamedTuple):
    """Of H(c), as `bounded` takes them."""

    variance: np.ndarray
    drift: np.ndarray
    shifts: Sequence[np.ndarray] = ()  # when near-ties all round one way
    apart: np.ndarray | float = 0.0


def _copies(c: np.ndarray) -> np.ndarray:
    """How many elements of its block have each one's magnitude, and so may share its error."""
    blocks = np.abs(c).astype(F32).view(np.uint32).reshape(-1, BLOCK)
    keys = blocks + (np.arange(len(blocks)) << 32)[:, None]
    _, inverse, counts = np.unique(keys, return_inverse=True, return_counts=True)
    return counts[inverse].reshape(c.shape)


def _mixed(c: np.ndarray, variance: np.ndarray, drift: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The variance and drift of H(c), from those of c."""
    return block_mean(variance * _copies(c)), np.sqrt(BLOCK) * block_mean(drift)


def _e4m3_errors(x: np.ndarray, s_in: np.ndarray, rin: np.ndarray, w: np.ndarray) -> _Errors:
    r = rotate_quant.rotated(x, s_in, rin)
    a = rounded(r.scaled, E4M3)
    c, squares = r.scale * (a @ w), r.scale**2 * (a**2 @ w**2)
    terms = np.count_nonzero(a, axis=1, keepdims=True)

    # Each product loses under one step of the running sum, whose square averages at most
    # (squares + c²) / 2. A step is 0.74 of FP8_SUM_STEP · sum in RMS, and the loss 1/√3 of a step.
    variance = 0.74**2 / 3 * FP8_SUM_STEP**2 * terms * (squares + c**2) / 2
    variance += rounding_noise(c, BF16) ** 2
    same_sign = same_sign_part(c, squares) * np.minimum(terms * FP8_SUM_STEP / 2, 1)
    variance, drift = _mixed(c, variance, same_sign)

    # Cutting products toward zero shrinks the sum: by half a step against a typical product, which
    # is √terms / 8 steps, and by 2 steps as the sum itself is cut. Rounding c to bf16 has a slope
    # of its own when c has few distinct values.
    gain = FP8_SUM_STEP * (2 + np.sqrt(terms) / 8) + r.scale_drift / r.scale
    gain += np.abs(row_slope(rounded(c, BF16) - c, c))[:, None]
    drift += gain * np.abs(hadamard(c))

    # An activation within float32's error of a tie may go either way, alone or with all the others.
    margin = np.copysign(r.scaled_drift, r.scaled)
    flips = [np.nan_to_num(rounded(r.scaled + side * margin, E4M3) - a) for side in (1, -1)]
    near_ties = np.flatnonzero(np.any(flips, axis=(0, 1)))
    moved, flips = hadamard(w[near_ties]), [r.scale * flip[:, near_ties] for flip in flips]
    variance += (flips[0] - flips[1]) ** 2 @ moved**2
    return _Errors(variance, drift, [flip @ moved for flip in flips])


def _f16_variance(values: np.ndarray) -> np.ndarray:
    """Of one rounding to f16, wherever in its binade the value lies, or among the subnormals."""
    return np.maximum(U16 * np.abs(values), 2.0**-25 * (values != 0)) ** 2 / 3


class _Steps(NamedTuple):
    """Of the layer without a quantizer."""

    terms: np.ndarray
    h: np.ndarray
    w_squared: np.ndarray
    c: np.ndarray


def _steps(x: np.ndarray, s_in: np.ndarray, rin: np.ndarray, w: np.ndarray) -> _Steps:
    terms = x.astype(F64) * s_in * rin
    h = hadamard(terms)
    return _Steps(terms, h, w**2, h @ w)


def _f16_errors(steps: _Steps) -> _Errors:
    terms, h, w_squared, c = steps
    squares = h**2 @ w_squared
    # Roundings: x, s_in and two products before H; h; four of c or of its partial sums.
    variance = (4 * block_mean(_f16_variance(terms)) + _f16_variance(h)) @ w_squared
    variance += 4 * _f16_variance(np.sqrt((squares + c**2) / 2))
    # Equal terms share those nine roundings, and a float32 chain of them drifts by U a term.
    same_sign = same_sign_part(c, squares) * (9 * U16 + len(w_squared) * U32)
    variance, drift = _mixed(c, variance, same_sign)
    # A row may share one rounding of h, and H's constant may be an f16 both times.
    return _Errors(variance + _f16_variance(hadamard(c)), drift + 2 * U16 * np.abs(hadamard(c)))


def _int8_errors(steps: _Steps) -> _Errors:
    _, h, w_squared, c = steps
    size = np.abs(h)
    peak = size.max(axis=1, keepdims=True)
    # Under any slice's scale, 0 and that slice's peak are on the grid, and its step is no larger.
    error = np.minimum(np.minimum(size, peak - size), peak / 254)
    variance = block_mean((error**2 @ w_squared) * _copies(c))
    # An error that leans with its activation is a gain. Those in one step of the grid may agree,
    # and those under half a step always do.
    cells = np.nan_to_num(np.rint(127 * size / peak)).astype(int) + 128 * np.arange(len(h))[:, None]
    leans = np.bincount(cells.ravel(), (error * size).ravel(), 128 * len(h)).reshape(-1, 128)
    sure, rest = leans[:, :1], leans[:, 1:]
    by_chance = np.minimum(row_sum(rest), SIGMAS * np.sqrt(row_sum(rest**2) / 3))
    sure, by_chance = (share_of(g, row_sum(h**2)) * np.abs(hadamard(c)) for g in (sure, by_chance))
    # f16's noise counts twice, as it also moves the peak, and W need not be rounded to f16.
    f16 = _f16_errors(steps)
    return _Errors(variance + 2 * f16.variance, f16.drift + sure + by_chance, apart=by_chance)


def expect(
    x: np.ndarray,
    code: np.ndarray,
    s_in: np.ndarray,
    rin: np.ndarray,
    rout: np.ndarray,
    s_out: np.ndarray,
    *,
    bits: int,
    codebook: str = "mcg",
    half_bit: bool = False,
    profile: str,
) -> Expected:
    layer = x, code, s_in, rin, rout, s_out
    y = reference(*layer, bits=bits, codebook=codebook, half_bit=half_bit, profile=profile)
    operands = x, s_in, rin, weights(code, bits + half_bit / 2, codebook, profile, x.shape[1])
    errors = {"f16": _f16_errors, "int8": _int8_errors}
    variance, drift, shifts, apart = (
        _e4m3_errors(*operands) if profile == "e4m3" else errors[profile](_steps(*operands))
    )
    factor = rout.astype(F64) * s_out
    variance = variance * factor**2
    if profile != "e4m3":  # s_out, and the two products
        variance += 3 * _f16_variance(y)
    rule = bounded(
        "y",
        y,
        BF16,
        noise=np.sqrt(variance),
        drift=drift * np.abs(factor),
        apart=apart * np.abs(factor),
        also=[y + shift * factor for shift in shifts],
        span=BLOCK,  # a fault in one tile of W reaches just one block of y
        specified=rotate_quant.finite_rows(x, y.shape),
    )
    return Expected({"y": cast(y, BF16)}, [rule])


def _dropping(rows: slice, columns: slice) -> Stage:
    def product(a: np.ndarray, w: np.ndarray) -> np.ndarray:
        c = a @ w
        c[:, columns] -= a[:, rows] @ w[rows, columns]
        return c

    return product


def _weights_of(profile: str) -> Stage:
    return lambda code, bits, codebook, _, ic: weights(code, bits, codebook, profile, ic)


def _then(finish: Stage) -> Stage:
    return lambda *arguments: finish(rotate_out(*arguments))


def _on_c(edit: Stage) -> Stage:
    return lambda c, rout, s_out: rotate_out(edit(c), rout, s_out)


def _int8_product(
    span: int | None = None, top: int = 127, to_integer: Stage = np.rint, peak_of: Stage = np.abs
) -> Stage:
    """With a scale for each slice of `span` activations."""

    def product(h: np.ndarray, w: np.ndarray) -> np.ndarray:
        parts = np.split(to_f16(h), range(span, len(w), span) if span else 1, axis=1)
        steps = [np.maximum(peak_of(part).max(1, keepdims=True), 1e-8) / top for part in parts]
        pairs = zip(parts, steps, strict=True)
        return np.hstack([s * np.clip(to_integer(part / s), -top, top) for part, s in pairs]) @ w

    return product


def _unrounded(code: np.ndarray, bits: float, codebook: str, _: str, ic: int) -> np.ndarray:
    w = trellis.hashed(codebook)[trellis.place(trellis.states(code, bits))]
    return np.resize(w, (ic, w.shape[1]))


_model = partial(varied, reference)
_BF16_C = _on_c(to_bf16)

VARIANTS = (
    *models(reference, rotate_quant.CORRECT_STAGES, "e4m3"),
    _model("c rounded to bf16", "e4m3", rotate_out=_BF16_C),
    _model("fast fp8 accumulation", "e4m3", product=fp8_tensor_cores, rotate_out=_BF16_C),
    _model("a float32 chain of 128-term slices", product=summed_in(F32, 128)),
    _model(
        "float32 rotations",
        rotate=lambda x, s, r: butterflies(x * s * r),
        rotate_out=lambda c, r, s: butterflies(c) * rounded(r * s, F32),
    ),
    _model(
        "every intermediate in f16",
        "f16",
        "int8",
        rotate=lambda x, s, r: to_f16(hadamard(to_f16(to_f16(to_f16(x) * to_f16(s)) * r))),
        product=lambda a, w: summed_in(F16, len(w) // 2)(a, w),
        rotate_out=lambda c, r, s: to_f16(to_f16(to_f16(hadamard(c)) * r) * to_f16(s)),
    ),
    _model("int8 with a scale for each row", "int8", product=_int8_product(), weights=_unrounded),
    _model("int8 with a scale for each block", "int8", product=_int8_product(BLOCK)),
    _model("int8 with a scale for each 512", "int8", product=_int8_product(512)),
)

MISTAKES = (
    *models(reference, rotate_quant.WRONG_ROTATIONS),
    *models(reference, rotate_quant.COARSE_ROTATIONS, "e4m3", "f16"),  # int8 is coarser still
    *models(reference, rotate_quant.WRONG_QUANTIZERS, "e4m3"),
    _model("activations are not rounded to e4m3", "e4m3", quantize=np.divide),
    _model("W is not rounded to e4m3", "e4m3", weights=_weights_of("f16")),
    _model("W is rounded to e4m3", "f16", "int8", weights=_weights_of("e4m3")),
    _model("activations are quantized to int8", "f16", product=_int8_product()),
    _model("activations are truncated to int8", "int8", product=_int8_product(to_integer=np.trunc)),
    _model("activations are quantized to 6 bits", "int8", product=_int8_product(top=31)),
    _model("negative peaks saturate in int8", "int8", product=_int8_product(peak_of=np.positive)),
    _model(
        "W is truncated to e4m3", "e4m3", weights=lambda *a: truncated(_weights_of("f16")(*a), E4M3)
    ),
    _model("every codebook is decoded as mcg", codebook="mcg"),
    *(_model(name, weights=partial(weights, states=s)) for name, s in WRONG_HALF_BITS.items()),
    _model("the first 16x16 tile of W is dropped", product=_dropping(slice(16), slice(16))),
    _model("the last 16 rows of W are dropped", product=_dropping(slice(-16, None), slice(None))),
    _model("sums are kept in f16", "e4m3", "f16", product=summed_in(F16, 16)),
    _model("sums are kept in bf16", product=summed_in(BF16, 16)),
    _model("c is truncated to bf16", rotate_out=_on_c(lambda c: truncated(c, BF16))),
    _model("c is rounded to f16", "e4m3", rotate_out=_on_c(to_f16)),
    _model("rout is applied before the rotation", rotate_out=lambda c, r, s: hadamard(c * r) * s),
    _model("s_out is applied before the rotation", rotate_out=lambda c, r, s: hadamard(c * s) * r),
    _model("s_out is ignored", rotate_out=lambda c, r, s: hadamard(c) * r),
    _model("the output is not rotated", rotate_out=lambda c, r, s: c * r * s),
    _model("1/√128 is cut to 0.088", rotate_out=_then(lambda y: y * 0.088 * np.sqrt(BLOCK))),
    _model("y is truncated to bf16", rotate_out=_then(lambda y: truncated(y, BF16))),
)

OPERATION = operation(
    x=tensor("rows inputs", "bf16"),
    code=tensor("input_tiles column_tiles words", "u32"),
    s_in=tensor("inputs", "f32"),
    rin=tensor("inputs", "f16"),
    rout=tensor("columns", "f16"),
    s_out=tensor("columns", "f32"),
    y=tensor("rows columns", "bf16"),
)(reference).using(
    name="act",
    family="act",
    profiles=["e4m3", "f16", "int8"],
    expect=expect,  # by hand: fp8 tensor cores cut their sums, and near-ties of a may flip
    cases=drafts,
    at_shape=at_shape,
    variants=VARIANTS,
    mistakes=MISTAKES,
)
