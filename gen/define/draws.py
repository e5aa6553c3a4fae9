"""Random inputs that have the same bits on every machine and NumPy version.

Only PCG64's raw words and correctly rounded arithmetic are used: no exp, log or BLAS. Each tensor
has its own stream, so a new case or tensor changes no other.
"""

import hashlib
import math
from dataclasses import dataclass, replace

import numpy as np

Size = int | tuple[int, ...]


@dataclass(frozen=True)
class Draws:
    seed: int
    scope: str  # the case id

    def shared(self, scope: str) -> "Draws":
        """Streams that are the same in every case that asks for `scope`; the file stores one."""
        return replace(self, scope=scope)

    def _raw(self, name: str, count: int) -> np.ndarray:
        key = hashlib.sha256(f"{self.seed}\0{self.scope}\0{name}".encode()).digest()
        return np.random.PCG64(int.from_bytes(key, "little")).random_raw(count).astype("<u8")

    def bytes(self, name: str, size: Size) -> np.ndarray:
        count = int(np.prod(size))
        return self._raw(name, -(-count // 8)).view(np.uint8)[:count].reshape(size)

    def words(self, name: str, size: Size) -> np.ndarray:
        return self.bytes(name, 4 * int(np.prod(size))).view("<u4").reshape(size)

    def integers(self, name: str, size: Size, low: int, high: int) -> np.ndarray:
        """From low to high, both included; the range is at most 2^31."""
        return (self.words(name, size).astype(np.int64) * (high - low + 1) >> 32) + low

    def signs(self, name: str, size: Size) -> np.ndarray:
        return 2.0 * self.integers(name, size, 0, 1) - 1

    def uniform(self, name: str, size: Size, low: float = -1, high: float = 1) -> np.ndarray:
        return low + (high - low) * ((self.words(name, size) + 0.5) / 2**32)

    def normal(self, name: str, size: Size) -> np.ndarray:
        """Mean 0 and variance 1, as a sum of eight uniforms: nearly normal, within ±4.9."""
        total = self.words(name, (8, int(np.prod(size)))).sum(axis=0, dtype=np.int64)
        return ((total + 4) / 2**32 - 4).reshape(size) * math.sqrt(12 / 8)

    def permutation(self, name: str, count: int) -> np.ndarray:
        return np.argsort(self._raw(name, count), kind="stable")
