"""ggml_mul_mat, and the graph of ggml_mul_mat_id that llama.cpp builds for a layer of experts."""

from ctypes import c_void_p

import numpy as np

import kernelgate

from .._engine import require
from .library import Graph, new_graph

_GATES = {"silu": "swiglu_split", "gelu": "geglu_erf_split", "gelu_tanh": "geglu_split"}


def _activation(graph: Graph, array: np.ndarray) -> c_void_p:
    """llama.cpp keeps them in float32."""
    return graph.tensor(array.astype(np.float32))


@kernelgate.kernel("matvec", profile="q8")
def matvec(w: np.ndarray, x: np.ndarray, *, qtype: str) -> np.ndarray:
    with new_graph() as graph:
        y = graph.op("mul_mat", graph.tensor(w, qtype), graph.tensor(x))
        return graph.compute(y, (len(x), len(w)))


@kernelgate.kernel("gemm")
def mul_mat(x: np.ndarray, w: np.ndarray, bias: np.ndarray | None = None) -> np.ndarray:
    with new_graph() as graph:
        y = graph.op("mul_mat", graph.tensor(w), _activation(graph, x))
        graph.sum_in_float32(y, "ggml_mul_mat_set_prec")
        if bias is not None:
            y = graph.op("add", y, _activation(graph, bias))
        return graph.compute(y, (len(x), len(w))).astype(x.dtype)


def _takes_gate(limit: float | None, alpha: float, beta: float, kind: str = "silu") -> bool:
    is_gpt_oss = kind == "silu" and limit is not None and beta == 1
    return require(is_gpt_oss or (limit, alpha, beta) == (None, 1, 0), "a plain gate, or gpt-oss's")


def _gated(
    graph: Graph, halves: list[c_void_p], kind: str, limit: float | None, alpha: float
) -> c_void_p:
    if limit is None:
        return graph.op(_GATES[kind], *halves)
    return graph.op("swiglu_oai", *halves, float(alpha), float(limit))


@kernelgate.kernel("glu", takes=_takes_gate)
def glu(
    gate: np.ndarray,
    up: np.ndarray,
    kind: str,
    limit: float | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
) -> np.ndarray:
    with new_graph() as graph:
        y = _gated(graph, [_activation(graph, half) for half in (gate, up)], kind, limit, alpha)
        with np.errstate(over="ignore"):
            return graph.compute(y, gate.shape).astype(gate.dtype)


def _moe_takes(
    ids: np.ndarray, w1_scale: np.ndarray | None, limit: float | None, alpha: float, beta: float
) -> bool:
    require(w1_scale is None, "it has neither block fp8 nor 16-bit activations for mxfp4")
    require(ids.min() >= 0 and np.diff(np.sort(ids)).all(), "a token's experts are distinct")
    return _takes_gate(limit, alpha, beta)


@kernelgate.kernel("moe", profile="half", takes=_moe_takes)
def mul_mat_id(
    x: np.ndarray,
    w1: np.ndarray,
    w2: np.ndarray,
    ids: np.ndarray,
    weights: np.ndarray,
    b1: np.ndarray | None = None,
    b2: np.ndarray | None = None,
    limit: float | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
) -> np.ndarray:
    with new_graph() as graph:
        chosen, tokens = graph.tensor(ids), _activation(graph, x[:, None])

        def project(rows: c_void_p, w: np.ndarray, bias: np.ndarray | None) -> c_void_p:
            y = graph.op("mul_mat_id", graph.tensor(w), rows, chosen)
            return y if bias is None else graph.op("add_id", y, _activation(graph, bias), chosen)

        biases = [None, None] if b1 is None else np.split(b1, 2, 1)
        halves = [project(tokens, w, b) for w, b in zip(np.split(w1, 2, 1), biases, strict=True)]
        outs = project(_gated(graph, halves, "silu", limit, alpha), w2, b2)
        outs = graph.op("mul", outs, graph.tensor(weights[..., None]))
        y = graph.op("sum_rows", graph.op("cont", graph.op("transpose", outs)))
        return graph.compute(y, x.shape).astype(x.dtype)
