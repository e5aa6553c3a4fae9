"""Takes one case through the worker and the rules, to its result."""

import time
from dataclasses import replace

from kernelgate.case import Case
from kernelgate.run.messages import Job, Outcome, Timing
from kernelgate.run.options import Options
from kernelgate.run.plan import Task
from kernelgate.run.results import Result
from kernelgate.run.worker import Worker


def run_task(
    worker: Worker, options: Options, task: Task, *, timed: bool = False
) -> tuple[Result, Timing | None]:
    start = time.perf_counter()
    result = Result(
        id=task.entry.id,
        op=task.entry.op,
        verdict="skip",
        file=str(task.vectors.path),
        impl=options.impl,
        kernel=task.kernel.name,
        profile=task.profile,
        device=task.kernel.device,
        hazard=task.entry.record["hazard"],
    )
    if missing := task.cannot_take():
        return replace(result, lines=[f"the kernel takes no {', '.join(missing)}"]), None
    case = task.vectors.read(task.entry)
    defaults = dict.fromkeys(case.signature.outputs) | dict(case.signature.options)
    job = Job(
        task.kernel_index,
        case.tiles,
        case.params,
        defaults,
        case.outputs,
        case.batch,
        timed=timed,
        stress=options.stress,
    )
    outcome = worker.run(job)
    result = replace(result, guards=outcome.guards, guards_not_run=outcome.guards_not_run)
    result = _decide(result, case, outcome)
    return replace(result, seconds=time.perf_counter() - start), outcome.timing


def _decide(result: Result, case: Case, outcome: Outcome) -> Result:
    """Wrong values come first; then what a guard saw."""
    if not outcome.outputs:
        return replace(result, verdict=outcome.verdict or "error", lines=outcome.lines)
    judgements = [case.judge_tiled(outputs, result.profile) for outputs in outcome.outputs]
    result = replace(result, used=max(judgement.used for judgement in judgements))
    for launch, judgement in enumerate(judgements):
        if not judgement:
            later = ["the first launch was right; a later one was not"] * (launch > 0)
            lines = [*judgement.lines, *later, *outcome.lines]
            return replace(result, verdict="fail", lines=lines)
    if outcome.verdict:
        return replace(result, verdict=outcome.verdict, lines=outcome.lines)
    return replace(result, verdict="pass")
