"""Checks that result documents add up to whole runs."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations

from ..decision import unproved
from ..unmet import unmet_lines
from .document import Document
from .summary import Report, gpu_of, grouped

_MOST_NAMED = 8


def alone(document: Document) -> Report:
    """One run's own report, which asks for no other shard."""
    index, total = document.shard
    part = f"this is shard {index} of {total}; `gate report` gives the verdict of the whole run"
    cases, strict = document.cases if total == 1 else [], document.settings["strict"]
    problems = [*_unfinished([document]), *unproved(cases, strict)]
    return Report(
        [document], problems, [*document.notes, *([part] if total > 1 else _unmet([document]))]
    )


def merge(documents: Sequence[Document]) -> Report:
    problems = [f"{b.name} repeats {a.name}" for a, b in combinations(documents, 2) if a == b]
    problems += _unfinished(documents)
    notes = [note for one in documents for note in one.notes]
    ragged = []
    begun = [one for one in documents if one.vectors]  # the others cannot say what run they are of
    for shards in grouped(begun, lambda one: (one.shard[1], *sorted(one.run.items()))).values():
        sets = _sets(shards)
        gaps = [prefix + gap for prefix, own in sets.items() for gap in _gaps(own)]
        problems += gaps
        for own in sets.values():
            # Without shards, each document is a whole run.
            for run in [own] if own[0].shard[1] > 1 else [[one] for one in own]:
                problems += [*_unproved(run), *_edited_sources(run)]
                notes += _unmet(run)
        notes += _notes(shards)
        if gaps:
            ragged.append(shards[0])
    problems += [
        f"{a.name} and {b.name} are not shards of one run: they differ in {_differences(a, b)}"
        for a, b in combinations(ragged, 2)
    ]
    return Report(documents, problems, list(dict.fromkeys(notes)))


def _sets(shards: Sequence[Document]) -> Mapping[str, Sequence[Document]]:
    """Either one set of shards is spread over the GPUs, or each GPU must have its own."""
    if len({one.shard[0] for one in shards}) == len(shards):
        return {"": shards}
    return grouped(shards, lambda one: f"{_gpus(one)}: ")


def _notes(shards: Sequence[Document]) -> Iterator[str]:
    gpus = sorted(set(map(_gpus, shards)))
    if len(gpus) > len(_sets(shards)):
        yield f"one run is spread over {' and '.join(gpus)}: none ran every case"
    if len({frozenset(file["manifest_sha256"] for file in one.vectors) for one in shards}) > 1:
        yield (
            "the vector files have equal inputs but other bytes, as when each host generates its "
            "own; `gate diff` compares their bounds"
        )


def _gpus(document: Document) -> str:
    return " + ".join(sorted(set(map(gpu_of, document.devices))))


def _unfinished(documents: Sequence[Document]) -> Iterator[str]:
    for one in documents:
        if not one.complete:
            index, total = one.shard
            which = f" (shard {index}/{total})" * (total > 1)
            yield f"{one.name}{which} is incomplete: it stopped before its last case"


def _unproved(shards: Sequence[Document]) -> Iterator[str]:
    where = _listed([one.name for one in shards])
    cases, strict = [c for one in shards for c in one.cases], shards[0].settings["strict"]
    return (f"{where}: {why}" for why in unproved(cases, strict))


def _unmet(shards: Sequence[Document]) -> Iterator[str]:
    return unmet_lines([case for one in shards for case in one.cases])


def _edited_sources(shards: Sequence[Document]) -> Iterator[str]:
    """Shards may import different files, but a file that two of them import must be the same."""
    first: dict[str, Document] = {}
    for one in shards:
        for name, digest in one.sources.items():
            if (other := first.setdefault(name, one)).sources[name] != digest:
                cause = f"they differ in kernels: {name} changed between them"
                yield f"{other.name} and {one.name} are not shards of one run: {cause}"


def _gaps(shards: Sequence[Document]) -> Iterator[str]:
    """Several whole sets are fine: two hosts with one kind of GPU may each run everything."""
    total, by_index = shards[0].shard[1], grouped(shards, lambda one: one.shard[0])
    if missing := [f"{index}/{total}" for index in range(1, total + 1) if index not in by_index]:
        subject = "shards {} are" if len(missing) > 1 else "shard {} is"
        yield f"{subject.format(_listed(missing))} missing beside {shards[0].name}"
    fewest = min(map(len, by_index.values()))
    for index, own in by_index.items():
        if len(own) > fewest:
            yield f"shard {index}/{total} is duplicated: {_listed([one.name for one in own])}"


def _differences(a: Document, b: Document) -> str:
    keys = [key for key in a.run if a.run[key] != b.run.get(key)]
    return ", ".join(keys + ["the number of shards"] * (a.shard[1] != b.shard[1]))


def _listed(names: Sequence[str]) -> str:
    rest = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + f" and {rest:,} more" * (rest > 0)
