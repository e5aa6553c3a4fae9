"""Element types: their labels in files, and correct rounding from float64."""

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

DTYPES: dict[str, np.dtype] = {
    "f64": np.dtype(np.float64),
    "f32": np.dtype(np.float32),
    "f16": np.dtype(np.float16),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "e4m3": np.dtype(ml_dtypes.float8_e4m3fn),
    "i32": np.dtype(np.int32),
    "u32": np.dtype(np.uint32),
    "u8": np.dtype(np.uint8),
    "bool": np.dtype(np.bool_),
}
F64, F32, F16, BF16, E4M3, I32, U32, U8, BOOL = DTYPES.values()
_LABELS = {dtype: name for name, dtype in DTYPES.items()}
_EXPONENT_BITS = np.uint64(0x7FF << 52)


def label(dtype: DTypeLike) -> str:
    """The label of a type, or NumPy's name for one that no vector file holds."""
    return _LABELS.get(np.dtype(dtype)) or str(np.dtype(dtype))


def bits_of(array: np.ndarray) -> np.ndarray:
    """The same memory as unsigned integers, so that NaNs compare equal and ±0 do not."""
    return array.view(f"u{array.itemsize}")


def ulp(values: ArrayLike, dtype: DTypeLike) -> np.ndarray:
    """The spacing of `dtype` at each value; at infinity and NaN, that of its top binade."""
    info = ml_dtypes.finfo(dtype)
    binade = (np.asarray(values, F64).view(np.uint64) & _EXPONENT_BITS).view(F64)
    return np.clip(binade, float(info.smallest_normal), 2.0 ** (info.maxexp - 1)) * float(info.eps)


def rounded(values: ArrayLike, dtype: DTypeLike) -> np.ndarray:
    """The nearest value of `dtype`, ties to even, as float64.

    Overflow gives infinity, except in e4m3, which saturates at ±448 as CUDA does. NaN stays.
    """
    wide = np.asarray(values, F64)
    step = ulp(wide, dtype)
    nearest = np.rint(wide / step) * step
    largest = float(ml_dtypes.finfo(dtype).max)
    if np.dtype(dtype) == E4M3:
        return np.clip(nearest, -largest, largest)
    return np.where(np.abs(nearest) > largest, np.copysign(np.inf, nearest), nearest)


def cast(values: ArrayLike, dtype: DTypeLike) -> np.ndarray:
    """Convert with one rounding. (ml_dtypes before 0.7 rounds float64 twice.)"""
    array = np.asarray(values)
    if array.dtype == dtype or np.dtype(dtype) not in (F16, BF16, E4M3):
        with np.errstate(over="ignore"):
            return array.astype(dtype, copy=False)
    return rounded(array, dtype).astype(dtype)
