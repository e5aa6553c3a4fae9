"""The row codecs of ggml's CPU back end."""

import numpy as np

import kernelgate

from .library import backend

_FLOATS = {
    "f32": "ggml_cpu_fp32_to_fp32",
    "f16": "ggml_fp16_to_fp32_row",
    "bf16": "ggml_bf16_to_fp32_row",
}


@kernelgate.kernel("dequantize")
def dequantize(q: np.ndarray, y: np.ndarray, *, qtype: str) -> None:
    backend().call(_FLOATS.get(qtype, f"dequantize_row_{qtype}"), q, y, y.size)


@kernelgate.kernel("quantize", profile="search")
def quantize(x: np.ndarray, q: np.ndarray, *, qtype: str) -> None:
    backend().call(f"quantize_row_{qtype}", x, q, x.size)
