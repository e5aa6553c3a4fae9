"""A case's result, the exit status of a run, and the JSON file."""

import json
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, get_args

from kernelgate import __version__
from kernelgate.error_map import ErrorMap
from kernelgate.errors import GateError
from kernelgate.files import write_report

from .options import Options
from .plan import names
from .protocol import Verdict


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

    @property
    def status(self) -> str:
        """The verdict, with known failures apart."""
        is_known = self.known_failure is not None and self.verdict not in ("pass", "skip")
        return "known" if is_known else self.verdict

    @property
    def failed(self) -> bool:
        return self.status not in ("pass", "skip", "known")

    def record(self) -> dict[str, Any]:
        is_finite = self.used is not None and math.isfinite(self.used)
        return asdict(self) | {"used": self.used if is_finite else None}


def counts(results: Sequence[Result]) -> dict[str, int]:
    tally = Counter(result.status for result in results)
    return {status: tally[status] for status in (*get_args(Verdict), "known")}


def exit_status(options: Options, results: Sequence[Result]) -> int:
    if any(result.failed for result in results):
        return 1
    skipped = [result for result in results if result.verdict == "skip"]
    if len(skipped) == len(results):
        raise GateError(f"{names(options)}: every case was skipped: {skipped[0].lines[0]}")
    if not counts(results)["pass"]:
        raise GateError(f"{names(options)}: no case passed: all that ran are known failures")
    return 1 if skipped and options.strict else 0


def write_json(path: Path | None, cases: Sequence[Mapping[str, Any]], **summary: Any) -> None:
    if path:
        document = {"kernelgate": __version__, **summary, "cases": cases}
        write_report(path, "--json", json.dumps(document, indent=1, allow_nan=False) + "\n")
