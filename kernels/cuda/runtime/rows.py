"""Launches the kernels that are built on rows.cuh. rows_plan.py splits a row among threads."""

import struct
from collections.abc import Sequence

import cupy

from .gpu import ceil_div
from .launch import gpu, launch
from .rows_plan import largest_cluster, scratch_bytes, split_batch, split_row
from .type_names import type_name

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


def _rows(tensor: cupy.ndarray | None) -> bytes:
    """A parameter that is a pointer, as for a weight, takes just the first field."""
    fields = (0, 0) if tensor is None else (tensor.data.ptr, _pitch(tensor))
    return struct.pack("2q", *fields)


def rows_scratch_bytes(x: cupy.ndarray) -> int:
    return scratch_bytes(*x.shape)


def types_of(*tensors: cupy.ndarray) -> str:
    return ", ".join(type_name(tensor.dtype) for tensor in tensors)


def launch_rows(
    file: str,
    kernel: str,
    parameters: Sequence[float],
    inputs: Sequence[cupy.ndarray | None],
    outputs: Sequence[cupy.ndarray | None],
    scratch: cupy.ndarray,
    held: int = 4,
    most_held: int = 16,
) -> None:
    """kernel: its name and template arguments, with {} for the Share.
    inputs: x first. held and most_held are split_row's."""
    read, written = ([t for t in tensors if t is not None] for tensors in (inputs, outputs))
    (rows, width), device = read[0].shape, gpu()
    if not rows:
        return
    is_in_place = not {t.data.ptr for t in read}.isdisjoint(t.data.ptr for t in written)
    split = split_row(width, _vector(read + written), held, most_held, largest_cluster(device))
    split = split_batch(split, rows, is_in_place, device.multiprocessors)
    grid, threads = (ceil_div(rows, split.rows), split.blocks), split.lanes * split.rows
    layout = struct.pack("4I", rows, width, split.lanes, split.blocks)
    arguments = layout, *map(float, parameters), *map(_rows, (*inputs, *outputs)), scratch
    for exchange in split.exchanges:
        name = kernel.format(split.share(exchange))
        cluster = (1, split.blocks, 1) if exchange == "CLUSTER" else None
        is_second = exchange == "COLLECT"
        launch(file, name, grid, threads, *arguments, cluster=cluster, overlap=is_second)
