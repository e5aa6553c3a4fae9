"""Spreads work over all cores, with one BLAS thread on each."""

import multiprocessing
import os
import signal
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from contextlib import contextmanager
from itertools import islice
from typing import Any, TypeVar

from threadpoolctl import threadpool_limits

from kernelgate.errors import GateError
from kernelgate.processes import die_with_parent

Item = TypeVar("Item")
Result = TypeVar("Result")

_NEIGHBOURS = 4  # go to one process together, since they often share cached weights
_MOST_PROCESSES = 16  # one process takes their results, and can keep up with no more
_inherited: list[Any] = []  # closures do not pickle, so a forked process finds its work here


@contextmanager
def on_all_cores(
    work: Callable[[Item], Result], items: Sequence[Item]
) -> Iterator[Iterator[Result]]:
    """Yield the results in order. Only a few wait at a time, so memory stays that of a few."""
    starts = range(0, len(items), _NEIGHBOURS)
    processes = min(len(os.sched_getaffinity(0)), _MOST_PROCESSES, len(starts) // 2)
    with threadpool_limits(1):  # which also gives the same bits on any number of cores
        if processes < 2:
            yield map(work, items)
            return
        forking = multiprocessing.get_context("fork")
        _inherited[:] = work, items, (is_over := forking.Event())
        pool = ProcessPoolExecutor(processes, forking, _settle_in)
        futures = (pool.submit(_run_from, start) for start in starts)
        try:
            yield _in_order(deque(islice(futures, 3 * processes)), futures)
        except BrokenExecutor as error:
            raise GateError(
                "a process of the generator was killed, perhaps for its memory"
            ) from error
        finally:
            is_over.set()  # a process that was killed while it wrote would leave the pool waiting
            pool.shutdown(cancel_futures=True)


def _in_order(
    waiting: deque[Future[list[Any]]], more: Iterator[Future[list[Any]]]
) -> Iterator[Any]:
    while waiting:
        results = waiting.popleft().result()
        waiting.extend(islice(more, 1))
        yield from results


def _settle_in() -> None:
    die_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def _run_from(start: int) -> list[Any]:
    work, items, is_over = _inherited
    return [work(item) for item in items[start : start + _NEIGHBOURS] if not is_over.is_set()]
