"""The launcher's side of radix.cuh."""

import struct
from functools import lru_cache


@lru_cache(maxsize=1024)
def radix(value: int) -> bytes:
    return struct.pack("QI4x", (2**64 - 1) // value, value)
