"""The Triton rotary embedding."""

from torch import Tensor

import kernelgate

from .._domains import takes_heads
from .._engine import require
from .._rope import by_pair, each_turned
from . import FLASH_ATTN


def _takes(q: Tensor, layout: str) -> bool:
    require(q.shape[layout.index("B")] < 1 << 16, "its batch is the grid's z, which ends at 65,535")
    return takes_heads(q)


@kernelgate.kernel("rope_apply", arrays="torch", takes=_takes)
def apply_rotary_emb(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, mode: str = "half", layout: str = "BSND"
) -> dict[str, Tensor]:
    apply, tables = FLASH_ATTN.find("layers.rotary:apply_rotary_emb"), by_pair(cos, sin)
    return each_turned(lambda x: apply(x, *tables, interleaved=mode != "half"), q, k, layout)
