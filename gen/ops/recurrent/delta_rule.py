"""gated_delta_rule: for each token of a sequence, and each value head,

    S = exp(g) · S;    S = S + k ⊗ (beta · (v - Sᵀk));    out = scale · Sᵀq

Sequence b starts from state[slots[b]] and leaves its last S there. Slot -1 is padding: it writes
no state, and its output is unspecified. Value head h reads key head h div (Hv / H). With `l2norm`,
q and k are first divided by √(Σx² + 1e-6).

chunked: the matrix form. Every operand may be rounded to v's type, and decays may come from
         float32 running sums of g. The carried state stays float32.
f32:     float32 throughout.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from kernelgate.dtypes import BF16, F16, F32, F64, cast
from kernelgate.errors import Unsupported
from kernelgate.rules import Bounded
from kernelgate.rules.elementwise import per_bound

from ...define import axes
from ...define.bounds import SIGMAS, bounded, rounding_noise
from ...define.derive import Unbounded
from ...define.faults import to_tf32
from ...define.geometry import require
from ...define.operation import Arrays, Expected, Stage, Stages, models, operation
from ...define.roundings import truncated
from ..edits import only
from .batches import WRONG_SLOTS
from .delta_bounds import LONGEST_CHUNK, Arithmetic, Tokens, estimated, repeats_of, unit_inverse
from .delta_cases import at_shape, drafts

EPS = 1e-6
Pair = tuple[np.ndarray, np.ndarray]


def _same(values: np.ndarray, *_: Any) -> np.ndarray:
    return values


def _through(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return values.astype(dtype).astype(values.dtype)


def _squares(x: np.ndarray) -> np.ndarray:
    return np.square(x).sum(axis=-1, keepdims=True)


def unit(x: np.ndarray, eps: float = EPS) -> np.ndarray:
    return x / np.sqrt(_squares(x) + eps)


def key_heads(heads: int, keys: int) -> np.ndarray:
    return np.arange(heads) // (heads // keys)


def sequences(offsets: np.ndarray, slots: np.ndarray) -> Iterator[tuple[slice, int]]:
    """The rows and the slot of each sequence that has work to do."""
    for start, end, slot in zip(offsets, offsets[1:], slots, strict=False):
        if slot >= 0 and end > start:
            yield slice(start, end), slot


def step(s: np.ndarray, q: Any, k: Any, v: Any, decay: Any, beta: Any) -> Pair:
    """One token, whose q, k and v are [heads, 1, width]. Gives its output and the next state."""
    s = decay * s
    s = s + k.mT * (beta * (v - k @ s))
    return q @ s, s


def by_tokens(
    s: np.ndarray, q: Any, k: Any, v: Any, g: Any, beta: Any, dtype: np.dtype,
    *, step: Stage = step, exp: Stage = np.exp, carry: Stage = _same,
) -> Pair:  # fmt: skip
    out, decay = np.empty_like(v), exp(g)
    for t in range(q.shape[1]):
        out[:, t : t + 1], s = step(s, *(x[:, t : t + 1] for x in (q, k, v, decay, beta)))
        s = carry(s, dtype)
    return out, s


def _between(total: np.ndarray) -> np.ndarray:
    """The decay from each token to each later one."""
    return np.exp(np.where(np.tri(total.shape[1], dtype=bool), total - total.mT, -np.inf))


def _inverse(lower: np.ndarray, narrow: Stage) -> np.ndarray:
    """Of 1 + lower, by halves. Blocks of up to 16 are solved in the arrays' own type."""
    n = lower.shape[1]
    if n <= 16:
        return unit_inverse(lower)
    half, inverse = 1 << (n - 1).bit_length() - 1, np.zeros_like(lower)
    first = inverse[:, :half, :half] = _inverse(lower[:, :half, :half], narrow)
    second = inverse[:, half:, half:] = _inverse(lower[:, half:, half:], narrow)
    inverse[:, half:, :half] = -narrow(second) @ narrow(lower[:, half:, :half] @ narrow(first))
    return inverse


def by_chunks(
    s: np.ndarray, q: Any, k: Any, v: Any, g: Any, beta: Any, dtype: np.dtype,
    *, size: int = 64, first: int = 0, operand: Stage = _same, running: Stage = np.cumsum,
    between: Stage = _between, invert: Stage = _inverse, since: Stage = np.exp,
    causal: Stage = _same, carry: Stage = _same, has_w: bool = True,
) -> Pair:  # fmt: skip
    """The matrix form. Its first chunk is `first` tokens short."""

    def narrow(x: np.ndarray) -> np.ndarray:
        return operand(x, dtype)

    out = np.empty_like(v)
    for start in range(-first, q.shape[1], size):
        rows = np.s_[:, max(start, 0) : start + size]
        queries, keys, rates = narrow(q[rows]), narrow(k[rows]), narrow(beta[rows])
        total, copy = running(g[rows], axis=1), narrow(s)
        decays, decay = between(total), since(total)
        overlaps = np.tril(narrow(rates * keys) @ keys.mT * decays, -1)
        inverse = narrow(invert(narrow(overlaps), narrow))
        if has_w:
            w = narrow(inverse @ narrow(rates * decay * keys))
            u = narrow(inverse @ narrow(rates * v[rows])) - w @ copy
        else:
            u = inverse @ narrow(rates * (v[rows] - decay * (keys @ copy)))
        scores = narrow(causal(queries @ keys.mT * decays))
        out[rows] = decay * (queries @ copy) + scores @ narrow(u)
        s = carry(decay[:, -1:] * s + keys.mT @ narrow(decays[:, -1:].mT * u), dtype)
    return out, s


def reference(
    q: np.ndarray, k: np.ndarray, v: np.ndarray, g: np.ndarray, beta: np.ndarray,
    offsets: np.ndarray, slots: np.ndarray, state: np.ndarray, scale: float, l2norm: bool = False,
    *, dtype: np.dtype = F64, unit: Stage = unit, key_heads: Stage = key_heads,
    inputs: Stage = lambda *given: given, sequences: Stage = sequences, load: Stage = _same,
    scan: Stage = by_tokens, store: Stage = _same, finish: Stage = _same,
) -> Arrays:  # fmt: skip
    """The formula. Variants and mistakes replace its keyword-only stages."""
    arrays = inputs(*_by_head(q, k, v, g, beta, scale, l2norm, dtype, unit, key_heads))
    out, after = np.zeros(v.shape, dtype), state.astype(dtype)
    for rows, slot in sequences(offsets, slots):
        own, last = scan(load(after[slot]), *(x[:, rows] for x in arrays), v.dtype)
        out[rows], after[slot] = own.swapaxes(0, 1), store(last, after[slot])
    return {"out": finish(out, v.dtype), "state": after}


def _by_head(
    q: np.ndarray, k: np.ndarray, v: np.ndarray, g: np.ndarray, beta: np.ndarray, scale: float,
    l2norm: bool, dtype: np.dtype = F64, unit: Stage = unit, key_heads: Stage = key_heads,
) -> list[np.ndarray]:  # fmt: skip
    """q (scaled), k, v, g and beta, each [value heads, tokens, width]."""
    q, k, v, g, beta = (np.atleast_3d(x).astype(dtype).swapaxes(0, 1) for x in (q, k, v, g, beta))
    q, k = (unit(q), unit(k)) if l2norm else (q, k)
    heads = key_heads(len(v), len(k))
    return [q[heads] * scale, k[heads], v, g, beta]


def expect(
    q: np.ndarray, k: np.ndarray, v: np.ndarray, g: np.ndarray, beta: np.ndarray,
    offsets: np.ndarray, slots: np.ndarray, state: np.ndarray, scale: float, l2norm: bool = False,
    *, profile: str,
) -> Expected:  # fmt: skip
    """delta_bounds.py says why the rules are by hand."""
    is_chunked = profile == "chunked"
    arithmetic = Arithmetic(v.dtype if is_chunked else F32, q.shape[2])
    arrays = _by_head(q, k, v, g, beta, scale, l2norm)
    # A chunk's running sum may have begun in the sequence before, unless that is garbage.
    running = -np.cumsum(np.nan_to_num(arrays[3], neginf=0).clip(max=0), axis=1) * is_chunked
    running[:, LONGEST_CHUNK:] -= running[:, :-LONGEST_CHUNK].copy()
    out, radius, after, reach = *np.zeros((2, *v.shape)), state.astype(F64), np.zeros(state.shape)
    sequence, repeats = np.full(len(v), -1), 1.0
    for rows, slot in sequences(offsets, slots):
        own = [x[:, rows] for x in (*arrays, running)]
        tokens = Tokens(*own, repeats_of(own[1], own[4]))  # type: ignore[call-arg]
        one, last = estimated(tokens, after[slot], arithmetic, is_chunked)
        out[rows], radius[rows] = one.value.swapaxes(0, 1), one.radius.swapaxes(0, 1)
        after[slot], reach[slot], sequence[rows] = last.value, last.radius, slot
        repeats = max(repeats, tokens.repeats.max())
    if not (np.isfinite(radius).all() and np.isfinite(reach).all()):
        raise Unbounded("the recurrence is not finite; keep g at most 0, and beta · |k|² at most 2")
    # The elements of a row share the errors of its scores, so none counts as independent.
    specified = np.broadcast_to(sequence[:, None, None] >= 0, v.shape)
    rule = bounded("out", out, v.dtype, drift=radius, span=v[:1].size, leans=v.dtype != F32,
                   specified=None if specified.all() else specified.copy())  # fmt: skip
    if arithmetic.operands != F32 and repeats == 1 and specified.any():
        rule = _with_gain_limit(rule, radius / SIGMAS, sequence, arithmetic)
    rules = [rule, bounded("state", after, F32, drift=reach, span=state[0, 0].size)]
    return Expected({"out": cast(out, v.dtype), "state": cast(after, F32)}, rules)


def _with_gain_limit(
    rule: Bounded, sigma: np.ndarray, sequence: np.ndarray, arithmetic: Arithmetic
) -> Bounded:
    """An error is shared along a token's row, or down a sequence's column, and no further.

    Only the roundings of the scale and of a constant beta act on all elements alike.
    """
    signal = per_bound(rule.want, rule.bound)
    sigma = np.hypot(sigma, rounding_noise(rule.want, arithmetic.operands))
    parts = np.abs(signal) * per_bound(sigma, rule.bound)
    columns = np.add.reduceat(parts, np.flatnonzero(np.diff(sequence, prepend=-2)))
    spread = np.sqrt(np.square(parts.sum(axis=2)).sum() + np.square(columns).sum())
    limit = SIGMAS * spread / max(np.square(signal).sum(), 1e-300) + 2 * arithmetic.unit
    return replace(rule, gain_limit=min(rule.gain_limit, float(limit)))


def _tokens(**stages: Any) -> Stages:
    return {"dtype": F32, "scan": partial(by_tokens, **stages)}


def _chunks(**stages: Any) -> Stages:
    return {"dtype": F32, "scan": partial(by_chunks, **stages)}


def _stepping(update: Stage, read: Stage = lambda q, old, new: q @ new) -> Stages:
    """`update` gives the next state from s, k, v, the decay and beta."""

    def step(s: np.ndarray, q: np.ndarray, *token: np.ndarray) -> Pair:
        new = update(s, *token)
        return read(q, s, new), new

    return _tokens(step=step)


def _editing(**edits: Stage) -> Stages:
    def inputs(*given: np.ndarray) -> list[np.ndarray]:
        names = "q", "k", "v", "g", "beta"
        return [edits.get(name, _same)(x) for name, x in zip(names, given, strict=True)]

    return {"inputs": inputs}


def _each_sequence(edit: Stage) -> Stages:
    """`edit` gives a sequence's first row and its end, from those and the batch's."""

    def edited(offsets: np.ndarray, slots: np.ndarray) -> Iterator[tuple[slice, int]]:
        for start, end, slot in zip(offsets, offsets[1:], slots, strict=False):
            yield from sequences(np.array(edit(start, end, offsets[-1])), slot[None])

    return {"sequences": edited}


def _in_one_pass(s: np.ndarray, q: Any, k: Any, v: Any, decay: Any, beta: Any) -> Pair:
    """Both products read the old state."""
    u = beta * (v - decay * (k @ s))
    return decay * (q @ s) + (q @ k.mT) * u, decay * s + k.mT * u


def _serial(s: np.ndarray, q: Any, k: Any, v: Any, decay: Any, beta: Any) -> Pair:
    s = decay * s
    s = s + (beta * k).mT * (v - np.cumsum(k.mT * s, axis=1)[:, -1:])
    return np.cumsum(q.mT * s, axis=1)[:, -1:], s


def _fast_exp(g: np.ndarray) -> np.ndarray:
    power = np.exp2(g * np.float32(np.log2(np.e))) * np.where(g < 0, np.float32(1 - 2.0**-23), 1)
    return np.where(power < 2.0**-126, 0, power)


def _tree_sums(g: np.ndarray, axis: int) -> np.ndarray:
    total = g.copy()
    for shift in 1 << np.arange((g.shape[axis] - 1).bit_length()):
        total[:, shift:] = total[:, shift:] + total[:, :-shift]
    return total


def _quotients(total: np.ndarray) -> np.ndarray:
    return np.tril(np.exp(total) * np.exp(-total.mT))


def _masked_late(total: np.ndarray) -> np.ndarray:
    return np.exp(total - total.mT) * np.tri(total.shape[1], dtype=F32)


def _series(lower: np.ndarray, _: Stage, terms: int) -> np.ndarray:
    return sum(np.linalg.matrix_power(-lower, power) for power in range(terms))  # type: ignore[return-value]


def _transposed(s: np.ndarray) -> np.ndarray:
    if s.shape[1] != s.shape[2]:
        raise Unsupported
    return s.mT


_bf16, _f16 = partial(_through, dtype=BF16), partial(_through, dtype=F16)
_CORRECT = {
    "float32, a token at a time": _tokens(),
    "one pass over the state, with a fast exp": _tokens(step=_in_one_pass, exp=_fast_exp),
    "serial dot products": _tokens(step=_serial),
}
_CORRECT_IF_CHUNKED = {
    "the matrix form in float32": _chunks(),
    "the matrix form, every operand rounded": _chunks(operand=_through, running=_tree_sums),
    "rounded operands in chunks of 16": _chunks(operand=_through, size=16),
    "rounded operands in chunks of 128": _chunks(operand=_through, size=128),
    "rounded operands in chunks that start anywhere": _chunks(operand=_through, first=41),
    "rounded operands, the residual first": _chunks(operand=_through, size=32, has_w=False),
}
_WRONG: dict[str, Stages] = {
    "the decay comes after the update": _stepping(
        lambda s, k, v, decay, beta: decay * (s + k.mT * (beta * (v - k @ s)))),
    "the key reads the state before its decay": _stepping(
        lambda s, k, v, decay, beta: decay * s + k.mT * (beta * (v - k @ s))),
    "beta scales v alone": _stepping(
        lambda s, k, v, decay, beta: decay * s + k.mT * (beta * v - decay * (k @ s))),
    "nothing is erased, as in linear attention": _stepping(
        lambda s, k, v, decay, beta: decay * s + k.mT * (beta * v)),
    "the output reads the state before its update": _chunks(causal=lambda x: np.tril(x, -1)),
    "g is taken for the factor, not its logarithm": _tokens(exp=_same),
    "exp2 is used without log2 e": _editing(g=lambda g: g * np.float32(np.log(2))),
    "g is ignored": _editing(g=np.zeros_like),
    "g is clamped at -20": _editing(g=lambda g: g.clip(-20)),
    "g is rounded to bf16": _editing(g=_bf16),
    "each token has the decay of the one before": _editing(g=lambda g: np.roll(g, 1, axis=1)),
    "all heads have the first one's decay": _editing(g=lambda g: g[:1] + 0 * g),
    "beta goes through a sigmoid again": _editing(beta=lambda beta: 1 / (1 + np.exp(-beta))),
    "beta is clamped at 1": _editing(beta=lambda beta: beta.clip(max=1)),
    "v passes through f16": _editing(v=_f16),
    "the keys' elements past a multiple of 32 are lost": _editing(
        k=only(lambda i, n: i < max(n & -32, 32), 2)),
    "the scale is ignored": {"scale": 1.0},
    "the scale is that of heads of 128": {"scale": 128**-0.5},
    "out is 2% too large": {"finish": lambda out, _: out * 1.02},
    "l2norm is ignored": {"l2norm": False},
    "l2norm is always applied": {"l2norm": True},
    "l2norm has no epsilon": {"unit": partial(unit, eps=0)},
    "l2norm's epsilon is 1e-5": {"unit": partial(unit, eps=1e-5)},
    "l2norm's epsilon is outside the root": {"unit": lambda x: x / (np.sqrt(_squares(x)) + EPS)},
    "l2norm divides by the RMS": {"unit": lambda x: unit(x) * x.shape[2] ** 0.5},
    "l2norm's squares are summed in f16": {"unit": lambda x: x / np.sqrt(_f16(_squares(x)) + EPS)},
    "value head h reads key head h mod H": {"key_heads": lambda n, keys: np.arange(n) % keys},
    "a key head serves two value heads, whatever their count": {
        "key_heads": lambda n, keys: np.arange(n) // min(2, n // keys) % keys},
    "the first state is taken for 0": {"load": np.zeros_like},
    "the first state is read transposed": {"load": _transposed},
    "the first state passes through bf16": {"load": _bf16},
    "the last state is not stored": {"store": lambda new, old: old},
    "the last state is added to the first": {"store": np.add},
    "the last state passes through bf16": {"store": lambda new, _: _bf16(new)},
    "the last state passes through f16": {"store": lambda new, _: _f16(new)},
    "the state is carried in v's type": _chunks(carry=_through),
    **{name: {"sequences": lambda offsets, slots, f=edit: sequences(offsets, f(slots))}
        for name, edit in WRONG_SLOTS.items()},
    "an empty sequence takes its neighbour's token": _each_sequence(
        lambda a, b, _: (max(min(a, b - 1), 0), b)),
    "a last chunk that is not whole is dropped": _each_sequence(
        lambda a, b, _: (a, a + ((b - a) // 64 * 64 or b - a))),
    "a sequence's last chunk runs into the next sequence": _each_sequence(
        lambda a, b, end: (a, min(b + -b % 64 * (b > a), end))),
    "the state is not carried between chunks": _chunks(carry=lambda s, _: 0 * s),
    "the state decays one token too little in a chunk": _chunks(
        since=lambda total: np.exp(total - total[:, :1])),
    "decays are quotients of exponentials, which overflow": _chunks(between=_quotients),
    "the causal mask multiplies an exp that overflowed": _chunks(between=_masked_late),
    "a decay of exactly 1 is masked": _chunks(between=lambda total: _between(total) * (
        (total < total.mT) | np.eye(total.shape[1], dtype=bool))),
    "running sums of g are kept in f16": _chunks(running=lambda g, axis: _f16(g.cumsum(axis))),
    "the triangular inverse has the wrong sign": _chunks(
        invert=lambda lower, narrow: _inverse(-lower, narrow)),
    "the triangular inverse is a series of four terms": _chunks(invert=partial(_series, terms=4)),
    "the triangular inverse has only its diagonal blocks": _chunks(invert=lambda lower, narrow:
        _inverse(lower * np.equal.outer(*[np.arange(lower.shape[1]) // 16] * 2), narrow)),
    "operands are rounded to bf16, whatever their type": _chunks(operand=lambda x, _: _bf16(x)),
    "operands are rounded to f16, whatever their type": _chunks(operand=lambda x, _: _f16(x)),
    "float32 products run in TF32": _chunks(operand=lambda x, _: to_tf32(x)),
}  # fmt: skip
_WRONG_IN_F32: dict[str, Stages] = {
    "operands are rounded to v's type": _chunks(operand=_through),
    "beta is rounded to bf16": _editing(beta=_bf16),
    "the decay is rounded to f16": _tokens(exp=lambda g: _f16(np.exp(g))),
    "out is truncated, not rounded": {"finish": truncated},
}


def _admit(k: Any, v: Any, g: Any, offsets: Any, slots: Any, **_: Any) -> None:
    require(
        v.shape[1] % k.shape[1] == 0, f"{k.shape[1]} key heads do not divide {v.shape[1]} heads"
    )
    live = g[np.repeat(slots >= 0, np.diff(offsets))]
    require(not (live > 0).any(), "g is the decay's logarithm, so it must be 0 or less")


OPERATION = operation(
    q="tokens key_heads key_dim",
    k="tokens key_heads key_dim",
    v="tokens heads value_dim",
    g=axes.tensor("tokens heads", "f32"),
    beta=axes.tensor("tokens heads", "f32"),
    offsets=axes.offsets("sequences", of="tokens"),
    slots=axes.index("sequences", into="slots"),
    out="tokens heads value_dim",
    state=axes.state("slots heads key_dim value_dim", "f32"),
)(reference).using(
    name="gated_delta_rule",
    family="recurrent",
    profiles=["chunked", "f32"],
    expect=expect,
    admit=_admit,
    cases=drafts,
    at_shape=at_shape,
    variants=models(reference, _CORRECT) + models(reference, _CORRECT_IF_CHUNKED, "chunked"),
    mistakes=models(reference, _WRONG) + models(reference, _WRONG_IN_F32, "f32"),
)
