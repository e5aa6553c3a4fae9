"""The norms, softmax and squared ReLU."""

from torch import Tensor

import kernelgate

from .._domains import takes_relu2
from .._engine import require
from . import LIGER

_WIDEST = 65536  # MAX_FUSED_SIZE


def fits_a_block(x: Tensor) -> bool:
    return require(x.shape[1] <= _WIDEST, f"a row has at most {_WIDEST:,} values")


@kernelgate.kernel(
    "rmsnorm",
    arrays="torch",
    takes=lambda x, out_dtype: require(not out_dtype, "y has x's type") and fits_a_block(x),
)
def rms_norm(
    x: Tensor,
    weight: Tensor,
    eps: float,
    residual: Tensor | None = None,
    weight_offset: float = 0.0,
    weight_dtype: str | None = None,
) -> dict[str, Tensor]:
    options = weight, eps, weight_offset, "gemma" if weight_offset else "llama"
    if residual is None:
        return {"y": LIGER.call("ops:LigerRMSNormFunction.apply", x, *options)}
    y, total = LIGER.call("ops:LigerFusedAddRMSNormFunction.apply", x, residual, *options)
    return {"y": y, "residual_out": total}


@kernelgate.kernel(
    "layer_norm",
    arrays="torch",
    takes=fits_a_block,
    prepare=lambda weight, bias=None: {
        "bias": weight.new_zeros(len(weight)) if bias is None else bias
    },
)
def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    return LIGER.call("ops:LigerLayerNormFunction.apply", x, weight, bias, eps)


def _softmax_takes(scale: float, out_dtype: str | None) -> bool:
    return require(scale == 1 and not out_dtype, "it has no scale, and one type")


@kernelgate.kernel("softmax", arrays="torch", takes=_softmax_takes)
def softmax(x: Tensor) -> Tensor:
    return LIGER.call("ops:LigerSoftmaxFunction.apply", x)


@kernelgate.kernel(
    "activate",
    arrays="torch",
    takes=lambda x, kind: takes_relu2(kind) and fits_a_block(x),
)
def relu_squared(x: Tensor) -> Tensor:
    return LIGER.call("ops:LigerReLUSquaredFunction.apply", x)
