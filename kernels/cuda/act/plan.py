"""Chooses how the trellis layer's product is tiled and dealt out. See include/schedule.cuh."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

from ..runtime.gpu import Gpu, ceil_div
from ..runtime.schedule import deals, excluding_more, usable_in_clusters

BLOCK = 128
_FEWEST_STAGES = 2  # one is filled while another is read
_CODED_STAGES, _DECODED_STAGES = 3, 6  # decoding is slow, and more stages start later

# Microseconds, or factors of them, from benchmarks/fit_plans.py on an H200.
_CALL = 3.32
_DECODE_CHUNK = 0.611
_DECODE_TOKEN = 0.00106  # what a token's products add to that
_DECODE_AHEAD, _DECODE_CHUNK_AHEAD = 0.15, 0.91
_FETCH_ROW = 0.00128  # 128 bytes of x or of the decoded W
_MULTIPLY_TOKEN = 0.00236  # in one decoded chunk
_WRITE_TOKEN = 0.00748
_GATHER_TOKEN = 0.0124
_FINISH = 1.3
_FINISH_TOKEN = 0.000118  # in one slot
_TWO_BLOCKS = 1.95  # how much longer two blocks on a multiprocessor take than one


@dataclass(frozen=True)
class Plan:
    tokens: int  # to a tile
    workers: int
    whole_tiles: int
    split_tiles: int = 0
    share: int = 0  # chunks of split tiles to a worker
    cluster: int = 1  # workers that add up a split tile among themselves
    is_decoded: bool = False  # whether the first kernel decodes all of W

    @property
    def slots(self) -> int:
        return self.workers + self.split_tiles if self.split_tiles and self.cluster == 1 else 0


def code_bytes(bits: float) -> int:
    """Of a chunk in shared memory."""
    return 8 * (int(256 * bits) + 32)


def shared_memory(plan: Plan, gpu: Gpu, bits: float) -> tuple[int, int]:
    """The stages that the product has room for, and the bytes that it then takes."""
    transposer_bytes = plan.tokens * (BLOCK + 8) * 2
    if gpu.arch != 90:
        stage_bytes = code_bytes(bits) + plan.tokens * BLOCK * 2
        stages = min(gpu.shared_bytes // stage_bytes, 3 if plan.tokens < 64 else 2)
        return stages, max(stages * stage_bytes, transposer_bytes)

    weight_bytes = BLOCK * BLOCK if plan.is_decoded else code_bytes(bits)
    stage_bytes = plan.tokens * BLOCK + ceil_div(weight_bytes + 3 * 8, 1024) * 1024
    gatherer_bytes = plan.cluster * (plan.tokens // plan.cluster | 1) * BLOCK * 2 + 8
    output_bytes = gatherer_bytes if plan.cluster > 1 else transposer_bytes
    resident = ceil_div(plan.workers, gpu.multiprocessors)
    room = gpu.shared_bytes // resident - 1024 - output_bytes
    stages = min(room // stage_bytes, _DECODED_STAGES if plan.is_decoded else _CODED_STAGES)
    return stages, max(stages * stage_bytes + output_bytes, excluding_more(gpu, resident))


def _splits(gpu: Gpu, tokens: int, tiles: int, chunks: int) -> Iterator[Plan]:
    is_hopper = gpu.arch == 90
    for per_multiprocessor in (1, 2) if tokens <= 32 or not is_hopper else (1,):
        for deal in deals(gpu.multiprocessors * per_multiprocessor, tiles, chunks):
            yield Plan(tokens, *deal)
    for cluster in (2, 4, 8) if is_hopper else ():
        if chunks % cluster == 0 and tiles * cluster <= usable_in_clusters(gpu, cluster):
            yield Plan(tokens, tiles * cluster, 0, tiles, chunks // cluster, cluster)


def _tilings(gpu: Gpu, rows: int, chunks: int, blocks: int) -> Iterator[Plan]:
    heights = [8, 16, 32, 64, 128, 256] if gpu.arch == 90 else [8, 16, 32, 64]
    for tokens in (height for height in heights if height < 2 * rows or height == 8):
        for plan in _splits(gpu, tokens, ceil_div(rows, tokens) * blocks, chunks):
            yield plan
            # Decoding ahead pays only where several tiles would decode the same columns.
            if gpu.arch == 90 and rows > tokens > 8 and plan.workers <= gpu.multiprocessors:
                yield replace(plan, is_decoded=True)


def candidates(gpu: Gpu, rows: int, chunks: int, blocks: int, bits: float) -> list[Plan]:
    plans = _tilings(gpu, rows, chunks, blocks)
    return [plan for plan in plans if shared_memory(plan, gpu, bits)[0] >= _FEWEST_STAGES]


def microseconds(plan: Plan, gpu: Gpu, chunks: int, blocks: int) -> float:
    rounds = ceil_div(plan.whole_tiles, plan.workers)
    ahead, chunk = 0.0, _DECODE_CHUNK + _DECODE_TOKEN * plan.tokens
    if plan.is_decoded:
        ahead = _DECODE_AHEAD + _DECODE_CHUNK_AHEAD * chunks * blocks / gpu.multiprocessors
        chunk = max(_FETCH_ROW * (plan.tokens + BLOCK), _MULTIPLY_TOKEN * plan.tokens)
    sharing = _TWO_BLOCKS if plan.workers > gpu.multiprocessors else 1
    busy = (rounds * chunks + plan.share) * chunk * sharing
    written = (rounds + bool(plan.split_tiles)) * _WRITE_TOKEN * plan.tokens
    finish = _FINISH + _FINISH_TOKEN * plan.tokens * plan.slots if plan.slots else 0
    gather = _GATHER_TOKEN * plan.tokens * (plan.cluster > 1)
    return _CALL + ahead + busy + written + finish + gather


@lru_cache(maxsize=1024)
def choose(gpu: Gpu, rows: int, chunks: int, blocks: int, bits: float) -> Plan:
    plans = candidates(gpu, rows, chunks, blocks, bits)
    return min(plans, key=lambda plan: microseconds(plan, gpu, chunks, blocks))
