"""The frequencies of rotary embeddings, for the cpu and cuda kernels."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

import kernelgate

Scaling = Mapping[str, Any]


def turns_per_position(theta: float, rotary_dim: int, scaling: Scaling | None) -> np.ndarray:
    """For each pair, in float64: a late position would magnify float32's error."""
    count = rotary_dim // 2
    turns = np.logspace(0, -1, count, endpoint=False, base=theta) / math.tau
    if not scaling:
        return turns
    match scaling["rope_type"]:
        case "linear":
            slowed = np.ones(count)
        case "llama3":
            band = scaling["low_freq_factor"], scaling["high_freq_factor"]
            slowed = np.interp(turns * scaling["original_max_position_embeddings"], band, (1, 0))
        case "yarn":
            start, end = _yarn_band(theta, count, scaling)
            slowed = np.clip((np.arange(count) - start) / (end - start or 0.001), 0, 1)
        case other:
            raise kernelgate.Unsupported(f"rope_type {other!r}")
    return turns * (1 - slowed) + turns / scaling["factor"] * slowed


def _yarn_band(theta: float, count: int, scaling: Scaling) -> tuple[float, float]:
    fastest = scaling["original_max_position_embeddings"] / math.tau  # the turns of pair 0
    start = count * math.log(fastest / scaling["beta_fast"]) / math.log(theta)
    end = count * math.log(fastest / scaling["beta_slow"]) / math.log(theta)
    if scaling["truncate"]:
        start, end = math.floor(start), math.ceil(end)
    return max(start, 0), min(end, 2 * count - 1)


def attention_factor(scaling: Scaling | None) -> float:
    return float((scaling or {}).get("attention_factor", 1))
