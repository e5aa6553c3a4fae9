"""An operation's space for `gate hunt`: the fields of its geometry, and `at_shape` at any point."""

import json
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import MISSING, Field, fields, replace
from functools import partial
from typing import Any

import click

from kernelgate.case import Case
from kernelgate.dtypes import TYPES
from kernelgate.errors import GateError
from kernelgate.fileformat import json_digest
from kernelgate.space import Dimension, Offer, Space, Values

from ..build import build_cases
from ..define.derive import Unbounded
from ..define.geometry import converted
from ..define.operation import Draft, Operation
from ..define.space import derived_at_shape, popular_sizes, settings
from .source import labelled

_MOST_CHOICES = 8  # an integer with more values than this is a size
_LIKELY_TILE = 1 << 17  # the most that a draft is taken to store, where it does not say
_SEQUENCE, _TRACED_SEQUENCE = 1500, 10_000  # the time that one takes, in stored values
_EVERY_TYPE = ("dtype", "qtype")  # left out, these stand for each type in turn


def space_of(operation: Operation, origin: Mapping[str, str]) -> Space:
    if not operation.at_shape:
        if operation.is_by_hand:
            raise GateError(f"{operation.place}: {operation.name} has no at_shape to hunt with")
        operation = operation.using(at_shape=partial(derived_at_shape, operation))
    dimensions = [_dimension(operation, field) for field in fields(operation.geometry)]
    return Space(operation.signature, dimensions, partial(_offers, operation), origin)


def _dimension(operation: Operation, field: Field[Any]) -> Dimension:
    """After its click type, a field's annotation may give the values to hunt: a range, or a few."""
    name, (kind, *hints) = field.name, field.type.__metadata__  # type: ignore[union-attr]
    is_usual = field.default is not MISSING and (field.default, name in _EVERY_TYPE) != (None, True)
    usual, tried = [field.default] * is_usual, hints[0] if hints else _tried(operation, field, kind)
    if isinstance(tried, range) and len(tried) > _MOST_CHOICES:
        return Dimension(name, tried, usual, popular_sizes(operation, name)[0])
    spelled = (json.dumps(v) if isinstance(v, Mapping | list) else v for v in (*usual, *tried))
    return Dimension(name, choices=list(dict.fromkeys(spelled)) or [None])


def _tried(operation: Operation, field: Field[Any], kind: Any) -> Sequence[Any]:
    name = field.name
    if name == "dtype" and all(one.dtype in TYPES for one in operation.tensors.values()):
        return kind.choices[:1]
    if isinstance(kind, click.Choice):
        return kind.choices
    if kind is click.BOOL:
        return False, True
    if isinstance(kind, click.IntRange):
        step = operation.multiples.get(name, 1)
        least = -(-(1 if kind.min is None else int(kind.min)) // step) * step
        return operation.sizes.get(name) or range(least, int(kind.max or 1 << 20) + 1, step)
    others = () if operation.is_by_hand else settings(operation).values()
    return [other.params[name] for other in others if name in other.params]


def _offers(operation: Operation, values: Values) -> Iterator[Offer]:
    assert operation.at_shape
    kinds = operation.geometry.__dataclass_fields__
    given = {
        name: converted(name, v, kinds[name].type.__metadata__[0]) if isinstance(v, str) else v
        for name, v in values.items()
    }
    with suppress(GateError):
        geometry, seen, flops = operation.geometry(**given), Counter[str](), 0
        volume = math.prod(v for n, v in given.items() if type(v) is int and not kinds[n].kw_only)
        for draft in operation.at_shape(geometry):
            seen[kind := _kind_of(draft, values)] += 1
            elements = _count(draft.repeated) or 2 * volume
            stored = 2 * _count(draft.tiles) or min(elements, _LIKELY_TILE)
            yield Offer(
                kind + f" no. {seen[kind]}" * (seen[kind] > 1),
                max(stored, getattr(geometry, "work", 0), _looping(operation, draft)),
                elements,
                flops := max(flops, draft.flops or 0),
                partial(_build, operation, draft, [values, seen[kind]]),
            )


def _looping(operation: Operation, draft: Draft) -> int:
    """A reference takes a ragged batch one sequence at a time."""
    ragged = (n for n in draft.repeated if operation.tensors[n].role == "offsets")
    sequences = max((draft.repeated[name][0] for name in ragged), default=0)
    return sequences * (_TRACED_SEQUENCE if operation.finds_cases else _SEQUENCE)


def _count(shapes: Mapping[str, Sequence[int | None]]) -> int:
    return sum(math.prod(size or 1 for size in shape) for shape in shapes.values())


def _kind_of(draft: Draft, values: Values) -> str:
    """The middle of its id, without the parts that only spell an option."""
    *parts, last = draft.id.split("/")[1:-1] or ["model"]
    options = {value for value in values.values() if isinstance(value, str)}
    return "/".join([*(part for part in parts if options.isdisjoint(part.split("-"))), last])


def _build(
    operation: Operation, draft: Draft, point: object, seed: int, profile: str | None
) -> Case | None:
    """An id need not spell every option, so its label is a digest of them."""
    (draft,) = labelled([draft], f"hunt-{json_digest([draft.id, point, seed])[:8]}")
    profiles = draft.profiles or operation.profiles
    if profile:  # the first one decides how mild the inputs must be
        draft = replace(draft, profiles=list(dict.fromkeys([profiles[0], profile])))
    if profile in (None, *profiles):
        with suppress(Unbounded):
            cases = build_cases(operation, replace(draft, flops=None, moved=None), seed)
            return next((case for case in cases if profile in (None, *case.rules)), None)
    return None
