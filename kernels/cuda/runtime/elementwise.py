"""The grid of the kernels that are built on elementwise.cuh."""

from .gpu import Gpu, ceil_div

_FEW_THREADS = 1024  # on each multiprocessor


def grid_and_block(threads: int, gpu: Gpu) -> tuple[int, int]:
    """Small blocks spread a small array over more multiprocessors. But a GPU starts only about one
    block a nanosecond, which a large array would wait for."""
    block = 128 if threads <= _FEW_THREADS * gpu.multiprocessors else 256
    return ceil_div(threads, block), block
