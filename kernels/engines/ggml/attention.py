"""Flash attention and its cache, as in llama.cpp: f32 queries, padded keys and an f16 mask."""

from collections.abc import Iterator
from typing import Any

import numpy as np

import kernelgate

from .._engine import require
from .._sequences import Run, runs_of
from .graph import Node, Stored, fill, op
from .library import backend, has

_KEY_PADDING = 256  # of llama.cpp's cache; most of the tuned paths need it
# The GPU kernels sum the values in f16, and so did the CPU's before ggml 1.0.
_PROFILE = "flash" if backend().name == "cpu" and backend().version >= (1,) else "f16_sums"


def _padded(array: np.ndarray, axis: int, value: float) -> np.ndarray:
    """With at least one block of keys."""
    shape, keys = list(array.shape), array.shape[axis]
    shape[axis] = -keys % _KEY_PADDING if keys else _KEY_PADDING
    return np.concatenate([array, np.full(shape, value, array.dtype)], axis)


def _mask(seen: np.ndarray, added: np.ndarray | None = None) -> Stored:
    values = np.float16(0) if added is None else added.astype(np.float16)
    return Stored(_padded(np.where(seen, values, np.float16(-np.inf)), 1, -np.inf))


def _of_run(run: Run, x: np.ndarray) -> np.ndarray:
    """The rows of q or out, as [count, queries, heads, D]."""
    return x[run.first_query :][: run.count * run.queries].reshape(run.count, -1, *x.shape[1:])


def _attend(
    name: str,
    tensors: tuple[Any, ...],
    scale: float,
    softcap: float | None = None,
    sinks: np.ndarray | None = None,
) -> Node:
    node = op(name, *tensors, float(scale), 0.0, float(softcap or 0))
    if sinks is not None:
        node = node.then("ggml_flash_attn_ext_add_sinks", sinks)
    return node.summed_in_float32("ggml_flash_attn_ext_set_prec")


def _takes(q_offsets: np.ndarray, kv_offsets: np.ndarray, mask: np.ndarray | None) -> bool:
    runs_of(q_offsets, kv_offsets)
    with np.errstate(over="ignore"):
        return require(mask is None or (mask.astype(np.float16) == mask).all(), "its mask is f16")


@kernelgate.kernel("attention", profile=_PROFILE, takes=_takes)
def flash_attn_ext(
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    q_offsets: np.ndarray,
    kv_offsets: np.ndarray,
    out: np.ndarray,
    scale: float,
    causal: bool,
    window: int | None = None,
    softcap: float | None = None,
    mask: np.ndarray | None = None,
    sinks: np.ndarray | None = None,
) -> None:
    for run in runs_of(q_offsets, kv_offsets):
        queries, *cached = run.split(q, k, v)
        keys, values = (Stored(_padded(x, 2, 0)) for x in cached)
        tensors = queries, keys, values, _mask(run.seen(causal, window), mask)
        fill((_of_run(run, out), _attend("flash_attn_ext", tensors, scale, softcap, sinks)))


def _paged_runs(q_offsets: np.ndarray, kv_lens: np.ndarray) -> list[Run]:
    return runs_of(q_offsets, np.cumsum([0, *kv_lens.tolist()]))


def _with_cells(
    q_offsets: np.ndarray, kv_lens: np.ndarray, page_table: np.ndarray, page: int
) -> Iterator[tuple[Run, np.ndarray]]:
    """Each run, and the cache's row for each of its keys: [count, keys]."""
    tables = page_table[np.diff(q_offsets) > 0]
    for run in _paged_runs(q_offsets, kv_lens):
        own, tables = np.split(tables, [run.count])
        pages, slots = np.divmod(np.arange(run.keys, dtype=np.int32), page)
        yield run, own[:, pages] * page + slots


def _unscaled(k_scale: np.ndarray | None) -> bool:
    return require(k_scale is None, "its cache has no scales")


def _paged_takes(q_offsets: np.ndarray, kv_lens: np.ndarray, k_scale: np.ndarray | None) -> bool:
    has("ggml_flash_attn_ext_rows")
    return _unscaled(k_scale) and bool(_paged_runs(q_offsets, kv_lens))


@kernelgate.kernel("paged_attention", profile=_PROFILE, takes=_paged_takes)
def flash_attn_ext_rows(
    q: np.ndarray,
    k_cache: np.ndarray,
    v_cache: np.ndarray,
    q_offsets: np.ndarray,
    kv_lens: np.ndarray,
    page_table: np.ndarray,
    out: np.ndarray,
    scale: float,
    window: int | None = None,
    softcap: float | None = None,
    sinks: np.ndarray | None = None,
) -> None:
    """It gets the whole cache, and a list of rows for each sequence, in which -1 is padding."""
    caches = [
        op("permute", Stored(cache.reshape(-1, *cache.shape[2:])), 0, 2, 1, 3)
        for cache in (k_cache, v_cache)
    ]
    for run, cells in _with_cells(q_offsets, kv_lens, page_table, k_cache.shape[1]):
        seen = run.seen(True, window)
        rows = _padded(np.where(seen.any(0), cells, -1), 1, -1)
        tensors = _of_run(run, q).swapaxes(1, 2), *caches, _mask(seen), rows
        fill((_of_run(run, out), _attend("flash_attn_ext_rows", tensors, scale, softcap, sinks)))


@kernelgate.kernel(
    "mla", profile=_PROFILE, takes=lambda q_offsets, kv_lens: bool(_paged_runs(q_offsets, kv_lens))
)
def flash_attn_ext_mla(
    q: np.ndarray,
    cache: np.ndarray,
    q_offsets: np.ndarray,
    kv_lens: np.ndarray,
    page_table: np.ndarray,
    out: np.ndarray,
    scale: float,
    value_dim: int,
) -> None:
    """Each sequence's pages are laid end to end, and V is a view of K."""
    for run, cells in _with_cells(q_offsets, kv_lens, page_table, cache.shape[1]):
        rows = _padded(cache.reshape(-1, cache.shape[2])[cells], 1, 0)[:, None]
        keys, row_bytes = Stored(rows), rows[0, 0, 0].nbytes
        strides = row_bytes, *[row_bytes * rows.shape[2]] * 2
        values = op("view_4d", keys, value_dim, rows.shape[2], 1, run.count, *strides, 0)
        tensors = _of_run(run, q).swapaxes(1, 2), keys, values, _mask(run.seen(True, None))
        fill((_of_run(run, out), _attend("flash_attn_ext", tensors, scale)))


@kernelgate.kernel("kv_append", takes=_unscaled)
def set_rows(
    k: np.ndarray, v: np.ndarray, slots: np.ndarray, k_cache: np.ndarray, v_cache: np.ndarray
) -> None:
    """It cannot skip a row, so those of slot -1 are left out."""
    kept = slots >= 0
    for new, cache in (k, k_cache), (v, v_cache):
        width = cache[0, 0].size
        rows = new[kept].reshape(-1, width)
        fill((cache, op("set_rows", Stored(cache.reshape(-1, width)), rows, slots[kept])))
