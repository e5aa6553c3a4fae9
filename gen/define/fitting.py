"""Fits a case to what a formula takes, and to what the generator can afford."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kernelgate.dtypes import F32

from .draws import Draws
from .kinds import Kind, draft, integers
from .operation import Operation
from .reading import read
from .trace import TooLarge

# A unit of work is one element of one step, which takes some 40 ns to give a bound.
EASY_WORK, MOST_WORK = 500_000, 16_000_000
_STORED_WORK, _CASE_WORK = 8, 30_000
_PERIODS = (61, 13, 5, 3)  # primes, so that no likely stride finds the right value by mistake

Sizes = Mapping[str, int]


def fitted(operation: Operation, sizes: Mapping[str, int]) -> dict[str, int]:
    """The nearest sizes that the operation takes."""
    fit = {}
    for axis in operation.axes:
        size, step = sizes[axis], operation.multiples.get(axis, 1)
        allowed = operation.sizes.get(axis) or [-(-size // step) * step]
        fit[axis] = min(allowed, key=lambda one: abs(math.log(one / size)))
    for name in filter(operation.writes_through, operation.inputs):  # a place for each
        one = operation.tensors[name]
        count = math.prod(one.shape({**operation.usual, **fit}))
        if (lacking := count / math.prod(fit.get(axis, 1) for axis in one.over)) > 0.75:
            fit[one.over[0]] = math.ceil(fit[one.over[0]] * lacking * 1.5)
    return fit


@dataclass
class Meter:
    """Reads the formula at each size only once, whatever the type and the values."""

    operation: Operation
    _known: dict[Any, float] = field(default_factory=dict)

    def work(self, kind: Kind, sizes: Sizes, most: float) -> float:
        """Infinite past `most`. Raises FormulaError if the formula refuses the sizes."""
        key = *sizes.values(), *kind.params.items(), *kind.edits, most
        if key not in self._known:
            self._known[key] = self._measure(kind, sizes, most)
        return self._known[key]

    def _measure(self, kind: Kind, sizes: Sizes, most: float) -> float:
        operation = self.operation
        made = draft(operation, "", kind, F32, sizes)
        if (stored := sum(map(math.prod, made.tiles.values()))) > most / _STORED_WORK:
            return math.inf
        known = operation.with_defaults({**made.params, **sizes})
        arguments = {
            name: np.broadcast_to(F32.type(0), shape)
            if operation.tensors[name].is_float
            else integers(operation, name, shape, Draws(0, ""), known)
            for name, shape in made.tiles.items()
        }
        try:
            program = read(operation, {**arguments, **made.params}, most)
        except TooLarge:
            return math.inf
        stored += sum(math.prod(step.shape) for step in program.outputs.values())
        return _CASE_WORK + program.work + _STORED_WORK * stored

    def tiled(self, kind: Kind, sizes: Sizes, most: float = MOST_WORK) -> tuple[Sizes, float]:
        """The largest tiles that keep the work easy, or else the smallest; and that work."""
        for period in _PERIODS:
            stored = {axis: period for axis in self.operation.separable if sizes[axis] > period}
            if (work := self.work(kind, {**sizes, **stored}, most)) <= EASY_WORK:
                break
        return stored, work
