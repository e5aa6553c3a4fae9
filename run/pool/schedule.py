"""Keeps one worker or several busy on a run's cases, while the gate judges those that are done.

A small case costs far more on the host than on the GPU, and so does compiling. Several workers can
therefore share one GPU.
"""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass

from kernelgate.marks import STREAMS

from ..job import LARGE_ELEMENTS, PARTS, Part
from ..options import Options
from ..plan import Task
from ..protocol import Ending
from ..verdict import Answered, Finished, judge, launch_parts, run_task
from .runners import Runner

_MOST_WAITING = 32  # cases in memory, for their turn at the huge batches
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
        shares: list[deque[Task]] = [deque() for _ in self.runners]
        shares[0] += tasks
        waiting: list[deque[tuple[Answered, Route]]] = [deque() for _ in self.runners]
        running: dict[Future[Answered], Route] = {}
        idle = set(range(len(self.runners)))
        huge_to_come = sum(task.is_huge(options) for task in tasks)

        def start_next(place: int) -> None:
            while not (waiting[place] or len(waiting[0]) >= _MOST_WAITING or is_over()):
                if not (task := _take(shares[place], max(shares, key=len))):
                    break
                case = task.vectors.read(task.entry)  # here, as a file serves one thread at a time
                route = _route(options, task, place)
                waiting[route[0][0]].append((Answered(task, case), route))
            if waiting[place]:
                so_far, route = waiting[place].popleft()
                keeps_reserve = huge_to_come > so_far.task.is_huge(options)
                work = self.runners[place], options, so_far, route[0][1], keeps_reserve
                running[threads.submit(launch_parts, *work)] = route
                idle.remove(place)

        done: list[Answered] = []
        while True:
            for place in sorted(idle, reverse=True):  # the others may leave work for the first
                start_next(place)
            yield from (judge(options, answered, known) for answered in done)
            if not running:
                return
            done = []
            for future in wait(running, _SIGNAL_SECONDS, FIRST_COMPLETED).done:
                answered, ((place, _), *rest) = future.result(), running.pop(future)
                idle.add(place)
                if rest and not answered.outcome.verdict:
                    waiting[rest[0][0]].append((answered, rest))
                else:
                    done.append(answered)
                    huge_to_come -= answered.task.is_huge(options)

    def finish(self) -> list[Ending]:
        """The workers exit side by side."""
        each = self.threads.map if self.threads else map
        return list(each(lambda runner: runner.finish(), self.runners))


def _take(own: deque[Task], longest: deque[Task]) -> Task | None:
    """A share that is used up takes the far half of the longest.

    Neighbouring cases need the same compiled code, so workers far apart seldom compile it twice.
    """
    if not own:
        own.extendleft(longest.pop() for _ in range((len(longest) + 1) // 2))
    return own.popleft() if own else None
