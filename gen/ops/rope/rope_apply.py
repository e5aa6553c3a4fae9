"""rope_apply: q [B, S, Hq, D], k [B, S, Hkv, D], cos and sin [S, D] -> q_out, k_out, of one type.

    (x, y) -> (x·cos - y·sin, y·cos + x·sin)      for each pair (x, y) of each head

Pair i is elements i and i + D/2 in mode "half", and 2i and 2i + 1 in mode "interleaved". Columns i
and i + D/2 of a table both hold pair i, in either mode. `layout` orders the axes of q and k.
Profile `f32` rounds once, to the output type; `half` may also round tables and products to it.
"""

from functools import partial
from typing import Any

import numpy as np

from kernelgate.dtypes import BF16, F16, F32, F64, rounded

from ...define.geometry import require
from ...define.operation import Arrays, Model, Stage, Stages, models, operation
from ...define.roundings import truncated, without_f16_subnormals
from ...define.traced import may_round
from .cases import rope_apply_at_shape, rope_apply_drafts

Pair = tuple[Any, Any]


def _axes(heads: str, layout: str) -> str:
    names = {"B": "sequences", "S": "tokens", "N": heads, "D": "columns"}
    return " ".join(names[axis] for axis in layout)


TENSORS: dict[str, Any] = {
    **dict.fromkeys(["q", "q_out"], lambda layout: _axes("heads", layout)),
    **dict.fromkeys(["k", "k_out"], lambda layout: _axes("kv_heads", layout)),
}


def pairs(mode: str, count: int, width: int) -> tuple[slice, slice]:
    """Where the x and the y of `count` pairs lie in a head."""
    if mode == "interleaved":
        return slice(0, 2 * count, 2), slice(1, 2 * count, 2)
    return slice(0, count), slice(count, 2 * count)


def turn(x: Any, y: Any, cos: Any, sin: Any) -> Pair:
    xc, ys, yc, xs = (may_round(term, "half") for term in (x * cos, y * sin, y * cos, x * sin))
    return xc - ys, yc + xs


def rotate(
    q: Any, k: Any, cos: Any, sin: Any, mode: str = "half", layout: str = "BSND", *,
    pairs: Stage = pairs, turn: Stage = turn, finish: Stage = lambda turned, given, name: turned,
) -> Arrays:  # fmt: skip
    """Turn the pairs that tables [B or 1, S, pairs] cover, and copy the other elements."""
    outputs = {}
    first, second = pairs(mode, cos.shape[-1], q.shape[-1])
    for name, tensor in ("q", q), ("k", k):
        given = tensor.transpose([layout.index(axis) for axis in "BSND"])
        x, y, out = given[..., first], given[..., second], given.astype(F64)
        out[..., first], out[..., second] = turn(x, y, cos[:, :, None], sin[:, :, None])
        outputs[f"{name}_out"] = finish(out, given, name).transpose([*map("BSND".index, layout)])
    return outputs


def columns(table: Any) -> Any:
    return table[None, :, : table.shape[1] // 2]


@operation(**TENSORS, cos="tokens columns", sin="tokens columns")
def rope_apply(
    q: Any, k: Any, cos: Any, sin: Any, *, mode: str = "half", layout: str = "BSND"
) -> Any:
    return rotate(q, k, columns(cos), columns(sin), mode, layout)


def reference(cos: np.ndarray, sin: np.ndarray, columns: Stage = columns, **rest: Any) -> Arrays:
    """The formula in float64, with stages that variants and mistakes replace."""
    return rotate(cos=columns(cos.astype(F64)), sin=columns(sin.astype(F64)), **rest)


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


def _misread(reference: Stage, q: Any, k: Any, layout: str = "BSND", **rest: Any) -> Arrays:
    q, k = (t.reshape([t.shape[layout.index(axis)] for axis in "BSND"]) for t in (q, k))
    return reference(q=q, k=k, **rest)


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
_WRONG_COLUMNS: dict[str, Stages] = {
    "tables are read as interleaved": {"columns": lambda table: table[None, :, ::2]},
    "tables are read with rows of D/2": {
        "columns": lambda t: t.reshape(1, 2 * len(t), -1)[:, : len(t)]
    },
    "every token reads the tables' first row": {"columns": lambda table: columns(table[:1])},
    "tables are clamped to ±1": {"columns": lambda table: columns(np.clip(table, -1, 1))},
}


def correct_turns(reference: Stage) -> list[Model]:
    """Over this operation's reference, or over rope's."""
    return models(reference, _CORRECT_TURNS) + models(reference, _CORRECT_TURNS_IN_HALF, "half")


def wrong_turns(reference: Stage, *like_f32: str) -> list[Model]:
    wrong = models(reference, _WRONG_TURNS)
    wrong += models(reference, _WRONG_TURNS_IN_F32, "f32", *like_f32)
    return [*wrong, Model("every layout is read as BSND", partial(_misread, reference))]


def _admit(cos: Any, sin: Any, **_: Any) -> None:
    half = cos.shape[1] // 2
    is_paired = all(np.array_equal(table[:, :half], table[:, half:]) for table in (cos, sin))
    require(is_paired, "columns i and i + D/2 of cos and sin must both hold pair i, in either mode")


OPERATION = rope_apply.using(
    family="rope",
    batch="tokens",
    separable=["sequences", "tokens", "heads", "kv_heads"],
    multiples={"columns": 2},
    admit=_admit,
    cases=rope_apply_drafts,
    at_shape=rope_apply_at_shape,
    variants=correct_turns(reference),
    mistakes=wrong_turns(reference) + models(reference, _WRONG_COLUMNS),
)
