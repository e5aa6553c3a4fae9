"""Deals the tiles of a product out to workers, as include/schedule.cuh describes."""

from collections.abc import Iterator

from .gpu import Gpu, ceil_div

Deal = tuple[int, int, int, int]  # workers, whole tiles, split tiles and share


def deals(most_workers: int, tiles: int, chunks: int) -> Iterator[Deal]:
    """One without a split, and one with if that helps."""
    yield min(most_workers, tiles), tiles, 0, 0
    split = tiles % most_workers
    share = ceil_div(split * chunks, most_workers)
    if 0 < share < chunks:
        workers = most_workers if tiles > most_workers else ceil_div(split * chunks, share)
        yield workers, tiles - split, split, share


def usable_in_clusters(gpu: Gpu, size: int) -> float:
    """A cluster must fit in one group of multiprocessors, so large ones cannot use them all."""
    return gpu.multiprocessors * (1 if size <= 2 else 0.75)


def excluding_more(gpu: Gpu, resident: int) -> int:
    """Shared memory that keeps any block beyond `resident` off a multiprocessor.

    A kernel that starts early would otherwise bunch up on the first ones to fall free.
    """
    reserved = 1024  # by the driver, for each block
    return (gpu.shared_bytes + reserved) // (resident + 1) - reserved + 128
