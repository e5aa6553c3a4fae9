"""`gate bench`: checks each kernel on a case, times it, and checks the timed outputs too."""

import statistics
import time
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from kernelgate.errors import GateError
from kernelgate.run.catalog import Catalog
from kernelgate.run.console import failure_lines, summary_lines
from kernelgate.run.messages import Timing
from kernelgate.run.options import Options
from kernelgate.run.plan import Task, make_plan, names, selected
from kernelgate.run.results import counts, exit_status, write_json
from kernelgate.run.verdict import run_task
from kernelgate.run.worker import Worker
from kernelgate.terminal import progress, say


def run_bench(contenders: Sequence[Options], catalog: Catalog) -> int:
    """The contenders differ only in `impl`. Ratios are to the first."""
    start, options, results, records = time.perf_counter(), contenders[0], [], []
    write_json(options.json_path, [], complete=False)
    with ExitStack() as stack:
        workers = [stack.enter_context(Worker(contender)) for contender in contenders]
        selection = stack.enter_context(selected(options))
        model_sized = [pair for pair in selection if pair[1].record["flops"] is not None]
        if not (model_sized or options.patterns):
            raise GateError(f"{names(options)}: no model-sized case; choose cases with -k")

        heats: dict[tuple[int, str], list[tuple[Options, Worker, Task]]] = {}
        for contender, worker in zip(contenders, workers, strict=True):
            kernels = worker.kernels()
            plan = make_plan(contender, model_sized or selection, kernels, catalog.operations)
            say(*plan.header)
            for task in plan.tasks:
                key = id(task.vectors), task.entry.id
                heats.setdefault(key, []).append((contender, worker, task))
        width = max(len(case_id) for _, case_id in heats)
        say(f"{'case':{width}} {'µs':>10} {'spread':>7} {'GB/s':>8} {'TFLOP/s':>8} {'ratio':>6}")

        with progress("cases", len(heats)) as step:
            for heat in heats.values():
                first_us = None
                for contender, worker, task in heat:
                    finished = run_task(worker, contender, task)
                    if finished.result.verdict == "pass":
                        finished = run_task(worker, contender, task, timed=True)
                    result, timing = finished.result, finished.timing
                    record = result.record()
                    if result.failed:
                        say(*failure_lines(contender, result))
                    elif timing:
                        record |= _figures(task, timing)
                        first_us = first_us or record["median_us"]
                        say(_row(record, width, first_us))
                    results.append(result)
                    records.append(record)
                step()
        say(*summary_lines(options, results, len(results), time.perf_counter() - start))
    write_json(options.json_path, records, complete=True, counts=counts(results))
    return exit_status(options, results)


def _figures(task: Task, timing: Timing) -> dict[str, Any]:
    case = task.vectors.read(task.entry)
    low, median, high = statistics.quantiles(timing.seconds)
    moved = sum(t.nbytes for t in case.tiles.values()) + sum(
        t.nbytes for t in case.outputs.values()
    )
    return {
        "median_us": median * 1e6,
        "spread": (high - low) / median,
        "gb_per_s": moved / median / 1e9,
        "tflop_per_s": (case.flops or 0) / median / 1e12,
        "method": timing.method,
        "weight_copies": timing.copies,
    }


def _row(record: dict[str, Any], width: int, first_us: float) -> str:
    return (
        f"{record['id']:{width}} {record['median_us']:10.2f} {record['spread']:7.1%} "
        f"{record['gb_per_s']:8.1f} {record['tflop_per_s']:8.2f} "
        f"{record['median_us'] / first_us:6.2f}  "
        f"{record['impl']}, profile {record['profile']}, {record['method']}"
    )
