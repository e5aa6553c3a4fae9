"""The gated delta rule, in chunks or a token at a time, and the causal convolution."""

from collections.abc import Iterator

import numpy as np

import kernelgate

F32 = np.float32
_CHUNK = 64
_FEW_TOKENS = 8  # a sequence this short goes a token at a time
_SLAB_ELEMENTS = 1 << 18


def _alike(offsets: np.ndarray, slots: np.ndarray, size: int) -> Iterator[tuple[np.ndarray, ...]]:
    """The rows [sequences, length] and slots of equally long sequences, a slab at a time."""
    lengths = np.diff(offsets) * (slots >= 0)
    for length in np.unique(lengths[lengths > 0]):
        own = np.flatnonzero(lengths == length)
        for part in np.array_split(own, min(len(own), 1 + len(own) * size // _SLAB_ELEMENTS)):
            yield offsets[part, None] + np.arange(length), slots[part]


def _chunk(
    s: np.ndarray, q: np.ndarray, k: np.ndarray, v: np.ndarray, g: np.ndarray, beta: np.ndarray
) -> np.ndarray:
    """Updates s, and gives the output. The tokens are the last axis but one."""
    if (n := q.shape[-2]) == 1:
        s *= np.exp(g)
        s += k.mT * (beta * (v - k @ s))
        return np.asarray(q @ s)
    total = np.cumsum(g, axis=-2, dtype=float)
    between = np.exp(np.where(np.tri(n, dtype=bool), total - total.mT, -np.inf).astype(F32))
    between[between < 2.0**-100] = 0  # subnormal products are slow
    since = np.exp(total).astype(F32)
    overlaps = np.tril(beta * between * (k @ k.mT), -1)
    inverse = np.linalg.inv(np.eye(n, dtype=F32) + overlaps.mT).mT  # so it does not pivot
    u = inverse @ (beta * (v - since * (k @ s)))
    out = since * (q @ s) + (between * (q @ k.mT)) @ u
    s *= since[..., -1:, :]
    s += (between[..., -1:, :] * k.mT) @ u
    return np.asarray(out)


@kernelgate.kernel("gated_delta_rule")
def gated_delta_rule(
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    g: np.ndarray,
    beta: np.ndarray,
    offsets: np.ndarray,
    slots: np.ndarray,
    state: np.ndarray,
    out: np.ndarray,
    *,
    scale: float,
    l2norm: bool = False,
) -> None:
    def taken(x: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return x[rows].astype(F32).swapaxes(1, 2)

    out[np.repeat(slots < 0, np.diff(offsets))] = 0
    for every_row, own in _alike(offsets, slots, state[0].size):
        s, length = state[own], every_row.shape[1]
        size = _CHUNK if length > _FEW_TOKENS else 1
        for rows in np.split(every_row, range(size, length, size), axis=1):
            pair = np.array([taken(q, rows), taken(k, rows)])
            if l2norm:
                pair /= np.sqrt(np.square(pair).sum(axis=-1, keepdims=True) + F32(1e-6))
            queries, keys = pair.repeat(v.shape[1] // k.shape[1], axis=2)
            rest = (taken(x, rows) for x in (v, g[..., None], beta[..., None]))
            out[rows] = (scale * _chunk(s, queries, keys, *rest)).swapaxes(1, 2)
        state[own] = s


@kernelgate.kernel("causal_conv1d")
@np.errstate(over="ignore")
def causal_conv1d(
    x: np.ndarray,
    weight: np.ndarray,
    offsets: np.ndarray,
    slots: np.ndarray,
    state: np.ndarray,
    y: np.ndarray,
    bias: np.ndarray | None = None,
    *,
    silu: bool,
) -> None:
    taps = np.ascontiguousarray(weight.T, F32)
    y[np.repeat(slots < 0, np.diff(offsets))] = 0
    for every_row, own in _alike(offsets, slots, x.shape[1]):
        past, size = state[own].mT, 1 + _SLAB_ELEMENTS // (len(own) * x.shape[1])
        for rows in np.split(every_row, range(size, every_row.shape[1], size), axis=1):
            inputs, n = np.concatenate([past, x[rows]], axis=1), rows.shape[1]
            wide, past = inputs.astype(F32), inputs[:, n:]
            total = sum(tap * wide[:, j : j + n] for j, tap in enumerate(taps))
            total = total if bias is None else total + bias.astype(F32)
            y[rows] = total / (1 + np.exp(-total)) if silu else total
        state[own] = past.mT
