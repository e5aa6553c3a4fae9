"""The inputs and cases of act."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from kernelgate.dtypes import F16, F32, cast

from ...define.bounds import UBF16
from ...define.draws import Draws
from ...define.operation import Arrays, Draft
from . import rotate_quant, trellis_decode
from .cast_e4m3 import SMALLEST_NORMAL
from .rotate_quant import BLOCK, SIGNS, Edit
from .trellis_decode import LayerGeometry

_ONE_HOT = "One live activation a row: a single wrong weight shows."
_SAME_SIGN = "Equal terms of one sign: a sum in f16 overflows or stalls."
_MODEL = "A layer of a real model: many waves of blocks, and long sums."
_BANDED = "Short sums in a large layer, where one lost tile would hide among long ones."


def _one_hot(draw: Draws, x: np.ndarray, s_in: np.ndarray, rin: np.ndarray) -> None:
    """Row m of h is 16 at one column and 0 elsewhere, so it reads out one row of W."""
    block, within = np.divmod(np.resize(draw.permutation("hot", x.shape[1]), len(x)), BLOCK)
    x[:], s_in[:], rin[:] = 0, np.sqrt(2), np.sign(rin)
    x.reshape(len(x), -1, BLOCK)[np.arange(len(x)), block] = SIGNS[within]
    x *= rin


def _banded(draw: Draws, x: np.ndarray, s_in: np.ndarray, rin: np.ndarray) -> None:
    """Each block of columns is live in one row only, so sums are short at any IC."""
    x *= np.arange(x.shape[1]) // BLOCK % len(x) == np.arange(len(x))[:, None]


def _constant(draw: Draws, x: np.ndarray, s_in: np.ndarray, rin: np.ndarray) -> None:
    """Each row of h is constant."""
    x[:] = np.abs(x[:, :1]) * (np.arange(x.shape[1]) % BLOCK == 0)
    s_in[:], rin[:] = 1, 1


def _all_ones(code: np.ndarray) -> None:
    """One state throughout, so W is constant."""
    code[:] = 0xFFFFFFFF


def _lone_peak(draw: Draws, x: np.ndarray, s_in: np.ndarray, rin: np.ndarray) -> None:
    """Column 0 of h is so large that all the others are e4m3 subnormals."""
    x *= 2.0**-7
    x[:, :BLOCK], s_in[:BLOCK], rin[:BLOCK] = 64, 1, 1


def _silent_first_row(code: np.ndarray) -> None:
    """At 8 bits a state is two whole bytes of the ring, so row 0 of W can be set to zeros."""
    zero = int(np.argmin(np.abs(trellis_decode.table("mcg"))))
    ring, t = code[0].astype(">u4").view(np.uint8), np.flatnonzero(trellis_decode.ROW == 0)
    ring[:, t - 1], ring[:, t] = divmod(zero, 256)
    code[0] = ring.view(">u4")


def _first_column(draw: Draws, x: np.ndarray, s_in: np.ndarray, rin: np.ndarray) -> None:
    """Only column 0 of h is not zero, so each row reads out row 0 of W."""
    x[:] = x[:, :1] * (np.arange(x.shape[1]) < BLOCK)
    s_in[:], rin[:] = 1, 1


def _faint_first_row(code: np.ndarray) -> None:
    """Row 0 of W becomes e4m3 subnormals. Its states are multiples of 4, so they are all alike in a
    ring that repeats every 4 states."""
    bits = code.shape[2] // 8
    periods = np.arange(1 << 4 * bits)[:, None] >> np.arange(4 * bits) & 1
    tiles = np.packbits(np.tile(periods, 64), axis=1).view(">u4").astype(np.uint32)
    sizes = np.abs(trellis_decode.reference(tiles[None], bits=bits)[0, ::16])
    code[0] = np.resize(tiles[(sizes > 2.0**-9) & (sizes < SMALLEST_NORMAL)], code[0].shape)


def _dead_outputs(rout: np.ndarray, s_out: np.ndarray) -> None:
    rout[1::7], s_out[2::9], s_out[::5] = 0, 0, -s_out[::5]


def _subnormal_rout(rout: np.ndarray, s_out: np.ndarray) -> None:
    rout *= 2.0**-12
    s_out *= 2.0**17


def _ties_of_bf16(rout: np.ndarray, s_out: np.ndarray) -> None:
    rout[:], s_out[:] = np.sign(rout) * (1 + UBF16) / 16, 1 + UBF16


# By name: the hazard, the edit of rout and s_out, and whether the values fit f16.
_OUTPUT_KINDS = {
    "dead-outputs": ("Zero and negative scales of the output.", _dead_outputs, True),
    "subnormal-rout": ("f16 subnormals in rout; s_out past f16's range.", _subnormal_rout, False),
    "fine-outputs": ("In bf16, every scale of the output would round down.", _ties_of_bf16, True),
}


def _inputs(
    draw: Draws,
    bits: int,
    m: int,
    ic: int,
    oc: int,
    edit: Edit | None = None,
    edit_code: Edit | None = None,
    edit_output: Edit | None = None,
) -> Arrays:
    layer = draw.shared(f"act/{bits}bit/{ic}x{oc}")
    code = trellis_decode.random_code(layer, bits, ic, oc)["code"]
    if edit_code:
        edit_code(code)
    rout = layer.signs("rout sign", oc) * layer.uniform("rout", oc, 0.5, 1.5) / np.sqrt(ic)
    s_out = layer.uniform("s_out", oc, 0.5, 1.5)
    if edit_output:
        edit_output(rout, s_out)
    activations = rotate_quant.activations(draw, m, ic, edit)
    return {
        "x": activations["x"],
        "code": code,
        "s_in": activations["s_in"],
        "rin": activations["rin"],
        "rout": cast(rout, F16),
        "s_out": cast(s_out, F32),
    }


def draft(
    kind: str,
    hazard: str,
    bits: int,
    m: int,
    ic: int,
    oc: int,
    *,
    codebook: str = "mcg",
    fits_f16: bool = True,
    **edits: Any,  # those of _inputs
) -> Draft:
    """A big case stores 13 rows of x and 7 blocks of columns, and repeats them."""
    big = m * oc > 1 << 16 or m * ic > 1 << 18 or ic * oc > 1 << 20
    rows, columns = (min(m, 13), min(oc, 7 * BLOCK)) if big else (m, oc)
    shapes = {"x": (m, ic), "code": (ic // 16, oc // 16, 8 * bits), "y": (m, oc)}
    return Draft(
        f"act/{codebook}-{bits}bit/{kind}/m{m}-{ic}x{oc}",
        hazard,
        partial(_inputs, bits=bits, m=rows, ic=ic, oc=columns, **edits),
        trellis_decode.trellis_params(bits, codebook),
        repeated={**shapes, "rout": (oc,), "s_out": (oc,)},
        profiles=None if fits_f16 else ["e4m3"],
        flops=2 * m * ic * oc if kind == "model" else None,
    )


def _kinds_of_values(at: Callable[..., Draft]) -> Iterator[Draft]:
    for name, kind in rotate_quant.KINDS.items():
        yield at(name, kind.hazard, edit=kind.edit, fits_f16=kind.fits_f16)
    for name, (hazard, edit, fits_f16) in _OUTPUT_KINDS.items():
        yield at(name, hazard, edit_output=edit, fits_f16=fits_f16)


def drafts() -> Iterator[Draft]:
    for bits in 2, 3:
        hazard = "Row counts on both sides of every tile height and dispatch threshold."
        for m in (
            1, 2, 3, 5, 7, 8, 9, 15, 16, 17, 24, 31, 32, 33, 48, 49, 63, 64, 65, 96, 127, 128, 129,
            255, 256, 257, 512,
        ):  # fmt: skip
            yield draft("rows", hazard, bits, m, 384, 256 if m < 256 else 128)
        hazard = "Block counts that split unevenly along IC, or fill no whole tile along OC."
        for ic, oc in (
            (128, 128), (128, 384), (256, 640), (640, 896), (1664, 128), (3584, 384), (4736, 256),
            (128, 3584), (1152, 4224),
        ):  # fmt: skip
            for m in (1, 33, 65) if bits == 2 else (5, 16, 130):
                yield draft("tails", hazard, bits, m, ic, oc)
        for m, ic, oc in (8, 128, 128), (64, 128, 256), (128, 128, 256), (384, 384, 128):
            yield draft("one-hot", _ONE_HOT, bits, m, ic, oc, edit=_one_hot)

    for bits, m in (2, 6), (3, 40), (2, 70):
        yield from _kinds_of_values(partial(draft, bits=bits, m=m, ic=384, oc=128))
    for m in 3, 67:
        yield draft("same-sign", _SAME_SIGN, 2, m, 1024, 128, edit=_constant, edit_code=_all_ones)
    hazard = "The row's peak meets zero weights, so y rests on subnormal activations alone."
    for m in 4, 68:
        at = partial(draft, "silent-peak", hazard, 8, m, 256, 128)
        yield at(edit=_lone_peak, edit_code=_silent_first_row, fits_f16=False)
    hazard = "y rests on weights that are e4m3 subnormals."
    for bits, m in (2, 5), (3, 69):
        at = partial(draft, "faint-weights", hazard, bits, m, 256, 128)
        yield at(edit=_first_column, edit_code=_faint_first_row)

    hazard = "Each codebook and width, through the decode and the prefill path."
    for codebook in trellis_decode.CODEBOOKS:
        for bits in range(1, 9):
            if codebook != "mcg" or bits not in (2, 3):
                for m in 3, 66:
                    yield draft("codebook", hazard, bits, m, 256, 128, codebook=codebook)

    for bits, ic, oc in (2, 2048, 1024), (2, 5120, 17408), (3, 17408, 5120):
        for m in 1, 8, 16, 32, 64, 128, 512, 2048:
            yield draft("model", _MODEL, bits, m, ic, oc)
        for m in 7, 49, 300:
            yield draft("banded", _BANDED, bits, m, ic, oc, edit=_banded)
    for bits, ic, oc in (3, 5120, 17408), (2, 17408, 5120):
        for m in 5, 17, 65:
            yield draft("banded", _BANDED, bits, m, ic, oc, edit=_banded)


def on_any_weights(g: LayerGeometry) -> Iterator[Draft]:
    """The kinds that lie in x alone, so that a real layer may replace the other inputs."""
    at = partial(draft, bits=g.bits, m=g.m, ic=g.ic, oc=g.oc, codebook=g.codebook)
    yield at("model", _MODEL)
    if g.m > 1:
        yield at("banded", _BANDED, edit=_banded)


def at_shape(g: LayerGeometry) -> Iterator[Draft]:
    at = partial(draft, bits=g.bits, m=g.m, ic=g.ic, oc=g.oc, codebook=g.codebook)
    yield from on_any_weights(g)
    yield at("one-hot", _ONE_HOT, edit=_one_hot)
    yield from _kinds_of_values(at)
    yield at("same-sign", _SAME_SIGN, edit=_constant, edit_code=_all_ones, fits_f16=g.ic <= 1024)
