"""Rotary position embeddings. rope.cu describes how the work is split."""

import math
import struct
from collections.abc import Sequence
from itertools import chain
from typing import Any

import cupy
import numpy as np

import kernelgate

from ...rope_frequencies import Scaling, attention_factor, turns_per_position
from ..runtime.gpu import ceil_div
from ..runtime.launch import gpu, launch
from ..runtime.radix import radix
from ..runtime.type_names import TYPE_NAMES

_THREADS = 128
_VECTOR_BYTES = 16
_THREADS_WANTED = 512  # on each multiprocessor
_STRIDED = "q", "k", "q_out", "k_out"
_IN_PLACE = {"q_out": "q", "k_out": "k"}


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
    widest = _VECTOR_BYTES // q.itemsize
    if op == "rope" and q.size + k.size < 2 * widest * _THREADS_WANTED * gpu().multiprocessors:
        widest //= 2  # few tokens finish sooner if each thread has fewer sines to take
    vector = math.gcd(widest, width // 2, pairs, *starts, *chain(*strides))
    grid = ceil_div((q.size + k.size) // (2 * vector), _THREADS)
    if grid * _THREADS > 2**32:
        raise kernelgate.Unsupported("more than 2^32 threads")

    counts = width // (2 * vector), q_heads + k_heads, tokens
    rotation = b"".join(radix(count).tobytes() for count in counts) + struct.pack(
        "16q5I4x",
        *chain(*((x.data.ptr, *steps) for x, steps in zip(tensors, strides, strict=True))),
        *(sequences, q_heads, width, pairs, mode == "interleaved"),
    )
    name = f"{op}<{TYPE_NAMES[q.dtype.name]}, {vector}>"
    launch("rope/rope.cu", name, grid, _THREADS, np.void(rotation), *angles)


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
