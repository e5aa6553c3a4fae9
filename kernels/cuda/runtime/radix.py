"""The launcher's side of radix.cuh."""

import struct
from functools import lru_cache

import numpy as np


@lru_cache(maxsize=1024)
def radix(value: int) -> np.void:
    return np.void(struct.pack("QI4x", (2**64 - 1) // value, value))
