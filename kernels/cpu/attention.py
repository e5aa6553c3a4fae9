"""Attention and the KV cache, in float32."""

from collections.abc import Callable

import numpy as np

import kernelgate

F32 = np.float32
_SLAB_SCORES = 1 << 20
_SLAB_KEYS = 4096

# The float32 keys and values at some positions of a sequence: [keys, KV heads, channels] each.
Fetch = Callable[[int, np.ndarray], tuple[np.ndarray, np.ndarray]]


def _merged(parts: np.ndarray, part_lse: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Parts lie along the first axis."""
    peak = np.nan_to_num(part_lse.max(axis=0), neginf=0)
    shares = np.exp(part_lse - peak)
    total = shares.sum(axis=0)
    out = (shares[..., None] * parts).sum(axis=0) / np.maximum(total, 1)[..., None]
    return out, peak + np.log(total)


@np.errstate(divide="ignore")
def _attend(
    q: np.ndarray,
    q_offsets: np.ndarray,
    kv_lens: np.ndarray,
    fetch: Fetch,
    out: np.ndarray,
    lse: np.ndarray,
    scale: float,
    causal: bool = True,
    window: int | None = None,
    softcap: float | None = None,
    sinks: np.ndarray | None = None,
    mask: np.ndarray | None = None,
) -> None:
    heads, width = out.shape[1:]
    for b, kv_len in enumerate(kv_lens.tolist()):
        start, stop = q_offsets[b : b + 2].tolist()
        step = max(_SLAB_SCORES // (heads * min(kv_len + 1, _SLAB_KEYS)), 1)
        for row in range(start, stop, step):
            rows = slice(row, min(row + step, stop))
            p = np.arange(rows.start, rows.stop)[:, None] - stop + kv_len
            first = max(int(p[0, 0]) + 1 - window, 0) if window else 0
            end = int(p[-1, 0]) + 1 if causal else kv_len
            queries = q[rows].astype(F32).swapaxes(0, 1)
            parts = [np.zeros((heads, len(p), width), F32)]
            part_lse = [np.full((heads, len(p)), -np.inf if sinks is None else sinks[:, None], F32)]
            for key in range(first, end, _SLAB_KEYS):
                j = np.arange(key, min(key + _SLAB_KEYS, end))
                k, v = fetch(b, j)
                grouped = queries.reshape(k.shape[1], -1, k.shape[2]) @ k.transpose(1, 2, 0)
                s = grouped.reshape(heads, len(p), -1) * F32(scale)
                s = softcap * np.tanh(s / softcap) if softcap else s
                if mask is not None:
                    s += mask[rows, j].astype(F32)
                if causal:
                    np.copyto(s, -np.inf, where=(j > p) | (j <= p - (window or kv_len + 1)))
                peak = np.nan_to_num(s.max(axis=-1, keepdims=True), neginf=0)
                total = np.exp(np.subtract(s, peak, out=s), out=s).sum(axis=-1, keepdims=True)
                sums = s.reshape(grouped.shape) @ v.swapaxes(0, 1)
                parts.append(sums.reshape(heads, len(p), -1) / np.maximum(total, 1))
                part_lse.append((peak + np.log(total))[..., 0])
            result, logs = _merged(np.array(parts), np.array(part_lse))
            out[rows], lse[rows] = result.swapaxes(0, 1), logs.T


def _from_pages(cache: np.ndarray, pages: np.ndarray, j: np.ndarray) -> np.ndarray:
    return cache[pages[j // cache.shape[1]], j % cache.shape[1]].astype(F32)


@kernelgate.kernel("attention", profile="f32")
def attention(
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    q_offsets: np.ndarray,
    kv_offsets: np.ndarray,
    out: np.ndarray,
    lse: np.ndarray,
    sinks: np.ndarray | None = None,
    mask: np.ndarray | None = None,
    *,
    scale: float,
    causal: bool,
    window: int | None = None,
    softcap: float | None = None,
) -> None:
    def fetch(b: int, j: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return k[kv_offsets[b] + j].astype(F32), v[kv_offsets[b] + j].astype(F32)

    options = causal, window, softcap, sinks, mask
    _attend(q, q_offsets, np.diff(kv_offsets), fetch, out, lse, scale, *options)


@kernelgate.kernel("paged_attention", profile="f32")
def paged_attention(
    q: np.ndarray,
    k_cache: np.ndarray,
    v_cache: np.ndarray,
    q_offsets: np.ndarray,
    kv_lens: np.ndarray,
    page_table: np.ndarray,
    out: np.ndarray,
    lse: np.ndarray,
    sinks: np.ndarray | None = None,
    k_scale: np.ndarray | None = None,
    v_scale: np.ndarray | None = None,
    *,
    scale: float,
    window: int | None = None,
    softcap: float | None = None,
) -> None:
    def fetch(b: int, j: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        k, v = (_from_pages(cache, page_table[b], j) for cache in (k_cache, v_cache))
        return (k, v) if k_scale is None or v_scale is None else (k * k_scale, v * v_scale)

    _attend(q, q_offsets, kv_lens, fetch, out, lse, scale, True, window, softcap, sinks)


@kernelgate.kernel("mla", profile="f32")
def mla(
    q: np.ndarray,
    cache: np.ndarray,
    q_offsets: np.ndarray,
    kv_lens: np.ndarray,
    page_table: np.ndarray,
    out: np.ndarray,
    lse: np.ndarray,
    *,
    scale: float,
    value_dim: int,
) -> None:
    def fetch(b: int, j: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rows = _from_pages(cache, page_table[b], j)[:, None]
        return rows, rows[..., :value_dim]

    _attend(q, q_offsets, kv_lens, fetch, out, lse, scale)


@kernelgate.kernel("merge_attention")
@np.errstate(divide="ignore")
def merge_attention(
    parts: np.ndarray, part_lse: np.ndarray, out: np.ndarray, lse: np.ndarray
) -> None:
    out[...], lse[...] = _merged(parts.astype(F32), part_lse)


@kernelgate.kernel("kv_append")
def kv_append(
    k: np.ndarray,
    v: np.ndarray,
    slots: np.ndarray,
    k_cache: np.ndarray,
    v_cache: np.ndarray,
    k_scale: np.ndarray | None = None,
    v_scale: np.ndarray | None = None,
) -> None:
    kept = slots >= 0
    for rows, cache, scale in (k, k_cache, k_scale), (v, v_cache, v_scale):
        stored = rows[kept] if scale is None else (rows[kept].astype(F32) / scale).clip(-448, 448)
        cache[np.divmod(slots[kept], cache.shape[1])] = stored.astype(cache.dtype)
