"""What the parent and its worker tell each other. No message holds an expected value."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

from kernelgate.decorator import Promises

from .job import Job

if TYPE_CHECKING:  # the worker is started before NumPy is imported
    from kernelgate.tiled import Tiled

Verdict = Literal["pass", "fail", "error", "crash", "timeout", "skip"]
Outputs = Mapping[str, "Tiled"]


@dataclass(frozen=True)
class Load:
    """The parent's first message. The worker answers with `Loaded`."""

    impl: str
    needs_gpu: bool = False  # --device named one
    program: Sequence[str] = ()  # its command line; then `impl` is only its name
    promises: Promises = field(default_factory=Promises)  # a program's
    folder: Path | None = None  # for a program's cases


class KnownFinding(NamedTuple):
    """A fault that stands in an engine's release. It names a failure, and excuses none."""

    kernel: str  # a glob
    case_id: str  # a glob
    words: str  # a glob of a part of the failure's lines
    text: str


@dataclass(frozen=True)
class KernelInfo:
    op: str
    name: str  # no other kernel for its operation has it
    device: str
    promises: Promises
    takes: frozenset[str] = frozenset()  # its arguments; for a program, the options that it lists
    takes_more: bool = False  # it has **kwargs
    requires: frozenset[str] = frozenset()  # the arguments without a default
    free_gpu_bytes: int = 0  # once it was loaded; none for a kernel on the CPU
    may_be_prepared: frozenset[str] = frozenset()  # arguments that `prepare` might supply
    on_gpu: bool = False  # the gate holds its arrays there, as some guards need
    domain: Mapping[str, bool] | None = None  # the names of its `takes`: is each one required?
    findings: Sequence[KnownFinding] = ()


@dataclass(frozen=True)
class Loaded:
    kernels: Sequence[KernelInfo]
    notes: Sequence[str] = ()  # for the run's header
    sources: Mapping[str, str] = field(default_factory=dict)  # a digest of each file of its code


@dataclass(frozen=True)
class AskDomain:
    """Launches nothing. Its outcome says whether the job is outside the kernel's domain."""

    job: Job


@dataclass(frozen=True)
class Probe:
    """One launch on a busy stream. It passes if a graph can hold the whole call."""

    job: Job


@dataclass(frozen=True)
class BeginTiming:
    job: Job
    capture: bool  # replay the calls from a graph


@dataclass(frozen=True)
class TakeSample:
    """Its outcome may have the samples so far."""

    kernel: int


@dataclass(frozen=True)
class EndTiming:
    """Its outcome has the samples, and the outputs of the timed calls."""

    kernel: int


@dataclass(frozen=True)
class TimeDevice:
    kernel: int  # whose device it is
    work: Literal["copy", "empty launch", "product"]
    bits: int = 32  # of a product's operands


TimingRequest = Probe | BeginTiming | TakeSample | EndTiming | TimeDevice
Request = Job | AskDomain | TimingRequest  # each is answered with an `Outcome`


@dataclass(frozen=True)
class Finish:
    """The parent's last message. The worker answers with `Ending`, and exits."""


@dataclass(frozen=True)
class Ending:
    fault: "Outcome | None" = None  # a crash or a hang after the last case
    sources: Mapping[str, str] = field(default_factory=dict)  # as in `Loaded`, with later imports


@dataclass(frozen=True)
class Timing:
    method: str
    seconds: Sequence[float]  # a call after an unrelated kernel, in each sample
    moved: int  # the bytes of a call's inputs and outputs
    copies: int = 1  # of the weights
    in_cache: bool = False  # those copies and the other tensors together fit there
    chained: Sequence[float] = ()  # a call in a chain of its like, if that was timed apart
    has_untimed_steps: bool = False
    flops: int = 0  # of a TimeDevice's product


@dataclass(frozen=True)
class Outcome:
    """What happened. Without a verdict, the outputs are still to be judged."""

    verdict: Verdict | None = None
    lines: Sequence[str] = ()  # the reason for the verdict, or else remarks for a failure
    outputs: Sequence[Outputs] = ()  # of each launch that gave other bits
    guards: Sequence[str] = ()
    guards_not_run: Mapping[str, str] = field(default_factory=dict)  # with the reason
    timing: Timing | None = None
    circumstances: Sequence[str] = ()  # for each of `outputs`, those of its NextLaunch
    spoils_process: bool = False  # through no fault of the kernel's; the next job needs a new one
    outside_domain: bool = False  # a skip that the kernel's `takes` asked for
    notes: Sequence[str] = ()  # for the whole run: kernels that came to light only now
    call_seconds: float = 0.0  # on the host; a later part of the job judges the kernel's pace by it
    draws: Sequence[Outputs] = ()  # of the launches under other seeds, to be judged together


@dataclass(frozen=True)
class NextLaunch:
    """Announced before a launch, since a worker that dies or hangs cannot say what it was doing."""

    circumstances: str = ""  # such as "in a batch of 33"; none for a job's first launch
    diagnosis: str = ""  # what a crash here means
    vague: bool = False  # after a crash here, `Job.locate` can tell more

    def explain(self, outcome: Outcome) -> Outcome:
        diagnosis = self.diagnosis if outcome.verdict == "crash" else ""
        lines = [diagnosis, *outcome.lines[:1], self.circumstances]
        return replace(outcome, lines=[*filter(None, lines), *outcome.lines[1:]])
