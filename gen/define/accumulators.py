"""How kernels sum the products of a @ b, for variants and known mistakes."""

from collections.abc import Callable, Iterable
from functools import reduce

import numpy as np

from kernelgate.dtypes import F32, rounded, ulp
from kernelgate.errors import Unsupported

from ..formats import fp8
from .operation import Stage
from .roundings import truncated

# The fp8 tensor cores of Hopper and Ada align each product to the running sum, and keep 13 bits
# after that sum's leading one. The rest is cut off.
FP8_SUM_STEP = 2.0**-13


def aligned_sizes(values: np.ndarray, scale: np.ndarray | float) -> np.ndarray:
    """Of e4m3 codes times a scale. They are aligned by their exponent fields, so a subnormal
    counts as the least normal number."""
    return np.where(values != 0, np.maximum(np.abs(values), fp8.SMALLEST_NORMAL * scale), 0)


def _slices(a: np.ndarray, b: np.ndarray, size: int) -> np.ndarray:
    """The exact sums of each `size` products: [slices, rows of a, columns of b]."""
    spare = -len(b) % size
    a, b = np.pad(a, ((0, 0), (0, spare))), np.pad(b, ((0, spare), (0, 0)))
    return a.reshape(len(a), -1, size).swapaxes(0, 1) @ b.reshape(-1, size, b.shape[1])


def _chain(addends: Iterable[np.ndarray], narrow: Stage, dtype: np.dtype = F32) -> np.ndarray:
    return reduce(lambda total, one: narrow(total + one, dtype), addends, np.zeros(()))


def serial(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """One product after another, in float32."""
    terms = a.astype(F32)[:, None] * b.T.astype(F32)
    return np.cumsum(terms, axis=2, out=terms)[..., -1]


def summed_in(dtype: np.dtype, size: int, narrow: Stage = rounded) -> Stage:
    """The running sum is rounded to `dtype` after every `size` products."""

    def multiply(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        parts = (slice(k, k + size) for k in range(0, a.shape[-1], size))
        return _chain((a[..., k].astype(float) @ b[..., k, :] for k in parts), narrow, dtype)

    return multiply


def tensor_cores(split: Callable[..., list[np.ndarray]], size: int, chain: int) -> Stage:
    """Sums of `size` products of each part of a join an accumulator that is cut toward zero. After
    `chain` products, it is added to one that rounds."""

    def multiply(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        slices = np.stack([_slices(part, b, size) for part in split(a)], axis=1)
        length = min(chain // size, len(slices))
        slices = np.pad(slices, ((0, -len(slices) % length), (0, 0), (0, 0), (0, 0)))
        chains = slices.reshape(-1, length * slices.shape[1], *slices.shape[2:]).swapaxes(0, 1)
        return _chain(_chain(chains, truncated), rounded)

    return multiply


def fp8_tensor_cores(a: np.ndarray, b: np.ndarray, scale: float = 0) -> np.ndarray:
    """32 products at a time, in one chain that is never promoted to float32.

    scale: 1 if a and b are the codes themselves, whose subnormals are then known.
    """
    if a.size * b.shape[1] > 20e6:
        raise Unsupported("too slow to emulate")

    def cut(values: np.ndarray, largest: np.ndarray) -> np.ndarray:
        step = ulp(largest, F32) * 2**23 * FP8_SUM_STEP
        return np.trunc(values / step) * step

    total = np.zeros((len(a), b.shape[1]))
    for k in range(0, len(b), 32):
        x, w = a.T[k : k + 32, :, None], b[k : k + 32, None]
        peak = (aligned_sizes(x, scale) * aligned_sizes(w, scale)).max(axis=0)
        terms = np.concatenate([x * w, total[None]])
        total = cut(terms, np.maximum(peak, np.abs(total))).sum(axis=0)
        total = cut(total, total)
    return total


def in_parts(
    a: np.ndarray,
    b: np.ndarray,
    parts: int,
    dtype: np.dtype,
    *,
    interleaved: bool = False,
    running: bool = False,
) -> np.ndarray:
    """A split K. Each part is rounded to `dtype`; if `running`, so is the sum as each joins it."""
    slices = _slices(a.astype(float), b.astype(float), 32)
    slices = np.pad(slices, ((0, -len(slices) % parts), (0, 0), (0, 0)))
    cut = slices.reshape(*((-1, parts) if interleaved else (parts, -1)), *slices.shape[1:])
    sums = rounded(cut.sum(axis=0 if interleaved else 1), dtype)
    return _chain(sums, rounded, dtype) if running else sums.sum(axis=0)
