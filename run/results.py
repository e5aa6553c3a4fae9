"""A case's result."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, get_args

from kernelgate.error_map import ErrorMap

from .protocol import Ending, Verdict

AT_EXIT = "after the last case"  # the id of a result that is no case's


@dataclass(frozen=True)
class Result:
    id: str
    op: str
    verdict: Verdict
    file: str
    impl: str
    kernel: str
    profile: str
    device: str
    hazard: str
    lines: Sequence[str] = ()  # the reason for any verdict but pass, the headline first
    used: float | None = None  # the largest share of a limit, if the outputs were judged
    guards: Sequence[str] = ()
    guards_not_run: Mapping[str, str] = field(default_factory=dict)
    seconds: float = 0.0
    looks_like: str | None = None  # a known mistake
    known_failure: str | None = None  # the reason, if --known-failures lists the case
    error_map: ErrorMap | None = None  # where the wrong elements lie
    saved: str | None = None  # the file that --save-failures wrote
    on_gpu: bool = False  # as in `KernelInfo`
    outside_domain: bool = False  # a skip that the kernel's `takes` asked for
    is_trivial: bool = False  # it passed, but had nothing to write
    finding: str | None = None  # the engine's known fault that this failure matches
    notes: Sequence[str] = ()  # what the generator proved of a case that failed
    remarks: Sequence[str] = ()  # on all the cases of one cause, if this one stands for them
    rerun: str | None = None  # the command, for such a case

    @property
    def status(self) -> str:
        """The verdict, with known failures and the skips outside a domain apart."""
        if self.outside_domain:
            return "outside"
        is_known = self.known_failure is not None and self.verdict not in ("pass", "skip")
        return "known" if is_known else self.verdict

    @property
    def failed(self) -> bool:
        return self.status not in ("pass", "skip", "outside", "known")

    def record(self) -> dict[str, Any]:
        is_finite = self.used is not None and math.isfinite(self.used)
        return vars(self) | {"used": self.used if is_finite else None}


def counts(results: Sequence[Result]) -> dict[str, int]:
    tally = Counter(result.status for result in results)
    return {status: tally[status] for status in (*get_args(Verdict), "known", "outside")}


def faults_at_exit(endings: Iterable[Ending], last: Result) -> list[Result]:
    """A process that ends badly fails the run as a case would. Equal endings count once."""
    faults = {end.fault.lines[0]: end.fault.verdict for end in endings if end.fault}
    hazard = "Faults that show only at exit, as a sanitizer's findings do."
    return [
        Result(AT_EXIT, "exit", verdict, last.file, last.impl, "", "", last.device, hazard, [line])
        for line, verdict in faults.items()
        if verdict
    ]
