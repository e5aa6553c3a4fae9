"""Chooses how a product is tiled and dealt out. See include/schedule.cuh."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

from ..runtime.gpu import Gpu, ceil_div
from ..runtime.schedule import Deal, deals, excluding_more, usable_in_clusters
from .formats import BLOCK, Format

_FEWEST_STAGES = 2  # one is filled while another is read
_MOST_STAGES = 12
# The first chunk arrives only with all that were asked for beside it, so more stages start later.
_BYTES_IN_FLIGHT = 9_000_000  # of weights, that keep the memory busy
_PACKED_STAGES, _FEW_STAGES = 6, 3

# Microseconds, or factors of them, from benchmarks/fit_plans.py on an H200.
_CALL = 3.86
_STREAM_BYTE = 1.74e-07  # from memory, for the whole GPU
_SERVE_BYTE = 6.88e-08  # from L2, for the whole GPU
_FETCH_BYTE = 6.76e-06  # for one multiprocessor
_MULTIPLY_BYTE = 1.27e-05  # of x, by one block of weights
_DECODE_CHUNK = 0.176
_NARROW_CHUNK = 0.085
_SCALE_TOKEN = 0.00134  # where a thread has many tokens, each with its own scale
_WRITE_TOKEN = 0.0105
_FINISH = 1.25  # the fit is as good from 1.06 to 1.4
_FINISH_TOKEN = 0.000104  # in one slot
_GATHER = 0.273
_GATHER_TOKEN = 0.0115
_UNHIDDEN = 0.244  # the share of the work that adds to a wait for memory
_OUT_OF_STEP = 1.14  # how much slower workers are that want the same chunks at different times


@dataclass(frozen=True)
class Plan:
    tokens: int  # to a tile
    stages: int
    workers: int
    whole_tiles: int
    split_tiles: int = 0
    share: int = 0  # chunks of split tiles to a worker
    cluster: int = 1  # workers that gather a split tile, or else are paired: see hopper.cu
    is_narrow: bool = False  # a tile has half a block, and a stage two chunks: see formats.cuh

    @property
    def is_paired(self) -> bool:
        return self.cluster > 1 and not self.split_tiles

    @property
    def is_gathered(self) -> bool:
        return self.cluster > 1 and self.split_tiles > 0

    @property
    def slot_bytes(self) -> int:
        slots = self.workers + self.split_tiles if self.split_tiles and self.cluster == 1 else 0
        return slots * self.tokens * BLOCK * 4


def uses_wgmma(gpu: Gpu, form: Format) -> bool:
    return gpu.arch == 90 and form.x_type != "float"


def stage_bytes(form: Format, tokens: int, is_narrow: bool = False) -> int:
    x_bytes, scales_and_barriers = tokens * form.x_bytes << is_narrow, 4 * tokens + 24
    return ceil_div(x_bytes + form.layout.size + scales_and_barriers, 1024) * 1024


def _box_bytes(form: Format, plan: Plan) -> int:
    """Those of the Swap, the Inbox or the Outbox in boxes.cuh."""
    if plan.is_narrow:
        return 64 * 64 * 4
    if plan.is_gathered:
        return 16 + 14 * 1024 if plan.tokens == 16 else 0
    has_outbox = plan.tokens >= (128 if form.is_packed else 64)
    return 16 + plan.tokens * (BLOCK + 8) * 2 if has_outbox else 0


def shared_bytes(gpu: Gpu, form: Format, plan: Plan) -> int:
    needed = plan.stages * stage_bytes(form, plan.tokens, plan.is_narrow)
    needed += _box_bytes(form, plan) if uses_wgmma(gpu, form) else 0
    # Two blocks on one multiprocessor are slow, unless they only wait for memory.
    is_busy = form.is_packed or plan.tokens > 16
    is_alone = uses_wgmma(gpu, form) and is_busy and plan.workers <= gpu.multiprocessors
    return max(needed, excluding_more(gpu, 1) * is_alone)


def _resident(gpu: Gpu, form: Format, tokens: int) -> int:
    """The blocks whose registers fit a multiprocessor."""
    return 1 if uses_wgmma(gpu, form) and tokens > (16 if form.is_packed else 64) else 2


def _stages(gpu: Gpu, form: Format, plan: Plan) -> int:
    """The most that fit."""
    size = stage_bytes(form, plan.tokens, plan.is_narrow)
    if not uses_wgmma(gpu, form):
        return min(gpu.shared_bytes // size, 3)
    resident = ceil_div(plan.workers, gpu.multiprocessors)
    room = (gpu.shared_bytes + 1024) // resident - 1024 - _box_bytes(form, plan)
    return min(room // size, _MOST_STAGES)


def heights(gpu: Gpu, form: Format) -> list[int]:
    """The tokens that a tile may have. Each is an instance to compile, so they are few."""
    wide = [128] if form.is_packed else [128, 256]
    offered = [16, 64, *wide] if uses_wgmma(gpu, form) else [16, 64]
    return [n for n in offered if _stages(gpu, form, Plan(n, 0, 1, 1)) >= _FEWEST_STAGES]


def _plan(gpu: Gpu, form: Format, tokens: int, blocks: int, deal: Deal, cluster: int = 1) -> Plan:
    workers, whole_tiles, split_tiles, _ = deal
    can_pair = tokens >= 128 and not form.is_packed and blocks % 2 == workers % 2 == 0
    is_paired = can_pair and whole_tiles > workers and not split_tiles
    plan = Plan(tokens, 0, *deal, 2 if is_paired else cluster)
    stages = _stages(gpu, form, plan)
    if uses_wgmma(gpu, form) and form.is_packed:
        stages = min(stages, _PACKED_STAGES)
    elif uses_wgmma(gpu, form) and whole_tiles <= workers:
        enough = ceil_div(_BYTES_IN_FLIGHT, workers * form.layout.size)
        stages = min(stages, max(enough, _FEW_STAGES))
    return replace(plan, stages=stages)


def _splits(
    gpu: Gpu, form: Format, tokens: int, tiles: int, chunks: int
) -> Iterator[tuple[Deal, int]]:
    """Deals, each with the size of the clusters that gather its tiles."""
    if tokens == 256 and form.has_block_scales:  # only Across takes these, and it splits nothing
        yield (min(gpu.multiprocessors, tiles), tiles, 0, 0), 1
        return
    for resident in range(1, _resident(gpu, form, tokens) + 1):
        most = gpu.multiprocessors * resident
        equal_parts = [n for n in range(2, most // tiles + 1) if chunks % n == 0]
        for workers in most, *(tiles * parts for parts in equal_parts[-1:]):
            yield from ((deal, 1) for deal in deals(workers, tiles, chunks))
    for parts in range(2, 9) if uses_wgmma(gpu, form) else ():
        share = ceil_div(chunks, parts)
        if tiles * parts <= usable_in_clusters(gpu, parts) and (parts - 1) * share < chunks:
            yield (tiles * parts, 0, tiles, share), parts


def candidates(gpu: Gpu, form: Format, rows: int, blocks: int, chunks: int) -> Iterator[Plan]:
    offered = heights(gpu, form)
    for lower, tokens in zip([0, *offered], offered, strict=False):
        if rows > lower:
            for split in _splits(gpu, form, tokens, ceil_div(rows, tokens) * blocks, chunks):
                yield _plan(gpu, form, tokens, blocks, *split)
    workers = 2 * blocks * ceil_div(rows, 64)
    can_narrow = uses_wgmma(gpu, form) and not form.is_packed and not form.has_block_scales
    if can_narrow and rows > 16 and workers <= gpu.multiprocessors:
        plan = Plan(64, 0, workers, workers, is_narrow=True)
        yield replace(plan, stages=_stages(gpu, form, plan))


def microseconds(plan: Plan, gpu: Gpu, form: Format, blocks: int, chunks: int) -> float:
    x_bytes, tiles = plan.tokens * form.x_bytes, plan.whole_tiles + plan.split_tiles
    chunk = max(_FETCH_BYTE * (x_bytes + form.layout.size), _MULTIPLY_BYTE * x_bytes)
    if form.has_block_scales and (plan.tokens < 128 or plan.split_tiles):
        chunk += _SCALE_TOKEN * plan.tokens
    chunk += _DECODE_CHUNK * form.is_packed
    if plan.is_narrow:
        chunk, tiles = _NARROW_CHUNK, tiles // 2
    rounds = ceil_div(plan.whole_tiles, plan.workers)
    is_uneven = plan.slot_bytes > 0 and chunks % plan.share != 0
    share = plan.share * (_OUT_OF_STEP if is_uneven and tiles > blocks else 1)
    busy = (rounds * chunks + share) * chunk * ceil_div(plan.workers, gpu.multiprocessors)
    streamed = _STREAM_BYTE * blocks * chunks * form.layout.size
    served = _SERVE_BYTE * tiles * chunks * (x_bytes / (1 + plan.is_paired) + form.layout.size)
    written = (rounds + bool(plan.share) + is_uneven) * _WRITE_TOKEN * plan.tokens
    if plan.slot_bytes:
        written += _FINISH + _FINISH_TOKEN * plan.slot_bytes / (BLOCK * 4)
    elif plan.split_tiles:
        written += _GATHER + _GATHER_TOKEN * plan.tokens
    return _CALL + max(busy, streamed, served) + _UNHIDDEN * busy + written


@lru_cache(maxsize=1024)
def choose(gpu: Gpu, form: Format, rows: int, blocks: int, chunks: int) -> Plan:
    plans = candidates(gpu, form, rows, blocks, chunks)
    return min(plans, key=lambda plan: microseconds(plan, gpu, form, blocks, chunks))


def for_experts(gpu: Gpu, form: Format, tokens: int, token_tiles: int, blocks: int) -> Plan:
    """For at most so many token tiles. They are counted on the device, so none is split."""
    tiles = token_tiles * blocks
    workers = min(tiles, gpu.multiprocessors * _resident(gpu, form, tokens))
    return _plan(gpu, form, tokens, blocks, (workers, tiles, 0, 0))
