"""How the kernels divide a product among blocks. Only `slice_chunks` bears on the bits of y."""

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
_NARROW_STAGES, _MOST_TURNS, _MOST_COLUMN_BLOCKS = 2, 2, 4

# Microseconds, or factors of them, from benchmarks/fit_plans.py on an H200.
_CALL = 0.912
_SPLIT, _SPLIT_ELEMENT = 0.217, 1.93e-06  # in split_x
_BLOCK = 1.07
_CHUNK, _CHUNK_WARP = 0.229, 0.0339
_COLUMN, _COLUMN_WARP = 0.00574, 0.00113
_WIDE, _UNGROUPED = 1.56, 0.692
_FETCH_BYTE = 5.81e-07  # for one multiprocessor
_FIRST_BYTE = 9.2e-06  # of the first stages, beside which nothing is computed
_STREAM_BYTE = 2.05e-07  # from memory, for the whole GPU
_STALL = 0.0148  # with too few stages
_UNHIDDEN = 0.306  # the share of the shorter of two things that adds to the longer
_STORE = 0.000371
_MEET_SLICE, _MEET_CLUSTER, _MEET_WARP = 0.00493, 0.316, 0.0139
_ADD, _ADD_SLICE, _ADD_ELEMENT = 0.528, 0.0419, 1.13e-06
_NARROW_CALL, _NARROW_CLUSTER, _NARROW_SLICE = 1.92, 0.171, 0.0171  # from here on, of narrow.cu
_NARROW_TURN, _NARROW_TASK = 0.128, 0.0314  # a warp's task is to split 512 elements
_NARROW_CHUNK, _NARROW_WARP = 0.123, 0.201  # for each warp of a scheduler
_NARROW_FIRST_BYTE = 6.39e-08  # for the whole GPU
_NARROW_UNFOLDED = 1.12  # for eight columns of a format with groups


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
    def effort(self) -> float:
        return _WIDE if self.is_wide else 1 if self.has_groups else _UNGROUPED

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
    is_narrow: bool  # a plan for narrow.cu
    cluster: int = 1  # blocks whose teams add up their slices among themselves

    @property
    def panels(self) -> int:
        return ceil_div(self.columns, PANEL_COLUMNS)

    @property
    def warps(self) -> int:
        return self.teams * self.team_warps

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
    panels = plan.panels * form.panel_bytes - (plan.columns == 4) * 2 * PANEL_COLUMNS * form.chunk
    tiles = ceil_div(plan.team_warps * TILE_ROWS * form.chunk_bytes, 128) * 128
    return _BARRIER_BYTES + tiles + panels


def meeting_bytes(plan: Plan) -> int:
    posts = ceil_div(plan.team_warps, plan.cluster) * plan.cluster * plan.teams * plan.panels
    return _BARRIER_BYTES + posts * TILE_ROWS * PANEL_COLUMNS * 4


def _tasks(plan: Plan, form: Format) -> int:
    """Of a block of narrow.cu."""
    return ceil_div(plan.teams * plan.team_chunks * plan.columns * form.chunk, 512)


def _needed_bytes(plan: Plan, form: Format) -> int:
    if not plan.is_narrow:
        stages = plan.teams * plan.stages * _stage_bytes(plan, form)
        return stages + plan.meets * meeting_bytes(plan)
    stages = plan.warps * plan.stages * TILE_ROWS * form.chunk_bytes
    columns = _tasks(plan, form) * 512 // form.chunk * (4 * form.chunk + 144)
    return meeting_bytes(plan) + stages + columns


def _widths(form: Format, n: int, device: Gpu) -> list[int]:
    if n <= PANEL_COLUMNS:
        return [4 if form.has_groups and n <= 4 else 8]
    widest = 64 if device.arch == 90 else 32  # only wgmma leaves the registers for 64
    return [width for width in (8, 16, 32, 64) if width <= widest and width < 2 * n]


def _meetings(slices: int, most_teams: int, device: Gpu) -> Iterator[tuple[int, int]]:
    """A cluster's blocks and a block's teams, with a team for each slice."""
    for teams in range(1, most_teams + 1):
        if slices % teams == 0 and slices // teams <= (_MOST_BLOCKS if device.arch == 90 else 1):
            yield slices // teams, teams


def _ways(
    w: Matrix, slice_chunks: int, most_teams: int, device: Gpu
) -> Iterator[tuple[int, int, int]]:
    """A cluster's blocks, a block's teams and a team's chunks."""
    slices = ceil_div(w.chunks, slice_chunks)
    for share in sorted({ceil_div(slices, blocks) for blocks in range(1, slices + 1)}):
        yield 1, 1, min(share * slice_chunks, w.chunks)
    if slices > 1 and device.arch >= 90:
        yield from ((*way, slice_chunks) for way in _meetings(slices, most_teams, device))


def _narrow_candidates(w: Matrix, n: int, slice_chunks: int, device: Gpu) -> Iterator[Plan]:
    """Each has all its blocks resident at once."""
    widths = [one for one in (1, 2, 4, 8) if one < 2 * n and n <= one * _MOST_COLUMN_BLOCKS]
    meetings = _meetings(ceil_div(w.chunks, slice_chunks), _MOST_WARPS, device)
    for columns, (cluster, teams) in itertools.product(widths, meetings):
        row_blocks = int(usable_in_clusters(device, cluster)) // cluster // ceil_div(n, columns)
        warps = ceil_div(w.rows // TILE_ROWS, max(row_blocks, 1))
        plan = Plan(
            columns, teams, warps, slice_chunks, slice_chunks, _NARROW_STAGES, True, cluster
        )
        fits = row_blocks and _needed_bytes(plan, w.form) <= shared_bytes(device)
        if fits and _tasks(plan, w.form) / _MOST_TURNS <= plan.warps <= _MOST_WARPS:
            yield plan


def candidates(w: Matrix, n: int, slice_chunks: int, device: Gpu) -> Iterator[Plan]:
    yield from _narrow_candidates(w, n, slice_chunks, device)
    for columns, warps in itertools.product(_widths(w.form, n, device), (16, 12, 8, 4)):
        # Fewer warps would wait for so much x. For more, see REGISTERS in matvec.cu.
        if columns == 64 and not 12 <= warps <= (12 if w.form.is_wide else 16):
            continue
        most_teams = _MOST_WARPS // warps if columns <= 32 else 0
        for cluster, teams, chunks in _ways(w, slice_chunks, most_teams, device):
            # Four teams hide each other's waits, and a third stage only slows them.
            most = min(_MOST_STAGES if device.arch >= 90 and teams < 4 else 2, chunks)
            for stages in range(most, min(2, chunks) - 1, -1):
                plan = Plan(columns, teams, warps, slice_chunks, chunks, stages, False, cluster)
                if _needed_bytes(plan, w.form) <= shared_bytes(device):
                    yield plan
                    break


def _overlapped(first: float, second: float) -> float:
    return max(first, second) + _UNHIDDEN * min(first, second)


def _narrow_microseconds(plan: Plan, w: Matrix) -> float:
    form, tasks = w.form, _tasks(plan, w.form)
    splitting = _NARROW_TURN * ceil_div(tasks, plan.warps) + _NARROW_TASK * tasks
    effort = form.effort * (_NARROW_UNFOLDED if form.has_groups and plan.columns > 4 else 1)
    chunk = effort * (_NARROW_CHUNK + _NARROW_WARP * ceil_div(plan.warps, 4))
    w_bytes = w.rows * w.chunks * form.chunk_bytes
    busy = splitting + _NARROW_FIRST_BYTE * w_bytes / plan.team_chunks + plan.team_chunks * chunk
    meeting = _NARROW_SLICE * plan.teams * plan.cluster + _NARROW_CLUSTER * (plan.cluster > 1)
    return _NARROW_CALL + _overlapped(busy, _STREAM_BYTE * w_bytes) + meeting


def microseconds(plan: Plan, w: Matrix, n: int, device: Gpu) -> float:
    if plan.is_narrow:
        return _narrow_microseconds(plan, w)
    form, warps = w.form, plan.warps
    column = _COLUMN + _COLUMN_WARP * warps
    computing = form.effort * (_CHUNK + _CHUNK_WARP * warps + column * plan.columns)
    staged = plan.teams * _stage_bytes(plan, form)
    is_short = plan.stages < min(_MOST_STAGES, plan.team_chunks)
    chunk = _overlapped(computing, _FETCH_BYTE * staged) * (1 + _STALL * is_short)
    storing = _STORE * warps * plan.columns * ceil_div(plan.team_chunks, plan.slice_chunks)
    block = _BLOCK + _FIRST_BYTE * staged + plan.team_chunks * chunk + storing
    if plan.meets:
        block += _MEET_SLICE * plan.teams * plan.cluster * plan.panels
        block += (_MEET_CLUSTER + _MEET_WARP * plan.team_warps * plan.panels) * (plan.cluster > 1)
    splitting = _SPLIT + _SPLIT_ELEMENT * n * w.chunks * form.chunk
    over_y, along = plan.grid(w, n)
    places = usable_in_clusters(device, plan.cluster) // plan.cluster * plan.cluster
    busy = splitting + ceil_div(over_y * along, max(int(places), 1)) * block
    streaming = _STREAM_BYTE * w.rows * w.chunks * form.chunk_bytes
    adding = 0.0
    if partials := plan.partials(w):
        adding = _ADD + partials * (_ADD_SLICE + _ADD_ELEMENT * w.rows * n)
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
