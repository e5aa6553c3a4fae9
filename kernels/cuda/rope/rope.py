"""Rotary position embeddings. rope.cu describes how the work is split."""

import math
import struct
from collections.abc import Sequence
from itertools import chain
from operator import mul
from typing import Any

import cupy
import numpy as np

import kernelgate

from ...rope_frequencies import Scaling, attention_factor, turns_per_position
from ..runtime.gpu import ceil_div
from ..runtime.launch import gpu, launch
from ..runtime.radix import radix
from ..runtime.type_names import type_name

_THREADS = 128
_VECTOR_BYTES = 16
_MOST_HEADS = 2
_FEW_THREADS, _MANY_THREADS = 512, 1024  # on each multiprocessor
_STRIDED = "q", "k", "q_out", "k_out"
_IN_PLACE = {"q_out": "q", "k_out": "k"}


def _widest(pairs: int, heads: int, itemsize: int) -> int:
    """The pairs that a thread should take from each of its `heads`, in a call of so many pairs.
    A short call ends sooner in small shares, and a long one needs few blocks."""
    each = pairs / (heads * gpu().multiprocessors)
    if each <= 2 * _FEW_THREADS:
        return 2
    return 4 if heads > 1 or each <= 4 * _MANY_THREADS else _VECTOR_BYTES // itemsize


def _launch(
    op: str, tensors: Sequence[cupy.ndarray], mode: str, layout: str, rotary_dim: int, *angles: Any
) -> None:
    """tensors: q, k, q_out and k_out."""
    q, k = tensors[:2]
    sequences, tokens, q_heads, width = (q.shape[layout.index(axis)] for axis in "BSND")
    k_heads, pairs = k.shape[layout.index("N")], rotary_dim // 2
    if width % 2:
        raise kernelgate.Unsupported("heads of odd width")
    strides = [[x.strides[layout.index(axis)] // x.itemsize for axis in "BSN"] for x in tensors]
    starts = [x.data.ptr // x.itemsize for x in tensors]
    all_pairs, heads = (q.size + k.size) // 2, math.gcd(_MOST_HEADS, q_heads, k_heads)
    widest = _widest(all_pairs, heads, q.itemsize)
    vector = math.gcd(widest, width // 2, pairs, *starts, *chain(*strides))
    threads = all_pairs // (vector * heads)
    if threads > 2**32 - _THREADS:
        raise kernelgate.Unsupported("more than 2^32 threads")

    extents = sequences, tokens, max(q_heads, k_heads)
    farthest = max(sum(map(mul, extents, map(abs, steps))) for steps in strides) + width
    index, side = ("int", "2Q6i") if farthest < 2**31 else ("i64", "2Q6q")
    counts = width // (2 * vector), (q_heads + k_heads) // heads, tokens
    rotation = struct.pack("4I", threads, q_heads // heads, width, pairs)
    rotation += b"".join(radix(count) for count in counts)
    sides = b"".join(
        struct.pack(side, tensors[i].data.ptr, tensors[out].data.ptr, *strides[i], *strides[out])
        for i, out in ((0, 2), (1, 3))
    )
    modes = f"{int(mode == 'interleaved')}, {int(rotary_dim < width)}"
    name = f"{op}<{type_name(q.dtype)}, {index}, {vector}, {heads}, {modes}>"
    arguments = rotation, *angles, sides
    launch("rope/rope.cu", name, ceil_div(threads, _THREADS), _THREADS, *arguments)


@cupy.memoize(for_each_device=True)  # type: ignore[untyped-decorator]
def _rates(theta: float, rotary_dim: int, scaling: tuple[tuple[str, Any], ...]) -> cupy.ndarray:
    """Uploaded once for each model, and complete before any stream reads them."""
    turns = turns_per_position(theta, rotary_dim, dict(scaling))
    return cupy.asarray(np.ldexp(turns % 1, 64).astype(np.uint64), blocking=True)


@kernelgate.kernel("rope", arrays="cupy", strided=_STRIDED, in_place=_IN_PLACE)
def rope(
    q: cupy.ndarray,
    k: cupy.ndarray,
    positions: cupy.ndarray,
    q_out: cupy.ndarray,
    k_out: cupy.ndarray,
    *,
    theta: float,
    mode: str = "half",
    layout: str = "BSND",
    rotary_dim: int | None = None,
    scaling: Scaling | None = None,
) -> None:
    rotary_dim = rotary_dim or q.shape[-1]
    rates = _rates(theta, rotary_dim, tuple((scaling or {}).items()))
    angles = positions, rates, attention_factor(scaling)
    _launch("rope", (q, k, q_out, k_out), mode, layout, rotary_dim, *angles)


@kernelgate.kernel("rope_apply", arrays="cupy", strided=_STRIDED, in_place=_IN_PLACE)
def rope_apply(
    q: cupy.ndarray,
    k: cupy.ndarray,
    cos: cupy.ndarray,
    sin: cupy.ndarray,
    q_out: cupy.ndarray,
    k_out: cupy.ndarray,
    *,
    mode: str = "half",
    layout: str = "BSND",
) -> None:
    _launch("rope_apply", (q, k, q_out, k_out), mode, layout, q.shape[-1], cos, sin)
