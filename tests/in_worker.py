"""Takes a kernel through the guards in this process, as a worker would."""

from dataclasses import replace

import kernelgate
from kernelgate.decorator import DECLARED
from kernelgate.run.job import job_for
from kernelgate.run.worker.arrays import open_library
from kernelgate.run.worker.execute import execute
from kernelgate.run.worker.guards.trial import Trial

EVERY_MARK = ["many-rows", "many-elements", "far-pool", "streams"]


def declared(function, case, **promises):
    kernelgate.kernel(case.op, **promises)(function)
    return DECLARED.pop()


def trial_of(function, case, **promises):
    return Trial(declared(function, case, **promises), open_library("numpy"), job_for(case), print)


def run(function, case, marks=(), **promises):
    """What is wrong, or None, and the outcome."""
    outcome = execute(declared(function, case, **promises), replace(job_for(case), marks=marks))
    for outputs, circumstances in zip(outcome.outputs, outcome.circumstances, strict=True):
        if not (judgement := case.judge_tiled(outputs, case.profiles[0])):
            return " | ".join([*judgement.lines, circumstances]), outcome
    assert outcome.verdict or outcome.outputs
    return outcome.verdict and f"{outcome.verdict}: {' | '.join(outcome.lines)}", outcome
