"""Launches `gemm`, `scaled_gemm`, `int4_gemm` and `fp4_gemm`: one product, and their `prepare`s."""

from dataclasses import replace
from typing import Any

import cupy
import numpy as np

import kernelgate

from ..runtime.gpu import ceil_div
from ..runtime.launch import gpu, launch
from ..runtime.type_names import type_name
from .formats import FP4, Format
from .plan import Plan, choose, in_strips, uses_wgmma
from .product import Epilogue, Matrix, arrange, multiply, multiply_strips
from .weights import Weights, address, repack, repack_int4


def _plan(
    x: cupy.ndarray,
    w: Weights,
    y: cupy.ndarray,
    scratch: int,
    granularity: str = "tensor",
    is_fast: bool = False,
) -> tuple[Plan, Format, Matrix | None]:
    """The plan and format, and if x must be copied, the copy. It follows the slots."""
    is_fp4 = w.layout in FP4.values() and x.itemsize == 1
    dtype, width = (y.dtype, 2 * x.shape[1]) if is_fp4 else (x.dtype, x.shape[1])
    form = Format(w.layout, type_name(dtype), granularity == "block")
    form = replace(form, x_type="FastE4m3") if is_fast and uses_wgmma(gpu(), form) else form
    plan = choose(gpu(), form, len(x), w.blocks, w.chunks)
    width = width if w.columns is None else len(w.columns)
    copy = Matrix.padded(scratch + plan.slot_bytes, len(x), width, dtype)
    return plan, form, copy if is_fp4 or w.columns is not None or copy.pitch != width else None


def _scratch_bytes(
    x: cupy.ndarray,
    packed: Weights,
    y: cupy.ndarray,
    granularity: str = "tensor",
    is_fast: bool = False,
) -> int:
    if not y.size:
        return 0
    plan, _, copy = _plan(x, packed, y, 0, granularity, is_fast)
    return copy.end if copy else plan.slot_bytes


def _run(
    x: cupy.ndarray,
    w: Weights,
    y: cupy.ndarray,
    scratch: cupy.ndarray,
    epilogue: Epilogue,
    x_scale: cupy.ndarray | None = None,
    is_fast: bool = False,
) -> None:
    if not y.size:
        return
    plan, form, copy = _plan(x, w, y, address(scratch), epilogue.granularity, is_fast)
    if copy and x_scale is not None:
        name, words = f"widen_fp4<{w.layout.group}>", x.size // 4
        arguments = x, x_scale, np.uint64(copy.address), np.int64(words)
        launch("gemm/arrange.cu", name, ceil_div(words, 256), 256, *arguments, overlap=True)
    elif copy:
        arrange(x, copy, w.columns)
    source = copy or Matrix.of(x)
    if strips := in_strips(gpu(), form, len(x), source.width, w.rows):
        multiply_strips(strips, form, source, w, Matrix.of(y), epilogue, bool(copy))
    else:  # a first launch is quicker without overlap, unless `finish` follows it
        overlap = bool(copy or plan.slot_bytes)
        multiply(plan, form, source, w, Matrix.of(y), epilogue, overlap, address(scratch))


@kernelgate.kernel(
    "gemm", arrays="cupy", prepare=lambda w: {"packed": repack(w)}, scratch=_scratch_bytes
)
def gemm(
    x: cupy.ndarray,
    packed: Weights,
    y: cupy.ndarray,
    scratch: cupy.ndarray,
    bias: cupy.ndarray | None = None,
) -> None:
    _run(x, packed, y, scratch, Epilogue(bias))


@kernelgate.kernel(
    "scaled_gemm",
    arrays="cupy",
    prepare=lambda b: {"packed": repack(b)},
    scratch=lambda a, packed, y, granularity: _scratch_bytes(a, packed, y, granularity),
)
def scaled_gemm(
    a: cupy.ndarray,
    packed: Weights,
    a_scale: cupy.ndarray,
    b_scale: cupy.ndarray,
    y: cupy.ndarray,
    scratch: cupy.ndarray,
    bias: cupy.ndarray | None = None,
    *,
    granularity: str,
    out_dtype: str | None = None,  # y carries its type
) -> None:
    _run(a, packed, y, scratch, Epilogue(bias, a_scale, b_scale, granularity))


@kernelgate.kernel(
    "scaled_gemm",
    arrays="cupy",
    profile="fast",
    prepare=lambda b: {"packed": repack(b)},
    scratch=lambda a, packed, y, granularity: _scratch_bytes(a, packed, y, granularity, True),
    takes=lambda b, granularity: b.dtype != np.int8 and granularity != "block",
)
def scaled_gemm_fast(
    a: cupy.ndarray,
    packed: Weights,
    a_scale: cupy.ndarray,
    b_scale: cupy.ndarray,
    y: cupy.ndarray,
    scratch: cupy.ndarray,
    bias: cupy.ndarray | None = None,
    *,
    granularity: str,
    out_dtype: str | None = None,
) -> None:
    """Leaves e4m3's sums in the tensor cores, as cuBLAS's fast accumulation and vLLM do."""
    _run(a, packed, y, scratch, Epilogue(bias, a_scale, b_scale, granularity), is_fast=True)


def _prepare_int4(
    qweight: cupy.ndarray,
    qzeros: cupy.ndarray,
    scales: cupy.ndarray,
    g_idx: cupy.ndarray | None = None,
    *,
    packing: str,
    group: int,
) -> dict[str, Any]:
    return {"packed": repack_int4(qweight, qzeros, scales, packing, group, g_idx)}


@kernelgate.kernel("int4_gemm", arrays="cupy", prepare=_prepare_int4, scratch=_scratch_bytes)
def int4_gemm(x: cupy.ndarray, packed: Weights, y: cupy.ndarray, scratch: cupy.ndarray) -> None:
    _run(x, packed, y, scratch, Epilogue())


@kernelgate.kernel(
    "fp4_gemm",
    arrays="cupy",
    prepare=lambda w, w_scale, format: {"packed": repack(w, FP4[format], w_scale)},
    scratch=_scratch_bytes,
)
def fp4_gemm(
    x: cupy.ndarray,
    packed: Weights,
    y: cupy.ndarray,
    scratch: cupy.ndarray,
    x_scale: cupy.ndarray | None = None,
    alpha: cupy.ndarray | None = None,
) -> None:
    _run(x, packed, y, scratch, Epilogue(channel_scales=alpha), x_scale)
