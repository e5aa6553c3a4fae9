"""trellis_decode: code uint32 [IC/16, OC/16, 8·bits] -> w f16 [IC, OC], exactly."""

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Annotated, Any

import click
import numpy as np

from kernelgate.dtypes import BF16, E4M3, F16, F32, cast, rounded
from kernelgate.rules import Exact

from ...define.axes import tensor
from ...define.draws import Draws
from ...define.geometry import COUNT, Count, Flag, require
from ...define.operation import Draft, Expected, Stage, Stages, models, operation
from ...define.popular import WIDTHS
from ...define.roundings import truncated
from ...formats import trellis
from ...formats.trellis import CODEBOOKS, COLUMN, HALF_WIDTHS, ROW, T, ends, hashed, states, table


def expect(
    code: np.ndarray, *, bits: int, codebook: str = "mcg", half_bit: bool = False
) -> Expected:
    w = trellis.decode(code, bits=bits, codebook=codebook, half_bit=half_bit)
    return Expected({"w": w}, [Exact("w", w)])


def trellis_params(bits: float, codebook: str) -> dict[str, int | str]:
    params: dict[str, int | str] = {"bits": int(bits)}
    params |= {"codebook": codebook} if codebook != "mcg" else {}
    return params | ({"half_bit": True} if bits % 1 else {})


def _random(draw: Draws, shape: tuple[int, int, int]) -> np.ndarray:
    return draw.words("code", shape)


def _few_tiles(draw: Draws, shape: tuple[int, int, int]) -> np.ndarray:
    return _random(draw, (7, min(shape[1], 13), shape[2]))


def _every_state(draw: Draws, shape: tuple[int, int, int]) -> np.ndarray:
    """At 8 bits, each half of a word is a state."""
    return draw.permutation("code", 1 << 16).astype("<u2").view("<u4").reshape(shape)


def _one_bit(draw: Draws, shape: tuple[int, int, int]) -> np.ndarray:
    """Tile n has only the nth bit of the 64 around the ring's seam."""
    code, tile = np.zeros((64, shape[2]), np.uint32), np.arange(64)
    code[tile, tile // 32 - 1] = 1 << (31 - tile % 32)
    return code.reshape(shape)


_KINDS = {
    "random": ("States that straddle words, and each one's place in its tile.", _random),
    "every-state": ("All 65,536 states: a rounding slip may change only a few.", _every_state),
    "ring-seam": ("The first states of a tile reach back into its own last word.", _one_bit),
    "large": ("More tiles than one wave of blocks covers.", _few_tiles),
    "popular": ("The widths of popular models may have kernels of their own.", _few_tiles),
}


def _draft(kind: str, bits: float, ic: int, oc: int, codebook: str = "mcg") -> Draft:
    (hazard, code), shape = _KINDS[kind], (ic // 16, oc // 16, int(8 * bits))
    return Draft(
        f"trellis_decode/{codebook}-{bits}bit/{kind}/{ic}x{oc}",
        hazard,
        lambda draw: {"code": code(draw, shape)},
        trellis_params(bits, codebook),
        repeated={"code": shape, "w": (ic, oc)},
    )


def drafts() -> Iterator[Draft]:
    for codebook in CODEBOOKS:
        for bits in range(1, 9):
            yield _draft("random", bits, *((128, 384) if bits % 2 else (256, 128)), codebook)
        yield _draft("every-state", 8, 256, 512, codebook)
    yield from (_draft("ring-seam", bits, 128, 128) for bits in range(1, 9))
    for bits, ic, oc in (2, 2048, 5120), (3, 5120, 2048), (2, 32896, 128), (3, 128, 262272):
        yield _draft("large", bits, ic, oc)
    for width in HALF_WIDTHS:
        for kind, ic, oc in ("random", 128, 384), ("ring-seam", 128, 128), ("large", 2048, 5120):
            yield _draft(kind, width, ic, oc, "mul1")
    widths = [width for width in WIDTHS if width % 128 == 0]
    for i in range((len(widths) + 1) // 2):
        yield _draft("popular", 2 + i % 2, widths[i], widths[-1 - i])


@dataclass(frozen=True)
class LayerGeometry:
    m: Count
    ic: Annotated[int, click.IntRange(128, 1 << 16), range(128, 65537, 128)]
    oc: Annotated[int, COUNT, range(128, 65537, 128)]
    _: KW_ONLY
    bits: Annotated[int, click.IntRange(1, 8)] = 2
    codebook: Annotated[str, click.Choice(CODEBOOKS)] = "mcg"
    half_bit: Flag = False

    @property
    def width(self) -> float:
        return self.bits + 0.5 if self.half_bit else self.bits

    def __post_init__(self) -> None:
        require(self.ic % 128 == self.oc % 128 == 0, "IC and OC must be multiples of 128")
        is_exl3 = self.width in HALF_WIDTHS and self.codebook == "mul1"
        require(is_exl3 or not self.half_bit, "a half bit needs 1 to 3 bits and codebook mul1")


def at_shape(g: LayerGeometry) -> Iterator[Draft]:
    yield _draft("large", g.width, g.ic, g.oc, g.codebook)


def _codebook(values: Stage) -> Stages:
    return {"table": lambda name: cast(values(name), F16)}


def _hashing(**stages: Any) -> Stages:
    return _codebook(partial(hashed, **stages))


def _states_bit_by_bit(code: np.ndarray, bits: float) -> np.ndarray:
    ring = np.unpackbits(code.astype(">u4").view(np.uint8), axis=2)
    windows = ring[:, :, ends(bits)[:, None] + np.arange(-16, 0)]
    return np.ascontiguousarray(np.packbits(windows, axis=3)).view(">u2")[..., 0]


def _states_by_shifting(code: np.ndarray, bits: float) -> np.ndarray:
    fresh = states(code, bits) & ((1 << ends(bits) - ends(bits, -bits)) - 1).astype(np.uint16)
    shifts = [ends(bits) - ends(bits, -age * bits) for age in range(int(16 // bits) + 1)]
    aged = [np.roll(fresh, age, 2) << shift.astype(np.uint16) for age, shift in enumerate(shifts)]
    return np.bitwise_or.reduce(aged)


def _unwrapped(code: np.ndarray, bits: float) -> np.ndarray:
    return states(code, bits) & ((1 << np.minimum(16, ends(bits))) - 1)


_SIGN_EXTENDED = trellis.ALL_STATES.astype(np.int16).astype(np.uint32)

_CORRECT: dict[str, Stages] = {
    "states gathered bit by bit": {"states": _states_bit_by_bit},
    "states built in a shift register": {"states": _states_by_shifting},
    "codebook summed in float32": _codebook(lambda name: hashed(name).astype(F32)),
}
WRONG_HALF_BITS: dict[str, Stage] = {
    "the half bit is ignored": lambda code, bits: states(code, int(bits)),
    "the even states take the half bits, not the odd ones": partial(states, late=0.5),
    "with a half bit, each 32 states are taken to start at a whole word": lambda code, bits: states(
        code, bits, late=-(T // 32 * 32 * bits % 32)
    ),
}
_WRONG_STATES: dict[str, Stage] = {
    "the ring does not wrap: the first states start from zeros": _unwrapped,
    "the first states reach into a neighbouring tile": partial(states, roll=None),
    "a state starts at its position instead of ending there": lambda c, b: states(c, b, 16 - b),
    "states lag by one step": lambda code, bits: states(code, bits, late=-bits),
    **WRONG_HALF_BITS,
    "the 16-bit halves of each code word are swapped": lambda c, b: states(c << 16 | c >> 16, b),
    "code words are read big-endian": lambda code, bits: states(code.byteswap(), bits),
}
_WRONG: dict[str, Stages] = {
    "every codebook is decoded as mcg": {"codebook": "mcg"},
    "mcg weights are decoded as 3inst": _codebook(lambda name: table(name.replace("mcg", "3inst"))),
    **{name: {"states": stage} for name, stage in _WRONG_STATES.items()},
    "states are sign-extended before hashing": _hashing(s=_SIGN_EXTENDED),
    "the fold's mask drops the sign bits": _hashing(fold=partial(trellis.fold, mask=0x0FFF0FFF)),
    "mul1 sums signed bytes": _hashing(byte_sum=partial(trellis.byte_sum, byte=np.int8)),
    "mul1 rounds its product before adding": _hashing(
        byte_sum=partial(trellis.byte_sum, product=F16)
    ),
    "weights are truncated to f16, not rounded": _codebook(
        lambda name: truncated(hashed(name), F16)
    ),
    "weights pass through bf16": _codebook(lambda name: rounded(table(name), BF16)),
    "weights pass through e4m3": _codebook(lambda name: rounded(table(name), E4M3)),
    "each 16x16 tile is transposed": {"place": partial(trellis.place, row=COLUMN, column=ROW)},
    "states fill a tile row by row, not in tensor-core order": {
        "place": partial(trellis.place, row=T // 16, column=T % 16)
    },
}

OPERATION = operation(
    code=tensor("row_tiles column_tiles words", "u32"), w=tensor("rows columns", "f16")
)(trellis.decode).using(
    name="trellis_decode",
    family="act",
    profiles=["exact"],
    batch="",
    expect=expect,  # by hand: the formula is bit arithmetic
    cases=drafts,
    at_shape=at_shape,
    variants=models(trellis.decode, _CORRECT),
    mistakes=models(trellis.decode, _WRONG),
)
