"""The two figures of `gate bench`: a call after an unrelated kernel, and a call in a chain."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from .arrays import Library, on_gpu
from .events import GRAPH_REPLAY, Action

_MOST_CALLS = 32  # to hide what starting a sample costs
_ENOUGH_SECONDS = {True: 0.0005, False: 0.01}  # so does this much work, in a graph or not
# The unrelated kernel spins for once to twice this, 1 to 2 µs. Its time is then its own and not the
# launcher's; and with one fixed length, a short call's time depends on that length by some 10%.
_SPACER_CYCLES = 2000
_MOST_SECONDS = 0.25  # of a series; a call slow enough to reach it gains nothing from the cache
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

    def __init__(
        self,
        library: Library,
        calls: Sequence[Action],
        capture: bool = True,
        restart_deadline: Callable[[], None] = lambda: None,
    ) -> None:
        def made(steps: Sequence[Action], capture: bool) -> Series:
            restart_deadline()
            return Series(library, steps, capture)

        once = made(calls[:1], capture)
        self.method, is_graph = once.method, once.method == GRAPH_REPLAY
        restart_deadline()
        seconds = max(once.seconds(), _LEAST_SECONDS)
        self.copies = min(len(calls), math.ceil(_MOST_SECONDS / seconds))
        wanted = min(_MOST_CALLS, _ENOUGH_SECONDS[is_graph] / seconds)
        calls = [*calls[: self.copies]] * math.ceil(wanted / self.copies)
        self._count, self._spacers = len(calls), None
        self.series = [made(calls, is_graph)]
        if is_graph:
            spacers = _spacers(library, self._count)
            spaced = [step for pair in zip(spacers, calls, strict=True) for step in pair]
            self.series.append(made(spaced, True))
            self._spacers = made(spacers, True)

    def sample(self, restart_deadline: Callable[[], None] = lambda: None) -> tuple[float, float]:
        """The seconds of a call after the spacer, and in the chain. Only a graph parts the two."""
        totals = []
        for series in self.series:
            restart_deadline()
            totals.append(series.seconds())
        spaced = totals[-1] - (self._spacers.seconds() if self._spacers else 0)
        return max(spaced / self._count, _LEAST_SECONDS), totals[0] / self._count


def _spacers(library: Library, count: int) -> list[Action]:
    stall = on_gpu(library).stall
    return [partial(stall, _SPACER_CYCLES * (count + n) // count) for n in range(count)]
