"""rotate_quant: x bf16 [M, IC], s_in f32 [IC], rin f16 [IC] -> a e4m3 [M, IC], scale f32 [M].

    h     = H(x · s_in · rin)       H: Sylvester's Hadamard matrix over √128, on each block of 128
    scale = max|h| / 448            for each row; a row of zeros takes max|h| = 1
    a     = e4m3(h / scale)         either neighbour of a near-tie passes

A row of x that holds NaN or infinity is unspecified, and changes no other row.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np

from kernelgate.dtypes import BF16, E4M3, F16, F32, F64, cast, rounded

from ...define.accumulators import serial
from ...define.axes import tensor
from ...define.bounds import U32, bounded
from ...define.draws import Draws
from ...define.operation import Arrays, Draft, Expected, Stage, Stages, models, operation
from ...define.popular import MANY_ROWS, WIDTHS
from ...define.roundings import truncated
from ...formats.fp8 import LARGEST, without_subnormals
from .trellis_decode import LayerGeometry

BLOCK = 128
SIGNS = reduce(np.kron, [np.array([[1.0, 1.0], [1.0, -1.0]])] * 7)


def hadamard(rows: np.ndarray, signs: np.ndarray = SIGNS) -> np.ndarray:
    return (rows.reshape(-1, len(signs)) @ signs).reshape(rows.shape) / np.sqrt(len(signs))


def block_mean(rows: np.ndarray) -> np.ndarray:
    """Each element's block's mean. H mixes independent errors so: variances average."""
    return np.repeat(rows.reshape(len(rows), -1, BLOCK).mean(axis=2), BLOCK, axis=1)


def rotate(x: np.ndarray, s_in: np.ndarray, rin: np.ndarray) -> np.ndarray:
    return hadamard(x * s_in * rin)


def peak(h: np.ndarray) -> np.ndarray:
    return np.abs(h).max(axis=1, keepdims=True)


def row_scale(h: np.ndarray, peak: Stage = peak) -> np.ndarray:
    return np.where(peak(h) == 0, 1, peak(h)) / LARGEST


def quantize(h: np.ndarray, scale: np.ndarray) -> np.ndarray:
    return rounded(h / scale, E4M3)


def reference(
    x: np.ndarray,
    s_in: np.ndarray,
    rin: np.ndarray,
    *,
    rotate: Stage = rotate,
    row_scale: Stage = row_scale,
    quantize: Stage = quantize,
) -> Arrays:
    h = rotate(x.astype(F64), s_in.astype(F64), rin.astype(F64))
    scale = row_scale(h)
    return {"a": quantize(h, scale), "scale": scale[:, 0]}


@dataclass(frozen=True)
class Rotated:
    """The exact h / scale and scale [M, 1], and how far float32 arithmetic may move each."""

    scaled: np.ndarray
    scaled_drift: np.ndarray
    scale: np.ndarray
    scale_drift: np.ndarray


def rotated(x: np.ndarray, s_in: np.ndarray, rin: np.ndarray) -> Rotated:
    terms = x.astype(F64) * s_in * rin
    h = hadamard(terms)
    scale = row_scale(h)
    # Two products, seven butterfly stages and the normalisation each round once: at worst 10 U of
    # the sum of |terms|. A dense product's 128 serial additions stay within 16 U of that sum when
    # signs vary, and drift by up to 128 / 4 U of the result when they do not.
    h_drift = U32 * (16 * np.sqrt(BLOCK) * block_mean(np.abs(terms)) + 32 * np.abs(h))
    # The peak moves by as much as any element. Each division may be a reciprocal and a product.
    relative = peak(h_drift) / (LARGEST * scale) + 4 * U32
    scaled_drift = (h_drift + np.abs(h) * (relative + 4 * U32)) / scale
    return Rotated(h / scale, scaled_drift, scale, scale * relative)


def finite_rows(x: np.ndarray, shape: tuple[int, ...]) -> np.ndarray | None:
    """The `specified` mask of an output with one row for each row of x."""
    finite = np.isfinite(x.astype(F32)).all(axis=1)
    return None if finite.all() else np.broadcast_to(finite, shape[::-1]).T.copy()


def expect(x: np.ndarray, s_in: np.ndarray, rin: np.ndarray) -> Expected:
    r = rotated(x, s_in, rin)
    scale, scale_drift = r.scale[:, 0], r.scale_drift[:, 0]
    rules = [
        bounded("a", r.scaled, E4M3, drift=r.scaled_drift, specified=finite_rows(x, x.shape)),
        bounded("scale", scale, F32, drift=scale_drift, specified=finite_rows(x, scale.shape)),
    ]
    return Expected({"a": cast(r.scaled, E4M3), "scale": cast(scale, F32)}, rules)


@dataclass(frozen=True)
class Kind:
    """A kind of input. `edit` changes, in place, the ordinary tensors that it names."""

    hazard: str
    edit: Stage = lambda **_: None
    fits_f16: bool = True


def _zero_rows(x: np.ndarray, **_: Any) -> None:
    x[::3] = 0


def _non_finite_rows(x: np.ndarray, **_: Any) -> None:
    x[1::4, 5], x[3::4, -1] = np.nan, np.inf


def _row_sizes(low: int, high: int) -> Stage:
    exponents = np.linspace(low, high, 5).astype(int)
    return lambda x, **_: np.ldexp(x, np.resize(exponents, (len(x), 1)), out=x)


def _outlier(x: np.ndarray, **_: Any) -> None:
    """One block of each row is far larger, so that the rest falls among e4m3's subnormals."""
    blocks = x.reshape(len(x), -1, BLOCK)
    blocks[np.arange(len(x)), -1 - np.arange(len(x)) % blocks.shape[1]] *= 4096
    x /= 256


def _peak_moves(x: np.ndarray, rin: np.ndarray, **_: Any) -> None:
    """Row m has its peak at its own column, the last among them, and odd rows' is negative."""
    block, within = np.divmod(np.linspace(x.shape[1] - 1, 0, len(x)).astype(int), BLOCK)
    spike = SIGNS[within] * (-1.0) ** np.arange(len(x))[:, None]
    x.reshape(len(x), -1, BLOCK)[np.arange(len(x)), block] += 2 * spike
    x *= np.sign(rin)


def _dead_channels(s_in: np.ndarray, rin: np.ndarray, **_: Any) -> None:
    s_in[:BLOCK], rin[1::7], s_in[BLOCK::5] = 0, 0, -s_in[BLOCK::5]


def _subnormal_rin(s_in: np.ndarray, rin: np.ndarray, **_: Any) -> None:
    rin *= 2.0**-16
    s_in *= 2.0**17


KINDS = {
    "zero-rows": Kind("A row of zeros must not give an infinite scale.", _zero_rows),
    "non-finite-rows": Kind("A NaN or infinite row changes no other.", _non_finite_rows),
    "row-sizes": Kind("Each row has its own scale.", _row_sizes(-5, 6)),
    "tiny": Kind("An epsilon swamps a tiny scale.", _row_sizes(-70, -16), False),
    "huge": Kind("Values past f16's range.", _row_sizes(14, 70), False),
    "outlier-block": Kind("Most of a row falls among e4m3's subnormals.", _outlier),
    "peak-moves": Kind("The row's peak may be anywhere, and negative.", _peak_moves),
    "dead-channels": Kind("Zero and negative channel scales.", _dead_channels),
    "subnormal-rin": Kind("f16 subnormals in rin; s_in past f16's range.", _subnormal_rin, False),
}
SHAPES = {
    "tails": Kind("Row and block counts that fill no whole warp, block or pass."),
    "large": Kind("More rows than one wave of blocks covers."),
    "many-rows": Kind("One row more than a counter or a grid's axis holds."),
    "popular": Kind("The widths of popular models may have kernels of their own."),
}


def activations(draw: Draws, m: int, ic: int, kind: Kind, **layer: np.ndarray) -> Arrays:
    """Scales vary by channel, so that applying one in the wrong place shows."""
    x = draw.normal("x", (m, ic))
    s_in = draw.uniform("s_in", ic, 0.5, 1.5)
    rin = draw.signs("rin sign", ic) * draw.uniform("rin", ic, 0.5, 1.5)
    kind.edit(draw=draw, x=x, s_in=s_in, rin=rin, **layer)
    return {"x": cast(x, BF16), "s_in": cast(s_in, F32), "rin": cast(rin, F16)}


def _draft(name: str, m: int, ic: int, most_stored: int = 7) -> Draft:
    kind = (KINDS | SHAPES)[name]
    return Draft(
        f"rotate_quant/{name}/m{m}-{ic}",
        kind.hazard,
        partial(activations, m=min(m, most_stored), ic=ic, kind=kind),
        repeated={"x": (m, ic), "a": (m, ic), "scale": (m,)},
    )


def drafts() -> Iterator[Draft]:
    for m, ic in (
        (1, 128), (2, 256), (3, 384), (5, 896), (7, 1024), (9, 1152), (33, 640), (65, 128),
        (257, 256), (3, 3584), (2, 4224), (1, 5120), (2, 8320), (3, 17408), (2, 33152),
    ):  # fmt: skip
        yield _draft("tails", m, ic, m)
    for name in KINDS:
        yield from (_draft(name, m, ic, m) for m, ic in ((6, 384), (9, 5120)))
        yield _draft(name, 257, 12416, 3)  # several passes along a row, and several rows a block
    yield from (_draft("large", m, ic) for m, ic in ((512, 17408), (2048, 5120)))
    yield from (_draft("many-rows", m, 128) for m in MANY_ROWS[3:10:3])
    yield from (_draft("popular", 2, ic) for ic in WIDTHS if ic % BLOCK == 0)


def at_shape(g: LayerGeometry) -> Iterator[Draft]:
    return (_draft(name, g.m, g.ic) for name in KINDS)


def butterflies(rows: np.ndarray, dtype: np.dtype = F32) -> np.ndarray:
    """H as seven stages of sums and differences, each rounded to `dtype`."""
    values = rounded(rows, dtype)
    for stage in range(7):
        low, high = np.moveaxis(values.reshape(-1, 2, 1 << stage), 1, 0)
        values = rounded(np.stack([low + high, low - high], axis=1), dtype)
    return rounded(values.reshape(rows.shape) * rounded(BLOCK**-0.5, dtype), dtype)


def _serial_rotation(x: np.ndarray, s_in: np.ndarray, rin: np.ndarray) -> np.ndarray:
    terms = x.astype(F32) * (s_in * rin).astype(F32)
    rows = [serial(row.reshape(-1, BLOCK), SIGNS / np.sqrt(BLOCK)).ravel() for row in terms]
    return np.array(rows, F64)


def _by_reciprocal(h: np.ndarray, scale: np.ndarray) -> np.ndarray:
    return rounded(h.astype(F32) * (1 / scale.astype(F32)), E4M3)


def _scale_from(peak: Stage) -> Stages:
    return {"row_scale": partial(row_scale, peak=peak)}


_SEQUENCY = SIGNS[np.argsort(np.count_nonzero(np.diff(SIGNS), axis=1))]

# By stage, so that `act` can reuse them.
CORRECT_STAGES: dict[str, Stages] = {
    "float32 butterflies": {"rotate": lambda x, s, r: butterflies(rounded(x * s, F32) * r)},
    "a dense float32 rotation, summed serially": {"rotate": _serial_rotation},
    "a float32 reciprocal of the scale": {"quantize": _by_reciprocal},
}
_WRONG_ROTATE: dict[str, Stage] = {
    "rin is applied after the rotation": lambda x, s, r: hadamard(x * s) * r,
    "s_in is applied after the rotation": lambda x, s, r: hadamard(x * r) * s,
    "s_in is ignored": lambda x, s, r: hadamard(x * r),
    "only the sign of rin is used": lambda x, s, r: hadamard(x * s * np.sign(r)),
    "the input rotation lacks its 1/√128": lambda x, s, r: rotate(x, s, r) * np.sqrt(BLOCK),
    "the input rotation has blocks of 64": lambda x, s, r: hadamard(x * s * r, SIGNS[:64, :64]),
    "the input rotation is in sequency order": lambda x, s, r: hadamard(x * s * r, _SEQUENCY),
}
WRONG_ROTATIONS = {name: {"rotate": stage} for name, stage in _WRONG_ROTATE.items()}
COARSE_ROTATIONS: dict[str, Stages] = {
    "the input is rotated in bf16": {"rotate": lambda x, s, r: butterflies(x * s * r, BF16)},
}
WRONG_QUANTIZERS: dict[str, Stages] = {
    "h is rounded to f16 before quantizing": {"rotate": lambda *a: rounded(rotate(*a), F16)},
    "one scale serves every row": _scale_from(lambda h: peak(h).max() + 0 * peak(h)),
    "the peak ignores negative values": _scale_from(lambda h: h.max(axis=1, keepdims=True)),
    "the peak misses the last block": _scale_from(
        lambda h: peak(h[:, : max(BLOCK, h.shape[1] - BLOCK)])
    ),
    "an epsilon is added to the peak": _scale_from(lambda h: peak(h) + 1e-12),
    "a row of zeros divides by zero": {"row_scale": lambda h: peak(h) / LARGEST},
    "the scale maps the peak to 240": {"row_scale": lambda h: row_scale(h) * LARGEST / 240},
    "the scale is rounded to bf16": {"row_scale": lambda h: rounded(row_scale(h), BF16)},
    "activations are truncated to e4m3": {"quantize": lambda h, s: truncated(h / s, E4M3)},
    "subnormal activations are flushed to zero": {
        "quantize": lambda h, s: without_subnormals(quantize(h, s))
    },
}

OPERATION = operation(
    x=tensor("rows columns", "bf16"),
    s_in=tensor("columns", "f32"),
    rin=tensor("columns", "f16"),
    a=tensor("rows columns", "e4m3"),
    scale=tensor("rows", "f32"),
)(reference).using(
    name="rotate_quant",
    family="act",
    profiles=["e4m3"],
    expect=expect,  # by hand: act needs the same errors, to find its near-ties
    cases=drafts,
    at_shape=at_shape,
    variants=models(reference, CORRECT_STAGES),
    mistakes=models(reference, WRONG_ROTATIONS | COARSE_ROTATIONS | WRONG_QUANTIZERS),
)
