"""`matvec`, float32-accurate and batch-invariant. matvec.cu describes its kernels."""

import cupy
import numpy as np

import kernelgate

from ..quant.dequantize import BLOCK_WEIGHTS, FLOATS, grid_ranks
from ..runtime.gpu import ceil_div
from ..runtime.launch import gpu, launch
from .f32_plan import float_tile
from .plan import (
    FORMATS,
    TILE_ROWS,
    Matrix,
    Plan,
    choose_plan,
    meeting_bytes,
    shared_bytes,
)

_FETCHER_BYTES = 16 * 1024  # of w: the least that is worth a block
_FETCHER_PIECES = 8  # of 4 KiB: about what the memory gives until `multiply` starts
_SPARE_BLOCKS = 32


def _repack(w: cupy.ndarray, qtype: str) -> dict[str, cupy.ndarray]:
    """Quantized weights become uint8 [chunks, rows rounded up to whole tiles, chunk_bytes]."""
    if qtype in FLOATS:
        return {}
    (rows, row_bytes), form = w.shape, FORMATS[qtype]
    cols = row_bytes // form.block_bytes * BLOCK_WEIGHTS[qtype]
    chunks, row_tiles = ceil_div(cols, form.chunk), ceil_div(rows, TILE_ROWS)
    tiles = cupy.zeros((chunks, row_tiles * TILE_ROWS, form.chunk_bytes), cupy.uint8)
    arguments = w, grid_ranks(qtype), tiles, rows, cols
    launch("matvec/repack.cu", f"repack<{qtype}>", chunks * row_tiles, 32, *arguments)
    cupy.cuda.get_current_stream().synchronize()  # `multiply` reads them without waiting
    return {"w": tiles}


def _plan(tiles: cupy.ndarray, n: int, qtype: str) -> tuple[Matrix, Plan]:
    chunks, rows, _ = tiles.shape
    matrix = Matrix(FORMATS[qtype], rows, chunks)
    return matrix, choose_plan(matrix, n, gpu())


def _row_panels(plan: Plan, n: int) -> int:
    """For each chunk: enough for whole blocks."""
    return ceil_div(n, plan.columns) * plan.panels


def _panels_bytes(matrix: Matrix, plan: Plan, n: int) -> int:
    return 0 if plan.is_narrow else matrix.chunks * _row_panels(plan, n) * matrix.form.panel_bytes


def _scratch_bytes(w: cupy.ndarray, y: cupy.ndarray, qtype: str) -> int:
    """The panels of x, and then each slice's sums, where kernels of their own deal with them."""
    if qtype in FLOATS:
        return 0
    matrix, plan = _plan(w, len(y), qtype)
    return _panels_bytes(matrix, plan, len(y)) + plan.partials(matrix) * int(y.nbytes)


def _split_x(
    w: cupy.ndarray, x: cupy.ndarray, panels: cupy.ndarray, matrix: Matrix, plan: Plan
) -> None:
    (n, cols), form = x.shape, matrix.form
    run_bytes = plan.team_chunks * matrix.rows * form.chunk_bytes
    fetchers = min(gpu().multiprocessors, w.nbytes // _FETCHER_BYTES) if gpu().arch >= 90 else 0
    launch(
        "matvec/ends.cu",
        f"split_x<{str(form.has_groups).lower()}, {form.min_group}>",
        fetchers + matrix.chunks * _row_panels(plan, n),
        form.chunk // 2,
        *(x, panels, n, cols, _row_panels(plan, n)),
        *(w, np.int64(w.nbytes), np.int64(run_bytes), ceil_div(w.nbytes, run_bytes), fetchers),
        _FETCHER_PIECES,
        overlap=True,
    )


def _add_slices(partial: cupy.ndarray, y: cupy.ndarray, slices: int) -> None:
    """A small y gets blocks that fit beside `multiply`, one to a multiprocessor. The few that
    `multiply` leaves idle each take eight of the first blocks, so those are left without work."""
    is_small = y.size <= 4 * 128 * gpu().multiprocessors and y.size % 4 == 0
    each, threads, spare = (4, 128, _SPARE_BLOCKS) if is_small else (1, 256, 0)
    blocks, arguments = (
        spare + ceil_div(y.size, each * threads),
        (partial, y, np.int64(y.size), slices),
    )
    launch("matvec/ends.cu", f"add_slices<{each}>", blocks, threads, *arguments, overlap=True)


def _multiply_narrow(
    w: cupy.ndarray, x: cupy.ndarray, y: cupy.ndarray, qtype: str, plan: Plan
) -> None:
    (n, cols), rows = x.shape, y.shape[1]
    is_folded = FORMATS[qtype].has_groups and plan.columns <= 4
    launch(
        "matvec/narrow.cu",
        f"multiply_narrow<{qtype}, {4 if is_folded else 8}>",
        (ceil_div(rows, TILE_ROWS * plan.team_warps), plan.cluster, ceil_div(n, plan.columns)),
        32 * plan.warps,
        *(w, x, y, rows, cols, n, plan.columns.bit_length() - 1),
        *(plan.teams, plan.team_warps, plan.slice_chunks, meeting_bytes(plan)),
        shared_bytes=shared_bytes(gpu()),
        cluster=(1, plan.cluster, 1) if plan.cluster > 1 else None,
    )


def _multiply_f32(w: cupy.ndarray, x: cupy.ndarray, y: cupy.ndarray, qtype: str) -> None:
    (n, cols), rows, of_w = x.shape, len(w), FLOATS[qtype]
    tile = float_tile(rows, cols, n, 4 if qtype == "f32" else 2, gpu())
    if tile.stages:
        name = f"multiply_staged<{of_w}, {tile.rows}, {tile.chains}, {tile.stages}>"
    else:
        name = f"multiply_f32<{of_w}, {1 if cols % 4 else 4}, {tile.rows}, {tile.columns}>"
    grid = ceil_div(rows, tile.rows) * ceil_div(n, tile.columns)
    arguments = w, x, y, rows, cols, n
    launch("matvec/f32.cu", name, grid, tile.threads, *arguments, shared_bytes=tile.shared_bytes)


@kernelgate.kernel(
    "matvec", arrays="cupy", batch_invariant=True, prepare=_repack, scratch=_scratch_bytes
)
def matvec(
    w: cupy.ndarray, x: cupy.ndarray, y: cupy.ndarray, scratch: cupy.ndarray, *, qtype: str
) -> None:
    if qtype in FLOATS:
        return _multiply_f32(w, x, y, qtype)
    (n, cols), rows = x.shape, y.shape[1]
    matrix, plan = _plan(w, n, qtype)
    if plan.is_narrow:
        return _multiply_narrow(w, x, y, qtype, plan)
    _split_x(w, x, scratch, matrix, plan)
    partials = plan.partials(matrix)
    out = scratch[_panels_bytes(matrix, plan, n) :] if partials else y
    launch(
        "matvec/matvec.cu",
        f"multiply<{qtype}, {plan.columns}>",
        plan.grid(matrix, n),
        32 * plan.warps,
        *(w, scratch, x, out, rows, cols, n),
        *(plan.team_warps, plan.slice_chunks, plan.team_chunks, plan.stages),
        plan.teams * plan.meets,
        shared_bytes=shared_bytes(gpu()),
        cluster=(1, plan.cluster, 1) if plan.cluster > 1 else None,
        overlap=True,
    )
    if partials:
        _add_slices(out, y, partials)
