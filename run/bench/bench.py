"""`gate bench`: checks each kernel on a case, times it, and checks the timed outputs too."""

import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from typing import Any

from kernelgate.case import Case
from kernelgate.catalog import Catalog
from kernelgate.errors import GateError
from kernelgate.terminal import progress, say

from ..console import failure_lines, summary_lines
from ..job import Job, TimingStep, job_for
from ..options import Options
from ..plan import Selection, Task, make_plan, names, selected
from ..pool.worker import Worker
from ..protocol import Outcome, Timing
from ..results import Result, counts, exit_status, write_json
from ..verdict import judge, start_task
from ..worker.compare import first_change
from . import rates as figures
from .rates import Limits, Timed

_FEWEST_ROUNDS, _MOST_ROUNDS = 5, 15
_SECONDS_OF_ROUNDS = 0.2  # a case of slow kernels gets fewer


@dataclass(frozen=True)
class _Entrant:
    """One kernel on one case."""

    options: Options
    worker: Worker
    task: Task

    def take(self, step: TimingStep, case: Case | None = None) -> Outcome:
        index = self.task.kernel_index
        job = job_for(case, index) if case else Job(index, {}, {}, {}, {}, {})
        return self.worker.run(replace(job, timed=step))


class _Attempt:
    """Takes an entrant through the gate, and then through the timing for as long as it passes."""

    timing: Timing | None = None

    def __init__(self, entrant: _Entrant) -> None:
        self.entrant = entrant
        self._gated = start_task(entrant.worker, entrant.options, entrant.task)()
        self.result = judge(entrant.options, self._gated).result

    def can_be_captured(self) -> bool:
        """Keeping to the current stream is no duty, so only a crash or a hang counts against it."""
        if self.result.verdict != "pass":
            return False
        probed = self._judged(self.entrant.take("probe", self._gated.case))
        if probed.verdict in ("crash", "timeout"):
            self.result = probed
        return probed.verdict == "pass"

    def advance(self, step: TimingStep) -> None:
        if self.result.verdict == "pass":
            is_first = step in ("capture", "begin")
            outcome = self.entrant.take(step, self._gated.case if is_first else None)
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


def run_bench(contenders: Sequence[Options], catalog: Catalog) -> int:
    """The contenders differ only in `impl`. Ratios are to the first."""
    start, options = time.perf_counter(), contenders[0]
    write_json(options.json_path, [], complete=False)
    with ExitStack() as stack:
        workers = [stack.enter_context(Worker(contender)) for contender in contenders]
        selection = _worth_timing(options, stack.enter_context(selected(options)))
        heats = _heats(contenders, workers, selection, catalog)
        on_each_device = {one.task.kernel.device: one for heat in heats for one in heat}
        limits = {device: _limits(entrant) for device, entrant in on_each_device.items()}
        width = max(len(heat[0].task.entry.id) for heat in heats)
        say(*(found.line(device) for device, found in limits.items()), figures.heading(width))

        results: list[Result] = []
        timed: list[list[Timed]] = []
        try:
            with progress("cases", len(heats)) as step:
                for heat in heats:
                    attempts = _race(heat)
                    results += [attempt.result for attempt in attempts]
                    timed.append(figures.related(_measured(attempts, limits), timed, options.impl))
                    for line in _heat_lines(attempts, timed[-1], width):
                        say(line)
                    step()
        finally:  # an interrupted run keeps what it has measured
            comparisons = figures.compare(timed, options.impl)
            write_json(
                options.json_path,
                _records(results, timed),
                complete=len(timed) == len(heats),
                counts=counts(results),
                devices={device: asdict(found) for device, found in limits.items()},
                comparisons=[asdict(comparison) for comparison in comparisons],
            )
        summary = summary_lines(options, results, len(results), time.perf_counter() - start)
        say(*(comparison.line() for comparison in comparisons), *summary)
    return exit_status(options, results)


def _worth_timing(options: Options, selection: Selection) -> Selection:
    """Cases that differ only in their batch come together, the smallest first."""
    model_sized = [pair for pair in selection if pair[1].flops is not None]
    if not (model_sized or options.patterns):
        raise GateError(f"{names(options)}: no model-sized case; choose cases with -k")
    groups: dict[str, Selection] = {}
    for pair in model_sized or selection:
        groups.setdefault(figures.apart_from_batch(pair[1]), []).append(pair)
    return [
        pair
        for group in groups.values()
        for pair in sorted(group, key=lambda pair: figures.batch_size(pair[1]) or 0)
    ]


def _heats(
    contenders: Sequence[Options], workers: Sequence[Worker], selection: Selection, catalog: Catalog
) -> list[list[_Entrant]]:
    """The entrants of each case that has any."""
    heats: dict[tuple[int, str], list[_Entrant]] = {
        (id(vectors), entry.id): [] for vectors, entry in selection
    }
    for contender, worker in zip(contenders, workers, strict=True):
        plan = make_plan(contender, selection, worker.kernels(), catalog.operations)
        say(*(line for line in plan.header if not line.startswith("device:")))
        for task in plan.tasks:
            heats[id(task.vectors), task.entry.id].append(_Entrant(contender, worker, task))
    return [heat for heat in heats.values() if heat]


def _limits(entrant: _Entrant) -> Limits:
    copy, empty = entrant.take("copy").timing, entrant.take("empty").timing
    return Limits(
        copy_gb_per_s=1e-9 * copy.moved / statistics.median(copy.seconds) if copy else None,
        empty_launch_us=1e6 * statistics.median(empty.seconds) if empty else None,
    )


def _race(heat: Sequence[_Entrant]) -> list[_Attempt]:
    """Samples alternate, so that a change of clocks or of load falls on all entrants alike."""
    attempts = [_Attempt(entrant) for entrant in heat]
    # Every probe comes before any graph, whose memory a later launch could take.
    capturable = [attempt.can_be_captured() for attempt in attempts]
    for attempt, capture in zip(attempts, capturable, strict=True):
        attempt.advance("capture" if capture else "begin")
    start = time.perf_counter()
    for done in range(_MOST_ROUNDS):
        if done >= _FEWEST_ROUNDS and time.perf_counter() - start > _SECONDS_OF_ROUNDS:
            break
        for attempt in attempts:
            attempt.advance("sample")
    for attempt in attempts:
        attempt.advance("end")
    return attempts


def _measured(attempts: Sequence[_Attempt], limits: Mapping[str, Limits]) -> list[Timed]:
    return [
        figures.measure(one.entrant.task, one.result, one.timing, limits[one.result.device])
        for one in attempts
        if one.timing
    ]


def _heat_lines(attempts: Sequence[_Attempt], timed: Sequence[Timed], width: int) -> Iterator[str]:
    yield from (figures.row(one, width) for one in timed)
    for attempt in attempts:
        if attempt.result.failed:
            yield from failure_lines(attempt.entrant.options, attempt.result)


def _records(results: Sequence[Result], timed: Sequence[Sequence[Timed]]) -> list[dict[str, Any]]:
    found = {id(one.result): asdict(one.figures) for heat in timed for one in heat}
    return [result.record() | found.get(id(result), {}) for result in results]
