"""What mixes a model's tokens: RoPE, the cache, attention and recurrences."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import click

from kernelgate.errors import GateError

from ..define.geometry import COUNT, converted, require
from ..ops.rope import cases as rope
from ..ops.rope.cases import CONTEXT, LAST_POSITION
from .model_config import (
    FULL,
    LAYERS,
    NATURAL,
    SHARE,
    SLIDING,
    TOKENS,
    Config,
    Part,
    by_tokens,
    dtype_of,
    dtypes,
    heads_of,
    json_map,
)
from .quantization import quantization_of

LONGEST_ATTENTION = 1 << 18
_SHORT, _PREFILL = 300, 512  # keys


def _rope_parameters(c: Config) -> dict[str, dict[str, Any]]:
    """By kind of layer, merged as transformers merges the old spelling and the new."""
    old, new = (json_map(key, c.get(key, None)) for key in ("rope_scaling", "rope_parameters"))
    is_absent = c.values.get("rope_parameters") is None  # a null takes the default, and {} does not
    given = (
        old or new or dict(c.architecture.defaults.get("rope_parameters", {}) if is_absent else {})
    )
    has_local_theta = c.has("rope_local_base_freq")
    found = {layer: json_map(layer, given[layer]) for layer in LAYERS if layer in given}
    if has_local_theta:  # in Gemma 3 the old spelling amends the new
        found = {layer: json_map(layer, new.get(layer)) for layer in LAYERS}
        found[FULL] = (found[FULL] if new else {"rope_type": "default"}) | old
        c.left_out.extend(f"{key}: it is under no kind of layer" for key in new if key not in found)
    elif not found and (CONTEXT in c.values or c.has(CONTEXT)):
        given[CONTEXT] = c.get(CONTEXT)
    for layer, own in found.items():
        if not own.pop("truncate", True):
            c.left_out.append(f"truncate: transformers ignores it under {layer}")
    found = found or {FULL: given}
    for layer, own in found.items():
        theta = "rope_local_base_freq" if has_local_theta and layer == SLIDING else "rope_theta"
        own["rope_theta"] = own.get("rope_theta") or c.need(theta, click.FLOAT)
        own[SHARE] = own.get(SHARE) or c.get(SHARE, click.FLOAT) or 1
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


def scaling_within(parameters: Mapping[str, Any], context: int) -> dict[str, Any] | None:
    """A dynamic scaling changes nothing until a sequence outgrows the context."""
    is_dynamic = rope.rope_type_of(parameters) == "dynamic"
    return None if is_dynamic else rope.explicit_scaling(parameters, context)


def _rotations(c: Config) -> Iterator[Part]:
    if not c.flag("has_rope"):
        return
    may_choose = c.has("rope_interleave")
    interleaved = c.flag("rope_interleave") if may_choose else c.architecture.interleaved
    for layer, parameters in _rope_parameters(c).items():
        theta = converted("rope_theta", parameters.pop("rope_theta"), click.FLOAT)
        share = converted(SHARE, parameters.pop(SHARE), click.FloatRange(0, 1))
        is_dynamic = rope.rope_type_of(parameters) == "dynamic"
        if c.architecture.stretches_theta and is_dynamic and (alpha := parameters.get("alpha")):
            width, parameters = max(heads_of(c)[1], 3), {}
            theta *= converted("alpha", alpha, click.FloatRange(1, 1e9)) ** (width / (width - 2))
        op, scaling = "rope", None
        try:
            scaling = scaling_within(parameters, c.need("max_position_embeddings"))
            require(share == 1 or c.has(SHARE) or not scaling, f"{SHARE} breaks its scaling")
        except GateError as error:  # the rotation itself takes any tables
            c.left_out.append(f"rope's angles in {layer}: {error}")
            op, scaling, parameters, share = "rope_apply", None, {}, share if c.has(SHARE) else 1
        if rope.rope_type_of(parameters) == "dynamic":
            c.left_out.append("positions past the context, where a dynamic scaling starts")
        if share != 1 and not c.has(SHARE):
            c.left_out.append(f"{SHARE}: {c.model_type} turns whole heads")
            share = 1
        if parameters.get("type", kind := rope.rope_type_of(parameters)) not in (kind, "mrope"):
            c.left_out.append(f"type {parameters['type']!r}: transformers takes rope_type {kind!r}")
        unread = parameters.keys() - rope.SCALING_KEYS - {"max_position_embeddings"}
        c.left_out.extend(f"{key}: the rope vectors are made without it" for key in sorted(unread))
        if (context := _context(c, parameters)) > LAST_POSITION + 1:
            c.left_out.append(f"positions past {LAST_POSITION:,}: float32 angles cannot hold them")
        kv_heads, head_dim = heads_of(c, layer)
        # GLM-4V's tables follow head_dim, although its attention does not.
        spanned = c.values.get("head_dim") if c.has(SHARE) else None
        spanned = converted("head_dim", spanned or head_dim, COUNT)
        rotary_dim = c.own("rotary_dim") or int(spanned * share)
        for dtype in dtypes(c):
            values = {
                "batch": 1, "heads": c.need("num_attention_heads"),
                "head_dim": head_dim, "kv_heads": kv_heads, "dtype": dtype, "theta": theta,
                "context": min(context, LAST_POSITION + 1), "rotary_dim": rotary_dim,
                "mode": "interleaved" if interleaved else "half", "scaling": scaling,
            }  # fmt: skip
            yield by_tokens(op, layer.replace("_", "-"), "tokens", **values)


def _attention_scale(c: Config, parameters: Mapping[str, Any]) -> float:
    if scale := c.number("attention_multiplier"):
        return float(scale)
    if not c.has("qk_rope_head_dim"):
        return 1 / math.sqrt(max(heads_of(c)[1], 1))
    factor, weight = (
        converted(key, parameters.get(key) or 0, click.FLOAT)
        for key in ("factor", "mscale_all_dim")
    )
    gain = rope.mscale(factor, weight * (rope.rope_type_of(parameters) != "default"))
    return gain * gain / math.sqrt(c.need("qk_nope_head_dim") + c.need("qk_rope_head_dim"))


def _softmaxes(c: Config) -> Iterator[Part]:
    """Both are float32 in transformers and in ggml, whatever the model's type."""
    values = {"rows": 2, "n": c.need("vocab_size"), "dtype": "f32"}
    yield Part("softmax", "vocabulary", values)
    parameters = _rope_parameters(c).get(FULL, {})
    if (context := _context(c, parameters)) > LONGEST_ATTENTION:
        c.left_out.append(f"attention over more than {LONGEST_ATTENTION:,} keys")
    values = {
        "rows": c.need("num_attention_heads"),
        "n": min(context, LONGEST_ATTENTION),
        "dtype": "f32",
        "scale": _attention_scale(c, parameters),
    }
    yield Part("softmax", "attention", values)


def _windows(c: Config) -> dict[str, int | None]:
    """Of each kind of attention layer."""
    is_off = c.has("use_sliding_window") and not c.flag("use_sliding_window")
    window = None if is_off else c.own("sliding_window", NATURAL)
    windows: dict[str, int | None] = {FULL: None, **({SLIDING: window} if window else {})}
    kinds = c.values.get("layer_types") or [SLIDING] * c.architecture.always_slides
    if window and not kinds and c.has("max_window_layers"):
        first = c.need("max_window_layers", NATURAL)
        kinds = [FULL] * (first > 0) + [SLIDING] * (first < c.need("num_hidden_layers"))
    return {k: v for k, v in windows.items() if isinstance(kinds, list) and k in kinds} or windows


def _quantized_cache(c: Config) -> dict[str, dict[str, str]]:
    """Its label and options. Engines can run such a model with a plain cache too."""
    kind = quantization_of(c.values, {}).cache
    if kind == "fp8" and not c.has("kv_lora_rank"):
        return {"-fp8": {"cache": "e4m3"}}
    c.left_out.extend([f"the cache in {kind}: it is made in the model's type"] * bool(kind))
    return {}


def _attention(c: Config) -> Iterator[Part]:
    """Each is made over a short context, and decoding over a long one too."""
    parameters = _rope_parameters(c).get(FULL, {})
    context, heads = min(_context(c, parameters), LONGEST_ATTENTION), c.need("num_attention_heads")
    dtype = c.architecture.narrow_type or dtype_of(c)
    common = {"dtype": dtype, "heads": heads, "scale": _attention_scale(c, parameters)}
    is_causal, cache = c.get("is_causal", click.BOOL) is not False, _quantized_cache(c)
    for layer, window in _windows(c).items():
        label, (kv_heads, head_dim) = layer.replace("_", "-"), heads_of(c, layer)
        own: dict[str, Any] = {"kv_heads": kv_heads, "head_dim": head_dim}
        cached, op, paged = own, "paged_attention", None
        if c.has("kv_lora_rank"):  # prefill expands the latent, and decoding reads it as it is
            rank, whole = c.need("kv_lora_rank"), head_dim + c.need("qk_nope_head_dim")
            own = {"kv_heads": heads, "head_dim": whole, "value_dim": c.need("v_head_dim")}
            cached = {"kv_heads": 1, "head_dim": rank, "value_dim": head_dim}
            op, paged = "mla", {"head_dim": rank + head_dim, "value_dim": rank}
        softcap = c.number("attn_logit_softcapping")
        own = {**own, "window": window, "softcap": softcap, "sinks": c.architecture.sinks}
        keys, whole_prefill = min(_SHORT + (window or 0), context), min(_PREFILL, context)
        chunk = {"sequences": 2, "queries": min(TOKENS, keys), "keys": keys}
        prefill = {"sequences": 1, "queries": whole_prefill, "keys": whole_prefill}
        if window and not is_causal:
            c.left_out.append("attention in a window to both sides")
            continue
        yield Part("attention", label, common | own | chunk | {"causal": is_causal}, [prefill])
        if not is_causal:  # such a model does not decode
            continue
        decoding = common | (paged or own) | {"queries": 1}
        for end, stored in {"": {}, **cache}.items():
            short = decoding | stored | {"sequences": 5, "keys": keys}
            yield Part(op, label + end, short, [chunk])
            if context > keys:
                long = short | {"sequences": 1, "keys": context}
                yield Part(op, f"{label}{end}-long", long, kinds=["model", "probes", "census"])
            yield by_tokens("kv_append", label + end, "tokens", dtype=dtype, **cached, **stored)
        width = paged["value_dim"] if paged else head_dim
        splits = {"parts": 4, "queries": 3, "heads": heads, "channels": width, "dtype": dtype}
        yield Part("merge_attention", label, splits)
    if c.architecture.gates_attention:
        yield by_tokens("sigmoid_gate", "attention", "rows", n=heads * head_dim, dtype=dtype_of(c))


def recurrent_sizes(c: Config) -> dict[str, int]:
    names = {"key_heads": "num_key_heads", "heads": "num_value_heads"}
    names |= {"key_dim": "key_head_dim", "value_dim": "value_head_dim"}
    return {name: c.need(f"linear_{key}") for name, key in names.items()}


def _recurrences(c: Config) -> Iterator[Part]:
    dtype, found = dtype_of(c), {}
    if width := c.own("conv_L_cache"):
        own = {"silu": False, "bias": c.flag("conv_bias")}
        found["causal_conv1d"] = {"channels": c.need("hidden_size"), "width": width, **own}
    if width := c.own("linear_conv_kernel_dim"):
        sizes = recurrent_sizes(c)
        channels = 2 * sizes["key_heads"] * sizes["key_dim"] + sizes["heads"] * sizes["value_dim"]
        found = {"causal_conv1d": {"channels": channels, "width": width}, "gated_delta_rule": sizes}
        yield by_tokens("delta_gates", "linear-attention", "rows", n=sizes["heads"], dtype=dtype)
        norm = {"n": sizes["value_dim"], "eps": c.need("rms_norm_eps", click.FloatRange(0))}
        yield by_tokens("gated_rmsnorm", "linear-attention", "rows", dtype=dtype, **norm)
    for op, own in found.items():
        values, prefill = {**own, "dtype": dtype}, {"sequences": 1, "length": _PREFILL}
        yield Part(op, "decode", values | {"sequences": 5, "length": 1})
        yield Part(op, "prefill", values | {"sequences": 2, "length": 70}, [prefill])


def mixing_parts(c: Config) -> Iterator[Part]:
    for parts in _rotations, _attention, _softmaxes, _recurrences:
        yield from parts(c)
