"""Chooses how a product is tiled and dealt out. See include/schedule.cuh."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

from ..runtime.gpu import Gpu, ceil_div
from ..runtime.schedule import deals
from .formats import BLOCK, Format

_FEWEST_STAGES = 2  # one is filled while another is read
_MOST_STAGES = 8

# Microseconds on an H100. Only ratios matter.
_STREAM_BYTE = 1 / 2.9e6  # from memory, for the whole GPU
_FETCH_BYTE = 1 / 90e3  # from L2, for one multiprocessor
_MULTIPLY_BYTE = 0.6 / (256 * 128)  # of x, by one block of weights
_DECODE_CHUNK = 0.2
_WRITE_TOKEN = 0.006
_FINISH = 1.5
_FINISH_TOKEN = 0.0002  # in one slot


@dataclass(frozen=True)
class Plan:
    tokens: int  # to a tile
    stages: int
    workers: int
    whole_tiles: int
    split_tiles: int = 0
    share: int = 0  # chunks of split tiles to a worker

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


def _stages(gpu: Gpu, form: Format, tokens: int) -> int:
    if not uses_wgmma(gpu, form):
        return min(gpu.shared_bytes // stage_bytes(form, tokens), 3)
    room = (gpu.shared_bytes + 1024) // _resident(gpu, form, tokens) - 1024
    return min(room // stage_bytes(form, tokens), _MOST_STAGES)


def heights(gpu: Gpu, form: Format) -> list[int]:
    """The tokens that a tile may have. Each is an instance to compile, so they are few."""
    wide = [128] if form.is_packed else [128, 256]
    offered = [16, 64, *wide] if uses_wgmma(gpu, form) else [16, 64]
    return [tokens for tokens in offered if _stages(gpu, form, tokens) >= _FEWEST_STAGES]


def candidates(gpu: Gpu, form: Format, rows: int, blocks: int, chunks: int) -> Iterator[Plan]:
    offered = heights(gpu, form)
    for lower, tokens in zip([0, *offered], offered, strict=False):
        if rows <= lower:
            break
        stages, tiles = _stages(gpu, form, tokens), ceil_div(rows, tokens) * blocks
        for resident in range(1, _resident(gpu, form, tokens) + 1):
            for deal in deals(gpu.multiprocessors * resident, tiles, chunks):
                yield Plan(tokens, stages, *deal)


def _microseconds(plan: Plan, gpu: Gpu, form: Format, blocks: int, chunks: int) -> float:
    x_bytes = plan.tokens * form.x_bytes
    chunk = max(_FETCH_BYTE * (x_bytes + form.layout.size), _MULTIPLY_BYTE * x_bytes)
    chunk += _DECODE_CHUNK * form.is_packed
    rounds = ceil_div(plan.whole_tiles, plan.workers)
    sharing = ceil_div(plan.workers, gpu.multiprocessors)
    busy = (rounds * chunks + plan.share) * chunk * sharing
    streamed = _STREAM_BYTE * blocks * chunks * form.layout.size
    written = (rounds + bool(plan.split_tiles)) * _WRITE_TOKEN * plan.tokens
    finish = _FINISH + _FINISH_TOKEN * plan.slot_bytes / (BLOCK * 4) if plan.split_tiles else 0
    return max(busy, streamed) + written + finish


@lru_cache(maxsize=1024)
def choose(gpu: Gpu, form: Format, rows: int, blocks: int, chunks: int) -> Plan:
    plans = candidates(gpu, form, rows, blocks, chunks)
    return min(plans, key=lambda plan: _microseconds(plan, gpu, form, blocks, chunks))


def for_experts(gpu: Gpu, form: Format, tokens: int, most_tiles: int) -> Plan:
    """The tiles are counted on the device, so none is split."""
    workers = min(most_tiles, gpu.multiprocessors * _resident(gpu, form, tokens))
    return Plan(tokens, _stages(gpu, form, tokens), workers, most_tiles)
