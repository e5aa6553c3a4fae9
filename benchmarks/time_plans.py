"""Times the rival plans of a shape for fit_plans.py, each as a call after an unrelated kernel."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import cupy
import ml_dtypes
import numpy as np

from kernelgate.kernels.cuda.act import act as cuda_act
from kernelgate.kernels.cuda.gemm import gemm as cuda_gemm
from kernelgate.kernels.cuda.gemm.formats import Format
from kernelgate.kernels.cuda.gemm.product import Epilogue
from kernelgate.kernels.cuda.gemm.weights import Weights
from kernelgate.kernels.cuda.matvec import matvec as cuda_matvec
from kernelgate.kernels.cuda.matvec.plan import FORMATS

Call = Callable[[Any], None]  # takes a plan, and the next copy of the weights

_BF16 = ml_dtypes.bfloat16
_REPEATS, _REPLAYS, _BARE_STAMPS = 3, 2, 8
_POOL_BYTES = 1 << 30
_stream = cupy.cuda.Stream(non_blocking=True)
_stream.use()
_scratch = cupy.empty(400 << 20, np.uint8)
_stamp = cupy.RawKernel(
    """extern "C" __global__ void stamp(unsigned long long* times, int i) {
      asm volatile("mov.u64 %0, %globaltimer;" : "=l"(times[i]));
      for (long long start = clock64(); clock64() - start < 2000;) {}
    }""",
    "stamp",
)
_evict = cupy.RawKernel(  # reads 128 MiB, so that a replay finds no weights in the cache
    """extern "C" __global__ void evict(const int* words, int* sink) {
      for (int i = blockIdx.x * 256 + threadIdx.x; i < 1 << 25; i += 1 << 18)
        if (words[i] == -1) *sink = 0;
    }""",
    "evict",
)


@cache
def _noise(dtype: Any) -> cupy.ndarray:
    """Normal numbers, or bytes that are small and finite in any type."""
    rng, count = np.random.default_rng(0), 1 << 23
    if dtype is np.uint8:
        return cupy.asarray(rng.integers(0, 256, count, np.uint8) & 0xBB)
    return cupy.asarray(rng.standard_normal(count, np.float32).astype(dtype).view(np.uint8))


def _random(shape: tuple[int, ...], dtype: Any = np.uint8) -> cupy.ndarray:
    array, noise = cupy.empty(shape, dtype), _noise(dtype)
    for start in range(0, array.nbytes, noise.nbytes):
        size = min(noise.nbytes, array.nbytes - start)
        (array.data + start).copy_from_device_async(noise.data, size, _stream)
    return array


_pool = SimpleNamespace(bytes=_random((_POOL_BYTES,)), end=0)


def _rotating(shape: tuple[int, ...], dtype: Any = np.uint8) -> Iterator[cupy.ndarray]:
    """Weights, each where the last ended in a pool that is much larger than the cache."""
    size = -(-math.prod(shape) * np.dtype(dtype).itemsize // 1024) * 1024
    while True:
        start = _pool.end if _pool.end + size <= _POOL_BYTES else 0
        _pool.end = start + size
        yield cupy.ndarray(shape, dtype, _pool.bytes.data + start)


def matvec(qtype: str, rows: int, cols: int, n: int) -> Call:
    form = FORMATS[qtype]
    w = _rotating((cols // form.chunk, rows, form.chunk_bytes))
    x, y = _random((n, cols), np.float32), _random((n, rows), np.float32)

    def call(plan: Any) -> None:
        with patch.object(cuda_matvec, "choose_plan", lambda *_: plan):
            cuda_matvec.matvec(next(w), x, y, _scratch, qtype=qtype)

    return call


def gemm(name: str, m: int, n: int, k: int, form: Format) -> Call:
    chunks, has_scales = k * form.x_itemsize // form.x_bytes, form.x_itemsize == 1
    w, y = _rotating((1, n // 128, chunks, form.layout.size)), _random((m, n), _BF16)
    x = _random((m, k), np.uint8 if has_scales else _BF16)
    scales = _random((max(m, n), chunks), np.float32)
    granularity = "block" if form.has_block_scales else "row"
    epilogue = Epilogue(None, scales, scales, granularity) if has_scales else Epilogue()

    def call(plan: Any) -> None:
        with patch.object(cuda_gemm, "choose", lambda *_: plan):
            cuda_gemm._run(x, Weights(form.layout, next(w), n), y, _scratch, epilogue)

    return call


def act(bits: int, rows: int, ic: int, oc: int) -> Call:
    code = _rotating((ic // 16, oc // 16, 16 * bits), np.int16)
    x, y, scales = _random((rows, ic), _BF16), _random((rows, oc), _BF16), _random((4 * (ic + oc),))

    def call(plan: Any) -> None:
        with patch.object(cuda_act, "choose", lambda *_: plan):
            cuda_act.act(x, next(code), *[scales] * 4, y, _scratch, bits=bits, codebook="mul1")

    return call


class Race:
    """One graph of every plan. The unrelated kernel between two calls notes the time."""

    def __init__(self, call: Call, plans: Sequence[Any]) -> None:
        self._call = call  # the graph needs its tensors
        self._times = cupy.empty(_BARE_STAMPS + _REPEATS * len(plans), np.int64)
        for plan in plans:  # compiles, which a capture forbids
            call(plan)
        _stamp.compile()
        _stream.begin_capture()
        for i in range(len(self._times)):
            if i >= _BARE_STAMPS:
                call(plans[(i - _BARE_STAMPS) // _REPEATS])
            _stamp((1,), (1,), (self._times, np.int32(i)))
        self._graph = _stream.end_capture()
        self._graph.upload(_stream)

    def microseconds(self) -> list[float]:
        samples = []
        for _ in range(_REPLAYS):
            _evict((1024,), (256,), (_pool.bytes, _scratch))
            self._graph.launch(_stream)
            bare, calls = np.split(np.diff(self._times.get(_stream)) / 1e3, [_BARE_STAMPS - 1])
            samples.append(calls.reshape(-1, _REPEATS) - np.median(bare))
        return np.median(np.hstack(samples), axis=1).round(2).tolist()
