"""The cases of rope and rope_apply, which share their shapes and their kinds of values."""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from itertools import cycle, product
from typing import Annotated, Any

import click
import numpy as np

from kernelgate.dtypes import BF16, F16, F32, I32, cast, label
from kernelgate.errors import GateError
from kernelgate.tiled import Shape

from ...define import popular
from ...define.draws import Draws
from ...define.geometry import COUNT, Count, FloatType, converted, require
from ...define.operation import Arrays, Draft

CONTEXT = "original_max_position_embeddings"
LAST_POSITION = 2**20 - 1
DTYPES = (BF16, F16, F32)
MODES = ("half", "interleaved")
LAYOUTS = ("BSND", "SBND", "BNSD")
EDGES = [2**power + step for power in (8, 11, 15, 16) for step in (-1, 0, 1)]
PACKED = [3, 4, 5, 0, 1, 2, 2, 2, 900, 7, 0, 0]

Values = Callable[[Draws, str, Shape], np.ndarray]  # makes q or k, as BSND
Positions = Callable[[Draws, Shape], np.ndarray]


def _counting(draw: Draws, shape: Shape, start: int = 0) -> np.ndarray:
    return np.broadcast_to(start + np.arange(shape[1]), shape)


def scattered(draw: Draws, shape: Shape, last: int = 4095) -> np.ndarray:
    return draw.integers("positions", shape, 0, last)


def listed(*positions: int) -> Positions:
    return lambda draw, shape: np.resize(positions, shape)


@dataclass(frozen=True)
class Layer:
    """What a case turns. Only `rope` uses `angles` and `positions`."""

    name: str
    hazard: str
    dtype: np.dtype = BF16
    batch: int = 1
    tokens: int = 5
    heads: tuple[int, int] = (2, 1)  # of q and of k
    width: int = 128
    mode: str = "half"
    layout: str = "BSND"
    values: Values = Draws.normal
    angles: Mapping[str, Any] = field(default_factory=lambda: {"theta": 1e4})
    positions: Positions = scattered
    tiled: bool = False  # only a few tokens and heads are stored
    timed: bool = False
    shares_draws: bool = False  # with other such layers, so that equal tiles are stored once

    def shape(self, heads: int, tokens: int) -> Shape:
        sizes = {"B": self.batch, "S": tokens, "N": heads, "D": self.width}
        return tuple(sizes[axis] for axis in self.layout)

    @property
    def stored_tokens(self) -> int:
        return min(self.tokens, 11) if self.tiled else self.tokens

    @property
    def stored_batch(self) -> int:
        return min(self.batch, 7 if self.tokens == 1 else 3) if self.tiled else self.batch


def _q_and_k(draw: Draws, layer: Layer) -> Arrays:
    def tensor(name: str, heads: int) -> np.ndarray:
        shape = layer.stored_batch, layer.stored_tokens, min(heads, 3 if layer.tiled else heads)
        values = layer.values(draw, name, (*shape, layer.width))
        in_layout = values.transpose(["BSND".index(axis) for axis in layer.layout])
        return np.ascontiguousarray(cast(in_layout, layer.dtype))

    return {name: tensor(name, heads) for name, heads in zip("qk", layer.heads, strict=True)}


def _with_positions(draw: Draws, layer: Layer) -> Arrays:
    positions = layer.positions(draw, (layer.stored_batch, layer.stored_tokens))
    return _q_and_k(draw, layer) | {"positions": np.ascontiguousarray(positions, I32)}


def _with_tables(draw: Draws, layer: Layer, tables: Values) -> Arrays:
    halves = tables(draw, "tables", (layer.stored_tokens, layer.width // 2))
    cos, sin = cast(np.tile(halves, 2), layer.dtype)
    return _q_and_k(draw, layer) | {"cos": cos, "sin": sin}


def _any_angles(draw: Draws, name: str, shape: Shape) -> np.ndarray:
    """Points all round the circle, from a half-angle's tangent: no sine, so the bits are fixed."""
    t = draw.uniform(name, shape)
    return np.stack([1 - t * t, 2 * t]) / (1 + t * t) * draw.signs("side", shape)


def _first_angles(draw: Draws, name: str, shape: Shape, theta: float) -> np.ndarray:
    """A model's tables, on a grid so coarse that the last bits of a sine cannot matter."""
    angles = np.arange(shape[0])[:, None] * theta ** (-np.arange(shape[1]) / shape[1])
    return np.rint(np.stack([np.cos(angles), np.sin(angles)]) * 2**24) / 2**24


def _draft(
    op: str, layer: Layer, inputs: Callable[[Draws], Arrays], params: Mapping[str, Any]
) -> Draft:
    (q_heads, k_heads), tokens = layer.heads, layer.tokens
    options = {"mode": layer.mode, "layout": layer.layout}
    options = {name: v for name, v in options.items() if v not in (MODES[0], LAYOUTS[0])}
    sizes = f"b{layer.batch}-s{tokens}-h{q_heads}+{k_heads}-d{layer.width}"
    q, k = layer.shape(q_heads, tokens), layer.shape(k_heads, tokens)
    tables = dict.fromkeys(["cos", "sin"], (tokens, layer.width))
    whole = {"q": q, "q_out": q, "k": k, "k_out": k}
    whole |= {"positions": (layer.batch, tokens)} if op == "rope" else tables
    return Draft(
        f"{op}/{label(layer.dtype)}/{layer.name}/{'-'.join([sizes, *options.values()])}",
        layer.hazard,
        lambda draw: inputs(draw.shared(op) if layer.shares_draws else draw),
        {**params, **options},
        repeated=whole if layer.tiled else {},
        flops=3 * layer.batch * tokens * sum(layer.heads) * layer.width if layer.timed else None,
    )


def rope_draft(layer: Layer) -> Draft:
    return _draft("rope", layer, partial(_with_positions, layer=layer), layer.angles)


def rope_apply_draft(layer: Layer, tables: Values = _any_angles) -> Draft:
    return _draft("rope_apply", layer, partial(_with_tables, layer=layer, tables=tables), {})


def _within(limit: float) -> Values:
    return partial(Draws.uniform, low=-limit, high=limit)


def _with_odd_heads(draw: Draws, name: str, shape: Shape, value: float) -> np.ndarray:
    values = draw.normal(name, shape)
    values[:, 1::2, -1] = value
    return values


def _outliers(draw: Draws, name: str, shape: Shape) -> np.ndarray:
    return np.ldexp(draw.normal(name, shape), draw.integers(f"{name} size", shape, -8, 8))


VALUE_KINDS = (
    ("near-f16-limit", "Sums of |terms| just fit f16.", _within(30000), [F16]),
    ("huge", "Values beyond f16's range.", _within(2.0**100), [BF16, F32]),
    ("tiny", "Values below f16's range.", _within(2.0**-80), [BF16, F32]),
    ("subnormal", "f16 subnormals must survive.", _within(2.0**-14), [F16]),
    ("outliers", "A small value beside a large one.", _outliers, DTYPES),
    ("nan-heads", "NaN stays in its head.", partial(_with_odd_heads, value=np.nan), [BF16]),
    ("zero-heads", "Zeros are written too.", partial(_with_odd_heads, value=0), [F16]),
)


def _every_kind(draw: Draws, name: str, shape: Shape, dtype: np.dtype) -> np.ndarray:
    """The tokens of each sequence take the type's kinds of values in turn."""
    kinds = [Draws.normal, *(values for _, _, values, dtypes in VALUE_KINDS if dtype in dtypes)]
    kinds += [partial(_with_odd_heads, value=value) for value in (np.nan, 0)]
    each = (kinds[t % len(kinds)](draw, f"{name} {t}", shape)[:, 1] for t in range(shape[1]))
    return np.stack(list(each), axis=1)


def _required() -> Iterator[Layer]:
    first = Layer("first-tokens", "Small values at the first positions.", positions=_counting)
    model = replace(first, heads=(4, 4), values=_within(0.1), angles={"theta": 5e6})
    for layout, mode in product(LAYOUTS, MODES):
        yield replace(model, layout=layout, mode=mode)
    for mode in MODES:
        yield replace(first, dtype=F32, tokens=4, heads=(2, 2), width=16, mode=mode)


def _shared() -> Iterator[Layer]:
    hazard = "Batch, tokens and both head counts differ, so every stride shows."
    strides = Layer("strides", hazard, batch=2, tokens=5, heads=(6, 3), width=32)
    for dtype, layout, mode in product(DTYPES, LAYOUTS, MODES):
        if dtype == BF16 or (dtype == F16) == (mode == "half"):
            yield replace(strides, dtype=dtype, layout=layout, mode=mode)
    hazard = "Batch and tokens are equal, so no shape gives the layout away."
    yield replace(strides, name="square", hazard=hazard, tokens=2, layout="SBND")

    hazard = "A head whose halves fill no whole vector or warp."
    for n, width in enumerate((2, 6, 20, 40, 66, 72, 80, 96, 130, 576, 256, 192)):
        # Past position 7 a narrow head's angles get a wider allowance, so these stay early.
        positions = partial(scattered, last=4095 if width >= 32 else 7)
        layer = Layer("widths", hazard, batch=1 + n % 2, tokens=3, width=width, positions=positions)
        yield replace(layer, dtype=DTYPES[n % 3], layout=LAYOUTS[n // 4])
        if n % 2 == 0:
            yield replace(layer, dtype=DTYPES[(n + 2) % 3], mode="interleaved")

    hazard = "Counts of tokens and heads that fill no whole block or group of heads."
    for n, (batch, tokens, heads) in enumerate((
        (1, 1, (1, 1)), (7, 1, (7, 1)), (1, 3, (2, 5)), (1, 2, (33, 11)), (1, 1, (129, 1)),
        (3, 17, (1, 1)), (1, 65, (2, 1)),
    )):  # fmt: skip
        yield Layer("tails", hazard, DTYPES[n % 3], batch, tokens, heads, 32, MODES[n % 2])

    for name, hazard, values, dtypes in VALUE_KINDS:
        yield from (Layer(name, hazard, dtype, width=64, values=values) for dtype in dtypes)

    model = Layer("model", "A model's heads.", heads=(32, 8), tiled=True, timed=True)
    yield model
    yield replace(model, tokens=8192)
    yield replace(model, tokens=2048, layout="BNSD", mode="interleaved", timed=False)
    hazard = "More tokens than grid.y holds."
    yield Layer("long", hazard, F16, tokens=65543, heads=(2, 1), width=32, tiled=True)

    hazard = "Token by token, every kind of values; for rope, at early and late positions."
    spread = listed(4000, LAST_POSITION, 1, 65537, 257, 0, 32769, 2049, 131071)
    mixed = Layer("paths", hazard, batch=2, tokens=7, width=64, positions=spread, shares_draws=True)
    for dtype, layout, mode in product(DTYPES, LAYOUTS, MODES):
        values = partial(_every_kind, dtype=dtype)
        yield replace(mixed, dtype=dtype, layout=layout, mode=mode, values=values)

    hazard = "One token, or one sequence, more than a block, a wave or a grid holds."
    for rows, dtype in zip(popular.MANY_ROWS[1::2], cycle(DTYPES)):
        width = min(64, 2**22 // (rows - 1))
        yield Layer("many-tokens", hazard, dtype, 1, rows, (1, 1), width, tiled=True)
    yield Layer("many-sequences", hazard, BF16, 2**16 + 1, 1, (1, 1), 32, tiled=True)


def _popular(dtype: np.dtype, heads: int, kv_heads: int, width: int) -> Layer:
    hazard = "A model's heads often have a kernel of their own."
    return Layer(
        "popular", hazard, dtype, 1, 3, (heads, kv_heads), width, tiled=True, shares_draws=True
    )


def _llama3(factor: float) -> dict[str, Any]:
    bands = {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    return {"rope_type": "llama3", "factor": factor, **bands, CONTEXT: 8192}


def _yarn(factor: float, context: int, attention_factor: float, **others: Any) -> dict[str, Any]:
    ramp = {"beta_fast": 32.0, "beta_slow": 1.0, "truncate": True} | others
    gain = {"attention_factor": attention_factor}
    return {"rope_type": "yarn", "factor": factor, **gain, **ramp, CONTEXT: context}


# By name: the head's width, theta and the scaling.
SCALINGS: dict[str, tuple[int, float, dict[str, Any]]] = {
    "linear-8": (128, 1e6, {"rope_type": "linear", "factor": 8.0}),
    "linear-2.5": (64, 1e4, {"rope_type": "linear", "factor": 2.5}),
    "llama3.1": (128, 5e5, _llama3(8.0)),
    "llama3.2": (64, 5e5, _llama3(32.0)),
    "llama3-other-bands": (
        96,
        1e5,
        _llama3(6.0) | {"low_freq_factor": 2.0, "high_freq_factor": 16.0, CONTEXT: 4096},
    ),
    "yarn-qwen": (128, 1e6, _yarn(4.0, 32768, 1.138629)),
    "yarn-deepseek": (64, 1e4, _yarn(40.0, 4096, 1.0)),
    "yarn-gpt-oss": (64, 1.5e5, _yarn(32.0, 4096, 1.346574, truncate=False)),
    "yarn-other-betas": (80, 5e4, _yarn(3.0, 2048, 0.9, beta_fast=16.0, beta_slow=2.0)),
    "yarn-ramp-from-0": (64, 1e4, _yarn(4.0, 128, 1.138629)),
    "yarn-ramp-past-end": (64, 1e4, _yarn(4.0, 131072, 1.138629)),
}


def _long_contexts() -> Iterator[Layer]:
    hazard = "Pair 0 has an exact angle, which a sine without range reduction misses."
    for last, theta in (131071, 5e5), (LAST_POSITION, 5e6):
        at_end = partial(_counting, start=last - 4)
        layer = Layer(f"to-{last}", hazard, heads=(4, 4), angles={"theta": theta}, positions=at_end)
        yield from (replace(layer, dtype=dtype) for dtype in DTYPES)
    anywhere = partial(scattered, last=LAST_POSITION)
    for dtype, mode in product(DTYPES, MODES):
        yield Layer("anywhere", hazard, dtype, 2, 16, (1, 1), 64, mode, positions=anywhere)

    hazard = "Positions that bf16, f16 and 16-bit integers cannot hold."
    edges, packed = listed(*EDGES), listed(*PACKED)
    for dtype in BF16, F32:
        layer = Layer("position-edges", hazard, dtype, tokens=12, width=64, positions=edges)
        yield layer
        yield replace(
            layer, name="packed", hazard="Positions restart and repeat.", positions=packed
        )
    for theta in 100, 1e7, 1e8, 1234567.0:
        hazard = "Small and large thetas, and one that 16 bits cannot hold."
        yield Layer(f"theta-{theta:.0f}", hazard, F32, angles={"theta": float(theta)})


def _partial_rotations() -> Iterator[Layer]:
    hazard = "Only rotary_dim elements turn, and the rest are copied."
    for n, (width, rotary_dim) in enumerate(
        ((128, 64), (256, 64), (80, 32), (96, 24), (70, 32), (64, 62), (64, 2), (64, 64))
    ):
        layer = Layer(
            f"rotary-{rotary_dim}",
            hazard,
            batch=2,
            tokens=3,
            width=width,
            angles={"theta": 1e4, "rotary_dim": rotary_dim},
            positions=partial(scattered, last=4095 if rotary_dim >= 32 else 7),
        )
        yield replace(layer, dtype=DTYPES[n % 3], layout=LAYOUTS[n % 3])
        yield replace(layer, dtype=DTYPES[(n + 2) % 3], mode="interleaved")


def _scalings() -> Iterator[Layer]:
    hazard = "Each band of frequencies has its own scaling, which late positions magnify."
    spread = listed(0, 1, 37, 1000, 8191, 32769, 131071, LAST_POSITION)
    partly = {"linear-2.5": F16, "llama3.2": F16, "yarn-gpt-oss": BF16, "yarn-other-betas": F32}
    for n, (name, (width, theta, scaling)) in enumerate(SCALINGS.items()):
        angles = {"theta": theta, "scaling": scaling}
        layer = Layer(name, hazard, F32, 1, 8, (1, 1), width, angles=angles, positions=spread)
        yield layer
        yield replace(layer, dtype=BF16, mode=MODES[n % 2], layout=LAYOUTS[n % 3])
        if dtype := partly.get(name):
            narrow = "Scaling follows rotary_dim, and leaves the copied elements alone."
            angles = angles | {"rotary_dim": width}
            yield replace(layer, hazard=narrow, dtype=dtype, width=2 * width, angles=angles)


def _decoding() -> Iterator[Layer]:
    hazard = "One late token a sequence often takes a path of its own, with every option."
    late = listed(100003, 8191, 70001)
    for n, name in enumerate(("llama3.1", "yarn-qwen", "linear-8")):
        width, theta, scaling = SCALINGS[name]
        angles = {"theta": theta, "scaling": scaling}
        layer = Layer(
            f"decode-{name}", hazard, tokens=1, width=width, angles=angles, positions=late
        )
        yield replace(layer, dtype=DTYPES[n])
        yield replace(layer, dtype=F32, batch=3, mode="interleaved")


def rope_drafts() -> Iterator[Draft]:
    for layers in _required, _shared, _long_contexts, _partial_rotations, _scalings, _decoding:
        yield from map(rope_draft, layers())
    for dtype in DTYPES:
        yield from (rope_draft(_popular(dtype, *heads)) for heads in popular.HEADS)
        for *heads, turned in (96, 8, 128, 64), (16, 2, 256, 64):  # GLM-4.5 and Qwen3-Next
            layer, angles = _popular(dtype, *heads), {"theta": 1e6, "rotary_dim": turned}
            yield rope_draft(replace(layer, name=f"popular/rotary-{turned}", angles=angles))


def rope_apply_drafts() -> Iterator[Draft]:
    for layer in _required():
        yield rope_apply_draft(layer, partial(_first_angles, theta=layer.angles["theta"]))
    yield from map(rope_apply_draft, _shared())
    one_of_each_width = {heads[2]: heads for heads in reversed(popular.HEADS)}.values()
    for dtype in DTYPES:
        for heads in popular.HEADS if dtype == BF16 else one_of_each_width:
            yield rope_apply_draft(_popular(dtype, *heads))
        hazard = "Tables may carry a gain: neither follows from the other."
        layer = Layer("scaled-tables", hazard, dtype)
        yield rope_apply_draft(layer, lambda *request: 1.35 * _any_angles(*request))
        layer = Layer("slow-pairs", "Where cos is 1, only one rounding is left.", dtype, tokens=9)
        yield rope_apply_draft(layer, partial(_first_angles, theta=1e8))


# The keys that `explicit_scaling` reads or can do without.
SCALING_KEYS = {
    "rope_type", "type", "factor", CONTEXT, "low_freq_factor", "high_freq_factor", "beta_fast",
    "beta_slow", "truncate", "attention_factor", "mscale", "mscale_all_dim",
}  # fmt: skip

_POSITIVE = click.FloatRange(2.0**-10, 2.0**20)


def _json_object(text: str) -> Mapping[str, Any]:
    scaling = json.loads(text)
    if not isinstance(scaling, Mapping):
        raise ValueError("it is no JSON object")
    return scaling


def mscale(factor: float, weight: float = 1) -> float:
    """YaRN's gain. It is rounded, because the last bit of a logarithm depends on the machine."""
    return round(0.1 * weight * math.log(max(factor, 1)) + 1, 12)


def rope_type_of(given: Mapping[str, Any]) -> str:
    return given.get("rope_type", given.get("type", "default"))


def explicit_scaling(given: Mapping[str, Any], context: int) -> dict[str, Any] | None:
    """A Hugging Face `rope_scaling`, completed as transformers does; None if nothing is scaled.

    `context` is the model's max_position_embeddings.
    """

    def value(key: str, default: Any = None, kind: click.ParamType[Any] = _POSITIVE) -> Any:
        found = default if given.get(key) is None else given[key]
        require(found is not None, f"{rope_type} scaling lacks {key}")
        return converted(key, found, kind)

    rope_type = rope_type_of(given)
    if rope_type in ("default", "mrope"):
        return None
    if rope_type == "linear":
        return {"rope_type": rope_type, "factor": value("factor")}
    original = value(CONTEXT, context, COUNT)
    common = {"rope_type": rope_type, CONTEXT: original}
    if rope_type == "llama3":
        low, high = value("low_freq_factor"), value("high_freq_factor")
        require(low < high, "llama3 scaling needs low_freq_factor under high_freq_factor")
        return common | {
            "factor": value("factor"),
            "low_freq_factor": low,
            "high_freq_factor": high,
        }
    if rope_type == "yarn":
        factor = value("factor", context / original if "factor" in given else None)
        gain = mscale(factor)
        if given.get("mscale") and given.get("mscale_all_dim"):
            gain = mscale(factor, value("mscale")) / mscale(factor, value("mscale_all_dim"))
        return common | {
            "factor": factor,
            "attention_factor": value("attention_factor", gain, click.FloatRange(1 / 8, 8)),
            "beta_fast": value("beta_fast") if given.get("beta_fast") else 32.0,
            "beta_slow": value("beta_slow") if given.get("beta_slow") else 1.0,
            "truncate": value("truncate", "truncate" not in given, click.BOOL),
        }
    raise GateError(f"scaling of type {rope_type!r} is none of linear, llama3 and yarn")


_HEAD, _HUNTED_HEAD = click.IntRange(2, 4096), range(2, 1025, 2)
_HUNTED_HEADS = range(1, 258)
_HUNTED_SCALINGS = [scaling for _, _, scaling in SCALINGS.values()]


@dataclass(frozen=True)
class RopeGeometry:
    batch: Count
    tokens: Count
    heads: Annotated[int, COUNT, _HUNTED_HEADS]
    head_dim: Annotated[int, _HEAD, _HUNTED_HEAD]
    _: KW_ONLY
    kv_heads: Annotated[int | None, COUNT, _HUNTED_HEADS] = None
    dtype: FloatType = None
    theta: Annotated[float, click.FloatRange(2, 1e12), (5e5, 1e6)] = 1e4
    context: Annotated[int, click.IntRange(1, LAST_POSITION + 1), (4096, 1 << 20)] = 131072
    rotary_dim: Annotated[int | None, _HEAD, _HUNTED_HEAD] = None
    mode: Annotated[str, click.Choice(MODES)] = "half"
    layout: Annotated[str, click.Choice(LAYOUTS, case_sensitive=False)] = "BSND"
    scaling: Annotated[
        Mapping[str, Any] | None, click.types.convert_type(_json_object), _HUNTED_SCALINGS
    ] = None

    def __post_init__(self) -> None:
        require(self.head_dim % 2 == self.turned % 2 == 0, "head_dim and rotary_dim must be even")
        require(self.turned <= self.head_dim, "rotary_dim is more than head_dim")
        if self.scaling:
            unknown = sorted(self.scaling.keys() - SCALING_KEYS)
            require(not unknown, f"scaling has no key {', '.join(unknown)}")
            require(self.scaling.keys() & {"rope_type", "type"}, "scaling lacks rope_type")
            explicit_scaling(self.scaling, self.context)

    @property
    def turned(self) -> int:
        return self.rotary_dim or self.head_dim


def _layers(g: RopeGeometry) -> Iterator[Layer]:
    """For each type, an ordinary layer and then the kinds of values."""
    angles: dict[str, Any] = {"theta": g.theta}
    if g.turned < g.head_dim:
        angles["rotary_dim"] = g.turned
    if scaling := explicit_scaling(g.scaling or {}, g.context):
        angles["scaling"] = scaling
    # So far out, the error of a scaled angle could carry a sum past f16's range, as a gain does.
    amplified = scaling and (scaling.get("attention_factor", 1) > 1 or g.context > 1 << 17)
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
