"""`gate gen --hf-model`, on small random models."""

import sys

import pytest

from kernelgate import GateError
from kernelgate.gen.audit.trials import findings, in_profile, outputs_of
from kernelgate.gen.build import build_case
from kernelgate.gen.registry import operations
from kernelgate.gen.sources import from_model

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

SMALL = {
    "hidden_size": 64, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "vocab_size": 300, "initializer_range": 0.2, "pad_token_id": 0,
    "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
DENSE = {"rmsnorm", "rope", "attention", "paged_attention", "gemm", "filter_logits", "softmax"}
MODELS = {
    "llama": ({}, {"glu"}),
    "qwen3_moe": (EXPERTS | {"head_dim": 16}, {"router", "moe"}),
    "deepseek_v3": (
        {"num_key_value_heads": 4, "q_lora_rank": 24, "kv_lora_rank": 32, "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 16, "v_head_dim": 16, "n_routed_experts": 8, "num_experts_per_tok": 2,
        "n_group": 2, "topk_group": 1, "moe_intermediate_size": 32, "first_k_dense_replace": 1},
        {"glu", "router", "moe", "mla"},
    ),
    "gpt_oss": (
        {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16, "sliding_window": 24},
        {"router", "moe"},
    ),
    "qwen3_next": (
        EXPERTS | {"head_dim": 16, "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 16,
        "linear_value_head_dim": 16, "shared_expert_intermediate_size": 32},
        {"glu", "router", "moe", "gated_delta_rule", "causal_conv1d", "gated_rmsnorm"},
    ),
    "gemma2": ({"head_dim": 16, "sliding_window": 24}, {"glu"}),
    "gemma3_text": (
        {"head_dim": 16, "sliding_window": 24,
        "layer_types": ["sliding_attention", "full_attention"]},
        {"glu"},
    ),
    "phi3": ({}, {"glu"}),
    "glm4": ({"head_dim": 16}, {"glu"}),
}  # fmt: skip


def saved(folder, model_type, dtype=torch.bfloat16, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SMALL | options)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)
    return str(folder)


def ops_of(source):
    return {draft.id.partition("/")[0] for draft in source.drafts}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (i > 4)) for i, n in enumerate(MODELS)]
)
def test_each_module_is_understood(tmp_path, capsys, name):
    options, own = MODELS[name]
    source = from_model.read(saved(tmp_path, name, **options), None)
    printed = capsys.readouterr().out
    assert "left out" not in printed, printed
    assert ops_of(source) >= DENSE | own, printed


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("name", MODELS)
def test_correct_variants_pass_a_models_cases(tmp_path, name, dtype):
    for draft in from_model.read(saved(tmp_path, name, dtype, **MODELS[name][0]), None).drafts:
        operation = operations()[draft.id.partition("/")[0]]
        case = build_case(operation, draft, 0)
        for profile in case.profiles:
            for variant in in_profile(operation.variants, profile):
                if outputs := outputs_of(variant, case, profile):
                    found = findings(case.rules[profile], outputs)
                    assert all(one.passed for one in found), (case.id, profile, variant.name)


def test_a_module_that_disagrees_is_left_out_by_name(tmp_path, capsys, monkeypatch):
    code = transformers.models.llama.modeling_llama
    usual = code.LlamaRMSNorm.forward
    monkeypatch.setattr(code.LlamaRMSNorm, "forward", lambda self, x: usual(self, x) * 1.05)
    source = from_model.read(saved(tmp_path, "llama"), None)
    assert "left out  model.norm: its outputs are not those of rmsnorm" in capsys.readouterr().out
    assert ops_of(source) == DENSE - {"rmsnorm"} | {"glu"}


def test_what_no_operation_expresses_is_named(tmp_path, capsys):
    source = from_model.read(saved(tmp_path, "gpt2"), None)
    printed = capsys.readouterr().out
    assert "left out  transformer.h.N.mlp: its activation has no gate" in printed
    assert {"gemm", "attention", "layer_norm"} <= ops_of(source)


@pytest.mark.slow
def test_the_files_pass_and_say_what_they_hold(gate, tmp_path):
    assert gate("gen", "--hf-model", saved(tmp_path / "tiny", "llama"), "-o", "mine").status == 0
    assert gate("run", "mine", "--impl", "cpu", "--strict").status == 0
    shown = gate("show", "mine/gemm.h5").out
    assert "hf-model tiny" in shown and "holds a model's weights and activations" in shown


def test_remote_code_is_never_run(tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = '{"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}'
    (tmp_path / "config.json").write_text(config)
    with pytest.raises(GateError, match="custom code"):
        from_model.read(str(tmp_path), None)
    assert not (tmp_path / "ran").exists()


def test_a_missing_extra_an_empty_folder_and_a_lone_prompt_are_refused(gate, tmp_path, monkeypatch):
    assert gate("gen", "--prompt", "hello").refused("--hf-model")
    with pytest.raises(GateError, match=r"config\.json"):
        from_model.read(str(tmp_path), None)
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(GateError, match=r"kernelgate\[models\]"):
        from_model.read("any", None)
