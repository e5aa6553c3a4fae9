"""A ragged batch, for engines that take one sequence, or several of one length and a mask."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Any

import numpy as np

from ._engine import require

_MOST_CALLS = 1024  # of a huge batch, which would measure only this adapter's loop


@dataclass(frozen=True)
class Run:
    """Neighbouring sequences with the same numbers of queries and keys."""

    count: int
    queries: int
    keys: int
    first_query: int
    first_key: int

    def split(self, q: Any, k: Any, v: Any) -> tuple[Any, ...]:
        """Views of shape [count, heads, tokens, D]."""
        spans = (self.first_query, self.queries), *[(self.first_key, self.keys)] * 2
        return tuple(
            x[first : first + self.count * n].reshape(self.count, n, *x.shape[1:]).swapaxes(1, 2)
            for x, (first, n) in zip((q, k, v), spans, strict=True)
        )

    def seen(self, causal: bool, window: int | None) -> np.ndarray:
        """[queries, keys]: whether each query sees each key."""
        if not causal:
            return np.ones((self.queries, self.keys), bool)
        seen = np.tri(self.queries, self.keys, self.keys - self.queries, bool)
        if window:
            seen &= ~np.tri(self.queries, self.keys, self.keys - self.queries - window, bool)
        return seen


def runs_of(q_offsets: Any, kv_offsets: Any) -> list[Run]:
    """Those that have queries, in order."""
    starts = np.array([q_offsets.tolist(), kv_offsets.tolist()])
    runs, at = [], 0
    for (queries, keys), same in groupby(np.diff(starts).T.tolist()):
        count = len(list(same))
        if queries:
            runs.append(Run(count, queries, keys, *starts[:, at].tolist()))
        at += count
    require(runs, "a batch has a query")
    require(len(runs) <= _MOST_CALLS, f"each length is a call, and {_MOST_CALLS} are enough")
    return runs


def with_slots(offsets: Any, slots: Any) -> Iterator[tuple[slice, slice]]:
    """The rows and the slot of each sequence that is neither empty nor padding."""
    for (start, end), slot in zip(pairwise(offsets.tolist()), slots.tolist(), strict=True):
        if end > start and slot >= 0:
            yield slice(start, end), slice(slot, slot + 1)


def has_few_sequences(slots: Any) -> bool:
    return require(len(slots) <= _MOST_CALLS, "each sequence is a call")
