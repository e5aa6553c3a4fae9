"""How a case's batch is built, as its roles tell: what can be regrouped, and at what cost.

A batch consists of members, which are independent of each other: rows, or in a ragged batch whole
sequences. A pool is a tensor that the members reach through an index, such as a paged cache.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property

from kernelgate.roles import Role
from kernelgate.tiled import Layout


@dataclass(frozen=True)
class Batch:
    tensors: Mapping[str, Layout]
    roles: Mapping[str, Role]
    outputs: Collection[str]

    @cached_property
    def axes(self) -> dict[str, int]:
        """The batch axis of each tensor that has one."""
        roles = {name: self.roles[name] for name in self.tensors}
        return {name: role.batch for name, role in roles.items() if role.batch is not None}

    @cached_property
    def offsets(self) -> list[str]:
        return [name for name in self.axes if self.roles[name].kind == "offsets"]

    @cached_property
    def divided(self) -> dict[str, str]:
        """The tensors whose batch axis is divided among sequences, each with its offsets."""
        by_noun = {self.roles[name].over[0]: name for name in self.offsets}
        nouns = {name: self.roles[name].batch_noun or "" for name in self.axes}
        return {name: by_noun[noun] for name, noun in nouns.items() if noun in by_noun}

    @cached_property
    def indices(self) -> dict[str, dict[str, int]]:
        """Each index that arrives with the batch, and the outermost axis of each of its pools."""
        found = {}
        for name in self.axes:
            if (role := self.roles[name]).kind == "index" and name not in self.outputs:
                places = {n: self.roles[n].places(role.over[:1]) for n in self.tensors if n != name}
                pools = {pool: axes[0] for pool, axes in places.items() if axes}
                if not pools.keys() & self.axes:  # else it points into its own row, as a label does
                    found[name] = pools
        return found

    @cached_property
    def pools(self) -> dict[str, int]:
        return {name: axis for pools in self.indices.values() for name, axis in pools.items()}

    @cached_property
    def written_pools(self) -> dict[str, int]:
        """Those that hold state or lie beside it. Each repeat of a member needs a copy of them."""
        written = [pools for pools in self.indices.values() if pools.keys() & self.outputs]
        return {name: axis for pools in written for name, axis in pools.items()}

    def extent(self, index: str) -> int:
        """The number of places that an index can point to."""
        over = self.roles[index].over
        name = next(name for name in self.indices[index] if self.roles[name].places(over))
        return math.prod(self.tensors[name].shape[axis] for axis in self.roles[name].places(over))

    @cached_property
    def obstacle(self) -> str | None:
        """Why the members cannot be regrouped, if they cannot."""
        states = [name for name in self.written_pools if self.roles[name].kind == "state"]
        if not self.axes or not {*self.axes, *states} >= set(self.outputs):
            return "the operation has no batch axis"
        nouns = {self.roles[name].batch_noun for name in self.axes}
        for name, axis in self.axes.items():
            role = self.roles[name]
            spans = bool(self.offsets) and nouns & {*role.axes[:axis], *role.axes[axis + 1 :]}
            if spans or (role.kind == "index" and nouns & set(role.over)):
                return f"{name} ties the rows of the batch to each other"
        if len({self.roles[name].over for name in self.offsets}) < len(self.offsets):
            return "two tensors of offsets divide one axis"
        return None if self.size and self.member_elements else "the batch is empty"

    @cached_property
    def size(self) -> int:
        """The number of members."""
        name = self.offsets[0] if self.offsets else next(iter(self.axes))
        return self.tensors[name].shape[self.axes[name]] - bool(self.offsets)

    @cached_property
    def period(self) -> int:
        """After how many members they repeat."""
        if self.offsets or self.written_pools:
            return self.size
        return min(self.size, math.lcm(*(self.tensors[n].tile[a] for n, a in self.axes.items())))

    @property
    def noun(self) -> str:
        return "sequence" if self.offsets else "row"

    @cached_property
    def member_rows(self) -> float:
        """The rows of a member, on average."""
        rows = [self.tensors[name].shape[self.axes[name]] for name in self.divided]
        return max(1, max(rows, default=0) / self.size)

    @cached_property
    def member_elements(self) -> float:
        """The elements of a member in the largest tensor, on average."""
        names = self.axes.keys() - self.offsets
        return max((math.prod(self.tensors[n].shape) for n in names), default=0) / self.size

    @cached_property
    def member_bytes(self) -> float:
        """What each further member adds, on average."""
        return sum(self.tensors[n].nbytes for n in {*self.axes, *self.written_pools}) / self.size

    @cached_property
    def member_work(self) -> float:
        """The bytes that a member's rows may each read: weights, pools and their own sequence."""
        shares = {
            pool: min(
                1, math.prod(self.tensors[index].shape) / self.size / (self.extent(index) or 1)
            )
            for index, pools in self.indices.items()
            for pool in pools
        }
        shared = [name for name in self.tensors if name not in self.axes]
        read = sum(self.tensors[name].nbytes * shares.get(name, 1) for name in shared)
        own = sum(self.tensors[name].nbytes for name in self.divided) / self.size
        # A recurrence passes over its rows once, and holds its state meanwhile.
        return (1 if self.written_pools else self.member_rows) * (read + own)
