"""The row codecs of ggml's CPU back end."""

import numpy as np

import kernelgate

from .._engine import require
from .library import backend, has

_FLOATS = {
    "f32": "ggml_cpu_fp32_to_fp32",
    "f16": "ggml_fp16_to_fp32_row",
    "bf16": "ggml_bf16_to_fp32_row",
}
_FP4_BLOCKS = {"mxfp4": (32, 1), "nvfp4": (64, 4)}  # a block's values, and its scales


@kernelgate.kernel("dequantize")
def dequantize(q: np.ndarray, y: np.ndarray, *, qtype: str) -> None:
    backend().call(_FLOATS.get(qtype, f"dequantize_row_{qtype}"), q, y, y.size)


@kernelgate.kernel("quantize", profile="search")
def quantize(x: np.ndarray, q: np.ndarray, *, qtype: str) -> None:
    backend().call(f"quantize_row_{qtype}", x, q, x.size)


@kernelgate.kernel("cast_e4m3", takes=lambda: has("quantize_row_f8_e4m3"))
def cast_e4m3(x: np.ndarray, a: np.ndarray) -> None:
    backend().call("quantize_row_f8_e4m3", x, a, x.size)


def _takes_fp4(
    x: np.ndarray, format: str, global_scale: np.ndarray | None, rule: str | None
) -> bool:
    require(format in _FP4_BLOCKS, "of these formats it has mxfp4 and nvfp4")
    require(global_scale is None and rule != "ceil", "no global scale, and exponents round down")
    return require(x.shape[1] % _FP4_BLOCKS[format][0] == 0, "a row is whole blocks")


@kernelgate.kernel("scaled_quant", takes=_takes_fp4)
def quantize_fp4(x: np.ndarray, a: np.ndarray, scale: np.ndarray, format: str, group: int) -> None:
    """A block has its scales first. A group's byte j holds its codes j and j + group / 2."""
    values, scales = _FP4_BLOCKS[format]
    blocks = np.empty((x.size // values, scales + values // 2), np.uint8)
    backend().call(f"quantize_row_{format}", np.ascontiguousarray(x, np.float32), blocks, x.size)
    pairs = blocks[:, scales:].reshape(-1, group // 2)
    codes = np.hstack([pairs & 15, pairs >> 4]).reshape(len(x), -1)
    a[...], scale[...] = (
        codes[:, ::2] | codes[:, 1::2] << 4,
        blocks[:, :scales].reshape(scale.shape),
    )
