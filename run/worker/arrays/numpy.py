"""NumPy arrays on the host; bf16 and fp8 are ml_dtypes' types."""

import platform
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from kernelgate import tiled
from kernelgate.dtypes import label
from kernelgate.tiled import Shape

from ..pages import host_pages

ON_GPU = False
IMMUTABLE = False
OutOfMemory: type[Exception] = MemoryError
_ALIGNMENT = 256  # as on a GPU

repeat_into, repeats = tiled.repeat_into, tiled.repeats


def device() -> str:
    return f"CPU ({platform.machine()}), NumPy {np.__version__}"


def empty(nbytes: int) -> np.ndarray:
    padded = np.empty(nbytes + _ALIGNMENT, np.uint8)
    return padded[-padded.ctypes.data % _ALIGNMENT :][:nbytes]


def fenced(nbytes: int) -> np.ndarray:
    return host_pages(nbytes)


def fill(array: np.ndarray, byte: int) -> None:
    array.fill(byte)


def upload(array: np.ndarray, host: np.ndarray) -> None:
    array[:] = host


def download(array: np.ndarray) -> np.ndarray:
    return array.copy()


def typed(data: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return data.view(dtype)


def untyped(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).view(np.uint8)


def form(array: Any, want: np.dtype) -> tuple[str, Shape] | None:
    return (label(array.dtype), array.shape) if isinstance(array, np.ndarray) else None


def synchronize() -> None:
    pass


def cache_bytes() -> int:
    return 32 << 20  # a typical last-level cache


def stopwatch(calls: Callable[[], None], capture: bool = True) -> tuple[str, Callable[[], float]]:
    def seconds() -> float:
        start = time.perf_counter()
        calls()
        return time.perf_counter() - start

    return "wall clock", seconds
