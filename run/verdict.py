"""Takes one case through the worker and the rules, to its result."""

import time
from dataclasses import dataclass, field, replace

import numpy as np

from kernelgate.case import Case
from kernelgate.run.messages import Job, Outcome, Outputs, Timing
from kernelgate.run.options import Options
from kernelgate.run.plan import Task
from kernelgate.run.results import Result
from kernelgate.run.worker import Worker
from kernelgate.tiled import corner


@dataclass(frozen=True)
class Finished:
    task: Task
    result: Result
    timing: Timing | None = None
    wrong: dict[str, np.ndarray] = field(
        default_factory=dict
    )  # the first tile of outputs that broke a rule


def run_task(worker: Worker, options: Options, task: Task, *, timed: bool = False) -> Finished:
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
        return Finished(task, replace(result, lines=[f"the kernel takes no {', '.join(missing)}"]))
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
    result, wrong = _decide(result, case, outcome)
    result = replace(result, seconds=time.perf_counter() - start)
    tiles = {name: wrong[name].tile[corner(case.outputs[name].tile)].copy() for name in wrong}
    return Finished(task, result, outcome.timing, tiles)


def _decide(result: Result, case: Case, outcome: Outcome) -> tuple[Result, Outputs]:
    """Wrong values come first; then what a guard saw. Also gives the wrong outputs, if any."""
    if not outcome.outputs:
        return replace(result, verdict=outcome.verdict or "error", lines=outcome.lines), {}
    judgements = [case.judge_tiled(outputs, result.profile) for outputs in outcome.outputs]
    result = replace(result, used=max(judgement.used for judgement in judgements))
    for launch, judgement in enumerate(judgements):
        if not judgement:
            later = [f"right at first, but not {outcome.circumstances[launch]}"] if launch else []
            lines = [*judgement.lines, *later, *outcome.lines]
            return replace(result, verdict="fail", lines=lines), outcome.outputs[launch]
    if outcome.verdict:
        return replace(result, verdict=outcome.verdict, lines=outcome.lines), {}
    return replace(result, verdict="pass"), {}
