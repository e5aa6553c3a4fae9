"""dequantize: q uint8 [rows, bytes] in GGUF's block layout -> y f32 [rows, values], exactly.

Every product in every format fits float32's 24 bits, and at most one sum or (in q8_K) one product
follows, so neither the order of the factors nor a fused multiply-add can change a bit.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Annotated

import click
import numpy as np

from kernelgate import ggml
from kernelgate.dtypes import F16, F32, U8, rounded
from kernelgate.rules import Exact

from ...define.bounds import FLUSHED
from ...define.draws import Draws
from ...define.geometry import Count, Width
from ...define.operation import Arrays, Draft, Expected, Model, Stage, operation
from ...define.roundings import to_bf16, to_f16
from ...formats.gguf import (
    FORMATS,
    MISREADINGS,
    NARROWINGS,
    WITH_MINS,
    Unpacked,
    misread_values,
    only_for,
    types_that_fit,
    unpack,
    write_scale,
    write_sums,
)

QTYPES = (
    *FORMATS, "f32", "f16", "bf16", "q4_1", "q5_1", "tq1_0", "tq2_0", "nvfp4",
    "iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s",
)  # fmt: skip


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


def _random_blocks(draw: Draws, qtype: str, count: int) -> np.ndarray:
    """Every bit is random, so scales take both signs and every exponent."""
    blocks = draw.bytes("q", (count + count // 4 + 16, ggml.block_shape(qtype)[1]))
    if qtype == "nvfp4":
        blocks[:, :4] &= 0x7F  # its scales have no sign bit
    if qtype == "q8_K":
        write_sums(blocks)
    return blocks[_is_valid(blocks, qtype)][:count]


def _random(draw: Draws, qtype: str, rows: int, blocks: int) -> Arrays:
    return {"q": _random_blocks(draw, qtype, rows * blocks).reshape(rows, -1)}


def _edge_scales(draw: Draws, qtype: str) -> Arrays:
    """One block a row: zeros, the ends of the subnormals and of the normals, and mixed dmin."""
    layout = FORMATS[qtype]
    if layout.d.width == 8:
        scales = np.ldexp(1.0, np.arange(-126, 125))
    else:
        wide = [2.0**-126, 2.0**120] if layout.d.width == 32 else []
        scales = np.outer([1, -1], [0, 2.0**-24, 1023 * 2.0**-24, 2.0**-14, 1, 65504, *wide])
    d, dmin = np.meshgrid(scales, scales if layout.dmin.width else [0])
    blocks = _random_blocks(draw, qtype, d.size)
    write_scale(layout.d, blocks, d)
    write_scale(layout.dmin, blocks, dmin)
    return {"q": blocks}


def _filled(draw: Draws, qtype: str) -> Arrays:
    blocks = np.repeat(np.arange(256, dtype=U8)[:, None], ggml.block_shape(qtype)[1], axis=1)
    if qtype in FORMATS:
        write_scale(FORMATS[qtype].d, blocks, draw.uniform("d", 256))
        write_scale(FORMATS[qtype].dmin, blocks, draw.uniform("dmin", 256))
    if qtype == "q8_K":
        write_sums(blocks)
    return {"q": blocks}


_EXTREMES = {
    "edge-scales": ("Zero, subnormal, negative and the largest block scales.", _edge_scales),
    "filled": (
        "Blocks filled with one byte: every field at its least and greatest at once.",
        _filled,
    ),
}


def _every_pattern(draw: Draws, qtype: str) -> Arrays:
    patterns = np.arange(1 << 16, dtype="<u2")
    if qtype == "bf16":
        patterns[patterns & 0x7F80 == 0] &= 0x8000  # these are float32 subnormals
    return {"q": patterns.view(U8).reshape(256, -1)}


def _draft(
    qtype: str, name: str, hazard: str, inputs: Callable[..., Arrays], **sizes: int
) -> Draft:
    made = partial(inputs, qtype=qtype, **sizes)
    return Draft(f"dequantize/{qtype}/{name}", hazard, made, {"qtype": qtype})


def model_draft(qtype: str, rows: int, cols: int) -> Draft:
    values, size = ggml.block_shape(qtype)
    return Draft(
        f"dequantize/{qtype}/model/{rows}x{cols}",
        "A whole layer: many waves of blocks.",
        partial(_random, qtype=qtype, rows=min(rows, 7), blocks=cols // values),
        {"qtype": qtype},
        repeated={"q": (rows, cols // values * size), "y": (rows, cols)},
        flops=rows * cols,
    )


def drafts() -> Iterator[Draft]:
    for qtype in QTYPES:
        values = ggml.block_shape(qtype)[0]
        hazard = "Block counts that fill no whole warp, and rows that start at odd addresses."
        for rows, blocks in (1, 1), (3, 7), (37, 9):
            name = f"tails/{rows}x{blocks * values}"
            yield _draft(qtype, name, hazard, _random, rows=rows, blocks=blocks)
        if qtype.startswith(("iq1", "iq2", "iq3")):
            hazard = "So many codes that each entry of the grid and of the sign table is used."
            yield _draft(qtype, "grid/128x2048", hazard, _random, rows=128, blocks=8)
        if qtype in FORMATS:
            yield from (_draft(qtype, name, *kind) for name, kind in _EXTREMES.items())
    for qtype in "f16", "bf16":
        hazard = "Every bit pattern, infinities and NaNs among them."
        yield _draft(qtype, "every-pattern", hazard, _every_pattern)
    for qtype in "q4_0", "q8_0", "q3_K", "q4_K", "q6_K":
        yield model_draft(qtype, 4096, 14336)


@dataclass(frozen=True)
class QuantGeometry:
    rows: Count
    cols: Width
    _: KW_ONLY
    qtype: Annotated[str | None, click.Choice(QTYPES, case_sensitive=False)] = None


def _laid_out(draw: Draws, blocks: Callable[..., Arrays], qtype: str, g: QuantGeometry) -> Arrays:
    values, size = ggml.block_shape(qtype)
    return {"q": np.resize(blocks(draw, qtype)["q"], (min(g.rows, 7), g.cols // values * size))}


def at_shape(g: QuantGeometry) -> Iterator[Draft]:
    for qtype in types_that_fit([g.qtype] if g.qtype else QTYPES, g.cols):
        yield (model := model_draft(qtype, g.rows, g.cols))
        for name, (hazard, blocks) in _EXTREMES.items() if qtype in FORMATS else ():
            draft = _draft(qtype, f"{name}/{g.rows}x{g.cols}", hazard, blocks)
            inputs = partial(_laid_out, blocks=blocks, qtype=qtype, g=g)
            yield replace(draft, inputs=inputs, repeated=model.repeated)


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
    *(
        Model(name, only_for(qtypes, partial(misread_values, misread)))
        for name, (qtypes, misread) in (MISREADINGS | NARROWINGS).items()
    ),
    Model("nothing is decoded: the values are zeros", _then(np.zeros_like)),
    Model("values pass through f16", _then(to_f16)),
    Model("values pass through bf16", _then(to_bf16)),
    Model("d · scale is computed in f16", _from_terms(_half_steps, WITH_MINS)),
    Model("values past the last whole 256 are left out", _then(_whole_groups)),
)

OPERATION = operation(q="rows bytes", y="rows columns")(expect).using(
    name="dequantize",
    family="quant",
    profiles=["exact"],
    expect=expect,
    cases=drafts,
    at_shape=at_shape,
    variants=VARIANTS,
    mistakes=MISTAKES,
)
