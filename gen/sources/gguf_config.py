"""A GGUF file's metadata as a model's config, with llama.cpp's conventions.

Its converter permutes the heads of some models, so that neighbours turn, and adds Gemma's 1 to the
norms' weights. Activations are float32, and the cache and the experts are made in f16.
"""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ..define.geometry import COUNT, converted, require
from .architectures import ARCHITECTURES
from .gguf_header import Tensor
from .model_config import Config

# By general.architecture, the model_type.
_TURNING_NEIGHBOURS = {
    "llama": "llama", "llama4": "llama4_text", "mistral3": "ministral3", "deepseek2": "deepseek_v3",
    "granite": "granite", "granitemoe": "granitemoeshared", "smollm3": "smollm3", "olmo": "olmo",
    "command-r": "cohere", "cohere2": "cohere2", "arcee": "arcee", "glm4": "glm4",
    "ernie4_5": "ernie4_5", "ernie4_5-moe": "ernie4_5_moe",
}  # fmt: skip
_TURNING_HALVES = {
    "qwen2": "qwen2", "qwen2moe": "qwen2_moe", "qwen2vl": "qwen2_vl_text", "qwen3": "qwen3",
    "qwen3moe": "qwen3_moe", "qwen3vl": "qwen3_vl_text", "qwen3vlmoe": "qwen3_vl_moe_text",
    "qwen3next": "qwen3_next", "qwen35": "qwen3_5_text", "qwen35moe": "qwen3_5_moe_text",
    "gemma": "gemma", "gemma2": "gemma2", "gemma3": "gemma3_text", "gpt-oss": "gpt_oss",
    "glm4moe": "glm4_moe", "phi2": "phi", "phi3": "phi3", "olmo2": "olmo2", "olmoe": "olmoe",
    "exaone4": "exaone4", "seed_oss": "seed_oss", "minimax-m2": "minimax_m2", "dots1": "dots1",
    "hunyuan-dense": "hunyuan_v1_dense", "starcoder2": "starcoder2", "stablelm": "stablelm",
    "gpt2": "gpt2", "starcoder": "gpt_bigcode", "gptneox": "gpt_neox", "falcon": "falcon",
    "nemotron": "nemotron", "phimoe": "phimoe", "exaone": "exaone", "hunyuan-moe": "hunyuan_v1_moe",
}  # fmt: skip
_NEEDED = {
    "embedding_length": "hidden_size",
    "attention.head_count": "num_attention_heads",
    "context_length": "max_position_embeddings",
}
_KEYS = _NEEDED | {
    "vocab_size": "vocab_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_epsilon": "rms_norm_eps",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.q_lora_rank": "q_lora_rank",
    "attention.kv_lora_rank": "kv_lora_rank",
    "attention.causal": "is_causal",
    "attention.scale": "attention_multiplier",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "rope.freq_base": "rope_theta",
    "rope.freq_base_swa": "rope_local_base_freq",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "expert_shared_count": "n_shared_experts",
    "expert_weights_scale": "routed_scaling_factor",
    "expert_weights_norm": "norm_topk_prob",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "leading_dense_block_count": "first_k_dense_replace",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
# What llama.cpp takes for a key that the file lacks.
_ABSENT: dict[str, Any] = {
    "num_key_value_heads": None, "head_dim": None, "q_lora_rank": None, "rope_theta": 1e4,
    "rope_parameters": {}, "routed_scaling_factor": 1.0, "n_group": 1, "topk_group": 1,
    "n_shared_experts": 0, "first_k_dense_replace": 0, "use_sliding_window": True,
    "sliding_window": None,
}  # fmt: skip
_GEMMA_27B_LAYERS = {"gemma2": 46, "gemma3": 62}  # these scale by the width of hidden / heads
_UNREAD = r"clamp|alibi|(attn|ext)_factor|sections|temperature|indexer"
_SCORINGS = {1: "softmax", 2: "sigmoid"}  # by expert_gating_func


def _model_type(name: str, own: Mapping[str, Any]) -> str:
    if name == "llama" and own.get("expert_count"):
        return "mixtral"
    if name == "olmo2" and own.get("attention.sliding_window"):
        return "olmo3"
    if name == "deepseek2" and _SCORINGS.get(own.get("expert_gating_func", 0)) != "sigmoid":
        return "deepseek_v2"
    known = _TURNING_NEIGHBOURS | _TURNING_HALVES
    require(name in known, f"the architecture {name!r} is none of {', '.join(sorted(known))}")
    return known[name]


def _scaling(own: Mapping[str, Any]) -> dict[str, Any] | None:
    kind = own.get("rope.scaling.type", "linear")
    factor = own.get("rope.scaling.factor", own.get("rope.scale_linear"))
    if kind == "none" or not factor:
        return None
    keys = {"original_context_length": "original_max_position_embeddings"}
    keys |= {"yarn_beta_fast": "beta_fast", "yarn_beta_slow": "beta_slow"}
    scaling = {new: own[key] for old, new in keys.items() if (key := f"rope.scaling.{old}") in own}
    if isinstance(tenth := own.get("rope.scaling.yarn_log_multiplier"), float):
        scaling |= dict.fromkeys(["mscale", "mscale_all_dim"], _short(10 * tenth))
    return {"rope_type": kind, "factor": factor, **scaling}


def _short(value: Any) -> Any:
    """A float32 as it was typed."""
    return float(f"{value:.7g}") if isinstance(value, float) and math.isfinite(value) else value


def _derived(name: str, own: Mapping[str, Any]) -> dict[str, Any]:
    """The keys of transformers that are no copy of one in the file."""

    def size(*keys: str) -> int:
        key = next((key for key in keys if key in own), keys[-1])
        return int(converted(f"{name}.{key}", own.get(key), COUNT))

    even = max(size("embedding_length") // size("attention.head_count"), 1)
    width = size("attention.key_length") if "attention.key_length" in own else even
    turned = size("rope.dimension_count") if "rope.dimension_count" in own else width
    values: dict[str, Any] = {"rope_scaling": _scaling(own)}
    if "attention.kv_lora_rank" in own:
        whole = size("attention.key_length_mla", "attention.key_length")
        values |= {"qk_rope_head_dim": turned, "qk_nope_head_dim": whole - turned}
        values["v_head_dim"] = size("attention.value_length_mla", "attention.value_length")
    else:
        values["partial_rotary_factor"] = min((turned + 0.5) / width, 1)  # it is rounded down
    if "ssm.inner_size" in own:
        values["linear_value_head_dim"] = size("ssm.inner_size") // size("ssm.time_step_rank")
    if name in _GEMMA_27B_LAYERS:
        is_27b = own.get("block_count") == _GEMMA_27B_LAYERS[name]
        values["query_pre_attn_scalar"] = even if is_27b else width
    if name.startswith("granite") and not own.get("attention.scale"):
        values["attention_multiplier"] = width**-0.5
    if "logit_scale" in own:  # Granite's divides
        key = "logits_scaling" if name.startswith("granite") else "logit_scale"
        values[key] = own["logit_scale"]
    if "expert_feed_forward_length" not in own:
        values["moe_intermediate_size"] = own.get("feed_forward_length")
    if name == "phi3":  # llama.cpp ignores its window
        values["sliding_window"] = None
    return values


def config_of(metadata: Mapping[str, Any], tensors: Sequence[Tensor]) -> Config:
    """A GateError says why there is none."""
    name = str(metadata.get("general.architecture"))
    own = {
        key.removeprefix(f"{name}."): _short(value)
        for key, value in metadata.items()
        if key.startswith(f"{name}.")
    }
    model_type, shapes = _model_type(name, own), {t.name: t.shape for t in tensors}
    own = {"vocab_size": (*shapes.get("token_embd.weight", ()), None)[0], **own}
    for key in *_NEEDED, *(key for key in _KEYS if key in own):  # an array is None
        require(own.get(key) is not None, f"the file has no single number for {name}.{key}")
    values = {new: own[old] for old, new in _KEYS.items() if old in own} | _derived(name, own)

    values["use_qk_norm"] = any(".attn_q_norm." in key for key in shapes)

    known = ARCHITECTURES[model_type]
    absent = _ABSENT | {"norm_topk_prob": name in ("qwen3moe", "qwen3next")}
    if name in ("gemma2", "gpt-oss"):
        del absent["sliding_window"]
    if model_type == "olmo3":
        absent["rope_local_base_freq"] = values.get("rope_theta", 1e4)
    absent = {key: value for key, value in absent.items() if key in known.defaults}
    absent |= {"partial_rotary_factor": 1.0} if "kv_lora_rank" not in known.defaults else {}
    absent |= {"norm_topk_prob": False} if name == "deepseek2" else {}
    router, gating = known.router, own.get("expert_gating_func", 0)
    if router is not None and gating in _SCORINGS:
        router = {**router, "scoring": _SCORINGS[gating]}
    architecture = known.reading(**absent).but(
        router=router,
        tanh_gelu=True,  # as ggml_gelu
        spellings={},
        interleaved=name in _TURNING_NEIGHBOURS,
        weight_offset=0.0,
        latent_eps=None,
        narrow_type="f16",
    )
    config = Config(model_type, values | {"dtype": "float32"}, architecture)
    for key in [key for key in shapes if key.startswith(("rope_freqs", "rope_factors"))][:1]:
        config.left_out.append(f"{key}: rope is made without these factors of its frequencies")
    unread = (key for key, value in own.items() if re.search(_UNREAD, key) and value != 0)
    config.left_out.extend(f"{name}.{key}: the vectors are made without it" for key in unread)
    width = values.get("head_dim") or values["hidden_size"] // values["num_attention_heads"]
    if "kv_lora_rank" not in values and own.get("attention.value_length", width) != width:
        config.left_out.append(f"{name}.attention.value_length: values are made as wide as keys")
    if model_type == "deepseek_v2" and values.get("n_group", 1) != 1:
        config.left_out.append("the router's groups, which rank by their largest score")
    return config
