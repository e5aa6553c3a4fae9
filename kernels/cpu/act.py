"""The trellis-quantized linear layer and its parts."""

from functools import cache

import ml_dtypes
import numpy as np

import kernelgate

F32 = np.float32
E4M3_MAX = F32(448)


@cache
def _codebook(name: str) -> np.ndarray:
    """The f16 weight of each 16-bit state."""
    state = np.arange(65536, dtype=np.uint32)
    if name == "mul1":
        hashed = state * np.uint32(0x83DCD12D)
        total = 1024 + sum(hashed >> shift & 0xFF for shift in (0, 8, 16, 24))
        slope, intercept = np.array([0x1EEE, 0xC931], np.uint16).view(np.float16).astype(F32)
        return (np.asarray(total, F32) * slope + intercept).astype(np.float16)  # exact in float32
    multiplier, increment = {"mcg": (0xCBAC1FED, 0), "3inst": (89226354, 64248484)}[name]
    hashed = state * np.uint32(multiplier) + np.uint32(increment)
    pairs = (hashed & np.uint32(0x8FFF8FFF) ^ np.uint32(0x3B603B60)).view(np.float16)
    return pairs[::2] + pairs[1::2]


def _look_up(code: np.ndarray, pair_bits: int, values: np.ndarray) -> np.ndarray:
    """W, with `values[state]` for each weight. Two weights take `pair_bits` bits."""
    # A state's number has the bits (column mod 8, row mod 8 / 2, column / 8, row / 8, row mod 2).
    number = np.arange(256).reshape(8, 4, 2, 2, 2).transpose(3, 1, 4, 2, 0).ravel()
    last_word, last_bit = np.divmod((number + 1) * pair_bits // 2 - 1, 32)
    used = (last_bit + 1).astype(np.uint32)
    w = np.empty((len(code), 16, code.shape[1], 16), values.dtype)
    for strip, tiles in zip(w, code, strict=True):  # a strip at a time stays in the cache
        state = tiles[:, last_word] >> (32 - used) | tiles[:, last_word - 1] << used
        strip[:] = values.take(state & 0xFFFF).reshape(-1, 16, 16).swapaxes(0, 1)
    return w.reshape(16 * len(code), -1)


@cache
def _sylvester() -> np.ndarray:
    index = np.arange(128)
    return np.where(np.bitwise_count(index[:, None] & index) % 2, F32(-1), F32(1))


def _rotate(rows: np.ndarray) -> np.ndarray:
    return (rows.reshape(-1, 128) @ _sylvester()).reshape(rows.shape) * F32(128**-0.5)


def _to_e4m3(values: np.ndarray) -> np.ndarray:
    return np.clip(values, -E4M3_MAX, E4M3_MAX).astype(ml_dtypes.float8_e4m3fn)


@np.errstate(invalid="ignore")
def _quantize(x: np.ndarray, s_in: np.ndarray, rin: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    h = _rotate(x.astype(F32) * s_in * rin)
    largest = np.abs(h).max(axis=1)
    scale = np.where(largest == 0, 1, largest) / E4M3_MAX
    return _to_e4m3(h / scale[:, None]), scale


@kernelgate.kernel("cast_e4m3")
def cast_e4m3(x: np.ndarray, a: np.ndarray) -> None:
    a[:] = _to_e4m3(x)


@kernelgate.kernel("trellis_decode")
def trellis_decode(
    code: np.ndarray, w: np.ndarray, *, bits: int, codebook: str = "mcg", half_bit: bool = False
) -> None:
    w[:] = _look_up(code, 2 * bits + half_bit, _codebook(codebook))


@kernelgate.kernel("rotate_quant")
def rotate_quant(
    x: np.ndarray, s_in: np.ndarray, rin: np.ndarray, a: np.ndarray, scale: np.ndarray
) -> None:
    a[:], scale[:] = _quantize(x, s_in, rin)


def decode_once(
    code: np.ndarray, *, bits: int, codebook: str = "mcg", half_bit: bool = False
) -> dict[str, np.ndarray]:
    return {"w": _look_up(code, 2 * bits + half_bit, _to_e4m3(_codebook(codebook)).astype(F32))}


@kernelgate.kernel("act", prepare=decode_once)
def act(
    x: np.ndarray,
    w: np.ndarray,
    s_in: np.ndarray,
    rin: np.ndarray,
    rout: np.ndarray,
    s_out: np.ndarray,
    y: np.ndarray,
) -> None:
    a, scale = _quantize(x, s_in, rin)
    y[:] = _rotate(a.astype(F32) @ w * scale[:, None]) * (rout * s_out)
