"""What a config.json does not say: each model type's defaults, and what its code does.

The facts are those of transformers, and a test holds them to the version that is installed.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

_SIZES = (
    "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim",
    "vocab_size", "max_position_embeddings",
)  # fmt: skip


@dataclass(frozen=True)
class Architecture:
    defaults: Mapping[str, Any]  # of every key that its code reads
    # The names that a key may have. The first that is there wins; with none it is fixed.
    spellings: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    # For "qkv", "out", "mlp", "experts" and "head": True, or the key that decides.
    biases: Mapping[str, bool | str] = field(default_factory=dict)
    norm: str = "rmsnorm"
    weight_offset: float = 0.0  # of RMSNorm
    head_norm: bool = False  # whether each head of q and k is normalised
    whole_norm: bool = False  # or all of their heads together
    latent_eps: float | None = 1e-6  # transformers does not pass rms_norm_eps to those norms
    interleaved: bool = False
    stretches_theta: bool = False  # by the `alpha` of a dynamic scaling
    scales_attention: bool = True
    always_slides: bool = False  # a window is every layer's, unless layer_types says otherwise
    sinks: bool = False
    gates_attention: bool = False
    narrow_type: str | None = None  # of the cache and the experts, if not the model's
    scales_embedding: bool = False  # by the root of its width
    has_glu: bool = True
    router: Mapping[str, Any] | None = None  # the options that no key of the config sets
    beyond: str | None = None  # what the model does that no operation expresses

    def but(self, **fields: Any) -> "Architecture":
        return replace(self, **fields)

    def spelling(self, **keys: tuple[str, ...]) -> "Architecture":
        return replace(self, spellings={**self.spellings, **keys})

    def reading(self, **defaults: Any) -> "Architecture":
        return replace(self, defaults={**self.defaults, **defaults})

    def sized(self, *sizes: int | None, **defaults: Any) -> "Architecture":
        """A relative with other defaults. `sizes` are the values of _SIZES."""
        return self.reading(**dict(zip(_SIZES, sizes, strict=True)), **defaults)

    def routed(
        self, count: int | None, k: int | None, width: int, *keys: str, **router: Any
    ) -> "Architecture":
        """A relative with experts, whose number has these spellings."""
        own = self.reading(num_experts=count, num_experts_per_tok=k, moe_intermediate_size=width)
        return own.spelling(num_experts=keys or ("num_experts",)).but(router=router)

    def only_experts(self) -> "Architecture":
        """A relative whose intermediate_size is that of its experts."""
        return self.spelling(moe_intermediate_size=("intermediate_size",))


def _grouped(groups: int, top_groups: int, scale: float, dense_layers: int) -> dict[str, Any]:
    options = {"n_group": groups, "topk_group": top_groups, "routed_scaling_factor": scale}
    return options | {"first_k_dense_replace": dense_layers, "n_shared_experts": 1}


_LOCAL, _ROUTED = "num_local_experts", "n_routed_experts"
_ATTENTION = {"qkv": "attention_bias", "out": "attention_bias"}
_BIASED = {"scoring": "sigmoid", "bias": True}
_EPS5 = {"rms_norm_eps": 1e-5}
_TWO_THETAS = {"rope_theta": 1e6, "rope_local_base_freq": 1e4}
_MAY_SLIDE = {"use_sliding_window": False, "sliding_window": 4096}
_SOME_DENSE = {"decoder_sparse_step": 1, "mlp_only_layers": None}
_YARN = {"rope_type": "yarn", "beta_fast": 32.0, "beta_slow": 1.0}
_ORIGINAL = "original_max_position_embeddings"

# fmt: off
_BARE = Architecture({"rms_norm_eps": 1e-6, "rope_theta": 1e4, "hidden_act": "silu"})
_PLAIN = _BARE.but(biases=_ATTENTION)
_LLAMA = _BARE.but(biases=_ATTENTION | {"mlp": "mlp_bias"})
_MISTRAL = _BARE.but(always_slides=True).reading(sliding_window=None)
_QWEN2 = _BARE.but(biases={"qkv": True}).reading(**_MAY_SLIDE)
_QWEN2_VL = _QWEN2.spelling(head_dim=()).sized(
    8192, 29568, 64, 8, None, 152064, 32768, **_EPS5, rope_theta=1e6
)
_QWEN3 = _PLAIN.but(head_norm=True)
_GATED = _QWEN3.but(weight_offset=1.0, gates_attention=True).reading(
    partial_rotary_factor=0.25, linear_conv_kernel_dim=4, linear_key_head_dim=128,
    linear_value_head_dim=128, linear_num_key_heads=16, linear_num_value_heads=32,
)
_GEMMA = _PLAIN.but(weight_offset=1.0, scales_embedding=True).reading(
    hidden_act="gelu_pytorch_tanh"
)
_GEMMA2 = _GEMMA.spelling(hidden_act=("hidden_activation",)).reading(
    sliding_window=4096, final_logit_softcapping=None
)
_LATER_GEMMA = _GEMMA2.but(weight_offset=0.0, head_norm=True, scales_attention=False).reading(
    sliding_window=512
)
_LATENT = _PLAIN.but(interleaved=True).reading(
    q_lora_rank=1536, kv_lora_rank=512, qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128
)
_SIGMOID_LATENT = _LATENT.routed(256, 8, 2048, _LOCAL, _ROUTED, **_BIASED).sized(
    7168, 18432, 128, None, None, 129280, 4096, **_grouped(8, 4, 2.5, 3), norm_topk_prob=True
)
_DEEPSEEK = _SIGMOID_LATENT.reading(rope_interleave=True)
_SPARSE = _SIGMOID_LATENT.but(beyond="the sparse attention's indexer").spelling(
    num_experts=(_LOCAL, "num_experts", _ROUTED)
).reading(mlp_layer_types=None)
_GLM = _BARE.but(interleaved=True, biases={"qkv": "attention_bias"}).sized(
    4096, 13696, 32, 2, 128, 151552, 131072, rms_norm_eps=1.5625e-7, partial_rotary_factor=0.5,
    attention_bias=True,
)
_GLM_MOE = _BARE.but(biases={"qkv": "attention_bias"}).routed(
    128, 8, 1408, _LOCAL, _ROUTED, **_BIASED
).reading(**_grouped(1, 1, 1.0, 1), **_EPS5, norm_topk_prob=True, partial_rotary_factor=0.5)
_GRANITE = _LLAMA.sized(
    4096, 11008, 32, None, None, 32000, 2048, embedding_multiplier=1.0, residual_multiplier=1.0,
    attention_multiplier=1.0, logits_scaling=1.0,
)
_OLMO2 = _PLAIN.but(whole_norm=True).sized(4096, 11008, 32, None, None, 50304, 2048, **_EPS5)
_ERNIE = _BARE.but(
    interleaved=True, biases=dict.fromkeys(["qkv", "out", "mlp"], "use_bias")
).reading(**_EPS5, rope_theta=5e5)
_HUNYUAN = _QWEN3.but(stretches_theta=True).sized(
    4096, 11008, 32, None, None, 290943, 2048, **_EPS5
)
_CENTRED = _PLAIN.but(norm="layer_norm").spelling(rms_norm_eps=("layer_norm_eps",)).reading(**_EPS5)
_COHERE = _CENTRED.but(interleaved=True).sized(
    8192, 22528, 64, None, None, 256000, 8192, logit_scale=0.0625
)

ARCHITECTURES = {
    "llama": _LLAMA.sized(4096, 11008, 32, None, None, 32000, 2048),
    "llama4_text": _PLAIN.but(
        interleaved=True,
        beyond="attention in chunks, the temperature of the layers without RoPE, and routing "
        "weights on the experts' inputs",
    ).routed(16, 1, 8192, _LOCAL, scoring="sigmoid", renormalize=False).only_experts().spelling(
        intermediate_size=("intermediate_size_mlp",), n_shared_experts=(),
        decoder_sparse_step=("interleave_moe_layer_step",),
    ).sized(
        5120, 16384, 40, 8, 128, 202048, 131072, **_EPS5, rope_theta=5e5, use_qk_norm=True,
        n_shared_experts=1, decoder_sparse_step=1,
    ),
    "mistral": _MISTRAL.sized(4096, 14336, 32, 8, None, 32000, 131072, sliding_window=4096),
    "ministral": _MISTRAL.sized(4096, 14336, 32, 8, None, 32000, 131072, sliding_window=4096),
    "ministral3": _MISTRAL.sized(
        4096, 14336, 32, 8, 128, 131072, 262144, **_EPS5, rope_parameters=_YARN | {
            "rope_theta": 1e6, "factor": 16.0, _ORIGINAL: 16384, "mscale": 1.0,
            "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1,
        },
    ),
    "mixtral": _MISTRAL.routed(8, 2, 14336, "num_experts", _LOCAL).only_experts().sized(
        4096, 14336, 32, 8, None, 32000, 131072, **_EPS5, rope_theta=1e6
    ),
    "qwen2": _QWEN2.sized(4096, 22016, 32, 32, None, 151936, 32768),
    "qwen2_moe": _QWEN2.but(biases={"qkv": "qkv_bias"}).routed(60, 4, 1408).sized(
        2048, 5632, 16, 16, None, 151936, 32768, **_SOME_DENSE, norm_topk_prob=False,
        shared_expert_intermediate_size=5632, qkv_bias=True,
    ),
    "qwen2_vl_text": _QWEN2_VL,
    "qwen2_5_vl_text": _QWEN2_VL,
    "qwen3": _QWEN3.sized(4096, 22016, 32, 32, 128, 151936, 32768, **_MAY_SLIDE),
    "qwen3_moe": _QWEN3.but(always_slides=True).routed(128, 8, 768, _LOCAL, "num_experts").sized(
        2048, 6144, 32, 4, None, 151936, 32768, **_SOME_DENSE, **_MAY_SLIDE, norm_topk_prob=False
    ),
    "qwen3_vl_text": _QWEN3.sized(4096, 22016, 32, 32, 128, 151936, 128000, rope_theta=5e5),
    "qwen3_vl_moe_text": _QWEN3.routed(60, 4, 1408, _LOCAL, "num_experts").sized(
        2048, 5632, 16, 16, None, 151936, 128000, **_SOME_DENSE, rope_theta=5e5
    ),
    "qwen3_next": _GATED.routed(512, 10, 512).sized(
        2048, 5632, 16, 2, 256, 151936, 32768, **_SOME_DENSE, norm_topk_prob=True,
        shared_expert_intermediate_size=512,
    ),
    "qwen3_5_text": _GATED.sized(4096, 12288, 16, 4, 256, 248320, 32768),
    "qwen3_5_moe_text": _GATED.routed(256, 8, 512).sized(
        2048, None, 16, 2, 256, 248320, 32768, shared_expert_intermediate_size=512
    ),
    "gemma": _GEMMA.sized(3072, 24576, 16, 16, 256, 256000, 8192),
    "gemma2": _GEMMA2.sized(
        2304, 9216, 8, 4, 256, 256000, 8192, query_pre_attn_scalar=256,
        attn_logit_softcapping=50.0, final_logit_softcapping=30.0,
    ),
    "gemma3_text": _GEMMA2.but(head_norm=True).sized(
        2304, 9216, 8, 4, 256, 262208, 131072, query_pre_attn_scalar=256, **_TWO_THETAS
    ),
    "gemma3n_text": _LATER_GEMMA.but(
        beyond="the per-layer inputs, AltUp, LAuReL and the sparse activations"
    ).sized(2048, 16384, 8, 2, 256, 262400, 32768, final_logit_softcapping=30.0, **_TWO_THETAS),
    "gemma4_text": _LATER_GEMMA.but(
        beyond="the per-layer inputs, MLPs of double width, and the experts with their router"
    ).sized(
        2304, 9216, 8, 4, 256, 262144, 131072, global_head_dim=512, rope_parameters={
            "full_attention": {"rope_type": "proportional", "rope_theta": 1e6},
            "sliding_attention": {"rope_theta": 1e4},
        },
    ),
    "deepseek_v2": _LATENT.but(biases=_LLAMA.biases).routed(
        64, None, 1407, "num_experts", _ROUTED, renormalize=False
    ).sized(
        4096, 11008, 32, None, None, 102400, 2048, routed_scaling_factor=1.0, n_shared_experts=2,
        first_k_dense_replace=0,
    ),
    "deepseek_v3": _DEEPSEEK,
    "kimi_k2": _DEEPSEEK,
    "deepseek_v32": _SPARSE.reading(max_position_embeddings=163840),
    "glm": _GLM,
    "glm4": _GLM,
    "glm4v_text": _BARE.but(interleaved=True, biases={"qkv": True}).spelling(head_dim=()).sized(
        4096, 13696, 32, 2, None, 151552, 32768, **_EPS5, partial_rotary_factor=1.0
    ),
    "glm4v_moe_text": _GLM_MOE.sized(4096, 10944, 96, 8, None, 151424, 65536, attention_bias=True),
    "glm4_moe": _GLM_MOE.sized(4096, 10944, 96, 8, None, 151552, 131072, use_qk_norm=False),
    "glm4_moe_lite": _DEEPSEEK.routed(64, 4, 1536, _LOCAL, _ROUTED, **_BIASED).spelling(
        qk_rope_head_dim=("head_dim", "qk_rope_head_dim"), first_k_dense_replace=()
    ).sized(
        2048, 10240, 20, None, None, 154880, 202752, **_grouped(1, 1, 1.8, 1), **_EPS5,
        q_lora_rank=768, qk_nope_head_dim=192, v_head_dim=256, mlp_layer_types=None,
    ),
    "glm_moe_dsa": _SPARSE.sized(
        6144, 12288, 64, None, None, 154880, 202752, **_grouped(1, 1, 2.5, 3), **_EPS5,
        q_lora_rank=2048, qk_nope_head_dim=192, v_head_dim=256,
    ),
    "gpt_oss": _BARE.but(sinks=True, biases=_ATTENTION | {"experts": True}).routed(
        128, 4, 2880, "num_experts", _LOCAL
    ).only_experts().spelling(hidden_act=()).sized(
        2880, 2880, 64, 8, 64, 201088, 131072, **_EPS5, rope_theta=1.5e5, sliding_window=128,
        attention_bias=True, swiglu_alpha=1.702, swiglu_limit=7.0,
        rope_parameters=_YARN | {"factor": 32.0, "truncate": False, _ORIGINAL: 4096},
    ),
    "phi": _CENTRED.but(
        has_glu=False, biases=dict.fromkeys(["qkv", "out", "mlp", "head"], True)
    ).spelling(use_qk_norm=("qk_layernorm",)).sized(
        2048, 8192, 32, None, None, 51200, 2048, partial_rotary_factor=0.5, hidden_act="gelu_new",
        use_qk_norm=False,
    ),
    "phi3": _MISTRAL.sized(
        3072, 8192, 32, None, None, 32064, 4096, **_EPS5, partial_rotary_factor=1.0,
        original_max_position_embeddings=4096,
    ),
    "granite": _GRANITE,
    "granitemoe": _GRANITE.routed(8, 2, 11008, _LOCAL).only_experts(),
    "olmo": _CENTRED.spelling(rms_norm_eps=()).sized(4096, 11008, 32, None, None, 50304, 2048),
    "olmo2": _OLMO2,
    "olmo3": _OLMO2.spelling(rope_local_base_freq=()).reading(
        rope_theta=5e5, rope_local_base_freq=5e5, sliding_window=4096
    ),
    "olmoe": _OLMO2.routed(64, 8, 2048, _LOCAL, "num_experts").only_experts().sized(
        2048, 2048, 16, None, None, 50304, 4096, norm_topk_prob=False
    ),
    "smollm3": _LLAMA.sized(
        2048, 11008, 16, 4, None, 128256, 32768, rope_theta=2e6, use_sliding_window=False,
        sliding_window=None,
    ),
    "exaone4": _BARE.but(head_norm=True).sized(
        4096, 16384, 32, 32, None, 102400, 2048, **_EPS5, sliding_window=4096
    ),
    "seed_oss": _BARE.but(
        biases={"qkv": "attention_bias", "out": "attention_out_bias", "mlp": "mlp_bias"}
    ).sized(4096, 27648, 80, 8, 128, 155136, 524288, attention_bias=True),
    "ernie4_5": _ERNIE.sized(1024, 3072, 16, 2, 128, 103424, 131072),
    "ernie4_5_moe": _ERNIE.but(biases={**_ERNIE.biases, "head": "use_bias"}).routed(
        64, 6, 1536, "num_experts", "moe_num_experts", bias=True
    ).spelling(
        num_experts_per_tok=("num_experts_per_tok", "moe_k"),
        n_shared_experts=("moe_num_shared_experts",), decoder_sparse_step=("moe_layer_interval",),
        first_k_dense_replace=("moe_layer_start_index",),
    ).sized(
        2560, 12288, 20, 4, None, 103424, 131072, n_shared_experts=2, first_k_dense_replace=1,
        decoder_sparse_step=1,
    ),
    "hunyuan_v1_dense": _HUNYUAN,
    "minimax_m2": _BARE.but(whole_norm=True).routed(
        256, 8, 1536, "num_experts", _LOCAL, **_BIASED
    ).only_experts().sized(
        3072, 1536, 48, 8, 128, 200064, 196608, rope_theta=5e6, partial_rotary_factor=1.0
    ),
    "dots1": _QWEN3.routed(None, None, 1408, _LOCAL, _ROUTED, **_BIASED).sized(
        4608, 10944, 32, 32, None, 152064, 2048, norm_topk_prob=False,
        **_grouped(1, 1, 1.0, 0) | {"n_shared_experts": None},
    ),
    "cohere": _COHERE.reading(rope_theta=5e5, use_qk_norm=False),
    "cohere2": _COHERE.reading(sliding_window=4096),
    "starcoder2": _CENTRED.but(
        has_glu=False, always_slides=True, biases=_ERNIE.biases
    ).spelling(rms_norm_eps=("norm_epsilon",)).sized(
        3072, 12288, 24, 2, None, 49152, 4096, hidden_act="gelu_pytorch_tanh", use_bias=True,
        sliding_window=None,
    ),
    "stablelm": _CENTRED.but(biases={"qkv": "use_qkv_bias"}).spelling(
        use_qk_norm=("qk_layernorm",), head_dim=()
    ).sized(2560, 6912, 32, 32, None, 50304, 4096, partial_rotary_factor=0.25, use_qk_norm=False),
    "helium": _BARE.but(
        interleaved=True, biases={"qkv": "attention_bias", "mlp": "mlp_bias"}
    ).sized(2560, 7040, 20, 20, 128, 48000, 4096, rms_norm_eps=1e-8, rope_theta=1e5),
    "arcee": _LLAMA.but(has_glu=False).sized(
        2560, 18432, 32, None, None, 32000, 4096, **_EPS5, hidden_act="relu2"
    ),
    "apertus": _QWEN3.but(has_glu=False).sized(
        4096, 14336, 32, None, None, 131072, 65536, **_EPS5, rope_theta=1.2e7, hidden_act="xielu",
        rope_parameters={
            "rope_type": "llama3", "rope_theta": 1.2e7, "factor": 8.0, _ORIGINAL: 8192,
            "low_freq_factor": 1.0, "high_freq_factor": 4.0,
        },
    ),
}
# fmt: on
