"""`gate bench`: checks each kernel on a case, times it, and checks the timed outputs too."""

import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from typing import Any

from kernelgate.errors import GateError
from kernelgate.run import figures
from kernelgate.run.catalog import Catalog
from kernelgate.run.console import failure_lines, summary_lines
from kernelgate.run.figures import Limits, Timed
from kernelgate.run.messages import Job, Outcome, TimingStep, job_for
from kernelgate.run.options import Options
from kernelgate.run.plan import Selection, Task, make_plan, names, selected
from kernelgate.run.results import Result, counts, exit_status, write_json
from kernelgate.run.verdict import Finished, run_task
from kernelgate.run.worker import Worker
from kernelgate.terminal import progress, say

_FEWEST_ROUNDS, _MOST_ROUNDS = 5, 15
_SECONDS_OF_ROUNDS = 0.2  # a case of slow kernels gets fewer


@dataclass(frozen=True)
class _Entrant:
    """One kernel on one case."""

    options: Options
    worker: Worker
    task: Task

    def judged(self, step: TimingStep | None = None) -> Finished:
        return run_task(self.worker, self.options, self.task, timed=step)

    def take(self, step: TimingStep) -> Outcome:
        """A step that gives no outputs. Only the first needs the case's tensors."""
        job = Job(self.task.kernel_index, {}, {}, {}, {}, {})
        if step in ("capture", "begin"):
            job = job_for(self.task.vectors.read(self.task.entry), self.task.kernel_index)
        return self.worker.run(replace(job, timed=step))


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
                    finished = _race(heat)
                    timed.append(figures.of_heat(finished, limits, timed, options.impl))
                    results += [one.result for one in finished]
                    for line in _heat_lines(heat, finished, timed[-1], width):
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
    model_sized = [pair for pair in selection if pair[1].record["flops"] is not None]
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


def _race(heat: Sequence[_Entrant]) -> list[Finished]:
    """Samples alternate, so that a change of clocks or of load falls on all entrants alike."""
    gated = [entrant.judged() for entrant in heat]
    latest = list(gated)

    def passing() -> list[int]:
        return [i for i, one in enumerate(latest) if one.result.verdict == "pass"]

    def advance(i: int, step: TimingStep) -> None:
        if verdict := (outcome := heat[i].take(step)).verdict:
            result = replace(latest[i].result, verdict=verdict, lines=outcome.lines)
            latest[i] = replace(latest[i], result=result)

    # Every probe comes before any graph, whose memory a later launch could take.
    probes = {i: heat[i].judged("probe") for i in passing()}
    for i, probe in probes.items():
        if probe.result.verdict in ("crash", "timeout"):
            latest[i] = probe
        else:
            advance(i, "capture" if probe.result.verdict == "pass" else "begin")
    start = time.perf_counter()
    for done in range(_MOST_ROUNDS):
        if done >= _FEWEST_ROUNDS and time.perf_counter() - start > _SECONDS_OF_ROUNDS:
            break
        for i in passing():
            advance(i, "sample")
    for i in passing():
        latest[i] = heat[i].judged("end")
    # The gate's own result says which guards ran.
    return [
        replace(first, timing=last.timing) if last.timing else last
        for first, last in zip(gated, latest, strict=True)
    ]


def _heat_lines(
    heat: Sequence[_Entrant], finished: Sequence[Finished], timed: Sequence[Timed], width: int
) -> Iterator[str]:
    yield from (figures.row(one, width) for one in timed)
    for entrant, one in zip(heat, finished, strict=True):
        if one.result.failed:
            yield from failure_lines(entrant.options, one.result)


def _records(results: Sequence[Result], timed: Sequence[Sequence[Timed]]) -> list[dict[str, Any]]:
    found = {id(one.result): asdict(one.figures) for heat in timed for one in heat}
    return [result.record() | found.get(id(result), {}) for result in results]
