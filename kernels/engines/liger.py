"""Liger's Triton kernels: gate run vectors --impl liger"""

from importlib.metadata import version

from torch import Tensor

import kernelgate

from ._engine import Engine, require

LIGER = Engine("liger_kernel", "liger-kernel==0.8.*")
LIGER.find()

_FUNCTIONS = {"silu": "ops:LigerSiLUMulFunction", "gelu_tanh": "ops:LigerGELUMulFunction"}
_WIDEST = 65536  # MAX_FUSED_SIZE


def notes() -> list[str]:
    return [f"engine: liger_kernel {version('liger_kernel')}"]


def _takes(gate: Tensor, kind: str, limit: float | None, alpha: float, beta: float) -> bool:
    require(kind in _FUNCTIONS and (limit, alpha, beta) == (None, 1, 0), "plain SwiGLU or GEGLU")
    return require(gate.shape[1] <= _WIDEST, f"a row has at most {_WIDEST:,} values")


@kernelgate.kernel("glu", arrays="torch", takes=_takes)
def glu(gate: Tensor, up: Tensor, kind: str) -> Tensor:
    return LIGER.find(_FUNCTIONS[kind]).apply(gate, up)
