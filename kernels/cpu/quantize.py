"""Packs float32 values into GGUF blocks, searching for each group's least-squares scale."""

from collections.abc import Callable

import numpy as np

import kernelgate

F32 = np.float32
STRETCHES = np.linspace(-0.8, 0.8, 5, dtype=F32)  # steps by which a range may end short or over


def _over(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """a / b, or 0 where b is too small to divide by."""
    quotient = np.zeros(np.broadcast_shapes(a.shape, b.shape), F32)
    return np.divide(a, b, out=quotient, where=np.abs(b) >= np.finfo(F32).tiny)


def _peak(values: np.ndarray, axis: int) -> np.ndarray:
    return np.take_along_axis(values, np.abs(values).argmax(axis, keepdims=True), axis)


def _total(values: np.ndarray) -> np.ndarray:
    return values.sum(axis=2, keepdims=True)


def _codes(values: np.ndarray, step: np.ndarray, low: int, high: int) -> np.ndarray:
    return np.rint(_over(values, step).clip(low, high))


def _search(groups: np.ndarray, low: int, high: int) -> tuple[np.ndarray, np.ndarray]:
    """Each group's step and minimum. Only unsigned codes have a minimum."""
    size = groups.shape[2]
    floor = np.minimum(groups.min(axis=2, keepdims=True), 0) * (low == 0)
    raised = groups - floor
    extent, end = _peak(raised, 2), low or high
    best_step, best_shift = extent / end, np.zeros_like(extent)
    least = np.full_like(extent, np.inf)
    for stretch in STRETCHES:
        codes = _codes(raised, extent / (end + stretch), low, high)
        c, cc, cx = _total(codes), _total(codes * codes), _total(codes * raised)
        shift = np.zeros_like(c)
        if low == 0:
            shift = np.minimum(_over(cc * _total(raised) - c * cx, size * cc - c * c), -floor)
        step = _over(cx - shift * c, cc)
        error = _total((step * codes + shift - raised) ** 2)
        better, least = error < least, np.minimum(error, least)
        best_step, best_shift = np.where(better, [step, shift], [best_step, best_shift])
    return best_step, -(floor + best_shift)


def _multiples(values: np.ndarray, low: int, high: int) -> tuple[np.ndarray, np.ndarray]:
    """An f16 unit for each block, and each group's value as a multiple of it."""
    unit = (_peak(values, 1) / (low or high)).astype(np.float16)
    return unit, _codes(values, unit.astype(F32), low, high)


def _fields(
    x: np.ndarray, group: int, codes: tuple[int, int], scales: tuple[int, int]
) -> list[np.ndarray]:
    """The bytes of d and dmin, and the scales, mins and codes as int8, each with a row a block."""
    groups = x.reshape(-1, 256 // group, group)
    steps, minimums = _search(groups, *codes)
    (d, scale), (dmin, mins) = _multiples(steps, *scales), _multiples(minimums, *scales)
    chosen = _codes(groups + dmin * mins, d * scale, *codes)
    integers = (values.astype(np.int8) for values in (scale, mins, chosen))
    return [field.reshape(len(groups), -1).view(np.uint8) for field in (d, dmin, *integers)]


def _join(fields: np.ndarray, bits: int, run: int) -> np.ndarray:
    """Each `run` fields fill the next `bits` bits of `run` bytes."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    planes = (fields & (1 << bits) - 1).reshape(len(fields), -1, len(shifts), run) << shifts
    return planes.sum(axis=2, dtype=np.uint8).reshape(len(fields), -1)


def _q2_k(x: np.ndarray) -> list[np.ndarray]:
    d, dmin, scales, mins, codes = _fields(x, 16, (0, 3), (0, 15))
    return [scales | mins << 4, _join(codes, 2, 32), d, dmin]


def _q3_k(x: np.ndarray) -> list[np.ndarray]:
    d, _, scales, _, codes = _fields(x, 16, (-4, 3), (-32, 31))
    scales, codes = scales + 32, codes + 4
    packed_scales = [_join(scales, 4, 8), _join(scales >> 4, 2, 4)]
    return [_join(codes >> 2, 1, 32), _join(codes, 2, 32), *packed_scales, d]


def _with_six_bit_scales(x: np.ndarray, top: int) -> list[np.ndarray]:
    d, dmin, scales, mins, codes = _fields(x, 32, (0, top), (0, 63))
    first = [field[:, :4] | field[:, 4:] >> 4 << 6 for field in (scales, mins)]
    fifth_bits = [_join(codes >> 4, 1, 32)] if top > 15 else []
    return [
        d,
        dmin,
        *first,
        scales[:, 4:] & 15 | mins[:, 4:] << 4,
        *fifth_bits,
        _join(codes, 4, 32),
    ]


def _q6_k(x: np.ndarray) -> list[np.ndarray]:
    d, _, scales, _, codes = _fields(x, 16, (-32, 31), (-128, 127))
    return [_join(codes + 32, 4, 64), _join(codes + 32 >> 4, 2, 32), scales, d]


def _eight_bits(blocks: np.ndarray, scale_type: type) -> list[np.ndarray]:
    step = np.abs(blocks).max(axis=1, keepdims=True) / 127
    return [step.astype(scale_type), _codes(blocks, step, -127, 127).astype(np.int8)]


def _q8_k(x: np.ndarray) -> list[np.ndarray]:
    d, codes = _eight_bits(x.reshape(-1, 256), F32)
    return [d, codes, codes.reshape(-1, 16, 16).sum(axis=2, dtype=np.int16)]


_PACKERS: dict[str, Callable[[np.ndarray], list[np.ndarray]]] = {
    "q2_K": _q2_k,
    "q3_K": _q3_k,
    "q4_K": lambda x: _with_six_bit_scales(x, 15),
    "q5_K": lambda x: _with_six_bit_scales(x, 31),
    "q6_K": _q6_k,
    "q8_K": _q8_k,
    "q8_0": lambda x: _eight_bits(x.reshape(-1, 32), np.float16),
}


@kernelgate.kernel("quantize", profile="search")
def quantize(x: np.ndarray, q: np.ndarray, *, qtype: str) -> None:
    rows = max((1 << 16) // x.shape[1], 1)  # so that the search stays in the cache
    for start in range(0, len(x), rows):
        fields = _PACKERS[qtype](x[start : start + rows])
        packed = np.hstack([field.view(np.uint8) for field in fields])
        q[start : start + rows] = packed.reshape(-1, q.shape[1])
