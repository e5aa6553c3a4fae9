"""The Triton rotary embedding."""

from torch import Tensor

import kernelgate

from .._domains import takes_heads
from .._rope import by_pair, each_turned
from . import FLA


@kernelgate.kernel("rope_apply", arrays="torch", takes=takes_heads)
def rotary_embedding(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, mode: str = "half", layout: str = "BSND"
) -> dict[str, Tensor]:
    apply, tables = FLA.find("modules.rotary:rotary_embedding"), by_pair(cos, sin)
    return each_turned(lambda x: apply(x, *tables, interleaved=mode != "half"), q, k, layout)
