"""The inputs and cases of matvec."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Annotated

import click
import numpy as np

from kernelgate import ggml
from kernelgate.dtypes import BF16, F32, U8, cast, rounded

from ...define.draws import Draws
from ...define.geometry import Count, Width
from ...define.operation import Arrays, Draft
from ...define.popular import MANY_ROWS
from ...formats.gguf import (
    FLOATS,
    FORMATS,
    WITH_SIGNS,
    blocks_of,
    row_bytes,
    types_that_fit,
    write_scale,
)
from ..layers import Shape2, normal, one_hot, popular_layers, with_outliers

QTYPES = ("f32", *(qtype for qtype in FORMATS if qtype != "q8_K"), "f16", "bf16")

Weights = Callable[[Draws, str, Shape2], np.ndarray]
Columns = Callable[[Draws, Shape2], np.ndarray]


def _floats(values: np.ndarray, qtype: str) -> np.ndarray:
    if qtype == "f32":
        return cast(values, F32)
    return cast(values.clip(-65504, 65504) if qtype == "f16" else values, FLOATS[qtype]).view(U8)


def _with_scales(draw: Draws, qtype: str, shape: Shape2, scales: Columns) -> np.ndarray:
    """Random bytes under the given block scales. A float is a block of its own."""
    blocks = (shape[0], shape[1] // ggml.block_shape(qtype)[0])
    if qtype in FLOATS:
        return _floats(scales(draw, blocks), qtype)
    w, layout = draw.bytes("w", (shape[0], row_bytes(qtype, shape[1]))), FORMATS[qtype]
    if qtype == "nvfp4":  # a block has four scales, which are moved into e4m3's range
        write_scale(layout.d, blocks_of(w, qtype), scales(draw, (shape[0], shape[1] // 16)) * 2**9)
        return w
    write_scale(layout.d, blocks_of(w, qtype), scales(draw, blocks))
    write_scale(layout.dmin, blocks_of(w, qtype), scales(draw.shared(f"{draw.scope}/min"), blocks))
    return w


def _ordinary(draw: Draws, shape: Shape2) -> np.ndarray:
    """Both signs, and within a factor of 16, so that no block hides behind another."""
    return draw.signs("sign", shape) * draw.uniform("d", shape, 1, 16) * 2.0**-12


def _by_row(*factors: float) -> Weights:
    def scales(draw: Draws, shape: Shape2) -> np.ndarray:
        return _ordinary(draw, shape) * np.resize(factors, shape[0])[:, None]

    return partial(_with_scales, scales=scales)


_random: Weights = _by_row(1)


def _powers_of_two(draw: Draws, shape: Shape2) -> np.ndarray:
    return np.ldexp(draw.signs("sign", shape), draw.integers("d", shape, -7, -6))


def _any_e4m3(draw: Draws, shape: Shape2) -> np.ndarray:
    """nvfp4's codes are so short that its scales can be any. Each row has three binades."""
    return np.ldexp(draw.integers("d", shape, 4, 30), -6 - np.arange(shape[0])[:, None] % 15)


def _exact(draw: Draws, qtype: str, shape: Shape2) -> np.ndarray:
    if qtype in FLOATS:
        return _floats(draw.integers("w", shape, -127, 127) / 64, qtype)
    return _with_scales(draw, qtype, shape, _any_e4m3 if qtype == "nvfp4" else _powers_of_two)


def _keeping_eight_bits(own: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Which of a field's patterns do so against every level of another field."""

    def digits(levels: np.ndarray) -> np.ndarray:
        whole = np.abs(8 * levels).astype(int).reshape(len(levels), -1)
        return (whole // np.maximum(whole & -whole, 1)).max(axis=1)

    return digits(own) * digits(other).max() <= 256


def _exact_with(name: str, levels: Sequence[float]) -> Weights:
    """One field is kept so small that each weight fits bf16's 8 bits. The rest stay random."""

    def weights(draw: Draws, qtype: str, shape: Shape2) -> np.ndarray:
        w = _exact(draw, qtype, shape)
        layout = FORMATS.get(qtype)
        if not layout or not layout.scales.width or layout.deltas.width:  # every weight fits
            return w
        blocks, field = blocks_of(w, qtype), getattr(layout, name)
        if qtype in WITH_SIGNS:
            other = layout.scales if name == "codes" else layout.codes
            allowed = np.flatnonzero(_keeping_eight_bits(field.levels, other.levels))
        else:
            allowed = np.flatnonzero(np.isin(field.levels, levels))
        picks = draw.integers("restricted", (len(blocks), len(field.bits)), 0, len(allowed) - 1)
        field.write(blocks, allowed[picks])
        write_scale(layout.dmin, blocks, layout.d.read(blocks))
        return w

    return weights


_exact_codes = _exact_with("scales", [-4, -2, -1, 1, 2, 4])
_exact_scales = _exact_with("codes", [-2, -1, 0, 1, 2])


def _every_entry(draw: Draws, qtype: str, shape: Shape2) -> np.ndarray:
    w = _exact_codes(draw, qtype, shape)
    if qtype in _GRIDS:
        codes = FORMATS[qtype].codes
        blocks, entries = blocks_of(w, qtype), draw.permutation("entries", 1 << codes.width)
        codes.write(blocks, np.resize(entries, (len(blocks), len(codes.bits))))
    return w


def _saturated(draw: Draws, qtype: str, shape: Shape2) -> np.ndarray:
    """Each row has its codes and its scales all at their least, or all at their greatest."""
    w = _with_scales(draw, qtype, shape, lambda _, blocks: np.full(blocks, 2.0**-7))
    if qtype in FORMATS:
        layout, blocks = FORMATS[qtype], blocks_of(w, qtype)
        row = np.arange(len(blocks))[:, None] * len(w) // len(blocks)
        fields = layout.codes, layout.scales, layout.mins, layout.signs, layout.deltas
        for place, field in zip((0, 1, 2, 2, 2), fields, strict=True):
            totals = field.levels.reshape(1 << field.width, -1).sum(axis=1)
            field.write(blocks, np.where(row >> place & 1, *np.argsort(totals)[[0, -1]]))
    return w


def _silent_start(draw: Draws, qtype: str, shape: Shape2) -> np.ndarray:
    w = _random(draw, qtype, shape)
    w[:, : w.shape[1] * 256 // shape[1]] = 0
    if qtype == "mxfp4":  # exponent 0 is a float32 subnormal
        w[:, : 8 * 17 : 17] = 127
    return w


def _small_integers(draw: Draws, shape: Shape2, peak: int = 127) -> np.ndarray:
    """One ±peak in each 32 and the rest within ±3. At 127, an 8-bit quantizer changes none."""
    x = draw.integers("x", shape, -3, 3).reshape(-1, 32)
    x[np.arange(len(x)), draw.integers("peak", len(x), 0, 31)] = peak * draw.signs("sign", len(x))
    return x.reshape(shape)


def _lowest_code(draw: Draws, shape: Shape2) -> np.ndarray:
    return np.where(np.abs(x := _small_integers(draw, shape, 128)) == 128, -128, x)


def _just_under_bf16(draw: Draws, shape: Shape2) -> np.ndarray:
    return rounded(normal(draw, shape), BF16) * (1 - 2.0**-13)


def _full_scale(draw: Draws, shape: Shape2) -> np.ndarray:
    return np.resize([127, -127], shape[0])[:, None] * np.ones(shape)


def _same_sign(draw: Draws, shape: Shape2) -> np.ndarray:
    return np.resize([1, -1], shape[0])[:, None] * draw.uniform("x", shape, 2048, 4096)


def _constant(draw: Draws, shape: Shape2) -> np.ndarray:
    return draw.uniform("x", (shape[0], 1), 1, 2) * np.ones(shape)


def _zeros(draw: Draws, shape: Shape2) -> np.ndarray:
    x = normal(draw, shape)
    x[1::3], x[::3, :256], x[2::3, -32:] = 0, 0, 0
    return x


def _non_finite(draw: Draws, shape: Shape2) -> np.ndarray:
    x = normal(draw, shape)
    x[1::4, 0], x[3::4, -1] = np.nan, np.inf
    return x


def _column_sizes(*exponents: int) -> Columns:
    return lambda draw, shape: np.ldexp(normal(draw, shape), np.resize(exponents, (shape[0], 1)))


def _loud_start(draw: Draws, shape: Shape2) -> np.ndarray:
    return normal(draw, shape) * np.where(np.arange(shape[1]) < 256, 256, 1)


@dataclass(frozen=True)
class Kind:
    hazard: str
    weights: Weights = _random
    columns: Columns = normal
    profiles: Sequence[str] | None = None


_SHAPES = {
    "batch": Kind("Each batch width may have its own kernel, and its own tail."),
    "odd-rows": Kind("Row and block counts that fill no whole tile, warp or split."),
    "large": Kind("More rows, blocks or columns than one wave of the grid covers."),
    "many-rows": Kind("One row or column more than a counter or a grid's axis holds."),
    "popular": Kind("A popular width may have a kernel of its own.", _exact_codes, _small_integers),
}
KINDS = _SHAPES | {
    "model": Kind("A layer of a real model: many waves of blocks, and long sums."),
    "exact-codes": Kind("Exact sums: every bit of every code.", _exact_codes, _small_integers),
    "exact-scales": Kind("Exact sums: every bit of each scale.", _exact_scales, _small_integers),
    "exact-bytes": Kind("Exact sums of weights too wide for 16 bits.", _exact, _small_integers),
    "nine-bit-x": Kind(
        "Activations that 16-bit floats hold exactly, and int8 does not.",
        _exact_codes,
        partial(_small_integers, peak=190),
    ),
    "lowest-code": Kind("An 8-bit x may be -128, which has no opposite.", columns=_lowest_code),
    "every-entry": Kind(
        "Exact sums that use each entry of the grid.", _every_entry, _small_integers
    ),
    "just-under": Kind("Truncating x to bf16 loses a whole ulp.", columns=_just_under_bf16),
    "one-hot": Kind("One product a sum: every bit of x and of a weight shows.", columns=one_hot),
    "saturated": Kind("The largest products overflow 16-bit sums.", _saturated, _full_scale),
    "constant": Kind("Equal terms: a narrow sum stalls, a float32 drifts.", _saturated, _constant),
    "same-sign": Kind("32 activations above 2,047 overflow an f16 block sum.", columns=_same_sign),
    "zeros": Kind("Zero blocks and columns must not give 0 / 0.", _by_row(1, 1, 0), _zeros),
    "non-finite": Kind("A NaN or infinite column changes no other.", columns=_non_finite),
    "column-sizes": Kind("Each column has its own scale.", columns=_column_sizes(0, 9, -5, 4)),
    "faint-columns": Kind(
        "Activations, or their 8-bit blocks' scales, are f16 subnormals.",
        columns=_column_sizes(-12, 0, -15, -9),
    ),
    "outliers": Kind("A few activations are 100 times the rest.", columns=with_outliers),
    "silent-peak": Kind("The largest activations meet zero weights.", _silent_start, _loud_start),
    "subnormal-scales": Kind("Rows whose scales are f16 subnormals.", _by_row(1, 2**-7, 2**-11)),
    "extreme-scales": Kind(
        "Rows of weights far above and below f16's range, or with its largest scale.",
        _by_row(1, 2**23, 2**50, 2**-50),
        profiles=["f32"],
    ),
    "wide-range": Kind(
        "Columns far below and far above f16's range.",
        columns=_column_sizes(-60, 17, -20, 60, -12),
        profiles=["f32"],
    ),
}


def _inputs(draw: Draws, kind: Kind, qtype: str, rows: int, cols: int, n: int) -> Arrays:
    """Cases that differ only in n share their weights, and those of any type their columns."""
    w = kind.weights(draw.shared(f"matvec/{qtype}/{rows}x{cols}"), qtype, (rows, cols))
    x = kind.columns(draw.shared(f"matvec/{cols}-n{n}"), (n, cols))
    return {"w": w, "x": cast(x, F32)}


def stored(rows: int, cols: int, n: int) -> Shape2:
    """A big case stores 37 rows of w and 11 columns, and repeats them. Past any model's width, it
    stores 9 and 5, which keeps the generator's memory under 2 GB."""
    if cols > 1 << 17:
        return min(rows, 9), min(n, 5)
    big = max(rows * cols, n * cols, n * rows) > 1 << 18
    return (min(rows, 37), min(n, 11)) if big else (rows, n)


def draft(name: str, qtype: str, rows: int, cols: int, n: int) -> Draft:
    kept_rows, kept_n = stored(rows, cols, n)
    w = (rows, cols if qtype == "f32" else row_bytes(qtype, cols))
    return Draft(
        f"matvec/{qtype}/{name}/{rows}x{cols}-n{n}",
        KINDS[name].hazard,
        partial(_inputs, kind=KINDS[name], qtype=qtype, rows=kept_rows, cols=cols, n=kept_n),
        {"qtype": qtype},
        repeated={"w": w, "x": (n, cols), "y": (n, rows)},
        profiles=KINDS[name].profiles,
        flops=2 * n * rows * cols if name == "model" else None,
    )


_ODD_COLUMNS = ("non-finite", "column-sizes", "faint-columns", "outliers", "silent-peak")
_ODD_SIZES = ("same-sign", "zeros", "subnormal-scales", "extreme-scales", "wide-range")
_COMMON = ("q4_K", "q8_0", "q6_K", "q4_0")
_GRIDS = (*WITH_SIGNS, "iq1_s", "iq1_m")
_TIMED = (1, 2, 4, 8, 16, 32, 128, 512)
_LAYERS = (
    ("q3_K", 4096, 2048, (1, 2, 4, 8, 12)),
    ("q3_K", 512, 2048, (6,)),
    ("q3_K", 2048, 512, (32,)),
    ("q4_K", 2048, 512, (1, 2, 12, 16, 32, 64, 128)),
    ("q4_K", 8192, 2048, sorted({12, 24, 256, *_TIMED})),
    ("q4_K", 2048, 4096, (128,)),
    ("q4_K", 512, 2048, (128,)),
    ("q5_K", 8192, 2048, (1, 12, 128)),
    ("q6_K", 32768, 2048, (1, 2)),
    ("q6_K", 4096, 2048, (4, 8, 12)),
    ("q8_0", 4096, 2048, (1, 12)),
    ("f32", 256, 2048, (1, 12)),
    *((qtype, 4096, 14336, _TIMED) for qtype in ("q3_K", "q4_K", "q5_K", "q6_K", "q8_0")),
)


def _small_drafts(qtype: str) -> Iterator[Draft]:
    block = ggml.block_shape(qtype)[0]
    for n in 1, 3, 12, 70:
        yield draft("exact-codes", qtype, 35, 512, n)
    if qtype in _GRIDS:
        yield from (draft("every-entry", qtype, 32, 512, n) for n in (3, 20))
    if block == 256:
        for n in 1, 20:
            yield draft("exact-scales", qtype, 35, 256, n)
        yield draft("exact-bytes", qtype, 35, 256, 6)
    for n in 1, 40:
        yield draft("nine-bit-x", qtype, 9, 256, n)
        yield draft("lowest-code", qtype, 9, 256, n)
    for n in 1, 7, 40, 256:
        yield draft("one-hot", qtype, 19, 256, n)

    widths = [2, 3, 4, 5, 6, 7, 8, 9, 17, 33, 65]
    if qtype in ("q4_K", "q8_0"):
        widths += [1, 10, 11, 12, 13, 14, 15, 16, 24, 31, 32, 48, 63, 64, 127, 128, 129, 255, 257]
    for n in sorted(widths):
        yield draft("batch", qtype, 21, 768 if block == 256 else 9 * max(block, 32), n)
    for rows, blocks, n in (1, 1, 1), (33, 1, 2), (7, 769 if block == 1 else 17, 3), (129, 3, 18):
        yield draft("odd-rows", qtype, rows, blocks * block, n)
    yield draft("odd-rows", qtype, 5, 3584, 1)

    yield draft("saturated", qtype, 8, 256, 2)
    yield from (draft(name, qtype, 9, 512, 5) for name in _ODD_SIZES)
    yield draft("just-under", qtype, 61, 4096, 3)
    yield draft("constant", qtype, 8, 4096, 3)
    is_thorough = qtype in ("f32", "q4_0", "q4_K", "q6_K")
    for i, name in enumerate(_ODD_COLUMNS, QTYPES.index(qtype)):
        for n in (4, 37) if is_thorough else [(4, 37)[i % 2]]:
            yield draft(name, qtype, 17, 768, n)
    # Each type has other kernels for one column and for a wide batch.
    for name in "same-sign", "zeros", "subnormal-scales", "saturated":
        yield draft(name, qtype, 9, 512, 1)
        yield draft(name, qtype, 17 if is_thorough else 3, 256, 67)
    if is_thorough:
        yield draft("wide-range", qtype, 17, 256, 67)
    for n in 1, 9:  # an odd number of blocks, in a row that is long enough to split
        yield draft("exact-codes", qtype, 2, 8192 + max(block, 32), n)


def drafts() -> Iterator[Draft]:
    for qtype in QTYPES:
        yield from _small_drafts(qtype)
    # Each kind in decoding (but those that need a second column), in prefill, and on long rows.
    for i, name in enumerate([*_ODD_COLUMNS, *_ODD_SIZES, "saturated", "constant"]):
        for path, (cols, n) in enumerate([(768, 1), (512, 515), (8448, 4)]):
            if n > 1 or name not in ("non-finite", "column-sizes"):
                yield draft(name, _COMMON[(i + path) % 4], 9, cols, n)
    for i, (cols, rows) in enumerate(popular_layers(32, few=3)):
        qtype = _COMMON[i % 4 if cols % 256 == 0 else i % 4 | 1]
        yield draft("popular", qtype, rows, cols, 1 if cols > 4096 else (1, 3, 9)[i % 3])
    for qtype, count in zip(("q6_K", "q4_K", "q8_0", "f32"), MANY_ROWS[3::3], strict=True):
        cols = max(ggml.block_shape(qtype)[0], 8)
        yield from (draft("many-rows", qtype, a, cols, b) for a, b in ((count, 2), (3, count)))
    for qtype, n in ("q4_K", 2), ("q8_0", 9):
        for rows in 15, 16, 17, 31, 32, 63, 64, 65, 127, 128, 255, 256, 257:
            yield draft("odd-rows", qtype, rows, 256, n)
    for qtype, rows, cols, n in (
        ("q4_0", 151937, 96, 2), ("q6_K", 70001, 256, 9), ("q4_K", 3, 53248, 1),
        ("q8_0", 67, 28704, 5), ("q5_K", 130, 256, 4099), ("f32", 769, 769, 130),
    ):  # fmt: skip
        yield draft("large", qtype, rows, cols, n)
    for qtype in "q4_K", "q8_0":
        for n in 1, 24, 300:
            yield draft("exact-codes", qtype, 2051, 4096, n)
            yield draft("one-hot", qtype, 2051, 4096, n)
    for qtype in "q4_0", "q3_K", "q5_K", "q6_K", "mxfp4":
        yield draft("exact-codes", qtype, 2051, 4096, 9)
    for qtype in QTYPES:
        if qtype not in _COMMON:  # prefill, and rows long enough to split
            yield from (draft("exact-codes", qtype, 515, 2304, n) for n in (2, 300))
    for qtype, rows, cols, widths in _LAYERS:
        for n in widths:
            yield draft("model", qtype, rows, cols, n)


@dataclass(frozen=True)
class MatvecGeometry:
    rows: Count
    cols: Width
    _: KW_ONLY
    n: Count = 4  # the fewest that hold every kind of column
    qtype: Annotated[str | None, click.Choice(QTYPES, case_sensitive=False)] = None


def at_shape(g: MatvecGeometry) -> Iterator[Draft]:
    for qtype in types_that_fit([g.qtype] if g.qtype else QTYPES, g.cols):
        unfit = set(_SHAPES)  # their hazard is their shape
        if g.cols % 32:
            unfit |= {"exact-codes", "nine-bit-x", "lowest-code"}
        if qtype not in _GRIDS:
            unfit.add("every-entry")
        if ggml.block_shape(qtype)[0] != 256:
            unfit |= {"exact-scales", "exact-bytes"}
        if g.cols <= 256:
            unfit.add("silent-peak")
        yield from (draft(name, qtype, g.rows, g.cols, g.n) for name in KINDS if name not in unfit)
