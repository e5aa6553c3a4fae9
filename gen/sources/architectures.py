"""What a config.json does not say: each model type's defaults, and what its code does.

The facts are those of transformers, and a test holds them to the version that is installed.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

_SIZES = (
    "hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim", "vocab_size",
    "max_position_embeddings",
)  # fmt: skip


@dataclass(frozen=True)
class Architecture:
    defaults: Mapping[str, Any]
    weight_offset: float = 0.0  # of RMSNorm
    head_norm: bool = False  # whether each head of q and k is normalised
    interleaved: bool = False
    scales_attention: bool = True
    router: Mapping[str, Any] | None = None  # the options that no key of the config sets
    # The names that a key may have in a config. The first that is there wins.
    spellings: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    beyond: str | None = None  # what the model does that no operation expresses

    def counting(self, *keys: str, **others: tuple[str, ...]) -> "Architecture":
        """A relative whose number of experts has these spellings."""
        return replace(self, spellings={"num_experts": keys, **others})

    def sized(self, *sizes: int | None, **defaults: Any) -> "Architecture":
        """A relative with other defaults. `sizes` are the values of _SIZES."""
        return replace(
            self, defaults={**self.defaults, **dict(zip(_SIZES, sizes, strict=True)), **defaults}
        )


def _experts(count: int, k: int, **others: Any) -> dict[str, Any]:
    return {"num_experts": count, "num_experts_per_tok": k, **others}


def _grouped(count: int, k: int, groups: int, top_groups: int, scale: float) -> dict[str, Any]:
    options = {"n_group": groups, "topk_group": top_groups, "routed_scaling_factor": scale}
    return _experts(count, k, **options, norm_topk_prob=True)


_PLAIN = Architecture({"rms_norm_eps": 1e-6, "rope_theta": 1e4})
_MOE = replace(_PLAIN, router={})
_HEAD_NORM = replace(_PLAIN, head_norm=True)
_GEMMA = replace(_PLAIN, weight_offset=1.0)
_LATER_GEMMA = replace(_HEAD_NORM, scales_attention=False)
_TWO_THETAS = {"rope_theta": 1e6, "rope_local_base_freq": 1e4}
_LOCAL, _ROUTED = "num_local_experts", "n_routed_experts"
_QWEN3_MOE = replace(_HEAD_NORM, router={}).counting(_LOCAL, "num_experts")
_GATED = replace(
    _GEMMA,
    defaults={**_PLAIN.defaults, "partial_rotary_factor": 0.25},
    head_norm=True,
    beyond="the gated norm of the linear-attention layers",
)
_BIASED = replace(_PLAIN, router={"scoring": "sigmoid", "bias": True}).counting(_LOCAL, _ROUTED)
_SPLIT_EVENLY = replace(_PLAIN, spellings={"head_dim": ()})  # its attention never reads head_dim
_QWEN2_VL = _SPLIT_EVENLY.sized(8192, 64, 8, None, 152064, 32768, rms_norm_eps=1e-5, rope_theta=1e6)
_DEEPSEEK = replace(_BIASED, interleaved=True).sized(
    7168, 128, None, None, 129280, 4096, **_grouped(256, 8, 8, 4, 2.5), rope_interleave=True,
    q_lora_rank=1536, kv_lora_rank=512, qk_nope_head_dim=128, qk_rope_head_dim=64,
)  # fmt: skip
_GLM = replace(_PLAIN, interleaved=True).sized(
    4096, 32, 2, 128, 151552, 131072, rms_norm_eps=1.5625e-7, partial_rotary_factor=0.5
)
_SPARSE = replace(
    _DEEPSEEK,
    defaults={key: v for key, v in _DEEPSEEK.defaults.items() if key != "rope_interleave"},
    beyond="the sparse attention's indexer",
).counting(_LOCAL, "num_experts", _ROUTED)

# fmt: off
ARCHITECTURES = {
    "llama": _PLAIN.sized(4096, 32, None, None, 32000, 2048),
    "llama4_text": replace(
        _PLAIN, interleaved=True, router={"scoring": "sigmoid", "renormalize": False},
        beyond="the attention temperature of the layers without RoPE",
    ).counting(_LOCAL).sized(
        5120, 40, 8, 128, 202048, 131072, **_experts(16, 1), rms_norm_eps=1e-5, rope_theta=5e5,
        use_qk_norm=True,
    ),
    "mistral": _PLAIN.sized(4096, 32, 8, None, 32000, 131072),
    "mixtral": _MOE.counting("num_experts", _LOCAL).sized(
        4096, 32, 8, None, 32000, 131072, **_experts(8, 2), rms_norm_eps=1e-5, rope_theta=1e6
    ),
    "qwen2": _PLAIN.sized(4096, 32, 32, None, 151936, 32768),
    "qwen2_moe": _MOE.sized(
        2048, 16, 16, None, 151936, 32768, **_experts(60, 4, norm_topk_prob=False)
    ),
    "qwen2_vl_text": _QWEN2_VL,
    "qwen2_5_vl_text": _QWEN2_VL,
    "qwen3": _HEAD_NORM.sized(4096, 32, 32, 128, 151936, 32768),
    "qwen3_moe": _QWEN3_MOE.sized(
        2048, 32, 4, None, 151936, 32768, **_experts(128, 8, norm_topk_prob=False)
    ),
    "qwen3_vl_text": _HEAD_NORM.sized(4096, 32, 32, 128, 151936, 128000, rope_theta=5e5),
    "qwen3_vl_moe_text": _QWEN3_MOE.sized(
        2048, 16, 16, None, 151936, 128000, **_experts(60, 4), rope_theta=5e5
    ),
    "qwen3_next": replace(_GATED, router={}).sized(
        2048, 16, 2, 256, 151936, 32768, **_experts(512, 10, norm_topk_prob=True)
    ),
    "qwen3_5_text": _GATED.sized(4096, 16, 4, 256, 248320, 32768),
    "qwen3_5_moe_text": replace(_GATED, router={}).sized(
        2048, 16, 2, 256, 248320, 32768, **_experts(256, 8)
    ),
    "gemma": _GEMMA.sized(3072, 16, 16, 256, 256000, 8192),
    "gemma2": _GEMMA.sized(
        2304, 8, 4, 256, 256000, 8192, query_pre_attn_scalar=256, attn_logit_softcapping=50.0,
        final_logit_softcapping=30.0,
    ),
    "gemma3_text": replace(_GEMMA, head_norm=True).sized(
        2304, 8, 4, 256, 262208, 131072, query_pre_attn_scalar=256, **_TWO_THETAS
    ),
    "gemma3n_text": replace(_LATER_GEMMA, beyond="the norm of the per-layer inputs").sized(
        2048, 8, 2, 256, 262400, 32768, final_logit_softcapping=30.0, **_TWO_THETAS
    ),
    "gemma4_text": replace(
        _LATER_GEMMA, beyond="the norm of the per-layer inputs, and routers that scale each expert"
    ).sized(
        2304, 8, 4, 256, 262144, 131072, global_head_dim=512, rope_parameters={
            "full_attention": {"rope_type": "proportional", "rope_theta": 1e6},
            "sliding_attention": {"rope_theta": 1e4},
        },
    ),
    "deepseek_v3": _DEEPSEEK,
    "kimi_k2": _DEEPSEEK,
    "deepseek_v32": _SPARSE.sized(7168, 128, None, None, 129280, 163840),
    "glm": _GLM,
    "glm4": _GLM,
    "glm4v_text": replace(_SPLIT_EVENLY, interleaved=True).sized(
        4096, 32, 2, None, 151552, 32768, rms_norm_eps=1e-5, partial_rotary_factor=1.0
    ),
    "glm4v_moe_text": _BIASED.sized(
        4096, 96, 8, None, 151424, 65536, **_grouped(128, 8, 1, 1, 1.0), rms_norm_eps=1e-5,
        partial_rotary_factor=0.5,
    ),
    "glm4_moe": _BIASED.sized(
        4096, 96, 8, None, 151552, 131072, **_grouped(128, 8, 1, 1, 1.0), rms_norm_eps=1e-5,
        partial_rotary_factor=0.5, use_qk_norm=False,
    ),
    "glm4_moe_lite": _DEEPSEEK.counting(
        _LOCAL, _ROUTED, qk_rope_head_dim=("head_dim", "qk_rope_head_dim")
    ).sized(
        2048, 20, None, None, 154880, 202752, **_grouped(64, 4, 1, 1, 1.8), rms_norm_eps=1e-5,
        q_lora_rank=768, qk_nope_head_dim=192,
    ),
    "glm_moe_dsa": _SPARSE.sized(
        6144, 64, None, None, 154880, 202752, **_grouped(256, 8, 1, 1, 2.5), rms_norm_eps=1e-5,
        q_lora_rank=2048, qk_nope_head_dim=192,
    ),
}
# fmt: on
