"""RMSNorm and softmax. rows_plan.py splits a row among threads."""

from collections.abc import Sequence

import cupy
import numpy as np

import kernelgate

from .launch import ceil_div, gpu, launch
from .rows_plan import PORTABLE_CLUSTER, scratch_bytes, split_row
from .type_names import TYPE_NAMES

_VECTOR_BYTES = 16


def _vector(tensors: Sequence[cupy.ndarray]) -> int:
    """The elements in one access: more than one if every row starts and ends on 16 bytes."""
    width, size = tensors[0].shape[1], tensors[0].itemsize
    edges = [width * size, *(t.data.ptr | _pitch(t) * size for t in tensors)]
    return 1 if any(edge % _VECTOR_BYTES for edge in edges) else _VECTOR_BYTES // size


def _largest_cluster() -> int:
    """A cluster must fit one GPC. A full-sized Hopper has some of 16 multiprocessors or more."""
    device = gpu()
    if device.arch < 90:
        return 1
    return 16 if device.arch == 90 and device.multiprocessors >= 128 else PORTABLE_CLUSTER


def _scratch_bytes(x: cupy.ndarray) -> int:
    return scratch_bytes(*x.shape)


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
    most_held: int,
) -> None:
    present = [tensor for tensor in tensors if tensor is not None]
    (rows, width), dtype = present[0].shape, TYPE_NAMES[present[0].dtype.name]
    split = split_row(width, _vector(present), most_held, _largest_cluster())
    share, threads = split.share, split.block_threads
    grid = ceil_div(rows, threads // split.lanes), split.blocks
    layout = np.void(np.array([rows, width, split.lanes], np.uint32).tobytes())
    arguments = layout, scratch, *map(_rows, tensors), *map(float, parameters)
    for exchange in split.exchanges:
        name = f"{op}<{dtype}, {share.vector}, {share.held}, {share.group}, Exchange::{exchange}>"
        cluster = (1, split.blocks, 1) if exchange == "CLUSTER" else None
        launch(f"{op}.cu", name, grid, threads, *arguments, cluster=cluster, overlap=True)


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
    # Half of what softmax holds, since each element has a weight.
    _launch("rmsnorm", scratch, tensors, (eps, weight_offset), most_held=16)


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
    _launch("softmax", scratch, (x, y), (scale,), most_held=32)
