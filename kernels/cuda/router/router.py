"""Mixture-of-experts routing. router.cu describes the method."""

import struct

import cupy
import numpy as np

import kernelgate

from ..runtime.gpu import ceil_div
from ..runtime.launch import launch
from ..runtime.type_names import TYPE_NAMES

_WARP = 32
_TOKENS_PER_BLOCK = 4
_CLAMP = 2.0**-14
_GUARD = 1e-20  # where the clamp is no part of the contract, this only keeps 0 / 0 away


@kernelgate.kernel("router", arrays="cupy")
def router(
    logits: cupy.ndarray,
    ids: cupy.ndarray,
    weights: cupy.ndarray,
    *,
    k: int,
    bias: cupy.ndarray | None = None,
    scoring: str = "softmax",
    renormalize: bool = True,
    scale: float = 1.0,
    groups: int = 1,
    top_groups: int = 1,
) -> None:
    if groups > _WARP:
        raise kernelgate.Unsupported(f"more than {_WARP} groups")
    tokens, experts = logits.shape
    sigmoid, by_logit = scoring == "sigmoid", bias is None and groups == 1
    # The k largest scores sum to at least k / experts. Unless that is under the clamp,
    # renormalising cancels softmax's denominator.
    cancels = by_logit and renormalize and k / experts >= _CLAMP
    group_lanes = _WARP >> (groups - 1).bit_length()
    routing = struct.pack(
        "6I3i2f",
        *(tokens, experts, k, groups, top_groups, group_lanes),
        *(sigmoid, renormalize, not (sigmoid or cancels)),
        *(_CLAMP if by_logit and not sigmoid else _GUARD, scale),
    )
    name = f"route<{TYPE_NAMES[logits.dtype.name]}, {str(by_logit).lower()}>"
    grid, threads = ceil_div(tokens, _TOKENS_PER_BLOCK), _WARP * _TOKENS_PER_BLOCK
    arguments = np.void(routing), logits, bias, ids, weights
    launch("router/router.cu", name, grid, threads, *arguments, overlap=True)
