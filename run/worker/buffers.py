"""Tensors in a kernel's own library, with canaries all round them.

    | band | row, gap, row, gap, ... | slack | band, or an unmapped page |

Gaps exist only in a strided buffer. The slack is what alignment leaves: under 16 bytes.
"""

import bisect
import copy
import math
import weakref
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from kernelgate.dtypes import U8
from kernelgate.terminal import count
from kernelgate.tiled import Layout, Shape, Tiled, corner, repeat_into

from .arrays import Library
from .arrays import numpy as host_library
from .compare import first_difference
from .pages import round_up
from .reserve import allocate

NAN_POISON = 0xFF  # NaN in every float type
FINITE_POISON = 0x7B  # large but finite in every float type, because fmaxf hides NaN
ALIGNMENT = 16  # what a kernel may assume of a tensor
FULL_ALIGNMENT = 256  # what allocators give
CANARY = 0xA5  # round an output; not NaN, which a stray read of an input's band would copy there
_BAND_BYTES = 4096
_ONE_COPY_BYTES = 1 << 19  # up to here, copying it all is quicker than work on the device
_ONE_FILL_BYTES = 1 << 20  # and up to here, filling it all is quicker than filling each band

# Mapping pages is slow, so they are kept: for each library, in order of length.
_idle_pages: defaultdict[Library, list[Any]] = defaultdict(list)


class Fault(Exception):
    """The kernel broke its contract, whatever its values. The arguments are the lines to print."""


@dataclass(frozen=True)
class Placement:
    fenced: bool = False  # ends at an unmapped page
    gap: int = 0  # bytes after each row; inner axes then get a spare index too
    offset: int = 0  # bytes from an aligned address to the start
    alignment: int = ALIGNMENT


def in_bytes(shape: Shape, dtype: np.dtype) -> Shape:
    return (*shape[:-1], shape[-1] * dtype.itemsize)


def tile_bytes(content: Tiled) -> np.ndarray:
    return np.ascontiguousarray(content.tile).view(U8)


def fetch(library: Library, data: Any, layout: Layout) -> Tiled:
    """Copy a tensor's bytes to the host: only the first tile, if the rest repeats it."""
    if not layout.nbytes:
        return Tiled(np.empty(layout.shape, layout.dtype), layout.shape)
    if layout.tile != layout.shape:
        tile = in_bytes(layout.tile, layout.dtype)
        first = library.empty(math.prod(tile)).reshape(tile)
        library.repeat_into(first, data[corner(tile)])  # now, so that one wait serves both
        data = first if library.repeats(data, tile) else data
    return Tiled(library.download(data).view(layout.dtype), layout.shape)


def footprint(layout: Layout) -> int:
    """The bytes of a buffer in the usual placement, with its canaries."""
    return round_up(layout.nbytes, FULL_ALIGNMENT) + 2 * _BAND_BYTES


class Buffer:
    content: Tiled  # of an input

    def __init__(
        self,
        library: Library,
        name: str,
        layout: Layout,
        placement: Placement,
        canary: int,
        memory: Any = None,
    ) -> None:
        """memory: `footprint` bytes to lie in, if it is not to allocate its own."""
        self._library, self._name, self._layout, self._canary = library, name, layout, canary
        self._shape = self._padded = in_bytes(layout.shape, layout.dtype)
        if placement.gap and len(self._shape) > 1 and layout.nbytes:
            first, *inner, row = self._shape
            self._padded = (first, *(size + 1 for size in inner), row + placement.gap)
        size = math.prod(self._padded)
        span = round_up(placement.offset + size, placement.alignment)
        # Fenced or not, the address has the same low bits: libraries choose kernels by them.
        length = _BAND_BYTES + round_up(span, FULL_ALIGNMENT)
        start = length - span + placement.offset
        self.inside = slice(start, start + size)
        if placement.fenced:
            memory = self._borrow_pages(length)
        self.memory = allocate(library, length + _BAND_BYTES) if memory is None else memory
        self.bytes = self.memory[self.inside]  # flat, gaps included
        self._in_one_copy = size <= _ONE_COPY_BYTES or layout.tile == layout.shape

    @classmethod
    def blank(cls, library: Library, name: str, layout: Layout, placement: Placement) -> Self:
        """An output or scratch, which is still to be poisoned."""
        buffer = cls(library, name, layout, placement, CANARY)
        buffer._set_canaries()
        return buffer

    @classmethod
    def holding(cls, library: Library, name: str, content: Tiled, placement: Placement) -> Self:
        """An input. Its canaries are NaN, so that a stray read spoils the result."""
        buffer = cls(library, name, content.layout, placement, NAN_POISON)
        if buffer._in_one_copy:
            buffer.hold(content, image := np.full(len(buffer.memory), NAN_POISON, U8))
            library.upload(buffer.memory, image)
        else:
            buffer._set_canaries()
            buffer.hold(content)
        return buffer

    def _set_canaries(self) -> None:
        parts = [self.memory]
        if len(self.bytes) > _ONE_FILL_BYTES and self._padded == self._shape:
            parts = [self.memory[: self.inside.start], self.memory[self.inside.stop :]]
        for part in filter(len, parts):
            self._library.fill(part, self._canary)

    def lying_in(self, memory: Any, library: Library) -> Self:
        """The same buffer, in a copy of its memory."""
        other = copy.copy(self)
        other.memory, other.bytes, other._library = memory, memory[self.inside], library
        return other

    def hold(self, content: Tiled, image: np.ndarray | None = None, uploaded: Any = None) -> None:
        """Put a tensor into the buffer, or into a host image of its memory, to be uploaded.

        uploaded: the bytes of its tile, if they are on the device already.
        """
        self.content = content
        if not content.nbytes:
            return
        if image is not None:
            repeat_into(self._data(image), tile_bytes(content))
        elif uploaded is not None:
            self._library.repeat_into(self.data, uploaded)
        elif content.tile.shape == content.shape and self._padded == self._shape:
            self._library.upload(self.bytes, tile_bytes(content).reshape(-1))
        else:
            self._repeat(tile_bytes(content))

    def _borrow_pages(self, length: int) -> Any:
        idle = _idle_pages[self._library]
        if (index := bisect.bisect_left(idle, length, key=len)) < len(idle):
            pages = idle.pop(index)
        else:
            del idle[-1:]  # the new pages take their place
            pages = self._library.fenced(length)
        weakref.finalize(self, bisect.insort, idle, pages, key=len)
        return pages[-length:]

    def _data(self, memory: Any) -> Any:
        padded = memory[self.inside].reshape(self._padded)
        return padded if self._padded == self._shape else padded[corner(self._shape)]

    @property
    def array(self) -> Any:
        """The tensor as a kernel gets it."""
        typed = self._library.typed(self.bytes.reshape(self._padded), self._layout.dtype)
        return typed if self._padded == self._shape else typed[corner(self._layout.shape)]

    @property
    def data(self) -> Any:
        """The tensor's bytes, along its last axis."""
        return self._data(self.memory)

    def _repeat(self, tile: np.ndarray) -> None:
        uploaded = self._library.empty(tile.size).reshape(tile.shape)
        self._library.upload(uploaded, tile)
        self._library.repeat_into(self.data, uploaded)

    def poison(self, byte: int, image: np.ndarray | None = None) -> None:
        """The buffer, or a host image of its memory."""
        if image is not None:
            self._data(image)[...] = byte
        elif self._padded == self._shape:
            self._library.fill(self.bytes, byte)
        elif self._in_one_copy:
            self.poison(byte, image := np.full(len(self.memory), self._canary, U8))
            self._library.upload(self.memory, image)
        else:
            self._repeat(np.full((1,) * len(self._shape), byte, U8))

    def read(self) -> Tiled:
        """The tensor, on the host. Raises Fault if anything round it was written."""
        if not self._in_one_copy:
            self.check_canaries()
            return fetch(self._library, self.data, self._layout)
        image = self._library.download(self.memory)
        self._check_canaries(host_library, image)
        return fetch(host_library, self._data(image), self._layout)

    def check_unchanged(self) -> None:
        if change := first_difference(self._name, self.content, self.read()):
            raise Fault(f"modified its input: {change}")

    def check_canaries(self) -> None:
        if len(self.bytes) <= _BAND_BYTES:  # one copy is then quicker than one for each band
            self._check_canaries(host_library, self._library.download(self.memory))
        else:
            self._check_canaries(self._library, self.memory)

    def _check_canaries(self, library: Library, memory: Any) -> None:
        after = library.download(memory[self.inside.stop :])
        before = library.download(memory[: self.inside.start])
        for band, outwards, side in (after, 1, "past the end"), (before, -1, "before the start"):
            if not self._is_intact(band):
                farthest = int(np.flatnonzero(band[::outwards] != self._canary)[-1])
                size = self._layout.dtype.itemsize  # a written byte may equal the canary
                reach = (farthest // size + 1) * size
                more = " or more" * (reach == len(band))
                raise Fault(f"wrote {count(reach, 'byte')}{more} {side} of {self._name}")
        if self._padded != self._shape:
            padded = memory[self.inside].reshape(self._padded)
            for axis, size in enumerate(self._shape[1:], 1):
                gaps = padded[(*corner(self._shape[:axis]), slice(size, None))]
                if not self._is_intact(library.download(gaps)):
                    raise Fault(f"wrote into the gaps between the rows of {self._name}")

    def _is_intact(self, canaries: np.ndarray) -> bool:
        return canaries.tobytes() == bytes([self._canary]) * canaries.size
