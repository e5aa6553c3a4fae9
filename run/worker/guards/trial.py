"""One job under the guards: what has run so far, and what it gave."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property

from kernelgate.decorator import Kernel
from kernelgate.errors import Unsupported

from ...job import Job
from ...protocol import NextLaunch, Outcome, Outputs, Verdict
from ..arrays import Library, Unavailable
from ..buffers import Buffer, Placement
from ..call import Launch, Resident
from ..compare import aligned, first_change, same_bits


@dataclass
class Trial:
    kernel: Kernel
    library: Library
    job: Job
    announce: Callable[[NextLaunch], None]
    stage: NextLaunch = field(default_factory=NextLaunch)
    guards: list[str] = field(default_factory=lambda: ["deadline"])
    not_run: dict[str, str] = field(default_factory=dict)
    outputs: list[Outputs] = field(default_factory=list)  # the first launch's come first
    circumstances: list[str] = field(default_factory=list)
    draws: list[Outputs] = field(default_factory=list)  # under other seeds
    remarks: list[str] = field(default_factory=list)
    spoils_process: bool = False
    gives_back: bool = False  # the first call returned an output
    seconds: float = 0.0  # that the second call took on the host

    def __post_init__(self) -> None:
        if earlier := self.job.earlier:
            self.guards, self.not_run = [*earlier.guards], {**earlier.guards_not_run}
            self.outputs, self.circumstances = [*earlier.outputs], [*earlier.circumstances]
            self.remarks, self.seconds = [*earlier.lines], earlier.call_seconds
            self.draws = [*earlier.draws]

    @cached_property
    def resident(self) -> Resident:
        return Resident(self.kernel, self.library, self.job)

    def launch(
        self,
        placements: Mapping[str, Placement] = {},
        in_place: Mapping[str, str] = {},
        *,
        job: Job | None = None,
        buffers: Mapping[str, Buffer] = {},
    ) -> Launch:
        """Of its own job, or of one made from it."""
        job, resident = job or self.job, self.resident
        if any(job.inputs[name] is not self.job.inputs[name] for name in resident.buffers):
            resident = Resident(self.kernel, self.library, job)
        return Launch(self.kernel, self.library, job, resident, placements, in_place, buffers)

    def begin(self, stage: NextLaunch) -> None:
        """Say what the next launch is. This also restarts the deadline."""
        self.stage = stage
        self.announce(stage)

    def begin_in_round(self, stage: NextLaunch) -> None:
        """Of several launches before one wait. On a GPU, a crash may show only at a later one."""
        self.stage = stage
        if not self.library.ON_GPU:
            self.announce(stage)

    @property
    def waits_for_each(self) -> bool:
        """Whether launches cannot share a wait.

        Returned outputs need a freshly dirtied pool, and the next call may reuse their memory.
        A plan may replace the last one, as in an engine's workspace. To locate a crash, each launch
        needs a wait.
        """
        return bool(self.job.locate or self.kernel.plan or self.gives_back)

    @contextmanager
    def guard(self, name: str) -> Iterator[None]:
        """List the guard as run, or as lost if the device, the case or the kernel rules it out."""
        self.guards.append(name)
        try:
            yield
        except (Unavailable, Unsupported) as error:
            self.not_run[self.guards.pop()] = str(error) or "the kernel does not support it"
        except (MemoryError, self.library.OutOfMemory):
            self.not_run[self.guards.pop()] = "out of memory"

    def keep(self, outputs: Outputs) -> None:
        """Have the parent judge these outputs, unless it gets the same bits anyway."""
        first_and_last = self.outputs[:1] + self.outputs[1:][-1:]
        if all(outputs.keys() - kept or self._differ(kept, outputs) for kept in first_and_last):
            self.outputs.append(outputs)
            self.circumstances.append(self.stage.circumstances)

    def _differ(self, kept: Outputs, outputs: Outputs) -> bool:
        """In state, the bits of a NaN count too."""
        states = outputs.keys() & self.job.inputs
        pairs = (aligned(kept[name], outputs[name]) for name in states)
        return bool(first_change(kept, outputs, {})) or not all(same_bits(*p) for p in pairs)

    def outcome(self) -> Outcome:
        return Outcome(
            lines=self.remarks,
            outputs=self.outputs,
            circumstances=self.circumstances,
            guards=self.guards,
            guards_not_run=self.not_run,
            spoils_process=self.spoils_process,
            call_seconds=self.seconds,
            draws=self.draws,
        )

    def ended(self, verdict: Verdict, lines: Sequence[str]) -> Outcome:
        """The outcome of a trial that broke off. Only after a mere fault do values come first."""
        outcome = self.stage.explain(replace(self.outcome(), verdict=verdict, lines=lines))
        return outcome if verdict == "fail" else replace(outcome, outputs=(), circumstances=())
