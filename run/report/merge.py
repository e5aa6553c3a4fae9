"""Checks that result documents add up to whole runs."""

from collections.abc import Iterator, Sequence
from itertools import combinations

from kernelgate.run.report.document import Document
from kernelgate.run.report.summary import Report, gpu_of, grouped

_MOST_NAMED = 8


def alone(document: Document) -> Report:
    """One run's own report, which asks for no other shard."""
    index, total = document.shard
    part = f"this is shard {index} of {total}; `gate report` gives the verdict of the whole run"
    return Report([document], list(_unfinished([document])), [part] * (total > 1))


def merge(documents: Sequence[Document]) -> Report:
    problems = [f"{b.name} repeats {a.name}" for a, b in combinations(documents, 2) if a == b]
    notes, ragged = [], []
    runs = grouped(documents, lambda one: (one.shard[1], *sorted(one.run.items())))
    for shards in runs.values():
        by_gpu = grouped(shards, _gpus)
        # Either one set of shards is spread over the GPUs, or each GPU has a set of its own.
        if len({one.shard[0] for one in shards}) == len(shards):
            if len(by_gpu) > 1:
                notes.append(f"one run is spread over {' and '.join(by_gpu)}: none ran every case")
            by_gpu = {"": shards}
        for gpu, own in by_gpu.items():
            problems += _unfinished(own)
            if gaps := list(_gaps(own)):
                problems += [f"{gpu}: {gap}" if gpu else gap for gap in gaps]
                ragged.append(own[0])
        if len({frozenset(f["manifest_sha256"] for f in one.vectors) for one in shards}) > 1:
            notes.append(
                "the vector files have equal inputs but other bytes, as when each host generates "
                "its own; `gate diff` compares their bounds"
            )
    strangers = [shards[0] for shards in runs.values() if shards[0].cases]
    problems += [
        f"{a.name} and {b.name} are not shards of one run: they differ in {differences}"
        for a, b in combinations(strangers, 2)
        if a in ragged and b in ragged and (differences := _differences(a, b))
    ]
    return Report(documents, problems, list(dict.fromkeys(notes)))


def _gpus(document: Document) -> str:
    return " + ".join(sorted(set(map(gpu_of, document.devices))))


def _unfinished(shards: Sequence[Document]) -> Iterator[str]:
    if broken := [one for one in shards if not one.complete]:
        for one in broken:
            index, total = one.shard
            which = f" (shard {index}/{total})" * (total > 1)
            yield f"{one.name}{which} is incomplete: it stopped before its last case"
    elif not any(case.verdict == "pass" for one in shards for case in one.cases):
        yield f"no case passed in {_listed([one.name for one in shards])}"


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
