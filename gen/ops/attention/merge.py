"""merge_attention: joins the outputs of attention over several parts of the keys.

An empty part has an lse of -inf, and finite values. A row of empty parts has out 0, and an lse
that is an infinity of either sign.

f32:   float32 arithmetic.
flash: parts may be merged in groups, whose normalised results have the parts' type.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from kernelgate.dtypes import BF16, DTYPES, F32

from ...define.axes import tensor
from ...define.faults import LOG2_E, changed, narrowed
from ...define.kinds import Kind, Values, draft, kind
from ...define.operation import Draft, operation
from ...define.sizes import TYPES
from ...define.traced import may_round


@operation(
    parts="parts queries heads channels",
    part_lse=tensor("parts queries heads", "f32"),
    out="queries heads channels",
    lse=tensor("queries heads", "f32", optional=True, any_infinity=True),
)
def merge_attention(parts: Any, part_lse: Any) -> Any:
    highest = part_lse.max(axis=0)
    peak = np.where(highest == -np.inf, 0, highest)
    shares = np.exp(part_lse - peak)
    total = shares.sum(axis=0)
    sums = may_round(shares[..., None] * parts, "flash", scaled=True).sum(axis=0)
    return sums / np.where(highest == -np.inf, 1, total)[..., None], peak + np.log(total)


def _grids(v: Values) -> tuple[np.ndarray, np.ndarray]:
    """The part, and a number for each query's head."""
    part, query, head = np.ogrid[tuple(map(slice, v.x.shape[:3]))]
    return part, query * v.x.shape[2] + head


def _holes(v: Values) -> np.ndarray:
    part, row = _grids(v)
    last = len(v.x) - 1
    is_empty = np.choose(row % 7, [part < 0, part == 0, part >= 0, part < last, part > 0,
        part % 2 == 1, part == last])  # fmt: skip
    return np.where(is_empty, -np.inf, 4 + v.x)


def _aimed(v: Values, height: float = 5) -> np.ndarray:
    """In each row another part weighs most: the last first."""
    part, row = _grids(v)
    return v.x + height * (part == (-1 - row) % len(v.x))


def _far(v: Values) -> np.ndarray:
    part, row = _grids(v)
    levels = np.choose(row % 5, [100, -120, -245000, 20000, 0]) + 150 * (row % 5 == 4) * (part % 2)
    return np.where(part < 8, v.x + levels, -np.inf)


_KINDS = {
    "probes": kind("Each part weighs most in some row.", part_lse=_aimed),
    "empty-parts": kind(
        "Empty parts hold large values, and some rows have no other.",
        parts=lambda v: np.where(np.isinf(_holes(replace(v, x=v.x[..., 0])))[..., None], 3e4, v.x),
        part_lse=_holes,
    ),
    "far-lse": kind("exp overflows or underflows unless the peak goes first.", part_lse=_far),
    "tiny-values": kind("Values among f16's subnormals.", parts=lambda v: v.x * 2.0**-15),
    "large-values": kind(
        "The weighted sum passes f16's range before it is normalised.",
        parts=lambda v: 4e4 + 2e3 * v.x,
        part_lse=lambda v: v.x / 8,
    ),
}


def _draft(name: str, one: Kind, dtype: np.dtype, *sizes: int, is_timed: bool = False) -> Draft:
    parts, queries, heads, channels = sizes
    tile = (
        min(queries, 5),
        min(heads, 7),
        channels if parts * channels <= 400 else min(channels, 13),
    )
    axes = merge_attention.axes
    whole, stored = dict(zip(axes, sizes, strict=True)), dict(zip(axes[1:], tile, strict=True))
    made = draft(merge_attention, name, one, dtype, whole, stored)
    return replace(made, flops=2 * parts * queries * heads * channels if is_timed else None)


def _cases() -> Iterator[Draft]:
    shapes = [(2, 3, 8, 128), (2, 33, 5, 64), (2, 1, 24, 80), (2, 130, 7, 512), (1, 3, 4, 96)]
    shapes += [(3, 2, 32, 256), (8, 1, 32, 128), (33, 4, 3, 128), (65, 1, 16, 512), (257, 2, 4, 64)]
    for (name, one), shape, dtype in product(_KINDS.items(), shapes, TYPES):
        if dtype != F32 or shape[3] == 128:
            yield _draft(name, one, dtype, *shape)
    for shape in (2, 70001, 1, 64), (5, 3, 1100, 8), (4, 5, 3, 72), (3, 2, 2, 1100), (2, 3, 3, 7):
        yield _draft("tails", _KINDS["probes"], BF16, *shape)
    for heads, dtype in product((96, 128), TYPES):  # more than one block's threads, in vectors
        yield _draft("many-heads", _KINDS["probes"], dtype, 2, 3, heads, 128)
    for shape in (1100, 2, 2, 8), (65600, 1, 1, 2):
        yield _draft(
            "many-parts", _KINDS["probes"].plus(part_lse=lambda v: _aimed(v, 100)), F32, *shape
        )
    for queries in 1, 64, 8192:
        yield _draft(
            "model", kind("A prefix and a suffix."), BF16, 2, queries, 32, 128, is_timed=True
        )


def _at_shape(g: Any) -> Iterator[Draft]:
    kinds = {"model": kind("Ordinary values."), **_KINDS}
    for dtype, name in product([DTYPES[g.dtype]] if g.dtype else TYPES, kinds):
        sizes = g.parts, g.queries, g.heads, g.channels
        yield _draft(name, kinds[name], dtype, *sizes, is_timed=name == "model")


def _in_base_two(parts: np.ndarray, part_lse: np.ndarray) -> np.ndarray:
    """One part after another, under a running maximum."""
    top, total, sums = np.float32(-3e38), np.float32(0), np.float32(0)
    for values, logs in zip(parts, part_lse[..., None] * np.float32(LOG2_E), strict=True):
        previous, top = top, np.maximum(top, logs)
        old, new = np.exp2(previous - top), np.exp2(logs - top)
        total, sums = total * old + new, sums * old + values * new
    return sums / np.maximum(total, 1)


def _in_groups(parts: np.ndarray, part_lse: np.ndarray, dtype: np.dtype) -> np.ndarray:
    groups = [merge_attention(parts[n::16], part_lse[n::16]) for n in range(min(len(parts), 16))]
    outs, logs = map(np.array, zip(*groups, strict=True))
    return merge_attention(narrowed(outs, dtype), logs)[0]


_CORRECT: dict[str, Any] = {
    "online, in base 2": {"out": _in_base_two},
    "weights of exp(part_lse - lse)": {"out": lambda parts, part_lse, lse:
        (np.nan_to_num(np.exp(part_lse - lse))[..., None] * parts).sum(axis=0)},
    "an lse of +inf for a row of empty parts":
        {"lse": lambda lse: np.where(lse == -np.inf, np.inf, lse)},
}  # fmt: skip
_WRONG: dict[str, Any] = {
    "part_lse is taken as base 2": {"part_lse": lambda part_lse: part_lse / LOG2_E},
    "part_lse is read as [parts, heads, queries]":
        {"part_lse": lambda part_lse: part_lse.mT.reshape(part_lse.shape)},
    "part_lse is rounded to the parts' type": {"part_lse": narrowed},
    "the sums are rounded to the parts' type before they are divided": {"sums": narrowed},
    "the parts are averaged": {"shares": lambda shares: shares > 0},
    "parts past the 32nd are lost":
        {"shares": lambda shares: shares * (np.arange(len(shares)) < 32)[:, None, None]},
    "an empty part counts as an lse of -10,000": {"part_lse": lambda part_lse: part_lse.clip(-1e4)},
    "an empty first part makes the row empty":
        {"shares": lambda shares, part_lse: shares * (part_lse[0] > -np.inf)},
    "a row of empty parts gives NaN": {"peak": lambda highest: highest},
    "a row of empty parts gives its first part":
        {"out": lambda out, lse, parts: np.where(np.isinf(lse)[..., None], parts[0], out)},
    "a row of empty parts has an lse of 0": {"lse": lambda lse: np.nan_to_num(lse, neginf=0)},
    "lse is in base 2": {"lse": lambda lse: lse * LOG2_E},
    "lse is the largest part's": {"lse": lambda highest: highest},
}  # fmt: skip
_IN_GROUPS: dict[str, Any] = {"16 groups, whose results are rounded": {"out": _in_groups}}
_WRONG_IN_F32: dict[str, Any] = {"the shares are rounded to the parts' type": {"shares": narrowed}}

OPERATION = merge_attention.using(
    family="attention",
    profiles=["f32", "flash"],
    separable=["queries", "heads", "channels"],
    cases=_cases,
    at_shape=_at_shape,
    variants=changed(merge_attention, _CORRECT) + changed(merge_attention, _IN_GROUPS, "flash"),
    mistakes=changed(merge_attention, _WRONG) + changed(merge_attention, _WRONG_IN_F32, "f32"),
)
