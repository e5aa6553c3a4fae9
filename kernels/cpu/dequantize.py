"""Decodes GGUF blocks. Each decoder takes uint8 [blocks, bytes] and gives f32 values."""

from collections.abc import Callable

import ml_dtypes
import numpy as np

import kernelgate

from ..gguf_grids import grid

F32 = np.float32
IQ4 = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.int8)
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], F32)
_CHUNK = 1 << 18  # values decoded at a time, so that temporaries stay in the cache


def _half(blocks: np.ndarray, at: int) -> np.ndarray:
    return blocks[:, at : at + 2].view(np.float16).astype(F32)


def _split(packed: np.ndarray, bits: int, run: int) -> np.ndarray:
    """Each `run` bytes give their lowest `bits` bits, then the next ones, and so on."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    fields = packed.reshape(len(packed), -1, 1, run) >> shifts & (1 << bits) - 1
    return fields.reshape(len(packed), -1).view(np.int8)


def _scaled(codes: np.ndarray, steps: np.ndarray, minimums: np.ndarray | None = None) -> np.ndarray:
    values = codes.reshape(*steps.shape, -1).astype(F32)
    values *= steps[..., None]
    if minimums is not None:
        values -= minimums[..., None]
    return values


def _five_bits(packed: np.ndarray) -> np.ndarray:
    return _split(packed[:, 4:], 4, 16) | _split(packed[:, :4], 1, 1) << 4


def _q2_k(b: np.ndarray) -> np.ndarray:
    steps, minimums = _half(b, 80) * (b[:, :16] & 15), _half(b, 82) * (b[:, :16] >> 4)
    return _scaled(_split(b[:, 16:80], 2, 32), steps, minimums)


def _q3_k(b: np.ndarray) -> np.ndarray:
    codes = _split(b[:, 32:96], 2, 32) | _split(b[:, :32], 1, 32) << 2
    scales = _split(b[:, 96:104], 4, 8) | _split(b[:, 104:108], 2, 4) << 4
    return _scaled(codes - 4, _half(b, 108) * (scales - 32))


def _with_six_bit_scales(b: np.ndarray, codes: np.ndarray) -> np.ndarray:
    scales = np.hstack([b[:, 4:8] & 63, b[:, 12:16] & 15 | b[:, 4:8] >> 6 << 4])
    mins = np.hstack([b[:, 8:12] & 63, b[:, 12:16] >> 4 | b[:, 8:12] >> 6 << 4])
    return _scaled(codes, _half(b, 0) * scales, _half(b, 2) * mins)


def _q5_k(b: np.ndarray) -> np.ndarray:
    return _with_six_bit_scales(b, _split(b[:, 48:], 4, 32) | _split(b[:, 16:48], 1, 32) << 4)


def _q6_k(b: np.ndarray) -> np.ndarray:
    codes = _split(b[:, :128], 4, 64) | _split(b[:, 128:192], 2, 32) << 4
    return _scaled(codes - 32, _half(b, 208) * b[:, 192:208].view(np.int8))


def _iq4_xs(b: np.ndarray) -> np.ndarray:
    scales = _split(b[:, 4:8], 4, 1) | _split(b[:, 2:4], 2, 1) << 4
    return _scaled(IQ4[_split(b[:, 8:], 4, 16)], _half(b, 0) * (scales - 32))


def _mxfp4(b: np.ndarray) -> np.ndarray:
    values = np.concatenate([E2M1, -E2M1])[_split(b[:, 1:], 4, 16)]
    return np.ldexp(values, b[:, :1].astype(np.int32) - 127)


def _nvfp4(b: np.ndarray) -> np.ndarray:
    scales = np.nan_to_num((b[:, :4] & 127).view(ml_dtypes.float8_e4m3fn).astype(F32))
    return _scaled(np.concatenate([E2M1, -E2M1])[_split(b[:, 4:], 4, 8)], scales)


def _tq1_0(b: np.ndarray) -> np.ndarray:
    """A byte is a fraction of 256, and the codes are its first digits in base 3."""
    runs = (b[:, :32], 5), (b[:, 32:48], 5), (b[:, 48:52], 4)
    rests = np.hstack([run * np.uint8(3**i) for run, digits in runs for i in range(digits)])
    return _scaled((rests.astype(np.int16) * 3 >> 8) - 1, _half(b, 52))


def _fields(words: np.ndarray, bits: int) -> np.ndarray:
    """The four lowest of each word."""
    return (words[..., None] >> bits * np.arange(4) & (1 << bits) - 1).reshape(len(words), -1)


def _with_parity(sevens: np.ndarray) -> np.ndarray:
    """The eighth sign makes the count of minuses even."""
    return (sevens | np.bitwise_count(sevens) % 2 << 7).astype(np.uint8)


def _signed(
    qtype: str, entries: np.ndarray, signs: np.ndarray, d: np.ndarray, scales: np.ndarray
) -> np.ndarray:
    sizes = grid(qtype).take(entries, axis=0).reshape(len(entries), -1)
    minus = np.unpackbits(signs, axis=1, bitorder="little").view(np.int8)
    return _scaled(sizes * (1 - 2 * minus), d * (2 * scales + 1).astype(F32))


def _iq2_xxs(b: np.ndarray) -> np.ndarray:
    entries, words = b[:, 2:].reshape(-1, 8, 8)[..., :4], b[:, 2:].view("<u4")[:, 1::2]
    signs = _with_parity(_fields(words, 7))
    return _signed("iq2_xxs", entries, signs, _half(b, 0) / 8, words >> 28)


def _iq2_xs(b: np.ndarray) -> np.ndarray:
    words, scales = b[:, 2:66].view("<u2"), _split(b[:, 66:], 4, 1)
    return _signed("iq2_xs", words & 511, _with_parity(words >> 9), _half(b, 0) / 8, scales)


def _iq2_s(b: np.ndarray) -> np.ndarray:
    entries = b[:, 2:34] | _split(b[:, 66:74], 2, 1).astype(np.int16) << 8
    return _signed("iq2_s", entries, b[:, 34:66], _half(b, 0) / 8, _split(b[:, 74:], 4, 1))


def _iq3_xxs(b: np.ndarray) -> np.ndarray:
    words = b[:, 66:].view("<u4")
    signs = _with_parity(_fields(words, 7))
    return _signed("iq3_xxs", b[:, 2:66], signs, _half(b, 0) / 4, words >> 28)


def _iq3_s(b: np.ndarray) -> np.ndarray:
    entries = b[:, 2:66] | _split(b[:, 66:74], 1, 1).astype(np.int16) << 8
    return _signed("iq3_s", entries, b[:, 74:106], _half(b, 0), _split(b[:, 106:], 4, 1))


def _shifted(
    entries: np.ndarray, downs: np.ndarray, d: np.ndarray, scales: np.ndarray
) -> np.ndarray:
    """The IQ1 types: -1, 0 or 1, and an eighth more or less."""
    levels = grid("iq1_s").take(entries, axis=0).reshape(*downs.shape, -1)
    eighths = 8 * levels + (1 - 2 * downs.astype(np.int8))[..., None]
    return _scaled(eighths, d / 8 * (2 * scales + 1).astype(F32))


def _iq1_s(b: np.ndarray) -> np.ndarray:
    words = b[:, 34:].view("<u2")
    return _shifted(b[:, 2:34] | _fields(words, 3) << 8, words >> 15, _half(b, 0), words >> 12 & 7)


def _iq1_m(b: np.ndarray) -> np.ndarray:
    high, words = _split(b[:, 32:48], 4, 1).astype(np.int16), b[:, 48:].view("<u2")
    d = (words >> 12 << np.arange(0, 16, 4)).sum(axis=1, keepdims=True).astype(np.uint16)
    entries = b[:, :32] | (high & 7) << 8
    return _shifted(entries, high >> 3, d.view(np.float16).astype(F32), _fields(words, 3))


# Values in a block, bytes in a block, and decoder.
_FORMATS: dict[str, tuple[int, int, Callable[[np.ndarray], np.ndarray]]] = {
    "f32": (1, 4, lambda b: b.view(F32)),
    "f16": (1, 2, lambda b: b.view(np.float16)),
    "bf16": (1, 2, lambda b: (b.view("<u2").astype(np.uint32) << 16).view(F32)),
    "q4_0": (32, 18, lambda b: _scaled(_split(b[:, 2:], 4, 16) - 8, _half(b, 0))),
    "q4_1": (32, 20, lambda b: _scaled(_split(b[:, 4:], 4, 16), _half(b, 0), -_half(b, 2))),
    "q5_0": (32, 22, lambda b: _scaled(_five_bits(b[:, 2:]) - 16, _half(b, 0))),
    "q5_1": (32, 24, lambda b: _scaled(_five_bits(b[:, 4:]), _half(b, 0), -_half(b, 2))),
    "q8_0": (32, 34, lambda b: _scaled(b[:, 2:].view(np.int8), _half(b, 0))),
    "q2_K": (256, 84, _q2_k),
    "q3_K": (256, 110, _q3_k),
    "q4_K": (256, 144, lambda b: _with_six_bit_scales(b, _split(b[:, 16:], 4, 32))),
    "q5_K": (256, 176, _q5_k),
    "q6_K": (256, 210, _q6_k),
    "q8_K": (256, 292, lambda b: _scaled(b[:, 4:260].view(np.int8), b[:, :4].view(F32))),
    "iq4_nl": (32, 18, lambda b: _scaled(IQ4[_split(b[:, 2:], 4, 16)], _half(b, 0))),
    "iq4_xs": (256, 136, _iq4_xs),
    "mxfp4": (32, 17, _mxfp4),
    "nvfp4": (64, 36, _nvfp4),
    "tq1_0": (256, 54, _tq1_0),
    "tq2_0": (256, 66, lambda b: _scaled(_split(b[:, :64], 2, 32) - 1, _half(b, 64))),
    "iq1_s": (256, 50, _iq1_s),
    "iq1_m": (256, 56, _iq1_m),
    "iq2_xxs": (256, 66, _iq2_xxs),
    "iq2_xs": (256, 74, _iq2_xs),
    "iq2_s": (256, 82, _iq2_s),
    "iq3_xxs": (256, 98, _iq3_xxs),
    "iq3_s": (256, 110, _iq3_s),
}


def decode(q: np.ndarray, qtype: str, y: np.ndarray | None = None) -> np.ndarray:
    """uint8 [rows, bytes] to f32 [rows, values], into `y` if it is given."""
    values, size, decoder = _FORMATS[qtype]
    if y is None:
        y = np.empty((len(q), q.shape[1] // size * values), F32)
    rows = max(_CHUNK // y.shape[1], 1)
    for start in range(0, len(q), rows):
        blocks = np.ascontiguousarray(q[start : start + rows]).reshape(-1, size)
        y[start : start + rows] = decoder(blocks).reshape(-1, y.shape[1])
    return y


@kernelgate.kernel("dequantize")
def dequantize(q: np.ndarray, y: np.ndarray, *, qtype: str) -> None:
    decode(q, qtype, y)
