"""Array libraries, one module each, imported on demand in the worker.

The runner keeps every tensor as bytes in the kernel's own library, so that guards are written
once, with the slicing and comparison that all of them share.
"""

import importlib
import pkgutil
from collections.abc import Callable
from functools import cache
from typing import Any, Protocol, cast

import numpy as np

from kernelgate.errors import GateError
from kernelgate.tiled import Shape


class Library(Protocol):
    def device(self) -> str:
        """Name the device and the library's version. Raises GateError if there is no device."""

    def empty(self, nbytes: int) -> Any:
        """A flat uint8 array."""

    def upload(self, host: np.ndarray) -> Any: ...

    def download(self, array: Any) -> np.ndarray:
        """A contiguous host copy of a uint8 array."""

    def typed(self, data: Any, dtype: np.dtype) -> Any:
        """View bytes as the type that kernels get for `dtype`."""

    def untyped(self, array: Any) -> Any:
        """An array's elements as contiguous bytes, along its last axis."""

    def form(self, array: Any, want: np.dtype) -> tuple[str, Shape] | None:
        """The type label and shape of a returned value; None if it is not this library's."""

    def synchronize(self) -> None:
        """Wait for all work, and raise if the device has faulted."""

    def cache_bytes(self) -> int:
        """The cache that a benchmark's weights must overflow."""

    def stopwatch(self, calls: Callable[[], None]) -> tuple[str, Callable[[], float]]:
        """The method's name, and a function that runs `calls` once and gives the seconds."""


@cache
def open_library(name: str) -> Library:
    known = [module.name for module in pkgutil.iter_modules(__path__)]
    if name not in known:
        raise GateError(f"arrays={name!r} is no array library; there are {', '.join(known)}")
    try:
        library = cast(Library, importlib.import_module(f"{__name__}.{name}"))
    except ImportError as error:
        cause = " ".join(str(error).split())
        raise GateError(f"arrays={name!r} cannot be used here: {cause}") from error
    library.device()
    return library
