"""The tiles of f32.cu. They do not bear on the bits of y."""

from dataclasses import dataclass
from functools import lru_cache

from ..runtime.gpu import Gpu, ceil_div

_CHAINS = 128
_STAGED_CHAINS = {32: 32, 16: 64}  # at a time, by the tile's side
_FEWEST_STAGES, _MOST_STAGES = 2, 6
_BUSY_SHARE = 0.9  # of the multiprocessors


@dataclass(frozen=True)
class Tile:
    rows: int
    columns: int
    threads: int = _CHAINS
    chains: int = _CHAINS
    stages: int = 0  # of `multiply_staged`
    shared_bytes: int = 0


def _staged(side: int, itemsize: int, device: Gpu) -> Tile:
    chains = _STAGED_CHAINS[side]
    stage_bytes = side // 8 * (8 * chains + 4) * 4 * (itemsize + 4)
    parts_bytes = _CHAINS // 8 * (side * side + 4) * 4
    stages = min((device.shared_bytes - parts_bytes) // stage_bytes, _MOST_STAGES)
    threads = side * side // 64 * chains
    return Tile(side, side, threads, chains, stages, stages * stage_bytes + parts_bytes)


@lru_cache(maxsize=4096)
def float_tile(rows: int, cols: int, n: int, itemsize: int, device: Gpu) -> Tile:
    """The largest that fits y and still keeps the GPU busy."""
    for side in 32, 16, 8, 4, 2:
        blocks = ceil_div(rows, side) * ceil_div(n, side)
        if side > min(rows, n) or blocks < _BUSY_SHARE * device.multiprocessors:
            continue
        if side not in _STAGED_CHAINS:
            return Tile(side, side)
        tile = _staged(side, itemsize, device)
        if tile.stages >= _FEWEST_STAGES and cols * itemsize % 16 == 0:
            return tile
    return Tile(min(rows, 2), 1)
