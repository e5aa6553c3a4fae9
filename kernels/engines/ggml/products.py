"""ggml_mul_mat, and the graph of ggml_mul_mat_id that llama.cpp builds for a layer of experts."""

from typing import Any

import numpy as np

import kernelgate

from .._engine import require
from .graph import Node, Stored, fill, op, plus
from .library import backend, has

_GATES = {"silu": "swiglu_split", "gelu": "geglu_erf_split", "gelu_tanh": "geglu_split"}
# GPUs cut float32 operands to TF32 or to f16. Before 1.0, experts cannot ask for float32 sums.
_GEMM_PROFILE, _MOE_PROFILE = "f32", "half"
if backend().name != "cpu":
    _GEMM_PROFILE, _MOE_PROFILE = "tf32", "tf32" if backend().version >= (1,) else "f16_sums"


def _product(name: str, *operands: Any, asks: bool = True) -> Node:
    """A GPU may sum in f16 unless it is asked not to."""
    node = op(name, *operands)
    return node.summed_in_float32("ggml_mul_mat_set_prec") if asks else node


@kernelgate.kernel("matvec", profile="q8")
def matvec(w: np.ndarray, x: np.ndarray, y: np.ndarray, qtype: str) -> None:
    fill((y, _product("mul_mat", Stored(w, qtype), x)))


@kernelgate.kernel("gemm", profile=_GEMM_PROFILE)
def mul_mat(x: np.ndarray, w: np.ndarray, y: np.ndarray, bias: np.ndarray | None = None) -> None:
    fill((y, plus(_product("mul_mat", Stored(w), x), bias)))


def _takes_gate(limit: float | None, alpha: float, beta: float, kind: str = "silu") -> bool:
    if limit is None:
        return require((alpha, beta) == (1, 0), "alpha and beta come with a limit")
    require(kind == "silu", "only SiLU has a limit")
    is_clamped = (alpha, beta) == (1, 0) and has("ggml_swiglu_clamp")
    return require(is_clamped or beta == 1, "a clamped gate, or gpt-oss's")


def _gated(gate: Any, up: Any, kind: str, limit: float | None, alpha: float, beta: float) -> Node:
    if limit is None:
        return op(_GATES[kind], gate, up)
    if beta:
        return op("swiglu_oai", gate, up, float(alpha), float(limit))
    return op("swiglu_clamp", gate, up, float(limit))


@kernelgate.kernel("glu", profile=backend().math_profile, takes=_takes_gate)
def glu(
    gate: np.ndarray,
    up: np.ndarray,
    y: np.ndarray,
    kind: str,
    limit: float | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
) -> None:
    fill((y, _gated(gate, up, kind, limit, alpha, beta)))


def _moe_takes(
    ids: np.ndarray, w1_scale: np.ndarray | None, limit: float | None, alpha: float, beta: float
) -> bool:
    require(w1_scale is None, "it has neither block fp8 nor 16-bit activations for mxfp4")
    require(ids.min() >= 0 and np.diff(np.sort(ids)).all(), "a token's experts are distinct")
    return _takes_gate(limit, alpha, beta)


@kernelgate.kernel("moe", profile=_MOE_PROFILE, takes=_moe_takes)
def mul_mat_id(
    x: np.ndarray,
    w1: np.ndarray,
    w2: np.ndarray,
    ids: np.ndarray,
    weights: np.ndarray,
    y: np.ndarray,
    b1: np.ndarray | None = None,
    b2: np.ndarray | None = None,
    limit: float | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
) -> None:
    def project(rows: Any, w: np.ndarray, bias: np.ndarray | None) -> Node:
        product = _product("mul_mat_id", Stored(w), rows, ids, asks=backend().version >= (1,))
        return product if bias is None else op("add_id", product, bias, ids)

    tokens, biases = x[:, None], [None, None] if b1 is None else np.split(b1, 2, 1)
    gate, up = (project(tokens, w, b) for w, b in zip(np.split(w1, 2, 1), biases, strict=True))
    outs = project(_gated(gate, up, "silu", limit, alpha, beta), w2, b2)
    weighted = op("mul", outs, weights[..., None])
    fill((y, op("sum_rows", op("cont", op("transpose", weighted)))))
