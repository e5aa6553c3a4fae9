"""Tensors in a kernel's own library, with a canary band on each side."""

from typing import Any

import numpy as np

from kernelgate.dtypes import U8
from kernelgate.run.arrays import Library
from kernelgate.terminal import count
from kernelgate.tiled import Layout, Shape, Tiled, corner, repeat_into, repeats

NAN_POISON = 0xFF  # NaN in every float type
FINITE_POISON = 0x7B  # large but finite in every float type, because fmaxf hides NaN
_BAND_BYTES = 4096


def _in_bytes(shape: Shape, dtype: np.dtype) -> Shape:
    return (*shape[:-1], shape[-1] * dtype.itemsize)


def fetch(library: Library, data: Any, layout: Layout) -> Tiled:
    """Copy bytes to the host: only the first tile, if the rest repeats it."""
    tile = _in_bytes(layout.tile, layout.dtype)
    stored = data[corner(tile)] if repeats(data, tile) else data
    return Tiled(library.download(stored).view(layout.dtype), layout.shape)


class Buffer:
    def __init__(self, library: Library, layout: Layout) -> None:
        self._library, self.layout = library, layout
        self._memory = library.empty(layout.nbytes + 2 * _BAND_BYTES)
        inside = self._memory[_BAND_BYTES:-_BAND_BYTES]
        self._data = inside.reshape(_in_bytes(layout.shape, layout.dtype))
        self.array = library.typed(self._data, layout.dtype)

    @classmethod
    def holding(cls, library: Library, tiled: Tiled) -> "Buffer":
        """An input. Its bands are NaN, so that a stray read spoils the result."""
        buffer = cls(library, Layout(tiled.tile.dtype, tiled.shape, tiled.tile.shape))
        buffer.poison(NAN_POISON)
        repeat_into(buffer._data, library.upload(np.ascontiguousarray(tiled.tile).view(U8)))
        return buffer

    def poison(self, byte: int) -> None:
        self._memory[:] = self._canary = byte

    def fetch(self) -> Tiled:
        return fetch(self._library, self._data, self.layout)

    def overrun(self, name: str) -> str | None:
        """What was written outside the tensor since it was poisoned."""
        before = self._library.download(self._memory[:_BAND_BYTES])[::-1]
        after = self._library.download(self._memory[-_BAND_BYTES:])
        for band, side in (after, "past the end"), (before, "before the start"):
            if (touched := np.flatnonzero(band != self._canary)).size:
                size = self.layout.dtype.itemsize  # a written byte may equal the canary
                reach = (int(touched[-1]) // size + 1) * size
                more = " or more" * (reach == _BAND_BYTES)
                return f"wrote {count(reach, 'byte')}{more} {side} of {name}"
        return None
