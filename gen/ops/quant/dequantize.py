"""dequantize: q uint8 [rows, bytes] in GGUF's block layout -> y f32 [rows, values], exactly.

Every product in every format fits float32's 24 bits, and at most one sum or (in q8_K) one product
follows, so neither the order of the factors nor a fused multiply-add can change a bit.
"""

from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated

import click
import numpy as np

from kernelgate import ggml
from kernelgate.dtypes import F16, F32, U8, rounded
from kernelgate.rules import Exact

from ...define.axes import tensor
from ...define.bounds import FLUSHED
from ...define.draws import Draws
from ...define.geometry import Count, Width
from ...define.operation import Arrays, Draft, Expected, Model, Stage, operation
from ...define.popular import MANY_ROWS, WIDTHS
from ...define.roundings import to_bf16, to_f16
from ...formats import gguf
from ...formats.gguf import FLOATS, FORMATS, WITH_MINS, Unpacked, row_bytes, unpack, write_scale
from ...formats.gguf_mistakes import MISREADINGS, NARROWINGS, misreading_models, only_for

QTYPES = (*FORMATS, *FLOATS)


def expect(q: np.ndarray, *, qtype: str) -> Expected:
    y = ggml.decode(q, qtype)
    return Expected({"y": y}, [Exact("y", y)])


@np.errstate(all="ignore")
def _is_valid(blocks: np.ndarray, qtype: str) -> np.ndarray:
    """Whether each block is finite, and rests on no float32 subnormal."""
    values = ggml.decode(blocks, qtype)
    if qtype in FORMATS:
        values = np.hstack([values, FORMATS[qtype].d.read(blocks)])
    return (np.isfinite(values) & ((values == 0) | (np.abs(values) >= FLUSHED))).all(axis=1)


def _random(draw: Draws, qtype: str, count: int) -> np.ndarray:
    """Every bit is random, so scales take both signs and every exponent."""
    blocks = draw.bytes("q", (count + count // 4 + 16, ggml.block_shape(qtype)[1]))
    if qtype == "nvfp4":
        blocks[:, :4] &= 0x7F  # its scales have no sign bit
    return blocks[_is_valid(blocks, qtype)][:count]


def _edge_scales(draw: Draws, qtype: str, count: int) -> np.ndarray:
    """Zeros, the ends of the subnormals and of the normals, and each of them with each dmin."""
    layout = FORMATS[qtype]
    if qtype == "mxfp4":
        scales = np.ldexp(1.0, np.arange(-126, 125))
    elif qtype == "nvfp4":
        scales = layout.d.levels[:127]
    else:
        wide = [2.0**-126, 2.0**120] if layout.d.width == 32 else []
        scales = np.outer([1, -1], [0, 2.0**-24, 1023 * 2.0**-24, 2.0**-14, 1, 65504, *wide])
    d, dmin = np.meshgrid(scales, scales if layout.dmin.width else [0])
    blocks = _random(draw, qtype, d.size)
    write_scale(layout.d, blocks, d)
    write_scale(layout.dmin, blocks, dmin)
    return blocks


def _filled(draw: Draws, qtype: str, count: int) -> np.ndarray:
    blocks = np.repeat(np.arange(256, dtype=U8)[:, None], ggml.block_shape(qtype)[1], axis=1)
    write_scale(FORMATS[qtype].d, blocks, draw.uniform("d", 256))
    write_scale(FORMATS[qtype].dmin, blocks, draw.uniform("dmin", 256))
    return blocks


def _every_pattern(draw: Draws, qtype: str, count: int) -> np.ndarray:
    patterns = np.arange(1 << 16, dtype="<u2")
    if qtype == "bf16":
        patterns[patterns & 0x7F80 == 0] &= 0x8000  # these are float32 subnormals
    return patterns.view(U8).reshape(256, -1)


_EXTREMES = ("edge-scales", "filled")
_KINDS = {
    "tails": ("Block counts that fill no whole warp, and rows at odd addresses.", _random),
    "grid": ("So many codes that each entry of the grid and of the sign table is used.", _random),
    "model": ("A whole layer: many waves of blocks.", _random),
    "many-rows": ("One row more than a counter or a grid's axis holds.", _random),
    "popular": ("The widths of popular models may have kernels of their own.", _random),
    "edge-scales": ("Zero, subnormal, negative and the largest block scales.", _edge_scales),
    "filled": ("Blocks of one byte: every field at its least and greatest at once.", _filled),
    "every-pattern": ("Every bit pattern, infinities and NaNs among them.", _every_pattern),
}
# (qtype, kind, rows, cols), for quantize too.
POPULAR_AND_TALL = (
    *(
        ("q8_0" if n % 256 else ("q4_K", "q6_K")[i % 2], "popular", 2, n)
        for i, n in enumerate(WIDTHS)
    ),
    *(("q4_K", "many-rows", rows, 256) for rows in MANY_ROWS[3:7:3]),
    *(("q8_0", "many-rows", rows, 32) for rows in MANY_ROWS[9:12:2]),
)


def draft(qtype: str, name: str, rows: int = 0, cols: int = 0, most_stored: int = 7) -> Draft:
    """Without a shape, q is the kind's own list of blocks."""
    (hazard, make), shape = _KINDS[name], (min(rows, most_stored), row_bytes(qtype, cols))

    def inputs(draw: Draws) -> Arrays:
        count = shape[0] * cols // ggml.block_shape(qtype)[0]
        blocks = gguf.completed(make(draw, qtype, count), qtype)
        return {"q": np.resize(blocks, shape) if rows else blocks}

    return Draft(
        f"dequantize/{qtype}/{name}" + (f"/{rows}x{cols}" if rows else ""),
        hazard,
        inputs,
        {"qtype": qtype},
        repeated={"q": (rows, shape[1]), "y": (rows, cols)} if rows else {},
        flops=rows * cols if name == "model" else None,
    )


def drafts() -> Iterator[Draft]:
    for qtype in QTYPES:
        for rows, blocks in (1, 1), (3, 7), (37, 9):
            yield draft(qtype, "tails", rows, blocks * ggml.block_shape(qtype)[0], rows)
        if qtype.startswith(("iq1", "iq2", "iq3")):
            yield draft(qtype, "grid", 128, 2048, 128)
        if qtype in FORMATS:
            yield from (draft(qtype, name) for name in _EXTREMES)
    yield from (draft(qtype, "every-pattern") for qtype in ("f16", "bf16"))
    for qtype in "q4_0", "q8_0", "q3_K", "q4_K", "q6_K":
        yield draft(qtype, "model", 4096, 14336)
    yield from (draft(*case) for case in POPULAR_AND_TALL)


@dataclass(frozen=True)
class QuantGeometry:
    rows: Count
    cols: Width
    _: KW_ONLY
    qtype: Annotated[str | None, click.Choice(QTYPES, case_sensitive=False)] = None


def at_shape(g: QuantGeometry) -> Iterator[Draft]:
    for qtype in gguf.types_that_fit([g.qtype] if g.qtype else QTYPES, g.cols):
        for name in ("model", *_EXTREMES) if qtype in FORMATS else ["model"]:
            yield draft(qtype, name, g.rows, g.cols)


def _from_terms(combine: Stage, qtypes: Sequence[str] = tuple(FORMATS)) -> Stage:
    """A decoder that makes its values from each group's step, codes and minimum."""
    return only_for(qtypes, lambda q, qtype: combine(unpack(q, qtype)).reshape(len(q), -1))


def _then(finish: Stage) -> Stage:
    return lambda q, *, qtype: finish(ggml.decode(q, qtype))


def _in_float32(u: Unpacked) -> np.ndarray:
    return u.steps.astype(F32) * u.codes.astype(F32) - u.minimums.astype(F32)


def _half_steps(u: Unpacked) -> np.ndarray:
    return rounded(u.steps, F16) * u.codes - rounded(u.minimums, F16)


def _whole_groups(y: np.ndarray) -> np.ndarray:
    return np.where(np.arange(y.size).reshape(y.shape) < y.size // 256 * 256, y, 0)


VARIANTS = (
    Model("a fused multiply-add", _from_terms(lambda u: u.values)),
    Model("a float32 product, then a difference", _from_terms(_in_float32)),
    Model("zeros without a sign", _then(lambda y: y + 0)),
    Model("float32 subnormals flushed", _then(lambda y: np.where(np.abs(y) < FLUSHED, 0, y))),
)

MISTAKES = (
    *misreading_models(lambda **case: unpack(**case).values, MISREADINGS | NARROWINGS),
    Model("nothing is decoded: the values are zeros", _then(np.zeros_like)),
    Model("values pass through f16", _then(to_f16)),
    Model("values pass through bf16", _then(to_bf16)),
    Model("d · scale is computed in f16", _from_terms(_half_steps, WITH_MINS)),
    Model("values past the last whole 256 are left out", _then(_whole_groups)),
)

OPERATION = operation(q=tensor("rows bytes", "u8"), y=tensor("rows columns", "f32"))(
    ggml.decode
).using(
    name="dequantize",
    family="quant",
    profiles=["exact"],
    expect=expect,  # by hand: gguf's decoder is the formula
    cases=drafts,
    at_shape=at_shape,
    variants=VARIANTS,
    mistakes=MISTAKES,
)
