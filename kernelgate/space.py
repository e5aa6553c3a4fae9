"""An operation's space of cases, as the generator offers it to a hunt."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kernelgate.case import Case, Signature

Values = Mapping[str, Any]  # of each dimension, as --shape spells them. None leaves one out


@dataclass(frozen=True)
class Dimension:
    """A size, or else an option with a few choices."""

    name: str
    sizes: range | None = None
    choices: Sequence[Any] = ()  # of a size: its default, if it has one. The usual one is first
    popular: Sequence[int] = ()  # the sizes that models give it


@dataclass(frozen=True)
class Offer:
    """One kind of values at some shape, before its tensors exist. The counts are estimates."""

    kind: str
    stored: int  # values that the reference computes
    elements: int  # of all tensors, at full size
    flops: int
    # From a seed, and a profile that must judge the case. With None, each that can does.
    build: Callable[[int, str | None], Case | None]


@dataclass(frozen=True)
class Space:
    signature: Signature
    dimensions: Sequence[Dimension]
    offers: Callable[[Values], Iterator[Offer]]  # none at a shape that the operation refuses
    origin: Mapping[str, str]  # for the files that hold its cases
    formulas_sha256: str = ""  # of a user's files, whose edits change no revision
