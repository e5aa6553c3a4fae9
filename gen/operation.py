"""What an operation's file provides. Each one ends by defining `OPERATION`."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import wraps
from typing import Any

import numpy as np

from kernelgate.case import Signature
from kernelgate.gen.draws import Draws
from kernelgate.rules import Rule
from kernelgate.tiled import Shape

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


@dataclass(frozen=True)
class Expected:
    """What one profile demands of one case."""

    outputs: Arrays  # the reference in the outputs' own types, which must pass the rules
    rules: Sequence[Rule]
    axes: Mapping[str, Sequence[str]]  # a singular noun for each axis of each output
    batch: Mapping[str, int]  # the batch axis of each input and output; inputs without are weights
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
    family: str
    signature: Signature
    expect: Callable[..., Expected]  # takes the same arguments as a Model's `compute`
    drafts: Callable[[], Iterable[Draft]]
    variants: Sequence[Model]
    mistakes: Sequence[Model]
    # Its hazards at one shape. The annotation of its parameter says which geometry it takes.
    at_shape: Callable[[Any], Iterable[Draft]] | None = None

    @property
    def geometry(self) -> Any:
        parameters = inspect.signature(self.at_shape).parameters if self.at_shape else {}
        return next((parameter.annotation for parameter in parameters.values()), None)


def call(function: Callable[..., Any], arguments: Mapping[str, Any], profile: str) -> Any:
    """Call a reference or a model. Overflow and NaN are often the point, so NumPy keeps quiet."""
    named = {"profile": profile} if "profile" in inspect.signature(function).parameters else {}
    with np.errstate(all="ignore"):
        return function(**arguments, **named)
