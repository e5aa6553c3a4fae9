"""Spreads a list of work over all cores."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from itertools import islice
from typing import Any

from threadpoolctl import threadpool_limits

from kernelgate.forks import Item, Result, forked, usable_cores

_NEIGHBOURS = 4  # go to one process together, since they often share cached weights
_AHEAD = 8  # such groups for each process, so that none idles behind a slow one


@contextmanager
def on_all_cores(
    work: Callable[[Item], Result], items: Sequence[Item]
) -> Iterator[Iterator[Result]]:
    """Yield the results in order. Only a few wait at a time, so memory stays that of a few."""
    places = range(len(items))
    starts = places[::_NEIGHBOURS]
    if (processes := min(usable_cores(), len(starts) // 2)) < 2:
        with threadpool_limits(1):  # which gives the same bits on any number of cores
            yield map(work, items)
        return

    def work_at(place: int) -> Result:
        return work(items[place])

    with forked(work_at, processes) as submit:
        futures = (submit(places[start : start + _NEIGHBOURS]) for start in starts)
        yield _in_order(deque(islice(futures, _AHEAD * processes)), futures)


def _in_order(
    waiting: deque[Future[list[Any]]], more: Iterator[Future[list[Any]]]
) -> Iterator[Any]:
    while waiting:
        results = waiting.popleft().result()
        waiting.extend(islice(more, 1))
        yield from results
