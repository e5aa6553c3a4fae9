"""The batch-invariance guard: a row's bits must not depend on the rows launched with it."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from kernelgate.errors import Unsupported
from kernelgate.tiled import Layout, Shape, Tiled

from ...job import Job
from ...protocol import NextLaunch, Outputs
from ..arrays import Unavailable
from ..buffers import ALIGNMENT, FULL_ALIGNMENT, NAN_POISON, Buffer, Fault, Placement
from ..call import SCRATCH, Launch, bound, returned, scratch_buffer
from ..compare import first_change
from ..pages import round_up
from .trial import Trial

_EVERY_WIDTH_TO = 17
_AROUND_POWERS = [(1 << power) + step for power in range(5, 10) for step in (-1, 0, 1)]
_MOST_ROWS_ALONE = 8
_SMALL_BYTES = 1 << 18  # a case this small is also tried in batches wider than its own,
_WIDER_BYTES = 1 << 24  # up to this size
_TOGETHER = NextLaunch("in batches of many widths, one after another", vague=True)


def check_batch_invariance(trial: Trial) -> None:
    if not trial.kernel.promises.batch_invariant:
        return
    with trial.guard("batch-invariance"):
        job, batches = trial.job, _batches(trial.job)
        fills_buffers = not (trial.kernel.external or returned(trial.kernel, job))
        can_slice = fills_buffers and not any(job.batch.values())
        try:
            (_launch_slices if can_slice and not job.locate else _launch_apart)(trial, batches)
        except Unsupported:
            _launch_apart(trial, batches)
        except Fault:
            if trial.stage is _TOGETHER:
                _launch_apart(trial, batches)  # says more, if it meets the fault too
                trial.stage = _TOGETHER
            raise
        trial.weights.check_unchanged()


def check_same_bits(job: Job, want: Outputs, got: Outputs) -> None:
    if change := first_change(want, got, {}):
        size, _ = batch_size(job)
        raise Fault(f"not batch-invariant: against the case's batch of {size}, {change}")


def batch_size(job: Job) -> tuple[int, int]:
    """The rows in the job's batch, and after how many they repeat."""
    if not job.batch.keys() >= job.outputs.keys():
        raise Unavailable("the operation has no batch axis")
    name, layout = next(iter(job.outputs.items()))
    return layout.shape[job.batch[name]], layout.tile[job.batch[name]]


def rebatched(trial: Trial, rows: Sequence[int], width: int) -> Launch:
    return Launch(trial.kernel, trial.library, rebatched_job(trial.job, rows, width), trial.weights)


def rebatched_job(job: Job, rows: Sequence[int], width: int) -> Job:
    """These rows of the job, repeated to fill the width."""
    outputs = {
        name: Layout(
            layout.dtype,
            _resized(layout.shape, job.batch[name], width),
            _resized(layout.tile, job.batch[name], len(rows)),
        )
        for name, layout in job.outputs.items()
    }
    inputs = {**job.inputs, **select_rows(job, job.inputs, rows, width)}
    return replace(job, inputs=inputs, outputs=outputs)


def _widths(job: Job) -> list[int]:
    size, period = batch_size(job)
    widest = size + 1
    if sum(tiled.nbytes for tiled in job.inputs.values()) <= _SMALL_BYTES:
        batch_bytes = sum(job.inputs[name].nbytes for name in job.inputs if name in job.batch)
        widest = max(widest, _WIDER_BYTES * size // batch_bytes)
    wider = [width for width in _AROUND_POWERS if width <= widest]
    several = {*range(2, _EVERY_WIDTH_TO + 1), *wider, size} - {1}
    return [1] * min(period, _MOST_ROWS_ALONE) + sorted(several)


def _batches(job: Job) -> list[range]:
    """The batches to try, as aligned slices of one long batch that repeats the job's rows."""
    size, _ = batch_size(job)
    tensors: dict[str, Tiled | Layout] = {**job.inputs, **job.outputs}
    step = ALIGNMENT // math.gcd(ALIGNMENT, *(tensors[name].nbytes // size for name in job.batch))
    batches, start = [], 0
    for width in _widths(job):
        batches.append(range(start, start + width))
        start = round_up(start + width + 1, step)  # a spare row shows stray writes
    return batches


def _rows(job: Job, batch: range) -> list[int]:
    """One period of a slice's rows. It is odd, so that aligned slices start with different rows."""
    _, period = batch_size(job)
    return [index % (period | 1) % period for index in batch[: period | 1]]


def _launch_apart(trial: Trial, batches: Sequence[range]) -> None:
    """Each batch in buffers of its own."""
    tried = set()
    for batch in batches:
        rows, width = _rows(trial.job, batch), len(batch)
        with suppress(Unsupported):  # a kernel need not take every width
            trial.begin(NextLaunch(f"in a batch of {width} that starts with row {rows[0]}"))
            launch = rebatched(trial, rows, width)
            launch.poison(NAN_POISON)
            want = select_rows(trial.job, trial.outputs[0], rows, width)
            check_same_bits(trial.job, want, launch.run())
            launch.check_inputs()
            tried.add(width)
    if tried <= {batch_size(trial.job)[0]}:
        raise Unavailable("the kernel takes no other batch size")


def _launch_slices(trial: Trial, batches: Sequence[range]) -> None:
    """All batches in the long one, which spares the device a round trip for each.

    The long outputs start out right, but for the slices, and must end up right all through.
    """
    job, library, length = trial.job, trial.library, batches[-1].stop + 1
    long = select_rows(job, {**job.inputs, **trial.outputs[0]}, _rows(job, range(length)), length)
    buffers = {name: Buffer.holding(library, name, t, Placement()) for name, t in long.items()}
    for name in job.outputs:
        data = buffers[name].data
        for batch in batches:
            library.fill(data[batch.start : batch.stop], NAN_POISON)
    arrays = {name: buffer.array for name, buffer in buffers.items()}
    calls = [
        trial.weights.arguments | {n: a[batch.start : batch.stop] for n, a in arrays.items()}
        for batch in batches
    ]
    scratch = _share_scratch(trial, calls)

    trial.begin(_TOGETHER)
    library.synchronize()
    for batch, arguments in zip(batches, calls, strict=True):
        trial.stage = NextLaunch(f"in a batch of {len(batch)}")
        if not library.ON_GPU:  # on one, a crash may come to light only at a later call
            trial.announce(trial.stage)
        bound(trial.kernel.function, arguments, job)()
    trial.stage = _TOGETHER
    library.synchronize()
    got = {name: buffers[name].read() for name in job.outputs}
    check_same_bits(trial.job, {name: long[name] for name in got}, got)
    for name in buffers.keys() - job.outputs.keys():
        buffers[name].check_unchanged()
    if scratch:
        scratch.check_canaries()


def _share_scratch(trial: Trial, calls: list[dict[str, Any]]) -> Buffer | None:
    """Give each call the end of one dirty buffer, next to its canaries."""
    if not trial.kernel.scratch:
        return None
    sizes = [int(bound(trial.kernel.scratch, arguments, trial.job)()) for arguments in calls]
    scratch = scratch_buffer(trial.library, max(sizes), Placement())
    scratch.poison(NAN_POISON)
    array = scratch.array
    for size, arguments in zip(sizes, calls, strict=True):
        start = (len(array) - size) // FULL_ALIGNMENT * FULL_ALIGNMENT
        arguments[SCRATCH] = array[start : start + size]
    return scratch


def select_rows(job: Job, tensors: Outputs, rows: Sequence[int], width: int) -> Outputs:
    return {
        name: Tiled(tiled.tile.take(rows, axis, mode="wrap"), _resized(tiled.shape, axis, width))
        for name, tiled in tensors.items()
        if (axis := job.batch.get(name)) is not None
    }


def _resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])
