"""`gate gen FAMILY --shape SPEC`, where SPEC is sizes and then options: 7x769,dtype=bf16."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, fields
from pathlib import Path
from typing import Any

from kernelgate.errors import GateError
from kernelgate.terminal import say

from ..build import members
from ..define.geometry import checked, require
from ..define.operation import Draft, Operation
from ..registry import operations
from .source import Source, labelled


def drafts_at(geometry: object) -> list[Draft]:
    """From each operation that takes this kind of geometry."""
    return [
        draft
        for operation in operations().values()
        if operation.at_shape and operation.geometry is type(geometry)
        for draft in operation.at_shape(geometry)
    ]


def usage(kind: Any) -> str:
    sizes = "x".join(field.name.upper() for field in fields(kind) if not field.kw_only)
    options = [field for field in fields(kind) if field.kw_only]
    needed = "".join(f",{field.name}=N" for field in options if field.default is MISSING)
    others = ", ".join(field.name for field in options if field.default is not MISSING)
    return f"{sizes}{needed}[,KEY=VALUE...] with the keys {others}"


def _split(spec: str) -> tuple[list[str], dict[str, str]]:
    shape, *parts = (part.strip() for part in re.split(r",(?![^{]*\})", spec))  # JSON has commas
    options: dict[str, str] = {}
    for part in parts:
        key, _, value = (text.strip() for text in part.partition("="))
        require(key not in options, f"{key} is given twice")
        options[key] = value
    return re.split("[xX\N{MULTIPLICATION SIGN}]", shape), options


def _misfit(kind: Any, sizes: Sequence[str], options: Mapping[str, str]) -> str | None:
    """Why these are not the sizes and keys of this geometry, whatever their values."""
    axes = [field.name for field in fields(kind) if not field.kw_only]
    keys = {field.name: field.default for field in fields(kind) if field.kw_only}
    causes = [f"it must start with {len(axes)} sizes"] * (len(sizes) != len(axes))
    causes += [f"{key} is among its sizes" for key in options if key in axes]
    causes += [f"there is no key {key!r}" for key in options if key not in keys]
    causes += [f"it lacks {key}" for key in keys if keys[key] is MISSING and key not in options]
    return next(iter(causes), None)


def _geometry(kind: Any, sizes: Sequence[str], options: Mapping[str, str]) -> Any:
    if cause := _misfit(kind, sizes, options):
        raise GateError(cause)
    axes = [field.name for field in fields(kind) if not field.kw_only]
    return checked(kind, **dict(zip(axes, sizes, strict=True)), **options)


def spec_of(geometry: Any) -> str:
    """The SPEC that stands for this geometry."""

    def text(value: Any) -> str:
        return json.dumps(value) if isinstance(value, Mapping | bool) else str(value)

    values = {field: getattr(geometry, field.name) for field in fields(geometry)}
    sizes = "x".join(str(value) for field, value in values.items() if not field.kw_only)
    options = [f"{f.name}={text(v)}" for f, v in values.items() if f.kw_only and v is not None]
    return ",".join([sizes, *options])


def read(names: Sequence[str], specs: Sequence[str], ops: Sequence[Path] = ()) -> Source:
    """A family's name stands for each of its operations that takes the SPEC."""
    chosen = members(names, ops, or_operations=True)
    require(len(chosen) == 1, "--shape needs one family, as in `gate gen rmsnorm --shape 7x769`")
    ((family, own),) = chosen.items()
    shaped = [one for one in own if one.geometry]
    require(shaped, f"family {family} takes no shape")
    kinds = {one.geometry: one.name for one in reversed(shaped)}
    kinds = {
        one.geometry: kinds[one.geometry] if len(kinds) > 1 else (names or [family])[0]
        for one in shaped
    }
    drafts, spelled, lines = [], [], []
    for number, spec in enumerate(specs, 1):
        try:
            found, refusals = _at_spec(shaped, spec)
        except GateError as error:
            named = {kind: name for kind, name in kinds.items() if f",op={name}," in f"{spec},"}
            usages = "; ".join(f"{n} takes {usage(kind)}" for kind, n in (named or kinds).items())
            raise GateError(f"--shape {spec}: {error}; {usages}") from error
        drafts += labelled((draft for _, made in found for draft in made), f"shape{number}")
        spelled += [spec_of(geometry) for geometry, _ in found]
        lines += [f"{kinds[type(geometry)]} at {spec_of(geometry)}" for geometry, _ in found]
        lines += [f"{kinds[kind]} is left out: {cause}" for kind, cause in refusals.items()]
    say(*lines)
    return Source({"shape": "; ".join(spelled)}, drafts)


def _at_spec(
    own: Sequence[Operation], spec: str
) -> tuple[list[tuple[Any, list[Draft]]], dict[Any, str]]:
    """Each geometry that takes it, with its drafts; and why the others do not."""
    sizes, options = _split(spec)
    if len(own) > 1 and (name := options.pop("op", None)) is not None:
        names = ", ".join(one.name for one in own)
        own = [one for one in own if one.name == name]
        require(own, f"op must be one of {names}")
    found, refusals = [], {}
    # An operation whose sizes and keys these are has the better reason to refuse.
    kinds = dict.fromkeys(one.geometry for one in own)
    for kind in sorted(kinds, key=lambda kind: bool(_misfit(kind, sizes, options))):
        try:
            geometry = _geometry(kind, sizes, options)
            takers = (one.at_shape for one in own if one.geometry is kind and one.at_shape)
            found.append((geometry, [draft for at_shape in takers for draft in at_shape(geometry)]))
        except GateError as error:
            refusals[kind] = str(error)
    if not found:
        raise GateError(next(iter(refusals.values())))
    return found, refusals
