"""Keeps one worker or several busy on a kernel's cases, while the gate judges those that are done.

A small case costs far more on the host than on the GPU, and so does compiling. Several workers can
therefore share one GPU.
"""

import os
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from queue import SimpleQueue

from kernelgate.errors import GateError
from kernelgate.terminal import say

from ..options import Options
from ..plan import Task
from ..verdict import Answered, Finished, judge, run_task, start_task
from .runners import Runner
from .worker import Worker

_MOST_WORKERS = 4  # they keep the one process that reads and judges busy half the time
_CASES_A_WORKER = 200  # fewer would not repay its start
_CORES_A_WORKER = 2
_CONTEXT_BYTES = 1 << 30
_BYTES_AN_ELEMENT = 32  # the guards hold several copies of a case, and the pool keeps freed ones


def crew_size(options: Options, tasks: Sequence[Task], cores: int) -> int:
    """Unasked, only the bundled CUDA kernels get several: a user's may not expect that."""
    if options.workers:
        return min(options.workers, len(tasks))
    if not options.is_bundled or options.stress or options.needs_one_worker:
        return 1
    largest = max(task.entry.elements for task in tasks)
    room = tasks[0].kernel.free_gpu_bytes // (_CONTEXT_BYTES + _BYTES_AN_ELEMENT * largest)
    return max(1, min(_MOST_WORKERS, len(tasks) // _CASES_A_WORKER, cores // _CORES_A_WORKER, room))


@contextmanager
def open_crew(options: Options, first: Runner, tasks: Sequence[Task]) -> Iterator[list[Runner]]:
    """The first runner, and those further workers that load the same kernels."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    size = crew_size(options, tasks, cores or 1)
    with ExitStack() as stack:
        others = [stack.enter_context(Worker(options, first.kernels())) for _ in range(size - 1)]
        yield [first, *filter(_can_join, others)]
        for worker in others:  # so that they exit side by side
            worker.hang_up()


def _can_join(worker: Worker) -> bool:
    try:
        worker.kernels()
    except GateError as error:  # a GPU may admit only one process
        say(f"note: one worker fewer: {error}")
        return False
    return True


def run_tasks(
    crew: Sequence[Runner], options: Options, tasks: Sequence[Task], known: Mapping[str, str]
) -> Iterator[Finished]:
    """In the order in which they finish. With -x, none starts until the last has its verdict."""
    if options.stop_at_failure:
        yield from (run_task(crew[0], options, task, known) for task in tasks)
        return
    shares: list[deque[Task]] = [deque(tasks), *(deque() for _ in crew[1:])]
    running: dict[int, Callable[[], Answered]] = {}
    done: SimpleQueue[int] = SimpleQueue()

    def start_next(member: int) -> None:
        if task := _take(shares[member], max(shares, key=len)):
            running[member] = start_task(crew[member], options, task, partial(done.put, member))

    for member in range(len(crew)):
        start_next(member)
    while running:
        member = done.get()
        answered = running.pop(member)()
        start_next(member)
        yield judge(options, answered, known)


def _take(own: deque[Task], longest: deque[Task]) -> Task | None:
    """A share that is used up takes the far half of the longest.

    Neighbouring cases need the same compiled code, so workers far apart seldom compile it twice.
    """
    if not own:
        own.extendleft(longest.pop() for _ in range((len(longest) + 1) // 2))
    return own.popleft() if own else None
