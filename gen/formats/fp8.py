"""e4m3: four exponent bits and three fraction bits, with NaN and no infinity.

`kernelgate.dtypes.rounded` is its codec.
"""

from typing import Any

import numpy as np

from kernelgate.dtypes import E4M3, F32, rounded

LARGEST = 448.0
LEAST_PEAK = 1e-4  # quantizers keep a smaller one from a division by zero in their own ways
BLOCK = 128  # the side of a block of weights under one scale
SMALLEST_NORMAL = 2.0**-6
VALUES = np.arange(127, dtype=np.uint8).view(E4M3).astype(F32)  # from 0 to LARGEST
TIES = (VALUES[:-1] + VALUES[1:]) / 2


def without_subnormals(values: np.ndarray) -> np.ndarray:
    return values * (np.abs(values) >= SMALLEST_NORMAL)


def group_peaks(sizes: np.ndarray, group: int) -> np.ndarray:
    """For each element, the largest in its group along the last axis. The last may be short."""
    peaks = np.maximum.reduceat(sizes, np.arange(0, sizes.shape[-1], group), axis=-1)
    return np.repeat(peaks, group, axis=-1)[..., : sizes.shape[-1]]


def scale_of(peak: np.ndarray, ceil: bool = False) -> np.ndarray:
    """What takes the peak to LARGEST, or the power of two at or above that. 1 for a peak of 0."""
    scale = np.where(peak > 0, peak / LARGEST, 1)
    return np.exp2(np.ceil(np.log2(scale))) if ceil else scale


def quantized(values: np.ndarray, group: int, ceil: bool = False) -> np.ndarray:
    """What the values decode to, with a scale for each group along the last axis."""
    scale = scale_of(group_peaks(np.abs(values), group), ceil)
    return rounded(values / scale, E4M3) * scale


def spread(scales: Any, shape: tuple[int, ...], height: int = BLOCK) -> Any:
    """For each element of the last two axes, the scale of its block. The last may be short."""
    by_row = np.repeat(scales, height, axis=-2)[..., : shape[-2], :]
    return np.repeat(by_row, BLOCK, axis=-1)[..., : shape[-1]]
