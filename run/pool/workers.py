"""How many workers a run gets, and their start."""

import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Self

from kernelgate.errors import GateError
from kernelgate.forks import usable_cores
from kernelgate.terminal import say

from ..job import LARGE_ELEMENTS
from ..options import Options
from ..plan import Task
from ..protocol import KernelInfo
from .judges import Judge, forked_judges
from .runners import Runner
from .schedule import MANY_WORKERS, Pool
from .worker import Worker

_CASES_A_WORKER, _STRESSED_CASES_A_WORKER = 200, 40  # fewer would not repay its start
_SPARE_CORES = 2  # for reading and judging, which must keep up with a GPU
_CONTEXT_BYTES = 1 << 30
_BYTES_AN_ELEMENT = 32  # the guards hold several copies of a case, and the pool keeps freed ones


def worker_count(options: Options, tasks: Sequence[Task], cores: int) -> int:
    """Unasked, only the bundled kernels get several: a user's may not expect that."""
    if options.workers:
        return min(options.workers, len(tasks))
    largest = max(task.entry.elements for task in tasks)
    room = _room(tasks[0].kernel, largest)
    return max(1, min(_worthwhile(options, len(tasks), cores), room))


def _worthwhile(options: Options, cases: int, cores: int) -> int:
    if not options.is_bundled or options.needs_one_worker:
        return 1
    each = _STRESSED_CASES_A_WORKER if options.stress else _CASES_A_WORKER
    return min(cases // each, cores - _SPARE_CORES * (options.impl != "cpu"))


def _room(kernel: KernelInfo, largest_case: int) -> int:
    host_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    free_bytes = kernel.free_gpu_bytes if kernel.on_gpu else host_bytes
    return free_bytes // (_CONTEXT_BYTES + _BYTES_AN_ELEMENT * min(largest_case, LARGE_ELEMENTS))


class Workers:
    """The first runner, and further workers that load the same kernels."""

    def __init__(self, options: Options, first: Runner) -> None:
        self._options, self._first = options, first
        self._others: list[Worker] = []
        self._closing = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.close()

    def start_early(self, cases: int) -> None:
        """Those that so many cases get however large they are, so that they load meanwhile."""
        options = self._options
        size = _worthwhile(options, cases // options.shard[1], usable_cores())
        if size > 1 and not options.workers:
            self._start(min(size, _room(self._first.load().kernels[0], LARGE_ELEMENTS)))

    def _start(self, size: int) -> None:
        while 1 + len(self._others) < size:
            worker = Worker(self._options, self._first.load())
            self._others.append(self._closing.enter_context(worker))

    @contextmanager
    def pool_for(
        self, tasks: Sequence[Task], known: Mapping[str, str], *, has_no_others: bool = False
    ) -> Iterator[Pool]:
        """has_no_others: the pool will get these very tasks."""
        first, judge = self._first, Judge(self._options, known)
        if self._options.needs_one_worker or not isinstance(first, Worker):
            yield Pool([first], (), judge)
            return
        has_cores = has_no_others or tasks[0].kernel.on_gpu  # else they build the other tasks
        self._start(worker_count(self._options, tasks, usable_cores() if has_cores else 1))
        self._closing.callback(first.close)
        with ExitStack() as stack:
            if has_no_others and 1 + len(self._others) >= MANY_WORKERS:
                judge = stack.enter_context(forked_judges(judge, tasks))
            runners = [first, *filter(_can_join, self._others)]
            threads = [stack.enter_context(ThreadPoolExecutor(1)) for _ in runners]
            with self._closing:  # first, or a thread could wait for a kernel that hangs
                yield Pool(runners, threads, judge)


def _can_join(worker: Worker) -> bool:
    try:
        worker.load()
    except GateError as error:  # a GPU may admit only one process
        say(f"note: one worker fewer: {error}")
        return False
    return True
