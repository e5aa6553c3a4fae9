"""`matvec`: chooses how matvec.cu divides the work. Only the slices bear on the bits of y."""

from dataclasses import dataclass
from functools import cache

import cupy
import numpy as np

import kernelgate
from kernelgate.kernels.cuda.dequantize import BLOCK_WEIGHTS
from kernelgate.kernels.cuda.launch import Gpu, ceil_div, gpu, launch

_CHUNK = 128
_TILE_ROWS = 16
_SPLIT_CHUNK_BYTES = 592
_BLOCK_ROWS = 256
_MOST_SLICES = 32
_MOST_STAGES = 8
_BARRIER_BYTES = 1024
_START_CHUNKS = 2  # what it costs a block to start and to store its results, in chunks


@dataclass(frozen=True)
class _Format:
    block_bytes: int  # in GGUF
    chunk_bytes: int  # repacked: a row of a Tile
    group: int = 32


_FORMATS = {
    "q4_0": _Format(18, 72),
    "q5_0": _Format(22, 88),
    "q8_0": _Format(34, 136),
    "iq4_nl": _Format(18, 72),
    "mxfp4": _Format(17, 69),
    "q2_K": _Format(84, 52, group=16),
    "q3_K": _Format(110, 58, group=16),
    "q4_K": _Format(144, 76),
    "q5_K": _Format(176, 92),
    "q6_K": _Format(210, 106, group=16),
    "iq4_xs": _Format(136, 70),
}


@dataclass(frozen=True)
class _Plan:
    warp_tiles: int  # of 16 rows, for each warp
    block_rows: int
    block_columns: int
    stages: int
    shared_bytes: int
    slice_chunks: int
    partials: int  # blocks along cols: one for each slice, or one for all


def _slice_chunks(rows: int, chunks: int, device: Gpu) -> int:
    """The length of slice that gets one column done soonest."""

    def duration(length: int) -> int:
        blocks = ceil_div(rows, _BLOCK_ROWS) * ceil_div(chunks, length)
        return ceil_div(blocks, device.multiprocessors) * (length + _START_CHUNKS)

    return min((ceil_div(chunks, slices) for slices in range(1, _MOST_SLICES + 1)), key=duration)


@cache
def _plan(rows: int, chunks: int, n: int, chunk_bytes: int, device: Gpu) -> _Plan:
    slice_chunks = _slice_chunks(rows, chunks, device)
    slices = ceil_div(chunks, slice_chunks)
    columns = next((width for width in (8, 16, 32) if n <= width), 64)
    block_rows = _BLOCK_ROWS
    while True:
        stage_bytes = block_rows * chunk_bytes + columns * _SPLIT_CHUNK_BYTES
        result_bytes = 4 * columns * (block_rows + 4)
        stages = (device.shared_bytes - _BARRIER_BYTES - result_bytes) // stage_bytes
        if stages >= 2:
            break
        if columns * 4 >= block_rows:
            columns //= 2
        else:
            block_rows //= 2
    stages = min(stages, 4)
    blocks = ceil_div(rows, block_rows) * ceil_div(n, columns)
    apart = ceil_div(blocks * slices, device.multiprocessors) * (slice_chunks + _START_CHUNKS)
    together = ceil_div(blocks, device.multiprocessors) * (chunks + _START_CHUNKS)
    return _Plan(
        1 if columns == 8 else 2,
        block_rows,
        columns,
        stages,
        stages * stage_bytes + result_bytes,
        slice_chunks,
        slices if apart < together else 1,
    )


def _repack(w: cupy.ndarray, qtype: str) -> dict[str, cupy.ndarray]:
    if qtype == "f32":
        return {}
    if qtype not in _FORMATS:
        raise kernelgate.Unsupported(f"no kernel for {qtype}")
    rows, row_bytes = w.shape
    cols = row_bytes // _FORMATS[qtype].block_bytes * BLOCK_WEIGHTS[qtype]
    chunks, row_tiles = ceil_div(cols, _CHUNK), ceil_div(rows, _TILE_ROWS)
    tiles = cupy.zeros((chunks, row_tiles * _TILE_ROWS, _FORMATS[qtype].chunk_bytes), cupy.uint8)
    launch("matvec_w.cuh", f"repack<{qtype}>", chunks * row_tiles, 32, w, tiles, rows, cols)
    cupy.cuda.get_current_stream().synchronize()  # `multiply` reads them without waiting
    return {"w": tiles}


def _plan_for(w: cupy.ndarray, n: int) -> _Plan:
    chunks, rows, chunk_bytes = w.shape
    return _plan(rows, chunks, n, chunk_bytes, gpu())


def _scratch_bytes(w: cupy.ndarray, y: cupy.ndarray, qtype: str) -> int:
    if qtype == "f32":
        return 0
    partials = _plan_for(w, len(y)).partials
    return int(len(w) * len(y) * _SPLIT_CHUNK_BYTES + (partials > 1) * partials * y.nbytes)


@kernelgate.kernel(
    "matvec", arrays="cupy", batch_invariant=True, prepare=_repack, scratch=_scratch_bytes
)
def matvec(
    w: cupy.ndarray, x: cupy.ndarray, y: cupy.ndarray, scratch: cupy.ndarray, *, qtype: str
) -> None:
    (n, cols), rows = x.shape, y.shape[1]
    if qtype == "f32":
        side = 2 if n <= 4 else 8
        grid = ceil_div(rows, side), ceil_div(n, side)
        name = f"multiply_f32<{side}, {side}>"
        launch("matvec_f32.cu", name, grid, 128, w, x, y, rows, cols, n, overlap=True)
        return

    chunks, plan = len(w), _plan_for(w, n)
    split, partial = scratch, scratch[chunks * n * _SPLIT_CHUNK_BYTES :]
    arguments = x, split, n, cols, _FORMATS[qtype].group
    launch("matvec_ends.cu", "split_x", ceil_div(chunks * n, 4), 128, *arguments, overlap=True)

    launch(
        "matvec.cu",
        f"multiply<{qtype}, {plan.warp_tiles}, {plan.block_columns // 8}>",
        (ceil_div(rows, plan.block_rows), ceil_div(n, plan.block_columns), plan.partials),
        32 * plan.block_rows // (_TILE_ROWS * plan.warp_tiles),
        *(w, split, x, partial if plan.partials > 1 else y, rows, cols, n),
        *(plan.slice_chunks, plan.slice_chunks if plan.partials > 1 else chunks, plan.stages),
        shared_bytes=plan.shared_bytes,
        overlap=True,
    )
    if plan.partials > 1:
        sums = partial, y, np.int64(y.size), plan.partials
        launch("matvec_ends.cu", "add_slices", ceil_div(y.size, 256), 256, *sums, overlap=True)
