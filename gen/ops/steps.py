"""The small steps between a model's large kernels. Each is a formula over rows of a width."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import cycle, product
from typing import Annotated, Any, Literal

import click
import numpy as np

from ..define.axes import tensor
from ..define.faults import changed
from ..define.kinds import HAZARDS, Kind, as_drawn, probes
from ..define.marks import may_estimate
from ..define.operation import Draft, Operation, operation
from ..define.sizes import TYPES, Size, rows_at, rows_draft
from ..define.traced import erf, may_round
from .edits import FAST_TANH

Eps = Annotated[float, click.FloatRange(1e-30, 1), (1e-5, 1e-12, 0.3)]
Factor = Annotated[float, click.FloatRange(2.0**-12, 2.0**12), (0.22, 50.0)]


def _sigmoid(z: Any) -> Any:
    return 1 / (1 + np.exp(-z))


@operation(x="rows n", weight="n", bias="n", y="rows n")
def layer_norm(x: Any, weight: Any, bias: Any = None, *, eps: Eps) -> Any:
    centred = x - x.mean(axis=-1, keepdims=True)
    normed = may_round(centred / np.sqrt((centred * centred).mean(axis=-1, keepdims=True) + eps))
    return normed * weight if bias is None else normed * weight + bias


@operation(x="rows n", gate="rows n", weight="n", y="rows n")
def gated_rmsnorm(x: Any, gate: Any, weight: Any, *, eps: Eps) -> Any:
    inner = x
    normed = inner / np.sqrt((inner * inner).mean(axis=-1, keepdims=True) + eps)
    opened = gate * _sigmoid(gate)
    return may_round(may_round(normed) * weight) * opened


@operation(x="rows n", gate="rows n", y="rows n")
def sigmoid_gate(x: Any, gate: Any) -> Any:
    return x * may_round(_sigmoid(gate))


@operation(x="rows n", gate="rows 1", y="rows n")
def row_gate(x: Any, gate: Any) -> Any:
    return x * may_round(_sigmoid(gate))


@operation(
    a="rows n",
    b="rows n",
    a_log=tensor("n", "f32"),
    dt_bias=tensor("n", "f32"),
    g=tensor("rows n", "f32"),
    beta=tensor("rows n", "f32"),
)
def delta_gates(a: Any, b: Any, a_log: Any, dt_bias: Any) -> Any:
    z = a + dt_bias
    softplus = np.maximum(z, 0) + np.log(1 + np.exp(-np.abs(z)))  # kernels need not use log1p
    return -np.exp(a_log) * softplus, may_round(_sigmoid(b))


@operation(x="rows n", y="rows n")
def activate(x: Any, *, kind: Literal["gelu", "gelu_tanh", "relu2"]) -> Any:
    if kind == "relu2":
        return np.square(np.maximum(x, 0))
    if kind == "gelu":
        return 0.5 * x * (1 + erf(x * 0.5**0.5))
    tanh = may_estimate(np.tanh(_TANH * (x + 0.044715 * x * x * x)), "fast")
    return 0.5 * x * (1 + tanh)


@operation(x="rows n", y="rows n")
def cap_logits(x: Any, *, cap: Factor) -> Any:
    tanh = may_estimate(np.tanh(may_round(x / cap, "half")), "fast")
    return cap * may_round(tanh, "half")


@operation(x="rows n", y="rows n")
def multiply(x: Any, *, factor: Factor) -> Any:
    return x * factor


_TANH = (2 / np.pi) ** 0.5
_VALUES = ("tiny", "large", "offset", "one-signed", "zeros", "outliers", "ramps")
_TAILS = ((3, 1), (5, 7), (9, 33), (3, 255), (7, 769), (2, 2880), (2, 4097), (1, 8200))
_ENDS = "Widths that fill no whole vector, warp or block, and odd row counts."


def _kind(op: Operation, name: str, params: dict[str, Any], with_bias: bool) -> Kind:
    hazard, edit = HAZARDS.get(name) or (
        (_ENDS, probes) if name == "tails" else ("Ordinary values, at a model's size.", as_drawn)
    )
    edits = {one: edit for one in op.inputs if one in ("x", "gate", "a", "b")}
    return Kind(hazard, edits | {"bias": as_drawn} if with_bias else edits, params)


def _draft(op: Operation, name: str, size: Size, params: dict[str, Any], bias: bool) -> Draft:
    made = rows_draft(op, name, _kind(op, name, params, bias), size, flops=4 * (name == "model"))
    words = [made.id, *(f"{key}={value}" for key, value in params.items()), *["bias"] * bias]
    return replace(made, id="-".join(words))


def _cases(op: Operation, settings: list[dict[str, Any]]) -> Iterator[Draft]:
    options = list(product(settings, [True, False] if "bias" in op.inputs else [False]))
    for dtype in TYPES:
        for name, (n, turn) in product(_VALUES, ((40, 0), (128, 1), (301, 2))):
            for params, bias in options if n == 128 else [options[turn % len(options)]]:
                yield _draft(op, name, Size(dtype, 4, n), params, bias)
        for (rows, n), option in zip(_TAILS, cycle(options)):
            yield _draft(op, "tails", Size(dtype, rows, n), *option)
    yield _draft(op, "tails", Size(TYPES[1], 66000, 8, period=13), *options[-1])
    if "weight" in op.inputs:  # the norms
        yield _draft(op, "tails", Size(TYPES[0], 1, 70001), *options[0])
    for rows in 1, 512:
        yield _draft(op, "model", Size(TYPES[2], rows, 4096, period=min(rows, 3)), *options[0])


def _at_shape(op: Operation, g: Any) -> Iterator[Draft]:
    params = {name: getattr(g, name) for name in op.signature.params}
    biases = [True, False] if "bias" in op.inputs else [False]
    for size, name, bias in product(rows_at(g), ("model", "tails", *_VALUES), biases):
        yield _draft(op, name, size, params, bias)


def _step(op: Operation, wrong: dict[str, Any], **values: list[Any]) -> Operation:
    """`values` are those of its parameter, the usual one first."""
    settings = [{key: value} for key, each in values.items() for value in each] or [{}]
    has_tanh = op in (activate, cap_logits)
    profiles = ["f32", *["half"] * (op is cap_logits), *["fast"] * has_tanh]
    op = op.using(family="steps", profiles=profiles, typical=settings[0])
    return op.using(
        cases=partial(_cases, op, settings),
        at_shape=partial(_at_shape, op),
        variants=changed(op, FAST_TANH, "fast") if has_tanh else [],
        mistakes=changed(op, wrong),
    )


_AS_SILU = {"the gate is SiLU, not a sigmoid": {"y": lambda x, gate: x * gate * _sigmoid(gate)}}
OPERATIONS = [
    _step(layer_norm, {"the mean is not subtracted": {"centred": lambda x: x}}, eps=[1e-5, 1e-6]),
    _step(
        gated_rmsnorm,
        {
            "the gate comes before the norm, as in Mamba 2": {
                "inner": lambda x, gate: x * gate * _sigmoid(gate),
                "opened": lambda opened: np.ones_like(opened),
            },
            "the gate is a sigmoid, not SiLU": {"opened": lambda gate: _sigmoid(gate)},
            "1 is added to the weight": {"weight": lambda weight: weight + 1},
        },
        eps=[1e-6, 1e-5],
    ),
    _step(sigmoid_gate, _AS_SILU),
    _step(
        row_gate,
        _AS_SILU | {"the first row's gate serves all": {"gate": lambda gate: gate[:1] + 0 * gate}},
    ),
    _step(
        delta_gates,
        {
            "softplus overflows": {"softplus": lambda z: np.log1p(np.exp(z.astype(np.float32)))},
            "dt_bias is ignored": {"z": lambda a: a},
            "g is the decay, not its logarithm": {"g": lambda g: np.exp(g)},
        },
    ),
    _step(
        activate,
        {"one GELU stands for the other": {"kind": lambda kind: kind.removesuffix("_tanh")}},
        kind=["gelu", "gelu_tanh", "relu2"],
    ),
    _step(cap_logits, {"the cap clamps": {"y": lambda x, cap: x.clip(-cap, cap)}}, cap=[30.0, 2.5]),
    _step(multiply, {"it divides": {"factor": lambda factor: 1 / factor}}, factor=[12.0, 0.22]),
]
