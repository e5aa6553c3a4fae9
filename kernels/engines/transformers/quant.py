"""GGUF's blocks in plain PyTorch, and the quantizer of fine-grained fp8."""

from types import SimpleNamespace
from typing import Any

import gguf
import torch
from torch import Tensor

import kernelgate

from .._engine import require
from . import TRANSFORMERS
from ._models import holding


def _type_id(qtype: str) -> int:
    return int(gguf.GGMLQuantizationType[qtype.upper()])


def _decodes(qtype: str) -> bool:
    known = TRANSFORMERS.find("integrations.gguf.dequant:GGML_BLOCK")
    return require(_type_id(qtype) in known, "it does not decode this type")


@kernelgate.kernel("dequantize", arrays="torch", takes=_decodes)
def gguf_dequantize(q: Tensor, qtype: str) -> Tensor:
    values = TRANSFORMERS.call("integrations.gguf.dequant:dequantize", q, _type_id(qtype))
    return values.reshape(len(q), -1)


def _linear(w: Tensor, qtype: str) -> dict[str, Any]:
    values, size = gguf.GGML_QUANT_SIZES[_type_id(qtype)]
    sizes = w.shape[1] // size * values, len(w)
    linear = TRANSFORMERS.call("integrations.gguf.utils:GgufLinear", *sizes, _type_id(qtype))
    # Else it would fetch another project's kernel from the hub.
    TRANSFORMERS.find("integrations.gguf.kernels")._gguf_kernel = False
    return {"linear": holding(linear, weight=w)}


def _linear_takes(x: Tensor, qtype: str) -> bool:
    few = TRANSFORMERS.find("integrations.gguf.utils:MAX_GEMV_ROWS")
    return _decodes(qtype) and require(len(x) > few, "few rows go to a kernel from the hub")


@kernelgate.kernel("matvec", arrays="torch", takes=_linear_takes, prepare=_linear)
def gguf_linear(x: Tensor, linear: Any) -> Tensor:
    return linear(x)


@kernelgate.kernel(
    "scaled_quant", arrays="torch", takes=lambda format: require(format == "e4m3", "it makes e4m3")
)
def fp8_quantize(x: Tensor, format: str, group: int, rule: str | None = None) -> dict[str, Tensor]:
    """Its blocks of weights are here one row high."""
    config = SimpleNamespace(weight_block_size=(1, group), scale_fmt="ue8m0" if rule else "float")
    owner = SimpleNamespace(quantization_config=config)
    made = TRANSFORMERS.call("integrations.finegrained_fp8:Fp8Quantize", owner).convert({"x": x})
    return {"a": made["x"], "scale": made["x_scale_inv"].to(torch.float32)}
