"""`gate run` and `gate check`."""

import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress

from kernelgate.catalog import load_catalog
from kernelgate.errors import GateError
from kernelgate.terminal import progress, say

from .causes import find_causes
from .console import failure_lines, notice_lines, summary_lines
from .decision import conclude
from .known_failures import read_known_failures
from .options import Options
from .plan import Plan, Task, make_plan, selected
from .pool.runners import Runner
from .pool.schedule import Pool, open_pool
from .programs.judged import refuse_judged
from .report.document import Findings
from .report.write import write_results
from .results import Result, faults_at_exit
from .shards import sharded
from .unmet import unmet_lines
from .verdict import Finished

_NOTICE_SECONDS = 2
_MOST_NOTES = 3  # of the cases'


def run_gate(options: Options, runner: Runner) -> int:
    findings = Findings()
    write_results(options, findings)
    try:
        _run(options, runner, findings)
    finally:  # a run that breaks off keeps the verdicts that it has
        write_results(options, findings)
    return conclude(options, findings.results)


def _run(options: Options, runner: Runner, findings: Findings) -> None:
    start, results = time.perf_counter(), findings.results
    known = read_known_failures(options.known_failures)
    if options.ops:  # a broken file is refused before any launch
        load_catalog(options.ops)
    with selected(options) as selection:
        whole = make_plan(options, selection, loaded := runner.load())
        plan = sharded(whole, options.shard)
        if options.delivered and not options.again:
            refuse_judged(options, options.delivered, [task.entry for task in plan.tasks])
        findings.planned, findings.notes = whole.tasks, plan.notes
        findings.sources |= loaded.sources
        say(*plan.header, *(f"note: {note}" for note in (*plan.notes, *_case_notes(plan))))
        bar = progress("cases", len(plan.tasks))  # it would draw over a debugger's prompt
        with (
            open_pool(options, runner, plan.tasks) as pool,
            nullcontext(lambda: None) if options.in_process else bar as step,
        ):
            for tasks in plan.by_kernel():
                _run_kernel(pool, options, tasks, known, step, results)
                if _ends_run(options, results[-1]):
                    break
            endings = pool.finish()
    has_all = len(results) == len(plan.tasks)
    for ending in endings:
        findings.sources |= ending.sources
    for fault in faults_at_exit(endings, results[-1]):
        results.append(fault)
        say(*failure_lines(options, fault))
    say(*unmet_lines(results))
    say(*summary_lines(options, results, len(plan.tasks), time.perf_counter() - start))
    findings.complete = has_all


def _case_notes(plan: Plan) -> Iterator[str]:
    notes = list(dict.fromkeys(note for task in plan.tasks for note in task.entry.notes))
    yield from notes[:_MOST_NOTES]
    if more := len(notes[_MOST_NOTES:]):
        yield f"{more:,} more; `gate show` prints them all"


def _ends_run(options: Options, result: Result) -> bool:
    """After a crash, the gate's own process may have lost the device."""
    is_lost = options.in_process and result.verdict == "crash"
    return result.failed and (options.stop_at_failure or is_lost)


def _run_kernel(
    pool: Pool,
    options: Options,
    tasks: Sequence[Task],
    known: Mapping[str, str],
    step: Callable[[], None],
    results: list[Result],
) -> None:
    """Adds to `results`. Failures print by cause at the end; if that is far, one is announced."""
    finished: list[Finished] = []
    notice, first = None, len(results)
    try:
        for one in pool.run_tasks(options, tasks, known):
            finished.append(one)
            results.append(result := one.result)
            step()
            if _ends_run(options, result):
                break
            if result.failed and not notice:
                notice = threading.Timer(_NOTICE_SECONDS, _announce, [result])
                notice.start()
    finally:  # an interrupted run still says what it has found
        if notice:
            notice.cancel()
        places = {task.entry.id: place for place, task in enumerate(tasks)}
        finished.sort(key=lambda one: places[one.result.id])
        results[first:], causes = find_causes(finished, options.ops)
        for cause in causes:
            say(*failure_lines(options, cause.smallest, cause.remarks))


def _announce(result: Result) -> None:
    with suppress(GateError):  # the failure decides the exit status, whether or not it is seen
        say(*notice_lines(result))
