"""How the norms and softmax split a row among threads, in the terms of rows.cuh."""

from dataclasses import dataclass
from functools import lru_cache
from math import ceil

from .gpu import Gpu

_PORTABLE_CLUSTER = 8
_WARP = 32
_SMALL_BLOCK = 128
_MEDIUM_BLOCK = 256
_LARGEST_BLOCK = 1024
_MEDIUM_ROW = 1024  # vectors


@dataclass(frozen=True)
class Share:
    vector: int  # elements in one access
    held: int  # vectors that one thread holds
    group: int = _WARP  # threads that take a stretch of the row in turns

    def threads(self, width: int) -> int:
        return self.group * ceil(width / (self.vector * self.held * self.group))


@dataclass(frozen=True)
class Split:
    share: Share
    exchanges: tuple[str, ...]  # one for each launch
    lanes: int  # a row's threads in one block
    blocks: int = 1  # a row's blocks

    @property
    def block_threads(self) -> int:
        return _SMALL_BLOCK if self.lanes <= _WARP else self.lanes


def largest_cluster(gpu: Gpu) -> int:
    """A cluster must fit one GPC. A full-sized Hopper has some of 16 multiprocessors or more."""
    if gpu.arch < 90:
        return 1
    return 16 if gpu.arch == 90 and gpu.multiprocessors >= 128 else _PORTABLE_CLUSTER


@lru_cache(maxsize=256)
def split_row(width: int, vector: int, held: int, most_held: int, most_blocks: int) -> Split:
    """held: the vectors that a thread should hold of a row that one block takes.
    most_held: the elements that it should hold of a longer row.
    most_blocks: in a cluster."""
    narrow = Share(1, 8, 8) if vector == 1 else Share(vector, 2, 4)
    if (threads := narrow.threads(width)) <= _WARP:
        return Split(narrow, ("NONE",), 1 << (threads - 1).bit_length())

    medium = Share(1, 16) if vector == 1 else Share(vector, held)
    if (threads := medium.threads(width)) <= max(_MEDIUM_BLOCK, _MEDIUM_ROW // medium.held):
        return Split(medium, ("NONE" if threads == _WARP else "BLOCK",), threads)

    wide = Share(vector, max(medium.held, most_held // vector))
    threads = wide.threads(width)
    exchanges: tuple[str, ...]
    if threads > most_blocks * _LARGEST_BLOCK:
        blocks, exchanges = ceil(threads / _MEDIUM_BLOCK), ("PUBLISH", "COLLECT")
    elif most_blocks == 1:
        blocks, exchanges = 1, ("BLOCK",)
    else:
        # Small blocks spread a lone row over more multiprocessors. But many rows run slower in
        # clusters past the portable size, unless the blocks would otherwise be large.
        most = most_blocks if threads > _PORTABLE_CLUSTER * _MEDIUM_BLOCK else _PORTABLE_CLUSTER
        blocks, exchanges = min(ceil(threads / _SMALL_BLOCK), most), ("CLUSTER",)
    return Split(wide, exchanges, _WARP * ceil(threads / (_WARP * blocks)), blocks)


def scratch_bytes(rows: int, width: int) -> int:
    """Twelve for each block of a row that takes two launches; each has 4,096 elements or more."""
    return 8 * max(rows * (width // 2048), 1)
