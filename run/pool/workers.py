"""How many workers a run gets, and their start."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Self

from kernelgate.errors import GateError
from kernelgate.forks import usable_cores
from kernelgate.terminal import say

from ..job import LARGE_ELEMENTS
from ..options import Options
from ..plan import Task
from .runners import Runner
from .schedule import Pool
from .worker import Worker

_CASES_A_WORKER, _STRESSED_CASES_A_WORKER = 200, 40  # fewer would not repay its start
_SPARE_CORES = 2  # for the process that reads and judges
_CONTEXT_BYTES = 1 << 30
_BYTES_AN_ELEMENT = 32  # the guards hold several copies of a case, and the pool keeps freed ones


def worker_count(options: Options, tasks: Sequence[Task], cores: int) -> int:
    """Unasked, only the bundled CUDA kernels get several: a user's may not expect that."""
    if options.workers:
        return min(options.workers, len(tasks))
    largest = max(task.entry.elements for task in tasks)
    room = _room(tasks[0].kernel.free_gpu_bytes, largest)
    return max(1, min(_worthwhile(options, len(tasks), cores), room))


def _worthwhile(options: Options, cases: int, cores: int) -> int:
    if not options.is_bundled or options.needs_one_worker:
        return 1
    each = _STRESSED_CASES_A_WORKER if options.stress else _CASES_A_WORKER
    return min(cases // each, cores - _SPARE_CORES)


def _room(free_bytes: int, largest_case: int) -> int:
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
            free_bytes = self._first.load().kernels[0].free_gpu_bytes
            self._start(min(size, _room(free_bytes, LARGE_ELEMENTS)))

    def _start(self, size: int) -> None:
        while 1 + len(self._others) < size:
            worker = Worker(self._options, self._first.load())
            self._others.append(self._closing.enter_context(worker))

    @contextmanager
    def pool_for(self, tasks: Sequence[Task]) -> Iterator[Pool]:
        first = self._first
        if self._options.needs_one_worker or not isinstance(first, Worker):
            yield Pool([first], None)
            return
        self._start(worker_count(self._options, tasks, usable_cores()))
        self._closing.callback(first.close)
        # The workers close first, or a thread could wait for a kernel that hangs.
        with ThreadPoolExecutor(1 + len(self._others)) as threads, self._closing:
            yield Pool([first, *filter(_can_join, self._others)], threads)


def _can_join(worker: Worker) -> bool:
    try:
        worker.load()
    except GateError as error:  # a GPU may admit only one process
        say(f"note: one worker fewer: {error}")
        return False
    return True
