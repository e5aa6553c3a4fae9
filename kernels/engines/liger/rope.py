"""The rotary embedding, which turns q and k in one launch."""

from torch import Tensor

import kernelgate

from .._engine import require
from .._rope import laid_out
from . import LIGER


def _takes(mode: str) -> bool:
    return require(mode == "half", "it pairs the halves")


@kernelgate.kernel("rope_apply", arrays="torch", profile="half", takes=_takes)
def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, layout: str = "BSND") -> dict[str, Tensor]:
    """It works in place, in some layouts."""
    copies = (laid_out(kernelgate.untimed(x.clone), layout, "BNSD") for x in (q, k))
    q_out, k_out = LIGER.call("ops:LigerRopeFunction.apply", *copies, cos, sin)
    return {"q_out": laid_out(q_out, "BNSD", layout), "k_out": laid_out(k_out, "BNSD", layout)}
