"""Records a NumPy formula as a list of primitive steps, by running it on arrays without values.

The steps are then given bounds (primitives.py), or run as a kernel would run them (replay.py).
Integers and truths that do not depend on a floating tensor stay known, so a formula may branch
and loop on indices and offsets.
"""

import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np

from kernelgate.tiled import Shape

_OURS = (str(Path(__file__).parent), str(Path(np.__file__).parent))
_STEP_COST = 5000  # Python's time for a step, in elements
_MOST_STEPS = 2000  # where the work is limited: a loop over a long axis would take minutes


class Refused(Exception):
    """The formula does something that has no error model. The message says what."""


class TooLarge(Exception):
    """The formula would cost more than it was allowed."""


@dataclass(frozen=True)
class Place:
    file: str
    line: int
    instruction: int  # tells the steps of one line apart

    def __str__(self) -> str:
        return f"{self.file}, line {self.line}"


@dataclass(eq=False)
class Step:
    op: str  # sums and peaks are along the last axis, and keep it
    args: tuple["Step", ...]
    shape: Shape
    place: Place
    detail: Any = None  # an input's name, a constant's value, a move's function, a Mark
    is_truth: bool = False
    is_inner: bool = False  # part of one function, so no kernel holds it in 16 bits
    is_data: bool = False  # it depends on a floating input

    @property
    def known(self) -> np.ndarray | None:
        return self.detail if self.op == "constant" and self.detail.dtype.kind in "biu" else None

    @property
    def kind(self) -> str:
        """Its op, but a square and the division of a mean have names of their own."""
        if self.op == "multiply" and self.args[0] is self.args[1]:
            return "square"
        return "mean" if self.op == "divide" and self.detail else self.op

    @property
    def origin(self) -> "Step":
        """The step that computed its values, before any move or mark."""
        return self.args[0].origin if self.op in ("move", "may_round") else self

    def follows(self, op: str, reach: int = 6) -> bool:
        """Whether such a step went into it shortly before."""
        before = (argument.origin for argument in self.args if reach)
        return any(one.op == op or one.follows(op, reach - 1) for one in before)


@dataclass(frozen=True)
class Mark:
    profiles: Sequence[str]  # none stands for all
    scaled: bool


@dataclass
class Program:
    formula: Callable[..., Any]
    most_work: float
    steps: list[Step] = field(default_factory=list)
    outputs: dict[str, Step] = field(default_factory=dict)
    named: dict[str, Step] = field(default_factory=dict)  # by the formula's local variables
    work: int = 0
    frame: FrameType | None = None
    folding: dict[Step, Any] = field(default_factory=dict)  # see `read_for_bounds`
    integers: dict[str, np.ndarray] = field(default_factory=dict)  # the inputs of such types
    sentinels: set[tuple[str, int]] = field(default_factory=set)  # values that they are tested for

    def spend(self, elements: int) -> None:
        self.work += elements + _STEP_COST
        if self.work > self.most_work or (
            len(self.steps) > _MOST_STEPS and self.most_work < math.inf
        ):
            raise TooLarge

    def place(self) -> Place:
        """The innermost line that is neither NumPy's nor ours."""
        self.frame = self.frame or next(
            (frame for frame in _callers() if frame.f_code is self.formula.__code__), None
        )
        theirs = next(f for f in _callers() if not f.f_code.co_filename.startswith(_OURS))
        return Place(theirs.f_code.co_filename, theirs.f_lineno, theirs.f_lasti)

    def keep_needed(self) -> None:
        needed = set(self.outputs.values())
        for step in reversed(self.steps):
            if step in needed:
                needed.update(step.args)
        self.steps = [step for step in self.steps if step in needed or step.op == "input"]

    def users(self) -> Mapping[Step, list[Step]]:
        found: dict[Step, list[Step]] = {step: [] for step in self.steps}
        for step in self.steps:
            for argument in step.args:
                found[argument].append(step)
        return found

    def evaluate(self, compute: Callable[[Step, list[Any]], Any]) -> dict[str, Any]:
        """Each output, given what computes a step from its arguments' values."""
        users, kept = self.users(), set(self.outputs.values())
        values: dict[Step, Any] = {}
        with np.errstate(all="ignore"):
            for step in self.steps:
                values[step] = compute(step, [values[argument] for argument in step.args])
                for argument in set(step.args) - kept:
                    if users[argument][-1] is step:
                        del values[argument]
        return {name: values[step] for name, step in self.outputs.items()}


RECORDING: ContextVar[Program] = ContextVar("the formula that is being traced")


def _callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame:
        yield frame
        frame = frame.f_back


def record(op: str, args: Sequence[Step], shape: Shape, detail: Any = None, **flags: bool) -> Step:
    program = RECORDING.get()
    program.spend(math.prod(shape))
    flags.setdefault("is_data", any(argument.is_data for argument in args))
    program.steps.append(step := Step(op, tuple(args), shape, program.place(), detail, **flags))
    return step
