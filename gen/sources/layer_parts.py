"""What a model does to each token alone: norms, projections, experts and sampling."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import click

from .mixing_parts import recurrent_sizes
from .model_config import (
    FULL,
    LAYERS,
    NATURAL,
    TOKENS,
    Config,
    Part,
    by_tokens,
    dtype_of,
    dtypes,
    heads_of,
)
from .quantization import Quantization, quantization_of

_ACTIVATIONS = {
    **dict.fromkeys(["silu", "swish"], "silu"),
    **dict.fromkeys(["gelu_pytorch_tanh", "gelu_new", "gelu_fast"], "gelu_tanh"),
    **{"gelu": "gelu", "relu2": "relu2"},
}
_MOST_EXPERT_BYTES = 1 << 34  # of w1, which is the limit of a tensor


def _norms(c: Config) -> Iterator[Part]:
    eps = c.need("rms_norm_eps", click.FloatRange(0))
    norms = {"hidden": (c.need("hidden_size"), eps)}
    if c.architecture.head_norm or c.own("use_qk_norm", click.BOOL):
        norms["head"] = heads_of(c)[1], eps
    if c.architecture.whole_norm:
        kv_heads, width = heads_of(c)
        norms |= {"q": (c.need("num_attention_heads") * width, eps), "k": (kv_heads * width, eps)}
    if c.has("global_head_dim"):
        norms["global-head"] = heads_of(c, FULL)[1], eps
    for label in "q", "kv":
        if c.has("kv_lora_rank") and (rank := c.get(f"{label}_lora_rank")):
            norms[f"{label}-latent"] = rank, c.architecture.latent_eps or eps
    op, offset = c.architecture.norm, c.architecture.weight_offset
    for label, (n, its_eps) in norms.items():
        for dtype in dtypes(c):
            own = {"weight_offset": offset} if op == "rmsnorm" else {}
            yield by_tokens(op, label, "rows", n=n, dtype=dtype, eps=its_eps, **own)


def _experts(c: Config) -> int:
    return 0 if c.architecture.router is None else c.get("num_experts", NATURAL) or 0


def _mlp_widths(c: Config) -> dict[str, int]:
    """Of the layers without experts, and of the expert that all tokens share."""
    widths: dict[str, int] = {}
    kinds = c.values.get("mlp_layer_types") if c.has("mlp_layer_types") else None
    is_dense = [
        not _experts(c),
        "dense" in kinds if isinstance(kinds, list) else c.own("first_k_dense_replace", NATURAL),
        c.own("mlp_only_layers", None),
        (c.own("decoder_sparse_step") or 1) > 1,
    ]
    if any(is_dense) and c.has("intermediate_size"):
        by_layer = c.get("intermediate_size", None)
        if isinstance(by_layer, list) and by_layer and all(type(n) is int for n in by_layer):
            widths |= {f"mlp{i or ''}": n for i, n in enumerate(sorted(set(by_layer)))}
        else:
            widths["mlp"] = c.need("intermediate_size")
    if _experts(c):
        count = c.own("n_shared_experts", NATURAL) or 0
        own = c.own("shared_expert_intermediate_size", NATURAL)
        if width := own or count * c.need("moe_intermediate_size"):
            widths["shared"] = width
    return widths


def _has_bias(c: Config, role: str) -> bool:
    rule = c.architecture.biases.get(role, False)
    return rule if isinstance(rule, bool) else c.flag(rule)


def _layers(c: Config) -> Iterator[tuple[str, int, int, bool]]:
    """The label, N, K and bias of each linear layer, apart and as engines join them."""
    hidden, heads = c.need("hidden_size"), c.need("num_attention_heads")
    qkv, out, mlp = (_has_bias(c, role) for role in ("qkv", "out", "mlp"))
    if c.has("kv_lora_rank"):
        keys = "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"
        (rank, plain, turned, value), q_rank = map(c.need, keys), c.get("q_lora_rank")
        if q_rank:
            yield "q-latent", q_rank, hidden, qkv
        yield "q", heads * (plain + turned), q_rank or hidden, False
        yield "kv-latent", rank + turned, hidden, qkv
        yield "kv", heads * (plain + value), rank, False
        yield "absorbed-k", rank, plain, False  # for each head, in decoding
        yield "absorbed-v", value, rank, False
        yield "out", hidden, heads * value, out
    else:
        for layer in LAYERS if c.has("global_head_dim") else [FULL]:
            (kv_heads, width), end = heads_of(c, layer), "" if layer == FULL else "-sliding"
            q = heads * width * (1 + c.architecture.gates_attention)
            for label, n in ("q", q), ("kv", kv_heads * width), ("qkv", q + 2 * kv_heads * width):
                yield label + end, n, hidden, qkv
            yield "out" + end, hidden, heads * width, out
    if c.has("linear_conv_kernel_dim"):
        sizes = recurrent_sizes(c)
        keys_width, values = (
            sizes["key_heads"] * sizes["key_dim"],
            sizes["heads"] * sizes["value_dim"],
        )
        apart = {"qkv": 2 * keys_width + values, "z": values, "b": sizes["heads"]}
        joined = {"qkvz": 2 * keys_width + 2 * values, "ba": 2 * sizes["heads"]}
        yield from ((f"linear-{label}", n, hidden, False) for label, n in (apart | joined).items())
        yield "linear-out", hidden, values, False
    if c.has("conv_L_cache"):
        yield "conv-in", 3 * hidden, hidden, c.flag("conv_bias")
        yield "conv-out", hidden, hidden, c.flag("conv_bias")
    for label, width in _mlp_widths(c).items():
        yield f"{label}-up", width, hidden, mlp
        if c.architecture.has_glu:
            yield f"{label}-gate-up", 2 * width, hidden, mlp
        yield f"{label}-down", hidden, width, mlp


def _products(c: Config, q: Quantization) -> Iterator[Part]:
    (op, options, quantizer), exempts_layers = q.product(), q.exempts_layers()
    spares_products = {"mxfp4": _experts(c), "compressed-tensors": not q.groups}.get(q.method)
    if op == "gemm" and q.tops and not spares_products:
        method = q.method or "a method without a name"
        c.left_out.append(f"the quantized products of {method}: gemm is made in their place")
    if op == "scaled_gemm" and not quantizer:
        c.left_out.append("the quantizer of the activations, with one scale for all of them")
    for label, n, k, bias in _layers(c):
        is_plain = op == "gemm" or label.startswith("absorbed")
        if is_plain or exempts_layers:
            yield by_tokens("gemm", label, "m", n=n, k=k, bias=bias, dtype=dtype_of(c))
        if is_plain:
            continue
        own: dict[str, Any] = {"bias": bias} if op == "scaled_gemm" else {}
        own |= {"group": k, "g_idx": False} if options.get("group") in (-1, k) else {}
        yield by_tokens(op, label, "m", n=n, k=k, **options | own)
        if quantizer:
            own = {"ceil": False, "global_scale": False, "dtype": q.dtype, **quantizer}
            own |= {"group": k} if own.get("group") == -1 else {}
            yield by_tokens("scaled_quant", label, "m", k=k, **own)


def _projections(c: Config) -> Iterator[Part]:
    hidden, q = c.need("hidden_size"), quantization_of(c.values, {})
    c.left_out.extend(q.beyond())
    schemes = {repr(scheme.product()): scheme for scheme in q.schemes()}
    for number, scheme in enumerate(schemes.values(), 1):  # any layer may be in any of them
        end = f"-scheme{number}" * (number > 1)
        yield from (replace(part, label=part.label + end) for part in _products(c, scheme))
    plain = {"k": hidden, "dtype": dtype_of(c)}
    if experts := _experts(c):
        for dtype in dict.fromkeys([dtype_of(c), "f32"]):  # many models route in float32
            own = plain | {"dtype": dtype, "bias": _has_bias(c, "experts")}
            yield by_tokens("gemm", "router", "m", n=experts, **own)
        if c.architecture.gates_shared:
            yield by_tokens("gemm", "shared-gate", "m", n=1, bias=False, **plain)
    logits = {"m": TOKENS, "n": c.need("vocab_size"), "bias": _has_bias(c, "head"), **plain}
    yield Part("gemm", "logits", logits, [{"m": 1}])  # prefill needs only the last token's


def _activations(c: Config) -> Iterator[Part]:
    name, dtype = c.get("hidden_act", click.STRING), dtype_of(c)
    op = "glu" if c.architecture.has_glu else "activate"
    is_tanh = name == "gelu" and c.architecture.tanh_gelu
    kind = "gelu_tanh" if is_tanh else _ACTIVATIONS.get(name, name)
    for label, n in _mlp_widths(c).items():
        yield by_tokens(op, label, "t" if op == "glu" else "rows", n=n, dtype=dtype, kind=kind)


def _router(c: Config) -> Iterator[Part]:
    values = {"experts": _experts(c), "k": c.need("num_experts_per_tok")}
    values |= c.architecture.router or {}
    if c.has("norm_topk_prob"):
        values["renormalize"] = c.flag("norm_topk_prob")
    if c.has("use_expert_bias"):
        values["bias"] = c.flag("use_expert_bias")
    if c.has("routed_scaling_factor"):
        values["scale"] = c.need("routed_scaling_factor", click.FLOAT)
        is_sigmoid = values.get("scoring") == "sigmoid"
        usual = ("sigmoid", "noaux_tc") if is_sigmoid else ("softmax", "greedy")
        for key, known in zip(("scoring_func", "topk_method"), usual, strict=True):
            if (found := c.get(key, None)) not in (None, known):
                c.left_out.append(f"the router: its {key} is {found!r}, not {known!r}")
                return
    if c.has("n_group"):
        values["groups"], values["top_groups"] = c.get("n_group"), c.get("topk_group")
    yield by_tokens("router", "experts", "tokens", **values)


def _experts_format(q: Quantization) -> str | None:
    """None, if `moe` lacks it."""
    op, product, _ = q.product()
    if (product.get("dtype"), product.get("granularity")) == ("e4m3", "block"):
        return "e4m3"
    if "mxfp4" in (q.method, product.get("format")):
        return "mxfp4"
    return "plain" if op == "gemm" else None


def _mixture(c: Config) -> Iterator[Part]:
    if not (experts := _experts(c)):
        return
    yield from _router(c)
    hidden, n, top_k = map(c.need, ("hidden_size", "moe_intermediate_size", "num_experts_per_tok"))
    if not c.architecture.has_glu:
        c.left_out.append("the experts, which have no gate")
        return
    q = quantization_of(c.values, {})
    forms = [_experts_format(scheme) for scheme in q.schemes()]
    form = next(filter(None, forms), "plain")
    if any(own != form for own in forms):
        c.left_out.append(f"the experts in {q.method}: moe is made with {form} weights")
    if form != "plain" and any(re.search(r"\bexperts", name) for name in q.exempt()):
        c.left_out.append(f"the experts that are not quantized: moe is made with {form} weights")
    dtype = c.architecture.narrow_type or (dtype_of(c) if form == "plain" else q.dtype)
    each = 2 * n * hidden * {"e4m3": 1, "mxfp4": 0.5}.get(form, 4 if dtype == "f32" else 2)
    while experts * each > _MOST_EXPERT_BYTES and experts > 2 * top_k:
        experts = -(-experts // 2)  # as on one of several GPUs
    gating = {key: c.number(f"swiglu_{key}") for key in ("limit", "alpha")}
    gating["beta"] = float(c.has("swiglu_alpha"))
    options = {"format": form, "bias": "biases" if _has_bias(c, "experts") else "none", **gating}
    sizes = {"k": hidden, "n": n, "experts": experts, "top_k": top_k}
    part = by_tokens("moe", "experts", "t", dtype=dtype, **sizes, **options)
    is_dear = form == "e4m3" and hidden >= 1024  # its stored weights are whole blocks of rows
    yield replace(part, kinds=["exact"] * is_dear)
    yield by_tokens("glu", "experts", "t", n=n, dtype=dtype, kind="silu", **gating)
    if (name := c.get("hidden_act", click.STRING)) not in ("silu", "swish"):
        c.left_out.append(f"the experts' {name}: moe is made with silu")
    if c.architecture.gates_shared:
        yield by_tokens("row_gate", "shared", "rows", n=hidden, dtype=dtype_of(c))


def _ends(c: Config) -> Iterator[Part]:
    """What scales the embeddings, the residual stream and the logits; and sampling."""
    hidden, vocabulary, dtype = c.need("hidden_size"), c.need("vocab_size"), dtype_of(c)
    keys = {"embedding": "embedding_multiplier", "residual": "residual_multiplier"}
    for label, key in (keys | {"last": "hidden_scale"}).items():
        if (factor := c.number(key)) not in (None, 1):
            yield by_tokens("multiply", label, "rows", n=hidden, dtype=dtype, factor=factor)
    row = {"rows": 2, "n": vocabulary, "dtype": dtype}
    if (factor := c.number("logit_scale")) not in (None, 1):
        yield Part("multiply", "logits", row | {"factor": factor})
    if cap := c.number("final_logit_softcapping"):
        yield Part("cap_logits", "logits", row | {"cap": cap})
    for op in "filter_logits", "sample":
        yield Part(op, "vocabulary", {"rows": 4, "vocabulary": vocabulary, "dtype": "f32"})


def layer_parts(c: Config, with_projections: bool) -> Iterator[Part]:
    for parts in _norms, *[_projections] * with_projections, _activations, _mixture, _ends:
        yield from parts(c)
