"""One block of device memory for the huge batches of case after case.

To get gigabytes from the driver and give them back takes longer than the launch. The library's
own pool will not do, as a kernel's lasting workspace could settle in such a block and pin it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .arrays import Library, Unavailable, on_gpu

_MEMORY_SHARE = 0.5  # the rest is for the kernel's own needs
_MOST_POOLED_BYTES = 3 << 28
_blocks: dict[Library, Any] = {}
_lent: dict[Library, int] = {}  # the bytes that are taken, while it is open


def reserve(library: Library, nbytes: int) -> None:
    if len(_blocks.get(library, ())) < nbytes:
        release()
        if nbytes > _MEMORY_SHARE * on_gpu(library).free_bytes():
            raise Unavailable("the GPU has too little free memory")
        _blocks[library] = library.empty(nbytes)


def release() -> None:
    """The memory goes back to the device, where another process or library may need it."""
    for library in [*_blocks]:
        del _blocks[library]
        on_gpu(library).free_bytes()


def trim(library: Library) -> None:
    """What each worker's pool hoards, another's huge batches lack."""
    if library.ON_GPU and on_gpu(library).pooled_bytes() > _MOST_POOLED_BYTES:
        on_gpu(library).free_bytes()


@contextmanager
def from_reserve(library: Library) -> Iterator[None]:
    """Buffers that are made in here lie in the block, in the place of any earlier ones."""
    _lent[library] = 0
    try:
        yield
    finally:
        del _lent[library]


def allocate(library: Library, nbytes: int) -> Any:
    start = _lent.get(library)
    if start is None or start + nbytes > len(_blocks.get(library, ())):
        return library.empty(nbytes)
    _lent[library] += nbytes
    return _blocks[library][start : start + nbytes]
