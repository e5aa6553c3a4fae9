"""How matvec.cu divides a product among blocks. Only `slice_chunks` bears on the bits of y."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

from ..runtime.gpu import Gpu, ceil_div
from ..runtime.schedule import usable_in_clusters

TILE_ROWS = 16
PANEL_COLUMNS = 8
_MOST_WARPS = 16
_MOST_SLICES = 32
_MOST_BLOCKS = 8  # in a cluster
_MOST_STAGES = 3  # with more loads in flight, some multiprocessors starve the others
_BARRIER_BYTES = 128

# Microseconds, or factors of them, from benchmarks/fit_plans.py on an H200.
_CALL = 1.37
_SPLIT, _SPLIT_ELEMENT = 0.238, 2.5e-06  # in split_x
_SPLIT_ROUND, _SPLIT_TASK = 0.401, 0.0431  # in `multiply`; a warp's task is 512 elements
_BLOCK = 1.18
_CHUNK, _CHUNK_WARP = 0.259, 0.0312
_COLUMN, _COLUMN_WARP = 0.00358, 0.00127
_WIDE, _UNGROUPED = 1.57, 0.721
_FETCH_BYTE = 1.01e-06  # for one multiprocessor
_FIRST_BYTE = 4.87e-06  # of the first stages, beside which nothing is computed
_STREAM_BYTE = 1.83e-07  # from memory, for the whole GPU
_STALL = 0.0125  # with too few stages
_UNHIDDEN = 0.403  # the share of the shorter of two things that adds to the longer
_STORE = 0.00043
_MEET_SLICE, _MEET_CLUSTER, _MEET_WARP = 0.00727, 0.379, 0.0109
_ADD, _ADD_SLICE, _ADD_ELEMENT = 0.153, 0.0394, 1.11e-06
_THIRD_LAUNCH = 0.322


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


FORMATS = {
    "q4_0": Format(18, 72),
    "q4_1": Format(20, 80),
    "q5_0": Format(22, 88),
    "q5_1": Format(24, 96),
    "q8_0": Format(34, 136),
    "iq4_nl": Format(18, 72),
    "mxfp4": Format(17, 69),
    "q2_K": Format(84, 100, has_groups=True, min_group=16),
    "q3_K": Format(110, 114, has_groups=True),
    "q4_K": Format(144, 148, has_groups=True, min_group=32),
    "q5_K": Format(176, 180, has_groups=True, min_group=32),
    "q6_K": Format(210, 210, has_groups=True, is_wide=True),
    "iq4_xs": Format(136, 138, has_groups=True, is_wide=True),
    "nvfp4": Format(36, 144, has_groups=True),
    "tq1_0": Format(54, 74, has_groups=True),
    "tq2_0": Format(66, 74, has_groups=True),
    "iq1_s": Format(50, 138, has_groups=True),
    "iq1_m": Format(56, 146, has_groups=True),
    "iq2_xxs": Format(66, 138, has_groups=True),
    "iq2_xs": Format(74, 146, has_groups=True),
    "iq2_s": Format(82, 146, has_groups=True),
    "iq3_xxs": Format(98, 138, has_groups=True),
    "iq3_s": Format(110, 138, has_groups=True),
}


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
    cluster: int = 1  # blocks whose teams add up their slices among themselves

    @property
    def panels(self) -> int:
        return ceil_div(self.columns, PANEL_COLUMNS)

    @property
    def meets(self) -> bool:
        return self.teams * self.cluster > 1

    def grid(self, w: Matrix, n: int) -> tuple[int, int]:
        """Blocks over y, and along cols."""
        row_blocks = ceil_div(w.rows, TILE_ROWS * self.team_warps)
        along = ceil_div(w.chunks, self.teams * self.team_chunks)
        return row_blocks * ceil_div(n, self.columns), along

    def partials(self, w: Matrix) -> int:
        """How many arrays `add_slices` adds; 0 if it is not needed."""
        is_whole = self.cluster * self.teams * self.team_chunks >= w.chunks
        return 0 if is_whole else ceil_div(w.chunks, self.slice_chunks)


def shared_bytes(device: Gpu) -> int:
    """A block takes this much whatever it needs. Then no two share a multiprocessor, and its
    shared memory is set to the largest size, which has room left for the short kernels."""
    return device.shared_bytes - 5 * 1024


def _stage_bytes(plan: Plan, form: Format) -> int:
    panels = 0 if plan.splits_x else plan.panels * form.panel_bytes
    tiles = ceil_div(plan.team_warps * TILE_ROWS * form.chunk_bytes, 128) * 128
    return _BARRIER_BYTES + panels + tiles


def _needed_bytes(plan: Plan, form: Format) -> int:
    """The teams' stages and their own x, and then the Meeting."""
    own_x = plan.splits_x * plan.team_chunks * form.panel_bytes
    posts = ceil_div(plan.team_warps, plan.cluster) * plan.cluster * plan.teams * plan.panels
    meeting = _BARRIER_BYTES + posts * TILE_ROWS * PANEL_COLUMNS * 4
    return plan.teams * (plan.stages * _stage_bytes(plan, form) + own_x) + plan.meets * meeting


def _widths(form: Format, n: int, device: Gpu) -> list[int]:
    if n <= PANEL_COLUMNS:
        return [4 if form.has_groups and n <= 4 else 8]
    widest = 64 if device.arch == 90 else 32  # only wgmma leaves the registers for 64
    return [width for width in (8, 16, 32, 64) if width <= widest and width < 2 * n]


def _ways(
    w: Matrix, slice_chunks: int, most_teams: int, device: Gpu
) -> Iterator[tuple[int, int, int]]:
    """A cluster's blocks, a block's teams and a team's chunks."""
    slices = ceil_div(w.chunks, slice_chunks)
    for share in sorted({ceil_div(slices, blocks) for blocks in range(1, slices + 1)}):
        yield 1, 1, min(share * slice_chunks, w.chunks)
    for teams in range(1, most_teams + 1) if slices > 1 and device.arch >= 90 else ():
        if slices % teams == 0 and slices // teams <= (_MOST_BLOCKS if device.arch == 90 else 1):
            yield slices // teams, teams, slice_chunks


def candidates(w: Matrix, n: int, slice_chunks: int, device: Gpu) -> Iterator[Plan]:
    for columns, warps in itertools.product(_widths(w.form, n, device), (16, 12, 8, 4)):
        # Fewer warps would wait for so much x. For more, see REGISTERS in matvec.cu.
        if columns == 64 and not 12 <= warps <= (12 if w.form.is_wide else 16):
            continue
        ways = _ways(w, slice_chunks, _MOST_WARPS // warps if columns <= 32 else 0, device)
        splitters = (False, True) if n <= PANEL_COLUMNS else (False,)
        for (cluster, teams, chunks), splits_x in itertools.product(ways, splitters):
            most = min(_MOST_STAGES if device.arch >= 90 else 2, chunks)
            for stages in range(most, min(2, chunks) - 1, -1):
                plan = Plan(columns, teams, warps, slice_chunks, chunks, stages, splits_x, cluster)
                if _needed_bytes(plan, w.form) <= shared_bytes(device):
                    yield plan
                    break


def _overlapped(first: float, second: float) -> float:
    return max(first, second) + _UNHIDDEN * min(first, second)


def microseconds(plan: Plan, w: Matrix, n: int, device: Gpu) -> float:
    form, warps = w.form, plan.teams * plan.team_warps
    effort = _WIDE if form.is_wide else 1 if form.has_groups else _UNGROUPED
    column = _COLUMN + _COLUMN_WARP * warps
    computing = effort * (_CHUNK + _CHUNK_WARP * warps + column * plan.columns)
    staged = plan.teams * _stage_bytes(plan, form)
    is_short = plan.stages < min(_MOST_STAGES, plan.team_chunks)
    chunk = _overlapped(computing, _FETCH_BYTE * staged) * (1 + _STALL * is_short)
    storing = _STORE * warps * plan.columns * ceil_div(plan.team_chunks, plan.slice_chunks)
    block = _BLOCK + _FIRST_BYTE * staged + plan.team_chunks * chunk + storing
    if plan.meets:
        block += _MEET_SLICE * plan.teams * plan.cluster * plan.panels
        block += (_MEET_CLUSTER + _MEET_WARP * plan.team_warps * plan.panels) * (plan.cluster > 1)
    if plan.splits_x:
        tasks, splitting = plan.team_chunks * ceil_div(n * form.chunk, 512), 0.0
        block += _SPLIT_ROUND * ceil_div(tasks, plan.team_warps) + _SPLIT_TASK * tasks * plan.teams
    else:
        splitting = _SPLIT + _SPLIT_ELEMENT * n * w.chunks * form.chunk
    over_y, along = plan.grid(w, n)
    places = usable_in_clusters(device, plan.cluster) // plan.cluster * plan.cluster
    busy = splitting + ceil_div(over_y * along, max(int(places), 1)) * block
    streaming = _STREAM_BYTE * w.rows * w.chunks * form.chunk_bytes
    adding = 0.0
    if partials := plan.partials(w):
        adding = _ADD + partials * (_ADD_SLICE + _ADD_ELEMENT * w.rows * n)
        adding += _THIRD_LAUNCH * (not plan.splits_x)
    return _CALL + _overlapped(busy, streaming) + adding


def _fastest(w: Matrix, n: int, slice_chunks: int, device: Gpu) -> tuple[float, Plan]:
    plans = candidates(w, n, slice_chunks, device)
    return min(((microseconds(p, w, n, device), p) for p in plans), key=lambda pair: pair[0])


def slice_lengths(w: Matrix) -> list[int]:
    return sorted({ceil_div(w.chunks, slices) for slices in range(1, _MOST_SLICES + 1)})


@lru_cache
def _slice_chunks(w: Matrix, device: Gpu) -> int:
    """The length that suits one column and a few dozen alike."""

    def cost(length: int) -> float:
        return _fastest(w, 1, length, device)[0] ** 2 * _fastest(w, 32, length, device)[0]

    return min(slice_lengths(w), key=cost)


@lru_cache(maxsize=4096)
def choose_plan(w: Matrix, n: int, device: Gpu) -> Plan:
    return _fastest(w, n, _slice_chunks(w, device), device)[1]
