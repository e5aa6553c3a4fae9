"""Top-k, top-p and min-p. Only the leading logits are sorted, and more of them where need be."""

from collections.abc import Iterator

import numpy as np

import kernelgate

F32 = np.float32
_SLAB_ELEMENTS = 1 << 17
_LEADERS = 128


def _terms(x: np.ndarray, peak: np.ndarray, temperature: np.ndarray) -> np.ndarray:
    power = (x - peak) / temperature
    return np.asarray(np.exp(np.maximum(power, -80)) * (power > -80))  # subnormals are slow


def _floor(
    x: np.ndarray, total: np.ndarray, t: np.ndarray, k: np.ndarray, p: np.ndarray, *, leaders: int
) -> np.ndarray:
    """Each row's least logit that passes top-k and top-p. `total` is the sum of all its terms."""
    is_whole = leaders >= x.shape[1] // 2
    best = np.sort(x if is_whole else np.partition(x, -leaders)[:, -leaders:])[:, ::-1]
    sums = np.cumsum(_terms(best, best[:, :1], t), axis=1, dtype=float)
    n = best.shape[1]
    by_k = np.where(k > 0, np.take_along_axis(best, (k - 1).clip(0, n - 1), 1), -np.inf)
    count = np.count_nonzero(best >= by_k, axis=1, keepdims=True)
    mass = np.where(k > 0, np.take_along_axis(sums, count - 1, 1), total)
    before = np.count_nonzero(sums < p * mass, axis=1, keepdims=True)
    floor = np.maximum(
        by_k, np.where(p < 1, np.take_along_axis(best, before.clip(0, n - 1), 1), by_k)
    )
    is_short = np.where(k > 0, (count == n) & (by_k > -np.inf) | (k > n), before == n)[:, 0]
    if is_short.any() and not is_whole:
        floor[is_short] = _floor(*(a[is_short] for a in (x, total, t, k, p)), leaders=32 * leaders)
    return np.asarray(floor)


def _kept(logits: np.ndarray, *settings: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
    """Slabs of rows, with the terms of their kept tokens. Every row has at least one."""
    size = max(_SLAB_ELEMENTS // logits.shape[1], 1)
    for start in range(0, len(logits), size):
        rows = slice(start, start + size)
        x, (t, k, p, ratio) = logits[rows].astype(F32), (a[rows, None] for a in settings)
        peak = x.max(axis=1, keepdims=True)
        is_broken = ~np.isfinite(peak[:, 0])
        x[is_broken], peak[is_broken] = 0, 0
        is_greedy, t, k = t[:, 0] == 0, np.where(t == 0, F32(1), t), k * (k < x.shape[1])
        terms = _terms(x, peak, t)
        if (cuts := ((k > 0) | (p < 1))[:, 0] & ~is_greedy).any():
            total, floor = terms.sum(axis=1, keepdims=True), np.full(peak.shape, -np.inf, F32)
            floor[cuts] = _floor(*(a[cuts] for a in (x, total, t, k, p)), leaders=_LEADERS)
            terms *= x >= floor
        terms *= terms >= ratio
        terms[is_greedy] = 0
        terms[is_greedy, x[is_greedy].argmax(axis=1)] = 1
        yield rows, terms


@kernelgate.kernel("filter_logits", profile="all_ties")
@np.errstate(over="ignore")
def filter_logits(
    logits: np.ndarray,
    temperature: np.ndarray,
    top_k: np.ndarray,
    top_p: np.ndarray,
    min_p: np.ndarray,
    probs: np.ndarray,
) -> None:
    for rows, terms in _kept(logits, temperature, top_k, top_p, min_p):
        probs[rows] = terms / terms.sum(axis=1, keepdims=True)


@kernelgate.kernel("sample", profile="all_ties")
@np.errstate(over="ignore")
def sample(
    logits: np.ndarray,
    temperature: np.ndarray,
    top_k: np.ndarray,
    top_p: np.ndarray,
    min_p: np.ndarray,
    ids: np.ndarray,
    *,
    seed: int,
) -> None:
    uniforms = np.random.default_rng(seed % 2**64).random((len(logits), 1))
    for rows, terms in _kept(logits, temperature, top_k, top_p, min_p):
        sums = np.cumsum(terms, axis=1, dtype=float)
        ids[rows] = np.argmax(sums > uniforms[rows] * sums[:, -1:], axis=1)
