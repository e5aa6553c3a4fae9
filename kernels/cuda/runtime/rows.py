"""Launches the kernels that are built on rows.cuh. rows_plan.py splits a row among threads."""

from collections.abc import Sequence

import cupy
import numpy as np

from .gpu import ceil_div
from .launch import gpu, launch
from .rows_plan import largest_cluster, scratch_bytes, split_row
from .type_names import TYPE_NAMES

_VECTOR_BYTES = 16


def _pitch(tensor: cupy.ndarray) -> int:
    return tensor.strides[0] // tensor.itemsize if tensor.ndim == 2 else 0


def _vector(tensors: Sequence[cupy.ndarray]) -> int:
    """The elements in one access: 16 bytes of the widest type, if every row allows that many."""
    vector = _VECTOR_BYTES // max(t.itemsize for t in tensors)
    is_ragged = tensors[0].shape[1] % vector or any(
        (t.data.ptr | _pitch(t) * t.itemsize) % (vector * t.itemsize) for t in tensors
    )
    return 1 if is_ragged else vector


def _rows(tensor: cupy.ndarray | None) -> np.void:
    fields = (0, 0) if tensor is None else (tensor.data.ptr, _pitch(tensor))
    return np.void(np.array(fields, np.int64).tobytes())


def rows_scratch_bytes(x: cupy.ndarray) -> int:
    return scratch_bytes(*x.shape)


def launch_rows(
    file: str,
    op: str,
    scratch: cupy.ndarray,
    tensors: Sequence[cupy.ndarray | None],
    typed: Sequence[cupy.ndarray],
    parameters: Sequence[float],
    held: int = 4,
    most_held: int = 16,
) -> None:
    """tensors: the kernel's, x first. typed: those whose types are its template arguments.
    held and most_held are split_row's."""
    present = [tensor for tensor in tensors if tensor is not None]
    rows, width = present[0].shape
    split = split_row(width, _vector(present), held, most_held, largest_cluster(gpu()))
    share, threads = split.share, split.block_threads
    grid = ceil_div(rows, threads // split.lanes), split.blocks
    layout = np.void(np.array([rows, width, split.lanes], np.uint32).tobytes())
    arguments = layout, scratch, *map(_rows, tensors), *map(float, parameters)
    types = ", ".join(TYPE_NAMES[tensor.dtype.name] for tensor in typed)
    for exchange in split.exchanges:
        name = f"{op}<{types}, {share.vector}, {share.held}, {share.group}, Exchange::{exchange}>"
        cluster = (1, split.blocks, 1) if exchange == "CLUSTER" else None
        is_second = exchange == "COLLECT"
        launch(file, name, grid, threads, *arguments, cluster=cluster, overlap=is_second)
