"""Mixture-of-experts routing. router.cu describes the method."""

import struct

import cupy
import numpy as np

import kernelgate

from ..runtime.gpu import ceil_div
from ..runtime.launch import gpu, launch
from ..runtime.type_names import TYPE_NAMES

_WARP = 32
_THREADS = 128
_VECTOR = 4
_MOST_HELD = 8  # vectors
_MANY_TOKENS = 16  # on each multiprocessor
_CLAMP = 2.0**-14
_GUARD = 1e-20  # where the clamp is no part of the contract, this only keeps 0 / 0 away


def _split(tokens: int, experts: int, k: int, groups: int) -> tuple[int, int, int]:
    """A token's lanes, the keys in a vector, and the vectors that a lane holds."""
    # Half a warp takes longer over a token, but spends fewer instructions on it.
    is_crowded = tokens > _MANY_TOKENS * gpu().multiprocessors
    fits_half = groups == 1 and k <= 10 and experts <= 256
    for lanes in (_WARP // 2, _WARP) if is_crowded and fits_half else (_WARP,):
        size, sharing = experts // groups, lanes >> (groups - 1).bit_length()
        vector = next((n for n in (1, 2) if size <= n * sharing), _VECTOR)
        held = ceil_div(size, vector * sharing)
        if size % vector == 0 and held <= _MOST_HELD and k <= lanes:
            return lanes, vector, held if held <= 4 else _MOST_HELD
    return _WARP, 1, _MOST_HELD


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
    lanes, vector, held = _split(tokens, experts, k, groups)
    routing = struct.pack(
        "7I3i2f",
        *(tokens, experts, k, groups, top_groups, experts // groups),
        5 - (groups - 1).bit_length(),
        *(sigmoid, renormalize, not (sigmoid or cancels)),
        *(_CLAMP if by_logit and not sigmoid else _GUARD, scale),
    )
    name = f"route<{TYPE_NAMES[logits.dtype.name]}, {by_logit:d}, {lanes}, {vector}, {held}>"
    arguments = np.void(routing), logits, bias, ids, weights
    grid = ceil_div(tokens * lanes, _THREADS)
    launch("router/router.cu", name, grid, _THREADS, *arguments)
