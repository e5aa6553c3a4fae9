"""The batch-invariance guard: a row's bits must not depend on the rows launched with it."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from kernelgate.decorator import Kernel
from kernelgate.run.arrays import Library
from kernelgate.run.buffers import NAN_POISON
from kernelgate.run.compare import first_difference
from kernelgate.run.launch import Launch, Weights
from kernelgate.run.messages import Job, Outputs
from kernelgate.tiled import Layout, Shape, Tiled

_EVERY_WIDTH_TO = 17
_AROUND_POWERS = [(1 << power) + step for power in range(5, 10) for step in (-1, 0, 1)]
_MOST_ROWS_ALONE = 8
_SMALL_BYTES = 1 << 18  # a case this small is also tried in batches wider than its own


def check_batch_invariance(
    kernel: Kernel, library: Library, job: Job, weights: Weights, outputs: Outputs
) -> tuple[str, ...] | None:
    """The lines of a failure, if rows of the job give other bits in another batch."""
    some_output, layout = next(iter(job.outputs.items()))
    size, period = (shape[job.batch[some_output]] for shape in (layout.shape, layout.tile))
    is_small = sum(tiled.nbytes for tiled in job.inputs.values()) <= _SMALL_BYTES

    for start, width in _batches(size, period, is_small):
        inputs, wanted = (
            {
                name: _rows(tiled, job.batch[name], period, start, width)
                for name, tiled in tensors.items()
                if name in job.batch
            }
            for tensors in (job.inputs, outputs)
        )
        layouts = {name: Layout(t.tile.dtype, t.shape, t.tile.shape) for name, t in wanted.items()}
        launch = Launch(kernel, library, replace(job, inputs=inputs, outputs=layouts), weights)
        launch.poison(NAN_POISON)
        for name, got in launch.run(weights).items():
            if change := first_difference(name, wanted[name], got):
                return (
                    f"not batch-invariant: a batch of {width} gives other bits than one of {size}",
                    f"in the batch of {width} that starts with row {start}, {change}",
                )
        for name, buffer in (launch.outputs | launch.scratch).items():
            if overrun := buffer.overrun(name):
                return (f"in a batch of {width}, {overrun}",)
    return None


def _batches(size: int, period: int, is_small: bool) -> Iterator[tuple[int, int]]:
    """The first row and width of each batch to try. Rows wrap round to fill a width."""
    for row in np.linspace(0, period - 1, min(period, _MOST_ROWS_ALONE)):
        yield int(row), 1
    wider = [width for width in _AROUND_POWERS if is_small or width <= size + 1]
    for width in sorted({*range(2, _EVERY_WIDTH_TO + 1), *wider, size}):
        yield (width + 1) % period, width


def _rows(tiled: Tiled, axis: int, period: int, start: int, width: int) -> Tiled:
    rows = (start + np.arange(min(width, period))) % period
    shape: Shape = (*tiled.shape[:axis], width, *tiled.shape[axis + 1 :])
    return Tiled(tiled.tile.take(rows, axis), shape)
