"""Takes one case through the worker and the rules, to its result."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from kernelgate.case import Case
from kernelgate.run.messages import Job, Outcome, Timing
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
    wrong: dict[str, np.ndarray] = field(default_factory=dict)  # one tile each, if a rule broke
    asides: Sequence[str] = ()  # what the guards say of those outputs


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
    finished = _decide(task, result, case, outcome)
    return replace(finished, result=replace(finished.result, seconds=time.perf_counter() - start))


def _decide(task: Task, result: Result, case: Case, outcome: Outcome) -> Finished:
    """Wrong values come first; then what a guard saw."""
    judgements = [case.judge_tiled(outputs, result.profile) for outputs in outcome.outputs]
    result = replace(result, used=max((judgement.used for judgement in judgements), default=None))
    for launch, judgement in enumerate(judgements):
        if not judgement:
            later = [f"right at first, but not {outcome.circumstances[launch]}"] if launch else []
            asides = [*later, *outcome.lines]
            result = replace(result, verdict="fail", lines=[*judgement.lines, *asides])
            wrong = {
                name: tiled.tile[corner(case.outputs[name].tile)].copy()
                for name, tiled in outcome.outputs[launch].items()
            }
            return Finished(task, result, wrong=wrong, asides=asides)
    if outcome.verdict or not judgements:
        result = replace(result, verdict=outcome.verdict or "error", lines=outcome.lines)
        return Finished(task, result)
    return Finished(task, replace(result, verdict="pass"), outcome.timing)
