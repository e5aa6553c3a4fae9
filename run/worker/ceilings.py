"""Measures what bounds any kernel on a device: a copy, an empty launch, and a matrix product."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from kernelgate.dtypes import DTYPES
from kernelgate.errors import Unsupported
from kernelgate.tiled import Tiled

from ..protocol import Outcome, TimeDevice, Timing
from .arrays import Library, on_gpu, open_library
from .arrays import numpy as host_library
from .buffers import Buffer, Placement
from .events import finished
from .stopwatches import Series, Stopwatches

_SAMPLES = 5
_GPU_SIZES, _HOST_SIZE = {8: 8192, 16: 8192, 32: 4096}, 512  # of a product, by its operands' bits
_TILE = 251, 256


def time_device(arrays: str, request: TimeDevice) -> Outcome:
    library = open_library(arrays)
    try:
        if request.work == "product":
            return Outcome(timing=_product(arrays, library, request.bits))
        return Outcome(timing=_copy(library) if request.work == "copy" else _empty(library))
    except Exception as error:  # the device's limits are a remark, and no kernel's verdict
        return Outcome("skip", [str(error)])


def _copy(library: Library) -> Timing:
    """By the wall clock: inside a graph, a driver may copy by other and slower means."""
    if library.IMMUTABLE:
        raise Unsupported("its buffers are not on its device")
    cache_fills, times = (16, 8) if library.ON_GPU else (4, 1)
    source, target = (library.empty(cache_fills * library.cache_bytes()) for _ in range(2))
    library.fill(source, 1)

    def copies() -> None:
        for _ in range(times):
            target[:] = source

    method, stopwatch = host_library.stopwatch(finished(copies, library.synchronize))
    return Timing(method, [seconds / times for seconds in _sampled(stopwatch)], 2 * len(source))


def _empty(library: Library) -> Timing:
    """A kernel that does nothing, timed as any other."""
    stopwatches = Stopwatches(library, [partial(on_gpu(library).stall, 0)])
    return Timing(stopwatches.method, [stopwatches.sample()[0] for _ in range(_SAMPLES)], 0)


def _product(arrays: str, library: Library, bits: int) -> Timing:
    """On random values, since zeros draw less power and so run faster."""
    is_torch, size = arrays == "torch", _GPU_SIZES[bits] if library.ON_GPU else _HOST_SIZE
    if (bits < 32 and not library.ON_GPU) or (bits == 8 and not is_torch):
        raise Unsupported("the library has no fast product of this type")
    dtype = DTYPES[{8: "e4m3", 16: "bf16" if is_torch else "f16", 32: "f32"}[bits]]
    tile = np.random.default_rng(0).standard_normal(_TILE, np.float32).astype(dtype)
    a, b = (
        Buffer.holding(library, name, Tiled(tile, (size, size)), Placement()).array for name in "ab"
    )
    multiply = _fp8_product(a, b) if bits == 8 else lambda: a @ (b.T if is_torch else b)
    # CuPy refuses to capture cuBLAS.
    series = Series(library, [multiply], capture=is_torch)
    return Timing(series.method, _sampled(series.seconds), 0, flops=2 * size**3)


def _fp8_product(a: Any, b: Any) -> Callable[[], object]:
    import torch

    one = torch.ones((), device=a.device)
    return lambda: torch._scaled_mm(a, b.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=True)


def _sampled(stopwatch: Callable[[], float]) -> list[float]:
    stopwatch()
    return [stopwatch() for _ in range(_SAMPLES)]
