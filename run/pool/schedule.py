"""Keeps one worker or several busy on a run's cases, while the gate judges those that are done.

A small case costs far more on the host than on the GPU, and so does compiling. Several workers can
therefore share one GPU.
"""

import os
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from kernelgate.errors import GateError
from kernelgate.terminal import say

from ..job import LARGE_ELEMENTS
from ..options import Options
from ..plan import Task
from ..protocol import Ending
from ..verdict import Answered, Finished, judge, launch, run_task
from .runners import Runner
from .worker import Worker

_MOST_WORKERS = 8  # they keep the one process that reads and judges busy
_CASES_A_WORKER = 200  # fewer would not repay its start
_CORES_A_WORKER = 2
_CONTEXT_BYTES = 1 << 30
_BYTES_AN_ELEMENT = 32  # the guards hold several copies of a case, and the pool keeps freed ones
_SIGNAL_SECONDS = 0.2  # a signal just before a wait, or to another thread, does not end it


def worker_count(options: Options, tasks: Sequence[Task], cores: int) -> int:
    """Unasked, only the bundled CUDA kernels get several: a user's may not expect that."""
    if options.workers:
        return min(options.workers, len(tasks))
    if not options.is_bundled or options.stress or options.needs_one_worker:
        return 1
    largest = min(max(task.entry.elements for task in tasks), LARGE_ELEMENTS)
    room = tasks[0].kernel.free_gpu_bytes // (_CONTEXT_BYTES + _BYTES_AN_ELEMENT * largest)
    return max(1, min(_MOST_WORKERS, len(tasks) // _CASES_A_WORKER, cores // _CORES_A_WORKER, room))


@dataclass(frozen=True)
class Pool:
    runners: Sequence[Runner]
    threads: ThreadPoolExecutor | None  # one for each runner; None to use the caller's

    def run_tasks(
        self,
        options: Options,
        tasks: Sequence[Task],
        known: Mapping[str, str],
        is_over: Callable[[], bool] = lambda: False,
    ) -> Iterator[Finished]:
        """In the order in which they finish. Without threads, each waits for the last's verdict.

        No task starts once `is_over`.
        """
        if not (threads := self.threads):
            yield from (
                run_task(self.runners[0], options, t, known) for t in tasks if not is_over()
            )
            return
        # Huge batches run one at a time: if there are several workers, all go to the first.
        huge: deque[Task] = deque()
        shares: list[deque[Task]] = [deque() for _ in self.runners]
        for task in tasks:
            (huge if task.is_huge(options) and len(shares) > 1 else shares[0]).append(task)
        running: dict[Future[Answered], int] = {}
        huge_to_come = Counter(task.group for task in tasks if task.is_huge(options))

        def start_next(place: int) -> None:
            own = huge if huge and place == 0 else shares[place]
            if not is_over() and (task := _take(own, max(shares, key=len))):
                case = task.vectors.read(task.entry)  # here, as a file serves one thread at a time
                huge_to_come[task.group] -= task.is_huge(options)
                work = self.runners[place], options, task, case, huge_to_come[task.group] > 0
                running[threads.submit(launch, *work)] = place

        for place in range(len(self.runners)):
            start_next(place)
        while running:
            for future in wait(running, _SIGNAL_SECONDS, FIRST_COMPLETED).done:
                answered = future.result()
                start_next(running.pop(future))
                yield judge(options, answered, known)

    def finish(self) -> list[Ending]:
        """The workers exit side by side."""
        each = self.threads.map if self.threads else map
        return list(each(lambda runner: runner.finish(), self.runners))


@contextmanager
def open_pool(options: Options, first: Runner, tasks: Sequence[Task]) -> Iterator[Pool]:
    """The first runner, and those further workers that load the same kernels."""
    if options.needs_one_worker or not isinstance(first, Worker):
        yield Pool([first], None)
        return
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    size = worker_count(options, tasks, cores or 1)
    with ThreadPoolExecutor(size) as threads, ExitStack() as stack:
        stack.callback(first.close)  # or its thread could wait for a kernel that hangs
        others = [stack.enter_context(Worker(options, first.load())) for _ in range(size - 1)]
        yield Pool([first, *filter(_can_join, others)], threads)


def _can_join(worker: Worker) -> bool:
    try:
        worker.load()
    except GateError as error:  # a GPU may admit only one process
        say(f"note: one worker fewer: {error}")
        return False
    return True


def _take(own: deque[Task], longest: deque[Task]) -> Task | None:
    """A share that is used up takes the far half of the longest.

    Neighbouring cases need the same compiled code, so workers far apart seldom compile it twice.
    """
    if not own:
        own.extendleft(longest.pop() for _ in range((len(longest) + 1) // 2))
    return own.popleft() if own else None
