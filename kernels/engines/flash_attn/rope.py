"""The Triton rotary embedding."""

from torch import Tensor

import kernelgate

from .._domains import takes_heads
from .._rope import by_pair, each_turned
from . import FLASH_ATTN


@kernelgate.kernel("rope_apply", arrays="torch", takes=takes_heads)
def apply_rotary_emb(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, mode: str = "half", layout: str = "BSND"
) -> dict[str, Tensor]:
    apply, tables = FLASH_ATTN.find("layers.rotary:apply_rotary_emb"), by_pair(cos, sin)
    return each_turned(lambda x: apply(x, *tables, interleaved=mode != "half"), q, k, layout)
