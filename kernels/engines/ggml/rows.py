"""Norms, softmax and the small steps, as llama.cpp's models build them.

Its converter stores 1 + weight and -exp(a_log) in the model's file. Here they are nodes.
"""

import numpy as np

import kernelgate

from .graph import fill, op, plus
from .library import backend


@kernelgate.kernel("rmsnorm")
def rms_norm(
    x: np.ndarray,
    weight: np.ndarray,
    y: np.ndarray,
    eps: float,
    residual: np.ndarray | None = None,
    residual_out: np.ndarray | None = None,
    weight_offset: float = 0.0,
    weight_dtype: str | None = None,  # the tensors carry their types
    out_dtype: str | None = None,
) -> None:
    gain = op("scale_bias", weight, 1.0, float(weight_offset)) if weight_offset else weight
    total = op("add", x, residual)
    normed = op("mul", op("rms_norm", x if residual is None else total, float(eps)), gain)
    fill((y, normed), *([] if residual_out is None else [(residual_out, total)]))


@kernelgate.kernel("layer_norm")
def norm(
    x: np.ndarray, weight: np.ndarray, y: np.ndarray, eps: float, bias: np.ndarray | None = None
) -> None:
    fill((y, plus(op("mul", op("norm", x, float(eps)), weight), bias)))


@kernelgate.kernel("gated_rmsnorm")
def gated_rms_norm(
    x: np.ndarray, gate: np.ndarray, weight: np.ndarray, y: np.ndarray, eps: float
) -> None:
    fill((y, op("mul", op("mul", op("rms_norm", x, float(eps)), weight), op("silu", gate))))


@kernelgate.kernel("softmax")
def soft_max_ext(
    x: np.ndarray, y: np.ndarray, scale: float = 1.0, out_dtype: str | None = None
) -> None:
    fill((y, op("soft_max_ext", x, None, float(scale), 0.0)))


@kernelgate.kernel("sigmoid_gate")
@kernelgate.kernel("row_gate")
def sigmoid(x: np.ndarray, gate: np.ndarray, y: np.ndarray) -> None:
    fill((y, op("mul", x, op("sigmoid", gate))))


@kernelgate.kernel("delta_gates")
def softplus(
    a: np.ndarray,
    b: np.ndarray,
    a_log: np.ndarray,
    dt_bias: np.ndarray,
    g: np.ndarray,
    beta: np.ndarray,
) -> None:
    decay = op("mul", op("softplus", op("add", a, dt_bias)), op("neg", op("exp", a_log)))
    fill((g, decay), (beta, op("sigmoid", b)))


@kernelgate.kernel("activate", profile=backend().math_profile)
def unary(x: np.ndarray, y: np.ndarray, kind: str) -> None:
    by_kind = {
        "gelu": op("gelu_erf", x),
        "gelu_tanh": op("gelu", x),
        "relu2": op("sqr", op("relu", x)),
    }
    fill((y, by_kind[kind]))


@kernelgate.kernel("cap_logits", profile=backend().math_profile)
def tanh(x: np.ndarray, y: np.ndarray, cap: float) -> None:
    fill((y, op("scale", op("tanh", op("scale", x, 1 / cap)), float(cap))))


@kernelgate.kernel("multiply")
def scale(x: np.ndarray, y: np.ndarray, factor: float) -> None:
    fill((y, op("scale", x, float(factor))))
