"""rope_apply: q [B, S, Hq, D], k [B, S, Hkv, D], cos and sin [S, D] -> q_out, k_out, of one type.

    (x, y) -> (x·cos - y·sin, y·cos + x·sin)      for each pair (x, y) of each head

Pair i is elements i and i + D/2 in mode "half", and 2i and 2i + 1 in mode "interleaved". Columns i
and i + D/2 of a table both hold pair i, in either mode. `layout` orders the axes of q and k.
Profile `f32` rounds once, to the output type; `half` may also round tables and products to it.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from kernelgate.dtypes import BF16, F16, F32, F64, cast, rounded

from ...define.bounds import U32, bounded
from ...define.operation import (
    Arrays,
    Expected,
    Model,
    Stage,
    Stages,
    models,
    operation,
    varied,
)
from ...define.roundings import truncated, without_f16_subnormals
from .cases import rope_apply_at_shape, rope_apply_drafts

AXES = {"B": "sequences", "S": "tokens", "N": "heads", "D": "columns"}

Pair = tuple[np.ndarray, np.ndarray]


def to_bsnd(tensor: np.ndarray, layout: str) -> np.ndarray:
    return tensor.transpose([layout.index(axis) for axis in AXES])


def pairs(mode: str, count: int, width: int) -> tuple[slice, slice]:
    """Where the x and the y of `count` pairs lie in a head."""
    if mode == "interleaved":
        return slice(0, 2 * count, 2), slice(1, 2 * count, 2)
    return slice(0, count), slice(count, 2 * count)


def turn(x: np.ndarray, y: np.ndarray, cos: np.ndarray, sin: np.ndarray) -> Pair:
    return x * cos - y * sin, y * cos + x * sin


def rotate(
    q: np.ndarray,
    k: np.ndarray,
    cos: np.ndarray,
    sin: np.ndarray,
    mode: str,
    layout: str,
    *,
    to_bsnd: Stage = to_bsnd,
    pairs: Stage = pairs,
    turn: Stage = turn,
    finish: Stage = lambda turned, given, name: turned,
) -> Arrays:
    """Turn the pairs that float64 tables [B or 1, S, pairs] cover, and copy the other elements."""
    outputs = {}
    first, second = pairs(mode, cos.shape[-1], q.shape[-1])
    for name, tensor in ("q", q), ("k", k):
        outputs[f"{name}_out"] = out = tensor.astype(F64, order="C")
        given, turned = to_bsnd(tensor, layout), to_bsnd(out, layout)
        x, y = given[..., first], given[..., second]
        turned[..., first], turned[..., second] = turn(x, y, cos[:, :, None], sin[:, :, None])
        turned[:] = finish(turned, given, name)
    return outputs


def columns(table: np.ndarray) -> np.ndarray:
    return table[None, :, : table.shape[1] // 2]


def reference(
    q: np.ndarray,
    k: np.ndarray,
    cos: np.ndarray,
    sin: np.ndarray,
    mode: str = "half",
    layout: str = "BSND",
    *,
    columns: Stage = columns,
    **stages: Stage,
) -> Arrays:
    return rotate(q, k, columns(cos.astype(F64)), columns(sin.astype(F64)), mode, layout, **stages)


@dataclass(frozen=True)
class Table:
    """Exact cosines or sines [B or 1, S, pairs], and how far a kernel's float32 ones may be off."""

    exact: np.ndarray
    error: np.ndarray | float = 0.0


def _product_drift(values: np.ndarray, table: Table, profile: str) -> np.ndarray:
    """The worst error of values · table.

    Every head shares a table's error, so none of it averages out. Rounding is monotonic: whatever
    lies between two ends is rounded to something between their roundings.
    """
    wide, exact = values.astype(F64), table.exact[:, :, None]
    error = np.broadcast_to(table.error, table.exact.shape)[:, :, None]
    drift = np.abs(wide) * error
    if profile == "half" and values.dtype != F32:
        for end in exact - error, exact + error:
            for factor in end, rounded(end, values.dtype):
                for product in wide * factor, rounded(wide * factor, values.dtype):
                    drift = np.maximum(drift, np.abs(product - wide * exact))
    # In float32 the product rounds, and so does the sum, by at most U of its terms.
    return drift + 2 * U32 * (np.abs(wide * exact) + drift)


def expect_rotation(
    q: np.ndarray, k: np.ndarray, cos: Table, sin: Table, mode: str, layout: str, profile: str
) -> Expected:
    drift_of = partial(_product_drift, profile=profile)
    first, second = pairs(mode, cos.exact.shape[-1], q.shape[-1])
    exact, rules = rotate(q, k, cos.exact, sin.exact, mode, layout), []
    for (name, want), tensor in zip(exact.items(), (q, k), strict=True):
        given, drift = to_bsnd(tensor, layout), np.zeros(tensor.shape)  # copies must be exact
        x, y = given[..., first], given[..., second]
        to_bsnd(drift, layout)[..., first] = drift_of(x, cos) + drift_of(y, sin)
        to_bsnd(drift, layout)[..., second] = drift_of(y, cos) + drift_of(x, sin)
        rules.append(bounded(name, want, q.dtype, drift=drift))
    return Expected({name: cast(want, q.dtype) for name, want in exact.items()}, rules)


def expect(
    q: np.ndarray,
    k: np.ndarray,
    cos: np.ndarray,
    sin: np.ndarray,
    mode: str = "half",
    layout: str = "BSND",
    *,
    profile: str,
) -> Expected:
    cos_table, sin_table = (Table(columns(table.astype(F64))) for table in (cos, sin))
    return expect_rotation(q, k, cos_table, sin_table, mode, layout, profile)


def _rounding(*, tables: Any = F32, first: Any = F32, second: Any = F32) -> Stages:
    """A turn that rounds its tables, cosine terms and sine terms; None is the tensors' own type."""

    def rounded_turn(x: np.ndarray, y: np.ndarray, cos: np.ndarray, sin: np.ndarray) -> Pair:
        def to(dtype: np.dtype | None, values: np.ndarray) -> np.ndarray:
            return rounded(values, x.dtype if dtype is None else dtype)

        c, s = to(tables, cos), to(tables, sin)
        sums = to(first, x * c) - to(second, y * s), to(first, y * c) + to(second, x * s)
        return rounded(sums[0], F32), rounded(sums[1], F32)

    return {"turn": rounded_turn}


def _turning(wrong_turn: Stage) -> Stages:
    return {"turn": wrong_turn}


def _in_mode(mode: str) -> Stages:
    return {"pairs": lambda _, count, width: pairs(mode, count, width)}


def _leaving(unturned: Stage) -> Stages:
    """`unturned` gets a tensor's name and BSND shape, and gives the index of what is missed."""

    def finish(turned: np.ndarray, given: np.ndarray, name: str) -> np.ndarray:
        missed = unturned(name, *given.shape)
        turned[missed] = given[missed]
        return turned

    return {"finish": finish}


def _storing(store: Stage) -> Stages:
    return {"finish": lambda turned, given, name: store(turned, given.dtype)}


def _reusing_x(x: np.ndarray, y: np.ndarray, cos: np.ndarray, sin: np.ndarray) -> Pair:
    new_x, _ = turn(x, y, cos, sin)
    return new_x, turn(new_x, y, cos, sin)[1]


def _misread(tensor: np.ndarray, layout: str) -> np.ndarray:
    return tensor.reshape(to_bsnd(tensor, layout).shape)


_CORRECT_TURNS: dict[str, Stages] = {
    "float32 products": _rounding(),
    "the cosine term fused": _rounding(first=F64),
    "the sine term fused": _rounding(second=F64),
}
_CORRECT_TURNS_IN_HALF: dict[str, Stages] = {
    "every step in the tensors' type": _rounding(tables=None, first=None, second=None),
    "a 16-bit fused multiply-add": _rounding(tables=None, first=F64, second=None),
    "16-bit tables": _rounding(tables=None),
}
_WRONG_TURNS: dict[str, Stages] = {
    "pairs are interleaved, not half-split": _in_mode("interleaved"),
    "pairs are half-split, not interleaved": _in_mode("half"),
    "every layout is read as BSND": {"to_bsnd": _misread},
    "pairs turn backwards": _turning(lambda x, y, c, s: turn(x, y, c, -s)),
    "cos and sin are swapped": _turning(lambda x, y, c, s: turn(x, y, s, c)),
    "the minus sign is lost": _turning(lambda x, y, c, s: (x * c + y * s, y * c + x * s)),
    "a pair's results are swapped": _turning(lambda *terms: turn(*terms)[::-1]),
    "x is overwritten before y reads it": _turning(_reusing_x),
    "pairs are turned twice": _turning(lambda x, y, c, s: turn(*turn(x, y, c, s), c, s)),
    "k is not turned": _leaving(lambda name, *_: np.s_[:] if name == "k" else np.s_[:0]),
    "heads past the last four are not turned": _leaving(
        lambda _, b, s, n, d: np.s_[:, :, n // 4 * 4 :]
    ),
    "only 32 heads are turned": _leaving(lambda *_: np.s_[:, :, 32:]),
    "only 256 columns are turned": _leaving(lambda *_: np.s_[..., 256:]),
    "only the first sequence is turned": _leaving(lambda *_: np.s_[1:]),
    "columns past the last whole vector are not turned": _leaving(
        lambda _, b, s, n, d: np.s_[..., d // 8 * 8 :]
    ),
    "products are rounded to f16": _rounding(first=F16, second=F16),
    "tables are rounded to bf16": _rounding(tables=BF16),
    "outputs are truncated": _storing(truncated),
    "outputs pass through bf16": _storing(lambda out, _: rounded(out, BF16)),
    "f16 subnormals are flushed": _storing(lambda out, _: without_f16_subnormals(out)),
}
_WRONG_TURNS_IN_F32: dict[str, Stages] = {
    "products are rounded to the tensors' type": _rounding(first=None, second=None),
}
_WRONG_COLUMNS: dict[str, Stage] = {
    "tables are read as interleaved": lambda table: table[None, :, ::2],
    "tables are read with rows of D/2": lambda t: t.reshape(1, 2 * len(t), -1)[:, : len(t)],
    "every token reads the tables' first row": lambda table: columns(table[:1]),
    "tables are clamped to ±1": lambda table: columns(np.clip(table, -1, 1)),
}


def correct_turns(reference: Stage) -> list[Model]:
    """Over this operation's reference, or over rope's."""
    return models(reference, _CORRECT_TURNS) + models(reference, _CORRECT_TURNS_IN_HALF, "half")


def wrong_turns(reference: Stage) -> list[Model]:
    return models(reference, _WRONG_TURNS) + models(reference, _WRONG_TURNS_IN_F32, "f32")


TENSORS = dict.fromkeys(
    ["q", "k", "q_out", "k_out"], lambda layout: " ".join(AXES[a] for a in layout)
)

OPERATION = operation(**TENSORS, cos="tokens columns", sin="tokens columns")(reference).using(
    name="rope_apply",
    family="rope",
    batch="tokens",
    expect=expect,
    cases=rope_apply_drafts,
    at_shape=rope_apply_at_shape,
    variants=correct_turns(reference),
    mistakes=wrong_turns(reference)
    + [varied(reference, name, columns=stage) for name, stage in _WRONG_COLUMNS.items()],
)
