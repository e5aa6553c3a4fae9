"""The default cases of attention, paged_attention and mla: each option on each path.

A path is a batch of lengths for which a tuned kernel has code of its own. The cases of one path and
option differ in their types, head sizes, groups and pages.
"""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, TypeVar

import numpy as np

from kernelgate.dtypes import BF16, DTYPES, F16, F32, label

from ...define.operation import Draft
from ...define.popular import HEADS
from .values import KINDS, Batch, draft

Item = TypeVar("Item")
Lengths = list[tuple[int, int]]

_SHORT = (1, 17, 64, 129, 2, 31, 256, 65, 3, 33, 127, 15, 257, 63, 16, 128, 32, 255, 193, 513)
_LONG = (1025, 2048, 1535, 4097, 1024, 2049, 3001, 2047, 1281, 4095, 1023)
_CHUNKS = (17, 64, 33, 9, 129, 48, 65, 16, 100, 32, 127)
_PROMPTS = (129, 65, 257, 128, 193, 64, 255, 127, 300, 256)
_WINDOWS = (128, 2, 33, 100, 16, 64, 127, 1, 65)
_WIDE_WINDOWS = (1024, 128, 1000, 513, 17)
_DIMS = ((128, 128), (64, 64), (80, 80), (256, 256), (96, 96), (192, 128), (576, 512))
_GROUPS = (4, 1, 8, 5, 16, 7, 24)
_PAGES = (16, 64, 1, 256)
_LATENT_HEADS = (16, 128, 5, 64, 8, 20, 32)


def _at(items: Sequence[Item], turn: int) -> Item:
    return items[turn % len(items)]


def _short(turn: int, number: int) -> list[int]:
    return [_at(_SHORT, 7 * turn + n) for n in range(number)]


def _prompt(turn: int, most: int) -> int:
    return min(_at(_PROMPTS, turn), most)


def _chunk(turn: int, most: int) -> tuple[int, int]:
    queries = min(_at(_CHUNKS, turn), most)
    return queries, queries + _at(_SHORT, 3 * turn)


# Each gets a number that steps through the lengths, and the most queries that a sequence may have.
_PATHS: dict[str, Callable[[int, int], Lengths]] = {
    "decode": lambda t, _: [(1, kv) for kv in sorted(_short(t, 6), reverse=t % 2 == 0)],
    "split-decode": lambda t, _: [(1, _at(_LONG, t)), (1, _at(_SHORT, t))][: 1 + t % 2],
    "few": lambda t, _: [(2 + t % 7, 1 + t % 7 + kv) for kv in _short(t, 3)],
    "split-few": lambda t, _: [(2 + t % 7, _at(_LONG, t)), (2, 40)][: 1 + t % 2],
    "chunk": lambda t, most: [_chunk(t, most), _chunk(t + 3, most // 4)][: 1 + t % 2],
    "split-chunk": lambda t, most: [(min(_at((17, 33, 9, 24), t), most // 3), _at(_LONG, t))],
    "prefill": lambda t, most: [(_prompt(t, most),) * 2, (_at(_CHUNKS, t) % 43,) * 2][: 1 + t % 2],
    "mixed": lambda t, most: [
        (1, _at(_SHORT, t)), (_prompt(t, most // 2),) * 2, (3, 70), _chunk(t, most // 4), (1, 1)],
    "split-mixed": lambda t, most: [
        (1, _at(_LONG, t)), (min(34, most // 2),) * 2, (4, 600), (1, 5)],
}  # fmt: skip
_HALVES, _ANY = (BF16, F16), (BF16, F16, BF16, F16, F32)
_ALL, _BOTH = ("attention", "paged_attention", "mla"), ("attention", "paged_attention")
_RAGGED, _PAGED, _POOLED = _ALL[:1], _ALL[1:2], _ALL[1:]
# What meets each path: the operations, the kind of values, the options, the types, the cases.
_CROSSED: list[tuple[Sequence[str], str, str, Sequence[np.dtype], int]] = [
    (_BOTH, "probes", "", [BF16], 7), (_BOTH, "probes", "", [F16], 7),
    (_BOTH, "probes", "", [F32], 1), (["mla"], "probes", "", _ANY, 6),
    (_ALL, "probes", "scale", _HALVES, 1), (_ALL, "probes", "empty", _HALVES, 2),
    *((_BOTH, "probes", option, _HALVES, 4) for option in ("window", "softcap", "sinks")),
    (_RAGGED, "probes", "full", _ANY, 5), (_RAGGED, "probes", "mask", _ANY, 5),
    (_PAGED, "probes", "e4m3", _ANY, 5),
    (_BOTH, "probes", "window softcap sinks", [BF16, F16, F32], 3),
    (_BOTH, "probes", "window sinks empty", _HALVES, 1),
    (_RAGGED, "probes", "full mask softcap sinks", _ANY, 1),
    (_RAGGED, "probes", "full softcap sinks empty", _HALVES, 1),
    (_RAGGED, "probes", "mask window", _HALVES, 1),
    (_PAGED, "probes", "e4m3 window sinks", _HALVES, 1),
    (_PAGED, "probes", "e4m3 softcap", _HALVES, 1),
    (_BOTH, "far-below", "softcap", _HALVES, 2),
    (_ALL, "far-below", "", _ANY, 2), (_ALL, "large-values", "", _HALVES, 2),
    (_BOTH, "large-sinks", "sinks", _ANY, 1),
    (_POOLED, "stale-nan", "", _ANY, 3), (_PAGED, "stale-nan", "window", _HALVES, 2),
    (_PAGED, "stale-nan", "e4m3", _HALVES, 1),
    # Only on the split paths: in a short row, any key weighs enough.
    (_ALL, "census", "", _HALVES, 4), (_BOTH, "census", "", [F32], 1),
    *((_BOTH, "census", option, _HALVES, 2) for option in ("window", "softcap", "sinks")),
    (_RAGGED, "census", "full", _HALVES, 2), (_RAGGED, "census", "mask", _HALVES, 1),
    (_PAGED, "census", "e4m3", _HALVES, 2),
]  # fmt: skip
_EMPTY = "Sequences without keys or queries: zeros there, and their neighbours as if alone."


@dataclass(frozen=True)
class _Turn:
    """One of the cases of a path and a row of the table. Between them, each choice goes round."""

    cell: str
    number: int

    def of(self, items: Sequence[Item]) -> Item:
        order = sorted(range(len(items)), key=lambda n: self._hash(f"{items} {n}"))
        return items[_at(order, self.number)]

    def one_in(self, cases: int) -> bool:
        return self.of(range(cases)) == 0

    @property
    def step(self) -> int:
        return self._hash("lengths") + self.number

    def _hash(self, salt: str) -> int:
        return int.from_bytes(hashlib.sha256(f"{self.cell} {salt}".encode()).digest()[:3])


def _batch(op: str, path: str, dtype: np.dtype, turn: _Turn, options: Sequence[str]) -> Batch:
    (dim, value_dim), group = turn.of(_DIMS), turn.of(_GROUPS)
    is_narrow = path.endswith(("decode", "few"))  # it needs 13 heads to hold each kind of query
    kv_heads = max(-(-13 // group), 2) if is_narrow else 1 + (group <= 8 or turn.one_in(3))
    if op == "mla":
        dim, value_dim = turn.of([*[(576, 512)] * 5, (320, 256), (288, 256)])
        group, kv_heads = turn.of(_LATENT_HEADS), 1
    heads = group * kv_heads
    stored = min(heads, 13 if is_narrow else 5) if kv_heads == 1 else heads
    lengths, window = _PATHS[path](turn.step, max(1000 // stored, 33)), None
    if "window" in options:
        widest = max(kv for _, kv in lengths) * 3 // 4 + 1
        window = min(turn.of(_WIDE_WINDOWS if "split" in path else _WINDOWS), widest)
        if path == "decode":
            edges = 2 * window + 70, window + 1, window, max(window - 1, 1)
            lengths = [(1, kv) for kv in edges] + lengths[2:4]
    if "mask" in options:
        lengths = [max(lengths, key=lambda own: own[0] * own[1])]
    elif "empty" in options or (options and turn.number == 3):
        queries = lengths[0][0] if is_narrow else 3
        lengths.insert(1, (queries, 0))
        lengths += [(0, 19), (0, 0)] * (not is_narrow or turn.one_in(2))
        lengths += [(queries + 2, 2)] * (op == "attention" and not is_narrow)
    return Batch(
        op, dtype, lengths, heads, kv_heads, dim, value_dim,
        page=0 if op == "attention" else turn.of(_PAGES),
        entries=300 * turn.one_in(7),
        shares_pages=turn.one_in(4),
        scale=0.37 if "scale" in options else None,
        causal="full" not in options and (list(options) != ["mask"] or turn.one_in(2)),
        window=window,
        softcap=turn.of([30.0, 1.2, 50.0]) if "softcap" in options else None,
        sinks="sinks" in options, mask="mask" in options, e4m3="e4m3" in options,
        stored_heads=stored,
    )  # fmt: skip


def _crossed(op: str) -> Iterator[Draft]:
    for path, (ops, name, spelled, types, cases) in product(_PATHS, _CROSSED):
        options, kind = spelled.split(), KINDS[name]
        kind = replace(kind, hazard=_EMPTY) if options == ["empty"] else kind
        for number in range(cases * (op in ops and (name != "census" or "split" in path))):
            turn = _Turn(f"{op} {path} {name} {spelled} {[*map(label, types)]}", number)
            batch = _batch(op, path, DTYPES[turn.of([*map(label, types)])], turn, options)
            if name == "stale-nan" and not batch.window and batch.page == 1:
                batch = replace(batch, page=32)  # which has slots to spare
            if name == "census" and batch.softcap:
                batch = replace(batch, softcap=30.0)  # under a lower cap, queries cannot aim
            if name == "probes":
                yield draft(batch, kind, "-".join(options) or name, path)
            else:
                yield draft(batch, kind, name, "-".join([path, *options]))


def _one(
    op: str,
    dtype: np.dtype,
    lengths: Lengths,
    heads: int,
    kv_heads: int = 1,
    dim: int = 128,
    **options: Any,
) -> Batch:
    if op == "mla":
        return Batch(op, dtype, lengths, heads, 1, 576, 512, options.get("page", 64))
    page = options.pop("page", 16) * (op != "attention")
    return Batch(
        op, dtype, lengths, heads, kv_heads, dim, options.pop("value_dim", dim), page, **options
    )


def _small(op: str) -> Iterator[Draft]:
    """Cases that are stored whole, and are short enough to read."""
    basic = KINDS["basic"]
    for dtype, (dim, value_dim) in product([BF16, F16, F32], _DIMS[: 1 if op == "mla" else None]):
        for path, lengths in ("decode", [(1, 5), (1, 18)]), ("prefill", [(9, 9)]):
            if dim == 128 or (path == "decode") == (dtype == F16):
                yield draft(
                    _one(op, dtype, lengths, 2, 1, dim, value_dim=value_dim), basic, "basic", path
                )
    for dtype, lengths in zip(
        [BF16, F16, F32], [[(2, 0), (1, 0)], [(0, 3)], [(0, 0)]], strict=True
    ):
        yield draft(_one(op, dtype, lengths, 4, 2), replace(basic, hazard=_EMPTY), "empty", "all")
    large = replace(KINDS["far-below"], hazard="Large queries without keys: 0 times them is NaN.")
    yield draft(_one(op, F16, [(64, 0), (1, 5)], 4, 2), large, "empty", "large")
    others = (8, 24, 32, 40, 48, 72, 112, 160, 320, 512) if op != "mla" else ()
    for turn, dim in enumerate(others):
        lengths = _at([[(1, 70), (1, 33)], [(37, 37), (2, 66)]], turn // 2)
        batch = _one(
            op, _at([F16, BF16], turn), lengths, 6, 2, dim, page=_at([32, 128, 48, 8], turn)
        )
        yield draft(batch, KINDS["probes"], "other-sizes")
    for heads, queries in product((1, 4, 7, 24, 40) if op == "mla" else (), (1, 11)):
        batch = _one(op, _at(_HALVES, heads), [(queries, 70), (1, 33)], heads)
        yield draft(batch, KINDS["probes"], "heads")
    for turn, (heads, kv_heads, dim) in enumerate(HEADS if op != "mla" else ()):
        lengths = [(1, 70), (1, 33)] if (turn % 3 > 0) == (op != "attention") else [(9, 40)]
        batch = _one(op, BF16, lengths, heads, kv_heads, dim, value_dim=128 if dim == 192 else dim)
        hazard = "The heads of a popular model, for which a kernel may have code of its own."
        yield draft(batch, replace(KINDS["probes"], hazard=hazard, stored_values=1000), "heads")


def _usual(op: str) -> Iterator[Draft]:
    """Kernels have most code of their own for the usual sizes, so there nothing is sampled."""
    paths = {"decode": [(1, 150), (1, 33)], "split-decode": [(1, 2100)], "few": [(4, 140)]}
    paths = paths if op == "paged_attention" else {"prefill": [(33, 33)]}
    options: list[Any] = [{}, {"window": 20}, {"softcap": 30.0}, {"sinks": True}]
    options += [
        {"window": 20, "sinks": True},
        {"e4m3": True} if op != "attention" else {"causal": False},
    ]
    kind = replace(KINDS["probes"], stored_values=0, most_keys=100, most_rows=300)
    crossed = product(paths, options, _HALVES, (64, 128, 256), (4, 8))
    for path, own, dtype, dim, group in crossed if op != "mla" else ():
        batch = _one(op, dtype, paths[path], 2 * group, 2, dim, **own)
        yield draft(batch, kind, _named(own) or "probes", f"usual-{path}")
    for dtype, queries in zip(_HALVES, (1, 4) if op == "paged_attention" else (), strict=False):
        batch = _one(op, dtype, [(queries, 300)] * 4, 8, 1, 64, spare_pages=80000)
        yield draft(batch, replace(kind, hazard="Pages past 65,535.", most_keys=509), "many-pages")


def _named(options: dict[str, Any]) -> str:
    return "-".join(options).replace("causal", "full")


def _long(op: str) -> Iterator[Draft]:
    census, heads = KINDS["census"], 128 if op == "mla" else 64
    for turn, (queries, keys, dim) in enumerate([
        (1, 131072, 128), (1, 131071, 128), (1, 65537, 64), (1, 40000, 128), (4, 32769, 128),
        (1, 8193, 256), (1, 16385, 80), (20, 9001, 128), (3, 70001, 64), (1, 12289, 96),
    ]):  # fmt: skip
        if op != "mla" or turn % 3 == 0 or turn == 1:
            batch = _one(
                op,
                _at([BF16, F16], turn),
                [(queries, keys)],
                max(heads // queries, 4),
                1,
                dim,
                page=_at(_PAGES, turn),
            )
            yield draft(batch, census, "census")
    options: list[Any] = [
        {},
        {"window": 4096},
        {"sinks": True},
        {"softcap": 30.0},
        {"window": 20000},
    ]
    options += [{"e4m3": True} if op != "attention" else {"causal": False}]
    for turn, own in enumerate(options[: 2 if op == "mla" else None]):
        lengths = [(1 + turn % 2, 33000 + 1001 * turn), (1 + turn % 2, 600)]
        batch = _one(op, _at([F16, BF16], turn // 2), lengths, 32, 2, 64, **own)
        yield draft(batch, census if own else KINDS["probes"], _named(own) or "probes", "long")
        lengths = [_at([(1100, 1100), (2049, 2049), (520, 1500)], turn)]
        own = {"window": 515 + turn} if "window" in own else own
        batch = _one(op, _at([BF16, F16], turn), lengths, 2, 1, _at([128, 64], turn // 2), **own)
        yield draft(
            batch, replace(KINDS["probes"], most_rows=0), _named(own) or "probes", "long-prefill"
        )
    paths = {"decode": [(1, 500)] * 4, "split-decode": [(1, 2500)], "chunk": [(32, 512)]}
    for dtype, (path, lengths) in product([BF16, F16], paths.items()):
        batch = _one(op, dtype, lengths, 128 // sum(q for q, _ in lengths))
        yield draft(batch, KINDS["flat"], "flat", path)
    for turn, (sequences, queries) in enumerate([(257, 1), (130, 1), (67, 3), (1025, 1)]):
        lengths = [(queries, queries + n * 7 % 41) for n in range(sequences)]
        kind = replace(
            KINDS["probes"], hazard="More sequences than a block or a wave has.", most_rows=1100
        )
        yield draft(
            _one(op, _at([BF16, F16], turn), lengths, 4, 2, 64, page=_at([16, 1], turn)),
            kind,
            "many-sequences",
        )


def _timed(op: str) -> Iterator[Draft]:
    """Larger cells would take a NumPy kernel too long; `make bench` generates them."""
    cells = [(1, 1, 1024), (1, 1, 8192), (16, 1, 2048), (1, 512, 512)]
    for sequences, queries, keys in cells[: 3 if op == "mla" else None]:
        batch = _one(op, BF16, [(queries, keys)] * sequences, 16 if op == "mla" else 32, 8)
        yield draft(batch, KINDS["model"], "model", is_timed=True)


def defaults(op: str) -> Iterator[Draft]:
    for group in _small, _crossed, _usual, _long, _timed:
        yield from group(op)
