"""How the norms and softmax split their rows among threads, in the terms of rows.cuh."""

from dataclasses import dataclass, replace
from functools import lru_cache

from .gpu import Gpu, ceil_div, next_power_of_two

_PORTABLE_CLUSTER = 8
_WARP = 32
_SMALL_BLOCK = 128
_MEDIUM_BLOCK = 256
_LARGEST_BLOCK = 1024
_MEDIUM_ROW = 1024  # vectors
_WIDE_ELEMENTS = 16
_MOST_REPEATS = 4


@dataclass(frozen=True)
class Split:
    vector: int  # elements in one access
    held: int  # vectors that one thread holds
    lanes: int  # a row's threads in one block
    exchanges: tuple[str, ...] = ("NONE",)  # one for each launch
    blocks: int = 1  # of a row
    rows: int = 1  # of a block

    def share(self, exchange: str) -> str:
        counts = f"{self.vector}, {self.held}, {next_power_of_two(self.lanes)}, {self.rows}"
        return f"Share<{counts}, Exchange::{exchange}>"


def largest_cluster(gpu: Gpu) -> int:
    """A cluster must fit one GPC. A full-sized Hopper has some of 16 multiprocessors or more."""
    if gpu.arch < 90:
        return 1
    return 16 if gpu.arch == 90 and gpu.multiprocessors >= 128 else _PORTABLE_CLUSTER


@lru_cache(maxsize=256)
def split_row(width: int, vector: int, held: int, most_held: int, most_blocks: int) -> Split:
    """What decides the order of a row's sums, and so must not depend on the batch.

    held: the most vectors that a thread should hold of a row that one block takes.
    most_held: the most elements that it should hold of a longer row.
    most_blocks: in a cluster.
    """
    vectors = width // vector

    def threads(each: int) -> int:
        return _WARP * ceil_div(vectors, each * _WARP)

    narrow = 8 if vector == 1 else 2
    if vectors <= narrow * _WARP:
        return Split(vector, narrow, max(next_power_of_two(ceil_div(vectors, narrow)), 4))

    # Up to a warp for each of a multiprocessor's four schedulers, more warps finish a row sooner.
    # Three warps of one vector each would keep too few bytes in flight for many rows.
    fewest = 2 if vectors <= 3 * _WARP else next_power_of_two(ceil_div(vectors, _SMALL_BLOCK))
    medium = 16 if vector == 1 else min(fewest, held)
    if threads(medium) <= max(_MEDIUM_BLOCK, _MEDIUM_ROW // medium):
        return Split(vector, medium, threads(medium))

    wide = max(medium, _WIDE_ELEMENTS // vector)
    if threads(wide) > most_blocks * _LARGEST_BLOCK // 2:  # so that two fit a multiprocessor
        wide = max(medium, most_held // vector)
    exchanges: tuple[str, ...]
    if threads(wide) > most_blocks * _LARGEST_BLOCK:
        blocks, exchanges = ceil_div(threads(wide), _MEDIUM_BLOCK), ("PUBLISH", "COLLECT")
    elif most_blocks == 1:
        blocks, exchanges = 1, ("NONE",)
    else:
        # Small blocks spread a lone row over more multiprocessors. But many rows run slower in
        # clusters past the portable size, unless the blocks would otherwise be large.
        is_long = threads(wide) > _PORTABLE_CLUSTER * _MEDIUM_BLOCK
        most = most_blocks if is_long else _PORTABLE_CLUSTER
        blocks, exchanges = min(ceil_div(threads(wide), _SMALL_BLOCK), most), ("CLUSTER",)
    return Split(vector, wide, threads(wide * blocks), exchanges, blocks)


@lru_cache(maxsize=1024)
def split_batch(split: Split, rows: int, is_in_place: bool, multiprocessors: int) -> Split:
    """Fits the blocks to the number of rows, which changes no bit of the results."""
    if split.blocks > 1:
        return split
    if split.lanes <= _WARP:
        return replace(split, rows=_SMALL_BLOCK // split.lanes)
    # A GPU starts only about one block a nanosecond, which many short rows would wait for.
    if split.held * split.lanes <= _SMALL_BLOCK and 2 * rows > multiprocessors:
        return replace(split, rows=2)
    # A lone row waits for one multiprocessor's path to memory. Several can share the weights and y.
    repeats = min(multiprocessors // (2 * rows), _MOST_REPEATS)
    if repeats > 1 and split.held > 1 and not is_in_place:
        return replace(split, exchanges=("REPEAT",), blocks=1 << repeats.bit_length() - 1)
    return split


def scratch_bytes(rows: int, width: int) -> int:
    """Twelve for each block of a row that takes two launches; each has 4,096 elements or more."""
    return 8 * max(rows * (width // 2048), 1)
