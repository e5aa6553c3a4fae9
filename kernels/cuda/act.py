"""The trellis-quantized linear layer and its parts."""

import struct
from itertools import accumulate, pairwise

import cupy
import numpy as np

import kernelgate

from .act_plan import BLOCK, Plan, choose, excluding_more
from .launch import ceil_div, gpu, launch
from .rotate_quant import rotate

_CODEBOOKS = {"mcg": "Codebook::mcg", "3inst": "Codebook::three_inst", "mul1": "Codebook::mul1"}
_MOST_STAGES = 6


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


def _plan(x: cupy.ndarray, y: cupy.ndarray) -> tuple[Plan, list[int]]:
    """The plan, and where in the scratch its activations, decoded W, slots and scales end."""
    (rows, ic), oc = x.shape, y.shape[1]
    plan = choose(gpu(), rows, ic // BLOCK, oc // BLOCK)
    activations = ceil_div(rows, plan.tokens) * plan.tokens * ic * (1 if gpu().arch == 90 else 2)
    sizes = activations, ic * oc * plan.is_decoded, plan.slots * plan.tokens * BLOCK * 2, 4 * rows
    return plan, list(accumulate(sizes))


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
    plan, ends = _plan(x, y)
    a, decoded, slots, scale = (scratch[start:end] for start, end in pairwise([0, *ends]))
    trellis = f"{bits}, {_CODEBOOKS[codebook]}"
    decoding = (trellis, decoded) if plan.is_decoded else None
    rotate((x, s_in, rin, a, scale), plan.tokens, code, decoding)

    weights = decoded if plan.is_decoded else code
    pointers = (array.data.ptr for array in (weights, a, scale, rout, s_out, slots, y))
    sizes = len(x), x.shape[1] // BLOCK, y.shape[1] // BLOCK, plan.tokens.bit_length() - 1
    schedule = plan.whole_tiles, plan.split_tiles, plan.share
    shrink = 32 / (1 << (x.shape[1] - 1).bit_length())  # a product is under 448 * 4
    layer = np.void(struct.pack("7P7if0P", *pointers, *sizes, *schedule, shrink))
    multiply = _multiply_on_hopper if gpu().arch == 90 else _multiply_portably
    multiply(layer, plan, trellis, code_bytes=8 * (256 * bits + 32))
    if plan.slots:
        _finish(layer, plan, min(len(x), plan.tokens))


def _transposer_bytes(plan: Plan) -> int:
    return plan.tokens * (BLOCK + 8) * 2


def _multiply_portably(layer: np.void, plan: Plan, trellis: str, code_bytes: int) -> None:
    stages = 3 if plan.tokens < 64 else 2
    shared_bytes = max(stages * (code_bytes + plan.tokens * BLOCK * 2), _transposer_bytes(plan))
    name = f"product<{trellis}, {plan.tokens}>"
    launch(
        "act_portable.cu", name, plan.workers, 256, layer, shared_bytes=shared_bytes, overlap=True
    )


def _multiply_on_hopper(layer: np.void, plan: Plan, trellis: str, code_bytes: int) -> None:
    weights = "Decoded" if plan.is_decoded else f"Coded<{trellis}>"
    weight_bytes = BLOCK * BLOCK if plan.is_decoded else code_bytes
    stage_bytes = plan.tokens * BLOCK + ceil_div(weight_bytes + 3 * 8, 1024) * 1024
    gatherer_bytes = plan.cluster * (plan.tokens // plan.cluster | 1) * BLOCK * 2 + 8
    output_bytes = gatherer_bytes if plan.cluster > 1 else _transposer_bytes(plan)
    resident = ceil_div(plan.workers, gpu().multiprocessors)
    room = gpu().shared_bytes // resident - 1024 - output_bytes
    stages = min(room // stage_bytes, _MOST_STAGES)
    launch(
        "act_hopper.cu",
        f"product<{weights}, {plan.tokens}, {plan.cluster}>",
        plan.workers,
        384 if plan.tokens == 256 else 320,
        layer,
        stages,
        shared_bytes=max(stages * stage_bytes + output_bytes, excluding_more(gpu(), resident)),
        cluster=(plan.cluster, 1, 1) if plan.cluster > 1 else None,
        overlap=True,
    )


def _finish(layer: np.void, plan: Plan, tokens: int) -> None:
    blocks = plan.split_tiles
    rows_a_warp, parts = (1, 8) if blocks * tokens <= 16 * gpu().multiprocessors else (4, 3)
    warps = min(ceil_div(tokens, rows_a_warp), 8)
    grid = blocks, ceil_div(tokens, rows_a_warp * warps)
    name = f"finish<{rows_a_warp}, {parts}>"
    launch("act_finish.cu", name, grid, 32 * warps, layer, overlap=True)
