"""The router in plain PyTorch."""

from torch import Tensor

import kernelgate

from .._engine import require


def _takes(bias: Tensor | None, scoring: str, renormalize: bool, scale: float, groups: int) -> bool:
    is_plain = bias is None and (scoring, renormalize, scale, groups) == ("softmax", True, 1, 1)
    return require(is_plain, "it is a softmax, a sort and a division")


@kernelgate.kernel("router", arrays="torch", profile="ordered", takes=_takes)
def stable_sort(logits: Tensor, *, k: int) -> dict[str, Tensor]:
    """torch.topk promises nothing about ties; a stable sort does."""
    scores, ids = logits.float().softmax(1).sort(dim=1, descending=True, stable=True)
    chosen = scores[:, :k]
    return {"ids": ids[:, :k].int(), "weights": chosen / chosen.sum(1, True).clamp(min=2**-14)}
