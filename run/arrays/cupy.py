"""CuPy arrays on a CUDA GPU. CuPy has no fp8 arrays, so those are uint8."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from kernelgate.dtypes import E4M3, U8, label
from kernelgate.errors import GateError
from kernelgate.run.fences import GpuPages
from kernelgate.tiled import Shape

_WITHOUT_GPU = "`--impl cpu` runs without one"

try:
    import cupy
except ModuleNotFoundError as error:
    raise GateError(
        f"no GPU: CuPy is not installed (it comes with the extra cuda12 or cuda13); {_WITHOUT_GPU}"
    ) from error

ON_GPU = True
OutOfMemory = cupy.cuda.memory.OutOfMemoryError
_STALL = """
extern "C" __global__ void stall(long long cycles) {
  for (long long start = clock64(); clock64() - start < cycles;) {}
}"""


def device() -> str:
    try:
        gpu = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.runtime.getDevice())
    except RuntimeError as error:
        raise GateError(f"no GPU: {error}; {_WITHOUT_GPU}") from error
    major, minor = divmod(cupy.cuda.runtime.driverGetVersion() // 10, 100)
    name = f"{gpu['name'].decode()} (sm_{gpu['major']}{gpu['minor']})"
    return f"{name}, CUDA driver {major}.{minor}, CuPy {cupy.__version__}"


def empty(nbytes: int) -> cupy.ndarray:
    return cupy.empty(nbytes, U8)


def fenced(nbytes: int) -> cupy.ndarray:
    return cupy.asarray(GpuPages(nbytes))


def fill(array: cupy.ndarray, byte: int) -> None:
    array.data.memset_async(byte, array.nbytes)


def upload(array: cupy.ndarray, host: np.ndarray) -> None:
    array.set(host)


def download(array: cupy.ndarray) -> np.ndarray:
    return array.get()


def _stand_in(dtype: np.dtype) -> np.dtype:
    return U8 if dtype == E4M3 else dtype


def typed(data: cupy.ndarray, dtype: np.dtype) -> cupy.ndarray:
    return data.view(_stand_in(dtype))


def untyped(array: cupy.ndarray) -> cupy.ndarray:
    return cupy.ascontiguousarray(array).view(U8)


def form(array: Any, want: np.dtype) -> tuple[str, Shape] | None:
    if not isinstance(array, cupy.ndarray):
        return None
    return label(want if array.dtype == _stand_in(want) else array.dtype), array.shape


def synchronize() -> None:
    cupy.cuda.runtime.deviceSynchronize()


def cache_bytes() -> int:
    return cupy.cuda.Device().attributes["L2CacheSize"]


def free_bytes() -> int:
    cupy.get_default_memory_pool().free_all_blocks()
    return cupy.cuda.runtime.memGetInfo()[0]


@cache
def side_stream() -> cupy.cuda.Stream:
    return cupy.cuda.Stream(non_blocking=True)


@cache
def _stall() -> cupy.RawKernel:
    return cupy.RawKernel(_STALL, "stall")


def stall(cycles: int) -> None:
    _stall()((1,), (1,), (np.int64(cycles),))


def captured(calls: Callable[[], object]) -> Callable[[], None] | None:
    with side_stream() as stream:
        calls()  # fills this stream's memory pool, which cannot grow during a capture
        synchronize()
        stream.begin_capture()
        try:
            try:
                calls()
            finally:
                graph = stream.end_capture()
        except RuntimeError:
            return None
    return graph.launch


def stopwatch(calls: Callable[[], None]) -> tuple[str, Callable[[], float]]:
    start, end = cupy.cuda.Event(), cupy.cuda.Event()
    graph = captured(calls)
    method, replay = ("graph replay", graph) if graph else ("events", calls)

    def seconds() -> float:
        with side_stream():
            replay()  # keeps the GPU busy, so that the next launch's latency is not timed
            start.record()
            replay()
            end.record()
        synchronize()
        return cupy.cuda.get_elapsed_time(start, end) / 1e3

    return method, seconds
