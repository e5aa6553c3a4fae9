"""The tensors of an attention case: a batch's layout, and kinds of values for it.

Random inputs cannot show one lost key in a long row. So a key's channels carry a code beside their
random part, and a query can aim at one key, or at a class of them. Each row of a case has its own
kind of query, and so one case holds them all.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from kernelgate.dtypes import E4M3, F16, F32, cast, label
from kernelgate.tiled import Shape

from ...define.draws import Draws
from ...define.operation import Arrays, Draft

_RANDOM, _ONE, _RAMP, _BITS = 3, 3, 4, 8  # a key: random channels, a 1, its position, its code
_CODED = _RAMP + 1 + _BITS
_GAP = 14  # by which a key's score falls for each bit of its code that a query did not ask for
K_SCALE, V_SCALE = 0.0137, 0.043
_PRIMES = (1, 2, 3, 5, 7, 11, 13, 17, 31, 61, 127, 251, 509)


@dataclass(frozen=True)
class Batch:
    op: str
    dtype: np.dtype
    lengths: Sequence[tuple[int, int]]  # of each sequence's queries and keys
    heads: int
    kv_heads: int
    dim: int
    value_dim: int
    page: int = 0  # none, for keys that lie in one piece
    entries: int = 0  # of a row of the page table, if more than are needed
    spare_pages: int = 1  # that no sequence uses
    shares_pages: bool = False
    scale: float | None = None
    causal: bool = True
    window: int | None = None
    softcap: float | None = None
    sinks: bool = False
    mask: bool = False
    e4m3: bool = False
    stored_heads: int | None = None  # if fewer will do, as with one KV head

    queries = property(lambda self: sum(q for q, _ in self.lengths))
    keys = property(lambda self: sum(kv for _, kv in self.lengths))
    is_latent = property(lambda self: self.op == "mla")

    @cached_property
    def pages(self) -> list[int]:
        return [-(-kv // self.page) for _, kv in self.lengths]

    @property
    def pool_rows(self) -> int:
        return (sum(self.pages) + self.spare_pages) * self.page if self.page else self.keys

    @property
    def params(self) -> dict[str, Any]:
        own: Any = {"attention": {"causal": self.causal}, "mla": {"value_dim": self.value_dim}}
        options = {name: v for name in ("window", "softcap") if (v := getattr(self, name))}
        usual = 1 / math.sqrt(192 if self.is_latent and self.dim == 576 else self.dim)
        return {"scale": float(np.float32(self.scale or usual)), **own.get(self.op, {}), **options}

    @property
    def name(self) -> str:
        heads = f"{self.heads}on{self.kv_heads}x{self.dim}"
        heads += f"v{self.value_dim}" * (self.value_dim != self.dim)
        return f"{len(self.lengths)}x{self.queries}x{self.keys}-{heads}" + f"-p{self.page}" * bool(
            self.page
        )

    def cost(self) -> tuple[int, int]:
        """The operations and the bytes that a kernel cannot avoid."""
        pairs = read = 0
        for (q, kv), number in zip(
            *np.unique(self.lengths, axis=0, return_counts=True), strict=True
        ):
            ends = np.arange(kv - q + 1, kv + 1).clip(0) if self.causal else np.full(q, kv)
            pairs += int(number * np.minimum(ends, self.window or kv).sum())
            read += int(number * min(kv, (self.window or kv) + q - 1))
        width, size = self.dim + self.value_dim, self.dtype.itemsize
        key = self.dim if self.is_latent else self.kv_heads * width
        moved = read * key * (1 if self.e4m3 else size) + self.queries * self.heads * width * size
        return 2 * pairs * self.heads * width, moved


@dataclass(frozen=True)
class Rows:
    """What a kind of query is made from. It gives the score's slope in each channel of a key."""

    normal: np.ndarray  # [queries, heads, channels], for scores of deviation 1
    number: np.ndarray  # [queries, heads, 1]: it counts a sequence's rows
    p: np.ndarray  # [queries, 1, 1]
    first: np.ndarray  # the first key that the query sees
    code_at: Callable[[np.ndarray], np.ndarray]  # of each query's key at that position

    def channel(self, channel: int, slope: Any) -> np.ndarray:
        return slope * (np.arange(self.normal.shape[-1]) == channel)

    def aimed(self, code: np.ndarray, bits: int = _BITS, gap: float = _GAP) -> np.ndarray:
        """Keys with these low bits in their codes get a score of 0, which every type holds."""
        slopes = gap / 2 * _signs(code, self.normal.shape[-1], bits)
        return slopes - self.channel(_ONE, np.abs(slopes).sum(axis=-1, keepdims=True))

    def at(self, position: np.ndarray, gap: float = _GAP) -> np.ndarray:
        return self.aimed(self.code_at(position), gap=gap)


def _signs(code: np.ndarray, channels: int, bits: int = _BITS) -> np.ndarray:
    bit = np.arange(channels) - _RAMP - 1
    return ((code >> bit.clip(0, _BITS) & 1) * 2.0 - 1) * ((bit >= 0) & (bit < bits))


def _tile_edge(r: Rows) -> np.ndarray:
    tile = 16 << r.number // 2 % 5
    return r.at(r.p // tile * tile - r.number % 2)


Query = Callable[[Rows], np.ndarray]
ORDINARY: Sequence[Query] = [lambda r: r.normal]
# Four of them share out the keys, so that each key weighs much in one.
PROBES: Sequence[Query] = [
    lambda r: r.normal,
    lambda r: r.aimed(np.array(0), 2),
    lambda r: r.at(r.p),
    lambda r: r.aimed(np.array(1), 2),
    lambda r: r.normal + r.channel(_ONE, -110),
    lambda r: r.aimed(np.array(2), 2),
    lambda r: r.at(r.first - r.number % 2, gap=6),
    lambda r: r.aimed(np.array(3), 2),
    lambda r: 5 * r.normal,
    lambda r: r.normal * (r.number % 2) + r.channel(_RAMP, np.choose(r.number % 3, [40, -40, 6])),
    lambda r: 0 * r.normal,
    lambda r: r.normal + r.channel(_ONE, 110),
    _tile_edge,
]


def _varied(normal: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Among each head's channels, some have a mean and some are small."""
    turn = (np.arange(normal.shape[1])[:, None] + np.arange(normal.shape[2])) % 5
    return normal * np.where(turn == 4, 2.0**-10, 1) + 2.5 * (turn == 2)


@dataclass(frozen=True)
class Kind:
    hazard: str
    queries: Sequence[Query] = ()  # none for a census
    values: Callable[[np.ndarray, np.dtype], np.ndarray] = lambda normal, dtype: normal
    is_coded: bool = True
    stale: float | None = None  # in unused slots, if not large values
    sinks: Sequence[float] = (0.5, 3, -2, 6, 1.5, -30, 8)
    most_rows: int = 4000  # of out that are stored, past which the heads repeat
    most_keys: int = 2600  # that are stored, past which they repeat
    one: float = 1  # the height of a key's constant channel
    stored_channels: int = 3  # of v, at the least
    stored_values: int = 2500  # of out; its channels repeat to stay near that


def _in_many_binades(normal: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Equal results count as one sample, and bf16 has few in a binade."""
    return np.ldexp(normal, np.arange(normal.shape[-1]) % 9 - 6)


def _far_below(r: Rows) -> np.ndarray:
    """One channel holds all of the score, so that its product has one rounding."""
    return r.channel(
        _ONE, np.choose(r.number % 4, [-245000, -12000, 60000, -70000]) / 64 + 0 * r.normal
    )


def _blind(r: Rows) -> np.ndarray:
    """To the random channels, which in mla are values too."""
    return r.normal * (np.arange(r.normal.shape[-1]) >= _RANDOM)


def _large(normal: np.ndarray, dtype: np.dtype) -> np.ndarray:
    levels = (1000, 5000, -1000) if dtype == F16 else (1000, 1e6, -1e12)
    return (1 + normal / 2) * np.resize(levels, normal.shape[-1])


KINDS = {
    "basic": Kind(
        "Ordinary values, stored whole.", ORDINARY, is_coded=False, stored_values=1 << 15),
    "model": Kind("A layer of a real model.", ORDINARY, is_coded=False, most_keys=251),
    "flat": Kind(
        "Many keys of like weight: roundings average out, and truncation or a narrow sum does not.",
        [lambda r: 0.6 * r.normal], _in_many_binades, is_coded=False, stored_channels=31),
    "probes": Kind(
        "Queries aim at each edge and at classes of keys; other scores are flat, peaked or offset.",
        PROBES, _varied),
    "census": Kind(
        "Each element of out counts a few keys, so any that is lost or repeated shows.",
        sinks=(-2, -4, -30, -1)),
    "stale-nan": Kind(
        "Unused slots, and keys before every window, hold NaN: times 0 it is still NaN.",
        PROBES, _varied, stale=np.nan),
    "far-below": Kind(
        "Scores near -245,000: no finite number may stand for -inf.", [_far_below],
        lambda normal, _: 3 + normal / 2, one=64),
    "large-values": Kind(
        "Sums of values pass f16's range before they are normalised.",
        [lambda r: 0 * r.normal, _blind, lambda r: r.at(r.p)], _large),
    "large-sinks": Kind(
        "A sink far over or under the scores overflows unless the maximum takes it in.",
        PROBES, _varied, sinks=(100, 4, -100, 115, 12)),
}  # fmt: skip


@dataclass(frozen=True)
class _Stored:
    """The sizes of the tiles."""

    heads: int
    kv_heads: int
    dim: int
    value_dim: int
    k_rows: int
    v_rows: int
    classes: int = 0  # of a census


def _prime_under(limit: float) -> int:
    return max(prime for prime in _PRIMES if prime <= max(limit, 1))


def _stored(batch: Batch, kind: Kind) -> _Stored:
    rows, page, group = batch.pool_rows, batch.page or 1, batch.heads // batch.kv_heads
    options = (batch.heads, 3 if rows < 1500 else 2), (2 * group, 2), (5, 1), (1, 1)
    heads, kv_heads = next((o for o in options if batch.queries * o[0] <= kind.most_rows), (1, 1))
    heads, kv_heads = (
        min(heads, batch.stored_heads or heads, batch.heads),
        min(kv_heads, batch.kv_heads),
    )
    if not kind.queries:
        return _census_sizes(batch, heads)
    dim = batch.dim if not kind.is_coded and kind.stored_values > 1 << 14 else _CODED
    per_row = kind.stored_values // max(batch.queries * heads, 1)
    value_dim = (
        per_row if per_row >= batch.value_dim else max(_prime_under(per_row), kind.stored_channels)
    )
    if dim == _CODED:
        value_dim = min(
            value_dim, _prime_under(max(kind.stored_channels, 12000 // max(rows * kv_heads, 1)))
        )
    scores = heads * sum(q * kv for q, kv in batch.lengths)
    if not (batch.mask or kind.stale) and (rows > kind.most_keys or scores > 3e6):
        distinct = min(509, kind.most_keys, max(2e6 // (batch.queries * heads), 61))
        rows = min(rows, page * max(_prime_under(distinct / page), 3))
    dim = min(dim, batch.dim)
    return _Stored(
        heads,
        kv_heads,
        dim,
        min(dim if batch.is_latent else value_dim, batch.value_dim),
        rows,
        rows,
    )


def _census_sizes(batch: Batch, heads: int) -> _Stored:
    """A class's keys take turns in the channels, so that an element of out counts under 20."""
    longest, queries = max((kv, q) for q, kv in batch.lengths)
    classes = _prime_under(min(queries * heads, 127 if batch.is_latent else 31 + longest // 2000))
    wanted = 1 << math.ceil(math.log2(max(longest / classes / 12, 4)))
    channels = min(wanted, 1 << batch.value_dim.bit_length() - 1, 64 if batch.is_latent else 128)
    block, rows = math.lcm(channels, batch.page or 1), batch.pool_rows
    k_rows = min(block * classes, rows)
    if batch.is_latent:
        dim = min(_CODED + channels, batch.dim)
        return _Stored(heads, 1, dim, min(dim, batch.value_dim), k_rows, k_rows, classes)
    return _Stored(heads, 1, min(_CODED, batch.dim), channels, k_rows, min(block, rows), classes)


def draft(batch: Batch, kind: Kind, name: str, path: str = "", *, is_timed: bool = False) -> Draft:
    stored = _stored(batch, kind)
    whole = _Stored(
        batch.heads, batch.kv_heads, batch.dim, batch.value_dim, batch.pool_rows, batch.pool_rows
    )
    flops, moved = batch.cost() if is_timed else (None, None)
    return Draft(
        "/".join(filter(None, [batch.op, label(batch.dtype), name, path, batch.name])),
        kind.hazard,
        lambda draw: _inputs(batch, kind, stored, draw),
        batch.params,
        _shapes(batch, whole),
        _shapes(batch, stored),
        flops=flops,
        moved=moved,
    )


def _shapes(batch: Batch, sizes: _Stored) -> dict[str, Shape]:
    def pool(rows: int, *rest: int) -> Shape:
        return (rows // batch.page, batch.page, *rest) if batch.page else (rows, *rest)

    k = pool(sizes.k_rows, sizes.kv_heads, sizes.dim)
    v = pool(sizes.v_rows, sizes.kv_heads, sizes.value_dim)
    pools = {"k_cache": k, "v_cache": v} if batch.page else {"k": k, "v": v}
    rows = batch.queries, sizes.heads
    shapes = {"q": (*rows, sizes.dim), "out": (*rows, sizes.value_dim), "lse": rows}
    shapes |= {"sinks": rows[1:]} if batch.sinks else {}
    return shapes | ({"cache": pool(sizes.k_rows, sizes.dim)} if batch.is_latent else pools)


def _offsets(lengths: np.ndarray) -> np.ndarray:
    return np.cumsum([0, *lengths], dtype=np.int32)


def _layout(batch: Batch, draw: Draws) -> tuple[Arrays, np.ndarray]:
    """The integer inputs, and the row of the pool that holds each key of each sequence in turn."""
    q_lens, kv_lens = np.array(batch.lengths, np.int32).reshape(-1, 2).T
    inputs = {"q_offsets": _offsets(q_lens)}
    if not batch.page:
        return inputs | {"kv_offsets": _offsets(kv_lens)}, np.arange(batch.keys)
    order = draw.permutation("pages", batch.pool_rows // batch.page)
    order, spare = order[: sum(batch.pages)], order[-1]
    table = np.full((len(q_lens), max(*batch.pages, batch.entries, 1)), spare, np.int32)
    table[np.arange(table.shape[1]) < np.array(batch.pages)[:, None]] = order
    if batch.shares_pages:  # a common prefix, of each sequence's whole pages
        is_full = np.arange(table.shape[1]) < (kv_lens // batch.page)[:, None]
        table = np.where(is_full, table[kv_lens.argmax()], table)
    sequence, j = _each_place(kv_lens)
    places = table[sequence, j // batch.page].astype(int) * batch.page + j % batch.page
    return inputs | {"kv_lens": kv_lens.copy(), "page_table": table}, places


def _each_place(lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each row of a ragged tensor, its sequence and its position there."""
    sequence = np.repeat(np.arange(len(lengths)), lengths)
    return sequence, np.arange(len(sequence)) - _offsets(lengths)[sequence]


def _inputs(batch: Batch, kind: Kind, stored: _Stored, draw: Draws) -> Arrays:
    inputs, places = _layout(batch, draw)
    q_lens, kv_lens = np.array(batch.lengths, int).reshape(-1, 2).T
    sequence, j = _each_place(kv_lens)
    k = _keys(kind, stored, draw, places, j / kv_lens[sequence])
    if stored.classes:
        channels = stored.value_dim if not batch.is_latent else max(stored.dim - _CODED, 1)
        v = 1.0 * (np.arange(stored.v_rows)[:, None, None] % channels == np.arange(channels))
        k[..., _CODED:] = v if batch.is_latent else 0
    else:
        v = draw.normal("v", (stored.v_rows, stored.kv_heads, stored.value_dim))
        v = kind.values(v, batch.dtype)
        if batch.is_latent and kind.is_coded:
            k[..., :_RANDOM] = v[..., :_RANDOM] if stored.value_dim >= _RANDOM else k[..., :_RANDOM]
    if batch.page and stored.k_rows == stored.v_rows == batch.pool_rows:
        first = (kv_lens - q_lens + 1 - batch.window)[sequence] if batch.window else 0
        is_stale = np.ones(batch.pool_rows, bool)
        is_stale[places[j >= first]] = False
        for pool, large in (k, 100 if batch.is_latent else 8), (v, 3e4):
            pool[is_stale] = np.where(pool[is_stale] < 0, -1, 1) * (kind.stale or large)

    q = _queries(batch, kind, stored, draw, places)
    if batch.is_latent and not kind.is_coded:  # keys are values too, so q makes up for their sizes
        sizes = kind.values(np.ones(k.shape[1:]), batch.dtype)
        k, q = k * sizes, q / sizes / (1 if kind.queries is ORDINARY else 3)
    inputs["q"] = cast(q, batch.dtype)
    if batch.sinks:
        levels = np.resize(kind.sinks, stored.heads) + draw.uniform("sinks", stored.heads) / 4
        inputs["sinks"] = cast(levels, F32)
    if batch.mask:
        inputs["mask"] = cast(_mask(batch, draw), batch.dtype)
    pools = {"k": k, "v": v}
    if batch.e4m3:
        scales = {"k": np.full(1, K_SCALE, F32), "v": np.full(1, V_SCALE, F32)}
        inputs |= {f"{name}_scale": scale for name, scale in scales.items()}
        pools = {name: pool / scales[name] for name, pool in pools.items()}
    pools = {name: cast(pool, E4M3 if batch.e4m3 else batch.dtype) for name, pool in pools.items()}
    if not batch.page:
        return inputs | pools
    k, v = (pool.reshape(-1, batch.page, *pool.shape[1:]) for pool in pools.values())
    return inputs | ({"cache": k[:, :, 0]} if batch.is_latent else {"k_cache": k, "v_cache": v})


def _keys(
    kind: Kind, stored: _Stored, draw: Draws, places: np.ndarray, position: np.ndarray
) -> np.ndarray:
    shape, rows = (stored.k_rows, stored.kv_heads, stored.dim), np.arange(stored.k_rows)
    k = np.zeros(shape) if stored.classes else draw.normal("k", shape)
    if kind.is_coded and stored.k_rows:
        ramp = np.zeros(stored.k_rows)
        ramp[places % stored.k_rows] = 0 if stored.classes else position
        code = rows * stored.classes // stored.k_rows if stored.classes else rows
        channel = np.arange(stored.dim)
        coded = (
            _signs(code[:, None], stored.dim)
            + kind.one * (channel == _ONE)
            + ramp[:, None] * (channel == _RAMP)
        )
        k[..., _RANDOM:] = coded[:, None, _RANDOM:]
    return k


def _queries(
    batch: Batch, kind: Kind, stored: _Stored, draw: Draws, places: np.ndarray
) -> np.ndarray:
    q_lens, kv_lens = np.array(batch.lengths, int).reshape(-1, 2).T
    sequence, i = (part[:, None, None] for part in _each_place(q_lens))
    p = i + (kv_lens - q_lens)[sequence] if batch.causal else i * 37 % kv_lens.clip(1)[sequence]

    def code_at(position: np.ndarray) -> np.ndarray:
        key = _offsets(kv_lens)[sequence] + position.clip(0, kv_lens[sequence] - 1)
        return np.append(places, 0)[key] % max(stored.k_rows, 1)

    shape = batch.queries, stored.heads, stored.dim
    step = stored.heads + (stored.heads % len(PROBES) == 0 and not stored.classes)
    number = i * step + np.arange(stored.heads)[:, None] + 5 * sequence
    first = (p + 1 - (batch.window or p + 1)).clip(0) if batch.window else 0 * p
    rows = Rows(draw.normal("q", shape) / math.sqrt(stored.dim), number, p, first, code_at)
    if stored.classes:
        slopes = rows.aimed(number % stored.classes)
    else:
        turn, rows = (
            number % len(kind.queries),
            replace(rows, number=number // len(kind.queries) + sequence),
        )
        slopes = np.select(
            [turn == n for n in range(len(kind.queries))], [one(rows) for one in kind.queries]
        )
    repeats = np.bincount(np.arange(batch.dim) % stored.dim)
    slopes = np.broadcast_to(slopes, shape) / (repeats * batch.params["scale"])
    return slopes.clip(-6e4, 6e4) if batch.dtype == F16 else slopes


def _mask(batch: Batch, draw: Draws) -> np.ndarray:
    """Biases and holes, and in turn: a hidden start, a hidden end, a hidden row, a finite mask."""
    shape = batch.queries, batch.keys
    row, column = np.arange(shape[0])[:, None] + draw.integers("turn", 1, 0, 3), np.arange(shape[1])
    hidden = np.choose(row % 7, [
        column < shape[1] * 5 // 8, column % 64 >= 32, column < 0, column >= shape[1] // 3,
        column >= 0, column < 0, column < shape[1] - 1,
    ]) | (draw.integers("holes", shape, 0, 7) == 0) & (row % 7 < 6)  # fmt: skip
    bias = draw.normal("mask", shape) * (row % 3 > 0)
    return np.where(hidden, -np.inf, np.where((row % 7 == 2) & (column % 3 == 1), -1e4, bias))
