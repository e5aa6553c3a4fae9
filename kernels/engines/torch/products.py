"""`linear`, `_scaled_mm`, `_weight_int4pack_mm`, and the activations of a gated MLP."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import kernelgate

from .._engine import require
from .._int4 import codes_of, zeros_of
from .rows import TYPES

_INNER_K_TILES = 8  # as torchao packs


@kernelgate.kernel("gemm", arrays="torch", profile="half")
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


@kernelgate.kernel(
    "glu", arrays="torch", takes=lambda limit, alpha, beta: (limit, alpha, beta) == (None, 1, 0)
)
def glu(gate: Tensor, up: Tensor, kind: str) -> Tensor:
    if kind == "silu":
        return functional.silu(gate) * up
    return functional.gelu(gate, approximate="tanh" if kind == "gelu_tanh" else "none") * up


def _declare_scaled_mm(name: str, profile: str) -> None:
    def takes(a: Tensor, b: Tensor, bias: Tensor | None, granularity: str, out_dtype: str) -> bool:
        n, k = b.shape
        require(torch.cuda.get_device_capability() >= (9, 0), "it needs Hopper or later")
        require(a.dtype == torch.float8_e4m3fn, "it multiplies e4m3")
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
            a_scale = a_scale.T.contiguous().T
        options = {"out_dtype": TYPES[out_dtype], "use_fast_accum": profile == "fast"}
        try:
            return torch._scaled_mm(a, b.T, a_scale, b_scale.T, bias, **options)
        except RuntimeError as error:
            require("CUBLAS_STATUS_NOT_SUPPORTED" not in str(error), "cuBLAS has no such kernel")
            raise

    scaled_mm.__name__ = name
    kernelgate.kernel("scaled_gemm", arrays="torch", profile=profile, takes=takes)(scaled_mm)


def _int4_takes(x: Tensor, scales: Tensor, g_idx: Tensor | None, group: int) -> bool:
    require(x.dtype == torch.bfloat16 and g_idx is None, "it takes bf16, and no g_idx")
    require(group in (32, 64, 128, 256), "groups are of 32 to 256")
    return require(x.shape[1] % (16 * _INNER_K_TILES) == 0, "K is a multiple of 128")


def _int4_packed(qweight: Tensor, qzeros: Tensor, scales: Tensor, packing: str) -> dict[str, Any]:
    """Its weight is (code - 8) · scale + offset."""
    codes = codes_of(qweight, packing).T
    pairs = (codes[:, ::2] << 4 | codes[:, 1::2]).contiguous()
    offsets = (8 - zeros_of(qzeros, packing).to(scales.dtype)) * scales
    return {
        "packed": torch._convert_weight_to_int4pack(pairs, _INNER_K_TILES),
        "scales_and_offsets": torch.stack([scales, offsets], -1),
    }


def int4pack_mm(x: Tensor, packed: Tensor, scales_and_offsets: Tensor, group: int) -> Tensor:
    return torch._weight_int4pack_mm(x, packed, group, scales_and_offsets)


if torch.cuda.is_available():
    kernelgate.kernel("gemm", arrays="torch")(linear_f32_sums)
    kernelgate.kernel(
        "int4_gemm", arrays="torch", profile="half", takes=_int4_takes, prepare=_int4_packed
    )(int4pack_mm)
    _declare_scaled_mm("scaled_mm", "promoted")
    _declare_scaled_mm("scaled_mm_fast", "fast")
