"""The batch-invariance guard: a row's bits must not depend on the rows launched with it."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from kernelgate.errors import Unsupported
from kernelgate.run.arrays import Unavailable
from kernelgate.run.buffers import NAN_POISON, Fault
from kernelgate.run.compare import first_change
from kernelgate.run.guards.trial import Trial
from kernelgate.run.launch import Launch
from kernelgate.run.messages import Job, Outputs, Stage
from kernelgate.tiled import Layout, Shape, Tiled

_EVERY_WIDTH_TO = 17
_AROUND_POWERS = [(1 << power) + step for power in range(5, 10) for step in (-1, 0, 1)]
_MOST_ROWS_ALONE = 8
_SMALL_BYTES = 1 << 18  # a case this small is also tried in batches wider than its own


def check_batch_invariance(trial: Trial) -> None:
    if not trial.kernel.promises.batch_invariant:
        return
    with trial.guard("batch-invariance"):
        size, period = batch_size(trial.job)
        is_small = sum(tiled.nbytes for tiled in trial.job.inputs.values()) <= _SMALL_BYTES
        tried = False
        for start, width in _batches(size, period, is_small):
            with suppress(Unsupported):  # a kernel need not take every width
                trial.begin(Stage(f"in a batch of {width} that starts with row {start}"))
                launch = rebatched(trial, start, width)
                launch.poison(NAN_POISON)
                check_same_bits(
                    trial, _select(trial.job, trial.outputs[0], start, width), launch.run()
                )
                tried |= width != size
        if not tried:
            raise Unavailable("the kernel takes no other batch size")
        trial.weights.check_unchanged()


def check_same_bits(trial: Trial, want: Outputs, got: Outputs) -> None:
    if change := first_change(want, got, {}):
        size, _ = batch_size(trial.job)
        raise Fault(f"not batch-invariant: against the case's batch of {size}, {change}")


def batch_size(job: Job) -> tuple[int, int]:
    """The rows in the job's batch, and after how many they repeat."""
    if not job.batch.keys() >= job.outputs.keys():
        raise Unavailable("the operation has no batch axis")
    name, layout = next(iter(job.outputs.items()))
    return layout.shape[job.batch[name]], layout.tile[job.batch[name]]


def rebatched(trial: Trial, start: int, width: int) -> Launch:
    """A launch of the job's rows from `start` on, wrapping round to fill the width."""
    job, (_, period) = trial.job, batch_size(trial.job)
    outputs = {
        name: Layout(
            layout.dtype,
            _resized(layout.shape, job.batch[name], width),
            _resized(layout.tile, job.batch[name], min(width, period)),
        )
        for name, layout in job.outputs.items()
    }
    job = replace(job, inputs=_select(job, job.inputs, start, width), outputs=outputs)
    return Launch(trial.kernel, trial.library, job, trial.weights)


def _batches(size: int, period: int, is_small: bool) -> Iterator[tuple[int, int]]:
    """The first row and width of each batch to try."""
    for row in np.linspace(0, period - 1, min(period, _MOST_ROWS_ALONE)):
        yield int(row), 1
    wider = [width for width in _AROUND_POWERS if is_small or width <= size + 1]
    for width in sorted({*range(2, _EVERY_WIDTH_TO + 1), *wider, size}):
        yield (width + 1) % period, width


def _select(job: Job, tensors: Outputs, start: int, width: int) -> Outputs:
    _, period = batch_size(job)
    rows = np.arange(start, start + min(width, period)) % period
    return {
        name: Tiled(tiled.tile.take(rows, axis, mode="wrap"), _resized(tiled.shape, axis, width))
        for name, tiled in tensors.items()
        if (axis := job.batch.get(name)) is not None
    }


def _resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])
