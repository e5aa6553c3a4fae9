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
from ..define.operation import Draft
from ..registry import operations
from .source import Source, labelled


def drafts_at(geometry: object, ops: Sequence[Path] = ()) -> list[Draft]:
    """From each operation that takes this kind of geometry."""
    return [
        draft
        for operation in operations(*ops).values()
        if operation.at_shape and operation.geometry is type(geometry)
        for draft in operation.at_shape(geometry)
    ]


def usage(kind: Any) -> str:
    sizes = "x".join(field.name.upper() for field in fields(kind) if not field.kw_only)
    options = [field for field in fields(kind) if field.kw_only]
    needed = "".join(f",{field.name}=N" for field in options if field.default is MISSING)
    others = ", ".join(field.name for field in options if field.default is not MISSING)
    return f"{sizes}{needed}[,KEY=VALUE...] with the keys {others}"


def parse(kind: Any, spec: str) -> Any:
    shape, *parts = (part.strip() for part in re.split(r",(?![^{]*\})", spec))  # JSON has commas
    axes = [field.name for field in fields(kind) if not field.kw_only]
    sizes = re.split("[xX\N{MULTIPLICATION SIGN}]", shape)
    require(len(sizes) == len(axes), f"it must start with {len(axes)} sizes")
    values = dict(zip(axes, sizes, strict=True))
    for part in parts:
        key, _, value = (text.strip() for text in part.partition("="))
        require(key in {field.name for field in fields(kind)}, f"there is no key {key!r}")
        require(key not in values, f"{key} is given twice")
        values[key] = value
    for field in fields(kind):
        require(field.name in values or field.default is not MISSING, f"it lacks {field.name}")
    return checked(kind, **values)


def spec_of(geometry: Any) -> str:
    """The SPEC that `parse` turns into this geometry."""

    def text(value: Any) -> str:
        return json.dumps(value) if isinstance(value, Mapping | bool) else str(value)

    values = {field: getattr(geometry, field.name) for field in fields(geometry)}
    sizes = "x".join(str(value) for field, value in values.items() if not field.kw_only)
    options = [f"{f.name}={text(v)}" for f, v in values.items() if f.kw_only and v is not None]
    return ",".join([sizes, *options])


def read(families: Sequence[str], specs: Sequence[str], ops: Sequence[Path] = ()) -> Source:
    chosen = members(families, ops)
    require(len(chosen) == 1, "--shape needs one family, as in `gate gen rmsnorm --shape 7x769`")
    ((family, own),) = chosen.items()
    kind = next((op.geometry for op in own if op.geometry), None)
    require(kind, f"family {family} takes no shape")
    drafts, spelled = [], []
    for number, spec in enumerate(specs, 1):
        try:
            geometry = parse(kind, spec)
            drafts += labelled(drafts_at(geometry, ops), f"shape{number}")
        except GateError as error:
            raise GateError(f"--shape {spec}: {error}; {family} takes {usage(kind)}") from error
        spelled.append(spec_of(geometry))
    say(*(f"{family} at {spec}" for spec in spelled))
    return Source({"shape": "; ".join(spelled)}, drafts)
