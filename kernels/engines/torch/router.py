"""The router in plain PyTorch."""

from torch import Tensor

import kernelgate


@kernelgate.kernel("router", arrays="torch", profile="ordered")
def stable_sort(logits: Tensor, *, k: int) -> dict[str, Tensor]:
    """torch.topk promises nothing about ties; a stable sort does."""
    scores, ids = logits.float().softmax(1).sort(dim=1, descending=True, stable=True)
    chosen = scores[:, :k]
    return {"ids": ids[:, :k].int(), "weights": chosen / chosen.sum(1, True).clamp(min=2**-14)}
