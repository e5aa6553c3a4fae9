"""A text model's config, read key by key as transformers reads it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import click

from ..define.geometry import COUNT, converted, require
from ..ops.rope.cases import CONTEXT
from .architectures import ARCHITECTURES, Architecture

TOKENS = 11  # every hazard is made at this many
SHARE = "partial_rotary_factor"
FULL, SLIDING = LAYERS = "full_attention", "sliding_attention"
NATURAL = click.IntRange(0)

_DTYPES = {"bfloat16": "bf16", "float16": "f16", "float32": "f32"}
# These may stand beside text_config.
_SHARED_KEYS = "dtype", "torch_dtype", "quantization_config", "compression_config"


@dataclass(frozen=True)
class Config:
    """A text model's keys. It notes what it is asked for, to be shown to the user."""

    model_type: str
    values: Mapping[str, Any]
    architecture: Architecture
    read: dict[str, str] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)

    def has(self, key: str) -> bool:
        """Whether the model's code looks at this key."""
        return key in self.architecture.defaults

    def get(self, key: str, kind: click.ParamType[Any] | None = COUNT) -> Any:
        """A null stays None, as in transformers; only a missing key takes the default."""
        spellings = self.architecture.spellings.get(key, [key])
        name = next((name for name in spellings if name in self.values), None)
        default = self.architecture.defaults.get(key)
        value = self.values[name] if name else default
        if callable(default) and (value is None or not name):
            return default(self)
        if value is None:
            return None
        if kind and isinstance(value, list) and value and value.count(value[0]) == len(value):
            value = value[0]  # of each layer
        if spellings:
            shown = name or spellings[-1]
            self.read[shown] = json.dumps(value) + ("" if name else " (default)")
        return converted(name or key, value, kind) if kind else value

    def flag(self, key: str) -> bool:
        return bool(self.get(key, click.BOOL))

    def number(self, key: str) -> Any:
        return self.own(key, click.FLOAT)

    def own(self, key: str, kind: click.ParamType[Any] | None = COUNT) -> Any:
        """None, if the model's code does not look at the key."""
        return self.get(key, kind) if self.has(key) else None

    def need(self, key: str, kind: click.ParamType[Any] = COUNT) -> Any:
        value = self.get(key, kind)
        require(value is not None, f"{key} is null")
        return value


@dataclass(frozen=True)
class Part:
    """One use of an operation in the model, before its values are checked."""

    op: str
    label: str
    values: Mapping[str, Any]  # of the operation's geometry
    timed: Sequence[Mapping[str, Any]] = ()  # other sizes, at which only the timed case is made
    kinds: Sequence[str] = ()  # the only kinds of case to make, where each is dear


def by_tokens(op: str, label: str, axis: str, **values: Any) -> Part:
    """It is timed in decoding and in prefill."""
    return Part(op, label, {axis: TOKENS, **values}, [{axis: 1}, {axis: 512}])


def text_config(whole: Mapping[str, Any]) -> Config:
    nested = whole.get("text_config") or whole
    require(isinstance(nested, Mapping), "text_config is no JSON object")
    named = whole.get("model_type")
    if f"{named}_text" not in ARCHITECTURES:  # such a type fixes that of its text model
        named = nested.get("model_type") or named
    require(named, "it has no model_type, so it is no config.json of transformers")
    known = [name for name in (str(named), f"{named}_text") if name in ARCHITECTURES]
    advice = f"use --hf-model or --shape; the known types are {', '.join(ARCHITECTURES)}"
    require(known, f"nothing to test: model_type {named!r} is unknown, so {advice}")
    values = {**nested, **{key: nested.get(key) or whole.get(key) for key in _SHARED_KEYS}}
    config = Config(known[0], values, ARCHITECTURES[known[0]])
    if nested is whole and named in ("qwen2_vl", "qwen2_5_vl"):
        unread = [key for key in (CONTEXT, SHARE) if values.pop(key, None)]
        config.left_out.extend(f"{key}: transformers reads it in text_config" for key in unread)
    towers = [key for key in ("vision_config", "audio_config") if whole.get(key)]
    config.left_out.extend(f"{key}: only the text model is read" for key in towers)
    return config


def dtypes(c: Config) -> list[str | None]:
    """The model's type, and float32, in which ggml keeps activations. None stands for all."""
    dtype = _DTYPES.get(str(c.get("dtype", None) or c.get("torch_dtype", None)))
    return list(dict.fromkeys([dtype, "f32"])) if dtype else [None]


def dtype_of(c: Config) -> str:
    return dtypes(c)[0] or "bf16"


def heads_of(c: Config, layer: str = SLIDING) -> tuple[int, int]:
    """The number of k's heads, and the width of each head that RoPE is given."""
    if c.has("qk_rope_head_dim"):  # latent attention turns a slice of each q, and one shared k
        return 1, c.need("qk_rope_head_dim")
    if layer == FULL and c.has("global_head_dim"):
        c = replace(c, values={**c.values, **_global_layer(c)})
    heads = c.need("num_attention_heads")
    width = c.get("head_dim") or c.need("hidden_size") // heads
    return c.get("num_key_value_heads") or heads, width


def _global_layer(c: Config) -> dict[str, Any]:
    """What Gemma 4's layers of full attention override. Its last layer is one of them."""
    if "per_layer_config" in c.values:
        by_layer = json_map("per_layer_config", c.values["per_layer_config"])
        return json_map("a layer's config", next(reversed(by_layer.values()), None))
    own = {"head_dim": c.need("global_head_dim")}
    if c.flag("attention_k_eq_v") and (count := c.get("num_global_key_value_heads")):
        own["num_key_value_heads"] = count
    return own


def json_map(name: str, value: Any) -> dict[str, Any]:
    require(isinstance(value or {}, Mapping), f"{name} is no JSON object")
    return dict(value or {})
