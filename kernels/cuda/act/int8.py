"""`act` in profile int8, which only `mul1` has. int8.cu has the idea."""

import cupy

import kernelgate

from ..runtime.gpu import ceil_div
from ..runtime.launch import gpu, launch
from ..runtime.schedule import excluding_more
from .plan import BLOCK, code_bytes
from .rotate_quant import rotate

_TOKENS = 8
_SHEET_INPUTS = 1 << 15
_MOST_WARPS = 8  # more gain nothing, and each has its own atomics


def _sheets(x: cupy.ndarray) -> int:
    """How many int32 sums an output takes."""
    return ceil_div(x.shape[1], _SHEET_INPUTS)


def _scratch_bytes(x: cupy.ndarray, y: cupy.ndarray) -> int:
    """The sums, the activations and their scales."""
    return int(4 * _sheets(x) * y.size + x.size + 4 * len(x))


@kernelgate.kernel("act", arrays="cupy", profile="int8", scratch=_scratch_bytes)
def act_int8(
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
    if codebook != "mul1":
        raise kernelgate.Unsupported(f"profile int8 is for mul1, not {codebook}")
    (rows, ic), blocks, a_at = x.shape, y.shape[1] // BLOCK, 4 * _sheets(x) * y.size
    sums, a, scale = scratch[:a_at], scratch[a_at:], scratch[a_at + x.size :]
    rotate((x, s_in, rin, a, scale), code=code, sums=sums)

    warp_bytes = code_bytes(bits + half_bit / 2)
    warps = min(gpu().shared_bytes // warp_bytes, _MOST_WARPS)
    warps = warps // 4 * 4 or warps
    launch(
        "act/int8.cu",
        f"product_int8<{2 * bits + half_bit}>",
        gpu().multiprocessors,
        32 * warps,
        *(code, a, sums, rows, 2 * ic // BLOCK, blocks),
        shared_bytes=max(warps * warp_bytes, excluding_more(gpu(), 1)),
        overlap=True,
    )
    launch(
        "act/int8.cu",
        "finish_int8",
        ceil_div(rows, _TOKENS) * blocks,
        32 * min(rows, _TOKENS),
        *(sums, scale, rout, s_out, y, rows, blocks, _sheets(x)),
        overlap=True,
    )
