"""A big tensor held as a small tile that repeats along each axis."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Tiled:
    """Element [i, j, ...] of the whole is tile[i mod rows of tile, j mod columns of tile, ...]."""

    tile: np.ndarray
    shape: Shape

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.tile.itemsize

    @property
    def layout(self) -> "Layout":
        return Layout(self.tile.dtype, self.shape, self.tile.shape)

    @property
    def dtype(self) -> np.dtype:
        return self.tile.dtype

    def copy(self) -> "Tiled":
        return Tiled(self.tile.copy(), self.shape)

    def whole(self) -> np.ndarray:
        if self.shape == self.tile.shape:
            return self.tile
        array = np.empty(self.shape, self.tile.dtype)
        repeat_into(array, self.tile)
        return array


@dataclass(frozen=True)
class Layout:
    """A tensor's type and shape, and the shape of the tile that its values repeat."""

    dtype: np.dtype
    shape: Shape
    tile: Shape

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def corner(shape: Shape) -> tuple[slice, ...]:
    return tuple(map(slice, shape))


def repeat_into(array: Any, tile: Any) -> None:
    """Fill an array of any library with repeats of a tile, doubling what is there."""
    array[corner(tile.shape)] = tile
    if tile.shape == array.shape:
        return
    for axis in reversed(range(tile.ndim)):
        before, filled, size = corner(tile.shape[:axis]), tile.shape[axis], array.shape[axis]
        while filled < size:
            more = min(filled, size - filled)
            array[(*before, slice(filled, filled + more))] = array[(*before, slice(more))]
            filled += more


def repeats(bits: Any, tile: Shape) -> bool:
    """Whether an integer array of any library is its first tile, repeated."""
    for axis, period in enumerate(tile):
        before = corner(tile[:axis])
        if period < bits.shape[axis]:
            later, earlier = bits[(*before, slice(period, None))], bits[(*before, slice(-period))]
            if not (later == earlier).all():
                return False
    return True
