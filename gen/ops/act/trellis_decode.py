"""trellis_decode: code uint32 [IC/16, OC/16, 8·bits] -> w f16 [IC, OC], exactly.

A tile's words, each read from its top bit down, are a ring of 256·bits bits. State t is the 16
bits that end just before bit (t + 1)·bits, and a codebook hashes it to a weight.
"""

from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, dataclass
from functools import cache, partial
from typing import Annotated

import click
import numpy as np

from kernelgate.dtypes import BF16, E4M3, F16, F32, F64, cast, rounded
from kernelgate.rules import Exact

from ...define.draws import Draws
from ...define.geometry import Count, require
from ...define.operation import Arrays, Draft, Expected, Model, operation, varied

CODEBOOKS = ("mcg", "3inst", "mul1")
T = np.arange(256)
LANE, SLOT = np.divmod(T, 8)
ROW = 2 * (LANE % 4) + SLOT % 2 + 8 * (SLOT // 2 % 2)
COLUMN = LANE // 4 + 8 * (SLOT // 4)
ALL_STATES = np.arange(1 << 16, dtype=np.uint32)


def states(code: np.ndarray, bits: int, *, late: int = 0, roll: int | None = 2) -> np.ndarray:
    """The 256 states of each tile. The ring closes along axis `roll`."""
    word, offset = np.divmod(((T + 1) * bits - 16 + late) % (256 * bits), 32)
    pairs = code.astype(np.uint64) << np.uint64(32) | np.roll(code, -1, roll)
    return (pairs.take(word, axis=2) >> (48 - offset).astype(np.uint64)).astype(np.uint16)


def fold(v: np.ndarray, mask: int = 0x8FFF8FFF) -> np.ndarray:
    halves = (v & np.uint32(mask) ^ np.uint32(0x3B603B60)).view(F16).astype(F64)
    return halves[0::2] + halves[1::2]


def byte_sum(v: np.ndarray, byte: type = np.uint8, product: np.dtype = F64) -> np.ndarray:
    n = 1024.0 + v.view(byte).reshape(-1, 4).sum(axis=1)
    slope, intercept = np.array([0x1EEE, 0xC931], np.uint16).view(F16).astype(F64)
    return (n * slope).astype(product) + intercept


def hashed(
    codebook: str,
    s: np.ndarray = ALL_STATES,
    fold: Callable[..., np.ndarray] = fold,
    byte_sum: Callable[..., np.ndarray] = byte_sum,
) -> np.ndarray:
    """The value of each state, before it is rounded to f16."""
    if codebook == "mul1":
        return byte_sum(s * np.uint32(0x83DCD12D))
    if codebook == "3inst":
        return fold(s * np.uint32(89226354) + np.uint32(64248484))
    return fold(s * np.uint32(0xCBAC1FED))


@cache
def table(codebook: str) -> np.ndarray:
    return cast(hashed(codebook), F16)


def place(values: np.ndarray, row: np.ndarray = ROW, column: np.ndarray = COLUMN) -> np.ndarray:
    """[IC/16, OC/16, 256] in state order -> [IC, OC]."""
    tiles = values.take(np.argsort(16 * row + column), axis=2).reshape(*values.shape[:2], 16, 16)
    return tiles.transpose(0, 2, 1, 3).reshape(16 * values.shape[0], -1)


def reference(
    code: np.ndarray,
    *,
    bits: int,
    codebook: str = "mcg",
    states: Callable[..., np.ndarray] = states,
    table: Callable[[str], np.ndarray] = table,
    place: Callable[..., np.ndarray] = place,
) -> np.ndarray:
    return table(codebook)[place(states(code, bits))]


def expect(code: np.ndarray, *, bits: int, codebook: str = "mcg") -> Expected:
    w = reference(code, bits=bits, codebook=codebook)
    return Expected({"w": w}, [Exact("w", w)])


def trellis_params(bits: int, codebook: str) -> dict[str, int | str]:
    return {"bits": bits} if codebook == "mcg" else {"bits": bits, "codebook": codebook}


def random_code(draw: Draws, bits: int, ic: int, oc: int) -> Arrays:
    return {"code": draw.words("code", (ic // 16, oc // 16, 8 * bits))}


def _every_state(draw: Draws) -> Arrays:
    """At 8 bits, each half of a word is a state."""
    halves = draw.permutation("code", 1 << 16).astype("<u2")
    return {"code": halves.view("<u4").reshape(16, 32, 64)}


def _one_bit(draw: Draws, bits: int) -> Arrays:
    """Tile n has only the nth bit of the 64 around the ring's seam."""
    code, tile = np.zeros((64, 8 * bits), np.uint32), np.arange(64)
    code[tile, tile // 32 - 1] = 1 << (31 - tile % 32)
    return {"code": code.reshape(8, 8, -1)}


def _large_draft(codebook: str, bits: int, ic: int, oc: int) -> Draft:
    return Draft(
        f"trellis_decode/{codebook}-{bits}bit/large/{ic}x{oc}",
        "More tiles than one wave of blocks covers.",
        partial(random_code, bits=bits, ic=7 * 16, oc=min(oc, 13 * 16)),
        trellis_params(bits, codebook),
        repeated={"code": (ic // 16, oc // 16, 8 * bits), "w": (ic, oc)},
    )


def drafts() -> Iterator[Draft]:
    for codebook in CODEBOOKS:
        for bits in range(1, 9):
            ic, oc = (128, 384) if bits % 2 else (256, 128)
            yield Draft(
                f"trellis_decode/{codebook}-{bits}bit/random/{ic}x{oc}",
                "States that straddle words, and each one's place in its tile.",
                partial(random_code, bits=bits, ic=ic, oc=oc),
                trellis_params(bits, codebook),
            )
        yield Draft(
            f"trellis_decode/{codebook}-8bit/every-state/256x512",
            "All 65,536 states: a rounding slip may change only a few.",
            _every_state,
            trellis_params(8, codebook),
        )
    for bits in range(1, 9):
        yield Draft(
            f"trellis_decode/mcg-{bits}bit/ring-seam/128x128",
            "The first states of a tile reach back into its own last word.",
            partial(_one_bit, bits=bits),
            {"bits": bits},
        )
    for bits, ic, oc in (2, 2048, 5120), (3, 5120, 2048):
        yield _large_draft("mcg", bits, ic, oc)


@dataclass(frozen=True)
class LayerGeometry:
    m: Count
    ic: Annotated[int, click.IntRange(128, 1 << 16)]
    oc: Count
    _: KW_ONLY
    bits: Annotated[int, click.IntRange(1, 8)] = 2
    codebook: Annotated[str, click.Choice(CODEBOOKS)] = "mcg"

    def __post_init__(self) -> None:
        require(self.ic % 128 == self.oc % 128 == 0, "IC and OC must be multiples of 128")


def at_shape(g: LayerGeometry) -> Iterator[Draft]:
    yield _large_draft(g.codebook, g.bits, g.ic, g.oc)


def _with_table(values: Callable[[str], np.ndarray]) -> Callable[..., np.ndarray]:
    return partial(reference, table=lambda codebook: cast(values(codebook), F16))


def _states_bit_by_bit(code: np.ndarray, bits: int) -> np.ndarray:
    ring = np.unpackbits(code.astype(">u4").view(np.uint8), axis=2)
    windows = ring[:, :, ((T + 1) * bits)[:, None] + np.arange(-16, 0)]
    return np.ascontiguousarray(np.packbits(windows, axis=3)).view(">u2")[..., 0]


def _states_by_shifting(code: np.ndarray, bits: int) -> np.ndarray:
    fresh = states(code, bits) & np.uint16((1 << bits) - 1)
    aged = [np.roll(fresh, age, 2) << np.uint16(age * bits) for age in range(-(-16 // bits))]
    return np.bitwise_or.reduce(aged)


def _unwrapped(code: np.ndarray, bits: int) -> np.ndarray:
    return states(code, bits) & ((1 << np.minimum(16, (T + 1) * bits)) - 1)


def _truncated_to_f16(codebook: str) -> np.ndarray:
    return (hashed(codebook).astype(F32).view(np.uint32) & np.uint32(0xFFFFE000)).view(F32)


_model = partial(varied, reference)

VARIANTS = (
    _model("states gathered bit by bit", states=_states_bit_by_bit),
    _model("states built in a shift register", states=_states_by_shifting),
    Model("codebook summed in float32", _with_table(lambda name: hashed(name).astype(F32))),
)

MISTAKES = (
    Model("every codebook is decoded as mcg", _with_table(lambda _: table("mcg"))),
    Model(
        "mcg weights are decoded as 3inst",
        _with_table(lambda name: table(name.replace("mcg", "3inst"))),
    ),
    _model("the ring does not wrap: the first states start from zeros", states=_unwrapped),
    _model("the first states reach into a neighbouring tile", states=partial(states, roll=None)),
    _model(
        "a state starts at its position instead of ending there",
        states=lambda code, bits: states(code, bits, late=16 - bits),
    ),
    _model("states lag by one step", states=lambda code, bits: states(code, bits, late=-bits)),
    _model(
        "the 16-bit halves of each code word are swapped",
        states=lambda code, bits: states(code << 16 | code >> 16, bits),
    ),
    _model(
        "code words are read big-endian", states=lambda code, bits: states(code.byteswap(), bits)
    ),
    Model(
        "states are sign-extended before hashing",
        _with_table(lambda name: hashed(name, ALL_STATES.astype(np.int16).astype(np.uint32))),
    ),
    Model(
        "the fold's mask drops the sign bits",
        _with_table(partial(hashed, fold=partial(fold, mask=0x0FFF0FFF))),
    ),
    Model(
        "mul1 sums signed bytes",
        _with_table(partial(hashed, byte_sum=partial(byte_sum, byte=np.int8))),
    ),
    Model(
        "mul1 rounds its product before adding",
        _with_table(partial(hashed, byte_sum=partial(byte_sum, product=F16))),
    ),
    Model("weights are truncated to f16, not rounded", _with_table(_truncated_to_f16)),
    Model("weights pass through bf16", _with_table(lambda name: rounded(table(name), BF16))),
    Model("weights pass through e4m3", _with_table(lambda name: rounded(table(name), E4M3))),
    _model("each 16x16 tile is transposed", place=partial(place, row=COLUMN, column=ROW)),
    _model(
        "states fill a tile row by row, not in tensor-core order",
        place=partial(place, row=T // 16, column=T % 16),
    ),
)

OPERATION = operation(code="row_tiles column_tiles words", w="rows columns")(reference).using(
    name="trellis_decode",
    family="act",
    profiles=["exact"],
    batch="",
    expect=expect,
    cases=drafts,
    at_shape=at_shape,
    variants=VARIANTS,
    mistakes=MISTAKES,
)
