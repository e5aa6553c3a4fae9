"""Many buffers in one block of memory, so that a device fills and checks them all at once.

On a GPU that several processes share, each change from a kernel to a copy waits for a turn. So all
uploads come first here.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from kernelgate.dtypes import U8
from kernelgate.tiled import Tiled

from .arrays import Library
from .arrays import numpy as host_library
from .buffers import ALIGNMENT, Buffer, Placement, footprint, tile_bytes
from .pages import round_up

_HOST_BYTES = 1 << 18  # buffers up to this size are filled on the host, and uploaded together


class Item(NamedTuple):
    name: str
    canary: int
    end: Tiled  # what it must hold after the launch
    start: Tiled | int | None = None  # if it starts otherwise: its content, or a byte of poison


class Shelf:
    """A twin of the block holds what its buffers must hold in the end."""

    def __init__(self, library: Library, items: Sequence[Item]) -> None:
        self._library = library
        order = sorted(range(len(items)), key=lambda i: items[i].end.nbytes)
        ends = list(itertools.accumulate(footprint(items[i].end.layout) for i in order))
        self._twins = library.empty(2 * ends[-1]).reshape(2, -1)
        memory, twin = self._twins
        places = dict(
            zip(order, itertools.starmap(slice, itertools.pairwise([0, *ends])), strict=True)
        )
        self.buffers = [
            Buffer(library, item.name, item.end.layout, Placement(), item.canary, memory[places[i]])
            for i, item in enumerate(items)
        ]
        placed = [(items[i], self.buffers[i], places[i]) for i in order]
        small = [one for one in placed if one[0].end.nbytes <= _HOST_BYTES]
        large, on_host = placed[len(small) :], ends[len(small) - 1] if small else 0

        image = np.empty(on_host, U8)
        for item, buffer, place in small:
            image[place] = item.canary
            buffer.hold(item.end, image[place])
        library.upload(twin[:on_host], image)
        for item, buffer, place in small:
            if isinstance(item.start, Tiled):
                buffer.hold(item.start, image[place])
            elif item.start is not None:
                buffer.poison(item.start, image[place])
        library.upload(memory[:on_host], image)
        if not large:
            return

        contents = [one for item, _, _ in large for one in item[2:] if isinstance(one, Tiled)]
        tiles = dict(zip(map(id, contents), _uploaded(library, contents), strict=True))
        for item, _, place in large:
            library.fill(memory[place], item.canary)
        for item, buffer, _ in large:
            buffer.hold(item.end, uploaded=tiles[id(item.end)])
        library.repeat_into(twin[on_host:], memory[on_host:])
        for item, buffer, _ in large:
            if isinstance(item.start, Tiled):
                buffer.hold(item.start, uploaded=tiles[id(item.start)])
            elif item.start is not None:
                buffer.poison(item.start)

    def is_as_it_must_be(self) -> bool:
        """In every byte, canaries included."""
        return self._library.repeats(self._twins, (1, self._twins.shape[1]))


def _uploaded(library: Library, contents: Sequence[Tiled]) -> list[Any]:
    """The bytes of each one's tile, on the device."""
    tiles = [tile_bytes(content) for content in contents]
    starts = [0, *itertools.accumulate(round_up(tile.size, ALIGNMENT) for tile in tiles)]
    host, block = np.empty(starts[-1], U8), library.empty(starts[-1])
    for tile, start in zip(tiles, starts, strict=False):
        host[start : start + tile.size] = tile.reshape(-1)
    library.upload(block, host)
    return [block[at : at + t.size].reshape(t.shape) for t, at in zip(tiles, starts, strict=False)]


class Copies:
    """Of one buffer and its canaries, for as many launches."""

    def __init__(self, library: Library, original: Buffer, count: int) -> None:
        self._library, self._original = library, original
        self._block = library.empty(count * len(original.memory)).reshape(count, -1)
        library.repeat_into(self._block, original.memory[None])
        self.buffers = [original.lying_in(row, library) for row in self._block]

    def on_host(self) -> list[Buffer]:
        """The buffers as they are now, from one download."""
        rows = self._library.download(self._block)
        return [self._original.lying_in(row, host_library) for row in rows]

    def are_alike(self) -> bool:
        return self._repeats(self._block)

    def have_like_canaries(self) -> bool:
        inside = self._original.inside
        before, after = self._block[:, : inside.start], self._block[:, inside.stop :]
        return self._repeats(before) and self._repeats(after)

    def _repeats(self, rows: Any) -> bool:
        return self._library.repeats(rows, (1, rows.shape[1]))
