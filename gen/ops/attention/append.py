"""kv_append: stores row t of k and v at slot slots[t] of a paged cache; -1 skips the row.

With scales the caches are e4m3, and hold value / scale, saturated. Either neighbour of a near-tie
passes. Whatever is not written keeps its bits.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Annotated, Any

import click
import numpy as np

from kernelgate.dtypes import DTYPES, E4M3, F16, F32, I64, cast, label

from ...define.axes import index, state, tensor
from ...define.draws import Draws
from ...define.faults import changed
from ...define.geometry import FloatType, require
from ...define.operation import Arrays, Draft, operation
from ...define.popular import HEADS
from ...define.roundings import to_bf16, to_f16, truncated
from ...define.sizes import TYPES
from ...define.traced import either
from ...formats import fp8
from .shapes import Cache, HeadDim, Heads, Page, ValueDim
from .values import K_SCALE, V_SCALE

_MOST_SLOTS = 1 << 20


def _quantized(rows: Any, scale: Any) -> Any:
    """The second form's errors reach to a near-tie, 2^-21 away."""
    quotient = rows / scale
    return np.clip(either(quotient, quotient * (1 + 2.0**-22)), -fp8.LARGEST, fp8.LARGEST)


@operation(
    k="tokens kv_heads channels",
    v="tokens kv_heads value_channels",
    slots=index("tokens", into="pages slots", dtype="i64"),
    k_cache=state("pages slots kv_heads channels"),
    v_cache=state("pages slots kv_heads value_channels"),
    k_scale=tensor("1", "f32"),
    v_scale=tensor("1", "f32"),
)
def kv_append(
    k: Any, v: Any, slots: Any, k_cache: Any, v_cache: Any, k_scale: Any = None, v_scale: Any = None
) -> Any:
    keys = k if k_scale is None else _quantized(k, k_scale)
    values = v if v_scale is None else _quantized(v, v_scale)
    kept, page = slots >= 0, k_cache.shape[1]
    new_keys, new_values = k_cache.copy(), v_cache.copy()
    new_keys[slots[kept] // page, slots[kept] % page] = keys[kept]
    new_values[slots[kept] // page, slots[kept] % page] = values[kept]
    return new_keys, new_values


@dataclass(frozen=True)
class Append:
    tokens: Annotated[int, click.IntRange(1, _MOST_SLOTS // 2), range(1, 9000)]
    kv_heads: Heads
    head_dim: HeadDim
    dtype: FloatType = field(default=None, kw_only=True)
    value_dim: ValueDim = field(default=None, kw_only=True)
    page: Page = field(default=16, kw_only=True)
    pages: Annotated[int | None, click.IntRange(1, _MOST_SLOTS), (300,)] = field(
        default=None, kw_only=True
    )
    cache: Cache = field(default=None, kw_only=True)


_HAZARDS = {
    "model": "A step of a real model.",
    "scattered": "Slots in any order, the first and the last among them.",
    "padded": "Runs of slots that cross pages, among rows whose slot is -1.",
    "all-padding": "Nothing is written.",
    "range": "Values from the subnormals to past the cache's range.",
    "ties": "Each value of e4m3, each midpoint, and values just beside those.",
}


def _slots(name: str, tokens: int, room: int, draw: Draws) -> np.ndarray:
    order = draw.permutation("slots", room)
    if name == "padded":  # neither the first slot nor the last is written, where -1 might land
        slots = (np.arange(tokens) + 1 + order[0] % max(room - tokens - 1, 1)) % room
        return np.where(np.isin(np.arange(tokens) % 7, (1, 5, 6)), -1, slots)
    if name == "scattered":
        order = np.array([*dict.fromkeys([room - 1, 0, *order.tolist()])])
    return np.full(tokens, -1) if name == "all-padding" else order[:tokens]


def _rows(name: str, shape: tuple[int, ...], dtype: np.dtype, scale: float, draw: Draws) -> Any:
    normal = draw.normal(f"rows at {scale}", shape)
    if name == "range":
        powers = (-22, -17, -12, -9, 0, 3, 13) if dtype == F16 else (-100, -17, -12, -9, 0, 3, 60)
        return np.ldexp(normal, np.resize(powers, shape))
    if name == "ties":
        points = np.concatenate(
            [fp8.VALUES, fp8.TIES, fp8.TIES * 1.008, fp8.TIES * 0.992, [464, 480]]
        )
        return (
            np.resize(points[draw.permutation("ties", len(points))], shape)
            * np.sign(normal)
            * scale
        )
    return normal


def _draft(name: str, g: Append) -> Draft:
    dtype, value_dim = DTYPES[g.dtype or "bf16"], g.value_dim or g.head_dim
    pages = g.pages or (g.tokens + g.tokens // 2 * (g.tokens < 1000)) // g.page + 3
    room = pages * g.page
    require(g.tokens <= room, f"{g.tokens} tokens are past the {room} slots of the cache")
    require(room <= _MOST_SLOTS, f"the cache is past {_MOST_SLOTS:,} slots")
    heads = min(g.kv_heads, 3 if room < 1000 else 1)
    channels = 1024 if room * heads <= 32 and g.head_dim <= 128 else 13 if room < 1000 else 3

    def shapes(heads: int, channels: int) -> dict[str, tuple[int, ...]]:
        row = {"k": (heads, min(g.head_dim, channels)), "v": (heads, min(value_dim, channels))}
        pools: dict[str, Any] = {f"{n}_cache": (pages, g.page, *shape) for n, shape in row.items()}
        return {n: (g.tokens, *shape) for n, shape in row.items()} | pools

    def inputs(draw: Draws) -> Arrays:
        tiles, arrays = (
            shapes(heads, channels),
            {"slots": _slots(name, g.tokens, room, draw).astype(I64)},
        )
        scales = (0.25, 2.0) if name == "ties" else (K_SCALE, V_SCALE)
        for n, scale in zip("kv", scales, strict=True):
            arrays[n] = cast(_rows(name, tiles[n], dtype, scale, draw), dtype)
            old = draw.normal(f"{n}_cache", tiles[f"{n}_cache"])
            old.flat[::29], old.flat[5::31] = -0.0, np.nan
            arrays[f"{n}_cache"] = cast(old, E4M3 if g.cache else dtype)
            arrays |= {f"{n}_scale": np.full(1, scale, F32)} if g.cache else {}
        return arrays

    sizes = f"{g.tokens}x{g.kv_heads}x{g.head_dim}" + f"v{value_dim}" * (value_dim != g.head_dim)
    elements = g.tokens * g.kv_heads * (g.head_dim + value_dim)
    return Draft(
        f"kv_append/{label(dtype)}/{name}/{'e4m3/' * bool(g.cache)}{sizes}-{pages}p{g.page}",
        _HAZARDS[name],
        inputs,
        repeated=shapes(g.kv_heads, 4096),
        tiles=shapes(heads, channels),
        flops=elements if name == "model" else None,
        moved=elements * (dtype.itemsize + (1 if g.cache else dtype.itemsize))
        if name == "model"
        else None,
    )


def _cases() -> Iterator[Draft]:
    shapes = [
        (1, 8, 128, 128),
        (5, 2, 64, 64),
        (33, 5, 80, 80),
        (3, 1, 576, 512),
        (130, 4, 256, 256),
    ]
    shapes += [(17, 7, 96, 96), (9, 16, 192, 128)]
    turns = product(["scattered", "padded", "range"], [None, "e4m3"], TYPES, range(3))
    for turn, (name, cache, dtype, _) in enumerate(turns):
        *sizes, value_dim = shapes[turn % 7]
        sizes[0] += 6 * (name == "padded")
        page = (16, 1, 64, 256)[turn % 4]
        yield _draft(
            name, Append(*sizes, dtype=label(dtype), value_dim=value_dim, page=page, cache=cache)
        )
    for dtype in TYPES:
        yield _draft("ties", Append(9, 2, 128, dtype=label(dtype), pages=1, cache="e4m3"))
    for turn, (heads, dim) in enumerate(sorted({(kv_heads, dim) for _, kv_heads, dim in HEADS})):
        yield _draft(
            "padded", Append(7, heads, dim, page=8, pages=5, cache=[None, "e4m3"][turn % 3 == 0])
        )
    for cache, dtype, dim in product([None, "e4m3"], TYPES, (7, 36, 64, 100, 128, 256)):
        yield _draft("padded", Append(11, 1, dim, dtype=label(dtype), pages=2, cache=cache))
    for cache in None, "e4m3":
        yield _draft("all-padding", Append(3, 2, 64, cache=cache))
        yield _draft("scattered", Append(4, 3, 36, dtype="f16", page=48, cache=cache))
        yield _draft(
            "scattered",
            Append(70, 1, 64, page=1 if cache else 16, pages=66000 if cache else 4200, cache=cache),
        )
        yield from (_draft("model", Append(n, 8, 128, cache=cache)) for n in (1, 64, 8192))
    yield _draft("scattered", Append(0, 2, 64))


def _at_shape(g: Append) -> Iterator[Draft]:
    names = [name for name in _HAZARDS if g.cache or name != "ties"]
    for dtype, name in product([g.dtype] if g.dtype else map(label, TYPES), names):
        yield _draft(name, replace(g, dtype=dtype))


def _sent(where: Any) -> dict[str, Any]:
    """`where` gives each row's slot, from the true one, the page's size and the cache's."""

    def changed_slots(slots: np.ndarray, k_cache: np.ndarray) -> np.ndarray:
        pages, page = k_cache.shape[:2]
        return np.minimum(where(slots.astype(int), page, pages * page), pages * page - 1)

    return {"slots": changed_slots}


def _cleared(k_cache: np.ndarray, slots: np.ndarray) -> np.ndarray:
    is_touched = np.isin(np.arange(len(k_cache)), slots // k_cache.shape[1])
    return np.where(is_touched[:, None, None, None], 0, k_cache)


_CORRECT: dict[str, Any] = {
    "the formula in float32": {},
    "a product with the scale's reciprocal": {"keys": lambda k, k_scale: k * (1 / k_scale)},
    "near-ties go away from 0": {"values": lambda values, v_scale: values * (1 + 2.0**-22)},
}
_WRONG: dict[str, Any] = {
    "a slot of -1 is written at the cache's end": _sent(lambda s, page, room: s % room),
    "a slot of -1 is written at slot 0": _sent(lambda s, *_: s.clip(0)),
    "slot 0 is taken for padding": _sent(lambda s, *_: np.where(s == 0, -1, s)),
    "the rows after a -1 are skipped": _sent(lambda s, *_: np.where(np.cumsum(s < 0), -1, s)),
    "slots are cut to 16 bits": _sent(lambda s, *_: np.where(s < 0, s, s % 65536)),
    "slots are read as int32": _sent(lambda s, *_: s.view(np.int32)[: len(s)].astype(int)),
    "pages are taken to hold 16 slots": _sent(lambda s, page, _: s // 16 * page + s % 16 % page),
    "the slot within a page is found with a bit mask":
        _sent(lambda s, page, _: s // page * page + (s & page - 1)),
    "rows follow the first row's slot": _sent(lambda s, *_: s[:1] + np.arange(len(s))),
    "rows past 1,024 are skipped": _sent(lambda s, *_: np.where(np.arange(len(s)) < 1024, s, -1)),
    "the rest of a page is cleared": {"k_cache": _cleared},
    "v is not written": {"new_values": lambda v_cache: v_cache},
    "every head gets the first head's row": {"k": lambda k: k[:, [0] * k.shape[1]]},
    "rows pass through f16": {"k": lambda k: to_f16(k)},
    "rows pass through bf16": {"v": lambda v: to_bf16(v)},
    "values are multiplied by the scale": {"k_scale": lambda k_scale: 1 / k_scale},
    "the scales are ignored": {"v_scale": lambda v_scale: v_scale**0},
    "v takes k's scale": {"v_scale": lambda k_scale: k_scale},
    "the scale is rounded to bf16": {"k_scale": lambda k_scale: to_bf16(k_scale)},
    "the quotient is rounded to k's type first":
        {"keys": lambda keys, k_scale, dtype: cast(keys, dtype)},
    "values past 448 become NaN":
        {"keys": lambda keys, k, k_scale: np.where(np.abs(k / k_scale) > 464, np.nan, keys)},
    "values saturate at 240": {"keys": lambda keys, k_scale: keys.clip(-240, 240)},
    "values are truncated": {"values": lambda values, v_scale: truncated(values, E4M3)},
    "e4m3 subnormals are flushed":
        {"values": lambda values, v_scale: fp8.without_subnormals(values)},
}  # fmt: skip


def _admit(k_cache: Any, v_cache: Any, k_scale: Any = None, v_scale: Any = None, **_: Any) -> None:
    marks = {k_cache.dtype == E4M3, v_cache.dtype == E4M3, k_scale is not None, v_scale is not None}
    require(len(marks) == 1, "e4m3 caches come with k_scale and v_scale, and no others do")


CACHES: dict[str, Any] = {
    "input_types": {"k_cache": ["e4m3"], "v_cache": ["e4m3"]},
    "admit": _admit,
}


OPERATION = kv_append.using(
    family="attention",
    profiles=["exact"],
    separable=["kv_heads", "channels", "value_channels"],
    **CACHES,
    cases=_cases,
    at_shape=_at_shape,
    derives_models=False,
    variants=changed(kv_append, _CORRECT),
    mistakes=changed(kv_append, _WRONG),
)
