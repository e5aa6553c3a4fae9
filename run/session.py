"""`gate run`."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from kernelgate.run.causes import Diagnose, find_causes
from kernelgate.run.console import failure_lines, notice_lines, summary_lines
from kernelgate.run.known_failures import read_known_failures, reason_for
from kernelgate.run.options import Options
from kernelgate.run.plan import Task, make_plan, selected
from kernelgate.run.results import Result, counts, exit_status, write_json
from kernelgate.run.verdict import Finished, run_task
from kernelgate.run.worker import Worker
from kernelgate.terminal import progress, say

_NOTICE_SECONDS = 2


def run_gate(options: Options, diagnose: Diagnose) -> int:
    start, results = time.perf_counter(), []
    # Fails early on a bad path, and no earlier run's passes outlive a run that breaks off.
    write_json(options.json_path, [], complete=False)
    known = read_known_failures(options.known_failures)
    with Worker(options) as worker, selected(options) as selection:
        plan = make_plan(options, selection, worker.kernels())
        notes = dict.fromkeys(note for task in plan.tasks for note in task.entry.record["notes"])
        say(*plan.header, *(f"note: {note}" for note in notes))
        with progress("cases", len(plan.tasks)) as step:
            for tasks in plan.by_kernel():
                results += _run_kernel(worker, options, tasks, known, diagnose, step)
                if options.stop_at_failure and results[-1].failed:
                    break
        say(*summary_lines(options, results, len(plan.tasks), time.perf_counter() - start))
    records, complete = [result.record() for result in results], len(results) == len(plan.tasks)
    write_json(options.json_path, records, complete=complete, counts=counts(results))
    return exit_status(options, results)


def _run_kernel(
    worker: Worker,
    options: Options,
    tasks: Sequence[Task],
    known: Mapping[str, str],
    diagnose: Diagnose,
    step: Callable[[], None],
) -> list[Result]:
    """Failures print by cause after the last case; if that takes long, the first is announced."""
    finished: list[Finished] = []
    notice = None
    try:
        for task in tasks:
            one = run_task(worker, options, task)
            result = replace(one.result, known_failure=reason_for(task.entry.id, known))
            finished.append(replace(one, result=result))
            step()
            if result.failed and options.stop_at_failure:
                break
            if result.failed and not notice:
                notice = threading.Timer(_NOTICE_SECONDS, say, notice_lines(result))
                notice.start()
    finally:  # an interrupted run still says what it has found
        if notice:
            notice.cancel()
        results, causes = find_causes(finished, diagnose)
        for cause in causes:
            say(*failure_lines(options, cause.smallest, cause.remarks))
    return results
