"""The keys of six models' config.json that bear on their kernels and are not the defaults."""

BF16 = {"torch_dtype": "bfloat16"}
PUBLISHED = {
    "llama-3": BF16 | {
        "model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336,
        "num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256,
        "max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "rope_theta": 5e5,
        "rope_scaling": {
            "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
    },
    "qwen3-moe": BF16 | {
        "model_type": "qwen3_moe", "head_dim": 128, "num_experts": 128, "norm_topk_prob": True,
        "max_position_embeddings": 40960, "rope_theta": 1e6, "sliding_window": None,
    },
    "qwen3-next": BF16 | {
        "model_type": "qwen3_next", "intermediate_size": 5120, "max_position_embeddings": 262144,
        "rope_theta": 1e7, "mlp_only_layers": [], "use_sliding_window": False,
    },
    "deepseek-v3": BF16 | {
        "model_type": "deepseek_v3", "max_position_embeddings": 163840, "scoring_func": "sigmoid",
        "topk_method": "noaux_tc", "num_key_value_heads": 128,
        "rope_scaling": {
            "type": "yarn", "factor": 40, "mscale": 1.0, "mscale_all_dim": 1.0, "beta_fast": 32,
            "beta_slow": 1, "original_max_position_embeddings": 4096,
        },
        "quantization_config": {
            "quant_method": "fp8", "weight_block_size": [128, 128], "fmt": "e4m3",
            "activation_scheme": "dynamic",
        },
    },
    "gemma-3": BF16 | {
        "model_type": "gemma3",
        "text_config": {
            "model_type": "gemma3_text", "hidden_size": 5376, "intermediate_size": 21504,
            "num_attention_heads": 32, "num_key_value_heads": 16, "head_dim": 128,
            "query_pre_attn_scalar": 168, "sliding_window": 1024,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
    },
    "gpt-oss": {
        "model_type": "gpt_oss", "num_local_experts": 32, "swiglu_limit": 7.0, "rope_theta": 150000,
        "rope_scaling": {
            "rope_type": "yarn", "factor": 32.0, "beta_fast": 32.0, "beta_slow": 1.0,
            "truncate": False, "original_max_position_embeddings": 4096,
        },
        "quantization_config": {
            "quant_method": "mxfp4",
            "modules_to_not_convert": ["model.layers.*.self_attn", "model.layers.*.mlp.router"],
        },
    },
}  # fmt: skip
