"""`untimed`: the steps of a kernel's function that `gate bench` leaves out."""

import gc
from collections.abc import Callable, Collection
from types import FunctionType
from typing import Any, TypeVar

Result = TypeVar("Result")


def untimed(step: Callable[[], Result]) -> Result:
    """Call `step`, which only brings inputs into the kernel's own layout or type, or state back.

    `gate bench` calls it once before the timing, and gives its result to every timed call. The
    function must therefore take the same such steps, in the same order, in each call.
    """
    return _running[-1].result_of(step) if _running else step()


class UntimedSteps:
    """Keeps the results of the first call's untimed steps, for the calls that follow.

    weights: the arrays of every copy. A step that names one has a result for each copy.
    """

    def __init__(self, weights: Collection[object]) -> None:
        self._weights = {id(array): array for array in weights}
        self._results: dict[tuple[int, frozenset[int]], Any] = {}
        self._place = 0

    @property
    def are_taken(self) -> bool:
        return bool(self._results)

    @property
    def read_weights(self) -> bool:
        return any(weights for _, weights in self._results)

    def call(self, function: Callable[[], Any]) -> Any:
        self._place = 0
        _running.append(self)
        try:
            return function()
        finally:
            _running.pop()

    def result_of(self, step: Callable[[], Any]) -> Any:
        self._place += 1
        key = self._place, frozenset(_reached(step) & self._weights.keys())
        if key not in self._results:
            _running.pop()  # a step within this one is part of it
            try:
                self._results[key] = step()
            finally:
                _running.append(self)
        return self._results[key]


def _reached(step: object) -> set[int]:
    """The ids of what a closure, a bound method or a partial holds."""
    held = gc.get_referents(step)
    if isinstance(step, FunctionType):
        held = [*(step.__closure__ or ()), step.__defaults__]
    return set(map(id, [*held, *gc.get_referents(*held)]))


_running: list[UntimedSteps] = []
