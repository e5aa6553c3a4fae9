"""`untimed`: the steps of a kernel's function that `gate bench` leaves out."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

Result = TypeVar("Result")


def untimed(step: Callable[[], Result]) -> Result:
    """Call `step`, which only moves tensors between the contract's layout or type and the kernel's.

    `gate bench` calls it once before the timing, and gives its result to every timed call. The
    function must therefore take the same such steps, in the same order, in each call.
    """
    return _running[-1].result_of(step) if _running else step()


class UntimedSteps:
    """Keeps the results of the first call's untimed steps, for the calls that follow."""

    def __init__(self) -> None:
        self.results: list[Any] = []
        self._kept: Iterator[Any] = iter(())

    def call(self, function: Callable[[], Any]) -> Any:
        self._kept = iter(tuple(self.results))
        _running.append(self)
        try:
            return function()
        finally:
            _running.pop()

    def result_of(self, step: Callable[[], Any]) -> Any:
        for result in self._kept:
            return result
        _running.pop()  # a step within this one is part of it
        try:
            self.results.append(step())
        finally:
            _running.append(self)
        return self.results[-1]


_running: list[UntimedSteps] = []
