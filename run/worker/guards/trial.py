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
from ..buffers import Placement
from ..call import Launch, Weights
from ..compare import first_change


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
    remarks: list[str] = field(default_factory=list)

    @cached_property
    def weights(self) -> Weights:
        return Weights(self.kernel, self.library, self.job)

    def launch(
        self, placements: Mapping[str, Placement] = {}, in_place: Mapping[str, str] = {}
    ) -> Launch:
        return Launch(self.kernel, self.library, self.job, self.weights, placements, in_place)

    def begin(self, stage: NextLaunch) -> None:
        """Say what the next launch is. This also restarts the deadline."""
        self.stage = stage
        self.announce(stage)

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
        if all(first_change(kept, outputs, {}) for kept in first_and_last):
            self.outputs.append(outputs)
            self.circumstances.append(self.stage.circumstances)

    def outcome(self) -> Outcome:
        return Outcome(
            lines=self.remarks,
            outputs=self.outputs,
            circumstances=self.circumstances,
            guards=self.guards,
            guards_not_run=self.not_run,
        )

    def ended(self, verdict: Verdict, lines: Sequence[str]) -> Outcome:
        """The outcome of a trial that broke off. Only after a mere fault do values come first."""
        outcome = self.stage.explain(replace(self.outcome(), verdict=verdict, lines=lines))
        return outcome if verdict == "fail" else replace(outcome, outputs=(), circumstances=())
