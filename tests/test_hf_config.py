"""`gate gen --hf-config`: known answers, and agreement with the installed transformers."""

import copy
import inspect
import json
import re
import sys
from pathlib import Path
from random import Random
from types import SimpleNamespace

import numpy as np
import pytest
from published_configs import PUBLISHED
from sources import LFS_POINTER
from varied_configs import varied_config

import kernelgate
from kernelgate import GateError
from kernelgate.gen.ops.rope import rope
from kernelgate.gen.ops.rope.cases import CONTEXT, explicit_scaling
from kernelgate.gen.ops.router import router
from kernelgate.gen.registry import operations
from kernelgate.gen.sources import from_config
from kernelgate.gen.sources.architectures import ARCHITECTURES

LLAMA3 = {
    "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}  # fmt: skip
TINY = {
    "model_type": "mixtral", "hidden_size": 96, "num_attention_heads": 3, "num_key_value_heads": 1,
    "vocab_size": 300, "max_position_embeddings": 500, "torch_dtype": "float16",
    "intermediate_size": 40,
}  # fmt: skip
MODEL_TYPES = [name for name in ARCHITECTURES if name != "kimi_k2"]  # not in transformers
# The helpers below cannot read these models' modules. test_config_and_model.py runs them.
UNUSUAL = r"gpt(2|j|_bigcode|_neox)|codegen|falcon|phimoe|hybrid|nemotron|jamba|bamba|lfm|v1_moe"
LACKING = {  # these have no default that transformers can run
    "deepseek_v2": {"num_experts_per_tok": 6},
    "dots1": {"n_routed_experts": 128, "num_experts_per_tok": 6, "n_shared_experts": 2},
    "hunyuan_v1_dense": {"head_dim": 128},
    "ministral": {"head_dim": 128},
}
# In the old spellings. transformers writes the new ones.
CONFIGS = {
    "llama-3.1": {
        "model_type": "llama", "num_key_value_heads": 8, "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5, "rope_theta": 5e5, "rope_scaling": LLAMA3,
    },
    "qwen2.5-yarn": {
        "model_type": "qwen2", "hidden_size": 3584, "num_attention_heads": 28,
        "num_key_value_heads": 4, "rope_theta": 1e6,
        "rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768},
    },
    "qwen3-moe": {
        "model_type": "qwen3_moe", "head_dim": 128, "num_experts": 96, "norm_topk_prob": True,
    },
    "qwen2.5-vl": {
        "model_type": "qwen2_5_vl", "hidden_size": 3584, "num_attention_heads": 28,
        "num_key_value_heads": 4, "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]},
    },
    "gemma-3": {
        "model_type": "gemma3", "torch_dtype": "bfloat16",
        "text_config": {
            "model_type": "gemma3_text", "hidden_size": 5376, "head_dim": 128,
            "query_pre_attn_scalar": 168, "rope_local_base_freq": 2e4,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
    },
    "mixtral": {"model_type": "mixtral", "num_local_experts": 6, "head_dim": None},
    "deepseek-v3": {
        "model_type": "deepseek_v3", "max_position_embeddings": 163840, "n_routed_experts": 128,
        "scoring_func": "sigmoid", "topk_method": "noaux_tc",
        "rope_scaling": {
            "type": "yarn", "factor": 40, "mscale": 1.0, "mscale_all_dim": 1.0, "beta_fast": 32,
            "beta_slow": 1, "original_max_position_embeddings": 4096,
        },
    },
    "moonlight": {"model_type": "deepseek_v3", "q_lora_rank": None, "rope_interleave": False},
    "glm-4.5": {
        "model_type": "glm4_moe", "head_dim": 128, "n_routed_experts": 160, "use_qk_norm": True,
        "routed_scaling_factor": 2.5, "partial_rotary_factor": 0.5, "rope_theta": 1e6,
    },
}  # fmt: skip


def reading(values):
    """The geometries by operation and label, and what was left out."""
    config = from_config.text_config(values)
    found = {(one.part.op, one.part.label): one.geometry for one in from_config.covered(config)}
    return found, "\n".join(config.left_out)


def params(name, op):
    """Those of the ordinary case of each part."""
    config = from_config.text_config(CONFIGS[name])
    return {
        one.part.label: dict(draft.params)
        for one in from_config.covered(config)
        for draft in one.drafts
        if draft.flops and draft.id.startswith(f"{op}/")
    }


def test_llama():
    assert params("llama-3.1", "rope") == {"full-attention": {"theta": 5e5, "scaling": LLAMA3}}
    assert params("llama-3.1", "rmsnorm") == {"hidden": {"eps": 1e-5}}
    assert not params("llama-3.1", "router")


def test_qwen():
    found, _ = reading(CONFIGS["qwen2.5-yarn"])
    g = found["rope", "full-attention"]
    assert (g.heads, g.kv_heads, g.head_dim, g.context) == (28, 4, 128, 131072)
    assert g.scaling["attention_factor"] == pytest.approx(1.138629436)
    assert params("qwen3-moe", "router") == {"experts": {"k": 8}}
    assert reading(CONFIGS["qwen3-moe"])[0]["rmsnorm", "head"].n == 128


def test_gemma_scales_only_its_global_layers():
    assert params("gemma-3", "rope") == {
        "full-attention": {"theta": 1e6, "scaling": {"rope_type": "linear", "factor": 8}},
        "sliding-attention": {"theta": 2e4},
    }
    assert params("gemma-3", "rmsnorm")["hidden"] == {"eps": 1e-6, "weight_offset": 1}
    assert params("gemma-3", "softmax")["attention"]["scale"] == pytest.approx(168**-0.5)


def test_deepseek_and_glm():
    options = {"k": 8, "scoring": "sigmoid", "scale": 2.5}
    assert params("deepseek-v3", "router") == {"experts": options | {"groups": 8, "top_groups": 4}}
    assert params("deepseek-v3", "softmax")["attention"]["scale"] == pytest.approx(0.1352338)
    g = reading(CONFIGS["deepseek-v3"])[0]["rope", "full-attention"]
    assert (g.kv_heads, g.head_dim, g.mode) == (1, 64, "interleaved")
    assert g.scaling["attention_factor"] == 1
    assert params("glm-4.5", "router") == {"experts": options}
    assert params("glm-4.5", "rope") == {"full-attention": {"theta": 1e6, "rotary_dim": 64}}


@pytest.mark.parametrize("scaling", [LLAMA3, {"rope_type": "yarn", "factor": 4.0}])
def test_an_original_context_at_the_top_level_wins(scaling):
    found, _ = reading(TINY | {"rope_scaling": scaling, CONTEXT: 300})
    assert found["rope", "full-attention"].scaling[CONTEXT] == 300


def test_the_old_spelling_does_not_hide_the_new():
    new = {"rope_scaling": {}, "rope_parameters": LLAMA3 | {"rope_theta": 5e5}}
    g = reading(TINY | new)[0]["rope", "full-attention"]
    assert (g.theta, g.scaling) == (5e5, LLAMA3)
    linear = {"rope_type": "linear", "factor": 8.0}
    thetas = {"full_attention": {"rope_theta": 2e6}, "sliding_attention": {"rope_theta": 2e4}}
    gemma = {"model_type": "gemma3_text", "rope_scaling": linear, "rope_parameters": thetas}
    turns = [(g.theta, g.scaling) for (op, _), g in reading(gemma)[0].items() if op == "rope"]
    assert turns == [(2e6, linear), (2e4, None)]


@pytest.mark.parametrize("model_type", ["llama", "qwen2", "qwen3"])
def test_a_partial_rotary_factor_that_the_model_ignores_is_named(model_type):
    found, left_out = reading({"model_type": model_type, "partial_rotary_factor": 0.5})
    assert found["rope", "full-attention"].turned == 128
    assert f"partial_rotary_factor: {model_type} turns whole heads" in left_out


@pytest.mark.parametrize(
    ("changes", "named", "lost"),
    [
        ({"rope_scaling": {"type": "longrope"}}, "'longrope'", {"rope"}),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2}}, "a dynamic scaling", set()),
        ({"rope_scaling": LLAMA3 | {"high_freq_factor": 1}}, "high_freq_factor", {"rope"}),
        ({"rope_parameters": {"mrope_section": [4, 6, 6]}}, "mrope_section", set()),
        ({"rope_scaling": LLAMA3, "partial_rotary_factor": 0.5}, "partial_rotary", {"rope"}),
        ({"rope_scaling": LLAMA3 | {"type": "yarn"}}, "type 'yarn'", set()),
        ({"max_position_embeddings": 10485760}, "positions past 1,048,575", set()),
        ({"model_type": "olmo", "clip_qkv": 8}, "clip_qkv", {"router", "rmsnorm"}),
        ({"model_type": "apertus"}, "activate (mlp): kind: 'xielu'", {"router"}),
        ({"quantization_config": {"quant_method": "hqq"}}, "products of hqq", set()),
        ({"model_type": "deepseek_v3", "topk_method": "greedy"}, "'greedy'", {"router"}),
    ],
)
def test_what_cannot_be_expressed_is_named(changes, named, lost):
    found, left_out = reading(TINY | changes)
    assert named in left_out
    assert {"router", "rmsnorm", "softmax", "rope"} - {family for family, _ in found} == lost


@pytest.mark.slow
def test_a_windows_config_gives_the_same_vectors_and_they_pass(gate, tmp_path):
    text = json.dumps(TINY, indent=2)
    (tmp_path / "config.json").write_text(text)
    (tmp_path / "my model").mkdir()
    (tmp_path / "my model" / "config.json").write_text(text, "utf-8-sig", newline="\r\n")
    assert gate("gen", "--hf-config", "config.json", "-o", "a").status == 0
    ran = gate("gen", "--hf-config", "my model", "-o", "b")
    assert "hidden_size = 96\n" in ran.out and "rms_norm_eps = 1e-05 (default)" in ran.out
    files = [{f.name: f.read_bytes() for f in (tmp_path / each).iterdir()} for each in "ab"]
    assert files[0] == files[1] and len(files[0]) == 8
    turns = [case for case in kernelgate.load(tmp_path / "a" / "rope.h5") if case.op == "rope"]
    assert max(case.inputs["positions"].max() for case in turns) == 499
    assert gate("run", "a", "--impl", "cpu", "--strict", "--shard", "1/4").status == 0
    assert gate("gen", "matvec", "--hf-config", "config.json").refused("nothing to test", "matvec")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (LFS_POINTER, "Git LFS pointer"),
        (b"", "empty"),
        (b'{"model_type": "lla', "cut short"),
        (b"[1]", "not a JSON object"),
        (b"{}", "no model_type"),
        (b'{"model_type": "bert"}', "nothing to test: model_type 'bert' is unknown"),
        (b'{"model_type": "llama", "hidden_size": 4.5}', "hidden_size: '4.5'"),
        (b'{"model_type": "llama", "hidden_size": {}}', "hidden_size: "),
        (b'{"model_type": "phi", "partial_rotary_factor": 1e308}', "partial_rotary_factor: "),
        (b'{"model_type": "llama", "vocab_size": null}', "vocab_size is null"),
        (b'{"model_type": "llama", "rope_scaling": "yarn"}', "rope_scaling is no JSON object"),
    ],
)
def test_a_bad_config_is_named(tmp_path, content, cause):
    (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(GateError, match=f"config.json: .*{cause}"):
        from_config.read(tmp_path)


EVERY_MODELS = (
    "rmsnorm gemm glu rope attention kv_append merge_attention softmax filter_logits sample"
)


@pytest.mark.parametrize(
    ("name", "others"),
    [
        ("llama-3", "paged_attention"),
        ("qwen3-moe", "paged_attention router moe"),
        (
            "qwen3-next",
            "paged_attention router moe row_gate sigmoid_gate causal_conv1d gated_delta_rule "
            "delta_gates gated_rmsnorm",
        ),
        ("deepseek-v3", "mla router moe scaled_gemm scaled_quant"),
        ("gemma-3", "paged_attention multiply"),
        ("gpt-oss", "paged_attention router moe"),
    ],
)
def test_only_lookups_and_additions_are_left_out(tmp_path, capsys, name, others):
    (tmp_path / "config.json").write_text(json.dumps(PUBLISHED[name]))
    ops = {draft.id.partition("/")[0] for draft in from_config.read(tmp_path).drafts}
    assert ops == {*EVERY_MODELS.split(), *others.split(), "rope_apply"}
    out = capsys.readouterr().out
    assert re.findall("left out +(.*)", out) == ["embedding lookups and plain additions"]
    assert set(re.findall(r"covered +(\w+)", out)) == ops - {"rope_apply"}


def test_gpt_oss():
    found, _ = reading(PUBLISHED["gpt-oss"])
    full, sliding = (found["paged_attention", f"{kind}-attention"] for kind in ("full", "sliding"))
    assert (full.window, sliding.window, sliding.sinks, sliding.kv_heads) == (None, 128, True, 8)
    assert sliding.keys > 128 and found["paged_attention", "full-attention-long"].keys == 131072
    g = found["moe", "experts"]
    assert (g.format, g.bias, g.limit, g.alpha, g.beta) == ("mxfp4", "biases", 7, 1.702, 1)
    assert (g.experts, g.top_k, g.k, g.n) == (32, 4, 2880, 2880)


def test_caps_and_multipliers():
    found, _ = reading({"model_type": "gemma2"})
    assert found["attention", "sliding-attention"].softcap == 50
    assert (found["cap_logits", "logits"].cap, found["multiply", "embedding"].factor) == (30, 48)
    keys = {"logits_scaling": 8.0, "residual_multiplier": 0.22, "embedding_multiplier": 12.0}
    found, _ = reading({"model_type": "granite", **keys})
    assert [g.factor for g in of(found, "multiply")] == [12, 0.22, 1 / 8]


FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}


def compressed(format, inputs, **weights):
    group = {"weights": weights, "input_activations": inputs and {"num_bits": weights["num_bits"]}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"0": group}}


@pytest.mark.parametrize(
    ("given", "product", "quantizer", "experts"),
    [
        (FP8, "scaled_gemm e4m3 block", "e4m3 128 False", "e4m3"),
        (FP8 | {"scale_fmt": "ue8m0"}, "scaled_gemm e4m3 block", "e4m3 128 True", "e4m3"),
        ({"quant_method": "fp8"}, "scaled_gemm e4m3 tensor", None, None),
        ({"quant_method": "gptq", "bits": 4}, "int4_gemm f16 gptq 128", None, None),
        (
            {"quant_method": "gptq", "bits": 4, "group_size": -1},
            "int4_gemm f16 gptq 256", None, None,
        ),
        (
            {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM"},
            "int4_gemm f16 awq 64", None, None,
        ),
        (
            compressed("pack-quantized", None, num_bits=4, type="int", group_size=32),
            "int4_gemm f16 gptq 32", None, None,
        ),
        (
            compressed("int-quantized", True, num_bits=8, type="int", strategy="channel"),
            "scaled_gemm i8 row", "int8 256 False", None,
        ),
        (
            compressed("nvfp4-pack-quantized", True, num_bits=4, type="float", group_size=16),
            "fp4_gemm e2m1 nvfp4", "nvfp4 None False", None,
        ),
        ({"quant_method": "awq", "bits": 4, "version": "gemv"}, "gemm f16", None, "plain"),
    ],
)  # fmt: skip
def test_a_quantized_model_gets_its_products(given, product, quantizer, experts):
    sizes = {"hidden_size": 256, "num_attention_heads": 2, "intermediate_size": 128}
    found, left_out = reading(TINY | sizes | {"quantization_config": given})
    keys = "dtype", "granularity", "packing", "format", "group"
    (op, g), *rest = ((op, vars(g)) for (op, label), g in found.items() if label == "q")
    assert " ".join([op, *(str(g[key]) for key in keys if key in g)]) == product
    assert [f"{g['format']} {g['group']} {g['ceil']}" for _, g in rest] == [quantizer][
        : bool(quantizer)
    ]
    assert found["moe", "experts"].format == (experts or "plain")
    assert ("moe is made with plain weights" in left_out) == (not experts)
    assert ("products of awq" in left_out) == (op == "gemm")


def test_layers_that_a_quantization_exempts_get_plain_products_too():
    def has_gemm(*names):
        given = FP8 | {"modules_to_not_convert": ["lm_head", "model.layers.0.mlp.gate", *names]}
        return ("gemm", "q") in reading(TINY | {"quantization_config": given})[0]

    assert has_gemm("model.layers.*.self_attn") and not has_gemm()


def quantized(given):
    sizes = {"hidden_size": 256, "num_attention_heads": 2, "intermediate_size": 128}
    found, left_out = reading(TINY | sizes | {"quantization_config": given})
    return found, {op for op, label in found if re.fullmatch(r"q(-scheme\d)?", label)}, left_out


def test_each_group_and_override_gets_its_products():
    int4 = compressed("mixed-precision", None, num_bits=4, type="int", group_size=32)
    int8 = compressed("", True, num_bits=8, type="int", strategy="channel")
    int4["config_groups"]["1"] = int8["config_groups"]["0"]
    assert quantized(int4)[1] == {"int4_gemm", "scaled_gemm", "scaled_quant"}

    dynamic = {"+:.*mlp.*": {"group_size": 64}, "-:.*layers.0.*": {}}
    found, ops, _ = quantized({"quant_method": "gptq", "bits": 4, "dynamic": dynamic})
    assert ops == {"int4_gemm", "gemm"}
    assert [found["int4_gemm", label].group for label in ("q", "q-scheme2")] == [128, 64]


@pytest.mark.parametrize(
    ("weights", "inputs", "ops", "named"),
    [
        (4, {"num_bits": 8}, {"gemm"}, "the quantized products"),
        (8, {"num_bits": 8, "strategy": "tensor"}, {"scaled_gemm"}, "one scale for all"),
    ],
)
def test_the_activations_scheme_counts_too(weights, inputs, ops, named):
    given = compressed("float-quantized", None, num_bits=weights, type="float", strategy="channel")
    given["config_groups"]["0"]["input_activations"] = inputs
    _, found, left_out = quantized(given)
    assert found == ops and named in left_out


def scheme(weights, inputs=None, targets=("Linear",), **more):
    def spelled(bits, kind, strategy, **own):
        return {"num_bits": int(bits), "type": kind, "strategy": strategy, **own}

    def of(text):
        words = text.split()
        return spelled(*words[:3], **json.loads(" ".join(words[3:]) or "{}"))

    group = {"weights": of(weights), "input_activations": inputs and of(inputs)}
    groups = {"0": group | {"targets": [*targets]}}
    usual = {"quant_method": "compressed-tensors", "ignore": ["lm_head"], "config_groups": groups}
    return usual | more


INT4, BLOCKS = '4 int group {"group_size": 32}', '8 float block {"block_structure": [128, 128]}'
MXFP8 = '8 float group {"group_size": 32}'


@pytest.mark.parametrize(
    "given",
    [
        scheme(MXFP8, MXFP8),
        scheme('8 int group {"group_size": 128}', "8 int token"),
        scheme("8 int channel", '8 int token {"symmetric": false}'),
        scheme('8 int channel {"symmetric": false}', "8 int token"),
        scheme("8 int channel", "8 float token"),
        scheme("8 float channel", '8 float group {"group_size": 128}'),
        scheme(BLOCKS, "8 float token"),
        scheme(BLOCKS, '8 float group {"group_size": 64}'),
        scheme('4 float group {"group_size": 128}'),
        scheme('4 int block {"block_structure": [128, 128]}'),
        {"load_in_4bit": True},
        {"bits": 4, "group_size": 64},
    ],
)
def test_a_scheme_that_no_product_has_is_not_taken_for_another(given):
    _, ops, left_out = quantized(given)
    assert ops == {"gemm"} and "the quantized products" in left_out


@pytest.mark.parametrize(
    ("given", "ops"),
    [
        (scheme(INT4), "int4_gemm"),
        (scheme(INT4, targets=["re:.*mlp.*"]), "int4_gemm gemm"),
        (scheme(INT4, ignore=["re:.*(lm_head|self_attn).*"]), "int4_gemm gemm"),
        (scheme(BLOCKS, '8 float group {"group_size": 128}'), "scaled_gemm scaled_quant"),
        (scheme("8 float tensor", "8 float token"), "scaled_gemm scaled_quant"),
        (scheme(INT4, config_groups={}, kv_cache_scheme={"type": "float"}), "gemm"),
        (FP8 | {"kv_cache_scheme": "static"}, "scaled_gemm scaled_quant"),
    ],
)
def test_a_scheme_is_made_with_nothing_left_out(given, ops):
    _, found, left_out = quantized(given)
    assert found == {*ops.split()} and not re.search("quantize|cache", left_out)


@pytest.mark.parametrize(
    ("given", "named"),
    [
        (scheme(INT4, ignore=[]), "product of the logits"),
        (scheme(INT4, transform_config={"config_groups": {"u": {}}}), "transform_config"),
        (scheme(INT4, sparsity_config={"format": "sparse-24-bitmask"}), "sparsity_config"),
        (scheme(INT4, kv_cache_scheme={"type": "float", "strategy": "attn_head"}), "attn_head"),
        (FP8 | {"ignored_layers": ["model.layers.0.mlp.experts"]}, "experts that are not quant"),
    ],
)
def test_what_goes_with_a_scheme_is_named(given, named):
    assert named in quantized(given)[2]


def test_a_dynamic_order_is_that_of_groups():
    given = scheme('4 int group {"group_size": 32, "actorder": "dynamic"}')
    assert quantized(given)[0]["int4_gemm", "q"].g_idx


def test_a_quantized_cache_or_head_is_made_or_named():
    for said in (
        {"kv_cache_scheme": {"num_bits": 8, "type": "float"}},
        {"kv_cache_quant_algo": "FP8"},
    ):
        found = quantized(FP8 | said)[0]
        for op in "paged_attention", "kv_append":
            assert {g.cache for (name, _), g in found.items() if name == op} == {None, "e4m3"}
    assert "the cache in int8" in quantized(FP8 | {"kv_cache_scheme": {"type": "int"}})[2]
    assert "of the logits" in quantized({"quant_method": "gptq", "bits": 4, "lm_head": True})[2]


def test_a_model_that_is_not_causal_does_not_decode():
    found, _ = reading(TINY | {"is_causal": False})
    assert not found["attention", "full-attention"].causal
    assert not {"paged_attention", "kv_append"} & {op for op, _ in found}


@pytest.mark.parametrize(("first", "windows"), [(0, {99}), (1, {None, 99}), (2, {None})])
def test_qwens_last_layers_slide(first, windows):
    keys = {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 99}
    found, _ = reading(TINY | keys | {"num_hidden_layers": 2, "max_window_layers": first})
    assert {g.window for (op, _), g in found.items() if op == "attention"} == windows


def test_a_scaling_that_rope_lacks_leaves_the_rotation():
    values = {
        "model_type": "phi3",
        "partial_rotary_factor": 0.75,
        "rope_scaling": {"type": "longrope"},
    }
    found, left_out = reading(values)
    assert found["rope_apply", "full-attention"].turned == 72 and "rope's angles" in left_out


def test_experts_past_the_limit_of_a_tensor_are_halved():
    found, _ = reading(
        {"model_type": "kimi_k2", "n_routed_experts": 384, "n_group": 1, "topk_group": 1}
    )
    assert (found["moe", "experts"].experts, found["router", "experts"].experts) == (192, 384)


def test_a_name_is_looked_up_on_the_hub_unless_it_can_be_a_path(tmp_path, monkeypatch):
    def download(name, file):
        if name != "owner/tiny":
            raise OSError("404:\nnot found")
        (tmp_path / file).write_text(json.dumps(TINY))
        return str(tmp_path / file)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "huggingface_hub", SimpleNamespace(hf_hub_download=download))
    assert from_config.read(Path("owner/tiny")).origin["hf-config"].startswith("mixtral")
    with pytest.raises(GateError, match=r"owner/other: .* the hub gives no .*: 404: not found"):
        from_config.read(Path("owner/other"))
    (tmp_path / "folder").mkdir()
    for path in "folder/tiny", "owner/config.json", "tiny":
        with pytest.raises(GateError, match=r"no such file or directory$"):
            from_config.read(Path(path))
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(GateError, match="pip install huggingface_hub"):
        from_config.read(Path("owner/tiny"))


@pytest.fixture(scope="module")
def torch():
    pytest.importorskip("transformers")
    return pytest.importorskip("torch")


def text_config_of(values):
    from transformers import CONFIG_MAPPING

    whole = CONFIG_MAPPING[values["model_type"]].from_dict(copy.deepcopy(values))
    return whole.get_text_config(), json.loads(whole.to_json_string(use_diff=False))


def model_of(config, **options):
    from transformers import AutoModel

    return AutoModel.from_config(config, **options)


@pytest.mark.parametrize("name", [*MODEL_TYPES, *CONFIGS])
def test_transformers_agrees(torch, name):
    values = CONFIGS.get(name, {"model_type": name})
    if name in ("glm4_moe", "glm4v_moe_text"):  # their defaults would turn 21 of 42 elements
        values["head_dim"] = 128
    values |= LACKING.get(name, {})
    (config, saved), (found, _) = text_config_of(values), reading(values)
    assert reading(saved)[0] == found  # in the new spellings, with every default written out
    if re.search(UNUSUAL, name):  # a default that is derived follows what it is derived from
        wider = values | {"hidden_size": 2 * config.hidden_size}
        assert reading(text_config_of(wider)[1])[0] == reading(wider)[0]
        return
    if "gemma" not in values["model_type"]:
        config.num_hidden_layers = 6  # enough for every kind of layer
    with torch.device("meta"):
        model = model_of(config)
    assert ("rope", "sliding-attention" if "gemma4" in name else "full-attention") in found
    assert_agrees(torch, found, model)


@pytest.mark.parametrize("count", [2, pytest.param(60, marks=pytest.mark.slow)])
@pytest.mark.parametrize("model_type", [t for t in MODEL_TYPES if not re.search(UNUSUAL, t)])
def test_transformers_agrees_on_any_config_that_it_can_run(torch, model_type, count):
    runnable = 0
    for seed in range(20 * count):
        values = varied_config(model_type, Random(f"{model_type} {count} {seed}"))
        values = LACKING.get(model_type, {}) | values
        try:
            model = model_of(text_config_of(values)[0], dtype=torch.float32)
            model(input_ids=torch.tensor([[1, 2, 3]]), use_cache=False)
        except Exception:
            continue
        try:
            found, left_out = reading(values)
            if "k is more than" in left_out:  # transformers would choose masked experts
                continue
            if model_type == "phi3" and "scaling of type" in left_out:
                continue
            is_named = "proportional" in left_out or "breaks its scaling" in left_out
            assert ("rope", "full-attention") in found or is_named, left_out
            assert_agrees(torch, found, model)
        except (AssertionError, GateError) as error:
            raise AssertionError(f"{json.dumps(values)} is misread: {error}") from error
        if (runnable := runnable + 1) == count:
            return
    pytest.fail(f"transformers ran only {runnable} configs")


def assert_agrees(torch, found, model):
    def modules(pattern):
        return [m for m in model.modules() if re.search(pattern, type(m).__name__)]

    config = model.config
    assert_norms_agree(torch, found, modules("RMSNorm$") or modules("LayerNorm$"))
    assert_layers_agree(torch, found, model)

    attentions = modules("Attention$")
    scale = found["softmax", "attention"].scale or 1
    assert scale == pytest.approx(attentions[0].scaling, rel=1e-10)
    assert found["softmax", "attention"].rows == config.num_attention_heads
    assert found["softmax", "vocabulary"].n == config.vocab_size

    rotary = type(modules("RotaryEmbedding$")[0])(config)
    for label, g in ((label, g) for (family, label), g in found.items() if family == "rope"):
        layer, prefix, attention = label.replace("-", "_"), "", attentions[0]
        if hasattr(rotary, "layer_types"):
            prefix, attention = f"{layer}_", attentions[config.layer_types.index(layer)]
        frequency = rope.frequencies(g.theta, g.turned, g.head_dim)
        if g.scaling:
            frequency = rope.rescale(frequency, g.theta, g.scaling)
        np.testing.assert_allclose(frequency, getattr(rotary, f"{prefix}inv_freq"), rtol=1e-5)
        gain = getattr(rotary, f"{prefix}attention_scaling")
        assert rope.gain(g.scaling or {}) == pytest.approx(gain, rel=1e-10)
        assert g.mode == pairing(torch, attention, config)
        assert g.context >= config.max_position_embeddings
        if hasattr(attention, "kv_lora_rank"):
            assert (g.kv_heads, g.head_dim) == (1, attention.qk_rope_head_dim)
        else:
            assert g.head_dim == attention.head_dim
            assert g.kv_heads * attention.num_key_value_groups == g.heads

    gates = modules("Router$")
    assert bool(gates) == (("router", "experts") in found)
    if gates:
        config.hidden_size = len(gates[0].weight)  # so that the identity gives the logits
        assert_routes_alike(torch, type(gates[0])(config), found["router", "experts"])


def of(found, op):
    return [g for (its, _), g in found.items() if its == op]


def assert_norms_agree(torch, found, norms):
    op = "rmsnorm" if "RMS" in type(norms[0]).__name__ else "layer_norm"
    weighted = [m for m in norms if hasattr(m, "weight")]
    ours = {(g.n, g.eps) for g in of(found, op)}
    theirs = {(m.weight.shape[-1], getattr(m, "eps", None) or m.variance_epsilon) for m in weighted}
    assert ours >= theirs and len(ours - theirs) <= (len(norms) > len(weighted)), (ours, theirs)
    if op == "rmsnorm":
        norm = type(weighted[0])(4)
        torch.nn.init.zeros_(norm.weight)
        assert round(norm(torch.ones(4))[0].item()) == found[op, "hidden"].weight_offset


def assert_layers_agree(torch, found, model):
    """Each linear layer, window, activation, stack of experts and recurrence has its part."""
    config, ours = model.config, {(g.n, g.k, g.bias) for g in of(found, "gemm")}
    windows = {g.window for g in of(found, "attention")}
    for name, m in model.named_modules():
        kind = type(m).__name__
        if re.search("indexer|altup|laurel|per_layer", name):  # named as left out
            continue
        if isinstance(m, torch.nn.Linear):
            assert (m.out_features, m.in_features, m.bias is not None) in ours, name
        elif kind.endswith("Attention"):
            has_own = hasattr(m, "sliding_window") and config.model_type != "exaone4"
            if has_own and config.model_type != "dots1":
                assert (m.sliding_window or None) in windows, name
            assert hasattr(m, "sinks") == of(found, "attention")[0].sinks
            if hasattr(m, "kv_lora_rank"):
                (g,), latent = of(found, "attention"), found["mla", "full-attention"]
                assert (g.head_dim, g.value_dim) == (m.qk_head_dim, m.v_head_dim)
                assert latent.head_dim == m.kv_a_proj_with_mqa.out_features
                assert (latent.value_dim, latent.scale) == (
                    m.kv_lora_rank,
                    pytest.approx(m.scaling),
                )
        elif kind.endswith("Experts"):
            g = found["moe", "experts"]
            assert g.experts <= len(m.down_proj) and g.top_k == found["router", "experts"].k
            assert sorted(m.down_proj.shape[1:]) == sorted([g.k, g.n])
            assert (g.bias == "biases") == hasattr(m, "down_proj_bias")
            assert (g.limit, g.alpha) == (getattr(m, "limit", None), getattr(m, "alpha", 1))
        elif kind.endswith("MLP") and config.model_type not in ("apertus", "gpt_oss"):
            (f,) = (c for key, c in m.named_children() if key.startswith("act"))
            is_gated = any(key.startswith("gate") for key, _ in m.named_children())
            x, g = torch.linspace(-3, 3, 7), of(found, "glu" if is_gated else "activate")[0]
            step, others = ("glu", [np.ones((1, 7))]) if is_gated else ("activate", [])
            y = operations()[step].formula(x[None].double().numpy(), *others, kind=g.kind)
            np.testing.assert_allclose(y[0], f(x), atol=1e-6)
        elif kind.endswith("GatedDeltaNet"):
            g, convolution = found["gated_delta_rule", "decode"], found["causal_conv1d", "decode"]
            assert (g.key_heads, g.heads) == (m.num_k_heads, m.num_v_heads)
            assert (g.key_dim, g.value_dim) == (m.head_k_dim, m.head_v_dim)
            assert (convolution.channels, 1, convolution.width) == m.conv1d.weight.shape
            assert found["gated_rmsnorm", "linear-attention"].n == len(m.norm.weight)


def pairing(torch, attention, config):
    code = sys.modules[type(attention).__module__]
    if hasattr(code, "apply_rotary_pos_emb_interleave"):
        may_choose = "rope_interleave" in inspect.getsource(type(attention))
        return "half" if may_choose and not config.rope_interleave else "interleaved"
    if not hasattr(code, "rotate_half"):  # neighbours as complex numbers, or else halves
        return "interleaved" if "view_as_complex" in inspect.getsource(code) else "half"
    rotate = getattr(code, "rotate_half_llm", code.rotate_half)  # the other is the vision tower's
    return {-1: "interleaved", -2: "half"}[rotate(torch.arange(4))[0].item()]


def assert_routes_alike(torch, gate, g):
    random = torch.Generator().manual_seed(0)
    with torch.no_grad():
        gate.weight.copy_(torch.eye(*gate.weight.shape))
        bias = getattr(getattr(gate, "moe_statics", gate), "e_score_correction_bias", None)
        takes_bias = "e_score_correction_bias" in inspect.signature(gate.forward).parameters
        bias = torch.zeros(len(gate.weight)) if takes_bias else bias
        assert (g.experts, g.bias) == (len(gate.weight), bias is not None)
        if g.bias:
            bias = bias.uniform_(-0.1, 0.1, generator=random).numpy().ravel()
        x = torch.randn(9, gate.weight.shape[1], generator=random)
        got = gate(x, *[torch.tensor(bias)] if takes_bias else [])
    theirs = torch.zeros(9, g.experts).scatter(1, got[2], got[1]) if len(got) == 3 else got[0]
    options = g.scoring, g.renormalize, g.scale, g.groups, g.top_groups
    want, ours = (
        router.reference(x[:, : g.experts].numpy(), g.k, bias, *options),
        0 * theirs.numpy(),
    )
    np.put_along_axis(ours, want["ids"], want["weights"], axis=1)
    np.testing.assert_allclose(ours, theirs, rtol=1e-5)


def test_a_complete_scaling_is_left_as_it_is():
    yarn = explicit_scaling({"type": "yarn", "factor": 2.5, "truncate": False}, 4096)
    assert yarn["truncate"] is False and yarn[CONTEXT] == 4096
    assert explicit_scaling(yarn, 1) == yarn
