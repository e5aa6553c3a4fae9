"""Groups one kernel's failures by their cause, so that each cause is printed once."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from kernelgate.catalog import load_catalog
from kernelgate.terminal import count, say

from .only_when import only_when, traits_of
from .results import Result
from .symptoms import grouped, symptom_of
from .verdict import WOULD_PASS, Finished

_MOST_IDS = 3
_MOST_COMPARED = 100


@dataclass(frozen=True)
class Cause:
    smallest: Result
    remarks: Sequence[str]  # on the other cases


def find_causes(
    finished: Sequence[Finished], ops: Sequence[Path]
) -> tuple[list[Result], list[Cause]]:
    """One kernel's results with the names of their mistakes, and the causes of its failures.

    ops: the files of the user's own operations.
    """
    names = _names(finished, ops)
    finished = _named(finished, names)
    failed = sorted((one for one in finished if one.result.failed), key=_size)
    passed = [one for one in finished if one.result.verdict == "pass"]
    groups: dict[str | None, list[Finished]] = {}
    for one in failed:
        groups.setdefault(one.result.looks_like, []).append(one)
    # A case that was not examined joins the commonest cause that it is like. The remarks say so.
    unnamed: list[Finished] = []
    named = sorted(filter(None, groups), key=lambda name: -len(groups[name]))
    examined = Counter(names.values())
    symptoms = {name: [symptom_of(one) for one in groups[name][:_MOST_COMPARED]] for name in named}
    for one in groups.pop(None, []):
        likely = (n for n in named if examined[n] >= examined[None] and one.result.id not in names)
        name = next((n for n in likely if any(map(symptom_of(one).is_like, symptoms[n]))), None)
        (groups[name] if name and one.wrong else unnamed).append(one)
    parts = (part for group in (*groups.values(), *grouped(unnamed)) for part in _by_finding(group))
    every = sorted(parts, key=lambda group: _size(group[0]))
    return [one.result for one in finished], [_cause(group, passed) for group in every]


def with_names(finished: Sequence[Finished], ops: Sequence[Path]) -> list[Finished]:
    """Of one kernel on one file."""
    return _named(finished, _names(finished, ops))


def _by_finding(group: Sequence[Finished]) -> Iterator[list[Finished]]:
    """A new fault must not hide behind a known one that it resembles."""
    for finding in dict.fromkeys(one.result.finding for one in group):
        yield [one for one in group if one.result.finding == finding]


def _size(one: Finished) -> int:
    return one.task.entry.elements


def _named(finished: Sequence[Finished], names: Mapping[str, str | None]) -> list[Finished]:
    return [
        replace(one, result=replace(one.result, looks_like=names.get(one.result.id)))
        for one in finished
    ]


def _names(finished: Sequence[Finished], ops: Sequence[Path]) -> Mapping[str, str | None]:
    """For each case that could be examined."""
    if wrong := {one.result.id: one.wrong for one in finished if one.wrong and one.result.failed}:
        task = finished[0].task
        passed = {one.result.id for one in finished if one.result.verdict == "pass"}
        try:
            return load_catalog(ops).diagnose(task.vectors, task.profile, wrong, passed)
        except Exception as error:  # a hint is never worth the verdicts
            say(f"note: could not compare {task.entry.op} with its known mistakes: {error!r}")
    return {}


def _cause(group: Sequence[Finished], passed: Sequence[Finished]) -> Cause:
    smallest = next((one.result for one in group if one.result.looks_like), group[0].result)
    remarks = list(_remarks(smallest, group, passed))
    lines = [_for_the_group(line, group) for line in smallest.lines]
    return Cause(replace(smallest, lines=lines), remarks)


def _for_the_group(line: str, group: Sequence[Finished]) -> str:
    """Another profile is advice only if it would mend every case."""
    profiles = Counter(name for one in group for name in one.passes_in)
    if not (profiles and line.startswith(WOULD_PASS)):
        return line
    ((profile, met),) = profiles.most_common(1)
    if met == len(group):
        return f"{WOULD_PASS} {profile!r}"
    return f"profile {profile!r} admits only {met:,} of these {len(group):,} cases"


def _remarks(
    smallest: Result, group: Sequence[Finished], passed: Sequence[Finished]
) -> Iterator[str]:
    if others := [one.result for one in group if one.result is not smallest]:
        ids = ", ".join(other.id for other in others[:_MOST_IDS])
        rest = ", ... (--json lists all)" * (len(others) > _MOST_IDS)
        yield f"{count(len(group), 'case')} fail like this; the others: {ids}{rest}"
        if smallest.looks_like and (unseen := sum(not other.looks_like for other in others)):
            yield f"{unseen:,} of them were too large to compare with that mistake"
    failing, passing = (
        [traits_of(one.task.vectors, one.task.entry) for one in side] for side in (group, passed)
    )
    if condition := only_when(failing, passing):
        yield condition
