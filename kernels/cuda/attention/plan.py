"""Chooses an attention kernel, its tile and its splits from sizes alone: never from lengths."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from ..runtime.gpu import Gpu, ceil_div, next_power_of_two

# The widths of keys and values are padded to the first pair that holds them.
_WIDTHS = (64, 64), (128, 128), (192, 128), (256, 256)
_LATENT, _WIDEST = (576, 512), (640, 640)
_FEW_ROWS = 16  # of a warp, and of a sequence that counts as decoding
_PROMPT_ROWS = 1024
_STAGE_BYTES = 40 << 10  # past this a step has half the keys
_BUSY_BYTES = 21 << 10  # the smallest step with which one decoding block keeps memory busy
_CACHED_BYTES = 32 << 20  # of keys and values that blocks running together may read
_WIDENED_ROWS, _WIDENED_BYTES = 4096, 1 << 30
_LONG_SPLIT, _FOLDED_ROWS = 4096, 128  # as in work.cuh
_SMALLEST_BOX = 8  # keys that are worth a copy of their own
PLAIN_WARPS, PLAIN_COLUMNS = 4, 256


@dataclass(frozen=True)
class Shape:
    dtype: str  # as CUDA names it
    is_e4m3: bool
    is_latent: bool  # a key's first elements are its value
    has_mask: bool
    tokens: int
    sequences: int
    kv_heads: int
    group: int
    dim: int
    value_dim: int
    keys: int  # of a sequence: the mean, or with pages the most
    page: int  # or 0
    window: int

    @property
    def rows(self) -> int:
        """Of one KV head."""
        return self.tokens * self.group

    @property
    def cache_type(self) -> str:
        return "u8" if self.is_e4m3 else self.dtype

    @property
    def itemsize(self) -> int:
        return 1 if self.is_e4m3 else 4 if self.dtype == "float" else 2

    @property
    def key_bytes(self) -> int:
        return self.itemsize * (self.dim + self.value_dim * (not self.is_latent))


@dataclass(frozen=True)
class Kernel:
    file: str
    name: str
    rows: int  # of a tile
    keys: int  # of a step
    threads: int
    shared_bytes: int
    resident: int  # pieces of work that a multiprocessor has at once
    saturating: float  # how many of them it takes to keep it busy
    may_box: bool = False  # the heads fill the tiles as they are stored, as the copy engine needs


class Plan(NamedTuple):
    """The numbers are those of work.cuh's Problem, in its order, but `tiles` counts all."""

    tiles: int
    spare_tiles: int
    splits: int
    heads_together: int
    usual_span: int
    spacing: int
    slack: int
    usual_splits: int
    box_keys: int
    is_folded: bool
    streams: bool
    kernel: Kernel


def _padded(shape: Shape, gpu: Gpu) -> tuple[int, int] | None:
    """The widths of the tiles, if tensor cores can take this."""
    if shape.dtype == "float" or (shape.dtype == "BFloat16" and gpu.arch < 80):
        return None
    if math.gcd(shape.dim, shape.value_dim) * shape.itemsize % 16:
        return None
    widths = *_WIDTHS, *[_LATENT] * shape.is_latent, _WIDEST
    return next(((d, dv) for d, dv in widths if shape.dim <= d and shape.value_dim <= dv), None)


def _hopper(shape: Shape, gpu: Gpu, d: int, dv: int) -> Kernel:
    is_latent = (d, dv) == _LATENT
    rows, keys = (64, 64) if is_latent else (128, 128 if dv <= 128 else 64)
    stage = 2 * keys * (d if is_latent else d + dv)
    stages = min((gpu.shared_bytes - 2 * rows * d) // stage, 4)
    name = f"attend_on_hopper<{shape.dtype}, {d}, {dv}, {keys}, {stages}, {int(is_latent)}>"
    may_box = (shape.dim, shape.value_dim) == (d, dv) and not shape.is_e4m3
    return Kernel("attention/hopper.cu", name, rows, keys, 384, gpu.shared_bytes, 1, 1, may_box)


def _portable(shape: Shape, gpu: Gpu, d: int, dv: int, row_warps: int) -> Kernel | None:
    is_latent, is_tall = (d, dv) == _LATENT, row_warps > 1
    slices = min(ceil_div(dv, 128), 4)
    row_warps = min(row_warps, 8 // slices)
    key_warps = max(4 // (row_warps * slices), 1)
    warps = row_warps * key_warps * slices
    key_bytes = sum(128 * ceil_div(w * shape.itemsize, 128) for w in (d, dv)[: 2 - is_latent])
    keys = (64 if 64 * key_bytes <= _STAGE_BYTES else 32) if is_tall else 16 * key_warps
    if is_latent and 5 * 32 * key_bytes <= gpu.shared_bytes:  # two blocks still get two stages
        keys = 32  # at two barriers a step, 16 cannot keep up with the memory
    stage, scores = keys * key_bytes, 64 * warps * keys // key_warps * (slices > 1)
    joined = 64 * warps * (dv // slices + 8) * (key_warps > 1)
    if stage + scores > gpu.shared_bytes:
        return None
    # Two blocks a multiprocessor, if each still gets two stages. Turing's copies cannot run ahead.
    stages = max((gpu.shared_bytes // 2 - 1024 - scores) // stage, 2)
    # Widening e4m3 is slower than fetching it, and with more stages the first keys come later.
    is_widening = shape.is_e4m3 and row_warps < 4 and d >= 128
    # With two stages three blocks fit, so up to three for each multiprocessor all run at once.
    crowd = shape.sequences * shape.kv_heads / gpu.multiprocessors
    is_crowded = not is_tall and d == 128 and 1 < crowd <= 3
    most = 1 if gpu.arch < 80 else 2 if is_widening or is_crowded else 6 if is_latent else 4
    stages = min(stages, (gpu.shared_bytes - scores) // stage, most)
    shared = max(stages * stage + scores, joined)
    tile = f"{d}, {dv}, {row_warps}, {key_warps}, {slices}, {keys}, {stages}, {int(is_latent)}"
    name = f"attend<{shape.dtype}, {shape.cache_type}, {tile}>"
    resident = min(gpu.shared_bytes // shared, 3 if d <= 128 and not is_tall else 8 // warps)
    is_slow = is_tall or shape.is_e4m3  # then one block is far from keeping up with the memory
    saturating = resident if is_slow else 1.5 if is_latent else _BUSY_BYTES / stage
    block = 32 * warps, shared, resident, max(min(saturating, resident), 1)
    return Kernel("attention/portable.cu", name, 16 * row_warps, keys, *block)


def _row_warps(shape: Shape, gpu: Gpu, widths: tuple[int, int]) -> int:
    """The warps that a sequence's rows would fill. From 8 on, they are worth Hopper's kernel."""
    warps = ceil_div(shape.rows, _FEW_ROWS * shape.sequences)
    if widths in _WIDTHS[:2]:
        return min(next_power_of_two(warps), 8)
    # A tall tile of MLA takes longer to fetch and to store than a few short steps do.
    steps = warps * shape.sequences * ceil_div(shape.keys, 32)
    is_brief = widths == _LATENT and steps <= 2 * gpu.multiprocessors
    return 1 if warps <= 1 + shape.is_e4m3 or is_brief else 8


def _kernel(shape: Shape, gpu: Gpu) -> Kernel:
    if widths := _padded(shape, gpu):
        # Hopper's kernel is slow on e4m3. On 16 bits it decodes nearly as fast as the other, so
        # it also takes a batch of many decoding sequences and one prompt.
        row_warps = _row_warps(shape, gpu, widths)
        has_prompt = shape.rows - shape.sequences * shape.group >= _PROMPT_ROWS
        is_mixed = has_prompt and shape.tokens % shape.sequences and not shape.is_e4m3
        may_be_hopper = gpu.arch == 90 and not shape.has_mask and widths != _WIDEST
        if may_be_hopper and (row_warps == 8 or is_mixed):
            return _hopper(shape, gpu, *widths)
        if kernel := _portable(shape, gpu, *widths, min(row_warps, 4)):
            return kernel
    name = f"attend_plainly<{shape.dtype}, {shape.cache_type}>"
    return Kernel("attention/plain.cu", name, 1, 32, 32 * PLAIN_WARPS, 0, 32, 32)


def _splits(shape: Shape, kernel: Kernel, tiles: int, gpu: Gpu) -> tuple[int, int]:
    """How many there are, and how many a sequence of the usual length uses."""
    places, pieces = gpu.multiprocessors * kernel.resident, tiles * shape.kv_heads
    keys = min(shape.keys, shape.window + kernel.rows // shape.group)
    steps, rows = ceil_div(keys, kernel.keys), shape.rows / tiles
    part = 8 * rows * shape.value_dim / (kernel.keys * shape.key_bytes)  # stored, and merged

    def time(splits: int) -> float:
        """In steps of a multiprocessor that is kept busy. The pieces run in waves."""
        waves, rest = divmod(pieces * splits, places)
        last = max(ceil_div(rest, gpu.multiprocessors), kernel.saturating) if rest else 0
        each = ceil_div(steps, splits) + part * (splits > 1)
        merging = 2 + splits / 40 if splits > 1 else 0
        return (waves * kernel.resident + last) * (each + 0.5) + merging

    is_decoding = kernel.rows == _FEW_ROWS and not shape.is_latent
    useful = max(steps // 2, min(steps, 8)) if is_decoding else steps
    most = max(min(8 * places // pieces, useful, places), 1)
    # Blocks that only wait for memory share it evenly, however they are spread.
    if is_decoding and kernel.saturating == 1 and 0.7 * gpu.multiprocessors <= pieces <= places:
        most = 1
    usual = min(range(1, most + 1), key=time)
    # One paged sequence may be far longer than the rest, and must not be left to a few blocks.
    is_uneven = shape.page and shape.sequences > 1 and keys > 2 * _LONG_SPLIT
    return max(usual, min(keys // _LONG_SPLIT, 16 * places // pieces) if is_uneven else 1), usual


def _heads_together(shape: Shape, tiles: int) -> int:
    if tiles < 2 * shape.sequences:  # only the tiles of one sequence read the same keys
        return shape.kv_heads
    fitting = min(_CACHED_BYTES // max(shape.keys * shape.key_bytes, 1), shape.kv_heads)
    return next(n for n in range(max(fitting, 1), 0, -1) if shape.kv_heads % n == 0)


def needs_counter(shape: Shape, plan: Plan, gpu: Gpu) -> bool:
    """Whether blocks draw their pieces from a counter, which takes a launch to clear. Two rounds
    are even without it if they are of one sequence, or if the second has only spare pieces."""
    pieces, spare = (n * shape.kv_heads * plan.splits for n in (plan.tiles, plan.spare_tiles))
    rounds = 2 if shape.sequences == 1 or pieces - spare <= gpu.multiprocessors else 1
    return plan.kernel.file == "attention/hopper.cu" and pieces > rounds * gpu.multiprocessors


def widened(shape: Shape, gpu: Gpu) -> Shape | None:
    """The shape with a 16-bit copy of its e4m3 cache, one page a sequence, if widen.cu pays."""
    if not (shape.is_e4m3 and shape.keys and _padded(shape, gpu)):
        return None
    page = 128 * ceil_div(shape.keys, 128)
    wide = replace(shape, is_e4m3=False, keys=page, page=page)
    size = shape.sequences * page * shape.kv_heads * wide.key_bytes
    pays = shape.rows >= _WIDENED_ROWS * shape.sequences and shape.window >= shape.keys // 8
    return wide if pays and size <= _WIDENED_BYTES and shape.sequences < 2**16 else None


@lru_cache(maxsize=1024)
def choose(shape: Shape, gpu: Gpu) -> Plan:
    kernel = _kernel(shape, gpu)
    slack = kernel.rows - math.gcd(shape.group, kernel.rows)
    tiles = (shape.rows + shape.sequences * slack) // kernel.rows
    usual_rows = shape.tokens // shape.sequences * shape.group
    span = usual_rows + slack
    has_one_tile = 0 < usual_rows <= kernel.rows < span and tiles * kernel.rows < 2**31
    spare, spacing = (tiles - shape.sequences, span) if has_one_tile else (0, kernel.rows)
    splits, usual = _splits(shape, kernel, tiles - spare, gpu)
    box = math.gcd(kernel.keys, shape.page)
    is_boxed = kernel.may_box and _SMALLEST_BOX <= box <= shape.keys
    together = _heads_together(shape, tiles)
    is_one_round = tiles * shape.kv_heads * splits <= gpu.multiprocessors
    # Under a window the tiles are alike as they are.
    is_folded = kernel.rows == _FOLDED_ROWS and is_one_round and shape.window >= shape.keys
    # Keys that are read once need not push other data out of L2. But a small dense batch may be
    # there already, and then stays.
    is_large = shape.sequences * shape.keys * shape.kv_heads * shape.key_bytes > _CACHED_BYTES
    streams = shape.rows <= kernel.rows * shape.sequences and (is_large or shape.page > 0)
    order = tiles, spare, splits, together, span, spacing, slack
    return Plan(*order, usual, box * is_boxed, is_folded, streams, kernel)
