"""Chooses how a product is tiled and dealt out. See include/schedule.cuh."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

from ..runtime.gpu import Gpu, ceil_div
from ..runtime.schedule import Deal, deals
from .formats import BLOCK, Format

_FEWEST_STAGES = 2  # one is filled while another is read
_MOST_STAGES = 12

# Microseconds, fitted to timings of the rival plans on an H100. Only ratios matter.
_STREAM_BYTE = 1 / 2.9e6  # from memory, for the whole GPU
_SERVE_BYTE = 1 / 7.7e6  # from L2, for the whole GPU
_FETCH_BYTE = 1 / 95e3  # for one multiprocessor
_MULTIPLY_BYTE = 0.68 / (256 * 128)  # of x, by one block of weights
_DECODE_CHUNK = 0.2
_WRITE_TOKEN = 0.006
_FINISH = 1.5
_FINISH_TOKEN = 0.0002  # in one slot
_PAIRING = 0.5
_OUT_OF_STEP = 1.6  # how much slower workers are that want the same chunks at different times


@dataclass(frozen=True)
class Plan:
    tokens: int  # to a tile
    stages: int
    workers: int
    whole_tiles: int
    split_tiles: int = 0
    share: int = 0  # chunks of split tiles to a worker
    is_paired: bool = False  # whether each two workers share their fetches of x

    @property
    def slot_bytes(self) -> int:
        slots = self.workers + self.split_tiles if self.split_tiles else 0
        return slots * self.tokens * BLOCK * 4


def uses_wgmma(gpu: Gpu, form: Format) -> bool:
    return gpu.arch == 90 and form.x_type != "float"


def stage_bytes(form: Format, tokens: int) -> int:
    scales_and_barriers = 4 * tokens + 24
    return ceil_div(tokens * form.x_bytes + form.layout.size + scales_and_barriers, 1024) * 1024


def _resident(gpu: Gpu, form: Format, tokens: int) -> int:
    """The blocks whose registers fit a multiprocessor."""
    return 1 if uses_wgmma(gpu, form) and tokens > (16 if form.is_packed else 64) else 2


def _stages(gpu: Gpu, form: Format, tokens: int, resident: int = 1) -> int:
    if not uses_wgmma(gpu, form):
        return min(gpu.shared_bytes // stage_bytes(form, tokens), 3)
    room = (gpu.shared_bytes + 1024) // resident - 1024
    return min(room // stage_bytes(form, tokens), _MOST_STAGES)


def heights(gpu: Gpu, form: Format) -> list[int]:
    """The tokens that a tile may have. Each is an instance to compile, so they are few."""
    wide = [128] if form.is_packed else [128, 256]
    offered = [16, 64, *wide] if uses_wgmma(gpu, form) else [16, 64]
    return [tokens for tokens in offered if _stages(gpu, form, tokens) >= _FEWEST_STAGES]


def _plans(gpu: Gpu, form: Format, tokens: int, blocks: int, chunks: int, deal: Deal) -> list[Plan]:
    """That of a deal, and if it can be, the same in pairs."""
    # Half of the shared memory lets the next kernel start its weights early. But then two blocks
    # may land on one multiprocessor, and decoding would take twice as long.
    is_alone = form.is_packed and deal[0] <= gpu.multiprocessors
    stages = _stages(gpu, form, tokens, 1 if is_alone else _resident(gpu, form, tokens))
    plan = Plan(tokens, stages, *deal)
    is_even = blocks % 2 == plan.workers % 2 == 0
    is_in_step = not plan.share or (not plan.whole_tiles and chunks % plan.share == 0)
    can_pair = tokens >= 128 and not form.is_packed and is_even and is_in_step
    return [plan, replace(plan, is_paired=True)] if can_pair else [plan]


def candidates(gpu: Gpu, form: Format, rows: int, blocks: int, chunks: int) -> Iterator[Plan]:
    offered = heights(gpu, form)
    for lower, tokens in zip([0, *offered], offered, strict=False):
        if rows <= lower:
            break
        tiles = ceil_div(rows, tokens) * blocks
        for resident in range(1, _resident(gpu, form, tokens) + 1):
            most = gpu.multiprocessors * resident
            equal_parts = [n for n in range(2, most // tiles + 1) if chunks % n == 0]
            for workers in most, *(tiles * parts for parts in equal_parts[-1:]):
                for deal in deals(workers, tiles, chunks):
                    yield from _plans(gpu, form, tokens, blocks, chunks, deal)


def _microseconds(plan: Plan, gpu: Gpu, form: Format, blocks: int, chunks: int) -> float:
    x_bytes, tiles = plan.tokens * form.x_bytes, plan.whole_tiles + plan.split_tiles
    chunk = max(_FETCH_BYTE * (x_bytes + form.layout.size), _MULTIPLY_BYTE * x_bytes)
    chunk += _DECODE_CHUNK * form.is_packed
    rounds = ceil_div(plan.whole_tiles, plan.workers)
    is_uneven = plan.share and chunks % plan.share != 0
    share = plan.share * (_OUT_OF_STEP if is_uneven and tiles > blocks else 1)
    busy = (rounds * chunks + share) * chunk * ceil_div(plan.workers, gpu.multiprocessors)
    streamed = _STREAM_BYTE * blocks * chunks * form.layout.size
    served = _SERVE_BYTE * tiles * chunks * (x_bytes / (1 + plan.is_paired) + form.layout.size)
    written = (rounds + bool(plan.share) + is_uneven) * _WRITE_TOKEN * plan.tokens
    finish = _FINISH + _FINISH_TOKEN * plan.slot_bytes / (BLOCK * 4) if plan.split_tiles else 0
    return max(busy, streamed, served) + 0.05 * busy + written + finish + _PAIRING * plan.is_paired


@lru_cache(maxsize=1024)
def choose(gpu: Gpu, form: Format, rows: int, blocks: int, chunks: int) -> Plan:
    plans = candidates(gpu, form, rows, blocks, chunks)
    return min(plans, key=lambda plan: _microseconds(plan, gpu, form, blocks, chunks))


def for_experts(gpu: Gpu, form: Format, tokens: int, token_tiles: int, blocks: int) -> Plan:
    """For at most so many token tiles. They are counted on the device, so none is split."""
    tiles = token_tiles * blocks
    workers = min(tiles, gpu.multiprocessors * _resident(gpu, form, tokens))
    plans = _plans(gpu, form, tokens, blocks, 0, (workers, tiles, 0, 0))
    return plans[-1 if tiles > workers else 0]
