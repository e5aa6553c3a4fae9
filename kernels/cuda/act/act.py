"""Launches `act`, `trellis_decode` and `cast_e4m3`. plan.py chooses how `act` is tiled."""

import struct
from itertools import accumulate, pairwise

import cupy
import numpy as np

import kernelgate

from ..runtime.gpu import ceil_div, next_power_of_two
from ..runtime.launch import gpu, launch
from .plan import BLOCK, Plan, choose, shared_memory
from .rotate_quant import rotate

_CODEBOOKS = {"mcg": "Codebook::mcg", "3inst": "Codebook::three_inst", "mul1": "Codebook::mul1"}


def _trellis(bits: int, half_bit: bool, codebook: str) -> str:
    """The template arguments of trellis.cuh."""
    return f"{2 * bits + half_bit}, {_CODEBOOKS[codebook]}"


@kernelgate.kernel("cast_e4m3", arrays="cupy")
def cast_e4m3(x: cupy.ndarray, a: cupy.ndarray) -> None:
    launch("act/cast_e4m3.cu", "cast_e4m3", ceil_div(x.size, 4 * 256), 256, x, a, np.int64(x.size))


@kernelgate.kernel("trellis_decode", arrays="cupy")
def trellis_decode(
    code: cupy.ndarray, w: cupy.ndarray, *, bits: int, codebook: str = "mcg", half_bit: bool = False
) -> None:
    down, across, _ = code.shape
    name = f"trellis_decode<{_trellis(bits, half_bit, codebook)}>"
    tiles = down * across
    launch("act/trellis_decode.cu", name, ceil_div(tiles, 32), 256, code, w, tiles, across)


def _plan(x: cupy.ndarray, y: cupy.ndarray, bits: float) -> tuple[Plan, list[int]]:
    """The plan, and where in the scratch its activations, decoded W, slots and scales end."""
    (rows, ic), oc = x.shape, y.shape[1]
    plan = choose(gpu(), rows, ic // BLOCK, oc // BLOCK, bits)
    activations = ceil_div(rows, plan.tokens) * plan.tokens * ic * (1 if gpu().arch == 90 else 2)
    sizes = activations, ic * oc * plan.is_decoded, plan.slots * plan.tokens * BLOCK * 2, 4 * rows
    return plan, list(accumulate(sizes))


def _scratch_bytes(x: cupy.ndarray, y: cupy.ndarray, bits: int, half_bit: bool = False) -> int:
    return _plan(x, y, bits + half_bit / 2)[1][-1]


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
    half_bit: bool = False,
) -> None:
    width = bits + half_bit / 2
    plan, ends = _plan(x, y, width)
    a, decoded, slots, scale = (scratch[start:end] for start, end in pairwise([0, *ends]))
    trellis = _trellis(bits, half_bit, codebook)
    decoding = (trellis, decoded) if plan.is_decoded else None
    rotate((x, s_in, rin, a, scale), plan.tokens, code, decoding)

    weights = decoded if plan.is_decoded else code
    pointers = (array.data.ptr for array in (weights, a, scale, rout, s_out, slots, y))
    tiles = ceil_div(len(x), plan.tokens), y.shape[1] // BLOCK, x.shape[1] // BLOCK
    schedule = *tiles, plan.whole_tiles, plan.split_tiles, plan.share
    sizes = len(x), plan.tokens.bit_length() - 1
    shrink = 32 / next_power_of_two(x.shape[1])  # a product is under 448 * 4
    layer = struct.pack("6i7P2if0P", *schedule, *pointers, *sizes, shrink)
    multiply = _multiply_on_hopper if gpu().arch == 90 else _multiply_portably
    multiply(layer, plan, trellis, *shared_memory(plan, gpu(), width))
    if plan.slots:
        _finish(layer, plan, min(len(x), plan.tokens))


def _multiply_portably(layer: bytes, plan: Plan, trellis: str, stages: int, shared: int) -> None:
    name = f"product<{trellis}, {plan.tokens}, {stages}>"
    launch("act/portable.cu", name, plan.workers, 256, layer, shared_bytes=shared, overlap=True)


def _multiply_on_hopper(layer: bytes, plan: Plan, trellis: str, stages: int, shared: int) -> None:
    weights = "Decoded" if plan.is_decoded else f"Coded<{trellis}>"
    launch(
        "act/hopper.cu",
        f"product<{weights}, {plan.tokens}, {plan.cluster}>",
        plan.workers,
        384 if plan.tokens == 256 else 320,
        layer,
        stages,
        shared_bytes=shared,
        cluster=(plan.cluster, 1, 1) if plan.cluster > 1 else None,
        overlap=True,
    )


def _finish(layer: bytes, plan: Plan, tokens: int) -> None:
    blocks = plan.split_tiles
    rows_a_warp, parts = (1, 8) if blocks * tokens <= 16 * gpu().multiprocessors else (4, 3)
    warps = min(ceil_div(tokens, rows_a_warp), 8)
    grid = blocks, ceil_div(tokens, rows_a_warp * warps)
    name = f"finish<{rows_a_warp}, {parts}>"
    launch("act/finish.cu", name, grid, 32 * warps, layer, overlap=True)
