"""`gate bench`: checks each kernel on a case, times it, and checks the timed outputs too."""

import json
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

from kernelgate import __version__
from kernelgate.errors import GateError
from kernelgate.terminal import progress, say

from ..console import failure_lines, summary_lines
from ..decision import conclude
from ..job import job_for
from ..options import Options
from ..plan import Selection, Task, make_plan, names, selected
from ..pool.worker import Worker
from ..protocol import (
    BeginTiming,
    EndTiming,
    Outcome,
    Probe,
    TakeSample,
    TimeDevice,
    Timing,
    TimingRequest,
)
from ..report.targets import write_reports
from ..results import Result, counts, faults_at_exit
from ..side_files import read_side_files
from ..verdict import judge, launch
from ..worker.compare import first_change
from . import rates
from .baseline import Baseline, Entered
from .limits import Limits, measure_limits
from .rates import Timed

_FEWEST_ROUNDS, _MOST_ROUNDS = 5, 15
_SECONDS_OF_ROUNDS = 0.2  # a case of slow kernels gets fewer
_STEADY_SPREAD = 0.02  # and so does one whose samples agree this well
_RACES_IF_SLOWER = 3


@dataclass(frozen=True)
class _Entrant:
    """One kernel on one case."""

    options: Options
    worker: Worker
    task: Task

    @property
    def name(self) -> str:
        return f"{self.options.impl}:{self.task.kernel.name}"

    def time_device(self, *work: Any) -> Timing | None:
        return self.worker.run(TimeDevice(self.task.kernel_index, *work)).timing


class _Attempt:
    """Takes an entrant through the gate, and then through the timing for as long as it passes."""

    timing: Timing | None = None

    def __init__(self, entrant: _Entrant) -> None:
        self.entrant = entrant
        case = entrant.task.vectors.read(entrant.task.entry)
        self.job = job_for(case, entrant.task.kernel_index)
        # The costly guards are `gate run`'s. A call on another stream is timed, though with events.
        self._gated = launch(entrant.worker, entrant.options, entrant.task, replace(case, marks=()))
        self.result = judge(entrant.options, self._gated).result
        say(*(f"note: {note}" for note in self._gated.outcome.notes))

    def can_be_captured(self) -> bool:
        """Keeping to the current stream is no duty, so only a crash or a hang counts against it."""
        if self.result.verdict != "pass":
            return False
        probed = self._judged(self.entrant.worker.run(Probe(self.job)))
        if probed.verdict in ("crash", "timeout"):
            self.result = probed
        return probed.verdict == "pass"

    @property
    def is_steady(self) -> bool:
        """Whether more samples would add nothing."""
        if self.result.verdict != "pass":
            return True
        return self.timing is not None and rates.spread_of(self.timing) < _STEADY_SPREAD

    def advance(self, request: TimingRequest) -> None:
        if self.result.verdict == "pass":
            outcome = self.entrant.worker.run(request)
            self.result = self._judged(outcome)
            self.timing = outcome.timing if self.result.verdict == "pass" else None

    def _judged(self, outcome: Outcome) -> Result:
        """The gate's own result, which lists its guards, unless this outcome is worse."""
        passed = self._gated.outcome.outputs[0]
        if outcome.verdict or any(first_change(passed, got, {}) for got in outcome.outputs):
            result = judge(self.entrant.options, replace(self._gated, outcome=outcome)).result
            if result.verdict != "pass":
                return result
        return self.result


def run_bench(contenders: Sequence[Options], kernels: Sequence[str] = ()) -> int:
    """The contenders differ only in their kernels. Ratios are to the first.

    kernels: the globs of --kernel.
    """
    start, options = time.perf_counter(), contenders[0]
    _write_json(contenders, complete=False, cases=[])
    read_side_files(options)
    impls = [contender.impl for contender in contenders]
    baseline = Baseline(options.baseline, impls) if options.baseline else None
    with ExitStack() as stack:
        workers = [stack.enter_context(Worker(contender)) for contender in contenders]
        selection = _worth_timing(options, stack.enter_context(selected(options)))
        offered = _heats(contenders, workers, selection)
        heats = _chosen(offered, _kernels_to_time(contenders, workers, kernels))
        if baseline:
            baseline.narrow({e.id for _, e in selection}, _entered(offered), _entered(heats))
        limits = _limits(heats)
        width = max(len(heat[0].task.entry.id) for heat in heats)
        say(*(found.line(device) for device, found in limits.items()), rates.heading(width))

        results: list[Result] = []
        timed: list[list[Timed]] = []
        complete = False
        try:
            with progress("cases", len(heats)) as step:
                for heat in heats:
                    attempts = _race_until_sure(heat, limits, baseline)
                    results += [attempt.result for attempt in attempts]
                    timed.append(rates.related(_measured(attempts, limits), timed, options.impl))
                    for line in _heat_lines(attempts, timed[-1], width):
                        say(line)
                    step()
            planned = len(results)
            for contender, worker in zip(contenders, workers, strict=True):
                own = [one for one in results if one.impl == contender.impl]
                for fault in faults_at_exit([worker.finish()], own[-1]) if own else ():
                    results.append(fault)
                    say(*failure_lines(contender, fault))
            summary = summary_lines(options, results, planned, time.perf_counter() - start)
            cells = [one for heat in timed for one in heat]
            say(*(one.line() for one in rates.compare(timed, options.impl)))
            say(*(baseline.lines(cells) if baseline else ()), *summary)
            complete = True
        finally:  # an interrupted run keeps what it has measured
            _write_json(
                contenders,
                complete=complete,
                counts=counts(results),
                devices={device: asdict(found) for device, found in limits.items()},
                comparisons=[asdict(one) for one in rates.compare(timed, options.impl)],
                cases=_records(results, timed),
            )
    by_impl = [[one for one in results if one.impl == contender.impl] for contender in contenders]
    if baseline and (baseline.has_slower(cells) or baseline.untimed(cells)):
        return 1
    return conclude(options, *filter(None, by_impl))


def _write_json(contenders: Sequence[Options], **values: Any) -> None:
    if path := contenders[0].json_path:
        text = json.dumps({"kernelgate": __version__, **values}, indent=1, allow_nan=False)
        inputs = (file for contender in contenders for file in contender.inputs())
        write_reports({"json": (path, lambda: f"{text}\n")}, inputs)


def _worth_timing(options: Options, selection: Selection) -> Selection:
    """Cases that differ only in their batch come together, the smallest first."""
    model_sized = [pair for pair in selection if pair[1].flops is not None]
    if not (model_sized or options.patterns):
        raise GateError(f"{names(options)}: no model-sized case; choose cases with -k")
    groups: dict[str, Selection] = {}
    for pair in model_sized or selection:
        groups.setdefault(rates.apart_from_batch(pair[1]), []).append(pair)
    return [
        pair
        for group in groups.values()
        for pair in sorted(group, key=lambda pair: rates.rows_in_batch(pair[1]) or 0)
    ]


def _heats(
    contenders: Sequence[Options], workers: Sequence[Worker], selection: Selection
) -> list[list[_Entrant]]:
    """The entrants of each case that has any."""
    heats: dict[tuple[int, str], list[_Entrant]] = {
        (id(vectors), entry.id): [] for vectors, entry in selection
    }
    for contender, worker in zip(contenders, workers, strict=True):
        plan = make_plan(contender, selection, worker.load())
        say(
            *(line for line in plan.header if not line.startswith("device:")),
            *(f"note: {note}" for note in plan.notes),
        )
        for task in plan.tasks:
            heats[id(task.vectors), task.entry.id].append(_Entrant(contender, worker, task))
    return [heat for heat in heats.values() if heat]


def _kernels_to_time(
    contenders: Sequence[Options], workers: Sequence[Worker], globs: Sequence[str]
) -> set[str]:
    """Each GLOB adds kernels and each !GLOB removes some, from all if it comes first."""
    pairs = zip(contenders, workers, strict=True)
    every = {
        f"{one.impl}:{kernel.name}" for one, worker in pairs for kernel in worker.load().kernels
    }
    kept = set() if globs and not globs[0].startswith("!") else set(every)
    for glob in globs:
        if not (found := {name for name in every if fnmatchcase(name, glob.removeprefix("!"))}):
            have = ", ".join(sorted(every))
            raise GateError(f"--kernel {glob!r} matches no kernel; there are {have}")
        kept = kept - found if glob.startswith("!") else kept | found
    return kept


def _chosen(heats: Sequence[Sequence[_Entrant]], kept: Collection[str]) -> list[list[_Entrant]]:
    chosen = [some for heat in heats if (some := [one for one in heat if one.name in kept])]
    if not chosen:
        raise GateError("--kernel leaves out every kernel that the selected cases have")
    return chosen


def _entered(heats: Sequence[Sequence[_Entrant]]) -> set[Entered]:
    return {(e.task.entry.id, e.options.impl, e.task.kernel.name) for heat in heats for e in heat}


def _limits(heats: Sequence[Sequence[_Entrant]]) -> dict[str, Limits]:
    devices = {one.task.kernel.device: one.time_device for heat in heats for one in heat}
    return measure_limits(devices, [heat[0].task.entry for heat in heats])


def _race_until_sure(
    heat: Sequence[_Entrant], limits: Mapping[str, Limits], baseline: Baseline | None
) -> list[_Attempt]:
    """A cell counts as slower only if it is so every time, since other load comes and goes."""
    for _ in range(_RACES_IF_SLOWER):
        attempts = _race(heat)
        has_failed = any(attempt.result.failed for attempt in attempts)
        if has_failed or not (baseline and baseline.has_slower(_measured(attempts, limits))):
            break
    return attempts


def _race(heat: Sequence[_Entrant]) -> list[_Attempt]:
    """Samples alternate, so that a change of clocks or of load falls on all entrants alike."""
    attempts = [_Attempt(entrant) for entrant in heat]
    # Every probe comes before any graph, whose memory a later launch could take.
    capturable = [attempt.can_be_captured() for attempt in attempts]
    for attempt, capture in zip(attempts, capturable, strict=True):
        attempt.advance(BeginTiming(attempt.job, capture))
    start = time.perf_counter()
    for done in range(_MOST_ROUNDS):
        is_late = time.perf_counter() - start > _SECONDS_OF_ROUNDS
        if done >= _FEWEST_ROUNDS and (is_late or all(one.is_steady for one in attempts)):
            break
        for attempt in attempts:
            attempt.advance(TakeSample(attempt.job.kernel))
    for attempt in attempts:
        attempt.advance(EndTiming(attempt.job.kernel))
    return attempts


def _measured(attempts: Sequence[_Attempt], limits: Mapping[str, Limits]) -> list[Timed]:
    return [
        rates.measure(one.entrant.task, one.result, one.timing, limits[one.result.device])
        for one in attempts
        if one.timing
    ]


def _heat_lines(attempts: Sequence[_Attempt], timed: Sequence[Timed], width: int) -> Iterator[str]:
    yield from (rates.row(one, width) for one in timed)
    for attempt in attempts:
        if attempt.result.failed:
            yield from failure_lines(attempt.entrant.options, attempt.result)


def _records(results: Sequence[Result], timed: Sequence[Sequence[Timed]]) -> list[dict[str, Any]]:
    found = {id(one.result): asdict(one.speed) for heat in timed for one in heat}
    return [result.record() | found.get(id(result), {}) for result in results]
