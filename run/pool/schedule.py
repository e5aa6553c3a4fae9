"""Keeps one worker or several busy on a run's cases, while the gate judges those that are done.

A small case costs far more on the host than on the GPU, and so does compiling. Several workers can
therefore share one GPU.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from queue import Empty, SimpleQueue

from kernelgate.marks import STREAMS

from ..job import LARGE_ELEMENTS, PARTS, Part
from ..options import Options
from ..plan import Task
from ..protocol import Ending
from ..verdict import Answered, Finished, launch_parts, run_task
from .judges import Judge
from .runners import Runner

MANY_WORKERS = 4  # so many would wait for this process, so each is given its next job early
_MOST_WAITING = 256  # cases in memory, for their turn at the huge batches
_SIGNAL_SECONDS = 0.2  # a signal just before a wait, or to another thread, does not end it


Route = list[tuple[int, Sequence[Part]]]  # a worker's place, and the parts of the job that it runs


def _route(options: Options, task: Task, place: int) -> Route:
    """Huge batches run one at a time: all go to the first worker, and as little else as can be."""
    if not place or not task.is_huge(options):
        return [(place, PARTS)]
    if task.entry.elements > LARGE_ELEMENTS:
        return [(0, PARTS)]
    route: Route = [(place, ["own size"]), (0, ["huge"]), (place, ["streams"])]
    return route if options.stress or STREAMS in task.entry.marks else route[:2]


@dataclass(frozen=True)
class Pool:
    runners: Sequence[Runner]
    threads: Sequence[ThreadPoolExecutor]  # one thread for each runner; none to use the caller's
    judge: Judge

    def run_tasks(
        self, tasks: Sequence[Task], is_over: Callable[[], bool] = lambda: False
    ) -> Iterator[Finished]:
        """In the order in which they finish. Without threads, each waits for the last's verdict.

        Once `is_over`, no worker is given anything more.
        """
        if self.threads:
            return self.judge.verdicts(self._answers(tasks, is_over))
        options, known = self.judge.options, self.judge.known
        return (run_task(self.runners[0], options, t, known) for t in tasks if not is_over())

    def _answers(
        self, tasks: Sequence[Task], is_over: Callable[[], bool]
    ) -> Iterator[list[Answered]]:
        options, size = self.judge.options, len(self.runners)
        shares: list[deque[Task]] = [deque(tasks), *(deque() for _ in range(size - 1))]
        waiting: list[deque[tuple[Answered, Route]]] = [deque() for _ in range(size)]
        ended: SimpleQueue[tuple[Route, Future[Answered]]] = SimpleQueue()
        given = [0] * size
        huge_to_come = sum(task.is_huge(options) for task in tasks)

        def take_up(place: int) -> bool:
            # A case that compiles would keep the first worker from the others' huge batches.
            is_kept_free = place == 0 and size >= MANY_WORKERS and huge_to_come
            if is_kept_free or len(waiting[0]) >= _MOST_WAITING or is_over():
                return False
            if task := _take(shares[place], max(shares, key=len)):
                route = _route(options, task, place)
                # Read here, as a file serves one thread at a time.
                waiting[route[0][0]].append((Answered(task, self.judge.read(task)), route))
            return bool(task)

        def give(place: int) -> None:
            while not waiting[place]:
                if not take_up(place):
                    return
            so_far, route = waiting[place].popleft()
            keeps_reserve = huge_to_come > so_far.task.is_huge(options)
            work = self.runners[place], options, so_far, route[0][1], keeps_reserve
            future = self.threads[place].submit(launch_parts, *work)
            future.add_done_callback(lambda future: ended.put((route, future)))
            given[place] += 1

        done: list[Answered] = []
        while True:
            if any(waiting) and is_over():  # they keep the guards that they have had
                done += [so_far for own in waiting for so_far, _ in own if so_far.outcome.guards]
                waiting = [deque() for _ in waiting]
            for depth in range(2 if size >= MANY_WORKERS else 1):
                for place in reversed(range(size)):  # the others may leave work for the first
                    if given[place] <= depth:
                        give(place)
            yield done
            if not any(given):
                return
            done = []
            with suppress(Empty):
                ((place, _), *rest), future = ended.get(timeout=_SIGNAL_SECONDS)
                given[place] -= 1
                if not (answered := future.result()).outcome.verdict and rest:
                    waiting[rest[0][0]].append((answered, rest))
                else:
                    done.append(answered)
                    huge_to_come -= answered.task.is_huge(options)

    def finish(self) -> list[Ending]:
        """The workers exit side by side."""
        pairs = zip(self.threads, self.runners, strict=False)
        futures = [thread.submit(runner.finish) for thread, runner in pairs]
        return [future.result() for future in futures] or [self.runners[0].finish()]


def _take(own: deque[Task], longest: deque[Task]) -> Task | None:
    """A share that is used up takes the far half of the longest.

    Neighbouring cases need the same compiled code, so workers far apart seldom compile it twice.
    """
    if not own:
        own.extendleft(longest.pop() for _ in range((len(longest) + 1) // 2))
    return own.popleft() if own else None
