"""Element types: one record each, and correct rounding from float64."""

from dataclasses import dataclass
from typing import Literal

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, DTypeLike


@dataclass(frozen=True)
class ElementType:
    label: str  # in vector files, case folders and messages
    dtype: np.dtype
    kind: Literal["float", "integer", "bool"]
    safetensors: str  # its name in that format
    has_infinity: bool = False
    has_nan: bool = False

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_standard(self) -> bool:
        """NumPy itself has it, and so do its files and HDF5's."""
        return self.dtype.type.__module__ == "numpy"

    @property
    def travels_as_bytes(self) -> bool:
        """A float of one byte. Where a library lacks it, uint8 holds its bits."""
        return self.is_float and self.dtype.itemsize == 1

    @property
    def limits(self) -> tuple[float, float]:
        """Its least and its greatest finite value."""
        info = ml_dtypes.finfo(self.dtype) if self.is_float else np.iinfo(self.dtype)
        return float(info.min), float(info.max)


_IEEE = {"has_infinity": True, "has_nan": True}
TYPES = {
    one.label: one
    for one in (
        ElementType("f64", np.dtype(np.float64), "float", "F64", **_IEEE),
        ElementType("f32", np.dtype(np.float32), "float", "F32", **_IEEE),
        ElementType("f16", np.dtype(np.float16), "float", "F16", **_IEEE),
        ElementType("bf16", np.dtype(ml_dtypes.bfloat16), "float", "BF16", **_IEEE),
        ElementType("e5m2", np.dtype(ml_dtypes.float8_e5m2), "float", "F8_E5M2", **_IEEE),
        ElementType("e4m3", np.dtype(ml_dtypes.float8_e4m3fn), "float", "F8_E4M3", has_nan=True),
        # Powers of two only: no sign, and no zero.
        ElementType("e8m0", np.dtype(ml_dtypes.float8_e8m0fnu), "float", "F8_E8M0", has_nan=True),
        # One value a byte, in its low nibble. safetensors' own F4 packs two.
        ElementType("e2m1", np.dtype(ml_dtypes.float4_e2m1fn), "float", "U8"),
        ElementType("i64", np.dtype(np.int64), "integer", "I64"),
        ElementType("i32", np.dtype(np.int32), "integer", "I32"),
        ElementType("i8", np.dtype(np.int8), "integer", "I8"),
        ElementType("u32", np.dtype(np.uint32), "integer", "U32"),
        ElementType("u8", np.dtype(np.uint8), "integer", "U8"),
        ElementType("bool", np.dtype(np.bool_), "bool", "BOOL"),
    )
}
DTYPES = {name: one.dtype for name, one in TYPES.items()}
F64, F32, F16, BF16, E5M2, E4M3, E8M0, E2M1, I64, I32, I8, U32, U8, BOOL = DTYPES.values()
_BY_DTYPE = {one.dtype: one for one in TYPES.values()}
_EXPONENT_BITS = np.uint64(0x7FF << 52)


def type_of(dtype: DTypeLike) -> ElementType:
    """The record of a type that vector files hold."""
    return _BY_DTYPE[np.dtype(dtype)]


def label(dtype: DTypeLike) -> str:
    """The label of a type, or NumPy's name for one that no vector file holds."""
    known = _BY_DTYPE.get(np.dtype(dtype))
    return known.label if known else str(np.dtype(dtype))


def bits_of(array: np.ndarray) -> np.ndarray:
    """The same memory as unsigned integers, so that NaNs compare equal and ±0 do not."""
    return array.view(f"u{array.itemsize}")


def ulp(values: ArrayLike, dtype: DTypeLike) -> np.ndarray:
    """The spacing of `dtype` at each value; at infinity and NaN, that of its top binade."""
    if not type_of(dtype).is_float:
        return np.ones(np.shape(values))
    info = ml_dtypes.finfo(dtype)
    binade = (np.asarray(values, F64).view(np.uint64) & _EXPONENT_BITS).view(F64)
    return np.clip(binade, float(info.smallest_normal), 2.0 ** (info.maxexp - 1)) * float(info.eps)


def rounded(values: ArrayLike, dtype: DTypeLike) -> np.ndarray:
    """The nearest value of `dtype`, ties to even, as float64.

    Overflow gives infinity. A type that has none saturates, as CUDA's conversions do: e4m3 at ±448.
    NaN stays.
    """
    wide, element = np.asarray(values, F64), type_of(dtype)
    step = ulp(wide, dtype)
    nearest = np.rint(wide / step) * step
    least, greatest = element.limits
    if not element.has_infinity:
        return np.clip(nearest, least, greatest)
    if (overflows := np.abs(nearest) > greatest).any():
        return np.where(overflows, np.copysign(np.inf, nearest), nearest)
    return np.asarray(nearest)


def cast(values: ArrayLike, dtype: DTypeLike) -> np.ndarray:
    """Convert as `rounded` does, with one rounding. (ml_dtypes before 0.7 rounds float64 twice.)

    Where the type has no NaN, that becomes 0 in an integer and the greatest value in a float, as in
    CUDA. Integers convert to integers as in C.
    """
    array, element = np.asarray(values), type_of(dtype)
    truncates = element.kind == "integer" and array.dtype.kind not in "iub"  # as NumPy would
    is_narrow = element.is_float and element.dtype.itemsize < F32.itemsize
    if array.dtype == dtype or not (truncates or is_narrow):
        with np.errstate(over="ignore"):
            return array.astype(dtype, copy=False)
    nearest = rounded(array, dtype)
    if not element.has_nan:
        nearest = np.nan_to_num(nearest, nan=element.limits[1] if element.is_float else 0)
    return nearest.astype(dtype)
