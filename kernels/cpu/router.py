"""Mixture-of-experts routing."""

import numpy as np

import kernelgate

CLAMP = np.float32(2.0**-14)


def _descending(values: np.ndarray) -> np.ndarray:
    return np.argsort(-values, axis=1, kind="stable")


@kernelgate.kernel("router")
@np.errstate(over="ignore", invalid="ignore")
def router(
    logits: np.ndarray,
    ids: np.ndarray,
    weights: np.ndarray,
    *,
    k: int,
    bias: np.ndarray | None = None,
    scoring: str = "softmax",
    renormalize: bool = True,
    scale: float = 1.0,
    groups: int = 1,
    top_groups: int = 1,
) -> None:
    x = logits.astype(np.float32)
    if scoring == "sigmoid":
        scores = 1 / (1 + np.exp(-x))
    else:
        scores = np.exp(x - x.max(axis=1, keepdims=True))
        scores /= scores.sum(axis=1, keepdims=True)
    keys = scores.copy() if bias is None else scores + bias
    tokens = np.arange(len(x))[:, None]
    if top_groups < groups:
        by_group = keys.reshape(len(x), groups, -1)
        strength = np.sort(by_group)[:, :, -2:].sum(axis=2)
        by_group[tokens, _descending(strength)[:, top_groups:]] = -np.inf
    ids[:] = _descending(keys)[:, :k]
    weights[:] = scores[tokens, ids]
    if renormalize:
        weights /= np.maximum(weights.sum(axis=1, keepdims=True), CLAMP)
    weights *= scale
