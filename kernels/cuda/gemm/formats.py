"""What the host knows of each decoder in formats.cuh, and of its chunk in chunks.cuh."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

BLOCK = 128
_BYTES = {"float": 4, "Half": 2, "BFloat16": 2, "E4m3": 1, "FastE4m3": 1, "Int8": 1}


@dataclass(frozen=True)
class Layout:
    """A kind of chunk."""

    name: str
    size: int
    decoder: str  # to be completed with x's type
    group: int = 0  # the values under one scale; 0 for plain rows


ROWS = Layout("RowsChunk", BLOCK * 128, "Plain<{}>")
E4M3_WEIGHTS = Layout("E4m3Chunk", BLOCK * (128 + 4), "E4m3Weights<{}>", 128)
FP4 = {
    name: Layout(f"Fp4Chunk<{group}>", BLOCK * (64 + 128 // group), f"Fp4<{{}}, {group}>", group)
    for name, group in (("nvfp4", 16), ("mxfp4", 32))
}


def int4_layout(scale_type: str, group: int) -> Layout:
    size = BLOCK * (64 + 128 // group * (_BYTES[scale_type] + 1))
    return Layout(f"Int4Chunk<{scale_type}, {group}>", size, f"Int4<{{}}, {group}>", group)


@dataclass(frozen=True)
class Format:
    layout: Layout
    x_type: str
    has_block_scales: bool = False  # of 8-bit activations

    @property
    def name(self) -> str:
        return self.layout.decoder.format(self.x_type)

    @property
    def is_packed(self) -> bool:
        return self.layout != ROWS

    @property
    def x_itemsize(self) -> int:
        return _BYTES[self.x_type]

    @property
    def x_bytes(self) -> int:
        """Of one token, in one chunk."""
        return 128 * self.x_itemsize if self.is_packed else 128

    @property
    def unit(self) -> float:
        return 128.0 if self.layout == FP4["nvfp4"] else 1.0


@dataclass(frozen=True)
class Order:
    """Where the values of K go so that each run of places lies in one group. -1 is padding."""

    run: int
    columns: NDArray[np.int32]  # for each place, its k
    groups: NDArray[np.int32]  # for each run

    def keeps(self, depth: int) -> bool:
        return np.array_equal(self.columns[:depth], np.arange(depth))


def order_by_group(group_of_k: NDArray[np.integer]) -> Order:
    """Runs of 128 are quicker, so they are taken unless those of 32 make fewer chunks."""
    groups, counts = np.unique(group_of_k, return_counts=True)

    def in_runs(run: int) -> Order:
        runs = -(-counts // run)
        places = -(-runs.sum() * run // 128) * 128
        order = Order(run, np.full(places, -1, np.int32), np.full(places // run, -1, np.int32))
        padding = runs * run - counts
        shifts = np.repeat(np.cumsum(padding) - padding, counts)
        order.columns[np.arange(len(shifts)) + shifts] = np.argsort(group_of_k, kind="stable")
        order.groups[: runs.sum()] = np.repeat(groups, runs)
        return order

    return min(in_runs(128), in_runs(32), key=lambda order: len(order.columns))
