"""Cuts an axis's sizes into the ranges that a kernel may treat differently."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence

from kernelgate.space import Dimension

_EACH_TO = 16
_FEW_FROM = 1 << 15  # such sizes are dear, and kernels seldom tell them apart
LARGEST = (1 << 20) + 1


def alignment(size: int) -> int:
    """The largest power of two that divides it."""
    return size & -size


def ranges_of(dimension: Dimension) -> list[Sequence[int]]:
    """The smallest first. Each octave has its ends, each alignment, and the sizes of models."""
    allowed = dimension.sizes or range(0)
    popular = sorted(size for size in dimension.popular if size in allowed)
    inside = (
        sizes[bisect_left(sizes, allowed.start) : bisect_left(sizes, allowed.stop)]
        for sizes in _ranges(allowed.step, popular)
    )
    distinct = dict.fromkeys(tuple(sizes) if len(sizes) == 1 else sizes for sizes in inside)
    return sorted(filter(None, distinct), key=lambda sizes: sizes[0])


def _ranges(step: int, popular: Sequence[int]) -> Iterator[Sequence[int]]:
    yield from ((n * step,) for n in range(1, _EACH_TO + 1))
    low = _EACH_TO * step
    while low < LARGEST:
        yield from ((low,), (low + step,), (2 * low - step,) * (2 * low < LARGEST))
        if 2 * low < LARGEST:
            for factor in (1, 8, 256) if low >= _FEW_FROM else (1, 2, 4, 8, 16, 32, 64, 128, 256):
                unit = factor * step
                yield range(low + unit, 2 * low, unit if factor == 256 else 2 * unit)
            yield tuple(size for size in popular if low < size < 2 * low)
        low *= 2
