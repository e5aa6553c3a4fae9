"""The hazards of attention at one shape, for `--shape`, models and hunts."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

import click

from kernelgate.dtypes import BF16, DTYPES, F16, F32

from ...define.geometry import Flag, FloatType, require
from ...define.operation import Draft
from .values import KINDS, Batch, draft

Heads = Annotated[int, click.IntRange(1, 1024), range(1, 129)]
KvHeads = Annotated[int | None, click.IntRange(1, 1024), (1, 2, 3, 4, 8)]
HeadDim = Annotated[int, click.IntRange(1, 4096), range(8, 577, 8)]
ValueDim = Annotated[int | None, click.IntRange(1, 4096), (64, 128)]
Page = Annotated[int, click.IntRange(1, 1 << 16), (1, 8, 16, 32, 48, 64, 128, 256)]
Cache = Annotated[str | None, click.Choice(["e4m3"])]
_MOST_KEYS, _MOST_QUERIES, _MOST_MASK = 1 << 24, 1 << 18, 1 << 27  # in a whole batch


@dataclass(frozen=True)
class _Lengths:
    sequences: Annotated[int, click.IntRange(1, 1 << 16), range(1, 600)]
    queries: Annotated[int, click.IntRange(1, _MOST_QUERIES), range(1, 4200)]
    keys: Annotated[int, click.IntRange(1, _MOST_KEYS), range(1, 140000)]
    dtype: FloatType = field(default=None, kw_only=True)
    heads: Heads = field(default=8, kw_only=True)
    scale: Annotated[float | None, click.FloatRange(2.0**-8, 4), (0.37, 1.0)] = field(
        default=None, kw_only=True
    )

    @property
    def work(self) -> int:
        return self.sequences * (10_000 + 400 * self.queries) * max(self.heads // 8, 1)


@dataclass(frozen=True, kw_only=True)
class _Heads:
    kv_heads: KvHeads = None
    head_dim: HeadDim = 128
    value_dim: ValueDim = None
    window: Annotated[int | None, click.IntRange(1, 2**31 - 1), range(1, 5000)] = None
    softcap: Annotated[float | None, click.FloatRange(0.5, 1000), (2.5, 30.0, 50.0)] = None
    sinks: Flag = False


@dataclass(frozen=True, kw_only=True)
class _Pages:
    page: Page = 16
    entries: Annotated[int | None, click.IntRange(1, _MOST_KEYS), (4096,)] = None


@dataclass(frozen=True, kw_only=True)
class Ragged(_Heads, _Lengths):
    causal: Flag = True
    mask: Flag = False


@dataclass(frozen=True, kw_only=True)
class Paged(_Pages, _Heads, _Lengths):
    cache: Cache = None


@dataclass(frozen=True, kw_only=True)
class Latent(_Pages, _Lengths):
    head_dim: Annotated[int, click.IntRange(1, 4096), (320, 512, 576)] = 576
    value_dim: Annotated[int | None, click.IntRange(1, 4096), (256, 512)] = None


def ragged_at(g: Ragged) -> Iterator[Draft]:
    require(g.causal or not g.window, "a window comes only with causal=true")
    require(not g.mask or g.sequences == 1, "a mask is for one sequence only")
    scores = g.queries * g.keys * g.heads
    require(not g.mask or scores <= _MOST_MASK, f"with a mask, the scores are past {_MOST_MASK:,}")
    return _drafts(g, _with_heads("attention", g, causal=g.causal, mask=g.mask))


def paged_at(g: Paged) -> Iterator[Draft]:
    return _drafts(g, _with_heads("paged_attention", g, **_pages(g), e4m3=bool(g.cache)))


def latent_at(g: Latent) -> Iterator[Draft]:
    value_dim = g.value_dim or min(g.head_dim, 512)
    require(value_dim <= g.head_dim, f"value_dim {value_dim} is past head_dim {g.head_dim}")
    return _drafts(g, Batch("mla", BF16, [], g.heads, 1, g.head_dim, value_dim, **_pages(g)))


def _with_heads(op: str, g: Ragged | Paged, **more: Any) -> Batch:
    kv_heads = g.kv_heads or g.heads
    require(g.heads % kv_heads == 0, f"{kv_heads} KV heads do not divide {g.heads} heads")
    sizes = g.heads, kv_heads, g.head_dim, g.value_dim or g.head_dim
    return Batch(op, BF16, [], *sizes, window=g.window, softcap=g.softcap, sinks=g.sinks, **more)


def _pages(g: Paged | Latent) -> dict[str, Any]:
    require(g.queries <= g.keys, f"{g.keys} keys cannot count the tokens of {g.queries} queries")
    entries = g.entries or -(-g.keys // g.page)
    room = f"a page table of {entries} entries of {g.page}"
    require(g.keys <= entries * g.page, f"a length of {g.keys} is past {room}")
    require(g.sequences * entries <= _MOST_KEYS, f"the page table is past {_MOST_KEYS:,} entries")
    return {"page": g.page, "entries": entries}


def _drafts(g: _Lengths, heads: Batch) -> Iterator[Draft]:
    require(g.sequences * g.keys <= _MOST_KEYS, f"the batch is past {_MOST_KEYS:,} keys")
    require(g.sequences * g.queries <= _MOST_QUERIES, f"it is past {_MOST_QUERIES:,} queries")
    even = [(g.queries, g.keys)] * g.sequences
    queries = [g.queries - n * 5 % g.queries for n in range(g.sequences)]
    shorter = [
        min(g.queries, g.keys) + n * 37 % max(g.keys - g.queries, 1) for n in range(g.sequences)
    ]
    uneven = [
        even[0],
        *(
            (q, kv * (n % 4 != 2))
            for n, (q, kv) in enumerate(zip(queries, shorter, strict=True))
            if n
        ),
    ]
    is_cheap = g.sequences * g.queries * min(g.keys, 4900) * min(g.heads, 8) < 1 << 22
    for dtype in [DTYPES[g.dtype]] if g.dtype else [BF16, F16, F32]:
        batch = replace(heads, dtype=dtype, lengths=even, scale=g.scale)
        yield draft(batch, KINDS["model"], "model", is_timed=True)
        names = ["probes", *["census"] * (g.keys > 2048 and g.queries <= 64 and not batch.mask)]
        names += ["far-below", "large-values", *["large-sinks"] * batch.sinks] * is_cheap
        names += ["stale-nan"] * (
            is_cheap and bool(batch.page) and batch.pool_rows * g.heads < 1 << 20
        )
        for name in names:
            yield draft(batch, replace(KINDS[name], most_rows=20000), name)
        if g.sequences > 1:
            yield draft(
                replace(batch, lengths=uneven, shares_pages=True), KINDS["probes"], "uneven"
            )
