"""What the kernels call each type. CuPy holds e4m3 as bytes."""

from functools import cache

import numpy as np

_NAMES = {"float32": "float", "float16": "Half", "bfloat16": "BFloat16"}
_NAMES |= {"uint8": "E4m3", "int8": "Int8"}


@cache  # NumPy takes microseconds to spell a name
def type_name(dtype: np.dtype[np.generic]) -> str:
    return _NAMES[dtype.name]
