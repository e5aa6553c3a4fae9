"""How matvec.cu divides a product among blocks. Only `slice_chunks` bears on the bits of y."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

from kernelgate.kernels.cuda.launch import Gpu, ceil_div

PANEL_COLUMNS = 8
PANEL_BYTES = 4736
_MOST_SLICES = 32
_MOST_STAGES = 3
_BARRIER_BYTES = 128


@dataclass(frozen=True)
class Plan:
    block_rows: int
    block_columns: int
    slice_chunks: int
    partials: int  # blocks along cols: one for each slice, or one for them all
    stages: int
    shared_bytes: int


def _microseconds(blocks: int, chunks: int, columns: int, partials: int, device: Gpu) -> float:
    """Roughly, as on an H200, where blocks each take `chunks` of `columns` and leave `partials`."""
    block = (chunks + 2) * (0.4 + 0.017 * columns)  # its start and its stores count as two chunks
    adding = 1 + blocks * columns * 3e-4 if partials > 1 else 0
    return ceil_div(blocks, device.multiprocessors) * block + adding


def _slice_chunks(row_blocks: int, chunks: int, device: Gpu) -> int:
    """The length that suits the narrowest batch."""

    def duration(length: int) -> float:
        slices = ceil_div(chunks, length)
        return _microseconds(row_blocks * slices, length, PANEL_COLUMNS, slices, device)

    return min((ceil_div(chunks, slices) for slices in range(1, _MOST_SLICES + 1)), key=duration)


def _candidates(
    rows: int, chunks: int, n: int, chunk_bytes: int, device: Gpu
) -> Iterator[tuple[float, Plan]]:
    block_rows = 256 if device.shared_bytes > 128 * 1024 else 128
    row_blocks = ceil_div(rows, block_rows)
    slice_chunks = _slice_chunks(row_blocks, chunks, device)
    # Without wgmma, the operands of 64 columns do not fit in registers.
    for columns in (8, 16, 32, 64) if device.arch == 90 else (8, 16, 32):
        stage_bytes = block_rows * chunk_bytes + columns // PANEL_COLUMNS * PANEL_BYTES
        result_bytes = 4 * columns * (block_rows + 4)
        room = device.shared_bytes - _BARRIER_BYTES - result_bytes
        stages = min(_MOST_STAGES, room // stage_bytes)
        if stages < 2:
            return
        for length in chunks, slice_chunks:
            partials = ceil_div(chunks, length)
            blocks = row_blocks * ceil_div(n, columns) * partials
            shared_bytes = stages * stage_bytes + result_bytes
            # Blocks start as room appears, and two would share a multiprocessor if they fitted.
            if blocks <= device.multiprocessors:
                shared_bytes = max(shared_bytes, device.shared_bytes // 2 + 1024)
            plan = Plan(block_rows, columns, slice_chunks, partials, stages, shared_bytes)
            yield _microseconds(blocks, length, columns, partials, device), plan


@lru_cache
def choose_plan(rows: int, chunks: int, n: int, chunk_bytes: int, device: Gpu) -> Plan:
    """chunk_bytes: what one chunk of a row takes, repacked."""
    return min(_candidates(rows, chunks, n, chunk_bytes, device), key=lambda pair: pair[0])[1]
