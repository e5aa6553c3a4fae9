"""A call inside a transformers model, and the ways in which it may be read as an operation.

Each tap gives sightings: how hard the call is for a kernel, and a function that copies out its
hardest part. That runs only for the hardest call so far, so a model's run needs little memory.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from kernelgate.host import on_host
from kernelgate.tiled import Shape

from ..define.operation import Arrays
from ..registry import operations
from .source import notable_first

_MASSIVE = "Real activations, of the layer and tokens whose largest value stands out most."


@dataclass(frozen=True, eq=False)
class Call:
    name: str  # of the function, or of the module's class
    module: Any
    args: Sequence[Any]
    named: Mapping[str, Any]
    result: Any
    positions: range
    config: Any
    products: Sequence[Sequence[Any]]  # x and w, of the module and its children so far


@dataclass(frozen=True)
class Reading:
    op: str
    inputs: Arrays
    params: Mapping[str, Any]
    outputs: Arrays  # the model's own, which must pass
    repeated: Mapping[str, Shape] = field(default_factory=dict)
    # The same in another operation's form, with what turns its results into these outputs, if any.
    others: Sequence[tuple["Reading", Callable[[Arrays], Arrays] | None]] = ()
    lacks: str = ""  # the part of the call that it does not test


@dataclass(frozen=True)
class Sighting:
    op: str
    hardness: float
    read: Callable[[], Iterable[Reading]]
    hazard: str = _MASSIVE
    variety: str = ""  # sets apart calls at one site that do different things


Tap = Callable[[Call], Iterable[Sighting]]


def reading(op: str, given: Mapping[str, Any], outputs: Mapping[str, Any], **more: Any) -> Reading:
    """An option that is None or at its default is left out."""
    operation = operations()[op]
    inputs = {n: on_host(given[n]).copy() for n in operation.inputs if given.get(n) is not None}
    signature = operation.signature
    defaults = {n: v for n, v in signature.options.items() if n not in signature.params}
    params = {
        name: value
        for name, value in given.items()
        if name not in operation.tensors and value is not None and value != defaults.get(name)
    }
    return Reading(op, inputs, params, {n: on_host(v).copy() for n, v in outputs.items()}, **more)


def rows_of(tensor: Any) -> Any:
    return tensor.reshape(-1, tensor.shape[-1])


def standing_out(rows: Any) -> Any:
    """Each row's peak, over its mean size."""
    sizes = rows.float().abs().nan_to_num(0, 0)
    return sizes.amax(-1) / sizes.mean(-1).clamp(min=1e-30)


def hardest(*scores: Any, most: int = 13) -> Any:
    """The places that score highest, the ends, and others spread evenly."""
    return torch.tensor(np.sort(notable_first([on_host(s.float()) for s in scores])[:most]))


def massive(
    op: str, rows: Any, read: Callable[[Any], Iterable[Reading]], variety: str = ""
) -> Sighting:
    scores, peaks = standing_out(rows), rows.abs().amax(-1).float()
    variety += f" {rows.shape[1]}"
    return Sighting(
        op, float(scores.max()), lambda: read(hardest(scores, peaks, -peaks)), variety=variety
    )


def by_rows(
    inputs: Mapping[str, Any],
    outputs: Mapping[str, Any],
    *forms: tuple[str, Mapping[str, Any]],
    variety: str = "",
) -> Sighting:
    """For tensors whose rows go together. A form is an operation, with its other arguments."""
    tensors = {name: rows_of(tensor) for name, tensor in {**inputs, **outputs}.items()}
    whole = {name: tuple(tensor.shape) for name, tensor in tensors.items()}

    def read(rows: Any) -> Iterator[Reading]:
        given, results = ({n: tensors[n][rows] for n in names} for names in (inputs, outputs))
        return (reading(op, {**given, **own}, results, repeated=whole) for op, own in forms)

    return massive(forms[0][0], next(iter(tensors.values())), read, variety)
