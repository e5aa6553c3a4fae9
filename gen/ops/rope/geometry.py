"""The cases of rope and rope_apply at a given shape."""

from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Annotated, Any

import click

from kernelgate.dtypes import label

from ...define.geometry import COUNT, Count, FloatType, require
from ...define.operation import Draft
from . import scaling as rope_scaling
from .cases import (
    DTYPES,
    EDGES,
    LAST_POSITION,
    LAYOUTS,
    MODES,
    PACKED,
    VALUE_KINDS,
    Layer,
    listed,
    rope_apply_draft,
    rope_draft,
    scattered,
)

_HEAD = click.IntRange(2, 4096)


@dataclass(frozen=True)
class RopeGeometry:
    batch: Count
    tokens: Count
    heads: Count
    head_dim: Annotated[int, _HEAD]
    _: KW_ONLY
    kv_heads: Annotated[int | None, COUNT] = None
    dtype: FloatType = None
    theta: Annotated[float, click.FloatRange(2, 1e12)] = 1e4
    context: Annotated[int, click.IntRange(1, LAST_POSITION + 1)] = 131072
    rotary_dim: Annotated[int | None, _HEAD] = None
    mode: Annotated[str, click.Choice(MODES)] = "half"
    layout: Annotated[str, click.Choice(LAYOUTS, case_sensitive=False)] = "BSND"
    scaling: Annotated[
        Mapping[str, Any] | None, click.types.convert_type(rope_scaling.from_json)
    ] = None

    def __post_init__(self) -> None:
        require(self.head_dim % 2 == self.turned % 2 == 0, "head_dim and rotary_dim must be even")
        require(self.turned <= self.head_dim, "rotary_dim is more than head_dim")
        if self.scaling:
            unknown = sorted(self.scaling.keys() - rope_scaling.KEYS)
            require(not unknown, f"scaling has no key {', '.join(unknown)}")
            require(self.scaling.keys() & {"rope_type", "type"}, "scaling lacks rope_type")
            rope_scaling.explicit(self.scaling, self.context)

    @property
    def turned(self) -> int:
        return self.rotary_dim or self.head_dim


def _layers(g: RopeGeometry) -> Iterator[Layer]:
    """For each type, an ordinary layer and then the kinds of values."""
    angles: dict[str, Any] = {"theta": g.theta}
    if g.turned < g.head_dim:
        angles["rotary_dim"] = g.turned
    if scaling := rope_scaling.explicit(g.scaling or {}, g.context):
        angles["scaling"] = scaling
    amplified = (scaling or {}).get("attention_factor", 1) > 1
    heads = g.heads, g.kv_heads or g.heads
    for dtype in DTYPES:
        if g.dtype not in (None, label(dtype)):
            continue
        layer = Layer(
            "model", "Ordinary values, anywhere in the context.", dtype, g.batch, g.tokens, heads,
            g.head_dim, g.mode, g.layout, angles=angles,
            positions=partial(scattered, last=g.context - 1),
            tiled=g.batch * g.tokens * sum(heads) * g.head_dim > 1 << 14,
        )  # fmt: skip
        yield replace(layer, timed=True)
        for name, hazard, values, dtypes in VALUE_KINDS:
            if dtype in dtypes and not (name == "near-f16-limit" and amplified):
                yield replace(layer, name=name, hazard=hazard, values=values)


def rope_at_shape(g: RopeGeometry) -> Iterator[Draft]:
    end = range(g.context - 1, g.context - 34, -1)
    for layer in _layers(g):
        yield rope_draft(layer)
        if not layer.timed:
            continue
        for name, hazard, positions in (
            ("first-tokens", "The first positions have the tightest bounds.", range(1, 34)),
            ("last-tokens", "The end of the context magnifies any error of an angle.", end),
            ("position-edges", "Positions that 16-bit types cannot hold.", EDGES[::-1]),
            ("packed", "Positions restart and repeat.", PACKED),
        ):
            if inside := [position for position in positions if 0 <= position < g.context]:
                at = listed(*inside)
                yield rope_draft(
                    replace(layer, name=name, hazard=hazard, positions=at, timed=False)
                )


def rope_apply_at_shape(g: RopeGeometry) -> Iterator[Draft]:
    """rope_apply turns whole heads, so it is given the part of each that turns."""
    return (rope_apply_draft(replace(layer, width=g.turned)) for layer in _layers(g))
