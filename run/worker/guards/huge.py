"""Repeats a small case along its batch axis, on the device, to sizes that no file could hold."""

import math
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

from kernelgate.tiled import Layout, Tiled

from ...job import Job
from ...protocol import NextLaunch, Outputs
from ..arrays import Library, Unavailable, on_gpu
from ..buffers import NAN_POISON
from ..pages import round_up
from .batches import batch_size, check_same_bits, rebatched
from .trial import Trial

# A case gets the first of these that keeps it within both limits. Work is rows times weight bytes.
_MANY_ROWS = {"past-65535-rows": 66_000, "past-8192-rows": 8_300}
_MOST_BYTES = {True: 1 << 28, False: 1 << 24}  # by whether the device is a GPU
_MOST_WORK = {True: 1 << 38, False: 1 << 29}

_MANY_ELEMENTS = (1 << 31) + (1 << 22)
_MOST_ROWS = 1 << 25  # narrower rows than this leaves would overflow a count of rows, not an index
_MEMORY_SHARE = 0.5  # the rest is for the kernel's own needs
_FEWEST_PARTS = 8
_PART_BYTES = 1 << 28

_kinds_done: set[Hashable] = set()  # that have gone past 2^31 elements in this process


def check_huge_batches(trial: Trial) -> None:
    job, is_gpu = trial.job, trial.library.ON_GPU
    try:
        size, _ = batch_size(job)
    except Unavailable as error:
        trial.not_run["huge-batches"] = str(error)
        return
    if any(layout.tile != layout.shape for layout in job.outputs.values()):
        return  # large already
    tensors: dict[str, Tiled | Layout] = {**job.inputs, **job.outputs}
    row_bytes = sum(tensors[name].nbytes for name in job.batch) // size
    weight_bytes = sum(tensor.nbytes for name, tensor in tensors.items() if name not in job.batch)

    for guard, rows in _MANY_ROWS.items():
        if rows * row_bytes <= _MOST_BYTES[is_gpu] and rows * weight_bytes <= _MOST_WORK[is_gpu]:
            with trial.guard(guard):
                _launch_repeated(trial, rows)
            break

    row_elements = {name: math.prod(tensors[name].shape) // size for name in job.batch}
    widest = max(row_elements, key=row_elements.__getitem__)
    rows = _MANY_ELEMENTS // row_elements[widest] + 1
    kind = _kind(job, widest, row_elements[widest])
    # If the case's length divided 2^32, an index that wraps round would find the right values.
    shows_wrap = size > 1 and (size * row_elements[widest]).bit_count() > 1
    is_cheap = rows <= _MOST_ROWS and rows * weight_bytes <= _MOST_WORK[True]
    if shows_wrap and is_cheap and kind not in _kinds_done:
        with trial.guard("past-2^31-elements"):
            gpu = on_gpu(trial.library)
            if rows * row_bytes > _MEMORY_SHARE * gpu.free_bytes():
                raise Unavailable("the GPU has too little free memory")
            _launch_repeated(trial, rows)
            _kinds_done.add(kind)


def _kind(job: Job, widest: str, row_elements: int) -> Hashable:
    """What kernels dispatch on: types, options, and the length of a row to a factor of 8."""
    types = [(name, tiled.tile.dtype) for name, tiled in job.inputs.items()]
    choices = [item for item in job.params.items() if isinstance(item[1], str | int)]
    return job.kernel, *types, *choices, widest, row_elements.bit_length() // 3


def _launch_repeated(trial: Trial, rows: int) -> None:
    size, _ = batch_size(trial.job)
    rows = round_up(rows, size)
    batch = f"a batch of {rows:,} that repeats the case's {size:,}"
    trial.begin(NextLaunch(f"in {batch}"))
    launch = rebatched(trial, range(size), rows)
    launch.poison(NAN_POISON)
    outputs = {
        name: data.reshape(math.prod(data.shape[: trial.job.batch[name]]), rows // size, -1)
        for name, data in launch.collect_on_device(launch.call()).items()
    }
    suspects = (r for data in outputs.values() for r in _most_unlike_first(trial.library, data))
    for repeat in sorted({0, *suspects}):
        trial.stage = NextLaunch(f"from row {repeat * size:,} on, in {batch}")
        sample = _download(trial, outputs, repeat)
        trial.keep(sample)
        if trial.kernel.promises.batch_invariant:
            check_same_bits(trial.job, trial.outputs[0], sample)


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


def _download(trial: Trial, outputs: Mapping[str, Any], repeat: int) -> Outputs:
    sample = {}
    for name, layout in trial.job.outputs.items():
        tile = trial.library.download(outputs[name][:, repeat]).view(layout.dtype)
        sample[name] = Tiled(tile.reshape(layout.shape), layout.shape)
    return sample
