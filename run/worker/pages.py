"""Memory that ends at an unmapped page, so that an access past its end faults at once."""

import ctypes
import mmap
import weakref
from contextlib import ExitStack
from typing import Any

import numpy as np

from .arrays import Unavailable

_PROT_NONE = 0


def round_up(size: int, step: int) -> int:
    return -(-size // step) * step


def host_pages(nbytes: int) -> np.ndarray:
    size = round_up(nbytes, mmap.PAGESIZE)
    pages = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE, mmap.MAP_PRIVATE), np.uint8)
    last = ctypes.c_void_p(pages.ctypes.data + size)
    if ctypes.CDLL(None).mprotect(last, ctypes.c_size_t(mmap.PAGESIZE), _PROT_NONE):
        raise Unavailable("the system refuses mprotect")
    return pages[:size]


class GpuPages:
    """Device memory, for any library that takes the CUDA array interface."""

    def __init__(self, nbytes: int) -> None:
        try:
            with ExitStack() as undo:
                address, size = _map(nbytes, undo)
                weakref.finalize(self, undo.pop_all().close).atexit = False
        except ImportError as error:
            raise Unavailable("it needs the package cuda-bindings") from error
        except RuntimeError as error:
            raise Unavailable(f"the driver cannot map memory: {error}") from error
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (address, False),
            "version": 2,
        }


def _map(nbytes: int, undo: ExitStack) -> tuple[int, int]:
    """Reserve one page more than is mapped, so that nothing else can come to lie there."""
    from cuda.bindings import driver

    kind = driver.CUmemAllocationProp()
    kind.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    kind.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    kind.location.id = int(_checked(driver.cuCtxGetDevice()))
    access = driver.CUmemAccessDesc()
    access.location.type, access.location.id = kind.location.type, kind.location.id
    access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    smallest = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
    page = _checked(driver.cuMemGetAllocationGranularity(kind, smallest))
    size = round_up(nbytes, page)

    address = _checked(driver.cuMemAddressReserve(size + page, 0, 0, 0))
    undo.callback(driver.cuMemAddressFree, address, size + page)
    memory = _checked(driver.cuMemCreate(size, kind, 0))
    undo.callback(driver.cuMemRelease, memory)
    _checked(driver.cuMemMap(address, size, 0, memory, 0))
    undo.callback(driver.cuMemUnmap, address, size)
    _checked(driver.cuMemSetAccess(address, size, [access], 1))
    return int(address), size


def _checked(answer: tuple[Any, ...]) -> Any:
    """The value that a driver call gives after its status."""
    if answer[0]:
        raise RuntimeError(answer[0].name)
    return answer[-1]
