"""Small random models of transformers, of any type."""

import torch
import transformers

# Each model takes the keys that its config has.
_SMALL = {
    "hidden_size": 64, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "head_dim": 16, "vocab_size": 300, "initializer_range": 0.2,
    "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "sliding_window": 24,
    "num_experts": 8, "num_local_experts": 8, "n_routed_experts": 8, "moe_num_experts": 8,
    "num_experts_per_tok": 2, "moe_k": 2, "moe_intermediate_size": 40, "n_group": 2,
    "topk_group": 1, "shared_expert_intermediate_size": 56, "shared_intermediate_size": 56,
    "n_shared_experts": 2, "first_k_dense_replace": 1, "num_dense_layers": 1,
    "intermediate_size_mlp": 72, "ffn_dim": 48, "word_embed_proj_dim": 64, "ffn_hidden_size": 48,
    "q_lora_rank": 24, "kv_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 12,
    "v_head_dim": 16, "rotary_dim": 8, "index_n_heads": 2, "index_head_dim": 16,
    "linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 16,
    "linear_value_head_dim": 16, "mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8,
    "mamba_chunk_size": 16, "vocab_size_per_layer_input": 300, "hidden_size_per_layer_input": 8,
    "num_kv_shared_layers": 0, "laurel_rank": 4, "attn_layer_period": 2, "attn_layer_offset": 1,
    "attn_layer_indices": [1], "mamba_num_heads": 8, "mamba_head_dim": 16, "ssm_state_size": 8,
    "moe_shared_expert_intermediate_size": 56,
}  # fmt: skip
_HYBRIDS = {"lfm2": "conv", "lfm2_moe": "conv", "granitemoehybrid": "linear_attention"}


def tiny_config(model_type, **changes):
    usual = transformers.CONFIG_MAPPING[model_type]()
    keys = {
        key: value for key, value in _SMALL.items() if key in {*vars(usual), *usual.attribute_map}
    }
    if "n_inner" in vars(usual):
        keys["n_inner"] = 48
    if kinds := vars(usual).get("layer_types"):  # one layer of each kind
        keys["layer_types"] = [*dict.fromkeys(kinds), *kinds][:2]
    if kind := _HYBRIDS.get(model_type):
        keys["layer_types"] = [kind, "full_attention"]
    if "kv_lora_rank" in keys:
        keys["num_key_value_heads"] = keys["num_attention_heads"]
        keys.pop("head_dim", None)
    return type(usual)(**keys | changes)


def tiny_model(model_type, dtype=torch.bfloat16, **changes):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        tiny_config(model_type, **changes), dtype=dtype, attn_implementation="eager"
    )
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    return model.eval()
