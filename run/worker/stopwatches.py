"""The two figures of `gate bench`: a call after an unrelated kernel, and a call in a chain."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from .arrays import Library, on_gpu
from .events import GRAPH_REPLAY, Action

_MOST_CALLS = 32  # to hide what starting a sample costs
_ENOUGH_SECONDS = {True: 0.0005, False: 0.01}  # so does this much work, in a graph or not
# The unrelated kernel spins for once to twice this, 1 to 2 µs. Its time is then its own and not the
# launcher's; and with one fixed length, a short call's time depends on that length by some 10%.
_SPACER_CYCLES = 2000
_LEAST_SECONDS = 1e-9  # for a call that launches nothing


class Series:
    """Steps that are timed as one."""

    def __init__(self, library: Library, steps: Sequence[Action], capture: bool = True) -> None:
        # Not an attribute: a cycle through `self` would keep the GPU's memory until a collection.
        returned: list[Any] = [None]

        def run() -> None:
            for step in steps:
                returned[0] = step()

        self.method, self.seconds = library.stopwatch(run, capture)
        self._returned = returned

    @property
    def result(self) -> Any:
        """What the last step returned."""
        return self._returned[0]


class Stopwatches:
    """Times calls that differ only in their copy of the weights.

    In a chain, a dependent launch can overlap a call with the one before. The spacer is an ordinary
    launch that releases nobody early, so after it a call overlaps with nothing.
    """

    def __init__(self, library: Library, calls: Sequence[Action], capture: bool = True) -> None:
        once = Series(library, calls[:1], capture)
        self.method, is_graph = once.method, once.method == GRAPH_REPLAY
        wanted = min(_MOST_CALLS, _ENOUGH_SECONDS[is_graph] / max(once.seconds(), _LEAST_SECONDS))
        calls = [*calls] * math.ceil(wanted / len(calls))
        self._count, self._spacers = len(calls), None
        self.series = [Series(library, calls, is_graph)]
        if is_graph:
            spacers = _spacers(library, self._count)
            spaced = [step for pair in zip(spacers, calls, strict=True) for step in pair]
            self.series.append(Series(library, spaced))
            self._spacers = Series(library, spacers)

    def sample(self) -> tuple[float, float]:
        """The seconds of a call after the spacer, and in the chain. Only a graph parts the two."""
        totals = [series.seconds() for series in self.series]
        spaced = totals[-1] - (self._spacers.seconds() if self._spacers else 0)
        return max(spaced / self._count, _LEAST_SECONDS), totals[0] / self._count


def _spacers(library: Library, count: int) -> list[Action]:
    stall = on_gpu(library).stall
    return [partial(stall, _SPACER_CYCLES * (count + n) // count) for n in range(count)]
