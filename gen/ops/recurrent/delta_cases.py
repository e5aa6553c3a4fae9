"""The delta rule's cases.

Heads and value columns are independent, so a case stores a few of each, which repeat.
"""

from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from itertools import cycle, product
from typing import Annotated

import click
import numpy as np

from kernelgate.dtypes import BF16, DTYPES, F16, F32, F64, cast, label

from ...define.draws import Draws
from ...define.geometry import Flag, FloatType, require
from ...define.operation import Arrays, Draft, Stage
from .batches import DECODE, DRAFTS, EDGES, ODD_BATCHES, OWN_PATHS, Batch, at_lengths, unused

_MOST_TOKENS = 1 << 16
_MOST_STORED = 1 << 24  # elements of the state


@dataclass(frozen=True)
class Heads:
    keys: int = 2
    values: int = 4
    key_dim: int = 128
    value_dim: int = 128
    stored_keys: int = 3
    stored_columns: int = 5

    def __str__(self) -> str:
        return f"{self.keys}x{self.values}x{self.key_dim}x{self.value_dim}"

    @property
    def stored(self) -> "Heads":
        keys, columns = min(self.keys, self.stored_keys), min(self.value_dim, self.stored_columns)
        return replace(self, keys=keys, values=self.values // self.keys * keys, value_dim=columns)

    def shapes(self, batch: Batch) -> dict[str, tuple[int, ...]]:
        tokens, sequences = batch.tokens, len(batch.lengths)
        return {
            **dict.fromkeys(["q", "k"], (tokens, self.keys, self.key_dim)),
            **dict.fromkeys(["v", "out"], (tokens, self.values, self.value_dim)),
            **dict.fromkeys(["g", "beta"], (tokens, self.values)),
            "offsets": (sequences + 1,),
            "slots": (sequences,),
            "state": (batch.pool, self.values, self.key_dim, self.value_dim),
        }


@dataclass(frozen=True)
class Drawn:
    """One input, as an edit gets it."""

    x: np.ndarray
    ordinary: Arrays
    dtype: np.dtype
    l2norm: bool

    def along(self, axis: int, *levels: float) -> np.ndarray:
        """The levels in turn."""
        shape = [n if a == axis % self.x.ndim else 1 for a, n in enumerate(self.x.shape)]
        return np.resize(levels, shape)

    @property
    def large(self) -> float:
        return 64 if self.dtype == F16 else 2**20


@dataclass(frozen=True)
class Kind:
    hazard: str
    edits: Mapping[str, Stage] = field(default_factory=dict)


def _kind(hazard: str, **edits: Stage) -> Kind:
    return Kind(hazard, edits)


def _lengths(d: Drawn) -> np.ndarray:
    """Under l2norm, sums of squares around its epsilon, 0, and past f16's range."""
    return d.x * d.along(0, *((2**-13, 0, 2**-11, 300, 2**-15, 1, 50) if d.l2norm else (1, 0, 0.1)))


def _one_hot(d: Drawn) -> np.ndarray:
    width = d.x.shape[2]
    return np.arange(width) == (width - 1 - 37 * np.arange(len(d.x))[:, None, None] // 2) % width


_ORDINARY = _kind("Ordinary values, with decays that differ from head to head.")
KINDS = {
    "no-decay": _kind("With g = 0 nothing is forgotten, and running sums tie.", g=lambda d: 0),
    "strong-decay": _kind("Decays that underflow, and whose reciprocals overflow.",
        g=lambda d: d.along(0, -100, -30, -3, -88, -60, -1, -99.5) + d.x / 4 * d.along(1, 0, 1)),
    "resets": _kind("Weak decays after strong ones, which a narrow running sum loses.",
        g=lambda d: np.where(d.along(0, 0, 0, 1, *[0] * 20), -90, d.x)),
    "no-input": _kind("With beta = 0 the state only decays, so its bound is tight.",
        beta=lambda d: 0, g=lambda d: d.x + d.along(1, 0, 1) * d.along(0, -25.3, *[0] * 30)),
    "faint": _kind("Small updates of a large state, which a 16-bit state loses.",
        beta=lambda d: d.x / 1024, g=lambda d: d.x / 512, state=lambda d: 8 * d.x),
    "similar-keys": _kind("Keys that overlap fill the triangular inverse.",
        k=lambda d: 0.5 * d.x + 0.85 * d.x[:1], q=lambda d: 0.5 * d.x + 0.85 * d.ordinary["k"][:1],
        g=lambda d: d.x / 16),
    "repeated": _kind("One token over and over: roundings do not average out.",
        **dict.fromkeys(["q", "k", "v"], lambda d: d.x[:1]), g=lambda d: d.along(1, 0, -0.01),
        beta=lambda d: d.along(1, 0.9, 0.03, 0.3)),
    "recall": _kind("Keys of one element, read back later. The state starts at 0.",
        k=_one_hot, q=lambda d: np.roll(_one_hot(d), 3, axis=0) + 0.5 * _one_hot(d),
        beta=lambda d: 1, g=lambda d: d.x / 64, state=lambda d: 0),
    "reflections": _kind("beta · |k|² of up to 2 flips what the state holds.",
        beta=lambda d: np.where(d.along(0, 1, 0, 1), 2, 1 + d.x)),
    "norms": _kind("Queries and keys that are 0, tiny or long.", q=_lengths, k=_lengths),
    "large": _kind("Values and states of many sizes, past f16's range where the type allows.",
        **dict.fromkeys(["v", "state"], lambda d: d.x * d.along(-1, d.large, 1, 1 / d.large))),
    "stale-nan": _kind("Slots that no sequence has hold NaN.", state=lambda d: np.where(
        unused(d.ordinary, len(d.x))[:, None, None, None], np.nan, d.x)),
}  # fmt: skip


def _inputs(
    kind: Kind, dtype: np.dtype, batch: Batch, heads: Heads, l2norm: bool, draw: Draws
) -> Arrays:
    shapes, draw = heads.stored.shapes(batch), draw.shared("gated_delta_rule")
    ordinary = {name: draw.normal(name, shapes[name]) for name in ("q", "k", "v", "state")}
    if not l2norm:
        for name in "q", "k":
            length = np.sqrt(_squares(ordinary[name]))
            ordinary[name] *= draw.uniform(f"{name} length", length.shape, 0.7, 0.99) / length
    rates = np.resize([0.3, 0.02, 1.5, 0.004, 0.1], shapes["g"][1])
    ordinary["g"] = -rates * draw.uniform("g", shapes["g"], 0, 1)
    ordinary["beta"] = draw.uniform("beta", shapes["beta"], 0.02, 1)
    ordinary |= (indices := batch.indices(draw))
    arrays = {}
    for name in "q", "k", "v", "g", "beta", "state":
        x = ordinary[name]
        edited = kind.edits[name](Drawn(x, ordinary, dtype, l2norm)) if name in kind.edits else x
        arrays[name] = cast(edited + np.zeros(x.shape), dtype if name in "qkv" else F32)
    arrays["g"] = arrays["g"].clip(-100)
    if not l2norm:
        squares = _squares(arrays["k"].astype(F64))[..., 0].repeat(heads.values // heads.keys, 1)
        arrays["beta"] = cast(arrays["beta"] / np.maximum(squares * 1.001, 1), F32)
    return arrays | indices


def _squares(x: np.ndarray) -> np.ndarray:
    """Summed in a fixed order, so that the bits are the same everywhere."""
    return np.cumsum(np.square(x), axis=-1)[..., -1:]


def _draft(
    name: str, kind: Kind, dtype: np.dtype, batch: Batch, heads: Heads, l2norm: bool,
    scale: float | None = None,
) -> Draft:  # fmt: skip
    tiles = heads.stored.shapes(batch)
    del tiles["out"]
    is_timed = name == "model"
    shapes = heads.shapes(batch)
    states = (batch.pool - batch.spare) * int(np.prod(shapes["state"][1:]))
    streamed = sum(int(np.prod(shapes[n])) * dtype.itemsize for n in ("q", "k", "v", "out"))
    return Draft(
        f"gated_delta_rule/{label(dtype)}{'-l2norm' * l2norm}/{name}/{batch}x{heads}",
        kind.hazard,
        partial(_inputs, kind, dtype, batch, heads, l2norm),
        {"scale": scale or float(1 / np.sqrt(heads.key_dim))}
        | ({"l2norm": True} if l2norm else {}),
        repeated=shapes,
        tiles=tiles,
        flops=6 * batch.tokens * int(np.prod(shapes["state"][1:])) if is_timed else None,
        moved=streamed + 8 * (batch.tokens * heads.values + states) if is_timed else None,
    )


def drafts() -> Iterator[Draft]:
    types, ragged = (BF16, F16, F32), Batch([65, 0, 3, 2, 130], padding=[2])
    one_key = Heads(stored_keys=1, stored_columns=3)
    paths = list(product(types, (False, True)))
    for dtype in types:
        small = Heads(1, 1, 16, 16, stored_columns=16)
        yield _draft("basic", _ORDINARY, dtype, Batch([3]), small, l2norm=False)
    for (dtype, l2norm), batch in product(paths, (DECODE, DRAFTS, ragged)):
        yield _draft("ordinary", _ORDINARY, dtype, batch, Heads(), l2norm, scale=0.37)
        turns = cycle((False, True))
        for name, kind in KINDS.items():
            # In float32 the kinds take turns with the option.
            if dtype != F32 or next(turns) == l2norm or name == "norms":
                yield _draft(name, kind, dtype, batch, one_key, l2norm)

    turn, hazard = cycle(paths[1::2] + paths[::2] + paths[:1]), "Heads of other sizes and counts."
    for heads, batch in product((
        Heads(3, 3, 64, 64), Heads(2, 6, 64, 128), Heads(1, 8, 32, 32), Heads(2, 2, 96, 192),
        Heads(1, 2, 256, 256), Heads(2, 2, 128, 256), Heads(2, 2, 128, 64), Heads(1, 1, 192, 72),
        Heads(2, 4, 100, 60), Heads(5, 5, 7, 3), Heads(16, 48, stored_keys=2, stored_columns=3),
        Heads(16, 64, stored_keys=2, stored_columns=3),
    ), (Batch([1, 1]), Batch([70, 5]))):  # fmt: skip
        for dtype, l2norm in next(turn), next(turn):
            yield _draft("heads", Kind(hazard), dtype, batch, heads, l2norm)
    whole = Kind("No two columns are alike.")
    for dtype, batch in product((BF16, F16), (Batch([1], spare=0), Batch([67], spare=0))):
        yield _draft("columns", whole, dtype, batch, Heads(1, 1, stored_columns=128), dtype == BF16)

    one, slow = Heads(1, 1, stored_columns=3), {"g": lambda d: d.x / 32}
    for dtype in types:
        hazard = "Lengths on both sides of each likely chunk."
        yield _draft("edges", Kind(hazard, slow), dtype, EDGES, one, dtype == BF16)
    for length in 2, 16, 63, 64, 65, 128, 257:
        dtype, l2norm = next(turn)
        hazard = "One sequence, which a kernel may take for no ragged batch."
        yield _draft("alone", Kind(hazard, slow), dtype, Batch([length]), one, l2norm)
    for (name, (hazard, batch)), dtype in product(ODD_BATCHES.items(), (BF16, F16)):
        heads = one if batch.pool < 99 else Heads(1, 1, 64, 64, stored_columns=3)
        yield _draft(name, Kind(hazard, slow), dtype, batch, heads, dtype == BF16)
    for (name, (hazard, batch)), (dtype, l2norm) in product(OWN_PATHS.items(), paths[:4]):
        if name != "long-later" or l2norm == (dtype == BF16):  # it is dear
            heads = Heads(1, 1, stored_columns=1) if batch.pool > 9 else one
            yield _draft(name, Kind(hazard, slow), dtype, batch, heads, l2norm)
    for width, name, dtype in product((64, 256), ("no-decay", "strong-decay"), (BF16, F16)):
        heads = Heads(1, 1, width, width, stored_columns=3)
        yield _draft(name, KINDS[name], dtype, Batch([140]), heads, dtype == BF16)
    many = Kind("Many heads, whose period divides no power of two.")
    for batch, dtype in product((Batch([1, 1]), Batch([66])), (BF16, F16)):
        yield _draft("heads", many, dtype, batch, Heads(16, 32, stored_columns=3), dtype == BF16)
    for name, dtype in ("no-decay", F16), ("faint", BF16), ("repeated", BF16), ("no-input", F32):
        yield _draft(f"long-{name}", KINDS[name], dtype, Batch([1030]), one, dtype == BF16)
    narrow = Heads(1, 1, 32, 32, stored_columns=3)
    yield _draft("long-no-decay", KINDS["no-decay"], BF16, Batch([8200]), narrow, l2norm=True)

    layer = Heads(16, 32, stored_keys=1, stored_columns=3)
    for batch in Batch([1], spare=0), Batch([1] * 64, spare=0), Batch([4096], spare=0):
        yield _draft("model", Kind("A layer of Qwen3-Next."), BF16, batch, layer, l2norm=True)


@dataclass(frozen=True)
class DeltaRule:
    sequences: Annotated[int, click.IntRange(1, 4096)]
    length: Annotated[int, click.IntRange(1, _MOST_TOKENS)]
    key_heads: Annotated[int, click.IntRange(1, 1024), range(1, 33)]
    heads: Annotated[int, click.IntRange(1, 1024), range(1, 129)]
    key_dim: Annotated[int, click.IntRange(1, 256)]
    value_dim: Annotated[int, click.IntRange(1, 4096), range(1, 513)]
    _: KW_ONLY
    dtype: FloatType = None
    l2norm: Flag = True

    def __post_init__(self) -> None:
        require(self.heads % self.key_heads == 0, "heads must be a multiple of key_heads")
        require(self.sequences * self.length <= _MOST_TOKENS, f"over {_MOST_TOKENS:,} tokens")
        rows = self.sequences * self.heads // self.key_heads * self.key_dim
        require(3 * rows <= _MOST_STORED, "too many sequences for so many heads on a key head")

    @property
    def stored(self) -> Heads:
        is_small = self.sequences * (self.length + 16) * self.heads // self.key_heads <= 1024
        sizes = self.key_heads, self.heads, self.key_dim, self.value_dim
        return Heads(*sizes, *((3, 5) if is_small else (1, 3)))

    @property
    def work(self) -> int:
        tokens = self.sequences * (self.length + 8)
        return 4 * tokens * self.stored.stored.values * (self.key_dim + 128)


def at_shape(g: DeltaRule) -> Iterator[Draft]:
    """Where the reference is dear, the kinds are fewer."""
    batches = at_lengths(g.sequences, g.length)
    names = KINDS if g.work < 1 << 22 else ("strong-decay", "faint")
    for dtype in [DTYPES[g.dtype]] if g.dtype else (BF16, F16, F32):
        yield _draft("model", _ORDINARY, dtype, batches["even"], g.stored, g.l2norm)
        for name in names:
            yield _draft(name, KINDS[name], dtype, batches["uneven"], g.stored, g.l2norm)
