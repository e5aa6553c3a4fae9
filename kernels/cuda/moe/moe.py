"""Launches `moe`: sort the pairs by expert, copy x in that order, two products, and add up.

Nothing returns to the host, so a graph can hold it.
"""

from dataclasses import dataclass
from typing import Any

import cupy
import numpy as np

import kernelgate

from ..gemm.formats import E4M3_WEIGHTS, FP4, ROWS, Format
from ..gemm.plan import for_experts, heights
from ..gemm.product import Epilogue, Matrix, arrange, multiply
from ..gemm.weights import Weights, address, repack
from ..runtime.gpu import ceil_div
from ..runtime.launch import gpu, launch
from ..runtime.type_names import TYPE_NAMES
from .glu import glu_settings

_TILE_BYTES = 16
_MOST_PAIRS = 2**31 - 2**16


@dataclass(frozen=True)
class _Work:
    """A layer's tiling, and the addresses of its parts in the scratch."""

    form: Format
    tokens: int  # to a tile
    most_tiles: int
    rows: Matrix  # x's, sorted; later the experts' outputs
    hidden: Matrix

    @property
    def tiles(self) -> int:
        return self.hidden.end

    @property
    def tile_count(self) -> int:
        return self.tiles + self.most_tiles * _TILE_BYTES

    @property
    def places(self) -> int:
        return self.tile_count + 4


def _tile_height(form: Format, rows: int, pairs: int, experts: int) -> int:
    """The least that holds most experts' rows, since a second tile reads the weights again."""
    usual = min(rows, 2 * pairs / experts)
    offered = heights(gpu(), form)
    return next((tokens for tokens in offered if tokens >= usual), offered[-1])


def _work(x: cupy.ndarray, ids: cupy.ndarray, first: Weights, scratch: int) -> _Work:
    form, pairs, experts = Format(first.layout, TYPE_NAMES[x.dtype.name]), ids.size, len(first.data)
    if pairs > _MOST_PAIRS:
        raise kernelgate.Unsupported(f"more than {_MOST_PAIRS:,} pairs of token and expert")
    tokens = _tile_height(form, len(x), pairs, experts)
    rows = Matrix.padded(scratch, pairs, x.shape[1], x.dtype)
    hidden = Matrix.padded(rows.end, pairs, first.rows // 2, x.dtype)
    return _Work(form, tokens, min(pairs, pairs // tokens + experts), rows, hidden)


def _prepare(
    w1: cupy.ndarray,
    w2: cupy.ndarray,
    w1_scale: cupy.ndarray | None = None,
    w2_scale: cupy.ndarray | None = None,
    format: str | None = None,
) -> dict[str, Any]:
    layout = FP4.get(format or "", ROWS if w1_scale is None else E4M3_WEIGHTS)
    return {"first": repack(w1, layout, w1_scale, True), "second": repack(w2, layout, w2_scale)}


@kernelgate.kernel(
    "moe",
    arrays="cupy",
    prepare=_prepare,
    scratch=lambda x, ids, first: _work(x, ids, first, 0).places + 4 * ids.size,
)
def moe(
    x: cupy.ndarray,
    first: Weights,
    second: Weights,
    ids: cupy.ndarray,
    weights: cupy.ndarray,
    y: cupy.ndarray,
    scratch: cupy.ndarray,
    b1: cupy.ndarray | None = None,
    b2: cupy.ndarray | None = None,
    *,
    limit: float | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
) -> None:
    if not y.size:
        return
    work, experts = _work(x, ids, first, address(scratch)), len(first.data)
    places, *lists = map(np.uint64, (work.places, work.tile_count, work.tiles))
    threads = min(ceil_div(ids.size, 32) * 32, 1024)
    arguments = ids, places, *lists, ids.size, experts, work.tokens
    shared = 4 * experts
    launch("moe/route.cu", "sort_pairs", 1, threads, *arguments, shared_bytes=shared, overlap=True)
    arrange(x, work.rows, places=work.places)

    gated = Epilogue(b1, glu=glu_settings(limit, alpha, beta))
    for source, w, target, epilogue in (
        (work.rows, first, work.hidden, gated),
        (work.hidden, second, work.rows, Epilogue(b2)),
    ):
        plan = for_experts(gpu(), work.form, work.tokens, work.most_tiles, w.blocks)
        multiply(plan, work.form, source, w, target, epilogue, 0, (work.tile_count, work.tiles))

    width, pitch = work.rows.width, work.rows.pitch
    vector = 16 // y.itemsize if width == pitch else 1
    name, grid = f"combine<{work.form.x_type}, {vector}>", ceil_div(y.size, 128 * vector)
    pointers = np.uint64(work.rows.address), places, weights, y
    sizes = np.int64(y.size), width, pitch, ids.shape[1]
    launch("moe/route.cu", name, grid, 128, *pointers, *sizes, overlap=True)
