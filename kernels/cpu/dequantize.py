"""Decodes GGUF blocks. Each decoder takes uint8 [blocks, bytes] and gives f32 values."""

from collections.abc import Callable

import numpy as np

import kernelgate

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


def _q5_0(b: np.ndarray) -> np.ndarray:
    return _scaled((_split(b[:, 6:], 4, 16) | _split(b[:, 2:6], 1, 1) << 4) - 16, _half(b, 0))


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


# Values in a block, bytes in a block, and decoder.
_FORMATS: dict[str, tuple[int, int, Callable[[np.ndarray], np.ndarray]]] = {
    "f32": (1, 4, lambda b: b.view(F32)),
    "q4_0": (32, 18, lambda b: _scaled(_split(b[:, 2:], 4, 16) - 8, _half(b, 0))),
    "q5_0": (32, 22, _q5_0),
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
}


def decode(q: np.ndarray, qtype: str, y: np.ndarray | None = None) -> np.ndarray:
    """uint8 [rows, bytes] to f32 [rows, values], into `y` if it is given."""
    if qtype not in _FORMATS:
        raise kernelgate.Unsupported("no bundled decoder for this type")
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
