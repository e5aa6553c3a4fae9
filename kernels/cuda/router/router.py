"""Mixture-of-experts routing. router.cu describes the method."""

import struct

import cupy

import kernelgate

from ..runtime.gpu import ceil_div, next_power_of_two
from ..runtime.launch import gpu, launch
from ..runtime.type_names import type_name

_WARP = 32
_THREADS = 128
_VECTORS = 4, 2, 1
_MOST_HELD = 8  # vectors
_FEW_KEYS = 16  # of a lane
_MANY_TOKENS = 4  # on each multiprocessor, for each lane that a token needs
_CLAMP = 2.0**-14
_GUARD = 1e-20  # where the clamp is no part of the contract, this only keeps 0 / 0 away


def _lanes(tokens: int, experts: int, k: int, is_exact: bool) -> int:
    """Of a token without groups. Part of a warp spends fewer instructions on it, but each of its
    shuffles takes as long as a whole warp's reduction."""
    wanted = max(k + (not is_exact), ceil_div(experts, _FEW_KEYS), 2)
    fewest = min(next_power_of_two(wanted), _WARP)
    is_crowded = tokens > _MANY_TOKENS * fewest * gpu().multiprocessors
    return fewest if is_crowded or (fewest == 2 and experts <= _FEW_KEYS) else _WARP


def _holding(size: int, sharing: int, k: int) -> tuple[int, int]:
    """The keys in a vector and the vectors that a lane holds, of a group that some lanes share."""
    vector = next((n for n in _VECTORS if size % n == 0 and 2 * size > n * sharing), 1)
    held = ceil_div(size, vector * sharing)
    if held > _MOST_HELD or k > _WARP:
        return 1, 0
    return vector, held if held <= 4 else _MOST_HELD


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
    is_exact = by_logit and logits.itemsize == 2
    lanes = _lanes(tokens, experts, k, is_exact) if groups == 1 else _WARP
    sharing = lanes >> (groups - 1).bit_length()
    vector, held = _holding(experts // groups, sharing, k)
    routing = struct.pack(
        "6Ii2f",
        *(tokens, experts, k, groups, top_groups, experts // groups),
        *(renormalize, _CLAMP if by_logit and not sigmoid else _GUARD, scale),
    )
    method = f"{'SIGMOID' if sigmoid else 'POWER' if cancels else 'SOFTMAX'}, {by_logit:d}"
    split = f"{k if held else 0}, {lanes}, {sharing}, {vector}, {held}"
    name = f"route<{type_name(logits.dtype)}, {method}, {split}>"
    # Starting a block takes time, which counts once every multiprocessor has one.
    threads = _THREADS * (2 if tokens * lanes > _THREADS * gpu().multiprocessors else 1)
    arguments = routing, logits, bias, ids, weights
    launch("router/router.cu", name, ceil_div(tokens * lanes, threads), threads, *arguments)
