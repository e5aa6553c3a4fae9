"""`--baseline`: holds a run against an earlier one's results."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from kernelgate.errors import GateError
from kernelgate.terminal import count

from .known_failures import reason_for
from .options import Options
from .plan import Plan, Selection, Task
from .report.summary import grouped
from .results import AT_EXIT, Result
from .side_files import SideFiles

_MOST_NAMED = 8
# A share of a bound has grown if it rose by both. Another order of sums moves it less.
_GROWTH_FACTOR, _GROWTH_STEP = 1.25, 0.1


@dataclass(frozen=True)
class Baseline:
    path: Path
    cases: Mapping[str, Sequence[Result]]  # by id: a result for each kernel
    kernels: frozenset[tuple[str, str]]  # those of this run, each with its operation

    def before(self, case_id: str, kernel: str) -> Result | None:
        """The same kernel's result, or else that of one which has been renamed or replaced."""
        olds = self.cases.get(case_id, ())
        own = [old for old in olds if old.kernel == kernel]
        return next(iter(own or [old for old in olds if self._is_gone(old)]), None)

    def _is_gone(self, old: Result) -> bool:
        return (old.op, old.kernel) not in self.kernels

    def with_old_profiles(self, plan: Plan) -> Plan:
        """A case that passed must still pass in the profile that it had then."""

        def held(task: Task) -> Task:
            old = self.before(task.entry.id, task.kernel.name)
            is_moved = old and old.verdict == "pass" and old.profile != task.profile
            return replace(task, old_profile=old.profile) if old and is_moved else task

        return replace(plan, tasks=list(map(held, plan.tasks)))

    def held_to(
        self, options: Options, case_id: str, results: Sequence[Result], planned: Sequence[str]
    ) -> list[Result]:
        """One case's results, where a pass that no longer runs has become a failure.

        planned: the kernels that are offered the case, in all shards together.
        """
        results, olds = list(results), self.cases.get(case_id, ())
        skips = {one.kernel: one for one in results if one.verdict == "skip"}
        # A kernel that did not run the case then may take it over from one that is gone.
        heirs = [k for k in planned if all(o.kernel != k or o.verdict == "skip" for o in olds)]
        heirs.sort(key=skips.__contains__, reverse=True)
        is_first_shard = not planned or any(one.kernel == planned[0] for one in results)
        for old in (old for old in olds if old.verdict == "pass"):
            kernel = heirs.pop() if heirs and self._is_gone(old) else old.kernel
            if lost := skips.pop(kernel, None):
                results.remove(lost)
            elif kernel not in planned and is_first_shard:
                why = f"{kernel} is {'gone' if self._is_gone(old) else 'not offered it'}"
                lost = replace(old, impl=options.impl, lines=[why], guards=())
            else:
                continue
            headline = f"it passed in {self.path}, and does not run now: {lost.lines[0]}"
            lost = replace(lost, verdict="fail", lines=[headline], used=None, outside_domain=False)
            results.append(lost)
        return results

    def lines(self, results: Sequence[Result]) -> Iterator[str]:
        results = [result for result in results if result.id != AT_EXIT]
        pairs = [(old, new) for new in results if (old := self.before(new.id, new.kernel))]
        broken = [new.id for old, new in pairs if _is_wrong(new) and not _is_wrong(old)]
        mended = [(old, new) for old, new in pairs if _is_wrong(old) and new.verdict == "pass"]
        fixed = [new.id for old, new in mended if old.profile == new.profile]
        excused = [new.id for old, new in mended if old.profile != new.profile]
        yield from dict.fromkeys(
            f"{new.op}: {new.kernel} had profile {old.profile}, and has {new.profile} now"
            for old, new in pairs
            if old.profile != new.profile and old.profile and new.profile
        )
        grown = [
            (new.used - old.used, f"{new.id} ({old.used:.2f} to {new.used:.2f})")
            for old, new in pairs
            if old.verdict == new.verdict == "pass" and old.profile == new.profile
            if old.used is not None and new.used is not None
            if new.used > max(_GROWTH_FACTOR * old.used, old.used + _GROWTH_STEP)
        ]
        yield from listed("newly fails", broken)
        yield from listed("fixed", fixed)
        yield from listed("failed then, and passes in its new profile", excused)
        yield from listed("uses more of its bound", [text for _, text in sorted(grown)[::-1]])
        still = sum(_is_wrong(old) and _is_wrong(new) for old, new in pairs)
        yield (
            f"against {self.path}: {len(broken):,} newly failing, {still:,} still failing, "
            f"{len(fixed):,} fixed, {len(grown):,} nearer their bound, "
            f"{count(len(results) - len(pairs), 'case')} not in it"
        )


def _is_wrong(result: Result) -> bool:
    return result.verdict not in ("pass", "skip")


def listed(title: str, items: Sequence[str]) -> Iterator[str]:
    yield from (f"{title}: {item}" for item in items[:_MOST_NAMED])
    if more := len(items[_MOST_NAMED:]):
        yield f"{title}: {more:,} more"


def baseline_for(
    path: Path, files: SideFiles, selection: Selection, planned: Sequence[Task]
) -> Baseline:
    """Only this run's known failures excuse a case."""
    ids = {entry.id for _, entry in selection}
    old = [
        replace(one, known_failure=reason_for(one.id, files.known))
        for one in files.earlier
        if one.id in ids
    ]
    if not old:
        raise GateError(f"{path}: it has none of the selected cases, so nothing can be compared")
    kernels = frozenset((task.entry.op, task.kernel.name) for task in planned)
    return Baseline(path, grouped(old, lambda result: result.id), kernels)


def with_lost_passes(
    options: Options,
    baseline: Baseline,
    selection: Selection,
    planned: Sequence[Task],
    results: Sequence[Result],
) -> list[Result]:
    """The results of a whole run or shard. The first shard answers for cases that none is given."""
    tasks, own = grouped(planned, lambda task: task.entry.id), grouped(results, lambda one: one.id)
    unplanned = [entry.id for _, entry in selection if entry.id not in tasks]
    return [
        result
        for case_id in dict.fromkeys([*own, *unplanned * (options.shard[0] == 1)])
        for result in baseline.held_to(
            options, case_id, own.get(case_id, ()), [t.kernel.name for t in tasks.get(case_id, ())]
        )
    ]
