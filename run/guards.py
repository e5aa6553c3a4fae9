"""Runs a job under the guards, which catch what no expected value can."""

from collections.abc import Mapping

import numpy as np

from kernelgate.decorator import Kernel
from kernelgate.dtypes import bits_of
from kernelgate.run.arrays import Library
from kernelgate.run.batches import check_batch_invariance
from kernelgate.run.buffers import FINITE_POISON, NAN_POISON, Buffer
from kernelgate.run.compare import aligned, first_difference
from kernelgate.run.launch import Fault, Launch, Weights
from kernelgate.run.messages import Job, Outcome, Outputs
from kernelgate.tiled import Tiled


def run_guarded(kernel: Kernel, library: Library, job: Job) -> Outcome:
    weights = Weights(kernel, library, job)
    launch = Launch(kernel, library, job, weights)
    guards = ["deadline", "input-unchanged", "repeat"]
    not_run = {}
    if launch.returned:
        reason = f"{launch.returned[0]} is returned; name it as an argument to get a guarded buffer"
        not_run = dict.fromkeys(["output-poison", "canaries"], reason)
    else:
        guards += ["output-poison", "canaries"]

    rounds = [(NAN_POISON, True), (FINITE_POISON, True)]
    if launch.scratch:
        guards.append("dirty-scratch")
        rounds.append((NAN_POISON, False))  # on the scratch that the last launch left
    runs = []
    for byte, dirty_scratch in rounds:
        launch.poison(byte, scratch=dirty_scratch)
        runs.append(launch.run(weights))
        _check_memory(job, weights.buffers | launch.inputs, launch.outputs | launch.scratch)

    unwritten = {name: _unwritten(runs[0][name], runs[1][name]) for name in launch.outputs}
    remarks = [
        f"{Tiled(mask, job.outputs[name].shape).whole().sum():,} elements of {name} were never "
        "written"
        for name, mask in unwritten.items()
        if mask.any()
    ]
    distinct = [runs[0], *(run for run in runs[1:] if _change(runs[0], run, {}))]
    changes = (_change(runs[0], run, unwritten) for run in distinct[1:])
    fault: tuple[str, ...] | None = None
    if kernel.promises.deterministic and (change := next(filter(None, changes), None)):
        fault = (
            f"a second launch gave other bits: {change}",
            "a race, or a read of unwritten memory; deterministic=False admits atomics",
        )
    elif kernel.promises.batch_invariant and job.batch:
        guards.append("batch-invariance")
        fault = check_batch_invariance(kernel, library, job, weights, runs[0])
    return Outcome("fail" if fault else None, fault or remarks, distinct, guards, not_run)


def _check_memory(job: Job, inputs: Mapping[str, Buffer], outputs: Mapping[str, Buffer]) -> None:
    for name, buffer in {**outputs, **inputs}.items():
        if overrun := buffer.overrun(name):
            raise Fault(overrun)
    for name, buffer in inputs.items():
        if change := first_difference(name, job.inputs[name], buffer.fetch()):
            raise Fault(f"modified its input: {change}")


def _unwritten(first: Tiled, second: Tiled) -> np.ndarray:
    """The elements that still held the poison after both launches."""
    a, b = map(bits_of, aligned(first, second))
    ones = np.iinfo(a.dtype).max // 0xFF
    return (a == NAN_POISON * ones) & (b == FINITE_POISON * ones)


def _change(first: Outputs, later: Outputs, ignored: Mapping[str, np.ndarray]) -> str | None:
    changes = (first_difference(n, first[n], later[n], ignored.get(n)) for n in first)
    return next(filter(None, changes), None)
