"""The trellis code of Escha and EXL3: uint32 [IC/16, OC/16, 8·bits] holds f16 weights [IC, OC].

A tile's words, each read from its top bit down, are a ring of 256·bits bits. State t is the 16
bits that end just before bit ⌊(t + 1)·bits⌋, and a codebook hashes it to a weight.

A case gives a width of 2.5 as `bits` 2 and `half_bit`. Past the operations' own arguments, `bits`
is the whole width.
"""

from functools import cache

import numpy as np

from kernelgate.dtypes import F16, F64, cast

from ..define.operation import Stage

CODEBOOKS = ("mcg", "3inst", "mul1")
HALF_WIDTHS = (1.5, 2.5, 3.5)  # of codebook mul1
T = np.arange(256)
LANE, SLOT = np.divmod(T, 8)
ROW = 2 * (LANE % 4) + SLOT % 2 + 8 * (SLOT // 2 % 2)
COLUMN = LANE // 4 + 8 * (SLOT // 4)
ALL_STATES = np.arange(1 << 16, dtype=np.uint32)


def ends(bits: float, late: float | np.ndarray = 0) -> np.ndarray:
    """The bit that each state ends before."""
    return np.floor((T + 1) * bits + late).astype(int)


def states(
    code: np.ndarray, bits: float, late: float | np.ndarray = 0, roll: int | None = 2
) -> np.ndarray:
    """The 256 states of each tile. The ring closes along axis `roll`."""
    word, offset = np.divmod((ends(bits, late) - 16) % int(256 * bits), 32)
    pairs = code.astype(np.uint64) << np.uint64(32) | np.roll(code, -1, roll)
    windows = pairs.take(word, axis=2)
    windows >>= (48 - offset).astype(np.uint64)
    return windows.astype(np.uint16)


def fold(v: np.ndarray, mask: int = 0x8FFF8FFF) -> np.ndarray:
    halves = (v & np.uint32(mask) ^ np.uint32(0x3B603B60)).view(F16).astype(F64)
    return halves[0::2] + halves[1::2]


def byte_sum(v: np.ndarray, byte: type = np.uint8, product: np.dtype = F64) -> np.ndarray:
    n = 1024.0 + v.view(byte).reshape(-1, 4).sum(axis=1)
    slope, intercept = np.array([0x1EEE, 0xC931], np.uint16).view(F16).astype(F64)
    return (n * slope).astype(product) + intercept


def hashed(
    codebook: str, s: np.ndarray = ALL_STATES, fold: Stage = fold, byte_sum: Stage = byte_sum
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


def decode(
    code: np.ndarray,
    *,
    bits: int,
    codebook: str = "mcg",
    half_bit: bool = False,
    states: Stage = states,
    table: Stage = table,
    place: Stage = place,
) -> np.ndarray:
    return table(codebook)[place(states(code, bits + half_bit / 2))]
