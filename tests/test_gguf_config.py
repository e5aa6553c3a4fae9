"""`gate gen --gguf`: a model's kernels from metadata as llama.cpp's converter writes it."""

import gguf
import numpy as np
import pytest
from published_configs import PUBLISHED

from kernelgate.gen.sources import from_config, from_gguf
from kernelgate.gen.sources.gguf_config import config_of
from kernelgate.gen.sources.gguf_header import header_of

YARN = gguf.RopeScalingType.YARN
METADATA = {
    "llama-3": ("llama", {
        "embedding_length": 4096, "feed_forward_length": 14336, "head_count": 32,
        "head_count_kv": 8, "context_length": 131072, "vocab_size": 128256, "rope_freq_base": 5e5,
        "layer_norm_rms_eps": 1e-5, "rope_dimension_count": 128,
    }),
    "qwen3-next": ("qwen3next", {
        "embedding_length": 2048, "feed_forward_length": 5120, "head_count": 16, "head_count_kv": 2,
        "context_length": 262144, "vocab_size": 151936, "rope_freq_base": 1e7, "key_length": 256,
        "layer_norm_rms_eps": 1e-6, "rope_dimension_count": 64, "expert_count": 512,
        "expert_used_count": 10, "expert_feed_forward_length": 512,
        "expert_shared_feed_forward_length": 512, "ssm_conv_kernel": 4, "ssm_state_size": 128,
        "ssm_group_count": 16, "ssm_time_step_rank": 32, "ssm_inner_size": 4096,
    }),
    "deepseek-v3": ("deepseek2", {
        "embedding_length": 7168, "feed_forward_length": 18432, "head_count": 128,
        "head_count_kv": 1, "context_length": 163840, "vocab_size": 129280, "q_lora_rank": 1536,
        "kv_lora_rank": 512, "key_length": 576, "value_length": 512, "key_length_mla": 192,
        "value_length_mla": 128, "layer_norm_rms_eps": 1e-6, "rope_dimension_count": 64,
        "expert_count": 256, "expert_used_count": 8, "expert_feed_forward_length": 2048,
        "expert_shared_count": 1, "expert_weights_scale": 2.5, "expert_weights_norm": True,
        "expert_gating_func": gguf.ExpertGatingFuncType.SIGMOID, "expert_group_count": 8,
        "expert_group_used_count": 4, "leading_dense_block_count": 3, "rope_scaling_type": YARN,
        "rope_scaling_factor": 40.0, "rope_scaling_orig_ctx_len": 4096,
        "rope_scaling_yarn_log_mul": 0.1,
    }),
    "gemma-3": ("gemma3", {
        "embedding_length": 5376, "feed_forward_length": 21504, "head_count": 32,
        "head_count_kv": 16, "context_length": 131072, "vocab_size": 262208, "key_length": 128,
        "rope_freq_base": 1e6, "layer_norm_rms_eps": 1e-6, "sliding_window": 1024,
        "block_count": 62, "rope_scaling_type": gguf.RopeScalingType.LINEAR,
        "rope_scaling_factor": 8.0,
    }),
}  # fmt: skip
# Where llama.cpp differs from transformers, besides the types.
CONVENTIONS = {
    "llama-3": {"mode": "interleaved", "scaling": None},
    "qwen3-next": {"weight_offset": 0.0},
    "deepseek-v3": {"format": "plain"},
    "gemma-3": {"weight_offset": 0.0},
}


def write(path, architecture, keys, tensors=("blk.0.attn_q.weight",)):
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in keys.items():
        getattr(writer, f"add_{key}")(value)
    for name in tensors:
        writer.add_tensor(name, np.ones((50, 32), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def geometries(config):
    found = from_config.covered(config, with_projections=False)
    return {(one.part.op, one.part.label): vars(one.geometry) | {"dtype": None} for one in found}


@pytest.mark.parametrize("name", METADATA)
def test_metadata_gives_what_the_models_config_does(tmp_path, name):
    tensors, metadata = header_of(write(tmp_path / "a.gguf", *METADATA[name]))
    config = config_of(metadata, tensors)
    wanted = {
        part: {key: CONVENTIONS[name].get(key, value) for key, value in g.items()}
        for part, g in geometries(from_config.text_config(PUBLISHED[name])).items()
    }
    assert geometries(config) == wanted and not config.left_out


TINY = {"embedding_length": 64, "head_count": 2, "context_length": 99, "feed_forward_length": 96}


def test_a_file_gives_its_tensors_and_its_model(gate, tmp_path):
    tensors = "token_embd.weight", "rope_freqs.weight"
    ran = gate("gen", "--gguf", write(tmp_path / "a.gguf", "llama", TINY, tensors), "-o", "v")
    assert "left out  rope_freqs.weight" in ran.out and "vocabulary              4x50" in ran.out
    files = {path.stem for path in (tmp_path / "v").iterdir()}
    assert files == {
        "matvec",
        "quant",
        "rmsnorm",
        "rope",
        "attention",
        "moe",
        "softmax",
        "sampling",
    }
    assert gate("run", "v", "--impl", "cpu", "--shard", "1/4").status == 0


@pytest.mark.parametrize(
    ("name", "turns", "kind"), [("gpt2", False, "gelu_tanh"), ("falcon", True, "gelu_tanh"),
    ("gptneox", True, "gelu_tanh"), ("nemotron", True, "relu2")],
)  # fmt: skip
def test_a_model_without_a_gate(tmp_path, name, turns, kind):
    keys = TINY | {"vocab_size": 9, "head_count_kv": 1, "layer_norm_eps": 1e-4}
    tensors, metadata = header_of(write(tmp_path / "a.gguf", name, keys))
    found = geometries(config_of(metadata, tensors))
    assert (("rope", "full-attention") in found) == turns
    assert (found["activate", "mlp"]["kind"], found["activate", "mlp"]["n"]) == (kind, 96)
    assert found["layer_norm", "hidden"]["eps"] == 1e-4
    assert found["attention", "full-attention"]["kv_heads"] == 1


EXPERTS = {"expert_count": 8, "expert_used_count": 2}
SOFTMAX = {"expert_gating_func": gguf.ExpertGatingFuncType.SOFTMAX}
ATTENTION, ROUTER = ("attention", "full-attention"), ("router", "experts")


@pytest.mark.parametrize(
    ("name", "keys", "part", "wanted"),
    [
        ("granite", {}, ATTENTION, {"scale": 32**-0.5}),
        ("granite", {"attention_scale": 0.25}, ATTENTION, {"scale": 0.25}),
        ("qwen3", {"causal_attention": False}, ATTENTION, {"causal": False}),
        ("glm4moe", EXPERTS, ROUTER, {"scoring": "sigmoid"}),
        ("glm4moe", EXPERTS | SOFTMAX, ROUTER, {"scoring": "softmax"}),
        (
            "deepseek2", METADATA["deepseek-v3"][1] | SOFTMAX, ROUTER,
            {"scoring": "softmax", "renormalize": True},
        ),
    ],
)  # fmt: skip
def test_keys_count_as_in_llama_cpp(tmp_path, name, keys, part, wanted):
    tensors, metadata = header_of(write(tmp_path / "a.gguf", name, TINY | {"vocab_size": 9} | keys))
    assert wanted.items() <= geometries(config_of(metadata, tensors))[part].items()


def test_the_old_linear_scale_is_read_and_narrower_values_are_named(tmp_path):
    keys = TINY | {"vocab_size": 9, "value_length": 16}
    tensors, metadata = header_of(write(tmp_path / "a.gguf", "llama", keys))
    config = config_of(metadata | {"llama.rope.scale_linear": 4.0}, tensors)
    assert geometries(config)["rope", "full-attention"]["scaling"]["factor"] == 4
    assert "value_length" in config.left_out[0]


def test_tensors_tell_of_head_norms_and_an_unread_key_is_named(tmp_path):
    keys = TINY | {"vocab_size": 9, "clamp_kqv": 8.0}
    for names in ["blk.0.attn_q.weight"], ["blk.0.attn_q_norm.weight"]:
        tensors, metadata = header_of(write(tmp_path / "a.gguf", "command-r", keys, names))
        config = config_of(metadata, tensors)
        assert (("layer_norm", "head") in geometries(config)) == ("norm" in names[0])
        assert "clamp_kqv" in config.left_out[0]


@pytest.mark.parametrize(
    ("architecture", "keys", "cause"),
    [
        ("mamba", TINY, "the architecture 'mamba' is none of"),
        ("llama", {}, "no single number for llama.embedding_length"),
        ("llama", TINY | {"head_count": [2, 4]}, "for llama.attention.head_count"),
        ("llama", TINY | {"vocab_size": 9, "head_count_kv": [1, 2]}, "head_count_kv"),
        ("llama", TINY, "for llama.vocab_size"),
    ],
)
def test_without_usable_metadata_the_tensors_remain(tmp_path, capsys, architecture, keys, cause):
    source = from_gguf.read(write(tmp_path / "a.gguf", architecture, keys))
    assert {draft.id.partition("/")[0] for draft in source.drafts} == {"matvec", "dequantize"}
    assert cause in capsys.readouterr().out
