"""causal_conv1d: y[t] = bias + Σ weight[:, j] · x[t - (W - 1) + j], then SiLU if `silu`.

Before a sequence's first token lie the W - 1 inputs in state[slots[b]], oldest first, and its last
W - 1 inputs are left there. Slot -1 is padding: it writes no state, and its output is unspecified.

f32:  float32 arithmetic.
half: each product may be rounded to x's type, and the sum before and after the bias.
"""

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, replace
from itertools import cycle, product
from typing import Annotated, Any

import click
import numpy as np

from kernelgate.dtypes import DTYPES, F16, F32, I32, label

from ...define import axes
from ...define.faults import LOG2_E, changed, narrowed
from ...define.geometry import Flag, FloatType, require
from ...define.kinds import HAZARDS, Kind, Values, as_drawn, draft, kind
from ...define.operation import Arrays, Draft, Model, Stage, operation
from ...define.roundings import to_bf16, to_f16
from ...define.sizes import TYPES
from ...define.traced import may_round
from ..edits import WRONG_Y, moved, only, transposed
from .batches import (
    DECODE,
    DRAFTS,
    EDGES,
    ODD_BATCHES,
    OWN_PATHS,
    WRONG_SLOTS,
    Batch,
    at_lengths,
    unused,
)

_MOST_TOKENS = 1 << 17


def places(offsets: np.ndarray, slots: np.ndarray, pool: int, width: int) -> tuple[Any, Any]:
    """Which rows of [the states' columns; x] each token reads, and each slot holds afterwards."""
    held = np.arange(pool * (width - 1)).reshape(pool, width - 1)
    reads = np.zeros((offsets[-1], width), int)
    for start, end, slot in zip(offsets, offsets[1:], slots, strict=False):
        if slot >= 0:
            rows = np.concatenate([held[slot], held.size + np.arange(start, end)])
            reads[start:end] = rows[np.arange(end - start)[:, None] + np.arange(width)]
            held[slot] = rows[end - start :]
    return reads, held


@operation(
    x="tokens channels",
    weight="channels width",
    offsets=axes.offsets("sequences", of="tokens"),
    slots=axes.index("sequences", into="slots"),
    bias="channels",
    y="tokens channels",
    state=axes.state("slots channels width-1"),
)
def causal_conv1d(
    x: Any, weight: Any, offsets: Any, slots: Any, state: Any, bias: Any = None, *, silu: bool
) -> Any:
    (pool, channels, past), is_padding = state.shape, np.repeat(slots < 0, np.diff(offsets))
    reads, held = places(offsets, slots, pool, past + 1)
    rows = np.concatenate([state.transpose(0, 2, 1).reshape(pool * past, channels), x])
    terms = may_round(rows[reads].transpose(0, 2, 1) * weight, "half")
    summed = terms.sum(axis=-1)
    total = may_round(summed if bias is None else may_round(summed, "half") + bias, "half")
    y = total * np.exp(np.minimum(total, 0)) / (1 + np.exp(-np.abs(total))) if silu else total
    y = np.where(is_padding[:, None], np.nan, y) if is_padding.any() else y
    return y, rows[held].transpose(0, 2, 1)


def _everywhere(hazard: str, edit: Stage) -> Kind:
    """The state holds earlier inputs, so it gets the same kind of values."""
    return kind(hazard, x=edit, state=edit, bias=as_drawn)


def _stale(v: Values) -> np.ndarray:
    return np.where(unused(v.inputs, len(v.x))[:, None, None], np.nan, v.x)


_ORDINARY = kind("Ordinary values, and other weights in each channel and place.", bias=as_drawn)
_KINDS = {
    "large": _everywhere("Sums at which SiLU's exp overflows.", lambda v: v.scaled(6, 4, 5, 2)),
    "huge": _everywhere("Inputs past f16's range, or near its end.",
        lambda v: v.scaled(20, 30, 17, f16=(10, 9))),
    "tiny": kind("Small sums keep their relative accuracy.", {},
        **dict.fromkeys(["x", "state", "bias"], lambda v: np.ldexp(v.x, -11))),
    "cancelling": _everywhere("Large terms that cancel, which a 16-bit sum loses.",
        lambda v: v.x + 60).plus(weight=lambda v: v.x - v.x.cumsum(1)[:, -1:] / v.x.shape[1]),
    "zeros": _everywhere(*HAZARDS["zeros"]),
    "stale-nan": kind("Slots that no sequence has hold NaN.", state=_stale, bias=as_drawn),
}  # fmt: skip


def _draft(
    name: str, one: Kind, dtype: np.dtype, batch: Batch, channels: int, width: int,
    silu: bool, bias: bool, stored: int = 13,
) -> Draft:  # fmt: skip
    indices = {n: lambda v, n=n: batch.indices(v.draw)[n] for n in ("offsets", "slots")}
    edits = {n: edit for n, edit in {**one.edits, **indices}.items() if bias or n != "bias"}
    sizes = {"sequences": len(batch.lengths), "tokens": batch.tokens, "channels": channels}
    sizes |= {"width": width, "slots": batch.pool}
    own = replace(one, edits=edits, params={"silu": silu})
    made = draft(_DECLARED, name, own, dtype, sizes, {"channels": min(stored, channels)})
    options = "-silu" * silu + "-bias" * bias
    return replace(
        made,
        id=f"causal_conv1d/{label(dtype)}{options}/{name}/{batch}x{channels}x{width}",
        flops=2 * batch.tokens * channels * width if name == "model" else None,
    )


def _cases() -> Iterator[Draft]:
    options = list(product((True, False), repeat=2))
    ragged = Batch([65, 0, 3, 2, 1, 130], padding=[2])
    for dtype in TYPES:
        yield _draft("basic", _ORDINARY, dtype, Batch([6]), 8, 4, silu=False, bias=False)
    for dtype, batch in product(TYPES, (DECODE, DRAFTS, ragged)):
        for width, own in product((2, 3, 4), options):
            yield _draft("ordinary", _ORDINARY, dtype, batch, 256, width, *own)
        for (name, one), own in product(_KINDS.items(), options[: 1 if batch is DRAFTS else 4]):
            yield _draft(name, one, dtype, batch, 256, 4, own[0], own[1], stored=7)
    turn, types = cycle(options), cycle(TYPES[::-1] + TYPES[2:])
    sized = replace(_ORDINARY, hazard="Channels that fill no whole vector or block.")
    for channels, batch, dtype in product(
        (1, 7, 100, 130, 1001, 2056, 5376, 12288), (DECODE, Batch([70, 2])), TYPES
    ):
        yield _draft("channels", sized, dtype, batch, channels, 4, *next(turn))
        next(turn)
    sized = replace(_ORDINARY, hazard="Widths past those that kernels unroll.")
    for width, batch, dtype in product((5, 8, 16), (DECODE, DRAFTS), TYPES):
        yield _draft("widths", sized, dtype, batch, 64, width, *next(turn))
    batches = ODD_BATCHES | {
        "edges": ("Lengths on both sides of each likely tile.", EDGES),
        "short": ("A sequence under the width moves the state along.", Batch([1, 2, 3, 4, 5])),
        "alone": ("One sequence shorter than the state.", Batch([2])),
    }
    for (name, (hazard, batch)), dtype in product(batches.items(), TYPES):
        yield _draft(name, replace(_ORDINARY, hazard=hazard), dtype, batch, 128, 4, *next(turn))
    for length, stored in (1030, 5), (66000, 1):
        long = replace(_ORDINARY, hazard="More tokens than a block or a 16-bit index holds.")
        yield _draft("long", long, next(types), Batch([length, 3]), 16, 4, True, True, stored)
    for dtype, is_on in product(TYPES, (True, False)):
        for name, (hazard, batch) in OWN_PATHS.items():
            own_path = replace(_ORDINARY, hazard=hazard)
            yield _draft(name, own_path, dtype, batch, 128, 4, is_on, is_on, stored=3)
        other = replace(_ORDINARY, hazard="Other widths in prefill, and on odd channels.")
        for width, channels in (2, 33), (3, 33), (5 if is_on else 8, 64):
            yield _draft(
                "widths", other, dtype, Batch([70, 2]), channels, width, is_on, is_on, stored=7
            )
    whole = replace(_ORDINARY, hazard="No two channels are alike.")
    for dtype, batch in product(TYPES, (Batch([1, 1]), Batch([9, 2]))):
        yield _draft("distinct", whole, dtype, batch, 1160, 4, True, True, stored=1160)
    layer = replace(_ORDINARY, hazard="A layer of Qwen3-Next.")
    for batch in Batch([1], spare=0), Batch([1] * 64, spare=0), Batch([4096], spare=0):
        yield _draft("model", layer, DTYPES["bf16"], batch, 8192, 4, True, False, stored=7)


@dataclass(frozen=True)
class Convolution:
    sequences: Annotated[int, click.IntRange(1, 1 << 16)]
    length: Annotated[int, click.IntRange(1, _MOST_TOKENS)]
    channels: Annotated[int, click.IntRange(1, 1 << 20)]
    width: Annotated[int, click.IntRange(2, 64), range(2, 17)]
    _: KW_ONLY
    dtype: FloatType = None
    silu: Flag = True
    bias: Flag = False

    def __post_init__(self) -> None:
        require(self.sequences * self.length <= _MOST_TOKENS, f"over {_MOST_TOKENS:,} tokens")


def _at_shape(g: Convolution) -> Iterator[Draft]:
    batches, is_small = at_lengths(g.sequences, g.length), g.sequences * g.length <= 4096
    rest = g.channels, g.width, g.silu, g.bias, 13 if is_small else 3
    for dtype in [DTYPES[g.dtype]] if g.dtype else TYPES:
        yield _draft("model", _ORDINARY, dtype, batches["even"], *rest)
        for name, one in _KINDS.items():
            yield _draft(name, one, dtype, batches["uneven"], *rest)


def _on(name: str, *, then: Stage | None = None, **edits: Stage) -> Model:
    """The formula on edited inputs. `then` gives the state, from the right one and the case."""

    def compute(*, silu: bool, **case: np.ndarray) -> Arrays:
        case = {n: x if x.dtype == I32 else x.astype(F32) for n, x in case.items()}
        y, state = causal_conv1d(**case | {n: f(case) for n, f in edits.items()}, silu=silu)
        return {"y": y, "state": then(state, case) if then else state}

    return Model(name, compute)


def _right_state(_: np.ndarray, case: Arrays) -> np.ndarray:
    return causal_conv1d(**case, silu=False)[1]


def _without_history(_: np.ndarray, case: Arrays) -> np.ndarray:
    cleared = np.where(_slots_of(case, 1, 1 << 30), 0, case["state"])
    return _right_state(_, case | {"state": cleared})


def _slots_of(case: Arrays, shortest: int, longest: int) -> np.ndarray:
    """A mask over the state, of the sequences whose lengths lie between these."""
    lengths = np.diff(case["offsets"])
    slots = case["slots"][(lengths >= shortest) & (lengths <= longest)]
    return np.isin(np.arange(len(case["state"])), slots)[:, None, None]


def _cut_at(terms: np.ndarray, tile: int) -> np.ndarray:
    """Each tile of tokens sees zeros before it."""
    token, lag = np.arange(len(terms))[:, None, None], np.arange(terms.shape[2])[::-1]
    return terms * ((token < tile) | (token % tile >= lag))


def _fast_silu(x: np.ndarray) -> np.ndarray:
    return np.asarray(x * (1 / (1 + np.exp2(x * np.float32(-LOG2_E)))))


_STRUCTURAL = [
    _on("the state is read newest first", state=lambda c: c["state"][..., ::-1], then=_right_state),
    _on("the state is taken for 0", state=lambda c: 0 * c["state"], then=_right_state),
    _on("the state is not stored", then=lambda new, c: c["state"]),
    _on("the state is stored newest first",
        then=lambda new, c: np.where(_slots_of(c, 1, 1 << 30), new[..., ::-1], new)),
    _on("a sequence under the width loses its older inputs", then=_without_history),
    _on("a sequence under the width leaves its state as it was",
        then=lambda new, c: np.where(_slots_of(c, 2, new.shape[2] - 1), c["state"], new)),
    _on("an empty sequence clears its state",
        then=lambda new, c: np.where(_slots_of(c, 0, 0), 0, new)),
    _on("the state passes through f16", then=lambda new, c: to_f16(new)),
    *(_on(name, slots=lambda c, f=edit: f(c["slots"])) for name, edit in WRONG_SLOTS.items()),
    _on("a window reaches into the sequence before", offsets=lambda c: c["offsets"][[0, -1]],
        slots=lambda c: c["slots"][:1].clip(0), then=_right_state),
]  # fmt: skip
_WRONG: dict[str, Any] = WRONG_Y | {
    "the weights are reversed": {"weight": lambda weight: weight[:, ::-1]},
    "the weights are read as [W, C]": {"weight": transposed},
    "only four weights are used": {"weight": only(lambda j, _: j < 4, 1)},
    "a tile of 64 tokens sees nothing before it": {"terms": lambda terms: _cut_at(terms, 64)},
    "the bias is added twice": {"bias": lambda bias: 2 * bias},
    "the bias is ignored": {"bias": lambda bias: 0 * bias},
    "SiLU is always applied": {"silu": lambda: True},
    "SiLU is never applied": {"silu": lambda: False},
    "SiLU overflows as x e / (1 + e)": {"y": lambda y, total, silu: y + silu * 0 * np.exp(total)},
    "x passes through bf16": {"x": lambda x: to_bf16(x)},
    "the sum is kept in f16": {"summed": lambda terms: terms.astype(F16).cumsum(-1)[..., -1]},
    "the oldest input is left out": {"summed": lambda terms: terms[..., 1:].sum(-1)},
    "the bias comes after SiLU": {"total": lambda summed: summed, "y": lambda y, bias: y + bias},
    "the sigmoid is a tanh of 11 bits": {"y": lambda y, total, silu:
        total * (0.5 + 0.5 * to_f16(np.tanh(total / 2))) if silu else y},
    "channels past the last whole vector are left 0": {
        "y": only(lambda c, n: c < max(n & -8, 8), 1)},
    "the weights' channel wraps at 1,024": {"weight": moved(lambda c: c % 1024, 0)},
}  # fmt: skip
_WRONG_IN_F32: dict[str, Any] = {
    "the sum is rounded before SiLU": {"total": narrowed},
    "the products are rounded to the tensors' type": {"terms": narrowed},
}
_CORRECT: dict[str, Any] = {
    "the formula in float32": {},
    "a chain that starts from the bias": {
        "total": lambda terms, bias: sum(terms.T, bias[:, None]).T
    },
    "SiLU as x / (1 + exp(-x))": {"y": lambda total, silu: _fast_silu(total) if silu else total},
}
_CORRECT_IN_HALF: dict[str, Any] = {
    "the sum is rounded before SiLU": {"total": narrowed},
    "each product is rounded, and the sum before the bias too": dict.fromkeys(
        ("terms", "summed", "total"), narrowed
    ),
}

_DECLARED = causal_conv1d.using(family="recurrent", typical={"silu": True}, separable=["channels"])
OPERATION = _DECLARED.using(
    cases=_cases,
    at_shape=_at_shape,
    derives_models=False,  # most would be of sums far longer than a few weights
    variants=changed(_DECLARED, _CORRECT) + changed(_DECLARED, _CORRECT_IN_HALF, "half"),
    mistakes=[
        *_STRUCTURAL,
        *changed(_DECLARED, _WRONG),
        *changed(_DECLARED, _WRONG_IN_F32, "f32"),
    ],
)
