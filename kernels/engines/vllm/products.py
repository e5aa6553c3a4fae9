"""vLLM's products and quantizers: Triton's, CUTLASS's and Marlin."""

from typing import Any

import torch
from torch import Tensor

import kernelgate

from .._engine import require
from .._int4 import zeros_of
from ..torch.rows import TYPES
from . import VLLM

_QUANTIZATION = "model_executor.layers.quantization"
_FP8, _MARLIN = (f"{_QUANTIZATION}.utils.{name}_utils" for name in ("fp8", "marlin"))
_AWQ_SPLITS = 8  # auto_awq.py passes its pack factor


@kernelgate.kernel("gemm", arrays="torch", batch_invariant=True)
def linear_batch_invariant(x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
    entry = "model_executor.determinism.batch_invariant:linear_batch_invariant"
    return VLLM.call(entry, x, w, bias)


@kernelgate.kernel(
    "scaled_gemm",
    arrays="torch",
    takes=lambda a, bias, granularity: (
        a.dtype == torch.float8_e4m3fn and granularity == "block" and bias is None
    ),
)
def triton_block_fp8(
    a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, out_dtype: str
) -> Tensor:
    entry = f"{_FP8}:w8a8_triton_block_scaled_mm"
    return VLLM.call(entry, a, b, a_scale, b_scale, [128, 128], TYPES[out_dtype])


def _declare_cutlass(name: str, profile: str, blocks: bool) -> None:
    def takes(a: Tensor, b: Tensor, bias: Tensor | None, granularity: str) -> bool:
        require((granularity == "block") == blocks, "its other kernel has this granularity")
        if blocks:
            require(a.dtype == torch.float8_e4m3fn and bias is None, "blocks are e4m3, no bias")
        return require(not any(n % 16 for n in b.shape), "N and K are multiples of 16")

    def cutlass(
        a: Tensor,
        b: Tensor,
        a_scale: Tensor,
        b_scale: Tensor,
        out_dtype: str,
        bias: Tensor | None = None,
    ) -> Tensor:
        scales = kernelgate.untimed(a_scale.T.contiguous).T, b_scale.T
        return VLLM.call("_custom_ops:cutlass_scaled_mm", a, b.T, *scales, TYPES[out_dtype], bias)

    cutlass.__name__ = name
    kernelgate.kernel("scaled_gemm", arrays="torch", profile=profile, takes=takes)(cutlass)


_declare_cutlass("cutlass", "fast", blocks=False)
_declare_cutlass("cutlass_block", "promoted", blocks=True)


def _quantizer_takes(x: Tensor, format: str, group: int, rule: str | None) -> bool:
    per_row = group == x.shape[1] and rule != "ceil" and format in ("e4m3", "int8")
    return require(per_row or (format, group) == ("e4m3", 128), "rows, or e4m3 in groups of 128")


@kernelgate.kernel("scaled_quant", arrays="torch", takes=_quantizer_takes)
def quantize(x: Tensor, format: str, group: int, rule: str | None = None) -> dict[str, Tensor]:
    if format == "int8":
        a, scale, _ = VLLM.call("_custom_ops:scaled_int8_quant", x)
    elif group == 128:
        entry = f"{_FP8}:per_token_group_quant_fp8"
        a, scale = VLLM.call(entry, x, group, use_ue8m0=rule == "ceil")
    else:
        a, scale = VLLM.call("_custom_ops:scaled_fp8_quant", x, use_per_token_if_dynamic=True)
    return {"a": a, "scale": scale}


@kernelgate.kernel("cast_e4m3", arrays="torch")
def static_fp8(x: Tensor) -> Tensor:
    one = kernelgate.untimed(lambda: torch.ones(1, device=x.device))
    return VLLM.call("_custom_ops:scaled_fp8_quant", x.reshape(len(x), -1), one)[0].view_as(x)


def _takes_groups(x: Tensor, g_idx: Tensor | None, group: int) -> bool:
    require(x.itemsize == 2 and g_idx is None, "it takes 16 bits, and no g_idx")
    return require(group in (32, 64, 128, x.shape[1]), "groups are of 32, 64, 128 or K")


@kernelgate.kernel(
    "int4_gemm",
    arrays="torch",
    profile="half",
    takes=lambda x, g_idx, group, packing: (
        require(packing == "awq" and x.dtype == torch.float16, "it is for AWQ in f16")
        and _takes_groups(x, g_idx, group)
    ),
)
def triton_awq(x: Tensor, qweight: Tensor, qzeros: Tensor, scales: Tensor) -> Tensor:
    entry = f"{_QUANTIZATION}.awq_triton:awq_gemm_triton"
    return VLLM.call(entry, x, qweight, scales, qzeros, _AWQ_SPLITS)


def _marlin_takes(x: Tensor, scales: Tensor, g_idx: Tensor | None, group: int) -> bool:
    k, n = x.shape[1], scales.shape[1]
    fits, _ = VLLM.call(f"{_MARLIN}:check_marlin_supports_shape", n, k, k, group)
    return _takes_groups(x, g_idx, group) and require(fits, "N is in 64s, and K in 128s")


def _marlin_packed(
    qweight: Tensor, qzeros: Tensor, scales: Tensor, packing: str, group: int
) -> dict[str, Any]:
    groups, n = scales.shape
    k, zeros = groups * group, zeros_of(qzeros, packing).int()
    packed = {
        "weight": VLLM.call(f"_custom_ops:{packing}_marlin_repack", qweight, k, n, 4),
        "weight_scale": VLLM.call(f"{_MARLIN}:marlin_permute_scales", scales, k, n, group),
        "weight_zp": VLLM.call(f"{_MARLIN}:marlin_zero_points", zeros, groups, n, 4),
        "workspace": VLLM.call(f"{_MARLIN}:marlin_make_workspace_new", scales.device),
        "wtype": VLLM.find("scalar_type:scalar_types.uint4"),
    }
    return {"packed": packed | {"input_size_per_partition": k, "output_size_per_partition": n}}


@kernelgate.kernel(
    "int4_gemm", arrays="torch", profile="half", takes=_marlin_takes, prepare=_marlin_packed
)
def marlin(x: Tensor, packed: Any) -> Tensor:
    return VLLM.call(f"{_MARLIN}:apply_gptq_marlin_linear", x, **packed)


def _marlin_fp4_takes(x: Tensor, x_scale: Tensor | None, alpha: Tensor | None, format: str) -> bool:
    require(x_scale is None and x.dtype == torch.bfloat16, "x is bf16")
    return require(format == "nvfp4" or alpha is None, "mxfp4 has no alpha")


def _marlin_fp4_layer(
    w: Tensor, w_scale: Tensor, format: str, alpha: Tensor | None = None
) -> dict[str, Any]:
    weights = {"weight": w, "weight_scale": w_scale}
    if format == "nvfp4":
        weights["weight_scale"] = w_scale.view(torch.float8_e4m3fn)
        weights["weight_global_scale"] = torch.ones(1, device=w.device) if alpha is None else alpha
    layer = torch.nn.Module()
    for name, tensor in weights.items():
        setattr(layer, name, torch.nn.Parameter(tensor.clone(), requires_grad=False))
    layer.output_size_per_partition, layer.input_size_per_partition = len(w), 2 * w.shape[1]
    layer.params_dtype = torch.bfloat16
    VLLM.call(f"{_MARLIN}_fp4:prepare_fp4_layer_for_marlin", layer)
    layer.workspace = VLLM.call(f"{_MARLIN}:marlin_make_workspace_new", w.device)
    return {"layer": layer}


@kernelgate.kernel(
    "fp4_gemm", arrays="torch", profile="half", takes=_marlin_fp4_takes, prepare=_marlin_fp4_layer
)
def marlin_fp4(x: Tensor, layer: Any) -> Tensor:
    return VLLM.call(
        f"{_MARLIN}_fp4:apply_fp4_marlin_linear",
        *(x, layer.weight, layer.weight_scale, getattr(layer, "weight_global_scale", None)),
        workspace=layer.workspace,
        size_n=layer.output_size_per_partition,
        size_k=layer.input_size_per_partition,
    )
