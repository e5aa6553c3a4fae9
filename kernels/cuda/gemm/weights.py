"""Repacks weights once, in `prepare`, into the chunks that the products stream."""

import struct
from dataclasses import dataclass, replace

import cupy
import numpy as np

from ..runtime.gpu import ceil_div
from ..runtime.launch import launch
from ..runtime.type_names import type_name
from .formats import BLOCK, FP4, ROWS, Layout, int4_layout, order_by_group


@dataclass(frozen=True)
class Weights:
    layout: Layout
    data: cupy.ndarray  # uint8 [experts, blocks, chunks, layout.size]
    rows: int  # of one expert
    is_gated: bool = False
    columns: cupy.ndarray | None = None  # the order in which it takes x's, if not their own

    @property
    def blocks(self) -> int:
        return int(self.data.shape[1])

    @property
    def chunks(self) -> int:
        return int(self.data.shape[2])


def address(array: cupy.ndarray | None) -> int:
    return 0 if array is None else int(array.data.ptr)


def _repack(
    layout: Layout,
    sources: list[cupy.ndarray | None],
    sizes: tuple[int, int, int, int],
    is_gated: bool = False,
    is_awq: bool = False,
) -> Weights:
    """sources: the pointers of repack.cu's Source. sizes: experts, rows, bytes a row, chunks."""
    experts, rows, width, chunks = sizes
    blocks = ceil_div(rows, BLOCK)
    data = cupy.empty((experts, blocks, chunks, layout.size), cupy.uint8)
    pointers = map(address, [*sources, None, None, None][:5])
    source = struct.pack("5P6i", *pointers, rows, width, blocks, chunks, is_gated, is_awq)
    if count := experts * blocks * chunks:
        launch("gemm/repack.cu", f"repack<{layout.name}>", count, 256, source, data)
    cupy.cuda.get_current_stream().synchronize()  # the products read them without waiting
    return Weights(layout, data, rows, is_gated)


def repack(
    w: cupy.ndarray,
    layout: Layout = ROWS,
    scales: cupy.ndarray | None = None,
    is_gated: bool = False,
) -> Weights:
    """w is [rows, K] or [experts, rows, K]. In a gated layer the gate's rows come first."""
    experts, rows, length = (1, *w.shape)[-3:]
    width = length * w.itemsize
    chunks = ceil_div(width, 64 if layout in FP4.values() else 128)
    return _repack(layout, [w, scales], (experts, rows, width, chunks), is_gated)


def repack_int4(
    qweight: cupy.ndarray,
    qzeros: cupy.ndarray,
    scales: cupy.ndarray,
    packing: str,
    group: int,
    g_idx: cupy.ndarray | None = None,
) -> Weights:
    is_awq = packing == "awq"
    depth = len(qweight) * (1 if is_awq else 8)
    order = order_by_group(np.arange(depth) // group if g_idx is None else g_idx.get())
    columns, groups = cupy.asarray(order.columns), cupy.asarray(order.groups)
    layout = int4_layout(type_name(scales.dtype), order.run)
    sizes = 1, scales.shape[1], 0, len(columns) // 128
    weights = _repack(layout, [qweight, scales, qzeros, columns, groups], sizes, is_awq=is_awq)
    return weights if order.keeps(depth) else replace(weights, columns=columns)
