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
    """Most tokens name one expert twice, so its load is more than the tokens."""
    ids = _even(draw, tokens, g)
    ids[1::4, -1] = ids[1::4, 0]
    ids[np.arange(tokens) % 4 != 1, :2] = g.experts // 2
    return ids


@dataclass(frozen=True)
class Kind:
    hazard: str
    values: str = "ordinary"
    routing: Routing = _even
    is_deep: bool = False  # the tokens read blocks all along K, whose scales have a period of 3
    x_factor: float = 1.0
    w_factor: float = 1.0


_VALUES = {
    "ordinary": "Ordinary values, some of them past the limit.",
    "exact": "No stage needs rounding, so one wrong weight or a 16-bit sum over the experts shows.",
    "sparse": "One term in each sum, so that a wrong activation or bias shows in every profile.",
    "holes": "Outliers and zero rows; routing weights of 0, and negative ones.",
    "large": "Gates where exp overflows; activations near the top of f16's range, or past it.",
    "faint": "Dead experts, whose weights or scales are subnormal in f16, or far smaller.",
}
_ROUTINGS = {
    "crowded": Kind("All tokens take the last expert, and most have none.", "exact", _crowded),
    "padded": Kind("An id of -1 adds nothing, whatever its weight.", "exact", _padded),
    "twice": Kind("An expert that is named twice counts twice.", "exact", _twice),
    "idle": Kind("Every id is -1.", routing=lambda _, tokens, g: np.full((tokens, g.top_k), -1)),
}
KINDS = {name: Kind(hazard, name) for name, hazard in _VALUES.items()} | _ROUTINGS | {
    "same-sign": Kind("Equal terms, on which a 16-bit accumulator stalls.", "same-sign"),
    "last-bits": Kind("One term in each sum, whose x is far from any bf16.", "sparse",
        x_factor=(8 + 3 / 128) / 7),
    "past-f16": Kind("Activations and weights that f16 cannot hold.", "sparse",
        x_factor=2.0**14, w_factor=2.0**19),
    "deep": Kind("A product that is split, or has more scales than are fetched at once.", "exact",
        is_deep=True),
    "model": Kind("A layer of a real model."),
    "loads": Kind("An expert's load is on either side of a tile.", "exact", _crowded),
    "routers": Kind("The popular counts of experts, and of choices.", "exact"),
    "tails": Kind("K and N that fill no whole vector, tile or block of scales."),
    "large-experts": Kind("Experts so large that 512 of them pass 2^31 elements.", "exact"),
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
    is_blocked, periods = g.format == "e4m3", [13, 5]
    if name in ("routers", "model") and 13 * g.top_k < g.experts:  # most experts should be used
        periods = [61, 31, *periods]
    tokens = next((t for t in periods if t * g.top_k * (g.k + g.n) <= 3 << 18), 3)
    rows = next(p for p in ((640, 896, 1408) if is_blocked else (251, 257)) if g.n % p)
    rows = 2 * g.n if 2 * g.n <= max(rows, 384) else rows
    columns = min(g.k, 3 * fp8.BLOCK if is_blocked else 37)
    if name in ("deep", "same-sign"):  # long rows, so few of them
        tokens, rows, columns = 7, 7 if name == "deep" else 1, min(g.k, 5)
    experts = [
        next((count for count, most in counts if size <= most), 1)
        for size, counts in (
            (rows * g.k, [(5, 1 << 14), (3, 1 << 23)]),
            (columns * g.n, [(7, 1 << 13), (3, 1 << 23)]),
        )
    ]
    return _shapes(g, min(g.t, tokens), tuple(min(e, g.experts) for e in experts), rows, columns)


def _size(g: Moe, name: str, values: str) -> float:
    """Of a matrix's largest weights. Gates and ups pass the limit, and y stays within f16."""
    is_first = name == "w1"
    if values == "exact":  # silu keeps a gate of 32 or more, and gives nothing for its negative
        return 32 if is_first else 2.0 ** (-4 if g.limit else -10)
    octaves = (g.k if is_first else g.n).bit_length()
    if values == "same-sign":  # gates reach 64 at most, and y stays within f16
        return 2.0 ** ((5 if is_first else 0) - octaves)
    spread = 1 if values == "sparse" else 2.0 ** (2 - octaves // 2)
    if values == "large":
        return spread * (1 if is_first else 1 / 16)
    return spread * (min((g.limit or 3) / 3, 4) if is_first else 1 / 4)


def _matrices(draw: Draws, g: Moe, name: str, kind: Kind, tiles: dict[str, Shape]) -> Arrays:
    """Each expert, and each block of it, has a scale of its own."""
    (count, height, _), terms = tiles[name], g.k if name == "w1" else g.n
    draw, shape = draw.shared(f"moe/{name}/{count}x{height}x{terms}"), (count, height, terms)
    values, blocks = kind.values, tiles.get(f"{name}_scale", (count, 1, 1))
    if values == "exact":
        levels = draw.integers("levels", shape, -2, 2).astype(float)
        in_turn = np.indices(blocks).sum(axis=0) % 3 - 1
        scales = np.ldexp(1.0, in_turn if kind.is_deep else draw.integers("scales", blocks, 0, 1))
    elif values == "same-sign":  # w1 repeats one row, so the second product's terms are equal too
        levels = draw.uniform("levels", (count, height, 1), 0.25, 1) * np.ones(shape)
        scales = draw.uniform("scales", (count, 1, 1), 0.5, 1) * np.ones(blocks)
    else:
        levels = draw.uniform("levels", shape)
        levels[..., [0, -1]] = draw.signs("ends", (count, height, 2))
        scales = draw.signs("signs", blocks) * draw.uniform("scales", blocks, 0.25, 1)
    scales *= _size(g, name, values) * kind.w_factor
    if values == "sparse" and name == "w2":
        levels *= np.arange(terms) == draw.integers("live", (count, height, 1), 0, terms - 1)
    if values == "faint":
        dead = -18 if g.dtype == "f16" else -76 if name == "w1" else -30
        exponents = [0, dead, -12] if name == "w1" else [-12, 0, dead]
        scales = np.ldexp(scales, np.resize(exponents, (count, 1, 1)))
    if g.format == "plain":
        return {name: cast(levels * scales, DTYPES[str(g.dtype)])}
    top = 1 if values == "exact" else fp8.LARGEST if g.format == "e4m3" else fp4.LARGEST
    if g.format == "e4m3":
        return {name: cast(top * levels, E4M3), f"{name}_scale": cast(scales / top, F32)}
    stored = fp4.pack_scales(1.5 * np.abs(scales) / top, "mxfp4")
    return {name: fp4.pack(top * levels), f"{name}_scale": stored}


def _activations(draw: Draws, g: Moe, kind: Kind, shape: Any) -> np.ndarray:
    evenly = g.k - 1 - np.arange(shape[0]) * g.k // shape[0]
    places = evenly if kind.is_deep else (hot_places(draw, shape) + g.t) % g.k
    values, is_hot = kind.values, np.arange(g.k) == places[:, None]
    if values in ("exact", "sparse"):
        return draw.signs("x", shape) * is_hot * (1 if values == "exact" else 7 * kind.x_factor)
    if values == "same-sign":
        return draw.uniform("x", (shape[0], 1), 1, 2) * np.ones(shape)
    if values == "holes":
        x = with_outliers(draw, shape).clip(-12, 12)
        x[1::3], x[::3, : g.k // 2] = 0, 0
        return x
    x = draw.normal("x", shape).clip(-3, 3)
    x[:, [0, -1]] = 3.5 * draw.signs("ends", (shape[0], 2))
    if g.format == "e4m3":  # values that its quantizer keeps, so profile fp8 has useful bounds
        x[:, :: fp8.BLOCK] = np.copysign(3.5, x[:, :: fp8.BLOCK])
        x = fp8.quantized(x, fp8.BLOCK)
    if values == "large":  # by one term, so that no gate is a small difference of large ones
        peaks = np.resize([100 if g.dtype == "f16" else 12800, -100], (len(x), 1))
        x = np.where(is_hot, peaks / _size(g, "w1", values), x)
    return x


def _routing_weights(draw: Draws, g: Moe, values: str, shape: Any) -> np.ndarray:
    if values == "exact":  # so far apart that x's type cannot hold the sum
        return np.ldexp(
            1.0, draw.integers("weights", shape, -2, 0) * (4 if g.dtype == "f16" else 3)
        )
    weights = draw.uniform("weights", shape, 0.25, 1.5) / math.sqrt(g.top_k)
    if values == "sparse":  # one choice carries the sum
        return weights / np.where(
            np.arange(g.top_k) == np.arange(shape[0])[:, None] % g.top_k, 1, 64
        )
    return weights * np.resize([-1, 1, 0, 1, 1] if values == "holes" else 1, shape)


def _inputs(draw: Draws, g: Moe, kind: Kind, tiles: dict[str, Shape]) -> Arrays:
    dtype, values = DTYPES[str(g.dtype)], kind.values
    arrays = {
        "x": cast(_activations(draw.shared(f"moe/x/{g.k}"), g, kind, tiles["x"]), dtype),
        "ids": kind.routing(draw, tiles["ids"][0], g).astype(I32),
        "weights": cast(_routing_weights(draw, g, values, tiles["ids"]), F32),
        **_matrices(draw, g, "w1", kind, tiles),
        **_matrices(draw, g, "w2", kind, tiles),
    }
    for name in _BIASES[g.bias or "none"]:
        bias = draw.shared("moe/bias").uniform(name, tiles[name], -2, 2)
        whole = 32 * np.rint(bias / 2) if name == "b1" else np.rint(8 * bias)
        arrays[name] = cast(whole if values == "exact" else bias, dtype)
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
    return starmap(draft, crossed(g, ["model", *list(_VALUES)[1:], "same-sign", *_ROUTINGS]))


_PATHS = ((1,), (4, 16, 8, 3), (64, 33, 200, 128), (1030, 4096, 2049))
_ROUTED = ((8, 3), (64, 6), (32, 4), (128, 8))
# On each path, with each type and format. A kernel that takes no option still meets every kind.
_ON_EACH_PATH: tuple[tuple[str, Any], ...] = (
    *((kind, {}) for kind in ("exact", "holes", "large", "faint", "padded", "twice")),
    ("sparse", {"limit": 10.0}),
    ("sparse", {**GPT_OSS, "bias": "biases"}),
    ("exact", {**GPT_OSS, "bias": "biases"}),
    ("padded", {"bias": "b2"}),
    ("crowded", {}),
)


def _small(g: Moe, turn: int) -> Moe:
    """The least sizes with two blocks of scales along each axis, or else with two tiles."""
    experts, top_k = _ROUTED[turn % len(_ROUTED)]
    k, n = (256, 128 * (1 + (turn % 5 == 0))) if g.format == "e4m3" else (128, 64)
    return replace(g, k=k, n=n, experts=experts, top_k=top_k)


def _between_and_deep(main: Moe, turn: int) -> Iterator[tuple[Moe, str]]:
    """257 to 1,024 tokens; and each product with a long sum, in decoding and not."""
    plain, full = replace(main, bias="none"), replace(main, bias="biases", **GPT_OSS)
    yield _small(replace(plain, t=700), turn), "padded"
    yield _small(replace(full, t=400), turn + 1), "sparse"
    short, long = (128, 1280) if main.format == "e4m3" else (64, 2304)
    for (k, n), (one, other) in ((long, short), (full, plain)), ((short, long), (plain, full)):
        yield replace(one, t=7, k=k, n=n), "deep"
        yield replace(other, t=70, k=k, n=n), "deep"
        yield replace(plain, t=2, k=k, n=n, top_k=1), "same-sign"


def _points() -> Iterator[tuple[Moe, str]]:
    base = Moe(1, 128, 64)
    mains = settled(base, base.choices()[0])
    for (turn, path), (place, main) in product(enumerate(_PATHS), enumerate(mains)):
        other = [("idle", {}), ("ordinary", {**GPT_OSS, "bias": "b1"})][(place + turn) % 2]
        for number, (kind, options) in enumerate([*_ON_EACH_PATH, other], place):
            if main.dtype != "f32" or kind not in ("exact", "faint", "crowded"):
                g = replace(main, t=path[number % len(path)], **{"bias": "none", **options})
                yield _small(g, number + turn), kind
        k, n = ((160, 96), (96, 160), (288, 32), (192, 320))[(turn + place // 3) % 4]
        yield from some(replace(main, t=path[0], k=k, n=n), "tails")
    for place, main in enumerate(mains):
        yield from _between_and_deep(main, place)
    for (experts, top_k), kind, (t, dtype) in product(
        ((16, 1), (8, 2), (256, 8)), ("padded", "twice"), product((9, 300), ("bf16", "f16"))
    ):
        if top_k > 1 or kind == "padded":
            g = Moe(t, 64, 32, experts=experts, top_k=top_k, dtype=dtype)
            yield replace(g, format="plain", bias="none"), kind
    for (turn, path), main in product(enumerate(_PATHS), mains):
        g = _small(replace(main, t=path[0], bias="none"), turn)
        yield from [(g, "last-bits")] * (g.dtype != "bf16" and g.format != "e4m3")
        yield from [(g, "past-f16")] * (g.dtype != "f16" and g.format == "plain")
    yield from some(Moe(29, 128, 128, experts=256, top_k=8, format="e4m3"), "routers", 2)
    for path in _PATHS:
        yield from some(Moe(path[0], 128, 64, experts=16, top_k=1, format="plain"), "sparse", 3)
    for t in 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 255, 256, 257, 513:
        yield from some(Moe(t, 128, 64, experts=12, top_k=3), "loads")
    for place, (experts, top_k) in enumerate(sorted({(r.experts, r.k) for r in ROUTERS})):
        for dtype, t in product(("bf16", "f16"), ((2, 61)[place % 2], 600)):
            format = "mxfp4" if place % 3 == 0 else "plain"
            g = Moe(t, 64, 32, experts=experts, top_k=top_k, dtype=dtype, format=format)
            yield from some(g, "routers")
    for place, (k, n) in enumerate([(1, 1), (7, 3), (100, 33), (72, 40)]):
        yield from some(Moe(_PATHS[place][-1], k, n), "tails", 3)
    for place, (k, n) in enumerate([(2880, 96), (64, 2880), (7168, 32), (32, 14336)]):
        yield from some(Moe((3, 70, 1, 20)[place], k, n, format="plain"), "tails")
    for place, (k, n) in enumerate([(272, 144), (416, 352), (144, 208), (448, 64)]):
        yield from some(Moe(_PATHS[place][0], k, n, format="e4m3"), "tails")
    for place, main in enumerate(mains):
        t, top_k = (8200, 8) if main.dtype == "f32" else (65537 + place % 3 * 9, 2)
        yield from some(replace(main, t=t, k=32, n=32, experts=16, top_k=top_k), "many-rows")
    for main in mains:
        if main.dtype == "bf16" or (main.dtype, main.format) == ("f16", "plain"):
            k, n = (2304, 4352 if main.format == "mxfp4" else 2176)
            yield replace(main, t=3, k=k, n=n, bias="none"), "large-experts"
    # Qwen3-30B-A3B. With 4,096 tokens it takes NumPy too long: `make bench` generates that.
    for t in 1, 16, 256:
        yield Moe(t, 2048, 768, experts=128, top_k=8, dtype="bf16", format="plain"), "model"


def drafts() -> Iterable[Draft]:
    return distinct(starmap(draft, _points()))
