"""A report, and the words that its forms share."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from ..decision import exit_status, fails
from ..results import Result
from .document import Document

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)

_WORDS = {
    "pass": "passed",
    "fail": "failed",
    "error": "raised",
    "crash": "crashed",
    "timeout": "timed out",
    "known": "known to fail",
    "skip": "skipped",
    "outside": "outside the domain",
}


@dataclass(frozen=True)
class Report:
    documents: Sequence[Document]
    problems: Sequence[str]  # why it is no pass, even if no case failed
    notes: Sequence[str] = ()

    @property
    def cases(self) -> list[Result]:
        return [case for document in self.documents for case in document.cases]

    @property
    def failures(self) -> list[Result]:
        return [
            case
            for document in self.documents
            for case in document.cases
            if fails(case, document.settings["strict"])
        ]

    @property
    def exit_status(self) -> int:
        return exit_status(self.cases, self.failures, self.problems)

    @property
    def verdict(self) -> str:
        return ("PASS", "FAIL", "INCOMPLETE")[self.exit_status]

    def table(self) -> tuple[list[str], dict[str, list[list[Result]]]]:
        """The columns' names, and for each operation its cases in each column."""
        cases = self.cases
        several = len({document.run["kernels"] for document in self.documents}) > 1
        has_impl = several and len({case.impl for case in cases}) > 1

        def column(case: Result) -> str:
            return f"{gpu_of(case.device)}, {case.impl}" if has_impl else gpu_of(case.device)

        columns = sorted(set(map(column, cases)))
        return columns, {
            op: [[case for case in own if column(case) == name] for name in columns]
            for op, own in sorted(grouped(cases, lambda case: case.op).items())
        }


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def gpu_of(device: str) -> str:
    """The name alone, without the architecture, driver and library that may follow it."""
    return device.partition(", ")[0].partition(" (sm_")[0]


def tally(cases: Iterable[Result]) -> str:
    number = Counter(case.status for case in cases)
    return ", ".join(f"{number[key]:,} {word}" for key, word in _WORDS.items() if number[key])


def explanation(case: Result) -> Iterator[str]:
    yield from case.lines
    if case.looks_like:
        yield f"looks like: {case.looks_like}"
    if case.finding:
        yield f"known finding: {case.finding}"
    yield from (*case.remarks, *(f"note: {note}" for note in case.notes))
    if case.known_failure:
        yield f"known failure: {case.known_failure}"
    yield f"the case hunts: {case.hazard}"
    if case.rerun:
        yield f"rerun: {case.rerun}"


def provenance(document: Document) -> Iterator[tuple[str, str]]:
    """What a run was made on and with, as pairs of a name and a value."""
    versions = {"kernelgate": document.kernelgate, **document.versions}
    yield "host", f"{document.host}, {document.time}"
    yield "shard", "/".join(map(str, document.shard))
    yield "device", "; ".join(document.devices)
    yield "versions", ", ".join(f"{name} {version}" for name, version in versions.items())
    yield "impl", document.impl + "".join(f" --{k}" for k, on in document.settings.items() if on)
    yield "guards", ", ".join(dict.fromkeys(g for case in document.cases for g in case.guards))
    lost = (f"{guard} ({why})" for c in document.cases for guard, why in c.guards_not_run.items())
    yield "guards not run on some cases", "; ".join(dict.fromkeys(lost)) or "none"
    for file in document.vectors:
        yield file["file"], f"manifest SHA-256 {file['manifest_sha256']}"
