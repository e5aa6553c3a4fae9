"""The trellis-quantized linear layer and its parts."""

import struct

import cupy
import numpy as np

import kernelgate
from kernelgate.kernels.cuda.act_plan import BLOCK, Plan, choose
from kernelgate.kernels.cuda.launch import ceil_div, gpu, launch

_CODEBOOKS = {"mcg": "Codebook::mcg", "3inst": "Codebook::three_inst", "mul1": "Codebook::mul1"}
_EXCHANGE_BYTES = 4 * 37 * 16
_MOST_STAGES = 6
_ROTATING_WARPS = 16  # to a multiprocessor; more gain nothing
_SMALL_CODE_BYTES = 2 << 20


@kernelgate.kernel("cast_e4m3", arrays="cupy")
def cast_e4m3(x: cupy.ndarray, a: cupy.ndarray) -> None:
    launch("cast_e4m3.cu", "cast_e4m3", ceil_div(x.size, 4 * 256), 256, x, a, np.int64(x.size))


@kernelgate.kernel("trellis_decode", arrays="cupy")
def trellis_decode(
    code: cupy.ndarray, w: cupy.ndarray, *, bits: int, codebook: str = "mcg"
) -> None:
    down, across, _ = code.shape
    name = f"trellis_decode<{bits}, {_CODEBOOKS[codebook]}>"
    tiles = down * across
    launch("trellis_decode.cu", name, ceil_div(tiles, 32), 256, code, w, tiles, across)


def _excluding_more(resident: int) -> int:
    """Shared memory that keeps any block beyond `resident` off a multiprocessor.

    A kernel that starts early would otherwise bunch up on the first ones to fall free.
    """
    reserved = 1024  # by the driver, for each block
    return (gpu().shared_bytes + reserved) // (resident + 1) - reserved + 128


def _rotate(
    x: cupy.ndarray,
    s_in: cupy.ndarray,
    rin: cupy.ndarray,
    a: cupy.ndarray,
    scale: cupy.ndarray,
    tile_tokens: int = 0,
    upcoming: cupy.ndarray | None = None,
) -> None:
    rows, chunks = len(x), x.shape[1] // BLOCK
    # A warp takes four chunks a pass, and holding more passes leaves registers for fewer warps.
    held, most_warps = (1, 24) if chunks <= 4 * 24 else (3, 12)
    warps = min(ceil_div(chunks, 4 * held), most_warps)
    rows_each = ceil_div(rows, gpu().multiprocessors)
    resident = min(ceil_div(_ROTATING_WARPS, warps), most_warps // warps, rows_each)
    launch(
        "rotate_quant.cu",
        f"rotate_quant<{held}, {'true' if tile_tokens else 'false'}>",
        min(rows, resident * gpu().multiprocessors),
        32 * warps,
        *(x, s_in, rin, a, scale, rows, chunks, tile_tokens.bit_length() - 1),
        *(upcoming, 0 if upcoming is None else upcoming.nbytes),
        shared_bytes=max(warps * _EXCHANGE_BYTES, _excluding_more(resident) * (rows_each > 1)),
        overlap=True,
    )


@kernelgate.kernel("rotate_quant", arrays="cupy")
def rotate_quant(
    x: cupy.ndarray, s_in: cupy.ndarray, rin: cupy.ndarray, a: cupy.ndarray, scale: cupy.ndarray
) -> None:
    _rotate(x, s_in, rin, a, scale)


def _plan(x: cupy.ndarray, y: cupy.ndarray) -> tuple[Plan, list[int]]:
    """The plan, and where in the scratch its activations, slots and scales end."""
    rows, ic = x.shape
    plan = choose(gpu(), rows, ic // BLOCK, y.shape[1] // BLOCK)
    activations = ceil_div(rows, plan.tokens) * plan.tokens * ic * (1 if gpu().arch == 90 else 2)
    slots = activations + plan.slots * plan.tokens * BLOCK * 2
    return plan, [activations, slots, slots + 4 * rows]


def _scratch_bytes(x: cupy.ndarray, y: cupy.ndarray) -> int:
    return _plan(x, y)[1][-1]


@kernelgate.kernel("act", arrays="cupy", scratch=_scratch_bytes)
def act(
    x: cupy.ndarray,
    code: cupy.ndarray,
    s_in: cupy.ndarray,
    rin: cupy.ndarray,
    rout: cupy.ndarray,
    s_out: cupy.ndarray,
    y: cupy.ndarray,
    scratch: cupy.ndarray,
    *,
    bits: int,
    codebook: str = "mcg",
) -> None:
    plan, (a_end, slots_end, _) = _plan(x, y)
    a, slots, scale = scratch[:a_end], scratch[a_end:], scratch[slots_end:]
    _rotate(x, s_in, rin, a, scale, plan.tokens, code if code.nbytes <= _SMALL_CODE_BYTES else None)

    pointers = (array.data.ptr for array in (code, a, scale, rout, s_out, slots, y))
    sizes = len(x), x.shape[1] // BLOCK, y.shape[1] // BLOCK
    schedule = plan.whole_tiles, plan.split_tiles, plan.share
    shrink = 32 / (1 << (x.shape[1] - 1).bit_length())  # a product is under 448 * 4
    layer = np.void(struct.pack("7P6if0P", *pointers, *sizes, *schedule, shrink))
    _multiply(layer, plan, bits, codebook)
    if plan.slots:
        _finish(layer, plan, min(len(x), plan.tokens))


def _finish(layer: np.void, plan: Plan, tokens: int) -> None:
    blocks = plan.split_tiles
    rows_a_warp, parts = (1, 8) if blocks * tokens <= 16 * gpu().multiprocessors else (4, 3)
    warps = min(ceil_div(tokens, rows_a_warp), 8)
    grid = blocks, ceil_div(tokens, rows_a_warp * warps)
    name = f"finish<{rows_a_warp}, {parts}>"
    launch("act_finish.cu", name, grid, 32 * warps, layer, plan.tokens, overlap=True)


def _multiply(layer: np.void, plan: Plan, bits: int, codebook: str) -> None:
    instance = f"{bits}, {_CODEBOOKS[codebook]}, {plan.tokens}"
    code_bytes = 8 * (256 * bits + 32)
    transposer_bytes = plan.tokens * (BLOCK + 8) * 2
    if gpu().arch != 90:
        stages = 3 if plan.tokens < 64 else 2
        shared_bytes = max(stages * (code_bytes + plan.tokens * BLOCK * 2), transposer_bytes)
        launch(
            "act_portable.cu",
            f"product<{instance}>",
            plan.workers,
            256,
            layer,
            shared_bytes=shared_bytes,
            overlap=True,
        )
        return

    stage_bytes = plan.tokens * BLOCK + ceil_div(code_bytes + 3 * 8, 1024) * 1024
    gatherer_bytes = 2 * transposer_bytes - transposer_bytes // plan.cluster + 16
    per_multiprocessor = ceil_div(plan.workers, gpu().multiprocessors)
    room = gpu().shared_bytes // per_multiprocessor - 1024 - gatherer_bytes
    stages = min(room // stage_bytes, _MOST_STAGES)
    launch(
        "act_hopper.cu",
        f"product<{instance}, {plan.cluster}>",
        plan.workers,
        384 if plan.tokens == 256 else 320,
        layer,
        stages,
        shared_bytes=max(
            stages * stage_bytes + gatherer_bytes, _excluding_more(per_multiprocessor)
        ),
        cluster=(plan.cluster, 1, 1) if plan.cluster > 1 else None,
        overlap=True,
    )
