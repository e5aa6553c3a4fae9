"""ggml_gated_delta_net and ggml_ssm_conv. A call has sequences of one length, and their states."""

from collections.abc import Iterator

import numpy as np

import kernelgate

from .._engine import require
from .._sequences import runs_of
from .graph import Node, compute, op, plus
from .library import backend


def _calls(offsets: np.ndarray, slots: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The rows [sequences, tokens] and the slots of each. Padding is left out."""
    slots = slots[np.diff(offsets) > 0]
    for run in runs_of(offsets, offsets):
        rows = run.first_query + np.arange(run.count * run.queries).reshape(run.count, -1)
        own, slots = np.split(slots, [run.count])
        if (real := own >= 0).any():
            yield rows[real], own[real]


def _l2_normed(x: np.ndarray) -> Node:
    """As build_gdn_l2_norm. ggml_l2_norm has eps as a floor."""
    width = x.shape[-1]
    return op("scale", op("rms_norm", x, 1e-6 / width), width**-0.5)


def _takes(q: np.ndarray, v: np.ndarray, offsets: np.ndarray, scale: float) -> bool:
    require(backend().version[:2] != (0, 14), "its arguments changed during ggml 0.14; use 0.15")
    require(q.shape[2] == v.shape[2], "Dk equals Dv")
    require(abs(scale * q.shape[2] ** 0.5 - 1) < 2**-23, "its scale is 1 / √Dk")
    return bool(runs_of(offsets, offsets))


@kernelgate.kernel("gated_delta_rule", profile="f32", takes=_takes)
def gated_delta_net(
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    g: np.ndarray,
    beta: np.ndarray,
    offsets: np.ndarray,
    slots: np.ndarray,
    state: np.ndarray,
    out: np.ndarray,
    l2norm: bool = False,
) -> None:
    """Its value head h reads key head h mod H, and its state is transposed."""
    heads = np.arange(v.shape[1]).reshape(q.shape[1], -1).T.ravel()
    out[...] = 0  # for padding
    for rows, own in _calls(offsets, slots):
        at, held = (rows[..., None], heads), (own[:, None], heads)
        before = state[held].swapaxes(2, 3)
        qk = [_l2_normed(x[rows]) if l2norm else x[rows] for x in (q, k)]
        last = (before, 1) if backend().version > (0, 15) else (before.reshape(len(own), 1, -1),)
        gates = g[at][..., None], beta[at][..., None]
        (packed,) = compute(op("gated_delta_net", *qk, v[at], *gates, *last))
        out[at] = packed[: -before.size].reshape(*rows.shape, *v.shape[1:])
        state[held] = packed[-before.size :].reshape(before.shape).swapaxes(2, 3)


@kernelgate.kernel("causal_conv1d", takes=lambda offsets: bool(runs_of(offsets, offsets)))
def ssm_conv(
    x: np.ndarray,
    weight: np.ndarray,
    offsets: np.ndarray,
    slots: np.ndarray,
    state: np.ndarray,
    y: np.ndarray,
    silu: bool,
    bias: np.ndarray | None = None,
) -> None:
    y[...] = 0  # for padding
    for rows, own in _calls(offsets, slots):
        joined = op("concat", state[own], op("transpose", x[rows]), 0)
        summed = plus(op("ssm_conv", joined, weight), bias)
        values, inputs = compute(op("silu", summed) if silu else summed, joined)
        y[rows] = values.reshape(*rows.shape, -1)
        state[own] = inputs.reshape(len(own), x.shape[1], -1)[..., rows.shape[1] :]
