"""Where a pool's outputs are judged. One process cannot keep up with many workers on a GPU."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from kernelgate.case import Case
from kernelgate.errors import GateError
from kernelgate.forks import forked

from ..options import Options
from ..plan import Task
from ..protocol import Outcome
from ..verdict import Answered, Finished, judge

_FORKS = 2
_BATCH_CASES, _BATCH_BYTES, _BATCH_SECONDS = 32, 1 << 24, 0.2
_MOST_BATCHES = 16

_Sent = tuple[int, Outcome, float]  # a task's place in the run, and the rest of its `Answered`
_Verdict = dict[str, Any]  # a `Finished`, but for its task


@dataclass(frozen=True)
class Judge:
    """This process."""

    options: Options
    known: Mapping[str, str]

    def read(self, task: Task) -> Case:
        return task.vectors.read(task.entry)

    def verdicts(self, answers: Iterable[Sequence[Answered]]) -> Iterator[Finished]:
        return (judge(self.options, one, self.known) for some in answers for one in some)


@dataclass(frozen=True)
class _ForkedJudges(Judge):
    """They read the cases again, so this process needs only what makes a job."""

    places: Mapping[int, int]  # by a task's identity
    submit: Callable[[Sequence[_Sent]], Future[list[_Verdict]]]

    def read(self, task: Task) -> Case:
        entry = task.entry
        first = min(entry.rules, key=task.vectors.signatures[entry.op].profiles.index)
        return task.vectors.read(replace(entry, rules={first: entry.rules[first]}))

    def verdicts(self, answers: Iterable[Sequence[Answered]]) -> Iterator[Finished]:
        sent: deque[tuple[list[Task], Future[list[_Verdict]]]] = deque()
        errors: list[GateError] = []

        def oldest() -> Iterator[Finished]:
            tasks, future = sent.popleft()
            return (Finished(t, **its) for t, its in zip(tasks, future.result(), strict=True))

        def until_error() -> Iterator[Sequence[Answered]]:
            """A run that breaks off still gets the verdicts on what has been launched."""
            try:
                yield from answers
            except GateError as error:
                errors.append(error)

        for batch in _batches(until_error()):
            if batch:
                items = [(self.places[id(one.task)], one.outcome, one.seconds) for one in batch]
                sent.append(([one.task for one in batch], self.submit(items)))
            while sent and (sent[0][1].done() or len(sent) > _MOST_BATCHES):
                yield from oldest()
        while sent:
            yield from oldest()
        if errors:
            raise errors[0]


def _batches(answers: Iterable[Sequence[Answered]]) -> Iterator[list[Answered]]:
    """Some are empty, so that a slow case holds up no verdict."""
    batch: list[Answered] = []
    nbytes, due = 0, 0.0
    for some in answers:
        batch += some
        nbytes += sum(t.tile.nbytes for a in some for o in a.outcome.outputs for t in o.values())
        if len(batch) >= _BATCH_CASES or nbytes > _BATCH_BYTES or time.monotonic() > due:
            yield batch
            batch, nbytes, due = [], 0, time.monotonic() + _BATCH_SECONDS
    yield batch


@contextmanager
def forked_judges(own: Judge, tasks: Sequence[Task]) -> Iterator[Judge]:
    """For these tasks, whose files have been verified. No thread may have started yet."""

    def verdict(sent: _Sent) -> _Verdict:
        task, outcome, seconds = tasks[sent[0]], *sent[1:]
        finished = judge(own.options, Answered(task, own.read(task), outcome, seconds), own.known)
        return {name: value for name, value in vars(finished).items() if name != "task"}

    with forked(verdict, _FORKS) as submit:
        places = {id(task): place for place, task in enumerate(tasks)}
        yield _ForkedJudges(own.options, own.known, places, submit)
