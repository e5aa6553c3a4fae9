"""`gate run`."""

import time
from dataclasses import replace

from kernelgate.run.console import failure_lines, summary_lines
from kernelgate.run.known_failures import read_known_failures, reason_for
from kernelgate.run.options import Options
from kernelgate.run.plan import make_plan, selected
from kernelgate.run.results import counts, exit_status, write_json
from kernelgate.run.verdict import run_task
from kernelgate.run.worker import Worker
from kernelgate.terminal import progress, say


def run_gate(options: Options) -> int:
    start, results = time.perf_counter(), []
    # Fails early on a bad path, and no earlier run's passes outlive a run that breaks off.
    write_json(options.json_path, [], complete=False)
    known = read_known_failures(options.known_failures)
    with Worker(options) as worker, selected(options) as selection:
        plan = make_plan(options, selection, worker.kernels())
        notes = dict.fromkeys(note for task in plan.tasks for note in task.entry.record["notes"])
        say(*plan.header, *(f"note: {note}" for note in notes))
        with progress("cases", len(plan.tasks)) as step:
            for task in plan.tasks:
                result, _ = run_task(worker, options, task)
                result = replace(result, known_failure=reason_for(result.id, known))
                results.append(result)
                step()
                if result.failed:
                    say(*failure_lines(options, result))
                    if options.stop_at_failure:
                        break
        say(*summary_lines(options, results, len(plan.tasks), time.perf_counter() - start))
    records, complete = [result.record() for result in results], len(results) == len(plan.tasks)
    write_json(options.json_path, records, complete=complete, counts=counts(results))
    return exit_status(options, results)
