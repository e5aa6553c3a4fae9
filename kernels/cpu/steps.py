"""The small steps, in float32."""

import numpy as np

import kernelgate

from .moe import _share

F32 = np.float32


@np.errstate(over="ignore")
def _sigmoid(z: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-z.astype(F32)))


def _normed(x: np.ndarray, weight: np.ndarray, eps: float) -> np.ndarray:
    return x / np.sqrt(np.square(x).mean(axis=1, keepdims=True) + F32(eps)) * weight.astype(F32)


@kernelgate.kernel("layer_norm")
def layer_norm(
    x: np.ndarray, weight: np.ndarray, y: np.ndarray, bias: np.ndarray | None = None, *, eps: float
) -> None:
    x = x.astype(F32)
    normed = _normed(x - x.mean(axis=1, keepdims=True), weight, eps)
    y[:] = normed if bias is None else normed + bias.astype(F32)


@kernelgate.kernel("gated_rmsnorm")
def gated_rmsnorm(
    x: np.ndarray, gate: np.ndarray, weight: np.ndarray, y: np.ndarray, *, eps: float
) -> None:
    y[:] = _normed(x.astype(F32), weight, eps) * (gate.astype(F32) * _sigmoid(gate))


@kernelgate.kernel("sigmoid_gate")
@kernelgate.kernel("row_gate")
def sigmoid_gate(x: np.ndarray, gate: np.ndarray, y: np.ndarray) -> None:
    y[:] = x.astype(F32) * _sigmoid(gate)


@kernelgate.kernel("delta_gates")
def delta_gates(
    a: np.ndarray,
    b: np.ndarray,
    a_log: np.ndarray,
    dt_bias: np.ndarray,
    g: np.ndarray,
    beta: np.ndarray,
) -> None:
    g[:] = -np.exp(a_log) * np.logaddexp(a.astype(F32) + dt_bias, F32(0))
    beta[:] = _sigmoid(b)


@kernelgate.kernel("activate")
@np.errstate(over="ignore")
def activate(x: np.ndarray, y: np.ndarray, *, kind: str) -> None:
    x = x.astype(F32)
    if kind == "relu2":
        y[:] = np.square(np.maximum(x, 0))
    else:
        y[:] = x * _share(x, kind, 1)


@kernelgate.kernel("cap_logits")
def cap_logits(x: np.ndarray, y: np.ndarray, *, cap: float) -> None:
    y[:] = F32(cap) * np.tanh(x.astype(F32) / F32(cap))


@kernelgate.kernel("multiply")
def multiply(x: np.ndarray, y: np.ndarray, *, factor: float) -> None:
    y[:] = x.astype(F32) * F32(factor)
