"""Ragged batches over a pool of states, which both recurrences take."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kernelgate.dtypes import I32

from ...define.draws import Draws
from ...define.operation import Arrays, Stage


@dataclass(frozen=True)
class Batch:
    lengths: Sequence[int]
    padding: Sequence[int] = ()  # the sequences whose slot is -1
    spare: int = 1  # slots that no sequence has

    @property
    def tokens(self) -> int:
        return sum(self.lengths)

    @property
    def pool(self) -> int:
        return len(self.lengths) - len(self.padding) + self.spare

    def __str__(self) -> str:
        return f"{len(self.lengths)}x{self.tokens}"

    def indices(self, draw: Draws) -> Arrays:
        """Slots are shuffled. The last one is used, and so is slot 0 if there are two sequences."""
        inner = 1 + draw.permutation("slots", max(self.pool - 2, 0))
        count = self.pool - self.spare
        used = [self.pool - 1, *inner[: count - 2], 0][:count]
        slots = np.full(len(self.lengths), -1, I32)
        slots[np.isin(np.arange(len(slots)), self.padding, invert=True)] = used
        return {"offsets": np.cumsum([0, *self.lengths]).astype(I32), "slots": slots}


def unused(arrays: Arrays, pool: int) -> np.ndarray:
    return np.isin(np.arange(pool), arrays["slots"], invert=True)


def at_lengths(sequences: int, length: int) -> dict[str, Batch]:
    """A batch as it was asked for, and one of shorter, empty and padding sequences beside those."""
    cut = [length, 1, length // 2, 0, min(length, 2), length - 1, min(length, 3)]
    if length == 1:  # a decode kernel takes nothing else
        cut = [1]
    uneven = [cut[number % len(cut)] for number in range(sequences)]
    return {"even": Batch([length] * sequences), "uneven": Batch(uneven, range(2, sequences, 9))}


DECODE = Batch([1] * 5, padding=[1, 4])
DRAFTS = Batch([2, 5, 0, 3, 1, 8], padding=[3])
EDGES = Batch([15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129])
ODD_BATCHES = {
    "only-padding": ("No sequence has a slot.", Batch([1, 3], padding=[0, 1], spare=2)),
    "as-many-tokens": ("As many tokens as sequences, but not one each.", Batch([0, 3, 0, 1, 1])),
    "empty-ends": ("The first and last sequences are empty.", Batch([0, 0, 70, 2, 0])),
    "padding-first": ("Long padding comes first and last.", Batch([70, 5, 66], padding=[0, 2])),
    "many-slots": ("Slots past 8 bits, and more sequences than a wave.", Batch([1] * 261, [7])),
    "many-short": ("Dozens of sequences in one chunk.", Batch([3, 2, 1, 0, 4, 2, 7] * 6, [9])),
}
# Engines have kernels of their own for these, so each comes with and without the options.
OWN_PATHS = {
    "equal-drafts": ("Each sequence has as many drafted tokens.", Batch([4] * 3)),
    "equal-lengths": ("Equal lengths, which a kernel may take for a rectangle.", Batch([70] * 2)),
    "large-decode": ("Dozens of sequences decode, and some are padding.", Batch([1] * 66, [5, 65])),
    "long-later": ("A sequence that is long enough to split is not the first.", Batch([3, 520])),
}
# Known mistakes: the slots that a kernel uses in place of the right ones.
WRONG_SLOTS: dict[str, Stage] = {
    "padding writes slot 0": lambda slots: slots.clip(0),
    "padding writes the last slot": lambda slots: np.where(slots < 0, slots.max(), slots),
    "slot 0 is taken for padding": lambda slots: np.where(slots, slots, -1),
    "slots are kept in 8 bits": lambda slots: np.fmod(slots, 256),
    "sequence b uses slot b": lambda slots: np.where(
        slots < 0, -1, np.arange(len(slots)).clip(max=slots.max())
    ),
}
