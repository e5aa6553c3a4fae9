"""What a tensor is to an operation. The guards read roles, and so need not know operations."""

from dataclasses import dataclass
from typing import Literal

RoleKind = Literal["weight", "activation", "index", "offsets", "state"]


@dataclass(frozen=True)
class Role:
    """One tensor of one case.

    weight:     there before the batch arrives, and never changed
    activation: arrives with the batch. Outputs are activations
    index:      integers that point into the axes `over`, taken as one; a negative one is padding
    offsets:    n + 1 ascending integers, which divide the axis `over` among n sequences
    state:      both an input and an output, under one name
    """

    kind: RoleKind
    axes: tuple[str, ...] = ()  # a singular noun each; tensors share an axis by sharing its noun
    batch: int | None = None  # the axis of independent rows, or the one that offsets divide
    over: tuple[str, ...] = ()

    @property
    def batch_noun(self) -> str | None:
        return self.axes[self.batch] if self.axes and self.batch is not None else None

    def places(self, nouns: tuple[str, ...]) -> tuple[int, ...]:
        """Where these axes lie in the tensor. Empty unless it has them all."""
        return tuple(map(self.axes.index, nouns)) if set(nouns) <= set(self.axes) else ()
