"""Makes other batches from a job's members, and says what their outputs must be."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from kernelgate.batch import Batch
from kernelgate.dtypes import I64
from kernelgate.tiled import Layout, Shape, Tiled

from ..job import Job
from ..protocol import Outputs
from .arrays import Unavailable


def batch_of(job: Job) -> Batch:
    """Raises Unavailable unless its members can be regrouped."""
    batch = job.batch
    if batch.obstacle:
        raise Unavailable(batch.obstacle)
    for name, offsets in batch.divided.items():
        ends = job.inputs[offsets].whole()[[0, -1]].tolist()
        if ends != [0, batch.tensors[name].shape[batch.axes[name]]]:
            raise Unavailable(f"some rows of {name} belong to no sequence")
    return batch


@dataclass(frozen=True)
class Regrouping:
    """A batch of `size` that repeats these distinct members of the job's."""

    source: Job
    members: Sequence[int]
    size: int

    @cached_property
    def job(self) -> Job:
        source, batch = self.source, self.source.batch
        inputs = {**source.inputs, **self._taken(source.inputs)}
        for name in batch.offsets:
            lengths = self._lengths[name]
            starts = (np.cumsum(lengths) - lengths).astype(source.inputs[name].dtype)
            inputs[name] = _ascending(name, starts, int(lengths.sum()), 0, self.size + 1)
        for name, axis in batch.written_pools.items():
            inputs[name] = repeated_pool(source.inputs[name].whole(), axis, self._repeats)
        for name in self._written_indices:
            inputs[name] = self._with_places_of_their_own(name, inputs[name])
        outputs = {
            name: inputs[name].layout if name in inputs else self._layout(name, layout)
            for name, layout in source.outputs.items()
        }
        unspecified = self._taken(source.unspecified)
        return replace(source, inputs=inputs, outputs=outputs, unspecified=unspecified)

    def outputs(self, own: Outputs) -> Outputs:
        """What this batch must give, if the job's own batch gave `own`."""
        outputs = self._taken(own)
        for name in own.keys() & self.source.batch.written_pools:
            outputs[name] = self._pool_after(name, own[name].whole())
        return outputs

    def _pool_after(self, name: str, after: np.ndarray) -> Tiled:
        """Each copy changes only where this batch's indices point."""
        batch, pool = self.source.batch, self.job.inputs[name].whole().copy()
        for index in (index for index in self._written_indices if name in batch.indices[index]):
            axes = batch.roles[name].places(batch.roles[index].over)
            new, old = (np.moveaxis(array, axes, range(len(axes))) for array in (pool, after))
            used = (values := self.job.inputs[index].tile)[values >= 0]
            if used.size:
                origins = np.unravel_index(used % batch.extent(index), old.shape[: len(axes)])
                new[np.unravel_index(used, new.shape[: len(axes)])] = old[origins]
        return Tiled(pool, pool.shape)

    @property
    def adds_emptiness(self) -> bool:
        """Whether a tensor is empty only here. A kernel need not take that."""
        return any(
            t.nbytes and not self.job.inputs[n].nbytes for n, t in self.source.inputs.items()
        )

    @property
    def _repeats(self) -> int:
        return -(-self.size // len(self.members))

    @property
    def _written_indices(self) -> list[str]:
        batch = self.source.batch
        return [name for name, pools in batch.indices.items() if pools.keys() & batch.written_pools]

    @cached_property
    def _lengths(self) -> dict[str, np.ndarray]:
        """The rows of each member, by the name of the offsets."""
        whole = {name: self.source.inputs[name].whole() for name in self.source.batch.offsets}
        return {name: np.diff(offsets)[list(self.members)] for name, offsets in whole.items()}

    def _rows(self, name: str) -> tuple[Sequence[int] | np.ndarray, int]:
        """The places on a tensor's batch axis that make up one repeat, and its new length."""
        if (offsets := self.source.batch.divided.get(name)) is None:
            return self.members, self.size
        lengths, starts = self._lengths[offsets], self.source.inputs[offsets].whole()
        shifts = starts[list(self.members)] - (np.cumsum(lengths) - lengths)
        repeats, rest = divmod(self.size, len(lengths))
        total = repeats * int(lengths.sum()) + int(lengths[:rest].sum())
        return np.arange(lengths.sum()) + np.repeat(shifts, lengths), total

    def _taken(self, tensors: Mapping[str, Tiled]) -> dict[str, Tiled]:
        taken = {}
        for name, axis in self.source.batch.axes.items():
            if name in tensors and name not in self.source.batch.offsets:
                (rows, length), tiled = self._rows(name), tensors[name]
                tile = tiled.tile.take(rows, axis, mode="wrap")
                taken[name] = Tiled(tile, resized(tiled.shape, axis, length))
        return taken

    def _layout(self, name: str, layout: Layout) -> Layout:
        (rows, length), axis = self._rows(name), self.source.batch.axes[name]
        tile = resized(layout.tile, axis, len(rows))
        return Layout(layout.dtype, resized(layout.shape, axis, length), tile)

    def _with_places_of_their_own(self, name: str, index: Tiled) -> Tiled:
        """Each repeat points into a copy of the pool of its own."""
        batch = self.source.batch
        axis = batch.axes[name]
        first = Tiled(index.tile, resized(index.shape, axis, index.tile.shape[axis])).whole()
        return _ascending(name, first, batch.extent(name), axis, index.shape[axis])


def _ascending(name: str, first: np.ndarray, step: int, axis: int, length: int) -> Tiled:
    """Repeats of `first`, each a step higher but for its padding. They may be millions."""
    period, shape = first.shape[axis], resized(first.shape, axis, length)
    if not first.size:
        return Tiled(np.empty(shape, first.dtype), shape)
    repeats = -(-length // period)
    _check_range(name, int(first.max()) + (repeats - 1) * step, first.dtype)
    rises = np.repeat((step * np.arange(repeats)).astype(first.dtype), period)[:length]
    values = Tiled(first >= 0, shape).whole() * rises.reshape(resized((1,) * first.ndim, axis, -1))
    return Tiled(np.add(values, Tiled(first, shape).whole(), out=values), shape)


def repeated_pool(pool: np.ndarray, axis: int, copies: int) -> Tiled:
    return Tiled(pool, resized(pool.shape, axis, pool.shape[axis] * copies))


def shifted(name: str, index: np.ndarray, by: int) -> Tiled:
    """Padding stays what it is."""
    values = np.where(index < 0, index, index.astype(I64) + by)
    _check_range(name, values.max(initial=0), index.dtype)
    return Tiled(values.astype(index.dtype), values.shape)


def _check_range(name: str, largest: int, dtype: np.dtype) -> None:
    if largest > np.iinfo(dtype).max:
        raise Unavailable(f"the type of {name} cannot count so far")


def resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])
