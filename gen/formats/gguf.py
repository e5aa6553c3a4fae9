"""Where each bit of a GGUF block lies, for the types that matvec and quantize take.

    value = d · scale · code - dmin · min       a scale and a min for each group of codes

`kernelgate.ggml.decode` is the authority on values. These maps give what it hides: the terms
apart, and a way to write blocks.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from kernelgate import ggml
from kernelgate.dtypes import F16, F32, F64, U8, bits_of, cast

from ..define.geometry import require
from ..define.operation import Stage


@dataclass(frozen=True)
class Field:
    """Some equally wide numbers in a block. Each is worth `meaning(its bits) - zero`."""

    bits: np.ndarray  # [numbers, width]: where each bit lies in the block, the lowest first
    meaning: Stage = lambda raw: raw
    zero: int = 0

    @property
    def width(self) -> int:
        return self.bits.shape[1]

    @property
    def levels(self) -> np.ndarray:
        """The worth of each bit pattern."""
        return self.meaning(np.arange(1 << self.width, dtype=np.uint32)).astype(F64) - self.zero

    def read(self, blocks: np.ndarray) -> np.ndarray:
        raw = np.zeros((len(blocks), len(self.bits)), np.uint32)
        for place, (byte, shift) in enumerate(zip(*np.divmod(self.bits.T, 8), strict=True)):
            raw |= (blocks.take(byte, axis=1) >> shift.astype(U8) & 1).astype(np.uint32) << place
        return self.meaning(raw).astype(F64) - self.zero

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
    return Field(plane(offset, 1, 16), lambda raw: raw.astype(np.uint16).view(F16))


def _joined(low: np.ndarray, high: np.ndarray, zero: int = 0) -> Field:
    return Field(np.hstack([low, high]), zero=zero)


def _six_bits(offset: int, nibble: int) -> Field:
    """Of q4_K's eight scales, or mins, the last four take their top bits from the first four's."""
    first, nibbles = plane(offset, 4, 8), plane(12, 4, 8)[:, 4 * nibble :][:, :4]
    return Field(np.vstack([first[:, :6], np.hstack([nibbles, first[:, 6:]])]))


_ONE = Field(np.empty((1, 0), int), zero=-1)
_ZERO = Field(np.empty((1, 0), int))
_IQ4 = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113])
_TWICE_E2M1 = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12])


@dataclass(frozen=True)
class Format:
    d: Field
    codes: Field
    scales: Field = _ONE
    dmin: Field = _ZERO
    mins: Field = _ZERO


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
        Field(plane(0, 1, 32), lambda raw: raw.view(F32)), Field(plane(4, 256, 8), _int8)
    ),
    "iq4_nl": Format(_half(0), Field(plane(2, 32, 4, 16), _IQ4.take)),
    "iq4_xs": Format(
        _half(0),
        Field(plane(8, 256, 4, 16), _IQ4.take),
        _joined(plane(4, 8, 4), plane(2, 8, 2), zero=32),
    ),
    "mxfp4": Format(
        Field(plane(0, 1, 8), lambda raw: np.ldexp(1.0, raw.astype(int) - 128)),
        Field(plane(1, 32, 4, 16), _TWICE_E2M1.take),
    ),
}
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


def write_scale(field: Field, blocks: np.ndarray, values: np.ndarray) -> None:
    """Store d or dmin. An f16 saturates; mxfp4's bare exponent takes the power of two below."""
    if field.width == 8:
        field.write(blocks, np.frexp(values)[1].reshape(-1, 1) + 127)
    else:
        stored = cast(values, F32) if field.width == 32 else cast(values.clip(-65504, 65504), F16)
        field.write(blocks, bits_of(stored).reshape(-1, 1))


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
    layout, blocks = layout or FORMATS[qtype], blocks_of(q, qtype)
    steps = layout.d.read(blocks) * layout.scales.read(blocks)
    minimums = np.broadcast_to(layout.dmin.read(blocks) * layout.mins.read(blocks), steps.shape)
    groups = (len(q), steps.size // len(q), -1)
    codes = layout.codes.read(blocks)
    return Unpacked(steps.reshape(groups), codes.reshape(groups), minimums.reshape(groups))
