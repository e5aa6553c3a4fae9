"""Other lengths, offsets and indices of the same shapes, as a graph meets them in an engine."""

from collections.abc import Sequence

import numpy as np

from kernelgate.dtypes import type_of
from kernelgate.tiled import Tiled

from ...job import Job
from ...protocol import Outputs
from ..arrays import Unavailable
from ..domain import is_in_domain
from ..regroup import Regrouping, batch_of
from .trial import Trial


def stand_ins(trial: Trial) -> dict[str, Tiled]:
    """For the inputs of which zeros may not be valid: indices, offsets, and lengths beside them.

    They come from the batch's own members, so they agree with each other and the shapes.
    """
    job, source = trial.job, trial.job
    if not (trial.kernel.plan or _points(job)):
        return {}
    if other := reordered(trial):
        shortest = _within_domain(trial, _shortest_alike(job, other.members))
        source = (shortest or other).job
    return {name: source.inputs[name] for name in _integers(job)}


def reordered(trial: Trial) -> Regrouping | None:
    """Each member moves up by one. A kernel that has planned for the batch keeps it as it is."""
    try:
        period = batch_of(trial.job).period
    except Unavailable:
        return None
    if trial.kernel.plan or not _points(trial.job) or period == 1:
        return None
    return _within_domain(trial, [*range(1, period), 0])


def in_own_order(other: Regrouping, outputs: Outputs) -> Outputs:
    return Regrouping(other.job, np.argsort(other.members).tolist(), other.size).outputs(outputs)


def _within_domain(trial: Trial, members: Sequence[int]) -> Regrouping | None:
    other = Regrouping(trial.job, members, trial.job.batch.size)
    return other if is_in_domain(trial.kernel, trial.library, other.job) else None


def _points(job: Job) -> bool:
    return any(job.roles[name].over for name in job.inputs if not job.is_resident(name))


def _integers(job: Job) -> list[str]:
    names = [name for name in job.inputs if not job.is_resident(name)]
    return [name for name in names if type_of(job.inputs[name].tile.dtype).kind == "integer"]


def _shortest_alike(job: Job, members: Sequence[int]) -> Sequence[int]:
    """For each sequence, the shortest that has as many rows, so that the longest length falls."""
    batch = job.batch
    names = [name for name in _integers(job) if job.roles[name].kind == "activation"]
    names = [n for n in names if len(job.inputs[n].shape) == 1 and n not in batch.divided]
    if not (names and batch.offsets) or batch.written_pools:
        return members
    rows = [*zip(*(np.diff(job.inputs[name].whole()) for name in batch.offsets), strict=True)]
    lengths = np.sum([job.inputs[name].whole() for name in names], axis=0)
    shortest = {rows[member]: int(member) for member in np.argsort(lengths)[::-1]}
    return [shortest[rows[member]] for member in members]
