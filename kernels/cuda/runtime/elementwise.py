"""The plan of the kernels that are built on elementwise.cuh."""

from .gpu import Gpu, ceil_div

THREADS = 256
_WIDEST_BYTES = 16
_MOST_THREADS = {2: 512, 4: 2048}  # on each multiprocessor, by the elements that each takes


def vector_for(size: int, itemsize: int, gpu: Gpu) -> int:
    """The elements of a thread. A small array is done sooner by more threads with less to do, and a
    large one needs wide accesses to keep enough bytes in flight."""
    for vector, most in _MOST_THREADS.items():
        if size <= vector * most * gpu.multiprocessors:
            return vector
    return _WIDEST_BYTES // itemsize


def grid_for(size: int, vector: int) -> int:
    return ceil_div(size, vector * THREADS)
