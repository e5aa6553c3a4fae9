"""CuPy arrays on a CUDA GPU. CuPy has no fp8 or fp4 arrays, so those are uint8."""

import itertools
import math
from collections.abc import Callable
from functools import cache
from importlib.resources import files
from typing import Any

import numpy as np

from kernelgate.dtypes import U8, label, type_of
from kernelgate.errors import GateError
from kernelgate.tiled import Shape, corner

from ..events import event_stopwatch
from ..pages import GpuPages

_WITHOUT_GPU = "`--impl cpu` runs without one"

try:
    import cupy
except ModuleNotFoundError as error:
    raise GateError(
        f"no GPU: CuPy is not installed (it comes with the extra cuda12 or cuda13); {_WITHOUT_GPU}"
    ) from error

ON_GPU = True
IMMUTABLE = False
OutOfMemory = cupy.cuda.memory.OutOfMemoryError
_MOST_AXES, _SEGMENT = 6, 256  # as in cupy.cu
_WARPS_A_BLOCK, _MOST_BLOCKS = 8, 8192
_STAGED_BYTES = 1 << 20


@cache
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


@cache
def _staging() -> np.ndarray:
    """Two rows of pinned memory, longer than any that is copied."""
    nbytes = _STAGED_BYTES + 2 * _SEGMENT
    return np.frombuffer(cupy.cuda.alloc_pinned_memory(nbytes), U8, nbytes).reshape(2, -1)


def _can_stage(array: cupy.ndarray) -> bool:
    """Not on a side stream, where the guards queue work behind a stall."""
    fits = 0 < array.nbytes <= _STAGED_BYTES and array.nbytes % 2 == 0
    return fits and not cupy.cuda.get_current_stream().ptr


def _stage(array: cupy.ndarray, halves: np.ndarray | int) -> None:
    """On a shared GPU, a memset or a small plain copy waits for the process's turn, as a kernel
    does. A copy of rows with a gap between them goes to a copy engine, which does not."""
    rows, half, runtime = _staging(), array.nbytes // 2, cupy.cuda.runtime
    rows[:, :half] = halves
    source = rows.ctypes.data, rows.strides[0]
    runtime.memcpy2D(array.data.ptr, half, *source, half, 2, runtime.memcpyHostToDevice)


def fill(array: cupy.ndarray, byte: int) -> None:
    if _can_stage(array):
        _stage(array, byte)
    else:
        array.data.memset_async(byte, array.nbytes)


def upload(array: cupy.ndarray, host: np.ndarray) -> None:
    if _can_stage(array):
        _stage(array, host.reshape(2, -1))
    elif host.size:
        array.set(host)


@cache
def _kernel(name: str) -> cupy.RawKernel:
    return cupy.RawKernel(files(__package__).joinpath("cupy.cu").read_text("utf-8"), name)


def _merged(axes: list[tuple[int, int, int, int]]) -> list[tuple[int, int, int, int]]:
    """Axes that follow each other in memory become one, since a warp is slow on a short row."""
    merged = [(*axes[-1][:2], 1, 1)]
    for size, period, stride, tile_stride in reversed(axes[:-1]):
        inner, inner_period, step, tile_step = merged[0]
        is_dense = stride == inner * step and (period == 1 or tile_stride == inner * tile_step)
        if is_dense and inner == inner_period:
            merged[0] = size * inner, period * inner, step, tile_step
        elif size > 1:
            merged.insert(0, (size, period, stride, tile_stride))
    return merged


def _repeat(array: cupy.ndarray, tile: cupy.ndarray, unequal: cupy.ndarray | np.intp) -> None:
    """Launch `repeat` of cupy.cu, with the widest word that the addresses allow."""
    axes = _merged([*zip(array.shape, tile.shape, array.strides, tile.strides, strict=True)])
    size, period, _, _ = axes.pop()
    strides = (stride for axis in axes if axis[0] > 1 for stride in axis[2:])
    common = math.gcd(array.data.ptr, tile.data.ptr, size, period, *strides)
    word = next(word for word in (16, 4, 1) if common % word == 0)
    axes.append((size // word, period // word, word, word))
    pair = [array.data.ptr, tile.data.ptr, word, len(axes), *itertools.chain(*axes)]
    pair += [0] * 4 * (_MOST_AXES - len(axes))
    segments = array.size // size * -(-size // (word * _SEGMENT))
    blocks = min(math.ceil(segments / _WARPS_A_BLOCK), _MOST_BLOCKS)
    arguments = (
        np.array(pair, np.int64).view([("pair", np.int64, len(pair))]),
        np.int64(segments),
        unequal,
    )
    _kernel("repeat")((blocks,), (32 * _WARPS_A_BLOCK,), arguments)


def repeat_into(array: cupy.ndarray, tile: cupy.ndarray) -> None:
    _repeat(array, tile, np.intp(0))


def repeats(bits: cupy.ndarray, tile: Shape) -> bool:
    unequal = cupy.zeros(1, np.int32)
    _repeat(bits, bits[corner(tile)], unequal)
    return not unequal.get()[0]


def download(array: cupy.ndarray) -> np.ndarray:
    if array.flags.c_contiguous:
        return array.get()
    repeat_into(dense := cupy.empty(array.shape, U8), array)
    return dense.get()


def _stand_in(dtype: np.dtype) -> np.dtype:
    return U8 if type_of(dtype).travels_as_bytes else dtype


def typed(data: cupy.ndarray, dtype: np.dtype) -> cupy.ndarray:
    if not data.size:  # it has no strides to view by
        return cupy.empty((*data.shape[:-1], data.shape[-1] // dtype.itemsize), _stand_in(dtype))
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


def pooled_bytes() -> int:
    return cupy.get_default_memory_pool().free_bytes()


def free_bytes() -> int:
    cupy.get_default_memory_pool().free_all_blocks()
    return cupy.cuda.runtime.memGetInfo()[0]


@cache
def side_stream() -> cupy.cuda.Stream:
    return cupy.cuda.Stream(non_blocking=True)


def stall(cycles: int) -> None:
    _kernel("stall")((1,), (1,), (np.int64(cycles),))


def captured(calls: Callable[[], object]) -> Callable[[], None] | None:
    synchronize()  # the side stream does not wait for earlier calls, whose results these may use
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


def stopwatch(calls: Callable[[], None], capture: bool = True) -> tuple[str, Callable[[], float]]:
    return event_stopwatch(
        calls,
        captured(calls) if capture else None,
        event=cupy.cuda.Event,
        elapsed_ms=cupy.cuda.get_elapsed_time,
        stall=stall,
        synchronize=synchronize,
    )
