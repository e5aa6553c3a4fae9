"""glu, and the layer of experts, one expert after another, in float32."""

import math

import numpy as np

import kernelgate

from .gemm import block_scaled, fp4_values, slabs, widened

F32 = np.float32
# erfc(z) = t · exp(-z² + this polynomial in t = 1 / (1 + z / 2)), fitted at Chebyshev's points.
_LOG_RATIO = np.vectorize(lambda t: math.log(math.erfc(2 / t - 2) / t) + (2 / t - 2) ** 2)
_ERFC = np.polynomial.Chebyshev.interpolate(_LOG_RATIO, 14, [0.1, 1])


@np.errstate(over="ignore")
def _share(g: np.ndarray, kind: str, alpha: float) -> np.ndarray:
    """f(g) / g"""
    if kind == "gelu":
        z = np.minimum(np.abs(g).astype(float) * math.sqrt(0.5), 18)
        tail = np.exp(_ERFC(t := 1 / (1 + z / 2)) - z * z) * t / 2
        return np.where(g < 0, tail, 1 - tail).astype(F32)
    slope = F32(alpha) if kind == "silu" else math.sqrt(8 / math.pi) * (1 + 0.044715 * g * g)
    return 1 / (1 + np.exp(-slope * g))


def _gated(
    g: np.ndarray, u: np.ndarray, kind: str, limit: float | None, alpha: float, beta: float
) -> np.ndarray:
    if limit is not None:
        g, u = np.minimum(g, limit), u.clip(-limit, limit)
    return g * _share(g, kind, alpha) * (u + beta)


@kernelgate.kernel("glu")
def glu(
    gate: np.ndarray,
    up: np.ndarray,
    y: np.ndarray,
    *,
    kind: str,
    limit: float | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
) -> None:
    for rows in slabs(*y.shape):
        y[rows] = _gated(widened(gate[rows]), widened(up[rows]), kind, limit, alpha, beta)


@kernelgate.kernel("moe", profile="f32")
def moe(
    x: np.ndarray,
    w1: np.ndarray,
    w2: np.ndarray,
    ids: np.ndarray,
    weights: np.ndarray,
    y: np.ndarray,
    b1: np.ndarray | None = None,
    b2: np.ndarray | None = None,
    w1_scale: np.ndarray | None = None,
    w2_scale: np.ndarray | None = None,
    *,
    limit: float | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    format: str | None = None,
) -> None:
    def layer(
        rows: np.ndarray, e: int, w: np.ndarray, scale: np.ndarray | None, bias: np.ndarray | None
    ) -> np.ndarray:
        if scale is None:
            matrix = widened(w[e])
        else:
            matrix = fp4_values(w[e], scale[e], format) if format else block_scaled(w[e], scale[e])
        return rows @ matrix.T + (0 if bias is None else widened(bias[e]))

    total = np.zeros(y.shape, F32)
    for e in np.unique(ids[ids >= 0]):
        tokens = np.flatnonzero((ids == e).any(axis=1))
        gate, up = np.split(layer(widened(x[tokens]), e, w1, w1_scale, b1), 2, axis=1)
        output = layer(_gated(gate, up, "silu", limit, alpha, beta), e, w2, w2_scale, b2)
        total[tokens] += output * (weights[tokens] * (ids[tokens] == e)).sum(axis=1, keepdims=True)
    y[:] = total
