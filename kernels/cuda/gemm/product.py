"""Launches the one product behind `gemm`, the quantized products and the expert layer."""

import struct
from dataclasses import dataclass

import cupy
import numpy as np

from ..runtime.gpu import ceil_div
from ..runtime.launch import gpu, launch
from ..runtime.tensor_map import swizzled_rows_map
from .formats import Format
from .plan import Plan, Strips, shared_bytes, uses_wgmma
from .weights import Weights, address


@dataclass(frozen=True)
class Matrix:
    address: int
    rows: int
    width: int  # in elements, as is the pitch
    pitch: int
    dtype: np.dtype[np.generic]

    @classmethod
    def of(cls, array: cupy.ndarray) -> "Matrix":
        rows, width = array.shape
        return cls(address(array), rows, width, width, array.dtype)

    @classmethod
    def padded(cls, start: int, rows: int, width: int, dtype: np.dtype[np.generic]) -> "Matrix":
        """With rows that start on 16 bytes, as a product's x must."""
        return cls(start, rows, width, width + -width % (16 // dtype.itemsize), dtype)

    @property
    def end(self) -> int:
        return self.address + self.rows * self.pitch * self.dtype.itemsize


@dataclass(frozen=True)
class Epilogue:
    bias: cupy.ndarray | None = None
    token_scales: cupy.ndarray | None = None
    channel_scales: cupy.ndarray | None = None
    granularity: str = "tensor"
    glu: tuple[float, float, float] = (0, 0, 0)  # limit, alpha and beta, if the weights are gated


@dataclass(frozen=True)
class Experts:
    """Which expert takes which rows: the addresses of sort_pairs's tiles, or else of the ids."""

    tile_count: int = 0
    tiles: int = 0
    ids: int = 0


def arrange(
    x: cupy.ndarray, to: Matrix, columns: cupy.ndarray | None = None, places: int = 0
) -> None:
    """Copy x, with the given columns. With `places`, an address, each row goes to several."""
    is_vector = columns is None and to.pitch == to.width
    unit = 16 if is_vector else x.itemsize
    name = {1: "u8", 2: "u16", 4: "u32", 16: "uint4"}[unit]
    width, *pitches = (n * x.itemsize // unit for n in (to.width, x.shape[1], to.pitch))
    pointers = x, np.uint64(to.address), np.uint64(places), columns
    sizes = np.int64(len(x)), width, to.rows // len(x), *pitches
    grid = ceil_div(len(x) * width, 256)
    launch("gemm/arrange.cu", f"arrange<{name}>", grid, 256, *pointers, *sizes, overlap=True)


def _product(
    plan: Plan,
    form: Format,
    x: Matrix,
    w: Weights,
    y: Matrix,
    epilogue: Epilogue,
    slots: int = 0,
    experts: Experts | None = None,
) -> bytes:
    """product.cuh's Product."""
    x_bytes, x_pitch = x.width * form.x_itemsize, x.pitch * form.x_itemsize
    token_tiles = y.rows if experts and experts.ids else ceil_div(x.rows, plan.tokens)
    blocks, chunks = (2 * w.blocks, ceil_div(w.chunks, 2)) if plan.is_narrow else w.data.shape[1:3]
    scale_strides = {"tensor": (0, 0), "row": (1, 1), "block": (w.chunks, 0)}[epilogue.granularity]
    is_read_once = plan.tokens < 128 if experts else token_tiles == 1
    return struct.pack(
        "10P19i3f0P",
        *(address(w.data), x.address, y.address, slots),
        *map(address, (epilogue.bias, epilogue.token_scales, epilogue.channel_scales)),
        *((experts.tile_count, experts.tiles, experts.ids) if experts else (0, 0, 0)),
        *(token_tiles, blocks, chunks, plan.whole_tiles, plan.split_tiles, plan.share),
        *(x.rows, x_bytes, x_pitch, y.width, y.pitch, *scale_strides),
        *(form.has_block_scales, y.dtype == np.float16, w.is_gated, is_read_once),
        *(len(w.data), y.rows // x.rows),
        *epilogue.glu,
    )


def _maps(plan: Plan, form: Format, x: Matrix, experts: Experts | None) -> bytes:
    """hopper.cu's Maps."""
    low_rows = x.rows % plan.tokens if not experts else 1 if experts.ids else plan.tokens // 2
    matrix = x.address, x.rows, x.width * form.x_itemsize, x.pitch * form.x_itemsize
    box_rows = plan.tokens >> plan.is_paired, max(low_rows, 1)
    maps = (swizzled_rows_map(*matrix, rows) for rows in box_rows)
    return struct.pack("128s128si60x", *maps, low_rows)


def multiply_strips(
    plan: Strips, form: Format, x: Matrix, w: Weights, y: Matrix, epilogue: Epilogue, overlap: bool
) -> None:
    product = _product(Plan(x.rows, 0, plan.workers, 0), form, x, w, y, epilogue)
    launch(
        "gemm/strips_hopper.cu",
        f"strips<{form.name}>",
        plan.workers,
        32 * plan.count * plan.warps,
        *(product, plan.count, ceil_div(1024, plan.count), plan.warps, plan.shift),
        shared_bytes=plan.shared_bytes,
        overlap=overlap,
    )


def multiply(
    plan: Plan,
    form: Format,
    x: Matrix,
    w: Weights,
    y: Matrix,
    epilogue: Epilogue,
    overlap: bool,
    slots: int = 0,
    experts: Experts | None = None,
) -> None:
    """overlap: as for `launch`. slots: an address."""
    product = _product(plan, form, x, w, y, epilogue, slots, experts)
    shared = shared_bytes(gpu(), form, plan)
    if uses_wgmma(gpu(), form):
        is_across = plan.tokens >= 128 and not plan.split_tiles and form.has_block_scales
        variant = "Narrow" if plan.is_narrow else "Across" if is_across else None
        decoder = f"{variant}<{form.x_type}>" if variant else form.name
        file, name = "gemm/hopper.cu", f"product<{decoder}, {plan.tokens}>"
        threads = 384 if plan.tokens >= 128 else 320
        more = [_maps(plan, form, x, experts), plan.stages, plan.cluster]
    else:
        file, name = "gemm/portable.cu", f"product<{form.name}, {plan.tokens}, {plan.stages}>"
        threads, more = 256, []
    launch(
        file,
        name,
        plan.workers,
        threads,
        product,
        *more,
        shared_bytes=shared,
        cluster=(plan.cluster, 1, 1) if plan.cluster > 1 else None,
        overlap=overlap,
    )
    if plan.slot_bytes:
        name = f"finish<{str(y.dtype.itemsize == 4).lower()}>"
        grid = plan.split_tiles, ceil_div(min(x.rows, plan.tokens), 8)
        launch("gemm/finish.cu", name, grid, 256, product, plan.tokens, form.unit, overlap=True)
