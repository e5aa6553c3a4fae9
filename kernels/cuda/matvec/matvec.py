"""`matvec`, float32-accurate and batch-invariant. matvec.cu describes its kernels."""

import cupy
import numpy as np

import kernelgate

from ..quant.dequantize import BLOCK_WEIGHTS, FLOATS, grid_ranks
from ..runtime.gpu import ceil_div
from ..runtime.launch import gpu, launch
from .plan import (
    PANEL_COLUMNS,
    TILE_ROWS,
    Format,
    Matrix,
    Plan,
    choose_plan,
    shared_bytes,
)

_FORMATS = {
    "q4_0": Format(18, 72),
    "q4_1": Format(20, 80),
    "q5_0": Format(22, 88),
    "q5_1": Format(24, 96),
    "q8_0": Format(34, 136),
    "iq4_nl": Format(18, 72),
    "mxfp4": Format(17, 69),
    "q2_K": Format(84, 100, has_groups=True, min_group=16),
    "q3_K": Format(110, 114, has_groups=True),
    "q4_K": Format(144, 148, has_groups=True, min_group=32),
    "q5_K": Format(176, 180, has_groups=True, min_group=32),
    "q6_K": Format(210, 210, has_groups=True, is_wide=True),
    "iq4_xs": Format(136, 138, has_groups=True, is_wide=True),
    "nvfp4": Format(36, 144, has_groups=True),
    "tq1_0": Format(54, 74, has_groups=True),
    "tq2_0": Format(66, 74, has_groups=True),
    "iq1_s": Format(50, 138, has_groups=True),
    "iq1_m": Format(56, 146, has_groups=True),
    "iq2_xxs": Format(66, 138, has_groups=True),
    "iq2_xs": Format(74, 146, has_groups=True),
    "iq2_s": Format(82, 146, has_groups=True),
    "iq3_xxs": Format(98, 138, has_groups=True),
    "iq3_s": Format(110, 138, has_groups=True),
}
_FETCHER_BYTES = 16 * 1024  # of w: the least that is worth a block
_SPARE_BLOCKS = 32


def _repack(w: cupy.ndarray, qtype: str) -> dict[str, cupy.ndarray]:
    """Quantized weights become uint8 [chunks, rows rounded up to whole tiles, chunk_bytes]."""
    if qtype in FLOATS:
        return {}
    (rows, row_bytes), form = w.shape, _FORMATS[qtype]
    cols = row_bytes // form.block_bytes * BLOCK_WEIGHTS[qtype]
    chunks, row_tiles = ceil_div(cols, form.chunk), ceil_div(rows, TILE_ROWS)
    tiles = cupy.zeros((chunks, row_tiles * TILE_ROWS, form.chunk_bytes), cupy.uint8)
    arguments = w, grid_ranks(qtype), tiles, rows, cols
    launch("matvec/repack.cu", f"repack<{qtype}>", chunks * row_tiles, 32, *arguments)
    cupy.cuda.get_current_stream().synchronize()  # `multiply` reads them without waiting
    return {"w": tiles}


def _plan(tiles: cupy.ndarray, n: int, qtype: str) -> tuple[Matrix, Plan]:
    chunks, rows, _ = tiles.shape
    matrix = Matrix(_FORMATS[qtype], rows, chunks)
    return matrix, choose_plan(matrix, n, gpu())


def _row_panels(plan: Plan, n: int) -> int:
    """For each chunk: enough for whole blocks."""
    return ceil_div(n, plan.columns) * ceil_div(plan.columns, PANEL_COLUMNS)


def _panels_bytes(matrix: Matrix, plan: Plan, n: int) -> int:
    return 0 if plan.splits_x else matrix.chunks * _row_panels(plan, n) * matrix.form.panel_bytes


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


def _multiply_f32(w: cupy.ndarray, x: cupy.ndarray, y: cupy.ndarray, qtype: str) -> None:
    (n, cols), rows = x.shape, len(w)
    side = 2 if n <= 4 else 8
    name = f"multiply_f32<{FLOATS[qtype]}, {side}, {side}>"
    grid = ceil_div(rows, side) * ceil_div(n, side)
    launch("matvec/f32.cu", name, grid, 128, w, x, y, rows, cols, n, overlap=True)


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
    if not plan.splits_x:
        _split_x(w, x, scratch, matrix, plan)
    partials = plan.partials(matrix)
    out = scratch[_panels_bytes(matrix, plan, n) :] if partials else y
    launch(
        "matvec/matvec.cu",
        f"multiply<{qtype}, {plan.columns}>",
        plan.grid(matrix, n),
        32 * plan.teams * plan.team_warps,
        *(w, None if plan.splits_x else scratch, x, out, rows, cols, n),
        *(plan.team_warps, plan.slice_chunks, plan.team_chunks, plan.stages),
        shared_bytes=shared_bytes(gpu()),
        overlap=True,
    )
    if partials:
        _add_slices(out, y, partials)
