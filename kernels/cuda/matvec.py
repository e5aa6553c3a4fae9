"""`matvec`, float32-accurate and batch-invariant. matvec.cu describes its kernels."""

from dataclasses import dataclass

import cupy
import numpy as np

import kernelgate
from kernelgate.kernels.cuda.dequantize import BLOCK_WEIGHTS
from kernelgate.kernels.cuda.launch import ceil_div, gpu, launch
from kernelgate.kernels.cuda.matvec_plan import PANEL_BYTES, PANEL_COLUMNS, Plan, choose_plan

_CHUNK = 128
_TILE_ROWS = 16


@dataclass(frozen=True)
class _Format:
    block_bytes: int  # in GGUF
    chunk_bytes: int  # repacked: a row's share of a Tile
    group: int = 0  # weights that share a scale within a block


_FORMATS = {
    "q4_0": _Format(18, 72),
    "q5_0": _Format(22, 88),
    "q8_0": _Format(34, 136),
    "iq4_nl": _Format(18, 72),
    "mxfp4": _Format(17, 70),
    "q2_K": _Format(84, 52, group=16),
    "q3_K": _Format(110, 58, group=16),
    "q4_K": _Format(144, 76, group=32),
    "q5_K": _Format(176, 92, group=32),
    "q6_K": _Format(210, 106, group=16),
    "iq4_xs": _Format(136, 70, group=32),
}


def _repack(w: cupy.ndarray, qtype: str) -> dict[str, cupy.ndarray]:
    """Quantized weights become uint8 [chunks, rows rounded up to whole tiles, chunk_bytes]."""
    if qtype == "f32":
        return {}
    if qtype not in _FORMATS:
        raise kernelgate.Unsupported(f"no kernel for {qtype}")
    rows, row_bytes = w.shape
    cols = row_bytes // _FORMATS[qtype].block_bytes * BLOCK_WEIGHTS[qtype]
    chunks, row_tiles = ceil_div(cols, _CHUNK), ceil_div(rows, _TILE_ROWS)
    tiles = cupy.zeros((chunks, row_tiles * _TILE_ROWS, _FORMATS[qtype].chunk_bytes), cupy.uint8)
    launch("matvec_repack.cu", f"repack<{qtype}>", chunks * row_tiles, 32, w, tiles, rows, cols)
    cupy.cuda.get_current_stream().synchronize()  # `multiply` reads them without waiting
    return {"w": tiles}


def _plan(tiles: cupy.ndarray, n: int) -> Plan:
    chunks, rows, chunk_bytes = tiles.shape
    return choose_plan(rows, chunks, n, chunk_bytes, gpu())


def _panels(tiles: cupy.ndarray, n: int) -> int:
    return len(tiles) * ceil_div(n, PANEL_COLUMNS)


def _scratch_bytes(w: cupy.ndarray, y: cupy.ndarray, qtype: str) -> int:
    """The panels of x, and then each slice's sums if they are made apart."""
    if qtype == "f32":
        return 0
    partials = _plan(w, len(y)).partials
    return _panels(w, len(y)) * PANEL_BYTES + (partials * int(y.nbytes) if partials > 1 else 0)


def _multiply_f32(w: cupy.ndarray, x: cupy.ndarray, y: cupy.ndarray) -> None:
    (n, cols), rows = x.shape, len(w)
    side = 2 if n <= 4 else 8
    name, grid = f"multiply_f32<{side}, {side}>", ceil_div(rows, side) * ceil_div(n, side)
    launch("matvec_f32.cu", name, grid, 128, w, x, y, rows, cols, n, overlap=True)


@kernelgate.kernel(
    "matvec", arrays="cupy", batch_invariant=True, prepare=_repack, scratch=_scratch_bytes
)
def matvec(
    w: cupy.ndarray, x: cupy.ndarray, y: cupy.ndarray, scratch: cupy.ndarray, *, qtype: str
) -> None:
    if qtype == "f32":
        return _multiply_f32(w, x, y)
    (n, cols), rows = x.shape, y.shape[1]
    plan, panels, group = _plan(w, n), _panels(w, n), _FORMATS[qtype].group
    launch("matvec_ends.cu", "split_x", panels, 128, x, scratch, n, cols, group, overlap=True)

    is_sliced = plan.partials > 1
    out = scratch[panels * PANEL_BYTES :] if is_sliced else y
    warps = plan.block_rows // _TILE_ROWS
    launch(
        "matvec.cu",
        f"multiply<{qtype}, {plan.block_columns // PANEL_COLUMNS}, {warps}>",
        (ceil_div(rows, plan.block_rows) * ceil_div(n, plan.block_columns), plan.partials),
        32 * warps,
        *(w, scratch, x, out, rows, cols, n),
        *(plan.slice_chunks, plan.slice_chunks if is_sliced else len(w), plan.stages),
        shared_bytes=plan.shared_bytes,
        overlap=True,
    )
    if is_sliced:
        arguments = out, y, np.int64(y.size), plan.partials
        launch("matvec_ends.cu", "add_slices", ceil_div(y.size, 256), 256, *arguments, overlap=True)
