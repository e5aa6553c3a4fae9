"""e4m3: four exponent bits and three fraction bits, with NaN and no infinity.

`kernelgate.dtypes.rounded` is its codec.
"""

import numpy as np

from kernelgate.dtypes import E4M3, F32

LARGEST = 448.0
SMALLEST_NORMAL = 2.0**-6
VALUES = np.arange(127, dtype=np.uint8).view(E4M3).astype(F32)  # from 0 to LARGEST
TIES = (VALUES[:-1] + VALUES[1:]) / 2


def without_subnormals(values: np.ndarray) -> np.ndarray:
    return values * (np.abs(values) >= SMALLEST_NORMAL)
