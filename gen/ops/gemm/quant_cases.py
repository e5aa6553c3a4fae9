"""The inputs and cases of scaled_quant."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import KW_ONLY, dataclass
from itertools import product, starmap
from typing import Annotated

import click
import numpy as np

from kernelgate.dtypes import DTYPES, F32, F64, cast, ulp
from kernelgate.rules.scaled import NEAR_TIE
from kernelgate.tiled import Shape

from ...define.draws import Draws
from ...define.geometry import COUNT, Count, FloatType, Width, require
from ...define.operation import Arrays, Draft
from ...define.popular import FFN_WIDTHS, MANY_ROWS, WIDTHS
from ...formats import fp4, fp8
from ..crossing import BOTH, Choices, Switch, case_id, crossed, distinct, on_paths, some

# Each format's magnitudes, from 0 up.
LEVELS = {
    "e4m3": fp8.VALUES.astype(F64),
    "int8": np.arange(128.0),
    **dict.fromkeys(fp4.BLOCKS, fp4.VALUES[:8]),
}


@dataclass(frozen=True)
class ScaledQuant:
    m: Count
    k: Width
    _: KW_ONLY
    dtype: FloatType = None
    format: Annotated[str | None, click.Choice(list(LEVELS))] = None
    group: Annotated[int | None, COUNT, (16, 32, 64, 128)] = None
    ceil: Switch = None
    global_scale: Switch = None

    def __post_init__(self) -> None:
        format = self.format or ("nvfp4" if self.global_scale else "")
        block = fp4.BLOCKS.get(format)
        require(not block or self.group in (None, block), f"{format} has groups of {block}")
        group = self.group or block or 1
        require(self.k % group == 0, f"a group of {group} does not divide K")
        require(not self.ceil or format != "nvfp4", "nvfp4 has no rule but the nearest e4m3")
        require(not self.global_scale or format == "nvfp4", "only nvfp4 has global_scale")

    def choices(self) -> tuple[Choices, Choices]:
        main = {
            "dtype": ("bf16", "f16", "f32"),
            "format": LEVELS,
            "ceil": BOTH,
            "global_scale": BOTH,
        }
        return main, {"group": (128, self.k, 32, 64, 16)}


# Each gives values [rows, groups, group].
Groups = Callable[[Draws, Shape, ScaledQuant], np.ndarray]


def _sized(low: int, high: int, top_in_f16: int = 13) -> Groups:
    def groups(draw: Draws, shape: Shape, g: ScaledQuant) -> np.ndarray:
        top = min(high, top_in_f16) if g.dtype == "f16" else high
        return np.ldexp(draw.normal("x", shape), draw.integers("size", (*shape[:2], 1), low, top))

    return groups


def _peaks(draw: Draws, shape: Shape, g: ScaledQuant) -> np.ndarray:
    """A lone peak, last in the first group, over values that reach down to the smallest codes."""
    depth = int(LEVELS[str(g.format)][-1] / LEVELS[str(g.format)][1]).bit_length() + 1
    x = np.ldexp(draw.uniform("x", shape), draw.integers("depth", shape, -depth, 0))
    at = draw.integers("at", (*shape[:2], 1), 0, shape[2] - 1)
    at[0::3, 0], at[1::3, 0] = shape[2] - 1, 0
    peaks = draw.uniform("peak", at.shape, 2, 9) * np.resize([-1, -1, 1], at.shape)
    return np.where(np.arange(shape[2]) == at, peaks, x)


def _ties(draw: Draws, shape: Shape, g: ScaledQuant) -> np.ndarray:
    """Midpoints of the codes and their neighbours, under peaks at the edges of the scale's rule."""
    levels, dtype = LEVELS[str(g.format)], DTYPES[str(g.dtype)]
    step = np.maximum(ulp(1, dtype), 8 * NEAR_TIE)
    x = ((levels[1:] + levels[:-1]) / 2)[draw.integers("tie", shape, 0, len(levels) - 2)]
    x *= draw.signs("sign", shape) * (1 + step * draw.integers("side", shape, -1, 1))
    edges = [
        1,
        1,
        1 + step,
        1,
        1 - step,
        *[2 / 3, 1.25, 7 / 6, 17 / 16, 4 / 3 - step] * (len(levels) == 8),
    ]
    peak = levels[-1] * np.resize(edges, (*shape[:2], 1))
    x = np.where(np.arange(shape[2]) == shape[2] // 2, peak, x.clip(-peak, peak))
    return np.ldexp(x, draw.integers("size", peak.shape, -6, 2))


def _zeros(draw: Draws, shape: Shape, g: ScaledQuant) -> np.ndarray:
    x, least = draw.uniform("x", shape), 2.0**-22 if g.dtype == "f16" else 2.0**-100
    x = np.where(draw.integers("kept", shape, 0, 3), x, 0)
    return x * np.resize([0, 1, 1.5e-4, least, 0, 9e-5, 1e-3], (*shape[:2], 1))


_ORDINARY = _sized(-2, 2)
_VALUES: dict[str, tuple[str, Groups]] = {
    "ordinary": ("Ordinary values, of another size in each group.", _ORDINARY),
    "peaks": ("The peak may lie anywhere, and be negative. Small codes are subnormal.", _peaks),
    "ties": ("Values beside the midpoints of codes, and peaks at the edges of scales.", _ties),
    "zeros": ("Groups of zeros, and tiny peaks on both sides of 1e-4.", _zeros),
    "small": (
        "Scales that are subnormal in e4m3 or f16, and reciprocals past f16.",
        _sized(-13, -6),
    ),
    "large": ("Scales that saturate e4m3, and values past f16's range.", _sized(8, 40)),
}
_KINDS = _VALUES | {
    "model": ("A model's width.", _ORDINARY),
    "tails": ("Rows that fill no whole vector, warp or block, or that need many.", _peaks),
    "many-rows": ("One row more than a counter or a grid's axis holds.", _ORDINARY),
}


def _draft(g: ScaledQuant, kind: str) -> Draft:
    rows, group = min(g.m, 7 if g.k <= 4096 else 3), g.group or g.k

    def inputs(draw: Draws) -> Arrays:
        values = _KINDS[kind][1](draw.shared(f"scaled_quant/{g.k}"), (rows, g.k // group, group), g)
        gain = (
            {"global_scale": cast([4 if kind == "ties" else 23.7], F32)} if g.global_scale else {}
        )
        return {"x": cast(values.reshape(rows, g.k), DTYPES[str(g.dtype)]), **gain}

    return Draft(
        case_id("scaled_quant", g, kind),
        _KINDS[kind][0],
        inputs,
        {"format": g.format, "group": group, **({"rule": "ceil"} if g.ceil else {})},
        repeated={"x": (g.m, g.k), "a": (g.m, None), "scale": (g.m, None)},  # type: ignore[dict-item]
        tiles={"x": (rows, g.k)},
        flops=2 * g.m * g.k if kind == "model" else None,
    )


def _points() -> Iterator[tuple[ScaledQuant, str]]:
    paths = (1,), (33, 4, 64), (2050, 515)
    yield from on_paths(ScaledQuant(1, 1024), list(_VALUES), paths)
    for k in 1001, 1120:
        yield from on_paths(ScaledQuant(1, k), ["tails"], paths)
    # Groups that fill no whole word of scales; and rows that take a block several passes.
    yield from on_paths(ScaledQuant(1, 384, group=128), ["tails"], paths)
    yield from crossed(ScaledQuant(257, 4224, group=4224), ["tails"])
    for format in fp4.BLOCKS:
        yield from crossed(ScaledQuant(129, 8224, format=format, ceil=False), ["tails"])
    for place, k in enumerate((1, 3, 7, 16, 48, 96, 100, 160, 769, 1001, 1056, 4100, 8200, 16385)):
        yield from some(ScaledQuant((3, 1, 130)[place % 3], k), "tails", 4)
    for place, k in enumerate([*WIDTHS, *FFN_WIDTHS[::4], 53248, 131104]):
        yield from some(ScaledQuant(1 + place % 3, k, group=k if place % 2 else None), "tails")
    for m in MANY_ROWS[::3]:
        yield from some(ScaledQuant(m, 32), "many-rows", 2)
    timed = ("e4m3", 128), ("e4m3", 4096), ("nvfp4", 16)
    for m, (format, group) in product((1, 64, 8192), timed):
        yield ScaledQuant(m, 4096, dtype="bf16", format=format, group=group), "model"


def drafts() -> Iterable[Draft]:
    return distinct(starmap(_draft, _points()))


def at_shape(g: ScaledQuant) -> Iterator[Draft]:
    return starmap(_draft, crossed(g, ["model", *list(_VALUES)[1:]]))
