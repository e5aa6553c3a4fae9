"""CuPy arrays on a CUDA GPU. CuPy has no fp8 arrays, so those are uint8."""

from collections.abc import Callable
from typing import Any

import numpy as np

from kernelgate.dtypes import E4M3, U8, label
from kernelgate.errors import GateError
from kernelgate.tiled import Shape

_WITHOUT_GPU = "`--impl cpu` runs without one"

try:
    import cupy
except ModuleNotFoundError as error:
    raise GateError(
        f"no GPU: CuPy is not installed (it comes with the extra cuda12 or cuda13); {_WITHOUT_GPU}"
    ) from error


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


def upload(host: np.ndarray) -> cupy.ndarray:
    array = cupy.empty(host.shape, U8)
    array.set(host)
    return array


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


def stopwatch(calls: Callable[[], None]) -> tuple[str, Callable[[], float]]:
    stream = cupy.cuda.Stream(non_blocking=True)
    start, end = cupy.cuda.Event(), cupy.cuda.Event()
    with stream:
        calls()  # fills this stream's memory pool, which cannot grow during a capture
        synchronize()
        graph = _captured(stream, calls)
    method, replay = ("graph replay", graph.launch) if graph else ("events", calls)

    def seconds() -> float:
        with stream:
            replay()  # keeps the GPU busy, so that the next launch's latency is not timed
            start.record()
            replay()
            end.record()
        synchronize()
        return cupy.cuda.get_elapsed_time(start, end) / 1e3

    return method, seconds


def _captured(stream: cupy.cuda.Stream, calls: Callable[[], None]) -> cupy.cuda.Graph | None:
    """None if the calls do something that a graph cannot hold, such as reading a result back."""
    stream.begin_capture()
    try:
        try:
            calls()
        finally:
            graph = stream.end_capture()
    except RuntimeError:
        return None
    return graph
