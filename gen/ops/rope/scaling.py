"""Completes a Hugging Face `rope_scaling` as transformers does, so that a case states every key."""

import json
import math
from collections.abc import Mapping
from typing import Any

import click

from kernelgate.errors import GateError

from ...define.geometry import COUNT, converted, require

CONTEXT = "original_max_position_embeddings"
# The keys that `explicit` reads or can do without.
KEYS = {
    "rope_type", "type", "factor", CONTEXT, "low_freq_factor", "high_freq_factor", "beta_fast",
    "beta_slow", "truncate", "attention_factor", "mscale", "mscale_all_dim",
}  # fmt: skip

_POSITIVE = click.FloatRange(2.0**-10, 2.0**20)


def from_json(text: str) -> Mapping[str, Any]:
    scaling = json.loads(text)
    if not isinstance(scaling, Mapping):
        raise ValueError("it is no JSON object")
    return scaling


def mscale(factor: float, weight: float = 1) -> float:
    """YaRN's gain. It is rounded, because the last bit of a logarithm depends on the machine."""
    return round(0.1 * weight * math.log(max(factor, 1)) + 1, 12)


def kind_of(given: Mapping[str, Any]) -> str:
    return given.get("rope_type", given.get("type", "default"))


def explicit(given: Mapping[str, Any], context: int) -> dict[str, Any] | None:
    """None if nothing is scaled. `context` is the model's max_position_embeddings."""

    def value(key: str, default: Any = None, kind: click.ParamType[Any] = _POSITIVE) -> Any:
        found = default if given.get(key) is None else given[key]
        require(found is not None, f"{rope_type} scaling lacks {key}")
        return converted(key, found, kind)

    rope_type = kind_of(given)
    if rope_type in ("default", "mrope"):
        return None
    if rope_type == "linear":
        return {"rope_type": rope_type, "factor": value("factor")}
    original = value(CONTEXT, context, COUNT)
    common = {"rope_type": rope_type, CONTEXT: original}
    if rope_type == "llama3":
        low, high = value("low_freq_factor"), value("high_freq_factor")
        require(low < high, "llama3 scaling needs low_freq_factor under high_freq_factor")
        return common | {
            "factor": value("factor"),
            "low_freq_factor": low,
            "high_freq_factor": high,
        }
    if rope_type == "yarn":
        factor = value("factor", context / original if "factor" in given else None)
        gain = mscale(factor)
        if given.get("mscale") and given.get("mscale_all_dim"):
            gain = mscale(factor, value("mscale")) / mscale(factor, value("mscale_all_dim"))
        return common | {
            "factor": factor,
            "attention_factor": value("attention_factor", gain, click.FloatRange(1 / 8, 8)),
            "beta_fast": value("beta_fast") if given.get("beta_fast") else 32.0,
            "beta_slow": value("beta_slow") if given.get("beta_slow") else 1.0,
            "truncate": value("truncate", "truncate" not in given, click.BOOL),
        }
    raise GateError(f"scaling of type {rope_type!r} is none of linear, llama3 and yarn")
