"""A kernel's wrong outputs on one case, and how well a guess predicts them."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from kernelgate.case import Case
from kernelgate.dtypes import F64, cast, type_of, ulp
from kernelgate.tiled import Shape, Tiled

from ..define.operation import Arrays, Model, Operation, Stage, call
from ..define.reading import read
from ..define.replay import replay
from ..define.trace import Place, Program, Step
from .resemblance import Fit, fit
from .trials import findings, in_profile, judged_by, tiles_of

_CALL_WORK, _STEP_WORK = 4000, 200  # in elements, as in diagnose.py
_SAMPLE = 2048
CARRIERS = ("move", "gather", "may_round", "mark", "either")
_CONSTANTS = {math.log(2): "ln 2", math.log2(math.e): "log2(e)"}  # lost beside an exp2
_FACTORS = sorted(
    {2.0**power for power in range(-30, 31)}
    | {1 + sign * 2.0**-power for power in range(2, 11) for sign in (1, -1)}
    | {1.5}
)


Edit = Callable[["Suspect"], Mapping[str, Any]]  # new values by name, for any case


@dataclass(frozen=True)
class Guess:
    """One change to the operation."""

    words: str
    arguments: Edit | None = None
    outputs: Edit | None = None
    # For all the steps of one place in the formula: from the usual value and the step's arguments.
    step: tuple[Step, Stage] | None = None
    pads: bool = False  # that function also gets its terms as they would be for inputs of 0


@dataclass
class Budget:
    work: int


def spelled(value: object) -> str:
    if not isinstance(value, float):
        return str(value)
    if value in _CONSTANTS:
        return _CONSTANTS[value]
    if 0 < abs(value) < 1e-3:
        return np.format_float_scientific(value, 5, trim="-", exp_digits=1)
    return f"{value:.7g}"


class Suspect:
    def __init__(
        self, operation: Operation, profile: str, case: Case, got: Arrays, budget: Budget
    ) -> None:
        self.operation, self._profile, self.case, self.got = operation, profile, case, got
        self._budget, self.rules = budget, judged_by(case.rules[profile], got)
        operands: dict[str, Any] = operation.operands(case.tiles, case.params)
        self._repeated = {n: a.shape for n, a in operands.items() if isinstance(a, Tiled)}
        self.arguments = {n: getattr(a, "tile", a) for n, a in operands.items()} | {**case.params}
        self.wrong = {  # of each output that fails
            one.output: np.ones(got[one.output].shape, bool) if one.wrong is None else one.wrong
            for one in findings(self.rules, got)
            if not one.passed
        }
        self.size = sum(map(np.size, (*self.arguments.values(), *got.values())))

    def __getitem__(self, name: str) -> Any:
        """An argument, or else its default."""
        return self.operation.with_defaults(self.arguments)[name]

    def shape(self, name: str) -> Shape:
        """At its full size. Arguments and outputs hold one tile of that."""
        return (self.case.tiles.get(name) or self.case.outputs[name]).shape

    @cached_property
    def _program(self) -> Program | None:
        return None if self.operation.is_by_hand else read(self.operation, self.arguments)

    @cached_property
    def _model(self) -> Model:
        return in_profile(self.operation.variants, self._profile)[0]

    @cached_property
    def values(self) -> dict[Step, np.ndarray]:
        found: dict[Step, np.ndarray] = {}
        if self._program:
            replay(self._program, self.arguments, lambda step, _, v: found.setdefault(step, v))
        return found

    @cached_property
    def _blank(self) -> dict[Step, np.ndarray]:
        """What a masked lane computes: its inputs are 0, but it shares the sums and peaks."""
        found: dict[Step, np.ndarray] = {}

        def blank(step: Step, _: object, value: np.ndarray) -> np.ndarray:
            value = np.zeros_like(value) if step.op == "input" else value
            return found.setdefault(step, self.values[step] if step.op in ("sum", "max") else value)

        assert self._program
        replay(self._program, self.arguments, blank)
        return found

    @cached_property
    def steps(self) -> list[Step]:
        """For each place in the formula that computes, its largest step."""
        places: dict[object, Step] = {}
        for step in self.values:
            is_real = step.op != "constant" or (step.known is None and not step.is_inner)
            if is_real and step.op not in CARRIERS:
                old = places.setdefault(_key(step), step)
                places[_key(step)] = max(old, step, key=lambda one: self.values[one].size)
        return list(places.values())

    @cached_property
    def names(self) -> dict[tuple[Place, str], str]:
        """The formula's variables, by the places that compute them."""
        found = {}
        named = self._program.outputs | self._program.named if self._program else {}
        for name, step in named.items():
            while step.op in ("move", "may_round", "mark") and len(step.args[0].shape):
                step = step.args[0]
            found[step.place, step.op] = name
        return found

    def longest(self, step: Step) -> int:
        return max(one.args[0].shape[-1] for one in self.values if _key(one) == _key(step))

    @cached_property
    def right(self) -> Arrays:
        return self._computed(Guess(""))

    def _computed(self, guess: Guess) -> Arrays:
        """Not yet rounded."""
        given, program = dict(self.arguments), self._program
        if guess.outputs:
            new = guess.outputs(self)
            return self.right | {n: np.broadcast_to(new[n], self.right[n].shape) for n in new}
        is_reshaped = False  # the formula may branch on anything but floating tensors
        for name, value in guess.arguments(self).items() if guess.arguments else ():
            is_array = isinstance(old := self[name], np.ndarray) and value is not None
            given[name] = np.asarray(value).astype(old.dtype) if is_array else value
            is_reshaped |= not (is_array and type_of(old.dtype).is_float)
        if program and is_reshaped:
            self._budget.work -= 10 * _STEP_WORK * len(program.steps)
            program = read(self.operation, given, 4 * program.work)
        if not program:
            self._budget.work -= 2 * _CALL_WORK + 2 * self.size
            copies = {n: v.copy() if isinstance(v, np.ndarray) else v for n, v in given.items()}
            for name, shape in self._repeated.items():
                copies[name] = None if copies[name] is None else Tiled(copies[name], shape)
            return tiles_of(call(self._model.compute, copies, self._profile), self.case, self.got)

        def in_step(step: Step, args: list[np.ndarray], value: np.ndarray) -> Any:
            is_it = guess.step and _key(step) == _key(guess.step[0]) and value.size
            if not (guess.step and is_it):
                return value
            return guess.step[1](value, *args, *([self._blank[step.args[0]]] if guess.pads else []))

        self._budget.work -= sum(_STEP_WORK + v.size // 16 for v in self.values.values())
        return tiles_of(replay(program, given, in_step), self.case, self.got)

    def outputs(self, guess: Guess) -> Arrays | None:
        """None where it makes no sense, and once the budget is spent."""
        if self._budget.work < 0:
            return None
        self._budget.work -= _CALL_WORK
        try:
            outputs = self._computed(guess)
            return {name: outputs[name].reshape(got.shape) for name, got in self.got.items()}
        except Exception:  # such as an index out of range, or an option that the shapes need
            return None

    @cached_property
    def _sample(self) -> dict[str, np.ndarray]:
        places = {name: np.flatnonzero(mask) for name, mask in self.wrong.items()}
        return {name: flat[:: 1 + flat.size // _SAMPLE] for name, flat in places.items()}

    def _at_fault(self, outputs: Arrays) -> np.ndarray:
        return np.concatenate([outputs[n].take(at).astype(F64) for n, at in self._sample.items()])

    @cached_property
    def _noise(self) -> np.ndarray:
        steps = {
            name: ulp(got.astype(F64), got.dtype) if type_of(got.dtype).is_float else 0 * got + 0.5
            for name, got in self.got.items()
        }
        return np.nan_to_num(self._at_fault(steps), nan=1, posinf=1)

    def loss(self, outputs: Arrays | None) -> float:
        """The mean number of octaves by which the wrong elements are missed, above one ulp."""
        if outputs is None:
            return np.inf
        got, guess = self._at_fault(self.got), self._at_fault(outputs)
        is_same = (got == guess) | np.isnan(got) & np.isnan(guess)
        octaves = np.nan_to_num(np.log2(1 + np.abs(got - guess) / self._noise), nan=40, posinf=40)
        return float(np.mean(np.minimum(octaves, 40) * ~is_same))

    @cached_property
    def error(self) -> float:
        return self.loss(self.right)

    def is_promising(self, outputs: Arrays | None) -> bool:
        return self.loss(outputs) < max(self.error - 1.5, self.error / 2)

    def fit(self, outputs: Arrays, is_local: bool) -> Fit:
        """A local guess holds only in the rows, columns and heads that have wrong elements."""
        self._budget.work -= 2 * _CALL_WORK + 2 * sum(map(np.size, self.got.values()))
        if is_local:
            outputs = {n: np.where(self._box(n), outputs[n], self.right[n]) for n in outputs}
        return fit(self.rules, self.got, self._stored(outputs))

    def are_close(self, a: Arrays, b: Arrays) -> bool:
        return fit(self.rules, self._stored(a), self._stored(b)).close

    def _stored(self, outputs: Arrays) -> Arrays:
        return {name: cast(outputs[name], got.dtype) for name, got in self.got.items()}

    def _box(self, name: str) -> np.ndarray:
        box = np.full(self.got[name].shape, name in self.wrong)
        for axis in range(box.ndim * (name in self.wrong)):
            others = tuple(other for other in range(box.ndim) if other != axis)
            box &= self.wrong[name].any(others, keepdims=True)
        return box

    def is_unwritten(self, name: str) -> bool:
        """Whether it is a state whose wrong elements mostly hold what they held before."""
        if np.shape(old := self.arguments.get(name, 0)) != self.got[name].shape:
            return False
        return bool((self.got[name] == old)[self.wrong[name]].mean() > 0.5)

    def source(self, name: str, axis: int) -> int:
        """The place along an axis whose right values are nearest to the first wrong ones."""
        got, right, wrong = (
            np.moveaxis(a[name], axis, 0) for a in (self.got, self.right, self.wrong)
        )
        first = int(np.argmax(wrong.reshape(len(wrong), -1).any(axis=1)))
        gaps = np.abs(right.astype(F64) - got[first].astype(F64)) * wrong[first]
        return int(np.argmin(np.nan_to_num(gaps).reshape(len(wrong), -1).sum(axis=1)))

    def search(self, guess_with: Callable[[float], Guess], usual: float) -> float | None:
        """The number that fits best, of any magnitude."""

        def loss(factor: float) -> float:
            return self.loss(self.outputs(guess_with(usual * factor)))

        place = int(np.argmin([loss(factor) for factor in _FACTORS]))
        low, high = _FACTORS[max(place - 1, 0)], _FACTORS[min(place + 1, len(_FACTORS) - 1)]
        for _ in range(8):
            grid = np.linspace(low, high, 7)
            place = 1 + int(np.argmin([loss(float(factor)) for factor in grid[1:-1]]))
            low, high = grid[place - 1], grid[place + 1]
        best = float(usual * (low + high) / 2)
        return best if self.is_promising(self.outputs(guess_with(best))) else None

    def descend(self, guess_with: Callable[[float], Guess], neutral: float) -> float | None:
        """The same by secants, from the number that changes nothing. Most guesses end at once."""
        got, old = self._at_fault(self.got), self._at_fault(self.right)
        before, number = neutral, neutral + 2.0**-7
        for _ in range(8):
            if (outputs := self.outputs(guess_with(number))) is None:
                return None
            new = self._at_fault(outputs)
            steps = (got - new) / (new - old) * (number - before)
            if not (steps := steps[np.isfinite(steps)]).size:
                break
            low, step, high = np.quantile(steps, [0.25, 0.5, 0.75])
            if before == neutral and high - low > 2 * abs(number + step - neutral):
                return None  # the elements do not agree on a direction
            if abs(step) < 1e-4 * abs(number - neutral):
                break
            before, old, number = number, new, float(number + step)
        return number if self.is_promising(self.outputs(guess_with(number))) else None

    def roundest(self, guess_with: Callable[[float], Guess], best: float) -> Iterator[Guess]:
        """With one digit, then two, and so on. The cases decide how many are needed."""
        known = (number for number in _CONSTANTS if abs(best / number - 1) < 0.01)
        rounded = (float(f"{best:.{digits}g}") for digits in range(1, 7))
        return map(guess_with, dict.fromkeys([*known, *rounded]))


def _key(step: Step) -> tuple[object, ...]:
    return step.place, step.op, step.detail if step.op == "input" else None
