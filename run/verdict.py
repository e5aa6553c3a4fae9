"""Takes one case through the worker and the rules, to its result."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from kernelgate.case import Case
from kernelgate.tiled import corner

from .failures import save_failure
from .job import job_for
from .known_failures import reason_for
from .options import Options
from .plan import Task
from .pool.runners import Runner
from .protocol import Outcome, Outputs
from .results import Result


@dataclass(frozen=True)
class Finished:
    task: Task
    result: Result
    wrong: dict[str, np.ndarray] = field(default_factory=dict)  # one tile each, if a rule broke
    asides: Sequence[str] = ()  # what the guards say of those outputs


@dataclass(frozen=True)
class Answered:
    """A task whose outputs are still to be judged."""

    task: Task
    case: Case
    outcome: Outcome
    seconds: float  # from reading the case to its outcome


def run_task(
    runner: Runner, options: Options, task: Task, known: Mapping[str, str] = {}
) -> Finished:
    """`known` holds the reasons of the known failures, by glob."""
    return judge(options, start_task(runner, options, task)(), known)


def start_task(
    runner: Runner, options: Options, task: Task, on_done: Callable[[], None] = lambda: None
) -> Callable[[], Answered]:
    """Hand the case to the runner, and give what waits for its outcome."""
    start = time.perf_counter()
    case = task.vectors.read(task.entry)
    if missing := task.cannot_take():
        skip = Outcome("skip", [f"the kernel takes no {', '.join(missing)}"])
        on_done()
        return lambda: Answered(task, case, skip, 0.0)
    finish = runner.start(replace(job_for(case, task.kernel_index), stress=options.stress), on_done)
    return lambda: Answered(task, case, finish(), time.perf_counter() - start)


def judge(options: Options, answered: Answered, known: Mapping[str, str] = {}) -> Finished:
    start, task, case, outcome = time.perf_counter(), answered.task, answered.case, answered.outcome
    result = Result(
        id=task.entry.id,
        op=task.entry.op,
        verdict="skip",
        file=str(task.vectors.path),
        impl=options.impl,
        kernel=task.kernel.name,
        profile=task.profile,
        device=task.kernel.device,
        hazard=task.entry.hazard,
        guards=outcome.guards,
        guards_not_run=outcome.guards_not_run,
        known_failure=reason_for(task.entry.id, known),
    )
    finished = _decide(task, result, case, outcome)
    result = replace(finished.result, seconds=answered.seconds + time.perf_counter() - start)
    if options.save_failures and result.failed:
        saved = save_failure(options.save_failures, case, result, _culprit(case, result, outcome))
        result = replace(result, saved=str(saved))
    return replace(finished, result=result)


def _culprit(case: Case, result: Result, outcome: Outcome) -> Outputs:
    """The outputs of the first launch that breaks a rule, or else of the last."""
    wrong = (got for got in outcome.outputs if not case.judge_tiled(got, result.profile))
    return next(wrong, outcome.outputs[-1] if outcome.outputs else {})


def _decide(task: Task, result: Result, case: Case, outcome: Outcome) -> Finished:
    """Wrong values come first; then what a guard saw."""
    judgements = [case.judge_tiled(outputs, result.profile) for outputs in outcome.outputs]
    result = replace(result, used=max((judgement.used for judgement in judgements), default=None))
    for launch, judgement in enumerate(judgements):
        if not judgement:
            later = [f"right at first, but not {outcome.circumstances[launch]}"] if launch else []
            asides = [*later, *outcome.lines]
            lines = [*judgement.lines, *asides]
            result = replace(result, verdict="fail", lines=lines, error_map=judgement.error_map)
            wrong = {
                name: tiled.tile[corner(case.outputs[name].tile)].copy()
                for name, tiled in outcome.outputs[launch].items()
            }
            return Finished(task, result, wrong=wrong, asides=asides)
    if outcome.verdict or not judgements:
        result = replace(result, verdict=outcome.verdict or "error", lines=outcome.lines)
        return Finished(task, result)
    return Finished(task, replace(result, verdict="pass"))
