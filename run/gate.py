"""`gate run` and `gate check`."""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass, field, replace
from itertools import chain

from kernelgate.errors import GateError
from kernelgate.terminal import progress, say

from .baseline import baseline_for, listed, with_lost_passes
from .causes import find_causes
from .console import failure_lines, notice_lines, rerun_command, summary_lines
from .decision import conclude
from .options import Options
from .plan import Task, make_plan, selected
from .pool.runners import Runner
from .pool.schedule import Pool
from .pool.workers import Workers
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
    with (
        Workers(options, runner) as workers,
        selected(options, may_fork=True, counted=workers.start_early) as selection,
    ):
        whole = make_plan(options, selection, loaded := runner.load())
        baseline = options.baseline and baseline_for(
            options.baseline, files, selection, whole.tasks
        )
        plan = sharded(baseline.with_old_profiles(whole) if baseline else whole, options.shard)
        if options.delivered and not options.again:
            refuse_judged(options, options.delivered, [task.entry for task in plan.tasks])
        findings.planned, findings.notes = whole.tasks, plan.notes
        findings.sources |= loaded.sources
        say(*plan.header, *(f"note: {note}" for note in plan.notes))
        bar = progress("cases", len(plan.tasks))  # it would draw over a debugger's prompt
        with (
            workers.pool_for(plan.tasks, files.known, has_no_others=True) as pool,
            nullcontext(lambda: None) if options.in_process else bar as step,
        ):
            _run_kernels(pool, options, plan.by_kernel(), step, findings)
            endings = pool.finish()
    has_all = len(results) == len(plan.tasks)
    if baseline:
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


@dataclass
class _Tally:
    """Of one kernel on one file."""

    tasks: Sequence[Task]
    finished: list[Finished] = field(default_factory=list)
    notice: threading.Timer | None = None

    def add(self, one: Finished) -> None:
        """Failures print by cause at the end; if that is far, one is announced."""
        self.finished.append(one)
        if one.result.failed and not self.notice:
            self.notice = threading.Timer(_NOTICE_SECONDS, _announce, [one.result])
            self.notice.start()

    def close(self, options: Options, findings: Findings) -> None:
        if self.notice:
            self.notice.cancel()
        places = {task.entry.id: place for place, task in enumerate(self.tasks)}
        self.finished.sort(key=lambda one: places[one.result.id])
        first = len(results := findings.results)
        results += [one.result for one in self.finished]  # in case the diagnosis is interrupted
        named, causes = find_causes(self.finished, options.ops)
        remarks = {cause.smallest.id: cause.remarks for cause in causes}
        results[first:] = [
            replace(one, remarks=remarks[one.id], rerun=rerun_command(options, one))
            if one.id in remarks
            else one
            for one in named
        ]
        self.finished.clear()  # it holds the wrong outputs
        for cause in causes:
            say(*failure_lines(options, cause.smallest, cause.remarks))


def _run_kernels(
    pool: Pool,
    options: Options,
    by_kernel: Sequence[Sequence[Task]],
    step: Callable[[], None],
    findings: Findings,
) -> None:
    """Adds to `findings`. No worker waits for a kernel's last case, but they report in order."""
    tallies = {tasks[0].group: _Tally(tasks) for tasks in by_kernel}
    waiting = deque(tallies.values())
    try:
        for one in pool.run_tasks(list(chain(*by_kernel))):
            tallies[one.task.group].add(one)
            step()
            for note in (note for note in one.notes if note not in findings.notes):
                findings.notes = [*findings.notes, note]
                say(f"note: {note}")
            if _ends_run(options, one.result):
                break
            while waiting and len(waiting[0].finished) == len(waiting[0].tasks):
                waiting.popleft().close(options, findings)
    finally:  # an interrupted run still says what it has found
        with ExitStack() as stack:
            for tally in reversed(waiting):
                stack.callback(tally.close, options, findings)


def _announce(result: Result) -> None:
    with suppress(GateError):  # the failure decides the exit status, whether or not it is seen
        say(*notice_lines(result))
