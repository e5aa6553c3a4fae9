"""What a model does to each token alone: norms, projections, experts and sampling."""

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
    json_map,
)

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
    return rule if isinstance(rule, bool) else bool(c.get(rule, click.BOOL))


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
    for label, width in _mlp_widths(c).items():
        yield f"{label}-up", width, hidden, mlp
        if c.architecture.has_glu:
            yield f"{label}-gate-up", 2 * width, hidden, mlp
        yield f"{label}-down", hidden, width, mlp


def _quantization(c: Config) -> tuple[str | None, dict[str, Any]]:
    """The product of the quantized layers, and its options."""
    given = json_map("quantization_config", c.values.get("quantization_config"))
    method = given.get("quant_method")
    if method == "fp8" and given.get("weight_block_size") == [128, 128]:
        return "scaled_gemm", {"dtype": "e4m3", "granularity": "block", "out_dtype": _half(c)}
    if method in ("gptq", "awq") and given.get("bits") == 4:
        options = {"dtype": _half(c), "packing": method, "g_idx": bool(given.get("desc_act"))}
        return "int4_gemm", options | {"group": given.get("group_size", 128)}
    if method == "mxfp4":  # of the experts alone
        return "fp4_gemm", {}
    if given:
        c.left_out.append(f"the quantized products of {method}: --safetensors reads their layouts")
    return None, {}


def _half(c: Config) -> str:
    return "f16" if dtype_of(c) == "f16" else "bf16"


def _projections(c: Config) -> Iterator[Part]:
    hidden, (op, options) = c.need("hidden_size"), _quantization(c)
    for label, n, k, bias in _layers(c):
        if op == "scaled_gemm" and not label.startswith("absorbed"):
            yield by_tokens(op, label, "m", n=n, k=k, bias=bias, **options)
            if k % 128 == 0:
                values = {"format": "e4m3", "group": 128, "ceil": False, "global_scale": False}
                yield by_tokens("scaled_quant", label, "m", k=k, dtype=_half(c), **values)
        elif op == "int4_gemm":
            whole = {"group": k, "g_idx": False} if options["group"] in (-1, k) else {}
            yield by_tokens(op, label, "m", n=n, k=k, **options | whole)
        else:
            yield by_tokens("gemm", label, "m", n=n, k=k, bias=bias, dtype=dtype_of(c))
    plain = {"k": hidden, "dtype": dtype_of(c)}
    if experts := _experts(c):
        yield by_tokens("gemm", "router", "m", n=experts, bias=_has_bias(c, "experts"), **plain)
        if c.own("shared_expert_intermediate_size", NATURAL):
            yield by_tokens("gemm", "shared-gate", "m", n=1, bias=False, **plain)
    logits = {"m": TOKENS, "n": c.need("vocab_size"), "bias": _has_bias(c, "head"), **plain}
    yield Part("gemm", "logits", logits, [{"m": 1}])  # prefill needs only the last token's


def _activations(c: Config) -> Iterator[Part]:
    name, dtype = c.get("hidden_act", click.STRING), dtype_of(c)
    op, kind = "glu" if c.architecture.has_glu else "activate", _ACTIVATIONS.get(name, name)
    for label, n in _mlp_widths(c).items():
        yield by_tokens(op, label, "t" if op == "glu" else "rows", n=n, dtype=dtype, kind=kind)


def _router(c: Config) -> Iterator[Part]:
    values = {"experts": _experts(c), "k": c.need("num_experts_per_tok")}
    values |= c.architecture.router or {}
    if c.has("norm_topk_prob"):
        values["renormalize"] = bool(c.get("norm_topk_prob", click.BOOL))
    if c.has("routed_scaling_factor"):
        values["scale"] = c.need("routed_scaling_factor", click.FLOAT)
        is_biased = values.get("bias")
        usual = ("sigmoid", "noaux_tc") if is_biased else ("softmax", "greedy")
        for key, known in zip(("scoring_func", "topk_method"), usual, strict=True):
            if (found := c.get(key, None)) not in (None, known):
                c.left_out.append(f"the router: its {key} is {found!r}, not {known!r}")
                return
    if c.has("n_group"):
        values["groups"], values["top_groups"] = c.get("n_group"), c.get("topk_group")
    yield by_tokens("router", "experts", "tokens", **values)


def _mixture(c: Config) -> Iterator[Part]:
    if not (experts := _experts(c)):
        return
    yield from _router(c)
    hidden, n, top_k = map(c.need, ("hidden_size", "moe_intermediate_size", "num_experts_per_tok"))
    form = {"scaled_gemm": "e4m3", "fp4_gemm": "mxfp4"}.get(_quantization(c)[0] or "", "plain")
    dtype = c.architecture.narrow_type or (dtype_of(c) if form == "plain" else _half(c))
    each = 2 * n * hidden * {"e4m3": 1, "mxfp4": 0.5}.get(form, 4 if dtype == "f32" else 2)
    while experts * each > _MOST_EXPERT_BYTES and experts > 2 * top_k:
        experts = -(-experts // 2)  # as on one of several GPUs
    gating = {key: c.own(f"swiglu_{key}", click.FLOAT) for key in ("limit", "alpha")}
    gating["beta"] = float(c.has("swiglu_alpha"))
    options = {"format": form, "bias": "biases" if _has_bias(c, "experts") else "none", **gating}
    sizes = {"k": hidden, "n": n, "experts": experts, "top_k": top_k}
    part = by_tokens("moe", "experts", "t", dtype=dtype, **sizes, **options)
    is_dear = form == "e4m3" and hidden >= 1024  # its stored weights are whole blocks of rows
    yield replace(part, kinds=["exact"] * is_dear)
    yield by_tokens("glu", "experts", "t", n=n, dtype=dtype, kind="silu", **gating)
    if (name := c.get("hidden_act", click.STRING)) not in ("silu", "swish"):
        c.left_out.append(f"the experts' {name}: moe is made with silu")
    if c.own("shared_expert_intermediate_size", NATURAL):
        yield by_tokens("row_gate", "shared", "rows", n=hidden, dtype=dtype_of(c))


def _ends(c: Config) -> Iterator[Part]:
    """What scales the embeddings, the residual stream and the logits; and sampling."""
    hidden, vocabulary, dtype = c.need("hidden_size"), c.need("vocab_size"), dtype_of(c)
    embedding, residual, logits = (
        c.own(key, click.FLOAT)
        for key in ("embedding_multiplier", "residual_multiplier", "logit_scale")
    )
    if divisor := c.own("logits_scaling", click.FLOAT):
        logits = 1 / divisor
    embedding = hidden**0.5 if c.architecture.scales_embedding else embedding
    for label, factor in ("embedding", embedding), ("residual", residual):
        if factor and factor != 1:
            yield by_tokens("multiply", label, "rows", n=hidden, dtype=dtype, factor=factor)
    row = {"rows": 2, "n": vocabulary, "dtype": dtype}
    if logits and logits != 1:
        yield Part("multiply", "logits", row | {"factor": logits})
    if cap := c.own("final_logit_softcapping", click.FLOAT):
        yield Part("cap_logits", "logits", row | {"cap": cap})
    for op in "filter_logits", "sample":
        yield Part(op, "vocabulary", {"rows": 4, "vocabulary": vocabulary, "dtype": "f32"})


def layer_parts(c: Config, with_projections: bool) -> Iterator[Part]:
    for parts in _norms, *[_projections] * with_projections, _activations, _mixture, _ends:
        yield from parts(c)
