"""The delta rule's error model. docs/recurrent.md has the derivation.

Running the formula on estimates would add up the sizes of the errors in S and in k ⊗ kᵀS, which
in truth cancel, so its bound would grow exponentially. Here errors pass through the recurrence
itself, which never enlarges them: exactly within a chunk, and as a covariance between chunks.

Arrays are one sequence's, in float64: [heads, tokens, ...], and the state [heads, Dk, Dv].
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from kernelgate.dtypes import F32, ulp

from ...define.bounds import FLUSHED, SIGMAS, U32

LONGEST_CHUNK = 128
_SHORT_CHUNK = 16
_LEAN = 4 * U32  # of the state, at each token: a biased exp, and a sum that always rounds one way
_UNDERSTATED = 4  # a lone rounding stays within √3 sigma, so 7 sigma cover 16 times its variance
_SHARED = 8  # so many equal roundings, added up, stay within 7 sigma of independent ones


@dataclass(frozen=True)
class Arithmetic:
    operands: np.dtype  # the type to which they may be rounded
    depth: int  # of a dot product

    @cached_property
    def unit(self) -> float:
        return float(ulp(1, self.operands)) / 2

    @cached_property
    def floor(self) -> float:
        return max(float(ulp(0, self.operands)) / 2, FLUSHED)

    def rounding(self, values: np.ndarray, times: float = 1) -> np.ndarray:
        """The variance of so many roundings, and of as many float32 dot products."""
        relative = self.unit**2 + (self.depth + 16) * U32**2
        return times / 3 * (relative * np.square(values) + self.floor**2 * (values != 0))


@dataclass(frozen=True)
class Tokens:
    q: np.ndarray  # scaled
    k: np.ndarray
    v: np.ndarray
    g: np.ndarray  # [heads, tokens, 1], as are the next three
    beta: np.ndarray
    running: np.ndarray  # how large a running sum of g may be at each token
    repeats: np.ndarray  # the factor on a variance, where equal keys share their roundings

    def __getitem__(self, span: slice) -> "Tokens":
        return Tokens(*(array[:, span] for array in vars(self).values()))


@dataclass(frozen=True)
class Estimated:
    value: np.ndarray
    variance: np.ndarray
    drift: np.ndarray

    @property
    def radius(self) -> np.ndarray:
        return SIGMAS * np.sqrt(self.variance) + self.drift


def repeats_of(k: np.ndarray, beta: np.ndarray) -> np.ndarray:
    """Equal keys err alike for as long as the state remembers them: 2 / (beta |k|²) tokens."""
    rows = np.ascontiguousarray(k).view(f"V{k[0, 0].nbytes}")
    groups = (np.unique(head.ravel(), return_inverse=True)[1] for head in rows)
    equal = np.array([np.bincount(group)[group] for group in groups])[..., None]
    memory = 2 / (np.abs(beta) * np.square(k).sum(axis=2, keepdims=True) + FLUSHED)
    return np.maximum(np.minimum(equal, memory) / _SHARED, 1)


def unit_inverse(lower: np.ndarray) -> np.ndarray:
    """Of 1 + lower. An upper triangle needs no pivoting, so this is plain substitution."""
    return np.linalg.inv(np.eye(lower.shape[-1], dtype=lower.dtype) + lower.mT).mT


def estimated(
    tokens: Tokens, state: np.ndarray, arithmetic: Arithmetic, is_chunked: bool
) -> tuple[Estimated, Estimated]:
    """The output and the last state. A kernel's chunks may start anywhere, so several are tried."""
    n = tokens.q.shape[1]
    starts = [range(0, n, _SHORT_CHUNK)]
    if is_chunked:
        starts += [range(first, n, LONGEST_CHUNK) for first in (0, LONGEST_CHUNK // 2)]
    ways = dict.fromkeys(tuple(sorted({0, *own, n})) for own in starts)
    outs, states = zip(*(_scan(tokens, state, edges, arithmetic) for edges in ways), strict=True)
    out, last = (
        Estimated(own[0].value, np.max([one.variance for one in own], axis=0), own[0].drift)
        for own in (outs, states)
    )
    if arithmetic.operands == F32:
        return out, last
    # Equal values share a rounding, which then acts as a gain on all that was written.
    written = np.abs(last.value - np.exp(tokens.g.sum(axis=1, keepdims=True)) * state)
    return out, Estimated(last.value, last.variance, last.drift + 3 * arithmetic.unit * written)


def _scan(
    tokens: Tokens, state: np.ndarray, edges: Iterable[int], arithmetic: Arithmetic
) -> tuple[Estimated, Estimated]:
    """The error that column j of the state carries has the covariance `carried` · `columns`[j]."""
    squares = np.square(tokens.beta * tokens.v), arithmetic.rounding(state) / arithmetic.unit**2
    columns = sum(part.mean(axis=1, keepdims=True) for part in squares)
    carried, lean, outs = None, np.zeros(state.shape), []
    state_variance = np.zeros(state.shape)
    for start, end in pairwise(edges):
        own = tokens[start:end]
        chunk = _Chunk(own, state, SIGMAS * np.sqrt(state_variance), arithmetic)
        out_variance = chunk.out_variance
        state_variance = chunk.elementwise + sum(np.square(to) @ of for to, of in chunk.sources)
        if carried is not None:
            out_variance = out_variance + _variances(chunk.reads, carried) * columns
            carried = chunk.keeps @ carried @ chunk.keeps.mT
            state_variance += np.abs(carried.diagonal(0, 1, 2))[..., None] * columns
        if end < tokens.q.shape[1]:
            fresh = sum((to * _share(of / columns).mT) @ to.mT for to, of in chunk.sources)
            fresh += _share(chunk.elementwise / columns) * np.eye(state.shape[1])
            carried = fresh if carried is None else carried + fresh
        outs.append((chunk.out, out_variance, np.abs(chunk.reads @ lean)))
        state = chunk.state
        lean = chunk.keeps @ lean + _LEAN * (end - start) * state
    out = Estimated(*(np.concatenate(parts, axis=1) for parts in zip(*outs, strict=True)))
    return out, Estimated(state, state_variance, np.abs(lean))


def _variances(rows: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    return np.abs((rows @ covariance * rows).sum(axis=2, keepdims=True))


def _share(variances: np.ndarray) -> np.ndarray:
    """One variance that stands for those of all columns."""
    mean, peak = variances.mean(axis=2, keepdims=True), variances.max(axis=2, keepdims=True)
    return np.maximum(mean, peak / _UNDERSTATED)


class _Chunk:
    """The matrix form of one chunk, with the variance that its own roundings add.

    u = inverse @ beta (v - decay kᵀS) are the rows that the tokens write. An error that is made
    before that product is corrected by later tokens, as in the recurrence; a later one is not.
    """

    def __init__(
        self, tokens: Tokens, state: np.ndarray, doubt: np.ndarray, arithmetic: Arithmetic
    ) -> None:
        q, k, v, g, beta = tokens.q, tokens.k, tokens.v, tokens.g, tokens.beta
        rounding, square, n = arithmetic.rounding, np.square, q.shape[1]
        seen, earlier, total = np.tri(n), np.tri(n, k=-1), np.cumsum(g, axis=1)
        powers = (total - total.mT) * seen
        between, since = np.exp(powers) * seen, np.exp(total)
        steps = np.arange(1, n + 1)[:, None]
        between_error = _decay_variance(powers, (steps - steps.T) * seen, tokens.running)
        since_error = _decay_variance(total, steps, tokens.running)

        overlaps, scores = beta * between * (k @ k.mT) * earlier, between * (q @ k.mT)
        inverse = unit_inverse(overlaps)
        erasers, readers = beta * since * k, since * q
        written, erased, read = beta * v, erasers @ state, readers @ state
        u, w = inverse @ (written - erased), inverse @ erasers
        writers, left = between[:, -1:] * k.mT, since[:, -1:] * state
        erases = writers @ w
        within = scores @ u
        self.out, self.state = read + within, left + writers @ u
        # How the output and the next state depend on this state.
        self.reads, self.keeps = readers - scores @ w, since[:, -1:] * np.eye(k.shape[2]) - erases

        # A kernel rounds its own values, and where a large state was erased those are all error.
        state = np.hypot(state, doubt)
        erased, read = (
            np.hypot(erased, off := np.abs(erasers) @ doubt),
            np.hypot(read, np.abs(readers) @ doubt),
        )
        u = np.sqrt(square(u) + (inverse2 := square(inverse)) @ square(off))
        u2, state2 = square(u), square(state)
        sides2 = square(written) + square(erased)

        def products(left: np.ndarray, values: np.ndarray) -> np.ndarray:
            """The variance of decayed dot products with the keys."""
            operands = rounding(left, 2) @ square(k.mT) + square(left) @ rounding(k.mT, 2)
            return square(between) * operands + rounding(values, 2) + between_error * square(values)

        before = (
            rounding(written)
            + rounding(beta) * square(v)
            + rounding(erased, 2)
            + since_error * square(erased)
        )
        before += rounding(erasers, 3) @ state2
        before += (products(beta * k, overlaps) * earlier) @ np.maximum(u2, inverse2 @ sides2)
        after = rounding(u) + rounding(inverse @ written) + rounding(w) @ state2
        after += (rounding(inverse) * earlier) @ sides2
        before, after, copy = before * tokens.repeats, after * tokens.repeats, rounding(state)

        self.out_variance = (
            square(scores @ inverse) @ before
            + square(scores) @ after
            + square(self.reads) @ copy
            + products(q, scores) @ u2
            + rounding(readers, 3) @ state2
            + rounding(read)
            + rounding(within)
            + since_error * square(read)
        )
        # Errors that enter the state along the columns of a matrix, and those of single elements.
        self.sources = [
            (writers @ inverse, before),
            (writers, after + between_error[:, -1:].mT * u2),
            (k.mT, rounding(between[:, -1:].mT * u) * tokens.repeats),
            (erases, copy),
        ]
        self.elementwise = (
            rounding(writers, 2) @ (u2 * tokens.repeats)
            + since_error[:, -1:] * square(left)
            + n * U32**2 * (square(left) + square(self.state))
            + FLUSHED**2 * (n + state2)
        )


def _decay_variance(power: np.ndarray, steps: np.ndarray, running: np.ndarray) -> np.ndarray:
    """Relative: a fast exp at each step, or of the difference of two running sums."""
    return U32**2 / 3 * ((8 - 3 * power) ** 2 + 64 * steps + running**2 * (1 + 3 * steps))
