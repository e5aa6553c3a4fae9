"""The operations with state: `index_copy_` into a cache, and a depthwise `conv1d`."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import kernelgate

from .._engine import require
from .._sequences import has_few_sequences, with_slots


def _stored_rows(slots: Tensor) -> dict[str, Any]:
    return {"rows": (slots >= 0).nonzero()[:, 0]}


@kernelgate.kernel(
    "kv_append",
    arrays="torch",
    takes=lambda k_scale: require(k_scale is None, "it does not quantize"),
    plan=_stored_rows,
)
def index_copy(
    k: Tensor, v: Tensor, slots: Tensor, k_cache: Tensor, v_cache: Tensor, rows: Tensor
) -> None:
    for new, cache in (k, k_cache), (v, v_cache):
        cache.flatten(0, 1).index_copy_(0, slots[rows], new[rows])


@kernelgate.kernel("causal_conv1d", arrays="torch", profile="half", takes=has_few_sequences)
def conv1d(
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    slots: Tensor,
    state: Tensor,
    silu: bool,
    bias: Tensor | None = None,
) -> dict[str, Tensor]:
    y = torch.zeros_like(x)
    for rows, slot in with_slots(offsets, slots):
        inputs = torch.cat([state[slot], x[None, rows].mT], 2)
        y[rows] = functional.conv1d(inputs, weight[:, None], bias, groups=len(weight)).mT
        state[slot] = inputs[..., rows.stop - rows.start :]
    return {"y": functional.silu(y) if silu else y}
