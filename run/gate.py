"""`gate run` and `gate check`."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext

from kernelgate.catalog import Catalog, Diagnose
from kernelgate.terminal import progress, say

from .causes import find_causes
from .console import failure_lines, notice_lines, summary_lines
from .known_failures import read_known_failures
from .options import Options
from .plan import Task, make_plan, selected
from .pool.runners import Runner
from .pool.schedule import open_crew, run_tasks
from .report.write import write_results
from .results import Result, exit_status
from .shards import sharded
from .verdict import Finished

_NOTICE_SECONDS = 2


def run_gate(options: Options, runner: Runner, catalog: Catalog) -> int:
    start, results = time.perf_counter(), []
    write_results(options)
    known = read_known_failures(options.known_failures)
    with selected(options) as selection:
        whole = make_plan(options, selection, runner.kernels(), catalog.operations)
        plan = sharded(whole, options.shard)
        notes = dict.fromkeys(note for task in plan.tasks for note in task.entry.notes)
        say(*plan.header, *(f"note: {note}" for note in notes))
        bar = progress("cases", len(plan.tasks))  # it would draw over a debugger's prompt
        with (
            open_crew(options, runner, plan.tasks) as crew,
            nullcontext(lambda: None) if options.in_process else bar as step,
        ):
            for tasks in plan.by_kernel():
                results += _run_kernel(crew, options, tasks, known, catalog.diagnose, step)
                if _ends_run(options, results[-1]):
                    break
        say(*summary_lines(options, results, len(plan.tasks), time.perf_counter() - start))
    write_results(options, whole.tasks, results)
    return exit_status(options, results)


def _ends_run(options: Options, result: Result) -> bool:
    """After a crash, the gate's own process may have lost the device."""
    is_lost = options.in_process and result.verdict == "crash"
    return result.failed and (options.stop_at_failure or is_lost)


def _run_kernel(
    crew: Sequence[Runner],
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
        for one in run_tasks(crew, options, tasks, known):
            finished.append(one)
            result = one.result
            step()
            if _ends_run(options, result):
                break
            if result.failed and not notice:
                notice = threading.Timer(_NOTICE_SECONDS, say, notice_lines(result))
                notice.start()
    finally:  # an interrupted run still says what it has found
        if notice:
            notice.cancel()
        places = {task.entry.id: place for place, task in enumerate(tasks)}
        finished.sort(key=lambda one: places[one.result.id])
        results, causes = find_causes(finished, diagnose)
        for cause in causes:
            say(*failure_lines(options, cause.smallest, cause.remarks))
    return results
