"""E2M1 codes, two to a byte with the even element in the low nibble, under a scale for each block.

nvfp4   blocks of 16; a scale's byte is an e4m3
mxfp4   blocks of 32; a scale is 2^(byte - 127)
"""

import numpy as np

from kernelgate.dtypes import E2M1, E4M3, E8M0, F64, U8, cast

BLOCKS = {"nvfp4": 16, "mxfp4": 32}
SCALE_TYPES = {"nvfp4": E4M3, "mxfp4": E8M0}
LARGEST = 6.0
VALUES = np.arange(16, dtype=U8).view(E2M1).astype(F64)  # by code; bit 3 is the sign


def codes_of(packed: np.ndarray) -> np.ndarray:
    return np.stack([packed & 15, packed >> 4], axis=-1).reshape(*packed.shape[:-1], -1)


def values_of(packed: np.ndarray) -> np.ndarray:
    """[..., K / 2] bytes as [..., K] values, without their scales."""
    return VALUES[codes_of(packed)]


def scales_of(stored: np.ndarray, format: str) -> np.ndarray:
    return stored.astype(U8).view(SCALE_TYPES[format]).astype(F64)


def decode(packed: np.ndarray, stored: np.ndarray, format: str) -> np.ndarray:
    return values_of(packed) * np.repeat(scales_of(stored, format), BLOCKS[format], axis=-1)


def pack(values: np.ndarray) -> np.ndarray:
    """The nearest codes, ties to even, saturating."""
    codes = cast(values, E2M1).view(U8)
    return codes[..., ::2] | codes[..., 1::2] << 4


def pack_scales(scales: np.ndarray, format: str) -> np.ndarray:
    """The nearest e4m3; or for mxfp4 the power of two at or under each."""
    if format == "nvfp4":
        return cast(scales, E4M3).view(U8)
    return np.where(scales > 0, np.frexp(scales)[1] + 126, 0).clip(0, 254).astype(U8)
