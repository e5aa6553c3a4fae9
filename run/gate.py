"""`gate run` and `gate check`."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace

from kernelgate.errors import GateError
from kernelgate.terminal import progress, say

from .baseline import baseline_for, listed, with_lost_passes
from .causes import find_causes
from .console import failure_lines, notice_lines, rerun_command, summary_lines
from .decision import conclude
from .options import Options
from .plan import Task, make_plan, selected
from .pool.runners import Runner
from .pool.schedule import Pool, open_pool
from .programs.judged import refuse_judged
from .report.document import Findings
from .report.write import write_results
from .results import Result, faults_at_exit
from .shards import sharded
from .side_files import read_side_files
from .unmet import unmet_lines
from .verdict import Finished

_NOTICE_SECONDS = 2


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
    files = read_side_files(options)
    with selected(options, may_fork=True) as selection:
        whole = make_plan(options, selection, loaded := runner.load())
        plan = sharded(whole, options.shard)
        if options.delivered and not options.again:
            refuse_judged(options, options.delivered, [task.entry for task in plan.tasks])
        findings.planned, findings.notes = whole.tasks, plan.notes
        findings.sources |= loaded.sources
        say(*plan.header, *(f"note: {note}" for note in plan.notes))
        bar = progress("cases", len(plan.tasks))  # it would draw over a debugger's prompt
        with (
            open_pool(options, runner, plan.tasks) as pool,
            nullcontext(lambda: None) if options.in_process else bar as step,
        ):
            for tasks in plan.by_kernel():
                _run_kernel(pool, options, tasks, files.known, step, findings)
                if _ends_run(options, results[-1]):
                    break
            endings = pool.finish()
    has_all = len(results) == len(plan.tasks)
    if baseline := options.baseline and baseline_for(options.baseline, files.earlier, whole.tasks):
        ran = set(map(id, results))
        if has_all:
            results[:] = with_lost_passes(options, baseline, selection, whole.tasks, results)
        say(*listed("FAIL", [f"{r.id}   {r.lines[0]}" for r in results if id(r) not in ran]))
        say(*baseline.lines(results))
    for ending in endings:
        findings.sources |= ending.sources
    for fault in faults_at_exit(endings, results[-1]):
        results.append(fault)
        say(*failure_lines(options, fault))
    say(*unmet_lines(results))
    say(*summary_lines(options, results, len(plan.tasks), time.perf_counter() - start))
    findings.complete = has_all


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
    findings: Findings,
) -> None:
    """Adds to `findings`. Failures print by cause at the end; if that is far, one is announced."""
    finished: list[Finished] = []
    notice, first = None, len(results := findings.results)
    try:
        for one in pool.run_tasks(options, tasks, known):
            finished.append(one)
            results.append(result := one.result)
            step()
            for note in (note for note in one.notes if note not in findings.notes):
                findings.notes = [*findings.notes, note]
                say(f"note: {note}")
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
        named, causes = find_causes(finished, options.ops)
        remarks = {cause.smallest.id: cause.remarks for cause in causes}
        results[first:] = [
            replace(one, remarks=remarks[one.id], rerun=rerun_command(options, one))
            if one.id in remarks
            else one
            for one in named
        ]
        for cause in causes:
            say(*failure_lines(options, cause.smallest, cause.remarks))


def _announce(result: Result) -> None:
    with suppress(GateError):  # the failure decides the exit status, whether or not it is seen
        say(*notice_lines(result))
