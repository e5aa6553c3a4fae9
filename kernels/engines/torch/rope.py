"""The rotary embedding among PyTorch's ONNX operators."""

from torch import Tensor

import kernelgate

from .._devices import TORCH
from .._rope import by_pair, each_turned


@kernelgate.kernel("rope_apply", arrays="torch", profile="half")
def onnx_rotary(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, mode: str = "half", layout: str = "BSND"
) -> dict[str, Tensor]:
    def turn(x: Tensor) -> Tensor:
        tables = (table.expand(len(x), -1, -1) for table in by_pair(cos, sin))
        return TORCH.call("onnx.ops:rotary_embedding", x, *tables, interleaved=mode != "half")

    return each_turned(turn, q, k, layout, "BNSD")
