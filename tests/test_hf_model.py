"""`gate gen --hf-model`, on small random models."""

import re
import sys

import pytest
from sources import cases_of

from kernelgate import GateError
from kernelgate.gen.audit.trials import findings, in_profile, outputs_of
from kernelgate.gen.build import build_case
from kernelgate.gen.registry import operations
from kernelgate.gen.sources import from_model

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from tiny_models import tiny_model  # noqa: E402

DENSE = {"rmsnorm", "rope", "attention", "gemm"}
DENSE |= {"filter_logits", "sample", "softmax"}
PAGED = "paged_attention kv_append"
MODELS = {
    "llama": f"{PAGED} glu",
    "deepseek_v3": "glu router moe mla",
    "gpt_oss": f"{PAGED} router moe",
    "qwen3_next": f"{PAGED} glu router moe gated_delta_rule causal_conv1d gated_rmsnorm "
    "delta_gates sigmoid_gate row_gate",
    "qwen3_moe": f"{PAGED} router moe",
    "gemma2": f"{PAGED} glu multiply cap_logits",
    "gemma3_text": f"{PAGED} glu multiply",
    "phi3": f"{PAGED} glu",
    "glm4": f"{PAGED} glu",
    "arcee": f"{PAGED} activate",
}


def saved(folder, model_type, dtype=torch.bfloat16, **options):
    tiny_model(model_type, dtype, **options).save_pretrained(folder)
    return str(folder)


def left_out(printed):
    *found, last = re.findall("left out +(.*)", printed)
    assert last == "embedding lookups and plain additions"
    return found


def ops_of(source):
    return {draft.id.partition("/")[0] for draft in source.drafts}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (i > 3)) for i, n in enumerate(MODELS)]
)
def test_each_module_is_understood(tmp_path, capsys, name):
    source = from_model.read(saved(tmp_path, name), None)
    assert not left_out(capsys.readouterr().out)
    assert ops_of(source) == DENSE | {*MODELS[name].split()}


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("name", MODELS)
def test_correct_variants_pass_a_models_cases(tmp_path, name, dtype):
    for draft in from_model.read(saved(tmp_path, name, dtype), None).drafts:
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
    assert ops_of(source) == DENSE - {"rmsnorm"} | {"glu", *PAGED.split()}


def test_arithmetic_that_no_operation_expresses_is_named(tmp_path, capsys, monkeypatch):
    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x).clamp(-1, 1)).cumsum(
            1
        )

    monkeypatch.setattr(transformers.models.llama.modeling_llama.LlamaMLP, "forward", forward)
    from_model.read(saved(tmp_path, "llama"), None)
    named = "model.layers.N.mlp: steps that fit no operation: clamp, cumsum"
    assert left_out(capsys.readouterr().out) == [named]


def test_a_scaling_that_rope_lacks_leaves_the_rotation_with_the_models_tables(tmp_path, capsys):
    factors = {f"{key}_factor": [1.0 + n for n in range(8)] for key in ("short", "long")}
    options = {"rope_parameters": {"rope_type": "longrope", **factors}}
    source = from_model.read(saved(tmp_path, "phi3", max_position_embeddings=9000, **options), None)
    (named,) = left_out(capsys.readouterr().out)
    assert "rope's angles: scaling of type 'longrope'" in named
    assert ops_of(source) & {"rope", "rope_apply"} == {"rope_apply"}


def test_a_token_that_fits_two_scorings_gets_that_of_the_prefill(tmp_path):
    """Far below 0, a sigmoid is an exponential. Only the prompt's first token is elsewhere."""
    model = tiny_model("deepseek_v3", torch.float32, n_group=1)
    gate = model.model.layers[1].mlp.gate
    gate.e_score_correction_bias.zero_()
    gate.weight.data[:, 0] = -20
    model.model.embed_tokens.weight.data[:, 0] = 1e3 * (torch.arange(300) != 7919 % 300)
    model.model.layers[1].post_attention_layernorm.weight.data[0] = 0.15
    model.save_pretrained(tmp_path)
    routers = [d for d in from_model.read(str(tmp_path), None).drafts if d.id.startswith("router")]
    assert [draft.params.get("scoring") for draft in routers] == ["sigmoid"] * 2


def test_attention_in_chunks_is_no_window(tmp_path, capsys):
    source = from_model.read(saved(tmp_path, "llama4_text", attention_chunk_size=16), None)
    assert "a mask that is no sliding window" in capsys.readouterr().out
    assert not any(draft.params.get("window") for draft in source.drafts)


def test_the_faintest_layer_is_kept_too(tmp_path):
    """Only the first layer's rows are small enough for eps to show, and they do not stand out."""
    model = tiny_model("llama")
    model.model.embed_tokens.weight.data.sign_().mul_(0.01)
    model.save_pretrained(tmp_path)
    passed = []
    for case in cases_of(from_model.read(str(tmp_path), None), "rmsnorm"):
        x, weight = (case.inputs[name].astype("f4") for name in ("x", "weight"))
        y = x / (x * x).mean(axis=1, keepdims=True) ** 0.5 * weight
        passed.append(bool(case.judge(y=y.astype(case.outputs["y"].dtype))))
    assert not all(passed)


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
    with pytest.raises(GateError, match="give the model's folder"):
        from_model.read(__file__, None)
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(GateError, match=r"kernelgate\[models\]"):
        from_model.read("any", None)


def test_logits_of_nan_give_no_case(tmp_path):
    model = tiny_model("llama")
    model.lm_head.weight.data.fill_(torch.nan)
    model.save_pretrained(tmp_path)
    assert not ops_of(from_model.read(str(tmp_path), None)) & {"sample", "filter_logits", "softmax"}
