"""The inputs and cases of moe: kinds of values and of routing, on each path, with each option."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import KW_ONLY, dataclass, replace
from itertools import product, starmap
from typing import Annotated, Any

import click
import numpy as np

from kernelgate.dtypes import DTYPES, E4M3, F32, I32, cast
from kernelgate.tiled import Shape

from ...define.draws import Draws
from ...define.geometry import Count, FloatType, require
from ...define.operation import Arrays, Draft
from ...define.popular import ROUTERS
from ...formats import fp4, fp8
from ..crossing import Choices, case_id, crossed, distinct, settled, some
from ..layers import hot_places, with_outliers
from .glu import GPT_OSS, Alpha, Beta, Limit, options_of

Side = Annotated[int, click.IntRange(1, 1 << 15)]
_BIASES = {"none": (), "biases": ("b1", "b2"), "b1": ("b1",), "b2": ("b2",)}


@dataclass(frozen=True)
class Moe:
    t: Count
    k: Side
    n: Side
    _: KW_ONLY
    experts: Annotated[int, click.IntRange(1, 4096), range(1, 1025)] = 8
    top_k: Annotated[int, click.IntRange(1, 64), range(1, 17)] = 2
    dtype: FloatType = None
    format: Annotated[str | None, click.Choice(["plain", "e4m3", "mxfp4"])] = None
    bias: Annotated[str | None, click.Choice(list(_BIASES))] = None
    limit: Limit = None
    alpha: Alpha = 1.0
    beta: Beta = 0.0

    def __post_init__(self) -> None:
        require(self.top_k <= self.experts, f"top_k is more than the {self.experts} experts")
        is_packed = self.format not in (None, "plain")
        require(not is_packed or self.dtype != "f32", f"with {self.format}, x is f16 or bf16")
        fits = self.format != "mxfp4" or self.k % 32 == self.n % 32 == 0
        require(fits, "a block of mxfp4 has 32 values, which must divide K and N")

    def choices(self) -> tuple[Choices, Choices]:
        main = {"dtype": ("bf16", "f16", "f32"), "format": ("plain", "e4m3", "mxfp4")}
        return main, {"bias": ("none", "biases")}


# Each gives ids [tokens, top_k].
Routing = Callable[[Draws, int, Moe], np.ndarray]


def _even(draw: Draws, tokens: int, g: Moe) -> np.ndarray:
    """No expert comes again before all have come, and the last comes first."""
    order = draw.permutation("ids", g.experts)
    places = np.arange(tokens * g.top_k).reshape(tokens, g.top_k)
    return order[(places + places[:, :1] // g.experts + order.argmax()) % g.experts]


def _crowded(draw: Draws, tokens: int, g: Moe) -> np.ndarray:
    """Every token takes the last expert, in any place, and most of the others stay empty."""
    few = min(g.experts - 1, g.top_k + 1)
    others = _even(draw, tokens, replace(g, experts=few, top_k=g.top_k - 1)) if g.top_k > 1 else 0
    ids = np.full((tokens, g.top_k), g.experts - 1)
    ids[:, 1:] = others * ((g.experts - 1) // max(few, 1))
    return np.take_along_axis(ids, (np.arange(g.top_k) + np.arange(tokens)[:, None]) % g.top_k, 1)


def _padded(draw: Draws, tokens: int, g: Moe) -> np.ndarray:
    ids = np.where(draw.integers("padding", (tokens, g.top_k), 0, 3), _even(draw, tokens, g), -1)
    ids[0], ids[2::5] = _even(draw, 1, g), -1
    ids[0, 0] = -1
    return ids


def _twice(draw: Draws, tokens: int, g: Moe) -> np.ndarray:
    ids = _even(draw, tokens, g)
    ids[::2, -1] = ids[::2, 0]
    return ids


@dataclass(frozen=True)
class Kind:
    hazard: str
    values: str = "ordinary"
    routing: Routing = _even


_VALUES = {
    "ordinary": "Ordinary values, some of them past the limit.",
    "exact": "No stage needs rounding, so one wrong weight or a 16-bit sum over the experts shows.",
    "holes": "Outliers and zero rows; routing weights of 0, and negative ones.",
    "large": "Gates where exp overflows; activations near the top of f16's range, or past it.",
    "faint": "Dead experts, whose weights or scales are subnormal in f16, or far smaller.",
}
_ROUTINGS = {
    "crowded": Kind("All tokens take the last expert, and most have none.", "exact", _crowded),
    "padded": Kind("An id of -1 adds nothing, whatever its weight.", routing=_padded),
    "twice": Kind("An expert that is named twice counts twice.", routing=_twice),
    "idle": Kind("Every id is -1.", routing=lambda _, tokens, g: np.full((tokens, g.top_k), -1)),
}
KINDS = {name: Kind(hazard, name) for name, hazard in _VALUES.items()} | _ROUTINGS | {
    "model": Kind("A layer of a real model."),
    "loads": Kind("An expert's load is on either side of a tile.", "exact", _crowded),
    "routers": Kind("The popular counts of experts, and of choices.", "exact"),
    "tails": Kind("K and N that fill no whole vector, tile or block of scales."),
    "many-rows": Kind("More pairs of a token and an expert than 16 bits count.", "exact"),
}  # fmt: skip


def _shapes(g: Moe, tokens: int, experts: Shape, rows: int, columns: int) -> dict[str, Shape]:
    """With these counts of w1's and w2's experts, of w1's rows, and of y's columns."""
    shapes: dict[str, Shape] = {"x": (tokens, g.k)}
    for name, count, height, terms in (
        ("w1", experts[0], rows, g.k),
        ("w2", experts[1], columns, g.n),
    ):
        shapes[name] = count, height, terms // (2 if g.format == "mxfp4" else 1)
        if g.format == "mxfp4":
            shapes[f"{name}_scale"] = count, height, terms // 32
        if g.format == "e4m3":
            shapes[f"{name}_scale"] = count, -(-height // fp8.BLOCK), -(-terms // fp8.BLOCK)
    biases = {"b1": (g.experts, 2 * g.n), "b2": (g.experts, columns)}
    shapes |= dict.fromkeys(["ids", "weights"], (tokens, g.top_k))
    return shapes | {name: biases[name] for name in _BIASES[g.bias or "none"]}


def _tiles(g: Moe, name: str) -> dict[str, Shape]:
    """Prime numbers of tokens, experts, rows and blocks. Gate and up rows must not repeat alike."""
    is_blocked, most = g.format == "e4m3", 61 if name in ("routers", "model") else 13
    tokens = next((t for t in (most, 13, 5) if t * g.top_k * (g.k + g.n) <= 1 << 19), 3)
    tokens = 13 if name == "routers" and g.top_k * 13 >= g.experts else tokens
    rows = next(p for p in ((640, 896, 1408) if is_blocked else (251, 257)) if g.n % p)
    rows = 2 * g.n if 2 * g.n <= max(rows, 384) else rows
    experts = (5, 7) if rows * g.k <= 1 << 14 else (3, 5) if rows * g.k <= 1 << 23 else (1, 3)
    columns = min(g.k, 3 * fp8.BLOCK if is_blocked else 37)
    return _shapes(g, min(g.t, tokens), tuple(min(e, g.experts) for e in experts), rows, columns)


def _matrices(
    draw: Draws, g: Moe, name: str, values: str, tiles: dict[str, Shape], size: float
) -> Arrays:
    """Each expert, and each block of it, has a scale of its own."""
    (count, height, _), terms = tiles[name], g.k if name == "w1" else g.n
    draw, shape = draw.shared(f"moe/{name}/{count}x{height}x{terms}"), (count, height, terms)
    blocks = tiles.get(f"{name}_scale", (count, 1, 1))
    if values == "exact":  # a gate of 32 passes silu unchanged, and one of -32 gives nothing
        levels = draw.integers("levels", shape, -3, 3).astype(float)
        gates = slice(0 if name == "w2" else height // 2 if height < 2 * g.n else g.n)
        levels[:, gates] = 32 * draw.signs("gates", shape)[:, gates]
        scales = np.ldexp(1.0, draw.integers("scales", blocks, 0, 1))
    else:
        levels = draw.uniform("levels", shape)
        levels[..., [0, -1]] = draw.signs("ends", (count, height, 2))
        scales = draw.signs("signs", blocks) * draw.uniform("scales", blocks, 0.25, 1)
        scales *= size * 2.0 ** -(terms.bit_length() // 2 - 2)
    if values == "faint":
        tiny = -18 if g.dtype == "f16" else -76 if name == "w1" else -30
        scales = np.ldexp(
            scales, np.resize([0, tiny, -12] if name == "w1" else [-12, 0, tiny], (count, 1, 1))
        )
    if g.format == "e4m3":
        gain = 1 if values == "exact" else fp8.LARGEST
        return {name: cast(gain * levels, E4M3), f"{name}_scale": cast(scales / gain, F32)}
    if g.format == "mxfp4":
        unit = np.where(np.abs(levels[..., :1]) == 32, 8, 1) if values == "exact" else 1 / 6
        scales = fp4.pack_scales(np.abs(scales) * unit * (1 if values == "exact" else 1.5), "mxfp4")
        return {name: fp4.pack(levels / unit), f"{name}_scale": scales}
    return {name: cast(levels * scales, DTYPES[str(g.dtype)])}


def _activations(draw: Draws, g: Moe, values: str, shape: Any) -> np.ndarray:
    if values == "exact":
        hot = np.concatenate([[g.k - 1], hot_places(draw, shape)[1:]])
        return draw.signs("x", shape) * (np.arange(g.k) == hot[:, None])
    if values == "holes":
        x = with_outliers(draw, shape).clip(-12, 12)
        x[1::3], x[::3, : g.k // 2] = 0, 0
        return x
    x = draw.normal("x", shape).clip(-3, 3)
    x[:, [0, -1]] = 3 * draw.signs("ends", (shape[0], 2))
    if values == "large":  # by one term, so that no gate is a small difference of large ones
        peak = (
            100
            * 2.0 ** (g.k.bit_length() // 2 - 2)
            * np.resize([1 if g.dtype == "f16" else 128, -1], len(x))
        )
        x[np.arange(len(x)), hot_places(draw, shape)] = peak
    return x


def _inputs(draw: Draws, g: Moe, kind: Kind, tiles: dict[str, Shape]) -> Arrays:
    dtype, values, pairs = DTYPES[str(g.dtype)], kind.values, tiles["ids"]
    x = _activations(draw.shared(f"moe/x/{g.k}"), g, values, tiles["x"])
    weights = draw.uniform("weights", pairs, 0.25, 1.5) / math.sqrt(g.top_k)
    if values == "exact":
        weights = np.ldexp(
            1.0, -draw.integers("weights", pairs, 0, 2) * (4 if g.dtype == "f16" else 3)
        )
        weights /= 2.0 ** (g.n * g.top_k).bit_length() / 8
    if values == "holes":
        weights *= np.resize([-1, 1, 0, 1, 1], pairs)
    arrays = {
        "x": cast(x, dtype),
        "ids": kind.routing(draw, pairs[0], g).astype(I32),
        "weights": cast(weights, F32),
        **_matrices(
            draw,
            g,
            "w1",
            values,
            tiles,
            1 if g.limit is None or values == "large" else min(g.limit / 3, 4),
        ),
        **_matrices(draw, g, "w2", values, tiles, 1 / 16 if values == "large" else 1 / 4),
    }
    for name in _BIASES[g.bias or "none"]:
        bias = draw.shared("moe/bias").uniform(name, tiles[name], -2, 2)
        if values == "exact":
            bias = np.rint(bias) * np.where(
                (np.arange(bias.shape[1]) < g.n) | (name == "b2"), 32, 1
            )
        arrays[name] = cast(bias, dtype)
    return {name: arrays[name] for name in tiles}


def draft(g: Moe, name: str) -> Draft:
    tiles, shapes = _tiles(g, name), _shapes(g, g.t, (g.experts, g.experts), 2 * g.n, g.k)
    width = 4 if g.dtype == "f32" else 2
    per_weight = {"e4m3": 1, "mxfp4": 17 / 32}.get(str(g.format), width)
    moved = min(g.experts, tiles["ids"][0] * g.top_k) * 3 * g.k * g.n * per_weight
    is_timed = name == "model"
    return Draft(
        case_id("moe", g, name),
        KINDS[name].hazard,
        lambda draw: _inputs(draw, g, KINDS[name], tiles),
        {**options_of(g), **({"format": "mxfp4"} if g.format == "mxfp4" else {})},
        repeated={**shapes, "y": (g.t, g.k)},
        tiles=tiles,
        flops=6 * g.t * g.top_k * g.k * g.n if is_timed else None,
        moved=int(moved) + 2 * g.t * g.k * width if is_timed else None,
    )


def at_shape(g: Moe) -> Iterator[Draft]:
    return starmap(draft, crossed(g, ["model", *list(_VALUES)[1:], *_ROUTINGS]))


_PATHS = ((1,), (4, 16, 8, 3), (64, 33, 200, 128), (1030, 4096, 2049))
_ROUTED = ((8, 2), (64, 6), (32, 4), (128, 8), (16, 1))
_ACTIVATIONS: tuple[Any, ...] = ({}, GPT_OSS, {"limit": 10.0})


def _small(g: Moe, turn: int) -> Moe:
    """The least sizes with two blocks of scales along each axis, or else with two tiles."""
    experts, top_k = _ROUTED[turn % len(_ROUTED)]
    k, n = (256, 128 * (1 + (turn % 4 == 0))) if g.format == "e4m3" else (128, 64)
    return replace(g, k=k, n=n, experts=experts, top_k=top_k if g.t < 1000 else min(top_k, 4))


def _points() -> Iterator[tuple[Moe, str]]:
    base = Moe(1, 128, 64)
    mains = settled(base, base.choices()[0])
    for (turn, path), (place, main) in product(enumerate(_PATHS), enumerate(mains)):
        # Each kind of values, and each activation with the biases and without.
        for number, kind in enumerate(
            [*_VALUES, "exact"] if main.dtype != "f32" else ["ordinary", "large"]
        ):
            option = number + turn + place
            bias = ("none", "biases")[option // 3 % 2]
            g = replace(main, t=path[option % len(path)], bias=bias, **_ACTIVATIONS[option % 3])
            yield _small(g, option + turn), kind
        for number, kind in enumerate(_ROUTINGS):
            if (
                (number + turn + place) % 2 == 0 and (kind != "idle" or turn % 2 == 0)
            ) or kind == "padded":
                bias = ("biases", "none", "b2", "b1")[(place + turn) % 4]
                yield _small(replace(main, t=path[-1], bias=bias), (place + turn) % 4), kind
    for t in 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 255, 256, 257, 513:
        yield from some(Moe(t, 128, 64, experts=12, top_k=3), "loads")
    for place, (experts, top_k) in enumerate(sorted({(r.experts, r.k) for r in ROUTERS})):
        g = Moe((61, 2, 600)[place % 3], 64, 32, experts=experts, top_k=top_k)
        yield from some(g, "routers")
    for place, (k, n) in enumerate([(1, 1), (7, 3), (100, 33), (72, 40), (96, 160), (160, 96),
            (320, 192), (416, 352), (2880, 96), (64, 2880), (7168, 32), (32, 14336)]):  # fmt: skip
        yield from some(Moe((3, 70, 1, 300)[place % 4], k, n), "tails", 2)
    for place, (k, n) in enumerate([(272, 144), (192, 320), (144, 208), (448, 64)]):
        yield from some(Moe(_PATHS[place][0], k, n, format="e4m3"), "tails")
    for t, top_k in (8200, 8), (65537, 2):
        yield from some(Moe(t, 32, 32, experts=16, top_k=top_k), "many-rows", 2)
    # Qwen3-30B-A3B. With 4,096 tokens it takes NumPy too long: `make bench` generates that.
    for t in 1, 16, 256:
        yield Moe(t, 2048, 768, experts=128, top_k=8, dtype="bf16", format="plain"), "model"


def drafts() -> Iterable[Draft]:
    return distinct(starmap(draft, _points()))
