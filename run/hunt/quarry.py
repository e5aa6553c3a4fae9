"""One kernel under a hunt."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from kernelgate.case import Case
from kernelgate.errors import GateError

from ..binding import skip_reason
from ..options import Options
from ..plan import Task
from ..pool.runners import open_runner
from ..pool.schedule import Pool
from ..verdict import Finished, run_task
from .held import Held
from .points import Points


@dataclass(frozen=True)
class Quarry:
    options: Options
    task: Task  # its kernel and its profile
    points: Points
    seed: int

    def tasks(self, cases: Sequence[Case]) -> list[Task]:
        held, task = Held(self.points.space, self.seed, cases), self.task
        signature = self.points.space.signature
        return [
            replace(
                task,
                vectors=held,
                entry=entry,
                skip=skip_reason(self.options, task.kernel, signature, entry),
            )
            for entry in held.entries
        ]

    def unnamed(self) -> Iterator[tuple[str, object]]:
        """The options that the kernel has no argument for, each with its unusual values."""

        def skip(**params: object) -> str | None:
            entry = replace(self.task.entry, params=params)
            return skip_reason(self.options, self.task.kernel, self.points.space.signature, entry)

        for name, choices in self.points.options.items():
            yield from ((name, one) for one in choices[1:] if skip(**{name: one}) != skip())

    def run(
        self, pool: Pool, cases: Sequence[Case], is_over: Callable[[], bool] = lambda: False
    ) -> Iterator[Finished]:
        return pool.run_tasks(self.tasks(cases), is_over)

    def fails_alone(self, cases: Sequence[Case]) -> bool:
        """Whether the last of these fails in a new process, as it must on a replay."""
        with suppress(GateError), open_runner(self.options) as runner:  # a GPU may admit only one
            verdicts = [run_task(runner, self.options, task).result for task in self.tasks(cases)]
            return verdicts[-1].failed
        return True

    def together(self, finished: Sequence[Finished]) -> list[Finished]:
        """As if their cases were those of one file."""
        by_id = {one.result.id: one for one in finished}
        tasks = self.tasks([one.task.vectors.read(one.task.entry) for one in by_id.values()])
        return [replace(by_id[task.entry.id], task=task) for task in tasks]
