"""Chooses how a product is tiled and dealt out. See include/schedule.cuh."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

from ..runtime.gpu import Gpu, ceil_div
from ..runtime.schedule import Deal, deals, excluding_more, usable_in_clusters
from .formats import BLOCK, Format

_FEWEST_STAGES = 2  # one is filled while another is read
_MOST_STAGES = 12
_STATIC_BYTES = 1024  # the barriers, and their padding
# The first chunk arrives only with all that were asked for beside it, so more stages start later.
_BYTES_IN_FLIGHT = 9_000_000  # of weights, that keep the memory busy
_PACKED_STAGES, _FEW_STAGES = 6, 3
_WARPS, _WARPS_OF_A_STRIP, _X_PARTS = 28, 20, 8  # of strips_hopper.cu

# Microseconds, or factors of them, from benchmarks/fit_plans.py on an H200.
_CALL = 3.13
_STREAM_BYTE = 1.77e-07  # from memory, for the whole GPU
_SERVE_BYTE = 6.91e-08  # from L2, for the whole GPU
_FETCH_BYTE = 6.24e-06  # for one multiprocessor
_MULTIPLY_BYTE = 1.18e-05  # of x, by one block of weights
_DECODE_CHUNK = 0.147
_NARROW_CHUNK = 0.0412
_NARROW_TOKEN = 0.000467
_NARROW_SCALE = 0.000574  # of one token, with block scales
_SCALE_TOKEN = 0.00103  # where a thread has many tokens, each with its own scale
_WRITE_TOKEN = 0.00919
_FINISH = 2.17
_FINISH_TOKEN = 8.59e-05  # in one slot
_GATHER = 0.286
_GATHER_TOKEN = 0.0158
_UNHIDDEN = 0.37  # the share of the work that adds to a wait for memory
_OUT_OF_STEP = 1.11  # how much slower workers are that want the same chunks at different times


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
    has_scales = form.x_itemsize == 1
    of_chunk = tokens * form.x_bytes + has_scales * (4 * tokens + 4)
    return ceil_div((of_chunk << is_narrow) + form.layout.size, 1024) * 1024


def _box_bytes(form: Format, plan: Plan) -> int:
    """Those of the Swap, the Inbox or the Outbox in boxes.cuh."""
    if plan.is_narrow:
        return plan.tokens * 64 * 4
    if plan.is_gathered:
        return 16 + 14 * 1024 if plan.tokens == 16 else 0
    has_outbox = plan.tokens >= (128 if form.is_packed else 64)
    return plan.tokens * (BLOCK + 8) * 2 if has_outbox else 0


def _bytes_behind(form: Format, plan: Plan) -> int:
    """A worker's only tile leaves through its stages."""
    has_one_tile = plan.whole_tiles == plan.workers and not plan.share
    return 0 if has_one_tile else _box_bytes(form, plan)


def shared_bytes(gpu: Gpu, form: Format, plan: Plan) -> int:
    needed = plan.stages * stage_bytes(form, plan.tokens, plan.is_narrow)
    needed += _bytes_behind(form, plan) if uses_wgmma(gpu, form) else 0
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
    room = (gpu.shared_bytes + 1024) // resident - 1024 - _STATIC_BYTES - _bytes_behind(form, plan)
    return min(room // size, _MOST_STAGES)


def heights(gpu: Gpu, form: Format) -> list[int]:
    """The tokens that a tile may have. Each is an instance to compile, so they are few."""
    wide = [128, 256] if form.has_block_scales else [128, 160, 192, 256]
    wide = wide[:1] if form.is_packed else wide
    offered = [16, 64, *wide] if uses_wgmma(gpu, form) else [16, 64]
    return [n for n in offered if _stages(gpu, form, Plan(n, 0, 1, 2)) >= _FEWEST_STAGES]


def _plan(gpu: Gpu, form: Format, tokens: int, blocks: int, deal: Deal, cluster: int = 1) -> Plan:
    workers, whole_tiles, split_tiles, _ = deal
    can_pair = 128 <= tokens < 256 and not form.is_packed and blocks % 2 == workers % 2 == 0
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
    can_narrow = uses_wgmma(gpu, form) and not form.is_packed
    for lower, tokens in ((0, 16), (16, 32), (32, 64), (64, 80)) if can_narrow else ():
        workers = 2 * blocks * ceil_div(rows, tokens)
        if rows > lower and workers <= gpu.multiprocessors:
            plan = Plan(tokens, 0, workers, workers, is_narrow=True)
            yield replace(plan, stages=_stages(gpu, form, plan))


def microseconds(plan: Plan, gpu: Gpu, form: Format, blocks: int, chunks: int) -> float:
    x_bytes, tiles = plan.tokens * form.x_bytes, plan.whole_tiles + plan.split_tiles
    chunk = max(_FETCH_BYTE * (x_bytes + form.layout.size), _MULTIPLY_BYTE * x_bytes)
    if form.has_block_scales and (plan.tokens < 128 or plan.split_tiles):
        chunk += _SCALE_TOKEN * plan.tokens
    chunk += _DECODE_CHUNK * form.is_packed
    if plan.is_narrow:  # L2 serves their requests together
        token = _NARROW_TOKEN + _NARROW_SCALE * form.has_block_scales
        chunk, tiles = _NARROW_CHUNK + token * plan.tokens, 0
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


@dataclass(frozen=True)
class Strips:
    """The plan of strips_hopper.cu."""

    workers: int
    count: int  # of strips, to a worker
    warps: int  # to a strip
    shift: int  # a part of x is for 2^shift rounds
    shared_bytes: int


@lru_cache(maxsize=1024)
def in_strips(gpu: Gpu, form: Format, rows: int, width: int, channels: int) -> Strips | None:
    """For x [rows, width]. Each worker reads all of x, so it needs about a strip for each row."""
    if not uses_wgmma(gpu, form) or not form.is_packed or width % 128 or rows > 8:
        return None
    count = min(ceil_div(channels, 16 * gpu.multiprocessors), _WARPS)
    rounds = ceil_div(width // 128, min(_WARPS // count, _WARPS_OF_A_STRIP))
    warps, shift = ceil_div(width // 128, rounds), ((rounds - 1) // _X_PARTS).bit_length()
    shared = count * warps * 512 + rows * (2 * width + 16)
    plan = Strips(ceil_div(channels, 16 * count), count, warps, shift, shared)
    fits = shared + _STATIC_BYTES <= gpu.shared_bytes and rows <= count * warps
    return plan if fits and rows <= max(count, 2) else None


@lru_cache(maxsize=1024)
def for_experts(gpu: Gpu, form: Format, tokens: int, token_tiles: int, blocks: int) -> Plan:
    """For at most so many token tiles. They are counted on the device, so none is split."""
    tiles = token_tiles * blocks
    workers = min(tiles, gpu.multiprocessors * _resident(gpu, form, tokens))
    plan = _plan(gpu, form, tokens, blocks, (workers, tiles, 0, 0))
    if uses_wgmma(gpu, form) and workers <= gpu.multiprocessors:
        # The second product starts early, and must not bunch up where the first left room.
        alone = ceil_div(excluding_more(gpu, 1), stage_bytes(form, tokens))
        plan = replace(plan, stages=min(max(plan.stages, alone), _stages(gpu, form, plan)))
    return plan
