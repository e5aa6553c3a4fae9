"""`linear`, `_scaled_mm` and `_weight_int4pack_mm`."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import kernelgate

from .._devices import has_gpu
from .._engine import require
from .._int4 import codes_of, zeros_of
from .rows import TYPES

_INNER_K_TILES = 8  # as torchao packs


@kernelgate.kernel("gemm", arrays="torch", profile="half" if has_gpu() else "f32")
def linear(x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
    """By default cuBLAS may add the parts of a split K in 16 bits."""
    return functional.linear(x, w, bias)


def linear_f32_sums(x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
    settings = torch.backends.cuda.matmul
    names = [f"allow_{kind}_reduced_precision_reduction" for kind in ("fp16", "bf16")]
    try:
        for name in names:
            setattr(settings, name, False)
        return functional.linear(x, w, bias)
    finally:
        for name in names:
            setattr(settings, name, True)


def _declare_scaled_mm(name: str, profile: str) -> None:
    def takes(a: Tensor, b: Tensor, bias: Tensor | None, granularity: str, out_dtype: str) -> bool:
        n, k = b.shape
        require(a.dtype == torch.float8_e4m3fn, "it multiplies e4m3")
        if a.is_cpu:
            has_rows = granularity == "row" and torch.__version__ >= "2.13"
            return require(granularity == "tensor" or has_rows, "the CPU has no such scales")
        require(torch.cuda.get_device_capability() >= (9, 0), "it needs Hopper or later")
        if granularity == "block":
            require(profile == "promoted" and bias is None, "blocks have no bias and no fast sum")
            require(n % 128 == 0 and k % 512 == 0, "cuBLAS wants whole blocks, by fours along K")
            require(len(a) % 4 == 0, "with blocks, M is a multiple of 4")
        require(granularity != "row" or out_dtype == "bf16", "row scales give bf16")
        return require(n % 16 == 0 and k % 16 == 0, "N and K are multiples of 16")

    def scaled_mm(
        a: Tensor,
        b: Tensor,
        a_scale: Tensor,
        b_scale: Tensor,
        granularity: str,
        out_dtype: str,
        bias: Tensor | None = None,
    ) -> Tensor:
        if granularity == "block":
            a_scale = kernelgate.untimed(a_scale.T.contiguous).T
        options = {"out_dtype": TYPES[out_dtype], "use_fast_accum": profile == "fast"}
        try:
            return torch._scaled_mm(a, b.T, a_scale, b_scale.T, bias, **options)
        except RuntimeError as error:
            require("CUBLAS_STATUS_NOT_SUPPORTED" not in str(error), "cuBLAS has no such kernel")
            raise

    scaled_mm.__name__ = name
    kernelgate.kernel("scaled_gemm", arrays="torch", profile=profile, takes=takes)(scaled_mm)


def _int4_takes(x: Tensor, scales: Tensor, g_idx: Tensor | None, group: int) -> bool:
    require(g_idx is None and group in (32, 64, 128, 256), "groups of 32 to 256, and no g_idx")
    if x.is_cpu:
        return require(scales.shape[1] % 16 == 0, "N is a multiple of 16")
    require(x.dtype == torch.bfloat16, "it takes bf16")
    return require(x.shape[1] % (16 * _INNER_K_TILES) == 0, "K is a multiple of 128")


def _int4_packed(qweight: Tensor, qzeros: Tensor, scales: Tensor, packing: str) -> dict[str, Any]:
    """Its weight is (code - 8) · scale + offset."""
    codes = codes_of(qweight, packing).T
    if codes.is_cpu:
        packed = torch._convert_weight_to_int4pack_for_cpu(codes.int().contiguous(), 1)
    else:
        pairs = (codes[:, ::2] << 4 | codes[:, 1::2]).contiguous()
        packed = torch._convert_weight_to_int4pack(pairs, _INNER_K_TILES)
    offsets = (8 - zeros_of(qzeros, packing).to(scales.dtype)) * scales
    return {
        "packed": packed,
        "scales_and_offsets": torch.stack([scales, offsets], -1),
    }


def int4pack_mm(x: Tensor, packed: Tensor, scales_and_offsets: Tensor, group: int) -> Tensor:
    multiply = torch._weight_int4pack_mm_for_cpu if x.is_cpu else torch._weight_int4pack_mm
    return multiply(x, packed, group, scales_and_offsets)


if torch.cuda.is_available():
    kernelgate.kernel("gemm", arrays="torch")(linear_f32_sums)
    _declare_scaled_mm("scaled_mm_fast", "fast")
if torch.cuda.is_available() or not has_gpu():
    kernelgate.kernel(
        "int4_gemm", arrays="torch", profile="half", takes=_int4_takes, prepare=_int4_packed
    )(int4pack_mm)
    _declare_scaled_mm("scaled_mm", "promoted")
