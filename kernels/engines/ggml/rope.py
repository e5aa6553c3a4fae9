"""ggml_rope_ext, with a scaling's settings as llama.cpp and its converter spell them."""

import math
from typing import Any

import numpy as np

import kernelgate

from .graph import Node, fill, op
from .library import backend, has

_MODES = {"interleaved": 0, "half": 2}  # GGML_ROPE_TYPE_NORMAL and _NEOX


def _truncates(scaling: dict[str, Any] | None) -> bool:
    return not scaling or scaling.get("truncate", True)


def _freq_factors(scaling: dict[str, Any], theta: float, dims: int) -> np.ndarray:
    """The tensor that the converter stores for Llama 3. It divides each pair's frequency."""
    frequencies = theta ** (-np.arange(0, dims, 2) / dims)
    turns = scaling["original_max_position_embeddings"] * frequencies / math.tau
    kept = np.interp(turns, (scaling["low_freq_factor"], scaling["high_freq_factor"]), (0, 1))
    return 1 / (kept + (1 - kept) / scaling["factor"])


def _turned(
    x: np.ndarray,
    positions: np.ndarray,
    theta: float,
    mode: str,
    dims: int,
    scaling: dict[str, Any],
) -> Node:
    kind, factor = scaling.get("rope_type"), scaling.get("factor", 1)
    table = _freq_factors(scaling, theta, dims) if kind == "llama3" else None
    context, yarn = 0, (0, 1, 0, 0)  # ext_factor, attn_factor, beta_fast, beta_slow
    if kind == "yarn":
        context = int(scaling["original_max_position_embeddings"])
        gain = scaling["attention_factor"] / (1 + 0.1 * math.log(factor))  # ggml applies that part
        yarn = 1, gain, scaling["beta_fast"], scaling["beta_slow"]
    floats = map(float, (theta, 1 if kind == "llama3" else 1 / factor, *yarn))
    tokens = x.reshape(-1, *x.shape[2:])
    node = op("rope_ext", tokens, positions.ravel(), table, dims, _MODES[mode], context, *floats)
    return node if _truncates(scaling) else node.then("ggml_rope_set_truncate", False)


@kernelgate.kernel(
    "rope",
    profile=backend().math_profile,
    takes=lambda scaling: _truncates(scaling) or has("ggml_rope_set_truncate"),
)
def rope_ext(
    q: np.ndarray,
    k: np.ndarray,
    positions: np.ndarray,
    q_out: np.ndarray,
    k_out: np.ndarray,
    theta: float,
    mode: str = "half",
    layout: str = "BSND",
    rotary_dim: int | None = None,
    scaling: dict[str, Any] | None = None,
) -> None:
    axes = [layout.index(axis) for axis in "BSND"]
    settings = positions, theta, mode, rotary_dim or q.shape[3], scaling or {}
    for x, out in (q, q_out), (k, k_out):
        fill((out.transpose(axes), _turned(x.transpose(axes), *settings)))
