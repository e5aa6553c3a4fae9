"""Launches the small steps."""

from typing import TypeAlias

import cupy
import numpy as np

import kernelgate

from ..runtime.elementwise import THREADS, grid_for, vector_for
from ..runtime.launch import gpu, launch
from ..runtime.rows import launch_rows, rows_scratch_bytes, types_of
from ..runtime.type_names import type_name

Array: TypeAlias = cupy.ndarray


def _launch(name: str, grid: int, *arguments: object) -> None:
    if grid:
        launch("steps/steps.cu", name, grid, THREADS, *arguments)


def _each(step: str, x: Array, y: Array, gate: Array | None = None, factor: float = 1.0) -> None:
    vector = vector_for(x.size, x.itemsize, gpu())
    if step == "row_gate" and x.shape[1] % vector:
        vector = 1
    name = f"each<{type_name(x.dtype)}, {vector}, Step::{step}>"
    _launch(name, grid_for(x.size, vector), x, gate, y, np.int64(x.size), x.shape[1], float(factor))


def _norm(op: str, scratch: Array, eps: float, y: Array, x: Array, *others: Array | None) -> None:
    name = f"{op}<{types_of(x)}, {{}}>"
    # With three tensors in registers, four vectors of each would slow a call of few rows.
    launch_rows("steps/norms.cu", name, [eps], [x, *others], [y], scratch, held=2)


@kernelgate.kernel("layer_norm", arrays="cupy", batch_invariant=True, scratch=rows_scratch_bytes)
def layer_norm(
    x: Array, weight: Array, y: Array, scratch: Array, bias: Array | None = None, *, eps: float
) -> None:
    _norm("layer_norm", scratch, eps, y, x, weight, bias)


@kernelgate.kernel("gated_rmsnorm", arrays="cupy", batch_invariant=True, scratch=rows_scratch_bytes)
def gated_rmsnorm(
    x: Array, gate: Array, weight: Array, y: Array, scratch: Array, *, eps: float
) -> None:
    _norm("gated_rmsnorm", scratch, eps, y, x, weight, gate)


@kernelgate.kernel("sigmoid_gate", arrays="cupy", batch_invariant=True)
def sigmoid_gate(x: Array, gate: Array, y: Array) -> None:
    _each("sigmoid_gate", x, y, gate)


@kernelgate.kernel("row_gate", arrays="cupy", batch_invariant=True)
def row_gate(x: Array, gate: Array, y: Array) -> None:
    _each("row_gate", x, y, gate)


@kernelgate.kernel("delta_gates", arrays="cupy", batch_invariant=True)
def delta_gates(a: Array, b: Array, a_log: Array, dt_bias: Array, g: Array, beta: Array) -> None:
    name = f"delta_gates<{type_name(a.dtype)}>"
    _launch(name, grid_for(a.size, 1), a, b, a_log, dt_bias, g, beta, np.int64(a.size), a.shape[1])


@kernelgate.kernel("activate", arrays="cupy", batch_invariant=True)
def activate(x: Array, y: Array, *, kind: str) -> None:
    _each(kind, x, y)


@kernelgate.kernel("cap_logits", arrays="cupy", batch_invariant=True)
def cap_logits(x: Array, y: Array, *, cap: float) -> None:
    _each("cap_logits", x, y, factor=cap)


@kernelgate.kernel("multiply", arrays="cupy", batch_invariant=True)
def multiply(x: Array, y: Array, *, factor: float) -> None:
    _each("multiply", x, y, factor=factor)
