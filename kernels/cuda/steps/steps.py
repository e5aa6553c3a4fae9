"""Launches the small steps."""

from typing import TypeAlias

import cupy
import numpy as np

import kernelgate

from ..runtime.gpu import ceil_div
from ..runtime.launch import launch
from ..runtime.type_names import TYPE_NAMES

Array: TypeAlias = cupy.ndarray
_THREADS = 256


def _launch(name: str, threads: int, *arguments: object) -> None:
    launch("steps/steps.cu", name, ceil_div(threads, _THREADS), _THREADS, *arguments)


def _each(step: str, x: Array, y: Array, gate: Array | None = None, factor: float = 1.0) -> None:
    name = f"each<{TYPE_NAMES[x.dtype.name]}, Step::{step}>"
    _launch(name, x.size, x, gate, y, np.int64(x.size), x.shape[1], float(factor))


def _normalize(
    x: Array, gate: Array | None, weight: Array, bias: Array | None, y: Array, eps: float
) -> None:
    name = f"normalize<{TYPE_NAMES[x.dtype.name]}, {gate is None:d}>"
    _launch(name, 32 * len(x), x, gate, weight, bias, y, np.int64(len(x)), x.shape[1], float(eps))


@kernelgate.kernel("layer_norm", arrays="cupy", batch_invariant=True)
def layer_norm(x: Array, weight: Array, y: Array, bias: Array | None = None, *, eps: float) -> None:
    _normalize(x, None, weight, bias, y, eps)


@kernelgate.kernel("gated_rmsnorm", arrays="cupy", batch_invariant=True)
def gated_rmsnorm(x: Array, gate: Array, weight: Array, y: Array, *, eps: float) -> None:
    _normalize(x, gate, weight, None, y, eps)


@kernelgate.kernel("sigmoid_gate", arrays="cupy", batch_invariant=True)
def sigmoid_gate(x: Array, gate: Array, y: Array) -> None:
    _each("sigmoid_gate", x, y, gate)


@kernelgate.kernel("row_gate", arrays="cupy", batch_invariant=True)
def row_gate(x: Array, gate: Array, y: Array) -> None:
    _each("row_gate", x, y, gate)


@kernelgate.kernel("delta_gates", arrays="cupy", batch_invariant=True)
def delta_gates(a: Array, b: Array, a_log: Array, dt_bias: Array, g: Array, beta: Array) -> None:
    name = f"delta_gates<{TYPE_NAMES[a.dtype.name]}>"
    _launch(name, a.size, a, b, a_log, dt_bias, g, beta, np.int64(a.size), a.shape[1])


@kernelgate.kernel("activate", arrays="cupy", batch_invariant=True)
def activate(x: Array, y: Array, *, kind: str) -> None:
    _each(kind, x, y)


@kernelgate.kernel("cap_logits", arrays="cupy", batch_invariant=True)
def cap_logits(x: Array, y: Array, *, cap: float) -> None:
    _each("cap_logits", x, y, factor=cap)


@kernelgate.kernel("multiply", arrays="cupy", batch_invariant=True)
def multiply(x: Array, y: Array, *, factor: float) -> None:
    _each("multiply", x, y, factor=factor)
