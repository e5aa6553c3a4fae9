"""Takes one case through the worker and the rules, to its result."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase

import numpy as np

from kernelgate.case import Case
from kernelgate.files import check_target
from kernelgate.tiled import corner

from .failures import save_failure
from .job import PARTS, Part, job_for
from .known_failures import reason_for
from .options import Options
from .plan import Task
from .pool.runners import Runner
from .programs.folders import relative_path
from .protocol import AskDomain, Outcome, Outputs
from .results import Result
from .worker.compare import first_difference

WOULD_PASS = "it would pass in profile"


@dataclass(frozen=True)
class Finished:
    task: Task
    result: Result
    wrong: dict[str, np.ndarray] = field(default_factory=dict)  # one tile each, if a rule broke
    asides: Sequence[str] = ()  # what the guards say of those outputs
    passes_in: Sequence[str] = ()  # the other profiles in which the case would pass
    notes: Sequence[str] = ()  # for the whole run


@dataclass(frozen=True)
class Answered:
    """A task whose outputs are still to be judged. Parts of its job may be still to run."""

    task: Task
    case: Case
    outcome: Outcome = field(default_factory=Outcome)
    seconds: float = 0.0  # that its launches took


def run_task(
    runner: Runner, options: Options, task: Task, known: Mapping[str, str] = {}
) -> Finished:
    """`known` holds the reasons of the known failures, by glob."""
    return judge(options, launch(runner, options, task, task.vectors.read(task.entry)), known)


def launch(runner: Runner, options: Options, task: Task, case: Case) -> Answered:
    return launch_parts(runner, options, Answered(task, case), PARTS)


def launch_parts(
    runner: Runner,
    options: Options,
    so_far: Answered,
    parts: Sequence[Part],
    keeps_reserve: bool = False,
) -> Answered:
    start, task, earlier = time.perf_counter(), so_far.task, so_far.outcome
    job = job_for(so_far.case, task.kernel_index)
    if not task.skip:
        job = replace(job, stress=options.stress, timeout=options.pace, parts=parts)
        job = replace(job, keeps_reserve=keeps_reserve, earlier=earlier if earlier.guards else None)
        outcome = runner.run(job)
        outcome = replace(outcome, notes=[*earlier.notes, *outcome.notes])
    elif task.kernel.domain is None or not (outcome := runner.run(AskDomain(job))).outside_domain:
        outcome = Outcome("skip", [task.skip])
    return replace(so_far, outcome=outcome, seconds=so_far.seconds + time.perf_counter() - start)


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
        on_gpu=task.kernel.on_gpu,
        hazard=task.entry.hazard,
        guards=outcome.guards,
        guards_not_run=outcome.guards_not_run,
        outside_domain=outcome.outside_domain,
        known_failure=reason_for(task.entry.id, known),
    )
    finished = _result_of(task, result, case, outcome)
    result = replace(finished.result, seconds=answered.seconds + time.perf_counter() - start)
    if result.failed:
        result = replace(result, notes=case.notes, finding=_finding(task, result))
    if options.save_failures and result.failed:
        name = f"{case.id}.{result.kernel}" + f".{task.copy}" * (task.copy > 1)
        path = options.save_failures / f"{relative_path(name)}.npz"
        check_target(path, replace(options, delivered=None).inputs())  # an export has no .npz
        save_failure(path, case, result, _culprit(case, result, outcome))
        result = replace(result, saved=str(path))
    return replace(finished, result=result, notes=outcome.notes)


def _finding(task: Task, result: Result) -> str | None:
    told = "\n".join(result.lines)
    found = (
        f
        for f in task.kernel.findings
        if fnmatchcase(result.id, f.case_id) and fnmatchcase(told, f"*{f.words}*")
    )
    return next((finding.text for finding in found), None)


def _culprit(case: Case, result: Result, outcome: Outcome) -> Outputs:
    """The outputs of the first launch that breaks a rule, or else of the last."""
    wrong = (got for got in outcome.outputs if not case.judge_tiled(got, result.profile))
    return next(wrong, outcome.outputs[-1] if outcome.outputs else {})


def _passes_in(case: Case, profile: str, outcome: Outcome) -> list[str]:
    """A judgement speaks for one launch. The case needs them all to pass, and the guards too."""
    others = [] if outcome.verdict else [other for other in case.profiles if other != profile]
    return [other for other in others if not _fault_in(case, other, outcome)]


def _fault_in(case: Case, profile: str, outcome: Outcome) -> str | None:
    """The first in any launch, or in their pooled draws."""
    for outputs in outcome.outputs:
        if not (judgement := case.judge_tiled(outputs, profile)):
            return judgement.lines[0]
    return next(iter(_pooled_fault(case, profile, outcome.draws)), None)


def _result_of(task: Task, result: Result, case: Case, outcome: Outcome) -> Finished:
    """Wrong values come first; then what a guard saw."""
    judgements = [case.judge_tiled(outputs, result.profile) for outputs in outcome.outputs]
    result = replace(result, used=max((judgement.used for judgement in judgements), default=None))
    for launch, judgement in enumerate(judgements):
        if not judgement:
            later = [f"right at first, but not {outcome.circumstances[launch]}"] if launch else []
            asides = [*later, *outcome.lines]
            own = [line for line in judgement.lines if not line.startswith(WOULD_PASS)]
            passes_in = (
                _passes_in(case, result.profile, outcome) if len(own) < len(judgement.lines) else []
            )
            lines = [*own, *(f"{WOULD_PASS} {other!r}" for other in passes_in[:1]), *asides]
            result = replace(result, verdict="fail", lines=lines, error_map=judgement.error_map)
            wrong = {
                name: tiled.tile[corner(case.outputs[name].tile)].copy()
                for name, tiled in outcome.outputs[launch].items()
            }
            return Finished(task, result, wrong, asides, passes_in)
    if outcome.verdict or not judgements:
        result = replace(result, verdict=outcome.verdict or "error", lines=outcome.lines)
        return Finished(task, result)
    if lines := _pooled_fault(case, result.profile, outcome.draws):
        return Finished(task, replace(result, verdict="fail", lines=lines))
    if (old := task.old_profile or "") in case.rules and (fault := _fault_in(case, old, outcome)):
        lines = [f"it no longer passes in profile {old!r}, as in the baseline", fault]
        return Finished(task, replace(result, verdict="fail", lines=lines))
    trivial = is_trivial(case, outcome.outputs[0])
    return Finished(task, replace(result, verdict="pass", is_trivial=trivial))


@np.errstate(all="ignore")
def _pooled_fault(case: Case, profile: str, draws: Sequence[Outputs]) -> list[str]:
    for rule in case.draw_rules(profile) if draws else ():
        ids = np.concatenate([outputs[rule.output].whole() for outputs in draws])
        if not (finding := rule.judge({rule.output: ids})).passed:
            return [str(finding), f"these are the rows of {len(draws)} launches with other seeds"]
    return []


def is_trivial(case: Case, outputs: Outputs) -> bool:
    """Whether these right outputs are all empty, unspecified, or state that stayed as it was."""
    masks = case.unspecified
    return all(
        not got.nbytes
        or (name in masks and masks[name].tile.all())
        or (name in case.tiles and not first_difference(name, case.tiles[name], got))
        for name, got in outputs.items()
    )
