"""`gate gen --hf-config`: the norms, softmaxes, rotations and router that a config.json implies."""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import click

from kernelgate.errors import GateError
from kernelgate.terminal import say

from ..define.geometry import COUNT, checked, converted, require
from ..define.operation import Draft
from ..ops.rope import cases as rope
from ..ops.rope.cases import CONTEXT, LAST_POSITION, RopeGeometry
from ..ops.router.cases import RouterGeometry
from ..registry import operations
from .architectures import ARCHITECTURES, Architecture
from .from_shape import drafts_at, spec_of
from .source import Source, json_object, labelled, reading

TOKENS = 11  # every hazard is made at this many; at those below, only the case that is timed
TIMED_TOKENS = (1, 512)
LONGEST_ATTENTION = 1 << 18

_DTYPES = {"bfloat16": "bf16", "float16": "f16", "float32": "f32"}
_DTYPE_KEYS = "dtype", "torch_dtype"
_SHARE = "partial_rotary_factor"
_FULL, _SLIDING = _LAYERS = "full_attention", "sliding_attention"
_BEYOND = {
    "attn_logit_softcapping": "the tanh before attention's softmax",
    "final_logit_softcapping": "the tanh before the vocabulary's softmax",
    "per_layer_config": "sizes of single layers, other than Gemma 4's global heads",
    "rope_interleaved": "a pairing that transformers ignores; the vectors follow transformers",
}


@dataclass(frozen=True)
class Config:
    """A text model's keys. It notes what it is asked for, to be shown to the user."""

    model_type: str
    values: Mapping[str, Any]
    read: dict[str, str] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)

    @property
    def architecture(self) -> Architecture:
        return ARCHITECTURES[self.model_type]

    def has(self, key: str) -> bool:
        """Whether the model's code looks at this key."""
        return key in self.architecture.defaults

    def get(self, key: str, kind: click.ParamType[Any] | None = COUNT) -> Any:
        """A null stays None, as in transformers; only a missing key takes the default."""
        spellings = self.architecture.spellings.get(key, [key])
        name = next((name for name in spellings if name in self.values), None)
        value = self.values[name] if name else self.architecture.defaults.get(key)
        if value is None:
            return None
        self.read[name or key] = json.dumps(value) + ("" if name else " (default)")
        return converted(name or key, value, kind) if kind else value

    def need(self, key: str, kind: click.ParamType[Any] = COUNT) -> Any:
        value = self.get(key, kind)
        require(value is not None, f"{key} is null")
        return value


@dataclass(frozen=True)
class Part:
    """One use of an operation in the model, before its values are checked."""

    family: str
    label: str
    geometry: type
    values: Mapping[str, Any]
    token_axis: str | None = None  # the field that TIMED_TOKENS replace


def text_config(whole: Mapping[str, Any]) -> Config:
    nested = whole.get("text_config") or whole
    require(isinstance(nested, Mapping), "text_config is no JSON object")
    named = whole.get("model_type")
    if f"{named}_text" not in ARCHITECTURES:  # such a type fixes that of its text model
        named = nested.get("model_type") or named
    require(named, "it has no model_type, so it is no config.json of transformers")
    known = [name for name in (str(named), f"{named}_text") if name in ARCHITECTURES]
    advice = f"use --shape; the known types are {', '.join(ARCHITECTURES)}"
    require(known, f"nothing to test: model_type {named!r} is unknown, so {advice}")
    values = {**nested, **{key: nested.get(key) or whole.get(key) for key in _DTYPE_KEYS}}
    config = Config(known[0], values)
    if nested is whole and named in ("qwen2_vl", "qwen2_5_vl"):
        unread = [key for key in (CONTEXT, _SHARE) if values.pop(key, None)]
        config.left_out.extend(f"{key}: transformers reads it in text_config" for key in unread)
    towers = [key for key in ("vision_config", "audio_config") if whole.get(key)]
    config.left_out.extend(f"{key}: only the text model is read" for key in towers)
    return config


def _dtypes(c: Config) -> list[str | None]:
    """The model's type, and float32, in which ggml keeps activations. None stands for all."""
    dtype = _DTYPES.get(str(c.get("dtype", None) or c.get("torch_dtype", None)))
    return list(dict.fromkeys([dtype, "f32"])) if dtype else [None]


def _heads(c: Config, layer: str = _SLIDING) -> tuple[int, int]:
    """The number of k's heads, and the width of each head that RoPE is given."""
    if c.has("qk_rope_head_dim"):  # latent attention turns a slice of each q, and one shared k
        return 1, c.need("qk_rope_head_dim")
    if layer == _FULL and c.has("global_head_dim"):
        c = replace(c, values={**c.values, **_global_layer(c)})
    heads = c.need("num_attention_heads")
    width = c.get("head_dim") or c.need("hidden_size") // heads
    return c.get("num_key_value_heads") or heads, width


def _global_layer(c: Config) -> dict[str, Any]:
    """What Gemma 4's layers of full attention override. Its last layer is one of them."""
    if "per_layer_config" in c.values:
        by_layer = _object("per_layer_config", c.values["per_layer_config"])
        return _object("a layer's config", next(reversed(by_layer.values()), None))
    own = {"head_dim": c.need("global_head_dim")}
    if c.get("attention_k_eq_v", click.BOOL) and (count := c.get("num_global_key_value_heads")):
        own["num_key_value_heads"] = count
    return own


def _object(name: str, value: Any) -> dict[str, Any]:
    require(isinstance(value or {}, Mapping), f"{name} is no JSON object")
    return dict(value or {})


def _norms(c: Config) -> Iterator[Part]:
    eps = c.need("rms_norm_eps", click.FloatRange(0))
    norms = {"hidden": (c.need("hidden_size"), eps)}
    if c.architecture.head_norm or (c.has("use_qk_norm") and c.get("use_qk_norm", click.BOOL)):
        norms["head"] = _heads(c)[1], eps
    if c.has("global_head_dim"):
        norms["global-head"] = _heads(c, _FULL)[1], eps
    for label in "q", "kv":
        if c.has("kv_lora_rank") and (rank := c.get(f"{label}_lora_rank")):
            norms[f"{label}-latent"] = rank, 1e-6  # transformers does not pass these rms_norm_eps
    for label, (n, its_eps) in norms.items():
        for dtype in _dtypes(c):
            values = {"rows": TOKENS, "n": n, "dtype": dtype, "eps": its_eps}
            values["weight_offset"] = c.architecture.weight_offset
            yield Part("rmsnorm", label, operations()["rmsnorm"].geometry, values, "rows")


def _rope_parameters(c: Config) -> dict[str, dict[str, Any]]:
    """By kind of layer, merged as transformers merges the old spelling and the new."""
    old, new = (_object(key, c.get(key, None)) for key in ("rope_scaling", "rope_parameters"))
    given = old or new or dict(c.architecture.defaults.get("rope_parameters", {}))
    has_local_theta = c.has("rope_local_base_freq")
    found = {layer: _object(layer, given[layer]) for layer in _LAYERS if layer in given}
    if has_local_theta:  # in Gemma 3 the old spelling amends the new
        found = {layer: _object(layer, new.get(layer)) for layer in _LAYERS}
        found[_FULL] = (found[_FULL] if new else {"rope_type": "default"}) | old
        c.left_out.extend(f"{key}: it is under no kind of layer" for key in new if key not in found)
    elif not found and CONTEXT in c.values:
        given[CONTEXT] = c.get(CONTEXT)
    for layer, own in found.items():
        if not own.pop("truncate", True):
            c.left_out.append(f"truncate: transformers ignores it under {layer}")
    found = found or {_FULL: given}
    for layer, own in found.items():
        theta = "rope_local_base_freq" if has_local_theta and layer == _SLIDING else "rope_theta"
        own["rope_theta"] = own.get("rope_theta") or c.need(theta, click.FLOAT)
        own[_SHARE] = own.get(_SHARE) or c.get(_SHARE, click.FLOAT) or 1
    return found


def _context(c: Config, parameters: Mapping[str, Any]) -> int:
    """Qwen's users add YaRN to a config and leave max_position_embeddings as it is."""
    context = c.need("max_position_embeddings")
    try:
        scaling = rope.explicit_scaling(parameters, context) or {}
    except GateError:  # _rotations names the cause
        return context
    if scaling.get("rope_type") != "yarn":
        return context
    return max(context, int(scaling["factor"] * scaling[CONTEXT]))


def _rotations(c: Config) -> Iterator[Part]:
    interleaved = c.architecture.interleaved
    if c.has("rope_interleave"):
        interleaved = c.get("rope_interleave", click.BOOL)
    for layer, parameters in _rope_parameters(c).items():
        theta, share = (
            converted(key, parameters.pop(key), click.FLOAT) for key in ("rope_theta", _SHARE)
        )
        try:
            scaling = rope.explicit_scaling(parameters, c.need("max_position_embeddings"))
            require(share == 1 or c.has(_SHARE) or not scaling, f"{_SHARE} breaks its scaling")
        except GateError as error:
            c.left_out.append(f"rope of {layer}: {error}")
            continue
        if share != 1 and not c.has(_SHARE):
            c.left_out.append(f"{_SHARE}: {c.model_type} turns whole heads")
            share = 1
        if parameters.get("type", kind := rope.rope_type_of(parameters)) not in (kind, "mrope"):
            c.left_out.append(f"type {parameters['type']!r}: transformers takes rope_type {kind!r}")
        unread = parameters.keys() - rope.SCALING_KEYS - {"max_position_embeddings"}
        c.left_out.extend(f"{key}: the rope vectors are made without it" for key in sorted(unread))
        if (context := _context(c, parameters)) > LAST_POSITION + 1:
            c.left_out.append(f"positions past {LAST_POSITION:,}: float32 angles cannot hold them")
        kv_heads, head_dim = _heads(c, layer)
        # GLM-4V's tables follow head_dim, although its attention does not.
        spanned = c.values.get("head_dim") if c.has(_SHARE) else None
        rotary_dim = int(converted("head_dim", spanned or head_dim, COUNT) * share)
        for dtype in _dtypes(c):
            values = {
                "batch": 1, "tokens": TOKENS, "heads": c.need("num_attention_heads"),
                "head_dim": head_dim, "kv_heads": kv_heads, "dtype": dtype, "theta": theta,
                "context": min(context, LAST_POSITION + 1), "rotary_dim": rotary_dim,
                "mode": "interleaved" if interleaved else "half", "scaling": scaling,
            }  # fmt: skip
            yield Part("rope", layer.replace("_", "-"), RopeGeometry, values, "tokens")


def _attention_scale(c: Config, parameters: Mapping[str, Any]) -> float | None:
    if not c.architecture.scales_attention:
        return None
    if c.has("query_pre_attn_scalar"):
        return 1 / math.sqrt(c.need("query_pre_attn_scalar", click.FloatRange(1)))
    if not c.has("qk_rope_head_dim"):
        return 1 / math.sqrt(max(_heads(c)[1], 1))
    factor, weight = (
        converted(key, parameters.get(key) or 0, click.FLOAT)
        for key in ("factor", "mscale_all_dim")
    )
    gain = rope.mscale(factor, weight * (rope.rope_type_of(parameters) != "default"))
    return gain * gain / math.sqrt(c.need("qk_nope_head_dim") + c.need("qk_rope_head_dim"))


def _softmaxes(c: Config) -> Iterator[Part]:
    """Both are float32 in transformers and in ggml, whatever the model's type."""
    values = {"rows": 2, "n": c.need("vocab_size"), "dtype": "f32"}
    yield Part("softmax", "vocabulary", operations()["softmax"].geometry, values)
    parameters = _rope_parameters(c).get(_FULL, {})
    if (context := _context(c, parameters)) > LONGEST_ATTENTION:
        c.left_out.append(f"attention's softmax over more than {LONGEST_ATTENTION:,} keys")
    values = {
        "rows": c.need("num_attention_heads"),
        "n": min(context, LONGEST_ATTENTION),
        "dtype": "f32",
        "scale": _attention_scale(c, parameters),
    }
    yield Part("softmax", "attention", operations()["softmax"].geometry, values)


def _routers(c: Config) -> Iterator[Part]:
    fixed = c.architecture.router
    if fixed is None or not (experts := c.get("num_experts", click.IntRange(0))):
        return
    values = {"tokens": TOKENS, "experts": experts, "k": c.need("num_experts_per_tok"), **fixed}
    if c.has("norm_topk_prob"):
        values["renormalize"] = bool(c.get("norm_topk_prob", click.BOOL))
    if c.has("n_group"):
        for key, known in ("scoring_func", "sigmoid"), ("topk_method", "noaux_tc"):
            if (found := c.get(key, None)) not in (None, known):
                c.left_out.append(f"the router: its {key} is {found!r}, not {known!r}")
                return
        values["groups"], values["top_groups"] = c.get("n_group"), c.get("topk_group")
        values["scale"] = c.need("routed_scaling_factor", click.FLOAT)
    yield Part("router", "experts", RouterGeometry, values, "tokens")


def parts(c: Config) -> list[tuple[Part, Any]]:
    """Each part with its geometry. Whatever has none is noted in `c.left_out`."""
    found: list[tuple[Part, Any]] = []
    for part in *_routers(c), *_norms(c), *_softmaxes(c), *_rotations(c):
        try:
            found.append((part, checked(part.geometry, **part.values)))
        except GateError as error:
            c.left_out.append(f"{part.family} ({part.label}): {error}")
    c.left_out.extend(f"{key}: {what}" for key, what in _BEYOND.items() if c.get(key, None))
    c.left_out.extend(filter(None, [c.architecture.beyond]))
    return found


def _drafts(part: Part, geometry: Any) -> list[Draft]:
    drafts = drafts_at(geometry)
    if part.token_axis:
        for tokens in TIMED_TOKENS:
            other = replace(geometry, **{part.token_axis: tokens})
            drafts += [draft for draft in drafts_at(other) if draft.flops]
    return labelled(drafts, part.label)


def read(path: Path) -> Source:
    path = path / "config.json" if path.is_dir() else path
    with reading(path):
        config = text_config(json_object(path))
        found = parts(config)
        require(found, f"nothing to test: {'; '.join(config.left_out)}")
    say(
        f"{path}: a {config.model_type} model",
        *(f"  read      {key} = {value}" for key, value in config.read.items()),
        *(f"  {part.family:9} {part.label} at {spec_of(geometry)}" for part, geometry in found),
        *(f"  left out  {what}" for what in dict.fromkeys(config.left_out)),
    )
    keys = ", ".join(f"{key} = {value}" for key, value in config.read.items())
    drafts = [draft for part, geometry in found for draft in _drafts(part, geometry)]
    return Source({"hf-config": f"{config.model_type} ({keys})"}, drafts)
