"""Array libraries, one module each, imported on demand in the worker.

The runner keeps every tensor as bytes in the kernel's own library, so that guards are written
once, with the slicing that all of them share.
"""

import importlib
import pkgutil
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from typing import Any, Protocol, cast

import numpy as np

from kernelgate.errors import GateError
from kernelgate.tiled import Shape


class Unavailable(Exception):
    """A guard cannot run on this device or this case. The message says why."""


class Library(Protocol):
    ON_GPU: bool  # if so, it is a GpuLibrary
    IMMUTABLE: bool  # if so, `typed` gives a copy, and outputs can only be returned
    OutOfMemory: type[Exception]

    def device(self) -> str:
        """Name the device and the library's version. Raises GateError if there is no device."""

    def empty(self, nbytes: int) -> Any:
        """A flat uint8 array."""

    def fenced(self, nbytes: int) -> Any:
        """A flat uint8 array, at least this long, that ends at an unmapped page; or Unavailable."""

    def fill(self, array: Any, byte: int) -> None:
        """Set every byte of a contiguous uint8 array."""

    def upload(self, array: Any, host: np.ndarray) -> None:
        """Copy into a contiguous uint8 array of the same shape."""

    def repeat_into(self, array: Any, tile: Any) -> None:
        """As in `tiled`, for uint8 arrays whose last axis is contiguous."""

    def repeats(self, bits: Any, tile: Shape) -> bool:
        """As in `tiled`, for such an array."""

    def download(self, array: Any) -> np.ndarray:
        """A contiguous host copy of such an array."""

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

    def stopwatch(
        self, calls: Callable[[], None], capture: bool = True
    ) -> tuple[str, Callable[[], float]]:
        """The method's name, and a function that runs `calls` and gives the seconds of one run.

        capture: replay them from a graph, if the library has graphs and one can hold them.
        """


class GpuLibrary(Library, Protocol):
    def pooled_bytes(self) -> int:
        """The idle memory that the library keeps."""

    def free_bytes(self) -> int:
        """Give the library's idle memory back to the device, and say how much is free there."""

    def side_stream(self) -> AbstractContextManager[object]:
        """Makes a stream current that the default stream does not wait for."""

    def stall(self, cycles: int) -> None:
        """Keep the current stream busy."""

    def captured(self, calls: Callable[[], object]) -> Callable[[], None] | None:
        """Capture on the side stream, and give what replays it on the current one.

        None if the calls do something that a graph cannot hold, such as reading a result back.
        """


def on_gpu(library: Library) -> GpuLibrary:
    if not library.ON_GPU:
        raise Unavailable("it needs CuPy or PyTorch arrays on a GPU")
    return cast(GpuLibrary, library)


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
