"""Formulas that between them use every primitive step and every role."""

from typing import Literal

import numpy as np

from kernelgate.gen import either, erf, index, may_round, offsets, operation, state, tensor


@operation(gate="rows n", up="rows n", y="rows n")
def swiglu(gate, up, *, limit=None):
    if limit:
        gate, up = np.minimum(gate, limit), np.clip(up, -limit, limit)
    return may_round(gate / (1 + np.exp(-gate))) * up


swiglu = swiglu.using(typical={"limit": 7.0})


@operation(x="tokens both", y="tokens n")
def geglu(x, *, kind: Literal["erf", "tanh"] = "erf"):
    g, up = np.split(x, 2, axis=-1)
    t = erf(g / np.sqrt(2)) if kind == "erf" else np.tanh(0.7978845608 * (g + 0.044715 * g**3))
    return may_round(0.5 * g * (1 + t)) * up


@operation(logits="rows n", labels=index("rows", into="n"), loss=tensor("rows", "f32"))
def cross_entropy(logits, labels):
    peak = logits.max(axis=-1)
    total = np.exp(logits - peak[:, None]).sum(axis=-1)
    return peak + np.log(total) - logits[np.arange(len(labels)), labels]


@operation(q="b s head_dim", k="b t head_dim", v="b t head_dim", out="b s head_dim")
def attention(q, k, v):
    scores = np.einsum("bsd,btd->bst", q, k) / np.sqrt(q.shape[-1])
    p = np.exp(scores - scores.max(-1, keepdims=True))
    return may_round(p) @ v / p.sum(-1, keepdims=True)


@operation(x="rows n", gain="n", w1="h n", w2="m h", y="rows m")
def mlp(x, gain, w1, w2):
    h = may_round(x * ((x**2).mean(-1, keepdims=True) + 1e-6) ** -0.5 * gain)
    return may_round(np.maximum(h @ w1.T, 0)) @ w2.T


@operation(g="rows n", y="rows n", least=tensor("rows", optional=True))
def decays(g):
    softplus = np.where(g > 20, g, either(np.log1p(np.exp(g)), np.log(1 + np.exp(g))))
    return np.cumsum(-softplus, axis=-1), g.min(axis=-1)


@operation(x="tokens head_dim", positions=tensor("tokens", "i32"), y="tokens head_dim")
def turn(x, positions, *, theta=1e4):
    angle = positions[:, None] * theta ** (-np.arange(0, x.shape[1], 2) / x.shape[1])
    y = np.empty_like(x)
    y[:, ::2] = x[:, ::2] * np.cos(angle) - x[:, 1::2] * np.sin(angle)
    y[:, 1::2] = x[:, 1::2] * np.cos(angle) + x[:, ::2] * np.sin(angle)
    return y


@operation(p=state("rows n"), g="rows n", v=state("rows n"))
def rmsprop(p, g, v, *, rate=0.01):
    v = 0.99 * v + 0.01 * g * g
    return p - rate * g / (np.sqrt(v) + 1e-8), v


@operation(x="rows n", y="rows n")
def batchnorm(x):
    return (x - x.mean(0)) / np.sqrt(x.var(0) + 1e-5)


@operation(x="tokens n", starts=offsets("sequences", of="tokens"), y="sequences n")
def pool(x, starts):
    return np.stack([x[starts[b] : starts[b + 1]].sum(0) for b in range(len(starts) - 1)])


@operation(cache=state("slots n"), k="tokens n", places=index("tokens", into="slots", dtype="i64"))
def append(cache, k, places):
    cache[places] = k
    return cache
