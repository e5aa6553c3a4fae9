"""The activations of its MLPs."""

from torch import Tensor

import kernelgate

from .._domains import takes_relu2, takes_swiglu
from . import FLASH_ATTN


@kernelgate.kernel("glu", arrays="torch", takes=takes_swiglu)
def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return FLASH_ATTN.call("ops.activations:swiglu", gate, up)


@kernelgate.kernel("activate", arrays="torch", takes=takes_relu2)
def sqrelu(x: Tensor) -> Tensor:
    return FLASH_ATTN.call("ops.activations:sqrelu_fwd", x)
