"""How matvec.cu divides a product among blocks. Only `slice_chunks` bears on the bits of y."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

from ..runtime.gpu import Gpu, ceil_div

TILE_ROWS = 16
PANEL_COLUMNS = 8
_MOST_WARPS = 16
_MOST_SLICES = 32
_MOST_STAGES = 3  # with more loads in flight, some multiprocessors starve the others
_BARRIER_BYTES = 128


@dataclass(frozen=True)
class Format:
    """What w.cuh's Tile makes of a GGUF type."""

    block_bytes: int  # in GGUF
    chunk_bytes: int  # repacked: a row's share of a tile
    has_groups: bool = False
    min_group: int = 0
    is_wide: bool = False

    @property
    def chunk(self) -> int:
        return 256 if self.has_groups else 128

    @property
    def panel_bytes(self) -> int:
        return 4 * PANEL_COLUMNS * self.chunk + (1024 if self.min_group else 512)


@dataclass(frozen=True)
class Matrix:
    form: Format
    rows: int
    chunks: int


@dataclass(frozen=True)
class Plan:
    columns: int  # of a block
    teams: int
    team_warps: int
    slice_chunks: int
    team_chunks: int
    stages: int
    splits_x: bool  # in `multiply`

    def grid(self, w: Matrix, n: int) -> tuple[int, int]:
        """Blocks over y, and along cols."""
        row_blocks = ceil_div(w.rows, TILE_ROWS * self.team_warps)
        along = ceil_div(w.chunks, self.teams * self.team_chunks)
        return row_blocks * ceil_div(n, self.columns), along

    def partials(self, w: Matrix) -> int:
        """How many arrays `add_slices` adds; 0 if it is not needed."""
        is_whole = self.teams * self.team_chunks >= w.chunks
        return 0 if is_whole else ceil_div(w.chunks, self.slice_chunks)


def shared_bytes(device: Gpu) -> int:
    """A block takes this much whatever it needs. Then no two share a multiprocessor, and its
    shared memory is set to the largest size, which has room left for the short kernels."""
    return device.shared_bytes - 5 * 1024


def _stage_bytes(form: Format, columns: int, warps: int) -> int:
    panels = ceil_div(columns, PANEL_COLUMNS) * form.panel_bytes
    return _BARRIER_BYTES + panels + ceil_div(warps * TILE_ROWS * form.chunk_bytes, 128) * 128


def _widths(form: Format, n: int, device: Gpu) -> list[int]:
    if n <= PANEL_COLUMNS:
        return [4 if form.has_groups and n <= 4 else 8]
    widest = 64 if device.arch == 90 else 32  # only wgmma leaves the registers for 64
    return [width for width in (8, 16, 32, 64) if width <= widest and width < 2 * n]


def candidates(w: Matrix, n: int, slice_chunks: int, device: Gpu) -> Iterator[Plan]:
    slices = ceil_div(w.chunks, slice_chunks)
    shares = sorted({ceil_div(slices, blocks) for blocks in range(1, slices + 1)})
    for columns, warps in itertools.product(_widths(w.form, n, device), (16, 12, 8, 4)):
        # Fewer warps would wait for so much x. For more, see REGISTERS in matvec.cu.
        if columns == 64 and not 12 <= warps <= (12 if w.form.is_wide else 16):
            continue
        ways = [(1, min(share * slice_chunks, w.chunks)) for share in shares]
        if device.arch >= 90 and columns <= 16 and 1 < slices <= _MOST_WARPS // warps:
            ways.append((slices, slice_chunks))
        for teams, team_chunks in ways:
            room = shared_bytes(device) // (teams * _stage_bytes(w.form, columns, warps))
            stages = min(_MOST_STAGES if device.arch >= 90 else 2, team_chunks, room)
            if stages >= min(2, team_chunks):
                yield Plan(columns, teams, warps, slice_chunks, team_chunks, stages, False)
            if stages == team_chunks and columns <= PANEL_COLUMNS:
                yield Plan(columns, teams, warps, slice_chunks, team_chunks, stages, True)


def _microseconds(plan: Plan, w: Matrix, n: int, device: Gpu) -> float:
    """Fitted to 832 timings on an H200, which it misses by 7% in RMS."""
    form, warps = w.form, plan.teams * plan.team_warps
    effort = 1.4 if form.is_wide else 1 if form.has_groups else 0.67
    computing = effort * (0.032 * (warps + 12) + 0.00136 * plan.columns * (warps + 2.8))
    fetching = 1.2e-5 * plan.teams * _stage_bytes(form, plan.columns, plan.team_warps)
    stalling = 0.2 * fetching if plan.stages < min(_MOST_STAGES, plan.team_chunks) else 0
    storing = 0.0012 * warps * plan.columns * ceil_div(plan.team_chunks, plan.slice_chunks)
    block = 1.5 + plan.team_chunks * (max(computing, fetching) + stalling) + storing
    if plan.splits_x:
        block += 1.2e-4 * plan.teams * plan.team_chunks * form.chunk * min(n, plan.columns)
        splitting = 1.6e-7 * w.rows * w.chunks * form.chunk_bytes  # as nothing fetches w ahead
    else:
        splitting = 0.9 + 2.2e-6 * n * w.chunks * form.chunk
    adding = 0.8 + 1.7e-6 * plan.partials(w) * w.rows * n if plan.partials(w) else 0
    over_y, along = plan.grid(w, n)
    return splitting + ceil_div(over_y * along, device.multiprocessors) * block + adding


def _fastest(w: Matrix, n: int, slice_chunks: int, device: Gpu) -> tuple[float, Plan]:
    plans = candidates(w, n, slice_chunks, device)
    return min(((_microseconds(p, w, n, device), p) for p in plans), key=lambda pair: pair[0])


@lru_cache
def _slice_chunks(w: Matrix, device: Gpu) -> int:
    """The length that suits one column and a few dozen alike."""

    def cost(length: int) -> float:
        return _fastest(w, 1, length, device)[0] ** 2 * _fastest(w, 32, length, device)[0]

    return min({ceil_div(w.chunks, slices) for slices in range(1, _MOST_SLICES + 1)}, key=cost)


@lru_cache(maxsize=4096)
def choose_plan(w: Matrix, n: int, device: Gpu) -> Plan:
    return _fastest(w, n, _slice_chunks(w, device), device)[1]
