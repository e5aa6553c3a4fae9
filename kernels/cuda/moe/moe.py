"""Launches `moe`: sort the pairs by expert, copy x in that order, two products, and add up.

A few pairs go unsorted, each as a tile of its own.
Nothing returns to the host, so a graph can hold it.
"""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import cupy
import numpy as np

import kernelgate

from ..gemm.formats import E4M3_WEIGHTS, FP4, ROWS, Format
from ..gemm.plan import for_experts, heights
from ..gemm.product import Epilogue, Experts, Matrix, arrange, multiply
from ..gemm.weights import Weights, address, repack
from ..runtime.gpu import Gpu, ceil_div
from ..runtime.launch import gpu, launch
from ..runtime.type_names import type_name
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


@lru_cache(maxsize=1024)
def _tile_height(device: Gpu, form: Format, rows: int, pairs: int, experts: int) -> int:
    """The least that takes most experts in the fewest tiles, since each reads the weights again."""
    mean, offered = pairs / experts, heights(device, form)
    usual = min(rows, math.ceil(mean + 3 * math.sqrt(mean)))
    return min(offered, key=lambda tokens: ceil_div(usual, tokens))


def _work(x: cupy.ndarray, ids: cupy.ndarray, first: Weights, scratch: int) -> _Work:
    form, pairs, experts = Format(first.layout, type_name(x.dtype)), ids.size, len(first.data)
    if pairs > _MOST_PAIRS:
        raise kernelgate.Unsupported(f"more than {_MOST_PAIRS:,} pairs of token and expert")
    tokens = _tile_height(gpu(), form, len(x), pairs, experts)
    rows = Matrix.padded(scratch, pairs, x.shape[1], x.dtype)
    hidden = Matrix.padded(rows.end, pairs, first.rows // 2, x.dtype)
    return _Work(form, tokens, min(pairs, pairs // tokens + experts), rows, hidden)


def _sort(x: cupy.ndarray, ids: cupy.ndarray, experts: int, work: _Work) -> None:
    lists = map(np.uint64, (work.places, work.tile_count, work.tiles))
    threads, shared = min(ceil_div(ids.size, 32) * 32, 1024), 4 * experts
    arguments = ids, *lists, ids.size, experts, work.tokens
    launch("moe/route.cu", "sort_pairs", 1, threads, *arguments, shared_bytes=shared)
    arrange(x, work.rows, places=work.places)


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
    work = _work(x, ids, first, address(scratch))
    # Sorting takes as long as reading an expert or two. So it pays only if some pairs share one.
    is_few = ids.size * (ids.size - ids.shape[1]) <= 2 * len(first.data)
    if is_sorted := not (is_few and work.tokens == 16 and work.rows.pitch == x.shape[1]):
        _sort(x, ids, len(first.data), work)
        rows, experts, tiles = work.rows, Experts(work.tile_count, work.tiles), work.most_tiles
    else:
        rows, experts, tiles = Matrix.of(x), Experts(ids=address(ids)), ids.size

    gated = Epilogue(b1, glu=glu_settings(limit, alpha, beta))
    for source, w, target, epilogue, overlap in (
        (rows, first, work.hidden, gated, is_sorted),
        (work.hidden, second, work.rows, Epilogue(b2), True),
    ):
        plan = for_experts(gpu(), work.form, work.tokens, tiles, w.blocks)
        multiply(plan, work.form, source, w, target, epilogue, overlap, 0, experts)

    width, pitch = work.rows.width, work.rows.pitch
    vector = 16 // y.itemsize if width == pitch else 1
    name, grid = f"combine<{work.form.x_type}, {vector}>", ceil_div(y.size, 128 * vector)
    pointers = np.uint64(work.rows.address), np.uint64(experts.ids or work.places), weights, y
    sizes = np.int64(y.size), width, pitch, ids.shape[1], 0 if is_sorted else len(first.data)
    launch("moe/route.cu", name, grid, 128, *pointers, *sizes, overlap=True)
