"""The inputs and cases of act."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from kernelgate.dtypes import F16, F32, cast

from ...define.bounds import UBF16
from ...define.draws import Draws
from ...define.operation import Arrays, Draft
from ...define.popular import MANY_ROWS
from ...formats import fp8, trellis
from ..layers import bands, hot_places, popular_layers
from . import rotate_quant
from .rotate_quant import BLOCK, SIGNS, Kind
from .trellis_decode import LayerGeometry, trellis_params


def _one_hot(draw: Draws, x: np.ndarray, s_in: np.ndarray, rin: np.ndarray, **_: Any) -> None:
    """Row m of h is 16 at one column and 0 elsewhere, so it reads out one row of W."""
    block, within = np.divmod(hot_places(draw, x.shape), BLOCK)
    x[:], s_in[:], rin[:] = 0, np.sqrt(2), np.sign(rin)
    x.reshape(len(x), -1, BLOCK)[np.arange(len(x)), block] = SIGNS[within]
    x *= rin


def _banded(x: np.ndarray, **_: Any) -> None:
    """Each block of columns is live in one row only, so sums are short at any IC."""
    x *= bands(x.shape, BLOCK)


def _same_sign(
    x: np.ndarray, s_in: np.ndarray, rin: np.ndarray, code: np.ndarray, **_: Any
) -> None:
    """Each row of h is constant. So is W, which has one state throughout."""
    x[:] = np.abs(x[:, :1]) * (np.arange(x.shape[1]) % BLOCK == 0)
    s_in[:], rin[:], code[:] = 1, 1, 0xFFFFFFFF


def _silent_peak(
    x: np.ndarray, s_in: np.ndarray, rin: np.ndarray, code: np.ndarray, **_: Any
) -> None:
    """Column 0 of h is so large that all the others are e4m3 subnormals, and row 0 of W is zeros.
    That takes 8 bits, at which a state is two whole bytes of the ring."""
    x *= 2.0**-7
    x[:, :BLOCK], s_in[:BLOCK], rin[:BLOCK] = 64, 1, 1
    zero = int(np.argmin(np.abs(trellis.table("mcg"))))
    ring, t = code[0].astype(">u4").view(np.uint8), np.flatnonzero(trellis.ROW == 0)
    ring[:, t - 1], ring[:, t] = divmod(zero, 256)
    code[0] = ring.view(">u4")


def _faint_weights(
    x: np.ndarray, s_in: np.ndarray, rin: np.ndarray, code: np.ndarray, **_: Any
) -> None:
    """Only column 0 of h is not zero, and row 0 of W is e4m3 subnormals. That row's states are
    multiples of 4, so they are all alike in a ring that repeats every 4 states."""
    x[:] = x[:, :1] * (np.arange(x.shape[1]) < BLOCK)
    s_in[:], rin[:] = 1, 1
    bits = code.shape[2] // 8
    periods = np.arange(1 << 4 * bits)[:, None] >> np.arange(4 * bits) & 1
    tiles = np.packbits(np.tile(periods, 64), axis=1).view(">u4").astype(np.uint32)
    sizes = np.abs(trellis.decode(tiles[None], bits=bits)[0, ::16])
    code[0] = np.resize(tiles[(sizes > 2.0**-9) & (sizes < fp8.SMALLEST_NORMAL)], code[0].shape)


def _dead_outputs(rout: np.ndarray, s_out: np.ndarray, **_: Any) -> None:
    rout[1::7], s_out[2::9], s_out[::5] = 0, 0, -s_out[::5]


def _subnormal_rout(rout: np.ndarray, s_out: np.ndarray, **_: Any) -> None:
    rout *= 2.0**-12
    s_out *= 2.0**17


def _ties_of_bf16(rout: np.ndarray, s_out: np.ndarray, **_: Any) -> None:
    rout[:], s_out[:] = np.sign(rout) * (1 + UBF16) / 16, 1 + UBF16


_VALUES = rotate_quant.KINDS | {
    "dead-outputs": Kind("Zero and negative scales of the output.", _dead_outputs),
    "subnormal-rout": Kind(
        "f16 subnormals in rout; s_out past f16's range.", _subnormal_rout, False
    ),
    "fine-outputs": Kind("In bf16, every scale of the output would round down.", _ties_of_bf16),
}
KINDS = {
    **_VALUES,
    **rotate_quant.SHAPES,
    "rows": Kind("Row counts on both sides of every tile height and dispatch threshold."),
    "tails": Kind("Block counts that split unevenly along IC, or fill no whole tile along OC."),
    "codebook": Kind("Each codebook and width, through the decode and the prefill path."),
    "model": Kind("A layer of a real model: many waves of blocks, and long sums."),
    "banded": Kind("Short sums in a large layer: a lost tile would hide in long ones.", _banded),
    "one-hot": Kind("One live activation a row: a single wrong weight shows.", _one_hot),
    "same-sign": Kind("Equal terms of one sign: a sum in f16 overflows or stalls.", _same_sign),
    "silent-peak": Kind(
        "The peak meets zeros, so y rests on subnormals of a.", _silent_peak, False
    ),
    "faint-weights": Kind("y rests on weights that are e4m3 subnormals.", _faint_weights),
}


def _inputs(draw: Draws, kind: Kind, bits: float, m: int, ic: int, oc: int, period: int) -> Arrays:
    layer = draw.shared(f"act/{bits}bit/{period}x{oc}")
    code = layer.words("code", (period // 16, oc // 16, int(8 * bits)))
    rout = layer.signs("rout sign", oc) * layer.uniform("rout", oc, 0.5, 1.5) / np.sqrt(ic)
    s_out = layer.uniform("s_out", oc, 0.5, 1.5)
    rows = rotate_quant.activations(draw, m, ic, kind, code=code, rout=rout, s_out=s_out)
    return {
        "x": rows["x"],
        "code": code,
        **rows,
        "rout": cast(rout, F16),
        "s_out": cast(s_out, F32),
    }


def draft(name: str, bits: float, m: int, ic: int, oc: int, codebook: str = "mcg") -> Draft:
    """A big case stores 13 rows of x and 7 blocks of columns, and repeats them. Popular layers
    are many, so they store 3 blocks of columns, and their code repeats along IC too."""
    big = m * oc > 1 << 16 or m * ic > 1 << 18 or ic * oc > 1 << 20
    rows, columns, period = (min(m, 13), min(oc, 7 * BLOCK), ic) if big else (m, oc, ic)
    if name == "popular":
        columns, period = min(oc, 3 * BLOCK), min(ic, 7 * BLOCK)
    kind, shapes = (
        KINDS[name],
        {"x": (m, ic), "code": (ic // 16, oc // 16, int(8 * bits)), "y": (m, oc)},
    )
    fits_f16 = kind.fits_f16 and (name != "same-sign" or ic <= 1024)
    return Draft(
        f"act/{codebook}-{bits}bit/{name}/m{m}-{ic}x{oc}",
        kind.hazard,
        partial(_inputs, kind=kind, bits=bits, m=rows, ic=ic, oc=columns, period=period),
        trellis_params(bits, codebook),
        repeated={**shapes, "rout": (oc,), "s_out": (oc,)},
        profiles=["e4m3", "f16", "int8"][: 1 + fits_f16 * (1 + (codebook == "mul1"))],
        flops=2 * m * ic * oc if name == "model" else None,
    )


def drafts() -> Iterator[Draft]:
    for bits in 2, 3:
        for m in (
            1, 2, 3, 5, 7, 8, 9, 15, 16, 17, 24, 31, 32, 33, 48, 49, 63, 64, 65, 96, 127, 128, 129,
            255, 256, 257, 512,
        ):  # fmt: skip
            yield draft("rows", bits, m, 384, 256 if m < 256 else 128)
        for ic, oc in (
            (128, 128), (128, 384), (256, 640), (640, 896), (1664, 128), (3584, 384), (4736, 256),
            (128, 3584), (1152, 4224),
        ):  # fmt: skip
            for m in (1, 33, 65) if bits == 2 else (5, 16, 130):
                yield draft("tails", bits, m, ic, oc)
        for m, ic, oc in (8, 128, 128), (64, 128, 256), (128, 128, 256), (384, 384, 128):
            yield draft("one-hot", bits, m, ic, oc)

    # Decoding, a batch, two tiles of rows, prefill, and rows so long that blocks share them.
    for bits, m, ic in (2, 6, 384), (3, 40, 384), (2, 70, 384), (3, 1030, 384), (2, 4, 4224):
        yield from (draft(name, bits, m, ic, 128) for name in _VALUES)
    yield from (draft("same-sign", 2, m, 1024, 128) for m in (3, 67, 1030))
    yield from (draft("silent-peak", 8, m, 256, 128) for m in (4, 68, 1030))
    yield from (draft("faint-weights", b, m, 256, 128) for b, m in ((2, 5), (3, 69), (2, 1030)))
    for codebook in trellis.CODEBOOKS:
        for bits in range(1, 9):
            if codebook != "mcg" or bits not in (2, 3):
                yield from (draft("codebook", bits, m, 256, 128, codebook) for m in (3, 66))
    for width in trellis.HALF_WIDTHS:  # each height of a tile, and W decoded ahead
        yield from (draft("codebook", width, m, 384, 256, "mul1") for m in (1, 9, 17, 33, 66, 130))
        yield draft("one-hot", width, 128, 128, 128, "mul1")
        yield from (draft("banded", width, m, 2048, 1024, "mul1") for m in (7, 1030))
    # Kernels with int8 activations serve one or two rows, and columns in multiples of 256.
    for i, name in enumerate(name for name, kind in _VALUES.items() if kind.fits_f16):
        yield draft(name, 2 + i % 5, 2, 384, 256, "mul1")
    yield draft("same-sign", 3, 2, 1024, 256, "mul1")
    for width in *range(1, 9), *trellis.HALF_WIDTHS:
        yield draft("tails", width, 1, 640, 256, "mul1")
        yield draft("one-hot", width, 2, 256, 256, "mul1")
    yield from (draft("one-hot", 4, m, 128, 256, "mul1") for m in (1, 256))
    yield from (draft(name, 2, 2, 14336, 256, "mul1") for name in ("banded", "outlier-block"))
    yield from (draft("many-rows", 2, m, 128, 128) for m in MANY_ROWS[3:10:3])
    for i, (ic, oc) in enumerate(popular_layers(BLOCK, few=BLOCK)):
        yield draft("popular", 2 + i % 2, 1 if ic > 8192 else 1 + i % 3, ic, oc)

    for bits, ic, oc in (2, 2048, 1024), (2, 5120, 17408), (3, 17408, 5120):
        yield from (draft("model", bits, m, ic, oc) for m in (1, 8, 16, 32, 64, 128, 512, 2048))
        yield from (draft("banded", bits, m, ic, oc) for m in (7, 49, 300))
    for bits, ic, oc in (3, 5120, 17408), (2, 17408, 5120):
        yield from (draft("banded", bits, m, ic, oc) for m in (5, 17, 65))


def on_any_weights(g: LayerGeometry) -> Iterator[Draft]:
    """The kinds that lie in x alone, so that a real layer may replace the other inputs."""
    for name in ["model", "banded"] if g.m > 1 else ["model"]:
        yield draft(name, g.width, g.m, g.ic, g.oc, g.codebook)


def at_shape(g: LayerGeometry) -> Iterator[Draft]:
    yield from on_any_weights(g)
    for name in "one-hot", *_VALUES, "same-sign":
        yield draft(name, g.width, g.m, g.ic, g.oc, g.codebook)
