"""The norms, gates and softmax."""

from torch import Tensor

import kernelgate

from .._devices import is_interpreted
from .._domains import fits_64_kib, takes_swiglu
from .._engine import require
from ..torch.rows import TYPES
from . import FLA


def _rms_takes(x: Tensor, weight_offset: float, out_dtype: str | None) -> bool:
    require(not weight_offset and not out_dtype, "it has no offset, and y has x's type")
    return fits_64_kib(x)


@kernelgate.kernel("rmsnorm", arrays="torch", takes=_rms_takes)
def rms_norm(
    x: Tensor,
    weight: Tensor,
    eps: float,
    residual: Tensor | None = None,
    weight_dtype: str | None = None,
) -> dict[str, Tensor]:
    entry = "modules.norm.layernorm:rms_norm"
    y, total = FLA.call(entry, x, weight, None, residual=residual, eps=eps, prenorm=True)
    return {"y": y} if residual is None else {"y": y, "residual_out": total}


@kernelgate.kernel("layer_norm", arrays="torch", takes=fits_64_kib)
def layer_norm(x: Tensor, weight: Tensor, eps: float, bias: Tensor | None = None) -> Tensor:
    return FLA.call("modules.norm.layernorm:layer_norm", x, weight, bias, eps=eps)


@kernelgate.kernel("gated_rmsnorm", arrays="torch", takes=fits_64_kib)
def rms_norm_gated(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    return FLA.call("modules.norm.fused_norm_gate:rms_norm_gated", x, gate, weight, None, eps=eps)


@kernelgate.kernel("glu", arrays="torch", takes=takes_swiglu)
def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return FLA.call("modules.activations:swiglu", gate, up)


@kernelgate.kernel("sigmoid_gate", arrays="torch")
def sigmoidglu(x: Tensor, gate: Tensor) -> Tensor:
    return FLA.call("modules.activations:sigmoidglu", gate, x)


@kernelgate.kernel("delta_gates", arrays="torch")
def gdn_gates(a: Tensor, b: Tensor, a_log: Tensor, dt_bias: Tensor) -> dict[str, Tensor]:
    return {
        "g": FLA.call("ops.gated_delta_rule.gate:fused_gdn_gate", a, a_log, dt_bias),
        "beta": FLA.call("ops.common.gate:fused_beta_sigmoid", b),
    }


def _softmax_takes(x: Tensor, scale: float) -> bool:
    widest = 1 << (20 if is_interpreted() else 15)  # Triton's largest block, or a GPU's registers
    return require(scale == 1 and x.shape[1] <= widest, "it has no scale, and a row is one block")


@kernelgate.kernel("softmax", arrays="torch", takes=_softmax_takes)
def softmax(x: Tensor, out_dtype: str | None = None) -> Tensor:
    return FLA.call("ops.utils.softmax:softmax_fwd", x, TYPES[out_dtype] if out_dtype else x.dtype)
