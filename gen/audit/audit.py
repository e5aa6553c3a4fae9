"""`gate audit`: would a vector file catch each known mistake, and pass each correct variant?"""

import math
import os
import time
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from kernelgate.entry import Entry
from kernelgate.errors import GateError
from kernelgate.files import vector_files
from kernelgate.reader import VectorFile
from kernelgate.terminal import count, progress, say

from ..cores import on_all_cores
from ..define.operation import Arrays, Model, Operation, names_profile
from .allclose import has_allclose, with_allclose
from .trials import findings, in_profile, operation_of, outputs_of

LARGE = 1 << 16  # stored elements; such cases come last
_FIRST_ROUND = 60  # cases of an operation, which meet all of its mistakes; later ones, the uncaught


@dataclass(frozen=True)
class Subject:
    """A mistake or a variant, in one profile."""

    op: str
    profile: str
    is_mistake: bool
    name: str


@dataclass(frozen=True)
class Attempt:
    subject: Subject
    case: str
    used: float
    finding: str
    changes: bool  # the outputs are not those of the formula itself


@dataclass(frozen=True)
class _Job:
    path: Path
    entry: Entry
    operation: Operation
    allclose: bool
    skipped: frozenset[Subject] = frozenset()


def audit(paths: Sequence[Path], allclose: bool, ops: Sequence[Path] = ()) -> int:
    """Print the report, and give the exit status."""
    start, jobs = time.perf_counter(), []
    operations: dict[str, Operation] = {}
    for path in vector_files(paths):
        with VectorFile(path) as vectors:
            vectors.verify()
            entries = [entry for entry in vectors.entries if not allclose or has_allclose(entry)]
            operations |= {entry.op: _operation(vectors, entry.op, ops) for entry in entries}
            jobs += [_Job(path, entry, operations[entry.op], allclose) for entry in entries]
    if not jobs:
        raise GateError("--allclose has nothing to compare: packed outputs differ in their bytes")
    trials: dict[Subject, list[Attempt]] = {
        subject: []
        for operation in operations.values()
        for profile in operation.signature.profiles
        for subject in _subjects(operation, profile)
    }
    _run(jobs, trials)
    idle = [s for s, own in trials.items() if s.is_mistake and not any(t.changes for t in own)]
    idle = [
        s
        for s in idle
        if operations[s.op].finds_cases and _subjects(operations[s.op], s.profile)[s].is_derived
    ]
    for subject in idle:
        del trials[subject]
    if idle:
        say(
            "not counted, as they change no bit of any output:",
            *dict.fromkeys(f"  {s.op}: {s.name}" for s in idle),
        )
    say(*_details(trials), "", *_totals(trials))
    wrong = {replace(s, profile="") for s, own in trials.items() if not _is_as_expected(s, own)}
    survivors = sum(subject.is_mistake for subject in wrong)  # each once, as in the totals
    say(
        f"{count(len(jobs), 'case')}; the variants ran on all, and each mistake on "
        f"{_FIRST_ROUND} of its operation's, then on more until it was caught",
        f"{count(survivors, 'survivor')}, {count(len(wrong) - survivors, 'variant')} failed or "
        f"never ran, in {time.perf_counter() - start:.0f} s",
    )
    return 1 if wrong else 0


def _operation(vectors: VectorFile, op: str, ops: Sequence[Path]) -> Operation:
    if operation := operation_of(vectors, op, ops):
        return operation
    if made_by := vectors.manifest["origin"].get("ops"):
        raise GateError(f"{vectors.path}: {op} is not bundled; give --ops {made_by}, which made it")
    cause = f"this kernelgate has no revision {vectors.signatures[op].revision} of {op}"
    raise GateError(f"{vectors.path}: {cause}; `gate gen` makes files that it can audit")


def _subjects(operation: Operation, profile: str) -> dict[Subject, Model]:
    return {
        Subject(operation.signature.name, profile, is_mistake, model.name): model
        for is_mistake, models in ((True, operation.mistakes), (False, operation.variants))
        for model in in_profile(models, profile)
    }


def _run(jobs: Sequence[_Job], trials: dict[Subject, list[Attempt]]) -> None:
    """In rounds that each take three times the cases of the one before, small ones first."""

    def turn(job: _Job) -> tuple[bool, int]:
        entry = job.entry
        is_large = entry.stored_elements > LARGE or entry.elements > 16 * LARGE
        return is_large, zlib.crc32(entry.id.encode())

    seen, rounds = Counter[str](), defaultdict(list)
    for job in sorted(jobs, key=turn):
        rounds[int(math.log(2 * seen[job.entry.op] / _FIRST_ROUND + 1, 3))].append(job)
        seen[job.entry.op] += 1
    with progress("cases", len(jobs)) as step:
        for number in sorted(rounds):
            caught = frozenset(s for s in trials if s.is_mistake and _failures(trials[s]))
            batch = [replace(job, skipped=caught) for job in rounds[number]]
            with on_all_cores(_try_case, batch) as results:
                for found in results:
                    for trial in found:
                        trials[trial.subject].append(trial)
                    step()


@cache
def _open(path: Path, process: int) -> VectorFile:
    """Each process has its own, since a forked one would share its place in the file."""
    return VectorFile(path)


def _try_case(job: _Job) -> list[Attempt]:
    case, operation = _open(job.path, os.getpid()).read(job.entry), job.operation
    if job.allclose:
        case = with_allclose(operation, case)
    trials = []
    plain = (
        outputs_of(operation.variants[0], case, case.profiles[0], operation)
        if operation.finds_cases and case.profiles
        else None
    )
    results: dict[tuple[int, str], Arrays | None] = {}
    for profile in case.profiles:
        for subject, model in _subjects(operation, profile).items():
            if subject in job.skipped:
                continue
            key = id(model), profile * names_profile(model.compute)
            if key not in results:
                results[key] = outputs_of(model, case, profile, operation)
            if outputs := results[key]:
                worst = max(findings(case.rules[profile], outputs), key=lambda one: one.used)
                changes = not plain or any(
                    outputs[n].tobytes() != plain[n].tobytes() for n in plain
                )
                trials.append(Attempt(subject, case.id, worst.used, str(worst), changes))
    return trials


def _failures(trials: Sequence[Attempt]) -> int:
    return sum(not trial.used <= 1 for trial in trials)


def _is_as_expected(subject: Subject, trials: Sequence[Attempt]) -> bool:
    return bool(trials) and subject.is_mistake == bool(_failures(trials))


def _details(trials: dict[Subject, list[Attempt]]) -> Iterator[str]:
    heading = None
    for subject, own in trials.items():
        if heading != (heading := f"{subject.op}, profile {subject.profile}"):
            yield from ("", heading, f"  {'':9} {'cases failed':>12} {'worst/limit':>11}")
        words = ("caught", "SURVIVES") if subject.is_mistake else ("passes", "FAILS")
        is_expected = _is_as_expected(subject, own)
        if not (worst := max(own, key=lambda trial: trial.used, default=None)):
            yield f"  {'NEVER RAN':34} {subject.name}"
            continue
        margin = f"{worst.used:.3g}" if math.isfinite(worst.used) else "outright"
        share = f"{_failures(own)} of {len(own)}"
        yield f"  {words[not is_expected]:9} {share:>12} {margin:>11} {subject.name}"
        if not (is_expected or subject.is_mistake):
            yield f"      {worst.case}   {worst.finding}"


def _totals(trials: dict[Subject, list[Attempt]]) -> Iterator[str]:
    """A model counts once, and only if it does as expected in each of its profiles."""
    models: dict[tuple[str, bool], dict[str, bool]] = defaultdict(dict)
    for subject, own in trials.items():
        for op, key in (subject.op, subject.name), ("all", f"{subject.op}: {subject.name}"):
            tally = models[op, subject.is_mistake]
            tally[key] = tally.get(key, True) and _is_as_expected(subject, own)
    yield f"{'operation':16} {'mistakes caught':>16} {'variants passed':>16}"
    for op in *dict.fromkeys(subject.op for subject in trials), "all":
        shares = (models[op, is_mistake].values() for is_mistake in (True, False))
        yield f"{op:16}" + "".join(f"{f'{sum(share)} of {len(share)}':>17}" for share in shares)
