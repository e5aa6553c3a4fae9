"""Rotary position embeddings. rope.cu describes how the work is split."""

import math
import struct
from typing import Any

import cupy
import numpy as np

import kernelgate
from kernelgate.kernels.cuda.launch import ceil_div, gpu, launch
from kernelgate.kernels.cuda.type_names import TYPE_NAMES
from kernelgate.kernels.rope_frequencies import Scaling, attention_factor, turns_per_position

_THREADS = 128
_MOST_HEADS = 4  # for one thread
_VECTOR_BYTES = 16
_BUSY_THREADS = 512  # on each multiprocessor; with fewer, latency counts and not bandwidth


def _launch(
    op: str, mode: str, layout: str, rotary_dim: int, q: cupy.ndarray, k: cupy.ndarray, *rest: Any
) -> None:
    sequences, tokens, q_heads, width = (q.shape[layout.index(axis)] for axis in "BSND")
    k_heads, pairs = k.shape[layout.index("N")], rotary_dim // 2
    if width % 2:
        raise kernelgate.Unsupported("heads of odd width")
    vector = math.gcd(_VECTOR_BYTES // q.itemsize, width // 2, pairs)
    team_threads, heads = sequences * tokens * width // (2 * vector), q_heads + k_heads
    heads_each = ceil_div(team_threads * heads, _BUSY_THREADS * gpu().multiprocessors)
    teams = ceil_div(heads, min(heads_each, _MOST_HEADS))
    if team_threads * teams > 2**32 - _THREADS:
        raise kernelgate.Unsupported("more than 2^32 threads")
    geometry = struct.pack(
        "6q8I",
        *(x.strides[layout.index(axis)] // x.itemsize for x in (q, k) for axis in "BSN"),
        *(sequences, tokens, q_heads, k_heads, width, pairs, teams, mode == "interleaved"),
    )
    name, grid = (
        f"{op}<{TYPE_NAMES[q.dtype.name]}, {vector}>",
        ceil_div(team_threads * teams, _THREADS),
    )
    launch("rope.cu", name, grid, _THREADS, np.void(geometry), q, k, *rest, overlap=True)


@cupy.memoize(for_each_device=True)  # type: ignore[untyped-decorator]
def _rates(theta: float, rotary_dim: int, scaling: tuple[tuple[str, Any], ...]) -> cupy.ndarray:
    """Uploaded once for each model, and complete before any stream reads them."""
    turns = turns_per_position(theta, rotary_dim, dict(scaling))
    return cupy.asarray(np.ldexp(turns % 1, 64).astype(np.uint64), blocking=True)


@kernelgate.kernel("rope", arrays="cupy")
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
    _launch("rope", mode, layout, rotary_dim, q, k, q_out, k_out, *angles)


@kernelgate.kernel("rope_apply", arrays="cupy")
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
    _launch("rope_apply", mode, layout, q.shape[-1], q, k, q_out, k_out, cos, sin)
