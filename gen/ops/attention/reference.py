"""Attention as a kernel computes it, stage by stage. By default: one split, of one tile of keys.

The three operations differ only in where a sequence's keys lie. Inputs come as tiles, since a long
context is never stored whole. Along the channels, q and k repeat with one period.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from kernelgate.dtypes import F32
from kernelgate.errors import Unsupported
from kernelgate.tiled import Tiled

from ...define.operation import Arrays, Stage, apply_change

_ABSENT = dict.fromkeys(
    ["sinks", "mask", "window", "softcap", "k_scale", "v_scale", "page_table", "kv_offsets"]
)
_POOLS = "k", "v", "k_cache", "v_cache", "cache"
_MOST_SCORES = 3e7  # that a model may compute


class Stages:
    """The named values of one run. Setting one applies the model's change of that name, if any.

    A change is a function, as in `changed`: it names what it needs, and the old value is `value`.
    """

    def __init__(self, case: Mapping[str, Any], changes: Mapping[str, Stage], real: np.dtype):
        given = {name: v if isinstance(v, Tiled) or not np.ndim(v) else Tiled(v, v.shape)
            for name, v in case.items()}  # fmt: skip
        vars(self).update(_ABSENT, changes=changes, real=real, causal=True)
        vars(self).update(_common_form(given, real))
        for name in ["applies", *changes.keys() & vars(self).keys()]:
            setattr(self, name, vars(self).get(name, True))
        if not self.applies:
            raise Unsupported

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name)

    def __setattr__(self, name: str, value: Any) -> None:
        known = vars(self)
        known[name] = known["value"] = value
        if change := self.changes.get(name):
            known[name] = apply_change(change, known)


def _common_form(case: Mapping[str, Any], real: np.dtype) -> dict[str, Any]:
    """`k` and `v` become the stored rows of a pool: [rows, KV heads, channels]."""
    found = {
        name: value.whole() if isinstance(value, Tiled) else value
        for name, value in case.items()
        if name not in ("q", *_POOLS)
    }
    for name in ("sinks", "mask", "k_scale", "v_scale"):
        if found.get(name) is not None:
            found[name] = found[name].astype(real)
    q, pools = case["q"], [case[name] for name in _POOLS if name in case]
    is_latent, is_paged = "cache" in case, "page_table" in case
    k, v = (pool.tile.astype(real) for pool in (pools[0], pools[-1]))
    if is_latent:
        k, v = k[:, :, None], v[:, :, None, : case["value_dim"]]
    if is_paged:
        k, v = (pool.reshape(-1, *pool.shape[2:]) for pool in (k, v))
    else:
        found["kv_lens"] = np.diff(found["kv_offsets"])
    q_lens, (_, heads, dim) = np.diff(found["q_offsets"]), q.shape
    return found | {
        "q": q.tile.astype(real),
        "k": k,
        "v": v,
        "dtype": q.dtype,
        "dim": dim,
        "repeats": np.bincount(np.arange(dim) % q.tile.shape[2]).astype(real),
        "page": pools[0].shape[1] if is_paged else None,
        "head": np.arange(q.tile.shape[1]),
        "group": heads // (1 if is_latent else pools[0].shape[-2]) or 1,
        "heads": heads,
        "q_lens": q_lens,
        "most_queries": q_lens.max(initial=0),
        "most_keys": found["kv_lens"].max(initial=0),
    }


def sequences(s: Stages) -> Iterator[np.ndarray]:
    """Yield each sequence's rows of q. Its key j lies at `places[j]` of the pools, and its query i
    sees the keys from `first[i]` to before `end[i]`."""
    s.kv_head = s.head // s.group
    for b in np.flatnonzero(s.q_lens):
        s.b = b
        s.q_len, s.kv_len = int(s.q_lens[s.b]), int(s.kv_lens[s.b])
        s.i, s.j = np.arange(s.q_len)[:, None], np.arange(s.kv_len)
        if s.page:
            s.entry, s.slot = np.divmod(s.j, s.page)
            s.pages = s.page_table[s.b].take(s.entry, mode="clip").astype(int)
            s.places = s.pages * s.page + s.slot
        else:
            s.places = s.kv_offsets[s.b] + s.j
        s.p = s.i + s.kv_len - s.q_len
        s.end = np.maximum(s.p + 1, 0) if s.causal else np.full_like(s.p, s.kv_len)
        s.first = np.maximum(s.p + 1 - s.window, 0) if s.window else np.zeros_like(s.p)
        s.rows = s.q_offsets[s.b] + np.arange(s.q_len)
        yield s.rows


def fetch(s: Stages, places: np.ndarray) -> None:
    """`keys` and `values` become [heads or 1, keys, channels]."""

    def at(pool: np.ndarray, places: np.ndarray) -> np.ndarray:
        rows = pool.take(places, 0, mode="wrap").swapaxes(0, 1)
        return rows if len(rows) == 1 else rows.take(s.kv_head, 0, mode="wrap")

    s.stored_keys, s.stored_values = at(s.k, places), at(s.v, places)
    s.keys = s.stored_keys if s.k_scale is None else s.stored_keys * s.k_scale
    s.values = s.stored_values if s.v_scale is None else s.stored_values * s.v_scale


def score(s: Stages, rows: np.ndarray, columns: np.ndarray) -> None:
    """`biased` becomes [heads, queries, keys]: the scores, before any key is hidden."""
    s.queries = s.q[rows].swapaxes(0, 1)
    s.products = (s.queries * s.repeats) @ s.keys.mT
    s.scaled = s.products * s.real.type(s.scale)
    s.capped = s.softcap * np.tanh(s.scaled / s.softcap) if s.softcap else s.scaled
    s.bias = None if s.mask is None else s.mask[rows][:, columns]
    s.biased = s.capped if s.bias is None else s.capped + s.bias


def attend(case: Mapping[str, Any], changes: Mapping[str, Stage] = {}) -> Arrays:
    s = Stages(case, changes, F32)
    if s.q_lens @ s.kv_lens.astype(float) * len(s.head) > _MOST_SCORES:
        raise Unsupported("too slow to emulate")
    out = np.zeros((*s.q.shape[:2], s.v.shape[-1]), F32)
    lse = np.zeros(s.q.shape[:2], F32)
    for rows in sequences(s):
        s.seen = (s.j >= s.first) & (s.j < s.end)
        fetch(s, s.places)
        s.loaded = np.where(s.seen.any(axis=0)[:, None], s.values, 0)
        score(s, rows, s.j)
        s.scores = np.where(s.seen, s.biased, -np.inf)
        _split(s)
        _merge(s)
        out[rows], lse[rows] = s.row_out.swapaxes(0, 1), s.row_lse[..., 0].T
    s.out, s.lse = out, lse
    return {"out": s.out, "lse": s.lse}


def _split(s: Stages) -> None:
    """An online softmax in each split. The axes are [splits, tiles, heads, queries, keys]."""
    s.splits = 1
    s.tile = max(-(-len(s.j) // s.splits), 1)
    tiles = max(-(-len(s.j) // (s.splits * s.tile)), 1)

    def cut(array: np.ndarray, filling: float) -> np.ndarray:
        padded = np.full((*array.shape[:-1], s.splits * tiles * s.tile), filling, array.dtype)
        padded[..., : array.shape[-1]] = array
        return padded.reshape(*array.shape[:-1], s.splits, tiles, s.tile).transpose(2, 3, 0, 1, 4)

    s.lowest = np.finfo(F32).min
    s.tile_scores, s.tile_values = cut(s.scores, -np.inf), cut(s.loaded.mT, 0).mT
    s.peaks = np.maximum.accumulate(s.tile_scores.max(-1, keepdims=True).clip(s.lowest), axis=1)
    s.power = s.tile_scores - s.peaks
    s.terms = np.exp(s.power)
    s.weights = s.terms
    s.tile_sums = s.weights @ s.tile_values
    s.tile_totals = s.terms.sum(axis=-1, keepdims=True)
    s.rescales = np.exp(-np.diff(s.peaks, axis=1))
    s.sums, s.total = s.tile_sums[:, 0], s.tile_totals[:, 0]
    for s.step in range(1, tiles):
        s.rescale, s.addend = s.rescales[:, s.step - 1], s.tile_sums[:, s.step]
        s.old_sums, s.old_total = s.sums * s.rescale, s.total * s.rescale
        s.sums, s.total = s.old_sums + s.addend, s.old_total + s.tile_totals[:, s.step]
    s.parts = s.sums / np.where(s.total == 0, 1, s.total)
    s.part_lse = s.peaks[:, -1] + np.log(s.total)


def _merge(s: Stages) -> None:
    s.sink = np.float32(-np.inf) if s.sinks is None else s.sinks[s.head, None, None]
    s.top = np.maximum(s.part_lse.max(axis=0), s.sink).clip(s.lowest)
    s.shares, s.sink_share = np.exp(s.part_lse - s.top), np.exp(s.sink - s.top)
    s.whole = s.shares.sum(axis=0) + s.sink_share
    s.merged = (s.shares * s.parts).sum(axis=0)
    s.row_out = s.merged / np.where(s.whole == 0, 1, s.whole)
    s.row_lse = s.top + np.log(s.whole)
