"""RMSNorm and softmax. rows.cuh describes how a row is split among threads."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import cupy
import numpy as np

import kernelgate
from kernelgate.kernels.cuda.launch import ceil_div, gpu, launch

_TYPES = {"float32": "float", "float16": "Half", "bfloat16": "BFloat16"}
_VECTOR_BYTES = 16
_PARTIAL_BYTES = 8
_WARP = 32
_FEWEST_LANES = 2  # a whole 32-byte sector for each access
_NARROW_BLOCK = 128  # the threads of a block that holds several rows
_WIDE_BLOCK = 512  # past this a row is spread over blocks, so that several fit a multiprocessor
_SPREAD_BLOCK = 256
_LARGEST_BLOCK = 1024
_LARGEST_CLUSTER = 8


class _Exchange(IntEnum):
    NONE = 0
    CLUSTER = 1
    PUBLISH = 2
    COLLECT = 3


@dataclass(frozen=True)
class _Plan:
    vector: int  # elements in one access
    held: int  # vectors that one thread holds
    lanes: int  # a row's threads in one block
    blocks: int  # a row's blocks
    exchanges: tuple[_Exchange, ...]  # one for each launch


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def _plan(x: cupy.ndarray, vectors_held: int, scalars_held: int) -> _Plan:
    """Rows that do not all start on a vector's boundary are read an element at a time."""
    width, vector, held = x.shape[1], _VECTOR_BYTES // x.itemsize, vectors_held
    if width % vector:
        vector, held = 1, scalars_held
    threads = ceil_div(width, vector * held)
    if threads <= _WARP:
        return _Plan(vector, held, max(_power_of_two(threads), _FEWEST_LANES), 1, (_Exchange.NONE,))

    has_clusters = gpu().arch >= 90
    blocks = ceil_div(threads, _SPREAD_BLOCK)
    exchanges: tuple[_Exchange, ...] = (_Exchange.PUBLISH, _Exchange.COLLECT)
    if threads <= (_WIDE_BLOCK if has_clusters else _LARGEST_BLOCK):
        blocks, exchanges = 1, (_Exchange.NONE,)
    elif has_clusters and threads <= _LARGEST_CLUSTER * _LARGEST_BLOCK:
        blocks, exchanges = min(_power_of_two(blocks), _LARGEST_CLUSTER), (_Exchange.CLUSTER,)
    return _Plan(vector, held, _WARP * ceil_div(threads, _WARP * blocks), blocks, exchanges)


def _scratch_bytes(x: cupy.ndarray, plan: _Plan) -> int:
    return _PARTIAL_BYTES * (len(x) * plan.blocks if _Exchange.PUBLISH in plan.exchanges else 1)


def _launch(op: str, plan: _Plan, scratch: cupy.ndarray, x: cupy.ndarray, *arguments: Any) -> None:
    name = f"{op}<{_TYPES[x.dtype.name]}, {plan.vector}, {plan.held}>"
    threads = _NARROW_BLOCK if plan.lanes <= _WARP else plan.lanes
    grid = ceil_div(len(x), threads // plan.lanes), plan.blocks
    for exchange in plan.exchanges:
        split = np.void(np.array([*x.shape, plan.lanes, exchange], np.int32).tobytes())
        cluster = (1, plan.blocks, 1) if exchange == _Exchange.CLUSTER else None
        launch(
            f"{op}.cu", name, grid, threads, split, scratch, x, *arguments,
            cluster=cluster, overlap=True,
        )  # fmt: skip


def _rmsnorm_plan(x: cupy.ndarray) -> _Plan:
    return _plan(x, vectors_held=4, scalars_held=16)  # and as many weights


def _softmax_plan(x: cupy.ndarray) -> _Plan:
    return _plan(x, vectors_held=2 * x.itemsize, scalars_held=32)  # 32 floats either way


@kernelgate.kernel(
    "rmsnorm",
    arrays="cupy",
    batch_invariant=True,
    scratch=lambda x: _scratch_bytes(x, _rmsnorm_plan(x)),
)
def rmsnorm(
    x: cupy.ndarray,
    weight: cupy.ndarray,
    y: cupy.ndarray,
    scratch: cupy.ndarray,
    residual: cupy.ndarray | None = None,
    residual_out: cupy.ndarray | None = None,
    *,
    eps: float,
    weight_offset: float = 0.0,
) -> None:
    arguments = residual, weight, y, residual_out, float(eps), float(weight_offset)
    _launch("rmsnorm", _rmsnorm_plan(x), scratch, x, *arguments)


@kernelgate.kernel(
    "softmax",
    arrays="cupy",
    batch_invariant=True,
    scratch=lambda x: _scratch_bytes(x, _softmax_plan(x)),
)
def softmax(x: cupy.ndarray, y: cupy.ndarray, scratch: cupy.ndarray, *, scale: float = 1.0) -> None:
    _launch("softmax", _softmax_plan(x), scratch, x, y, float(scale))
