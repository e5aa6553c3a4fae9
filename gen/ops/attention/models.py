"""Correct variants and known mistakes of attention, as changes to the stages of reference.py.

Many mistakes follow public reports. Those were seldom everywhere, so many here are on one path.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from kernelgate.dtypes import BF16, F16, F32

from ...define.faults import LOG2_E, to_tf32
from ...define.operation import Arrays, Model, Stage
from ...define.roundings import truncated
from ...formats.fp8 import without_subnormals
from .reference import attend

Changes = Any  # a function for each stage that changes


def _as(value: Any, dtype: np.dtype) -> np.ndarray:
    return np.asarray(value, F32).astype(dtype).astype(F32)


def _narrowed(value: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return _as(value, dtype)


def _as_f16(value: np.ndarray) -> np.ndarray:
    return _as(value, F16)


def _as_bf16(value: np.ndarray) -> np.ndarray:
    return _as(value, BF16)


def _as_tf32(value: np.ndarray) -> np.ndarray:
    return to_tf32(value)


def _tiles(size: int, keys_a_split: int | None = None) -> dict[str, Stage]:
    """Past 256 tiles a split they grow, to keep the loop short."""
    return {
        "splits": lambda j: min(-(-len(j) // keys_a_split), 64) or 1 if keys_a_split else 1,
        "tile": lambda j, splits: max(size, len(j) // splits // 256),
    }


def _folded(factor: float) -> dict[str, Stage]:
    """q is multiplied by the scale, and rounded."""
    return {
        "queries": lambda value, scale, dtype: _as(value * np.float32(scale * factor), dtype),
        "scaled": lambda products: products / np.float32(factor),
    }


def _cut(value: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return value if dtype == F32 else np.nextafter(value, 0)


def _backwards(value: np.ndarray) -> np.ndarray:
    return value[::-1]


_SPLIT = _tiles(64, 512)
_FLASH: dict[str, Stage] = {"weights": _narrowed, "keys": _narrowed, "values": _narrowed}
_BASE_TWO: dict[str, Stage] = {
    "power": lambda tile_scores, peaks: (
        (tile_scores.astype(float) * LOG2_E - (peaks.clip(-1e37) * np.float32(LOG2_E))) / LOG2_E
    ).astype(F32)
}
_CORRECT: dict[tuple[str, ...], dict[str, Changes]] = {
    (): {
        "all keys at once, in float32": {},
        "tiles of 32 from the last key back, in splits of 300": _tiles(32, 300) | {"j": _backwards},
    },
    ("flash", "half", "f16_sums"): {
        "tiles of 128, exp2 of a fused multiply-add, rounded probabilities":
            _tiles(128) | _FLASH | _BASE_TWO,
        "q · scale · log2 e, rounded probabilities in both sums, rounded splits, a fast tanh":
            _SPLIT | _folded(LOG2_E) | {"terms": _narrowed, "parts": _narrowed,
            "capped": lambda value, scaled, dtype: value * np.float32(
                1 + 2.0**-11 * (value is not scaled and dtype != F32))},
        "q · scale, a lifted maximum, and truncating tensor cores": _tiles(16) | _FLASH | _folded(1)
            | {"peaks": lambda value: value + np.float32(2.079), "sums": _cut},
    },
    ("half",): {
        "eager: every step is rounded, and probabilities after they are normalised": dict.fromkeys(
            ["keys", "values", "products", "scaled", "capped", "biased", "sink", "power",
            "row_lse"], _narrowed) | {
            "weights": lambda terms, dtype: _as(terms / (
                total := terms.sum(axis=-1, keepdims=True).clip(1)), dtype) * total},
    },
    ("f16_sums",): {
        "f16 operands, and f16 sums that are rounded every 16 keys": _tiles(16) | dict.fromkeys(
            ["keys", "values", "weights", "sums", "old_sums"], _as_f16) | {
            "queries": lambda value, scale: _as_f16(_as_f16(value) * _as_f16(scale)),
            "scaled": lambda products: products, "peaks": lambda value: value + np.float32(2.079)},
    },
}  # fmt: skip

_PATHS: dict[str, Stage] = {
    "in decode": lambda most_queries: most_queries == 1,
    "with 2 to 8 queries": lambda most_queries: 1 < most_queries <= 8,
    "in prefill": lambda most_queries: most_queries > 8,
    "past 1,024 keys": lambda most_keys: most_keys > 1024,
}


def _on_each_path(table: Mapping[str, Changes]) -> dict[str, Changes]:
    return {
        f"{name} {path}": {**changes, "applies": applies}
        for name, changes in table.items()
        for path, applies in _PATHS.items()
    }


def _without(lost: Stage) -> Changes:
    """`lost` marks keys, by their position j and the sequence's length n."""
    return {"seen": lambda value, j, kv_len: value & ~lost(j, kv_len)}


def _splits_edge(j: np.ndarray, n: int) -> np.ndarray:
    return (j + 1) % max(-(-n // 24), 1024) == 0


_WRONG: dict[str, Changes] = {
    # Edges
    "the causal mask is aligned to the top left": {"p": lambda i: i},
    "a query does not see its own key": {"end": lambda value: value - 1},
    "a query sees the next key": {"end": lambda value: value + 1},
    "queries of a short chunk see each other both ways":
        {"end": lambda value, q_len, kv_len: value * 0 + kv_len if q_len <= 8 else value},
    "the causal mask is applied only by whole tiles of 64":
        {"end": lambda value: -(-value // 64) * 64},
    "the keys past the last whole tile of 64 are lost":
        _without(lambda j, n: j >= (n // 64 * 64 or n)),
    "the last tile is lost when it is full": _without(lambda j, n: (j >= n - 64) & (n % 64 == 0)),
    "the first key is lost": _without(lambda j, n: j == 0),
    "the last key is lost past 16,384 keys": _without(lambda j, n: (j == n - 1) & (n > 16384)),
    "the last key of each split is lost": _without(_splits_edge),
    "one key is lost in a context past 100,000": _without(lambda j, n: j == 100003),
    "the keys that do not divide among 8 splits are lost":
        _without(lambda j, n: (j >= n // 8 * 8) & (n > 1024)),
    "keys past 32,767 are lost": _without(lambda j, n: j > 32767),
    "the position of a key wraps at 65,536":
        {"places": lambda value, j: value[j % 65536]},
    "splits overlap by one key": {"scores": lambda value, j, kv_len:
        value + np.float32(np.log(2)) * _splits_edge(j, kv_len)},
    "padding to a tile counts as keys of score 0": {"whole": lambda value, top, kv_len:
        value + (-kv_len % 32) * np.exp(-top.clip(-80))},
    "every sequence has the length of the first":
        {"kv_len": lambda value, kv_lens: min(value, int(kv_lens[0]))},
    "sequences past the 256th are not computed":
        {"row_out": lambda value, b: value * (b < 256)},
    "queries past 1,024 in a sequence stand at their position modulo 1,024":
        {"i": lambda value: value % 1024},
    # Channels and heads
    "the channels of q·k past a multiple of 64 are lost": {"repeats": lambda value, dim:
        np.bincount(np.arange(dim // 64 * 64 or dim) % len(value), None, len(value)).astype(F32)},
    "only the first 512 channels of q·k count": {"repeats": lambda value, dim:
        np.bincount(np.arange(min(dim, 512)) % len(value), None, len(value)).astype(F32)},
    "the scale is always 1 / √D": {"scale": lambda dim: dim**-0.5},
    "the scale is 0.2% too large": {"scale": lambda value: value * 1.002},
    "the scale is applied twice": {"scale": lambda value: value**2},
    "heads past the 16th of a group are not computed":
        {"row_out": lambda value, head, group: value * (head % group < 16)[:, None, None]},
    # Range
    "the maximum starts at 0": {"lowest": lambda: np.float32(0)},
    "the maximum starts at -50,000": {"lowest": lambda: np.float32(-5e4)},
    "the maximum is not subtracted": {"peaks": lambda value: np.zeros_like(value)},
    "hidden keys get a score of -10,000": {"scores": lambda value: value.clip(-1e4),
        "loaded": lambda values: np.nan_to_num(values)},
    "a row without keys gives NaN": {"row_out": lambda merged, whole: merged / whole},
    "a row without keys has an lse of 0": {"lse": lambda value: np.nan_to_num(value, neginf=0)},
    "an empty split gives NaN": {"splits": lambda most_keys: 1 + most_keys // 512,
        "tile": lambda: 512, "parts": lambda sums, total, kv_len: sums / (total + (kv_len == 0))},
    "an epsilon of 1e-3 is added to the sum": {"whole": lambda value: value + 1e-3 * np.float32(1)},
    # The online softmax, and splits
    "the sums of values are not rescaled at a new maximum":
        _tiles(64) | {"old_sums": lambda sums: sums},
    "the denominator is not rescaled at a new maximum":
        _tiles(64) | {"old_total": lambda total: total},
    "a small rise of the maximum skips the rescaling":
        _tiles(64) | {"rescale": lambda value: np.where(value > 0.95, 1, value)},
    "splits are averaged without their weights":
        _SPLIT | {"shares": lambda value: np.float32(1) * (value > 0)},
    "splits are merged with exp2 of a natural lse": _SPLIT | {"shares": lambda value: value**0.693},
    "splits past the 32nd are not merged":
        _SPLIT | {"part_lse": lambda value: value[:32], "parts": lambda value: value[:32]},
    "lse is in base 2": {"lse": lambda value: value * LOG2_E},
    "lse lacks the maximum": {"row_lse": lambda whole, total: np.log(whole * total[0])},
    "lse is that of the first split": _SPLIT | {"row_lse": lambda part_lse: part_lse[0]},
    "lse is laid out as [heads, queries]": {"lse": lambda value: value.T.reshape(value.shape)},
} | _on_each_path({
    "the last key is lost": _without(lambda j, n: j == n - 1),
    "out is 2% too small": {"out": lambda value: value * 0.98},
})  # fmt: skip
_WRONG_IN_BOTH: dict[str, Changes] = {
    "head h reads KV head h mod Hk":
        {"kv_head": lambda head, heads, group: head % (heads // group)},
    "every head reads the first KV head": {"kv_head": lambda value: value * 0},
    "the group's size is rounded up to a power of two":
        {"kv_head": lambda head, group: head >> (group - 1).bit_length()},
    "groups of more than 16 heads are taken as 16":
        {"kv_head": lambda head, group: head // min(group, 16)},
    "the window holds one key too many": {"window": lambda value: value + 1},
    "the window holds one key too few": {"first": lambda value, p, window: p + 2 - window},
    "the window is counted from the query's row, not its position":
        {"first": lambda i, window: i + 1 - window},
    "the window starts at a whole tile": {"first": lambda value: value // 32 * 32},
    "all queries have the window of the last":
        {"first": lambda value, p: np.minimum(value.max(), p)},
    "a tile that the window hides gives NaN": _tiles(16) | {"lowest": lambda window: -np.inf,
        "row_out": lambda value, kv_len: value if kv_len else np.zeros_like(value)},
    "the cap comes before the scale": {"capped": lambda products, scale, softcap:
        softcap * np.tanh(products / softcap) * np.float32(scale)},
    "the cap clamps": {"capped": lambda scaled, softcap: scaled.clip(-softcap, softcap)},
    "hidden keys are capped too, so they leak": {"loaded": lambda values: np.nan_to_num(values),
        "scores": lambda value, softcap: value.clip(-softcap)},
    "tanh overflows as (e - 1) / (e + 1)": {"capped": lambda value, scaled, softcap:
        np.where(scaled / softcap > 44.4, np.nan, value)},
    "tanh overflows as (e - 1 / e) / (e + 1 / e)": {"capped": lambda value, scaled, softcap:
        np.where(np.abs(scaled / softcap) > 88.8, np.nan, value)},
    "log2 e goes inside the cap": {"capped": lambda scaled, softcap:
        softcap * np.tanh(scaled * np.float32(LOG2_E) / softcap) / np.float32(LOG2_E)},
    "the sink is scaled": {"sinks": lambda value, scale: value * np.float32(scale)},
    "the sink is capped": {"sinks": lambda value, softcap: softcap * np.tanh(value / softcap)},
    "the sink is taken as base 2": {"sinks": lambda value: value / np.float32(LOG2_E)},
    "the sink is that of the KV head": {"sink": lambda sinks, kv_head: sinks[kv_head, None, None]},
    "the sink enters every split":
        _SPLIT | {"sink_share": lambda value, splits, sinks: value * splits},
    "the maximum leaves out the sink": {"top": lambda part_lse, sinks: part_lse.max(0).clip(-1e30)},
    "lse leaves out the sink": {"row_lse": lambda top, shares, sinks: top + np.log(shares.sum(0))},
    "a row without keys loses its sink":
        {"sink": lambda value, sinks, kv_len: value if kv_len else value - np.inf},
} | _on_each_path({
    "the window is ignored": {"first": lambda value, window: value * 0},
    "the window is one key too wide": {"window": lambda value: value + 1},
    "softcap is ignored": {"capped": lambda scaled, softcap: scaled},
    "sinks are ignored": {"sinks": lambda value: value - np.inf},
})  # fmt: skip
_WRONG_IN_RAGGED: dict[str, Changes] = {
    "attention is always causal": {"causal": lambda: True},
    "keys start at the offsets of the queries":
        {"places": lambda q_offsets, b, j: q_offsets[b] + j},
    "with more queries than keys, the first ones see the first key":
        {"end": lambda value: value.clip(1)},
    "the mask is scaled": {"bias": lambda value, scale: value * np.float32(scale)},
    "the mask only hides": {"bias": lambda value: np.where(value == -np.inf, value, 0)},
    "the mask lacks log2 e": {"bias": lambda value: value / np.float32(LOG2_E)},
    "the mask comes before the cap":
        {"biased": lambda scaled, bias, softcap: softcap * np.tanh((scaled + bias) / softcap)},
    "the first row of the mask serves all": {"bias": lambda value: value[:1]},
    "a mask turns off causal": {"causal": lambda mask: False},
    "a tile is skipped if the mask hides its first key":
        {"bias": lambda value, j: np.where(value[:, j // 32 * 32] == -np.inf, -np.inf, value)},
} | _on_each_path({"the mask is ignored": {"biased": lambda capped, mask: capped}})  # fmt: skip
_WRONG_IN_PAGES: dict[str, Changes] = {
    "a sequence's pages are taken to follow its first":
        {"pages": lambda value, entry: value[:1] + entry},
    "every sequence uses the first row of the page table":
        {"page_table": lambda value: np.broadcast_to(value[:1], value.shape)},
    "the rows of the page table are as long as the longest sequence needs": {"pages":
        lambda page_table, most_keys, page, b, entry: page_table.ravel()[
            b * -(-most_keys // page) + entry]},
    "the page is looked up once for a tile of 64":
        {"places": lambda value, j: value[j // 64 * 64] + j % 64},
    "pages are taken to hold at most 64 keys": {"slot": lambda value: value % 64},
    "only the first 256 entries of the page table are read": {"entry": lambda value: value % 256},
    "page numbers are cut to 8 bits": {"pages": lambda value: value % 256},
    "page 0 is taken for padding": {"seen": lambda value, pages: value & (pages != 0)},
    "the whole last page is attended to": {
        "j": lambda kv_len, page: np.arange(kv_len + -kv_len % page),
        "end": lambda value, kv_len, j: np.where(value == kv_len, len(j), value)},
    "a full last page counts as empty": {"seen": lambda value, j, kv_len, page:
        value & ~((j >= kv_len - page) & (kv_len % page == 0) & (page > 1))},
    "the lengths do not count the queries' own tokens":
        {"kv_len": lambda value, q_len: value + q_len},
    "a padding sequence attends to one key": {"kv_len": lambda value, q_len: value or q_len},
} | _on_each_path({"unused slots are multiplied by 0, not skipped": {
    "loaded": lambda values: values,
    "j": lambda kv_len, page: np.arange(kv_len + -kv_len % min(page, 16))}})  # fmt: skip
_WRONG_IN_CACHES: dict[str, Changes] = {
    "keys before the window are multiplied by 0, not skipped":
        {"loaded": lambda values, window: values},
    "k_scale and v_scale are swapped": {"keys": lambda stored_keys, v_scale: stored_keys * v_scale,
        "values": lambda stored_values, k_scale: stored_values * k_scale},
    "k_scale is applied after the cap": {"capped": lambda scaled, softcap, k_scale:
        softcap * np.tanh(scaled / k_scale / softcap) * k_scale},
    "k_scale is applied to the sink too": {"sinks": lambda value, k_scale: value * k_scale},
    "v_scale is applied again when splits are merged":
        _SPLIT | {"merged": lambda value, v_scale, splits: value * v_scale ** (splits > 1)},
    "the cache is read as e4m3fnuz": {"stored_values": lambda value, v_scale: value / 2},
    "e4m3 subnormals are flushed":
        {"stored_values": lambda value, v_scale: without_subnormals(value)},
} | _on_each_path({
    "k_scale is ignored": {"k_scale": lambda value: value**0},
    "v_scale is ignored": {"v_scale": lambda value: value**0},
})  # fmt: skip
_WRONG_IN_LATENTS: dict[str, Changes] = {
    "the value is the last value_dim elements of a row":
        {"values": lambda keys, values, dim, value_dim:
        np.roll(keys, value_dim - dim, axis=-1)[..., : values.shape[-1]]},
}  # fmt: skip
_COARSE: dict[tuple[str, ...], dict[str, Changes]] = {
    ("flash", "f32"): {
        "the scores are rounded to q's type": {"scaled": _narrowed},
        "out is truncated, not rounded": {"out": lambda value, dtype: truncated(value, dtype)},
        "the probabilities are truncated":
            {"weights": lambda value, dtype: truncated(value, dtype).astype(F32)},
        "the sums of values are kept in q's type": _tiles(16) | {"sums": _narrowed},
        "the denominator is kept in q's type": _tiles(16) | {"total": _narrowed},
        "a split's lse is stored in q's type": _SPLIT | {"part_lse": _narrowed},
        "lse passes through bf16": {"lse": _as_bf16},
        "the probabilities pass through bf16": {"weights": _as_bf16},
        "q·k is taken in TF32": {"queries": _as_tf32, "keys": _as_tf32},
        "the probabilities and v are multiplied in TF32": {"weights": _as_tf32, "values": _as_tf32},
        "probabilities under exp(-10) are dropped":
            {"terms": lambda value, power: value * (power > -10)},
    },
    ("flash", "f32", "half"): {
        "the sums of values overflow f16 before they are normalised":
            {"tile_sums": lambda value: np.where(np.abs(value) > 65504, np.inf, value)},
        "v passes through f16": {"values": _as_f16},
    },
    ("f32",): {
        "the probabilities are rounded to q's type": {"weights": _narrowed},
        "q · scale is rounded to q's type": _folded(1),
        "split outputs are rounded to q's type": _SPLIT | {"parts": _narrowed},
    },
}  # fmt: skip
_OWN = {
    "attention": _WRONG_IN_BOTH | _WRONG_IN_RAGGED,
    "paged_attention": _WRONG_IN_BOTH | _WRONG_IN_PAGES | _WRONG_IN_CACHES,
    "mla": _WRONG_IN_PAGES | _WRONG_IN_LATENTS,
}


def _compute(changes: Changes, /, **case: Any) -> Arrays:
    return attend(case, changes)


def _models(tables: Mapping[tuple[str, ...], Mapping[str, Changes]]) -> list[Model]:
    return [
        Model(name, partial(_compute, changes), profiles or None)
        for profiles, table in tables.items()
        for name, changes in table.items()
    ]


def variants() -> list[Model]:
    return _models(_CORRECT)


def mistakes(op: str) -> list[Model]:
    return _models({(): _WRONG | _OWN[op], **_COARSE})
