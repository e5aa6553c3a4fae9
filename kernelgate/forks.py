"""Processes that work for this one on its other cores, with one BLAS thread on each."""

import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

from threadpoolctl import threadpool_limits

from kernelgate.errors import GateError
from kernelgate.processes import die_with_parent

Item = TypeVar("Item")
Result = TypeVar("Result")

_MOST_PROCESSES = 16  # one process takes their results, and can keep up with no more
_inherited: list[Any] = []  # closures do not pickle, so a forked process finds its work here


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MOST_PROCESSES)


@contextmanager
def forked(
    work: Callable[[Item], Result], processes: int
) -> Iterator[Callable[[Sequence[Item]], Future[list[Result]]]]:
    """Yield a function that gives some items to one process. They fork here, before any thread."""
    forking = multiprocessing.get_context("fork")
    _inherited[:] = work, (is_over := forking.Event())
    with threadpool_limits(1):
        pool = ProcessPoolExecutor(processes, forking, _settle_in)
        try:
            pool.submit(_work_on, [])
            yield lambda items: pool.submit(_work_on, items)
        except BrokenExecutor as error:
            cause = "a process that worked for this one was killed, perhaps for its memory"
            raise GateError(cause) from error
        finally:
            is_over.set()  # a process that was killed while it wrote would leave the pool waiting
            pool.shutdown(cancel_futures=True)


def _settle_in() -> None:
    die_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def _work_on(items: Sequence[Any]) -> list[Any]:
    work, is_over = _inherited
    return [work(item) for item in items if not is_over.is_set()]
