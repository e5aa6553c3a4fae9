"""Moves the pages and slots that a case uses to the far end of a huge pool.

    | copy | copy | ... past 2^31 elements ... | the copy that the indices point into |

Each copy is the case's pool with a place or two of poison after it, so that their length is odd: an
offset that wraps round at a power of two then finds other values.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from kernelgate import huge
from kernelgate.dtypes import F32, U8, type_of
from kernelgate.tiled import Tiled, corner

from ...job import Job
from ...protocol import NextLaunch, Outputs
from ..arrays import Unavailable, on_gpu
from ..buffers import NAN_POISON, Fault, fetch, in_bytes
from ..compare import aligned, specified_part
from ..regroup import resized, shifted
from .huge import CRASH_PAST_2_31, huge_launch, make_room
from .trial import Trial

_NEAR = 2.0**-5  # of the largest output


def check_far_pools(trial: Trial) -> None:
    batch = trial.job.batch
    if not batch.pools:
        return
    with trial.guard(huge.FAR_POOL):
        on_gpu(trial.library)
        if not all(batch.tensors[name].nbytes for name in batch.pools):
            raise Unavailable("the pool is empty")
        if not (batch.pools.keys() & trial.job.outputs) <= trial.job.inputs.keys():
            raise Unavailable("an output has the pool's axis")
        if not (copies := huge.pool_copies(batch)):
            raise Unavailable("the pool is too large to copy, or would need too many experts")
        tiles = {
            name: _padded(
                Tiled(trial.job.inputs[name].tile, huge.pool_tile(batch, name)).whole(), a
            )
            for name, a in batch.pools.items()
        }
        trial.begin(NextLaunch("with a larger pool"))
        if _depends_on_the_pool(trial, _launch_in_last(trial, tiles, 2)):
            raise Unavailable("the outputs depend on the size of the pool")
        far = _in_last(trial.job, tiles, copies)
        make_room(trial, sum(far.inputs[name].nbytes for name in tiles))
        where = f"with the used places of {' and '.join(tiles)} past 2^31 elements"
        trial.begin(NextLaunch(where, CRASH_PAST_2_31))
        trial.keep(_launch_in_last(trial, tiles, copies))


def _padded(pool: np.ndarray, axis: int) -> np.ndarray:
    shape = resized(pool.shape, axis, huge.padded_places(pool.shape[axis]))
    padded = np.full(in_bytes(shape, pool.dtype), NAN_POISON, U8).view(pool.dtype)
    padded[corner(pool.shape)] = pool
    return padded


def _depends_on_the_pool(trial: Trial, outputs: Outputs) -> bool:
    """An operation may read all of it, as a loss does the vocabulary that its labels point into."""
    first, outputs = (specified_part(o, trial.job.unspecified) for o in (trial.outputs[0], outputs))
    return any(_is_far(first[name], outputs[name]) for name in first.keys() & outputs)


@np.errstate(invalid="ignore", over="ignore")
def _is_far(first: Tiled, later: Tiled) -> bool:
    """Beyond another order of sums, which a right kernel may choose for another pool."""
    a, b = (array.astype(F32) for array in aligned(first, later))
    slack = np.abs(a[np.isfinite(a)]).max(initial=0) * _NEAR * type_of(first.tile.dtype).is_float
    return not np.allclose(a, b, rtol=0, atol=slack, equal_nan=True)


def _in_last(job: Job, tiles: dict[str, np.ndarray], copies: int) -> Job:
    batch = job.batch
    pools = {
        name: Tiled(tiles[name], resized(job.inputs[name].shape, a, tiles[name].shape[a] * copies))
        for name, a in batch.pools.items()
    }
    inputs = {**job.inputs, **pools}
    for index, its_pools in batch.indices.items():
        name, axis = next(iter(its_pools.items()))
        padded_extent = (
            batch.extent(index) // job.inputs[name].shape[axis] * tiles[name].shape[axis]
        )
        moved = shifted(index, job.inputs[index].tile, (copies - 1) * padded_extent)
        inputs[index] = Tiled(moved.tile, job.inputs[index].shape)
    states = {name: pools[name].layout for name in job.outputs if name in pools}
    return replace(job, inputs=inputs, outputs={**job.outputs, **states})


def _launch_in_last(trial: Trial, tiles: dict[str, np.ndarray], copies: int) -> Outputs:
    launch = huge_launch(trial, _in_last(trial.job, tiles, copies))
    return {
        name: _last_copy(trial, name, data, tiles[name])
        if name in tiles
        else fetch(trial.library, data, trial.job.outputs[name])
        for name, data in launch.collect_on_device(launch.call()).items()
    }


def _last_copy(trial: Trial, name: str, data: Any, tile: np.ndarray) -> Tiled:
    """Of a state. Raises Fault unless all the rest is as it was."""
    library, shape = trial.library, trial.job.outputs[name].shape
    outer = math.prod(shape[: trial.job.batch.pools[name]])
    copies = data.reshape(outer, -1, tile.nbytes // outer)
    first, last = (
        library.download(copies[:, i]).view(tile.dtype).reshape(tile.shape) for i in (0, -1)
    )
    state = last[corner(shape)].copy()
    last[corner(shape)] = tile[corner(shape)]
    is_unchanged = first.tobytes() == last.tobytes() == tile.tobytes()
    if not (is_unchanged and library.repeats(copies[:, :-1], (outer, 1, copies.shape[2]))):
        raise Fault(f"wrote into a place of {name} that no index points to")
    return Tiled(state, shape)
