"""The default cases of attention, paged_attention and mla: each option on each path.

A path is a batch of lengths for which a tuned kernel has code of its own. The number `turn` steps
through the sizes, so that the cases of one path or option differ in all of them.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import count, product
from typing import Any, TypeVar

import numpy as np

from kernelgate.dtypes import BF16, F16, F32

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
_LATENT_HEADS = (16, 128, 5, 64, 8, 24, 20, 1, 32)


def _at(items: Sequence[Item], turn: int) -> Item:
    return items[turn % len(items)]


def _short(turn: int, number: int) -> list[int]:
    return [_at(_SHORT, 7 * turn + n) for n in range(number)]


def _prompt(turn: int, most: int) -> int:
    return min(_at(_PROMPTS, turn), most)


def _chunk(turn: int, most: int) -> tuple[int, int]:
    queries = min(_at(_CHUNKS, turn), most)
    return queries, queries + _at(_SHORT, 3 * turn)


# Each gets the turn, and the most queries that a sequence may have. The first is the telling one.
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
_IN_BOTH: dict[str, dict[str, Any]] = {
    "window": {"window": True},
    "softcap": {"softcap": True},
    "sinks": {"sinks": True},
    "window-softcap-sinks": {"window": True, "softcap": True, "sinks": True},
}
_OPTIONS: dict[str, dict[str, dict[str, Any]]] = {
    "attention": _IN_BOTH | {"full": {"causal": False}, "mask": {"mask": True}},
    "paged_attention": _IN_BOTH | {"e4m3": {"e4m3": True}},
    "mla": {},
}
_TOGETHER: dict[str, list[dict[str, Any]]] = {
    "attention": [
        {"causal": False, "mask": True, "softcap": True, "sinks": True},
        {"causal": False, "softcap": True},
        {"mask": True, "window": True},
        {"window": True, "sinks": True},
        {"causal": False, "sinks": True},
    ],
    "paged_attention": [
        {"e4m3": True, "window": True, "sinks": True},
        {"e4m3": True, "softcap": True},
        {"window": True, "sinks": True},
        {"window": True, "softcap": True},
    ],
    "mla": [],
}


def _batch(op: str, path: str, dtype: np.dtype, turn: int, slot: int, **options: Any) -> Batch:
    """Cases of one turn differ in `slot`, and so in their head sizes, groups and pages."""
    (dim, value_dim), group = _at(_DIMS, turn + slot), _at(_GROUPS, turn // 7 + 2 * turn + 3 * slot)
    turn, is_narrow = turn + 5 * slot, path.endswith(("decode", "few"))
    kv_heads = max(-(-13 // group), 2) if is_narrow else 1 if group > 8 and turn % 3 else 2
    if op == "mla":
        dim, value_dim = (576, 512) if turn % 5 else _at([(320, 256), (512, 512), (288, 256)], turn)
        group, kv_heads = _at(_LATENT_HEADS[: 7 if is_narrow else None], turn), 1
    heads = group * kv_heads
    stored = 5 if kv_heads == 1 and not is_narrow else heads
    lengths = _PATHS[path](turn, max(1000 // stored, 33))
    if options.get("window"):
        window = _at(_WIDE_WINDOWS if "split" in path else _WINDOWS, turn)
        options["window"] = window = min(window, max(kv for _, kv in lengths) * 3 // 4 + 1)
        if path == "decode":
            lengths[-3:] = [(1, max(window + n, 1)) for n in (1, 0, -1)]
            lengths[0] = 1, 2 * window + 70
    if options.get("softcap"):
        options["softcap"] = _at((30.0, 2.5, 50.0), turn)
    if options.get("mask"):
        lengths = [max(lengths, key=lambda own: own[0] * own[1])]
        options.setdefault("causal", "window" in options or turn % 2 == 0)
    elif options.pop("has_empty", False):
        queries = lengths[0][0] if is_narrow else 3
        lengths = [*lengths[:1], (queries, 0), *lengths[1:], (0, 19), (0, 0)][
            : -2 if is_narrow and turn % 2 else None
        ]
        lengths += [(queries + 2, 2)] * (op == "attention" and not is_narrow)
    if op != "attention":
        options.setdefault("page", _at(_PAGES, turn))
        options |= {"shares_pages": turn % 3 == 0, "entries": 300 * (turn % 7 == 0)}
    options.pop("has_empty", None)
    return Batch(
        op, dtype, lengths, heads, kv_heads, dim, value_dim, **options, stored_heads=stored
    )


def _named(options: dict[str, Any]) -> str:
    return "-".join("full" if name == "causal" else name for name in options)


def _crossed(op: str) -> Iterator[Draft]:
    turns, probed = count(), KINDS["probes"]
    for path in _PATHS:
        # Without options, every head size and group meets both 16-bit types.
        for slot in range(14 if op != "mla" else 4):
            batch = _batch(
                op, path, _at([BF16, F16], slot), 7 * len(path), slot + 7 * (slot // 7 + len(path))
            )
            yield draft(batch, probed, "probes", path)
        turn = next(turns)
        yield draft(_batch(op, path, F32, turn, 0), probed, "probes", path)
        yield draft(
            _batch(op, path, _at([F16, BF16], turn), turn, 1, scale=0.37), probed, "scale", path
        )
        for slot, dtype in enumerate([BF16, F16]):
            batch = _batch(op, path, dtype, turn, 2 + slot, has_empty=True)
            yield draft(batch, replace(probed, hazard=_EMPTY), "empty", path)
        for name, options in _OPTIONS[op].items():
            turn = next(turns)
            for slot in range(4):
                dtype = (
                    F32
                    if slot == turn % 4 and turn % 3 == 0
                    else _at([BF16, F16], slot + turn // 4)
                )
                batch = _batch(
                    op, path, dtype, turn, slot, **options, has_empty=slot == turn // 2 % 4
                )
                yield draft(batch, probed, name, path)
        for options in _TOGETHER[op]:
            turn = next(turns)
            yield draft(
                _batch(op, path, _at([BF16, F16, F32], turn), turn, 0, **options),
                probed,
                _named(options),
                path,
            )


_EMPTY = "Sequences without keys or queries: zeros there, and their neighbours as if alone."


def _extremes(op: str) -> Iterator[Draft]:
    turns = count()
    for path in _PATHS:
        stale = [{}, {}, {"window": True}, {"window": True}, {"e4m3": True}]
        kinds: list[tuple[str, dict[str, Any]]] = [("far-below", {}), ("large-values", {})]
        kinds += [("large-sinks", {"sinks": True})] * (op != "mla")
        kinds += [("stale-nan", own) for own in stale[: {"mla": 2, "attention": 0}.get(op, 5)]]
        for slot, (name, options) in enumerate(kinds):
            turn = next(turns)
            types = (
                [F16, _at([BF16, F32], turn)]
                if name in ("far-below", "large-values")
                else [_at([BF16, F16, BF16, F16, F32], turn)]
            )
            for dtype in types[: 1 if "mixed" in path else 2]:
                batch = _batch(op, path, dtype, turn, slot, **options)
                if name == "stale-nan" and batch.page == 1:
                    batch = replace(batch, page=32)  # which has slots to spare
                yield draft(
                    batch, KINDS[name], name, "-".join(filter(None, [path, _named(options)]))
                )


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
    others = (8, 24, 32, 40, 48, 72, 112, 160, 320, 512) if op != "mla" else ()
    for turn, dim in enumerate(others):
        lengths = _at([[(1, 70), (1, 33)], [(37, 37), (2, 66)]], turn // 2)
        batch = _one(
            op, _at([F16, BF16], turn), lengths, 6, 2, dim, page=_at([32, 128, 48, 8], turn)
        )
        yield draft(batch, KINDS["probes"], "other-sizes")
    for turn, (heads, kv_heads, dim) in enumerate(HEADS if op != "mla" else ()):
        lengths = [(1, 70), (1, 33)] if (turn % 3 > 0) == (op != "attention") else [(9, 40)]
        batch = _one(op, BF16, lengths, heads, kv_heads, dim, value_dim=128 if dim == 192 else dim)
        hazard = "The heads of a popular model, for which a kernel may have code of its own."
        yield draft(batch, replace(KINDS["probes"], hazard=hazard, stored_values=1000), "heads")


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
    for group in _small, _crossed, _extremes, _long, _timed:
        yield from group(op)
