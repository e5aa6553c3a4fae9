"""Rotary position embeddings."""

import math

import numpy as np

import kernelgate

from ..rope_frequencies import Scaling, attention_factor, turns_per_position

F32 = np.float32


def _turn(
    x: np.ndarray, out: np.ndarray, cos: np.ndarray, sin: np.ndarray, mode: str, layout: str
) -> None:
    """cos and sin are float32 [B or 1, S, pairs]."""
    count = cos.shape[-1]
    cos, sin = (np.einsum(f"BSND->{layout}", table[:, :, None]) for table in (cos, sin))
    step, gap = (2, 1) if mode == "interleaved" else (1, count)
    left, right = (np.s_[..., start : start + step * count : step] for start in (0, gap))
    a, b = x[left].astype(F32), x[right].astype(F32)
    out[left] = a * cos - b * sin
    out[right] = a * sin + b * cos
    out[..., 2 * count :] = x[..., 2 * count :]


@kernelgate.kernel("rope_apply")
def rope_apply(
    q: np.ndarray,
    k: np.ndarray,
    cos: np.ndarray,
    sin: np.ndarray,
    q_out: np.ndarray,
    k_out: np.ndarray,
    *,
    mode: str = "half",
    layout: str = "BSND",
) -> None:
    cos, sin = (table[None, :, : q.shape[-1] // 2].astype(F32) for table in (cos, sin))
    _turn(q, q_out, cos, sin, mode, layout)
    _turn(k, k_out, cos, sin, mode, layout)


@kernelgate.kernel("rope")
def rope(
    q: np.ndarray,
    k: np.ndarray,
    positions: np.ndarray,
    q_out: np.ndarray,
    k_out: np.ndarray,
    *,
    theta: float,
    mode: str = "half",
    layout: str = "BSND",
    rotary_dim: int | None = None,
    scaling: Scaling | None = None,
) -> None:
    turns = positions[..., None] * turns_per_position(theta, rotary_dim or q.shape[-1], scaling)
    angles = (math.tau * (turns - np.rint(turns))).astype(F32)
    cos, sin = (wave(angles) * attention_factor(scaling) for wave in (np.cos, np.sin))
    _turn(q, q_out, cos, sin, mode, layout)
    _turn(k, k_out, cos, sin, mode, layout)
