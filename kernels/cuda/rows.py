"""RMSNorm and softmax. rows.cuh describes how a row is split among threads."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

import cupy
import numpy as np

import kernelgate
from kernelgate.kernels.cuda.launch import ceil_div, gpu, launch
from kernelgate.kernels.cuda.type_names import TYPE_NAMES

_VECTOR_BYTES = 16
_WARP = 32
_SMALL_BLOCK = 128
_MEDIUM_BLOCK = 256
_LARGEST_BLOCK = 1024
_LARGEST_CLUSTER = 8


class _Exchange(IntEnum):
    NONE = 0
    CLUSTER = 1
    PUBLISH = 2
    COLLECT = 3


@dataclass(frozen=True)
class _Share:
    vector: int  # elements in one access
    held: int  # vectors that one thread holds
    group: int  # threads that take a stretch of the row in turns

    def threads(self, width: int) -> int:
        return self.group * ceil_div(width, self.vector * self.held * self.group)


@dataclass(frozen=True)
class _Split:
    lanes: int  # a row's threads in one block
    blocks: int = 1  # a row's blocks
    exchanges: tuple[_Exchange, ...] = (_Exchange.NONE,)  # one for each launch


def _share(tensors: Sequence[cupy.ndarray], vectors_held: int, scalars_held: int) -> _Share:
    """Vectors if every row starts and ends on one. In a narrow row, a thread holds less."""
    width, size = tensors[0].shape[1], tensors[0].itemsize
    edges = [width * size, *(t.data.ptr | _pitch(t) * size for t in tensors)]
    if any(edge % _VECTOR_BYTES for edge in edges):
        return _Share(1, 8, 8) if width <= 8 * _WARP else _Share(1, scalars_held, _WARP)
    vector = _VECTOR_BYTES // size
    return _Share(vector, 2, 4) if width <= 2 * vector * _WARP else _Share(vector, vectors_held, 16)


def _split(threads: int) -> _Split:
    if threads <= _WARP:
        return _Split(1 << (threads - 1).bit_length())
    # A cluster's small blocks are quicker than one large block, for one row and for many.
    has_clusters = gpu().arch >= 90
    exchanges: tuple[_Exchange, ...]
    if threads <= (_MEDIUM_BLOCK if has_clusters else _LARGEST_BLOCK):
        blocks, exchanges = 1, (_Exchange.NONE,)
    elif has_clusters and threads <= _LARGEST_CLUSTER * _LARGEST_BLOCK:
        blocks = min(ceil_div(threads, _SMALL_BLOCK), _LARGEST_CLUSTER)
        exchanges = (_Exchange.CLUSTER,)
    else:
        blocks = ceil_div(threads, _MEDIUM_BLOCK)
        exchanges = _Exchange.PUBLISH, _Exchange.COLLECT
    return _Split(_WARP * ceil_div(threads, _WARP * blocks), blocks, exchanges)


def _scratch_bytes(x: cupy.ndarray) -> int:
    """Eight for each block of a row that takes two launches; each has over 2,048 elements."""
    return 8 * max(len(x) * (x.shape[1] // 2048), 1)


def _pitch(tensor: cupy.ndarray) -> int:
    return tensor.strides[0] // tensor.itemsize if tensor.ndim == 2 else 0


def _rows(tensor: cupy.ndarray | None) -> np.void:
    fields = (0, 0) if tensor is None else (tensor.data.ptr, _pitch(tensor))
    return np.void(np.array(fields, np.int64).tobytes())


def _launch(
    op: str,
    scratch: cupy.ndarray,
    tensors: Sequence[cupy.ndarray | None],
    parameters: Sequence[float],
    vectors_held: int,
    scalars_held: int,
) -> None:
    present = [tensor for tensor in tensors if tensor is not None]
    (rows, width), share = present[0].shape, _share(present, vectors_held, scalars_held)
    split = _split(share.threads(width))
    name = f"{op}<{TYPE_NAMES[present[0].dtype.name]}, {share.vector}, {share.held}, {share.group}>"
    threads = _SMALL_BLOCK if split.lanes <= _WARP else split.lanes
    grid = ceil_div(rows, threads // split.lanes), split.blocks
    arguments = scratch, *map(_rows, tensors), *map(float, parameters)
    for exchange in split.exchanges:
        layout = np.void(np.array([rows, width, split.lanes, exchange], np.uint32).tobytes())
        cluster = (1, split.blocks, 1) if exchange == _Exchange.CLUSTER else None
        launch(f"{op}.cu", name, grid, threads, layout, *arguments, cluster=cluster, overlap=True)


@kernelgate.kernel(
    "rmsnorm",
    arrays="cupy",
    batch_invariant=True,
    strided=True,
    unaligned=True,
    in_place={"y": "x", "residual_out": "residual"},
    scratch=_scratch_bytes,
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
    tensors = x, residual, weight, y, residual_out
    # Sixteen registers of x, and as many of weights.
    _launch("rmsnorm", scratch, tensors, (eps, weight_offset), vectors_held=4, scalars_held=16)


@kernelgate.kernel(
    "softmax",
    arrays="cupy",
    batch_invariant=True,
    strided=True,
    unaligned=True,
    in_place={"y": "x"},
    scratch=_scratch_bytes,
)
def softmax(x: cupy.ndarray, y: cupy.ndarray, scratch: cupy.ndarray, *, scale: float = 1.0) -> None:
    # Thirty-two registers of exponentials.
    _launch("softmax", scratch, (x, y), (scale,), vectors_held=2 * x.itemsize, scalars_held=32)
