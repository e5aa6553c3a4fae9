"""Where each bit of a GGUF block lies, for every type that has blocks.

    value = d · scale · (sign · code + delta) - dmin · min     a scale and a min for each group

`kernelgate.ggml.decode` is the authority on values. These maps give what it hides: the terms
apart, and a way to write blocks.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np
from numpy.typing import ArrayLike

from kernelgate import ggml
from kernelgate.dtypes import BF16, E4M3, F16, F32, F64, U8, bits_of, cast

from ..define.geometry import require
from ..define.operation import Stage


@dataclass(frozen=True)
class Field:
    """Some equally wide numbers in a block. Each is worth `meaning(its bits) - zero`.

    A number may mean several values, along a last axis: an entry of a grid, or digits in base 3.
    """

    bits: np.ndarray  # [numbers, width]: where each bit lies in the block, the lowest first
    meaning: Stage = lambda raw: raw
    zero: int = 0
    order: np.ndarray | slice = field(default_factory=lambda: slice(None))  # of those values
    encode: Stage = lambda values: values  # for d and dmin, the bits that stand for a value

    @property
    def width(self) -> int:
        return self.bits.shape[1]

    @property
    def levels(self) -> np.ndarray:
        """The worth of each bit pattern, or its several."""
        return self.meaning(np.arange(1 << self.width, dtype=np.uint32)).astype(F64) - self.zero

    def read(self, blocks: np.ndarray) -> np.ndarray:
        raw = np.zeros((len(blocks), len(self.bits)), np.uint32)
        for place, (byte, shift) in enumerate(zip(*np.divmod(self.bits.T, 8), strict=True)):
            raw |= (blocks.take(byte, axis=1) >> shift.astype(U8) & 1).astype(np.uint32) << place
        return self.meaning(raw).reshape(len(blocks), -1)[:, self.order].astype(F64) - self.zero

    def write(self, blocks: np.ndarray, raw: ArrayLike) -> None:
        """Store bit patterns; a negative one in two's complement."""
        bits = np.unpackbits(blocks, axis=1, bitorder="little")
        for place, positions in enumerate(self.bits.T):
            bits[:, positions] = np.asarray(raw).astype(np.int64) >> place & 1
        blocks[:] = np.packbits(bits, axis=1, bitorder="little")


def plane(offset: int, count: int, width: int, run: int = 1) -> np.ndarray:
    """The bits of `count` numbers that start at byte `offset`.

    `run` numbers fill the low bits of as many bytes, the next `run` the bits above, and so on.
    """
    index, per_byte = np.arange(count), max(8 // width, 1)
    byte = offset + index // (run * per_byte) * run + index % run
    return (8 * byte + index // run % per_byte * width)[:, None] + np.arange(width)


def _int8(raw: np.ndarray) -> np.ndarray:
    return raw.astype(U8).view(np.int8)


def _half(offset: int) -> Field:
    return Field(
        plane(offset, 1, 16),
        lambda raw: raw.astype(np.uint16).view(F16),
        encode=lambda values: bits_of(cast(values.clip(-65504, 65504), F16)),
    )


def _in_words(offset: int, words: int, stride: int, starts: ArrayLike, width: int) -> np.ndarray:
    """The bits of the numbers at `starts` in each of some words that lie `stride` bytes apart."""
    first = np.add.outer(8 * (offset + stride * np.arange(words)), starts)
    return first.reshape(-1, 1) + np.arange(width)


@cache
def _grid(qtype: str) -> np.ndarray:
    from gguf import quants

    codec = getattr(quants, qtype.upper())
    codec.init_grid()
    return codec.grid.reshape(codec.grid_shape)


def _entries(qtype: str, *planes: np.ndarray) -> Field:
    return Field(np.hstack(planes), lambda raw: _grid(qtype)[raw])


def _iq1_entries(*planes: np.ndarray) -> Field:
    """Kernels hold -1, 0 and 1 as unsigned codes."""
    return Field(np.hstack(planes), lambda raw: _grid("iq1_s")[raw] + 1, zero=1)


def _odd(bits: np.ndarray, divisor: int) -> Field:
    return Field(bits, lambda raw: (2 * raw + 1) / divisor)


def _signs(bits: np.ndarray) -> Field:
    """Eight to a number. Where seven are stored, the eighth makes the count of minuses even."""

    def meaning(raw: np.ndarray) -> np.ndarray:
        eight = raw | np.bitwise_count(raw) % 2 << 7 if bits.shape[1] == 7 else raw
        return 1.0 - 2 * (eight[..., None] >> np.arange(8) & 1)

    return Field(bits, meaning)


def _deltas(bits: np.ndarray) -> Field:
    return Field(bits, lambda raw: (1.0 - 2 * raw) / 8)


def _ternary() -> Field:
    """A byte is a fraction of 256, and the codes are its first digits in base 3: five of each byte
    in runs of 32 and of 16 bytes, and then four of each of the last 4."""
    at = np.arange(52 * 5).reshape(52, 5)
    order = np.concatenate([run.T.ravel() for run in (at[:32], at[32:48], at[48:, :4])])
    powers = 3 ** np.arange(5)
    return Field(plane(0, 52, 8), lambda raw: raw[..., None] * powers % 256 * 3 >> 8, 1, order)


def _half_e4m3(raw: np.ndarray) -> np.ndarray:
    """It has no sign, and NaN counts as 0."""
    return np.nan_to_num((raw & 127).astype(U8).view(E4M3).astype(F64)) / 2


def _joined(low: np.ndarray, high: np.ndarray, zero: int = 0) -> Field:
    return Field(np.hstack([low, high]), zero=zero)


def _six_bits(offset: int, nibble: int) -> Field:
    """Of q4_K's eight scales, or mins, the last four take their top bits from the first four's."""
    first, nibbles = plane(offset, 4, 8), plane(12, 4, 8)[:, 4 * nibble :][:, :4]
    return Field(np.vstack([first[:, :6], np.hstack([nibbles, first[:, 6:]])]))


_ONE = Field(np.empty((1, 0), int), zero=-1)
_ZERO = Field(np.empty((1, 0), int))
_MINUS_ONE = Field(np.empty((1, 0), int), zero=1)
_SEVENS, _THREES = 7 * np.arange(4), 3 * np.arange(4)
_IQ4 = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113])
_TWICE_E2M1 = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12])


@dataclass(frozen=True)
class Format:
    d: Field
    codes: Field
    scales: Field = _ONE
    dmin: Field = _ZERO
    mins: Field = _ZERO
    signs: Field = _ONE
    deltas: Field = _ZERO


_Q4_K = Format(_half(0), Field(plane(16, 256, 4, 32)), _six_bits(4, 0), _half(2), _six_bits(8, 1))
FORMATS = {
    "q4_0": Format(_half(0), Field(plane(2, 32, 4, 16), zero=8)),
    "q5_0": Format(_half(0), _joined(plane(6, 32, 4, 16), plane(2, 32, 1), zero=16)),
    "q8_0": Format(_half(0), Field(plane(2, 32, 8), _int8)),
    "q2_K": Format(
        _half(80),
        Field(plane(16, 256, 2, 32)),
        Field(plane(0, 16, 8)[:, :4]),
        _half(82),
        Field(plane(0, 16, 8)[:, 4:]),
    ),
    "q3_K": Format(
        _half(108),
        _joined(plane(32, 256, 2, 32), plane(0, 256, 1, 32), zero=4),
        _joined(plane(96, 16, 4, 8), plane(104, 16, 2, 4), zero=32),
    ),
    "q4_K": _Q4_K,
    "q5_K": replace(_Q4_K, codes=_joined(plane(48, 256, 4, 32), plane(16, 256, 1, 32))),
    "q6_K": Format(
        _half(208),
        _joined(plane(0, 256, 4, 64), plane(128, 256, 2, 32), zero=32),
        Field(plane(192, 16, 8), _int8),
    ),
    "q8_K": Format(
        Field(plane(0, 1, 32), lambda raw: raw.view(F32), encode=lambda d: bits_of(cast(d, F32))),
        Field(plane(4, 256, 8), _int8),
    ),
    "iq4_nl": Format(_half(0), Field(plane(2, 32, 4, 16), _IQ4.take)),
    "iq4_xs": Format(
        _half(0),
        Field(plane(8, 256, 4, 16), _IQ4.take),
        _joined(plane(4, 8, 4), plane(2, 8, 2), zero=32),
    ),
    "mxfp4": Format(
        Field(
            plane(0, 1, 8),
            lambda raw: np.ldexp(1.0, raw.astype(int) - 128),
            encode=lambda d: np.frexp(d)[1] + 127,
        ),
        Field(plane(1, 32, 4, 16), _TWICE_E2M1.take),
    ),
    "q4_1": Format(_half(0), Field(plane(4, 32, 4, 16)), _ONE, _half(2), _MINUS_ONE),
    "q5_1": Format(
        _half(0), _joined(plane(8, 32, 4, 16), plane(4, 32, 1)), _ONE, _half(2), _MINUS_ONE
    ),
    "tq1_0": Format(_half(52), _ternary()),
    "tq2_0": Format(_half(64), Field(plane(0, 256, 2, 32), zero=1)),
    "nvfp4": Format(
        Field(
            plane(0, 4, 8),
            _half_e4m3,
            encode=lambda d: bits_of(cast(np.minimum(2 * np.abs(d), 448), E4M3)),
        ),
        Field(plane(4, 64, 4, 8), _TWICE_E2M1.take),
    ),
    "iq1_s": Format(
        _half(0),
        _iq1_entries(plane(2, 32, 8), _in_words(34, 8, 2, _THREES, 3)),
        _odd(_in_words(34, 8, 2, 12, 3), 1),
        deltas=_deltas(_in_words(34, 8, 2, 15, 1)),
    ),
    "iq1_m": Format(
        replace(_half(0), bits=_in_words(48, 4, 2, 12, 4).reshape(1, 16)),
        _iq1_entries(plane(0, 32, 8), plane(32, 32, 4)[:, :3]),
        _odd(_in_words(48, 4, 2, _THREES, 3), 1),
        deltas=_deltas(plane(32, 32, 4)[:, 3:]),
    ),
    "iq2_xxs": Format(
        _half(0),
        _entries("iq2_xxs", _in_words(2, 8, 8, [0, 8, 16, 24], 8)),
        _odd(_in_words(6, 8, 8, 28, 4), 8),
        signs=_signs(_in_words(6, 8, 8, _SEVENS, 7)),
    ),
    "iq2_xs": Format(
        _half(0),
        _entries("iq2_xs", _in_words(2, 32, 2, 0, 9)),
        _odd(plane(66, 16, 4), 8),
        signs=_signs(_in_words(2, 32, 2, 9, 7)),
    ),
    "iq2_s": Format(
        _half(0),
        _entries("iq2_s", plane(2, 32, 8), plane(66, 32, 2)),
        _odd(plane(74, 16, 4), 8),
        signs=_signs(plane(34, 32, 8)),
    ),
    "iq3_xxs": Format(
        _half(0),
        _entries("iq3_xxs", plane(2, 64, 8)),
        _odd(_in_words(66, 8, 4, 28, 4), 4),
        signs=_signs(_in_words(66, 8, 4, _SEVENS, 7)),
    ),
    "iq3_s": Format(
        _half(0),
        _entries("iq3_s", plane(2, 64, 8), plane(66, 64, 1)),
        _odd(plane(106, 8, 4), 1),
        signs=_signs(plane(74, 32, 8)),
    ),
}
FLOATS = {"f32": F32, "f16": F16, "bf16": BF16}  # the types without blocks
WITH_SIGNS = tuple(qtype for qtype, layout in FORMATS.items() if layout.signs.width)
WITH_MINS = tuple(qtype for qtype, layout in FORMATS.items() if layout.mins.width)


def row_bytes(qtype: str, cols: int) -> int:
    values, size = ggml.block_shape(qtype)
    return cols // values * size


def blocks_of(q: np.ndarray, qtype: str) -> np.ndarray:
    return q.reshape(-1, ggml.block_shape(qtype)[1])


def types_that_fit(qtypes: Sequence[str], cols: int) -> list[str]:
    """Those whose blocks fill a row of `cols` values. There must be one."""
    blocks = {qtype: ggml.block_shape(qtype)[0] for qtype in qtypes}
    fitting = [qtype for qtype, block in blocks.items() if cols % block == 0]
    require(fitting, f"a row of {cols} is no multiple of a block of {min(blocks.values())}")
    return fitting


def write_scale(scale: Field, blocks: np.ndarray, values: np.ndarray) -> None:
    """Store d or dmin. It saturates; mxfp4's bare exponent takes the power of two below."""
    if scale.width:
        scale.write(blocks, scale.encode(values).reshape(len(blocks), -1))


def completed(blocks: np.ndarray, qtype: str) -> np.ndarray:
    """The blocks, with q8_K's sums written."""
    if qtype == "q8_K":
        blocks.view(ggml.Q8_K)["bsums"] = ggml.group_sums(blocks.view(ggml.Q8_K))
    return blocks


@dataclass(frozen=True)
class Unpacked:
    """value = step · code - minimum. Axes are [row, group, value within the group]."""

    steps: np.ndarray
    codes: np.ndarray
    minimums: np.ndarray

    @property
    def values(self) -> np.ndarray:
        return (self.steps * self.codes - self.minimums).reshape(len(self.codes), -1)


def unpack(q: np.ndarray, qtype: str, layout: Format | None = None) -> Unpacked:
    """A float is a group of its own, with the code 1. A delta counts as a minimum."""
    if qtype in FLOATS:
        steps = q.view(FLOATS[qtype]).astype(F64)[..., None]
        return Unpacked(steps, np.ones_like(steps), np.zeros_like(steps))
    layout, blocks = layout or FORMATS[qtype], blocks_of(q, qtype)
    steps, deltas = layout.d.read(blocks) * layout.scales.read(blocks), layout.deltas.read(blocks)
    steps = np.repeat(steps, max(deltas.shape[1] // steps.shape[1], 1), axis=1)
    minimums = np.broadcast_to(layout.dmin.read(blocks) * layout.mins.read(blocks), steps.shape)
    if layout.deltas.width:
        minimums = -steps * deltas
    groups = (len(q), steps.size // len(q), -1)
    codes = layout.codes.read(blocks) * layout.signs.read(blocks)
    return Unpacked(steps.reshape(groups), codes.reshape(groups), minimums.reshape(groups))
