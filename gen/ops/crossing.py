"""Crosses an operation's options with its paths and its kinds of values.

A real fault sits on one path, with one type and option, and shows for one kind of values. In these
geometries, an option that is None stands for each of its choices.
"""

import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from itertools import product
from typing import Annotated, Any, ClassVar, Protocol, TypeVar

import click

from kernelgate.errors import GateError

from ..define.operation import Draft

HalfType = Annotated[str | None, click.Choice(["f16", "bf16"], case_sensitive=False)]
Switch = Annotated[bool | None, click.BOOL]
Choices = Mapping[str, Iterable[Any]]
BOTH = (False, True)
_USUAL = ("plain", "none")  # choices that an id leaves out


class Geometry(Protocol):
    __dataclass_fields__: ClassVar[dict[str, Any]]

    @property
    def dtype(self) -> str | None: ...

    def choices(self) -> tuple[Choices, Choices]:
        """The options that meet every kind of values, and those that take turns among the kinds."""


G = TypeVar("G", bound=Geometry)


def settled(geometry: G, choices: Choices) -> list[G]:
    """With each combination of the open choices that fits the sizes."""
    open_ones = {key: values for key, values in choices.items() if getattr(geometry, key) is None}
    found = []
    for values in product(*open_ones.values()):
        with suppress(GateError):
            found.append(replace(geometry, **dict(zip(open_ones, values, strict=True))))
    return list(dict.fromkeys(found))


def crossed(geometry: G, kinds: Iterable[str], turn: int = 0) -> Iterator[tuple[G, str]]:
    main, minor = geometry.choices()
    for place, one in enumerate(settled(geometry, main), turn):
        each = settled(one, minor)
        for number, kind in enumerate(kinds if each else (), place):
            yield each[number % len(each)], kind


def on_paths(
    geometry: G, kinds: Sequence[str], paths: Sequence[Sequence[int]]
) -> Iterator[tuple[G, str]]:
    """Each path is some numbers of rows, which take turns. The rows are the first size."""
    rows = fields(geometry)[0].name
    for turn, path in enumerate(paths):
        for number, (one, kind) in enumerate(crossed(geometry, kinds, turn)):
            yield replace(one, **{rows: path[(number + number // len(kinds)) % len(path)]}), kind


def some(geometry: G, kind: str, count: int = 1) -> Iterator[tuple[G, str]]:
    """A few combinations of the options, of different types. They differ from shape to shape."""
    main, minor = geometry.choices()
    each = {g for one in settled(geometry, main) for g in settled(one, minor)}
    every = sorted(each, key=lambda g: (zlib.crc32(repr(g).encode()), repr(g)))
    by_type = [[g for g in every if g.dtype == dtype] for dtype in {g.dtype: 0 for g in every}]
    in_turn = [one for ones in zip(*by_type, strict=False) for one in ones]
    return ((one, kind) for one in in_turn[:count])


def case_id(op: str, geometry: Geometry, kind: str) -> str:
    """As in int4_gemm/f16/exact/1x256x512-gptq-group128-g_idx."""
    values = {field: getattr(geometry, field.name) for field in fields(geometry)}
    sizes = "x".join(str(value) for field, value in values.items() if not field.kw_only)
    words = [
        value if isinstance(value, str) else field.name + f"{value}" * (value is not True)
        for field, value in values.items()
        if field.kw_only and field.name != "dtype" and value not in (field.default, False, *_USUAL)
    ]
    return f"{op}/{geometry.dtype}/{kind}/{'-'.join([sizes, *words])}"


def distinct(drafts: Iterable[Draft]) -> Iterable[Draft]:
    return {one.id: one for one in drafts}.values()
