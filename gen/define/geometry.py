"""A geometry is the sizes and options at which an operation is asked for its hazards.

Each is a frozen dataclass, made from a formula's axes and parameters or written beside its cases.
 Its positional fields are the sizes of
`--shape 7x769`, the rest are that option's KEY=VALUE parts, and each field is annotated with the
click type that checks it.
"""

import json
import math
from collections.abc import Mapping
from dataclasses import field, fields, make_dataclass
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

import click

from kernelgate.errors import GateError

COUNT = click.IntRange(1, 2**31 - 1)

Count = Annotated[int, COUNT]  # of an axis that repeats a small tile
Width = Annotated[int, click.IntRange(1, 1 << 20)]  # of an axis that is stored whole
Flag = Annotated[bool, click.BOOL]
FloatType = Annotated[str | None, click.Choice(["f32", "f16", "bf16"], case_sensitive=False)]

Geometry = TypeVar("Geometry")


def require(holds: object, complaint: str) -> None:
    if not holds:
        raise GateError(complaint)


def require_shape(name: str, array: Any, *shape: int) -> None:
    found = list(array.shape)
    require(array.shape == shape, f"{name} has shape {found}, but must be {list(shape)}")


def converted(name: str, value: Any, kind: click.ParamType[Any]) -> Any:
    """A value is read from its text, since int() would cut 4.5 to 4 and take True for 1."""
    try:
        result = kind.convert(value if isinstance(value, str) else json.dumps(value), None, None)
    except click.BadParameter as error:
        raise GateError(f"{name}: {error.message.rstrip('.').removesuffix(' range')}") from error
    require(not isinstance(result, float) or math.isfinite(result), f"{name}: it is not finite")
    return result


def kinds_of(geometry: Any) -> dict[str, click.ParamType[Any]]:
    """The click type that checks each field."""
    return {f.name: f.type.__metadata__[0] for f in fields(geometry)}  # type: ignore[union-attr]


def checked(geometry: type[Geometry], /, **values: Any) -> Geometry:
    """The geometry with these values, or a GateError. None stands for the default."""
    kinds = kinds_of(geometry)
    given = {name: value for name, value in values.items() if value is not None}
    return geometry(**{name: converted(name, value, kinds[name]) for name, value in given.items()})


def geometry_of(
    name: str, repeats: Mapping[str, bool], keys: Mapping[str, tuple[Any, Any]]
) -> type:
    """For axes that repeat a tile or not, and each parameter's annotation and usual value."""

    def kind(annotation: Any, usual: Any) -> Any:
        if get_origin(annotation) is Annotated:
            return annotation
        if get_origin(annotation) is Literal:
            return Annotated[Any, click.Choice(get_args(annotation))]
        return Annotated[Any, click.types.convert_type(None, 0.0 if usual is None else usual)]

    sizes = [(axis, Count if is_tiled else Width) for axis, is_tiled in repeats.items()]
    options = [
        (key, kind(annotation, usual), field(default=usual, kw_only=True))
        for key, (annotation, usual) in {"dtype": (FloatType, None), **keys}.items()
    ]
    return make_dataclass(name, [*sizes, *options], frozen=True)
