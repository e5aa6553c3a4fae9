"""Repeats a small case along its batch axis, on the device, to sizes that no file could hold."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from kernelgate import huge, marks
from kernelgate.tiled import Tiled

from ...job import Job
from ...protocol import NextLaunch, Outputs
from ..arrays import Library, Unavailable, on_gpu
from ..buffers import NAN_POISON, footprint
from ..call import Launch
from ..domain import check_domain
from ..regroup import Regrouping, batch_of, resized
from ..reserve import from_reserve, reserve
from .batches import check_same_bits
from .pace import check_pace
from .trial import Trial

_FEWEST_PARTS = 8
_PART_BYTES = 1 << 28
_PAST_2_31 = ", with more than 2^31 elements in one tensor"
CRASH_PAST_2_31 = "the crash needs more than 2^31 elements: is an index or an offset 32 bits wide?"


def check_many_rows(trial: Trial) -> None:
    job = trial.job
    on_cpu = huge.MARKED_ON_CPU if marks.MANY_ROWS in job.marks else huge.ON_CPU
    budget = huge.ON_GPU if trial.library.ON_GPU else on_cpu
    reached = None if job.batch.obstacle else huge.many_rows(job.batch, budget)
    with trial.guard(reached[0] if reached else huge.PAST_65535_ROWS):
        batch_of(job)
        if not reached:
            raise Unavailable("the case is too large to repeat so often")
        _launch_repeated(trial, reached[1])


def check_many_elements(trial: Trial) -> None:
    with trial.guard(huge.PAST_2_31):
        batch = batch_of(trial.job)
        on_gpu(trial.library)
        if (members := huge.many_elements(batch)) is None:
            raise Unavailable("the rows are too short, or the weights or the state too large")
        if members > batch.size:
            make_room(trial, (members + batch.period) * batch.member_bytes)
        _launch_repeated(trial, members, _PAST_2_31)
        if members * batch.member_rows > 1 << 16 and huge.PAST_65535_ROWS not in trial.guards:
            trial.not_run.pop(huge.PAST_65535_ROWS, None)
            trial.guards.insert(-1, huge.PAST_65535_ROWS)  # this was such a batch too


def make_room(trial: Trial, nbytes: float) -> None:
    """For tensors of this size, and another copy of the case's own."""
    reserve(trial.library, int(nbytes) + sum(map(footprint, trial.job.batch.tensors.values())))


def huge_launch(trial: Trial, job: Job) -> Launch:
    """With poisoned outputs. It may lie in the memory of the last one."""
    with from_reserve(trial.library):
        check_domain(trial.kernel, trial.library, job)
    with from_reserve(trial.library):
        launch = trial.launch(job=job)
    launch.poison(NAN_POISON)
    return launch


def _launch_repeated(trial: Trial, members: int, size: str = "") -> None:
    job, batch = trial.job, trial.job.batch
    if members <= batch.size:
        return  # the case's own launches were such a batch
    repeats = -(-members // batch.period)
    check_pace(trial, repeats)
    other = Regrouping(job, range(batch.period), repeats * batch.period)
    words = f"a batch of {other.size:,} that repeats the case's {batch.period:,}{size}"
    trial.begin(NextLaunch(f"in {words}", CRASH_PAST_2_31 if size else ""))
    launch = huge_launch(trial, other.job)
    axes = batch.axes | batch.written_pools
    outputs = {
        name: data.reshape(math.prod(data.shape[: axes[name]]), repeats, -1)
        for name, data in launch.collect_on_device(launch.call()).items()
        if job.outputs[name].nbytes
    }
    suspects = (r for data in outputs.values() for r in _most_unlike_first(trial.library, data))
    for repeat in sorted({0, *suspects}):
        trial.stage = NextLaunch(f"from {batch.noun} {repeat * batch.period:,} on, in {words}")
        sample = _download(trial, other, outputs, repeat)
        trial.keep(sample)
        if trial.kernel.promises.batch_invariant:
            check_same_bits(job, job, trial.outputs[0], sample)


def _most_unlike_first(library: Library, data: Any) -> Iterator[int]:
    """In each part of [outer axes, repeats, rest], the repeat that differs most from the first.

    A right kernel's repeats may differ in their last bits, so the rules must judge these.
    """
    outer, repeats, rest = data.shape
    if library.repeats(data, (outer, 1, rest)):
        return
    parts = max(_FEWEST_PARTS, outer * repeats * rest // _PART_BYTES)
    step = math.ceil(repeats / parts)
    for start in range(0, repeats, step):
        unlike = data[:, start : start + step] != data[:, :1]
        if unlike.any():
            yield start + int(unlike.sum(2).sum(0).argmax())


def _download(trial: Trial, other: Regrouping, outputs: Mapping[str, Any], repeat: int) -> Outputs:
    """One repeat, as outputs of the case itself."""
    batch = trial.job.batch
    sample = {name: tiled for name, tiled in trial.outputs[0].items() if not tiled.nbytes}
    for name, data in outputs.items():
        layout, axis = trial.job.outputs[name], (batch.axes | batch.written_pools)[name]
        shape = resized(layout.shape, axis, other.job.outputs[name].tile[axis])
        tile = trial.library.download(data[:, repeat]).view(layout.dtype)
        sample[name] = Tiled(tile.reshape(shape), layout.shape)
    return sample
