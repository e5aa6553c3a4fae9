"""Many buffers in one block of memory, so that a device fills and checks them all at once."""

import itertools
from collections.abc import Sequence

import numpy as np

from kernelgate.dtypes import U8
from kernelgate.tiled import Tiled

from .arrays import Library
from .buffers import Buffer, Placement, footprint

_HOST_BYTES = 1 << 21  # of the first buffers, which are filled on the host and uploaded together


class Shelf:
    """Its buffers start out with what they must hold in the end, and a copy remembers that."""

    def __init__(self, library: Library, name: str, contents: Sequence[Tiled], canary: int) -> None:
        self._library = library
        layouts = [content.layout for content in contents]
        ends = list(itertools.accumulate(map(footprint, layouts)))
        places = [slice(*pair) for pair in itertools.pairwise([0, *ends])]
        self._twins = library.empty(2 * ends[-1]).reshape(2, -1)
        memory = self._twins[0]
        self.buffers = [
            Buffer(library, name, layout, Placement(), canary, memory[place])
            for layout, place in zip(layouts, places, strict=True)
        ]
        library.fill(memory, canary)
        image = np.full(max((end for end in ends if end <= _HOST_BYTES), default=0), canary, U8)
        for buffer, content, place in zip(self.buffers, contents, places, strict=True):
            buffer.hold(content, image[place] if place.stop <= len(image) else None)
        library.upload(memory[: len(image)], image)
        self._twins[1] = memory

    def is_as_it_must_be(self) -> bool:
        """In every byte, canaries included."""
        return self._library.repeats(self._twins, (1, self._twins.shape[1]))
