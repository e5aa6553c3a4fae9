"""Groups one kernel's failures by their cause, so that each cause is printed once."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from kernelgate.catalog import load_catalog
from kernelgate.terminal import count, say

from .only_when import only_when, traits_of
from .results import Result
from .verdict import WOULD_PASS, Finished

_MOST_IDS = 3
# Indices, values, and counts with their nouns: what differs between two reports of one fault.
_NUMBERS = re.compile(r"\[[^\]]*\]|(?<![a-z\d])[-+]?(0x[\da-f]+|\d[\d,.e+-]*|nan\b|inf\b)( \w+)?")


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
    failed = [one for one in finished if one.result.failed]
    failed.sort(key=lambda one: one.task.entry.elements)
    passed = [one for one in finished if one.result.verdict == "pass"]
    names: Mapping[str, str | None] = {}
    if wrong := {one.result.id: one.wrong for one in failed if one.wrong}:
        task = failed[0].task
        try:
            diagnose = load_catalog(ops).diagnose
            names = diagnose(task.vectors, task.profile, wrong, {one.result.id for one in passed})
        except Exception as error:  # a hint is never worth the verdicts
            say(f"note: could not compare {task.entry.op} with its known mistakes: {error!r}")
    results = {
        one.result.id: replace(one.result, looks_like=names.get(one.result.id)) for one in finished
    }

    # Cases that were not examined join the commonest cause, and its remarks say so.
    commonest = max(dict.fromkeys(names.values()), key=list(names.values()).count, default=None)
    groups: dict[tuple[str | None, ...], list[Finished]] = {}
    for one in failed:
        result = results[one.result.id]
        name = names.get(result.id, commonest) if one.wrong else None
        words = () if name else one.asides[:1] if one.wrong else result.lines[:1]
        key = result.verdict, name, *(_NUMBERS.sub("", line) for line in words)
        groups.setdefault(key, []).append(replace(one, result=result))
    return list(results.values()), [_cause(group, passed) for group in groups.values()]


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
