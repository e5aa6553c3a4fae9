"""Random config.json files of tiny models. Each may hold any model's keys, in any spelling."""

CONTEXT = "original_max_position_embeddings"
# What keeps every model tiny.
_SMALL = {
    "num_hidden_layers": 2, "intermediate_size": 8, "moe_intermediate_size": 12,
    "intermediate_size_mlp": 20, "shared_expert_intermediate_size": 28, "first_k_dense_replace": 1,
    "vocab_size_per_layer_input": 50, "hidden_size_per_layer_input": 256, "num_kv_shared_layers": 0,
    "linear_num_key_heads": 1, "linear_num_value_heads": 1, "full_attention_interval": 2,
    "index_n_heads": 1, "v_head_dim": 16, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
_ALWAYS = {
    "hidden_size": [256], "num_attention_heads": [2, 2, 4], "num_key_value_heads": [1, 2, 2, None],
    "vocab_size": [50, 70],
}  # fmt: skip
_SOMETIMES = {
    "head_dim": [64, 128, None], "max_position_embeddings": [4096, 40000], CONTEXT: [512, 2048],
    "rope_theta": [5e4, 300000], "rope_local_base_freq": [2e4],
    "partial_rotary_factor": [0.25, 0.5, 1.0, None], "rope_interleave": [True, False, None],
    "rms_norm_eps": [1e-5, 1e-7], "use_qk_norm": [True, False], "query_pre_attn_scalar": [100],
    "global_head_dim": [128], "num_global_key_value_heads": [1], "attention_k_eq_v": [True, False],
    "per_layer_config": [{"1": {"head_dim": 32}}, {"1": {"num_key_value_heads": 1}}, None],
    "q_lora_rank": [24, None], "kv_lora_rank": [40], "qk_rope_head_dim": [32, 64],
    "qk_nope_head_dim": [16],
    "num_experts": [16], "num_local_experts": [32], "n_routed_experts": [48],
    "num_experts_per_tok": [2, 3], "norm_topk_prob": [True, False, None], "n_group": [1, 4, 8],
    "attention_bias": [True, False], "mlp_bias": [True], "use_bias": [True, False],
    "sliding_window": [77, None], "use_sliding_window": [True], "max_window_layers": [1],
    "n_shared_experts": [2], "mlp_only_layers": [[0]], "layer_norm_eps": [1e-3],
    "topk_group": [1, 2], "routed_scaling_factor": [1.0, 3.0],
}  # fmt: skip
_SCALINGS = {
    "default": {},
    "mrope": {},
    "linear": {"factor": [2.0, 8]},
    "llama3": {"factor": [8.0], "low_freq_factor": [1.0, 2.0], "high_freq_factor": [4.0]},
    "yarn": {"factor": [0.5, 4.0, 40, None]},
}
_BESIDE_A_SCALING = {
    CONTEXT: [1024, 8192], "rope_theta": [7e4, 2e6], "partial_rotary_factor": [0.5, 1.0],
    "beta_fast": [16, 0, None], "beta_slow": [2, 0, None], "truncate": [True, False, None],
    "attention_factor": [1.25, None], "mscale": [0.7, 0, 1.0], "mscale_all_dim": [0.9, 0, 1.0],
    "factor": [3.0], "type": ["default", "linear"], "max_position_embeddings": [777],
}  # fmt: skip


def _some(random, choices, share):
    return {key: random.choice(each) for key, each in choices.items() if random.random() < share}


def _scaling(random):
    kind = random.choice([*_SCALINGS, "yarn"])
    named = dict.fromkeys(random.choice([["type"], ["rope_type"], ["type", "rope_type"]]), kind)
    return _some(random, _BESIDE_A_SCALING, 0.3) | _some(random, _SCALINGS[kind], 1) | named


def _rope_keys(random, by_layer):
    layers = ("full_attention", "sliding_attention")
    nested = {layer: _scaling(random) for layer in layers if random.random() < 0.9}
    choices = {
        "rope_scaling": [None, {}, _scaling(random), _scaling(random)],
        "rope_parameters": [None, {}, *[nested if by_layer else _scaling(random)] * 4],
    }
    return _some(random, choices, 0.6)


def varied_config(model_type, random):
    by_layer = model_type.startswith(("gemma3", "gemma4", "olmo3"))
    keys = (
        _SMALL | _some(random, _ALWAYS, 1) | _some(random, _SOMETIMES, random.choice([0.15, 0.4]))
    )
    keys |= _rope_keys(random, by_layer)
    if by_layer:
        keys["layer_types"] = ["sliding_attention", "full_attention"]
    if model_type != "gemma4_text":
        keys.pop("per_layer_config", None)
    if model_type.startswith(("deepseek", "glm4_moe_lite", "glm_moe")):
        keys["num_key_value_heads"] = keys["num_attention_heads"]
    whole = {"model_type": model_type.removesuffix("_text")}
    if whole["model_type"] == model_type or random.random() < 0.3:
        return keys | {"model_type": model_type}
    if model_type.startswith("qwen2") and random.random() < 0.5:
        return whole | keys  # as Qwen2-VL was published
    return whole | _some(random, _SOMETIMES | _ALWAYS, 0.05) | {"text_config": keys}
