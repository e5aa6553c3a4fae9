"""What an operation is: a formula over declared tensors, and whatever it has of its own."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, wraps
from typing import Any

import numpy as np

from kernelgate.case import Signature
from kernelgate.roles import Role
from kernelgate.rules import Rule
from kernelgate.tiled import Shape

from .axes import Axes, Tensor, roles_of
from .draws import Draws

Arrays = dict[str, np.ndarray]
Stage = Callable[..., Any]  # one step of a reference, which a model may replace
Stages = dict[str, Any]  # replacements for a reference's stages or a case's parameters, by name


@dataclass(frozen=True)
class Draft:
    """A case before its tensors exist: listing drafts is cheap, building them is not."""

    id: str
    hazard: str  # the fault that it hunts, in a sentence
    inputs: Callable[[Draws], Arrays]
    params: Mapping[str, Any] = field(default_factory=dict)
    repeated: Mapping[str, Shape] = field(default_factory=dict)  # full shapes of tiled tensors
    profiles: Sequence[str] | None = None  # by default, all of the operation's
    flops: int | None = None  # marks a model-sized case, which `gate bench` times
    moved: int | None = None  # the bytes that such a case must move, if not all of its tensors


@dataclass(frozen=True)
class Expected:
    """What one profile demands of one case."""

    outputs: Arrays  # the reference in the outputs' own types, which must pass the rules
    rules: Sequence[Rule]
    notes: Sequence[str] = ()


@dataclass(frozen=True)
class Model:
    """A kernel written over the reference's stages: a correct variant or a known mistake.

    `compute` takes a case's inputs and parameters, and `profile` if it names that. It returns the
    output (a dict for several), rounded or not, or raises Unsupported where it does not apply.
    """

    name: str  # for a mistake, it completes "looks like: ..."
    compute: Callable[..., Any]
    profiles: Sequence[str] | None = None  # by default, all of the operation's


def varied(reference: Callable[..., Any], name: str, /, *profiles: str, **changes: Any) -> Model:
    """The reference with some of its stages, or of the case's parameters, replaced."""

    @wraps(reference)
    def compute(**case: Any) -> Any:
        return reference(**case | changes)

    return Model(name, compute, profiles or None)


def models(
    reference: Callable[..., Any], table: Mapping[str, Stages], *profiles: str
) -> list[Model]:
    return [varied(reference, name, *profiles, **changes) for name, changes in table.items()]


@dataclass(frozen=True)
class Operation:
    """Made by `operation`. Each part that is left out follows from the formula."""

    formula: Callable[..., Any]
    tensors: Mapping[str, Tensor]
    name: str
    family: str  # its file
    revision: int = 1  # rises when its meaning changes
    profiles: Sequence[str] = ("f32", "half")
    batch: str | None = None  # the axis of independent rows, if not the outputs' first; "" for none
    # Rules that are derived by hand, from a case's inputs and parameters, and `profile` if named.
    expect: Callable[..., Expected] | None = None
    cases: Callable[[], Iterable[Draft]] | None = None
    # Its hazards at one shape. The annotation of its parameter says which geometry it takes.
    at_shape: Callable[[Any], Iterable[Draft]] | None = None
    variants: Sequence[Model] = ()
    mistakes: Sequence[Model] = ()

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        return self.formula(*arguments, **named)

    def using(self, **parts: Any) -> "Operation":
        """The operation, with these fields of its own."""
        return replace(self, **parts)

    @cached_property
    def signature(self) -> Signature:
        arguments = inspect.signature(self.expect or self.formula).parameters
        defaults = {name: one.default for name, one in arguments.items() if name != "profile"}
        needed = [name for name in defaults if defaults[name] is inspect.Parameter.empty]
        outputs = [n for n, t in self.tensors.items() if n not in defaults or t.role == "state"]
        return Signature(
            self.name,
            self.revision,
            inputs=[name for name in needed if name in self.tensors],
            params=[name for name in needed if name not in self.tensors],
            options={name: default for name, default in defaults.items() if name not in needed},
            outputs=outputs,
            profiles=list(self.profiles),
            optional_outputs=[name for name in outputs if self.tensors[name].optional],
        )

    def roles(self, params: Mapping[str, Any]) -> dict[str, Role]:
        params = {**self.signature.options, **params}
        return roles_of(self.tensors, self.signature.outputs, params, self.batch)

    def drafts(self) -> Iterable[Draft]:
        assert self.cases
        return self.cases()

    def expected(self, arguments: Mapping[str, Any], profile: str) -> Expected:
        assert self.expect
        return call(self.expect, arguments, profile)

    @property
    def geometry(self) -> Any:
        parameters = inspect.signature(self.at_shape).parameters if self.at_shape else {}
        return next((parameter.annotation for parameter in parameters.values()), None)


def operation(**tensors: Axes | Tensor) -> Callable[[Callable[..., Any]], Operation]:
    """Make a NumPy formula an operation, given the axes of each of its tensors.

    Names that are no argument are outputs. Their first axis is the batch, and inputs without it
    are weights.
    """
    declared = {name: t if isinstance(t, Tensor) else Tensor(t) for name, t in tensors.items()}
    return lambda formula: Operation(formula, declared, formula.__name__, formula.__name__)


def call(function: Callable[..., Any], arguments: Mapping[str, Any], profile: str) -> Any:
    """Call a reference or a model. Overflow and NaN are often the point, so NumPy keeps quiet."""
    named = {"profile": profile} if "profile" in inspect.signature(function).parameters else {}
    with np.errstate(all="ignore"):
        return function(**arguments, **named)
