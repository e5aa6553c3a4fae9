"""What a config.json does not say: each model type's defaults, and what its code does.

The facts are those of transformers, and a test holds them to the version that is installed.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import click

POSITIVE = click.FloatRange(0, min_open=True)
_SIZES = (
    "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim",
    "vocab_size", "max_position_embeddings",
)  # fmt: skip


@dataclass(frozen=True)
class Architecture:
    # Of every key that its code reads. A function of the config also stands in for a null.
    defaults: Mapping[str, Any]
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
    always_slides: bool = False  # a window is every layer's, unless layer_types says otherwise
    sinks: bool = False
    gates_attention: bool = False
    narrow_type: str | None = None  # of the cache and the experts, if not the model's
    gates_shared: bool = False  # the expert that all tokens share
    has_glu: bool = True
    tanh_gelu: bool = False  # what an activation named "gelu" stands for
    router: Mapping[str, Any] | None = None  # the options that no key of the config sets
    beyond: str | None = None  # what the model does that no operation expresses

    def but(self, **fields: Any) -> "Architecture":
        return replace(self, **fields)

    def spelling(self, **keys: tuple[str, ...]) -> "Architecture":
        return replace(self, spellings={**self.spellings, **keys})

    def reading(self, **defaults: Any) -> "Architecture":
        return replace(self, defaults={**self.defaults, **defaults})

    def fixing(self, **values: Any) -> "Architecture":
        """A relative in which no key of these names counts."""
        return self.reading(**values).spelling(**dict.fromkeys(values, ()))

    def sized(self, *sizes: Any, **defaults: Any) -> "Architecture":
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


def _four_times(c: Any) -> int:
    return int(4 * c.need("hidden_size"))


def _lfm_width(c: Any) -> int:
    width: int = c.need("block_ff_dim")
    if not c.flag("block_auto_adjust_ff_dim"):
        return width
    factor, step = c.number("block_ffn_dim_multiplier"), c.need("block_multiple_of")
    return int(-(-int(factor * (2 * width // 3)) // step) * step) if factor else 2 * width // 3


def _falcon_heads(c: Any) -> Any:
    is_shared = c.flag("multi_query") and not c.flag("new_decoder_architecture")
    return 1 if is_shared else c.get("num_kv_heads")


_LOCAL, _ROUTED = "num_local_experts", "n_routed_experts"
_ATTENTION = {"qkv": "attention_bias", "out": "attention_bias"}
_LAYERS = "qkv", "out", "mlp"
_ALL_BIASED = dict.fromkeys(_LAYERS, True)
_BIASED = {"scoring": "sigmoid", "bias": True}
_EPS5 = {"rms_norm_eps": 1e-5}
_TWO_THETAS = {"rope_theta": 1e6, "rope_local_base_freq": 1e4}
_MAY_SLIDE = {"use_sliding_window": False, "sliding_window": 4096}
_LAST_SLIDE = {"max_window_layers": 28, "num_hidden_layers": 32}  # the layers from that one on
_SOME_DENSE = {"decoder_sparse_step": 1, "mlp_only_layers": None}
_YARN = {"rope_type": "yarn", "beta_fast": 32.0, "beta_slow": 1.0}
_ORIGINAL = "original_max_position_embeddings"
_LLAMA3 = {"rope_type": "llama3", _ORIGINAL: 8192, "low_freq_factor": 1.0, "high_freq_factor": 4.0}

# fmt: off
_BARE = Architecture({"rms_norm_eps": 1e-6, "rope_theta": 1e4, "hidden_act": "silu"}).fixing(
    has_rope=True
)
_PLAIN = _BARE.but(biases=_ATTENTION)
_LLAMA = _BARE.but(biases=_ATTENTION | {"mlp": "mlp_bias"})
_MISTRAL = _BARE.but(always_slides=True).reading(sliding_window=None)
_QWEN2 = _BARE.but(biases={"qkv": True}).reading(**_MAY_SLIDE)
_QWEN2_VL = _QWEN2.spelling(head_dim=()).sized(
    8192, 29568, 64, 8, None, 152064, 32768, **_EPS5, rope_theta=1e6,
    **dict.fromkeys(_LAST_SLIDE, 80),
)
_QWEN3 = _PLAIN.but(head_norm=True)
_GATED = _QWEN3.but(weight_offset=1.0, gates_attention=True, gates_shared=True).reading(
    partial_rotary_factor=0.25, linear_conv_kernel_dim=4, linear_key_head_dim=128,
    linear_value_head_dim=128, linear_num_key_heads=16, linear_num_value_heads=32,
)
_GEMMA = _PLAIN.but(weight_offset=1.0).reading(hidden_act="gelu_pytorch_tanh").fixing(
    embedding_multiplier=lambda c: c.need("hidden_size") ** 0.5
)
_GEMMA2 = _GEMMA.spelling(hidden_act=("hidden_activation",)).sized(
    2304, 9216, 8, 4, 256, 256000, 8192, sliding_window=4096, query_pre_attn_scalar=256,
    final_logit_softcapping=None,
).fixing(attention_multiplier=lambda c: 1 / math.sqrt(c.need("query_pre_attn_scalar", POSITIVE)))
_CAPPED_GEMMA = _GEMMA2.reading(attn_logit_softcapping=50.0, final_logit_softcapping=30.0)
_LATER_GEMMA = _GEMMA2.but(weight_offset=0.0, head_norm=True).reading(
    sliding_window=512, attention_multiplier=1.0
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
).fixing(logit_scale=lambda c: 1 / c.need("logits_scaling", POSITIVE))
_GRANITE_MOE = _GRANITE.routed(8, 2, 11008, _LOCAL).only_experts()
_GRANITE_SHARED = _GRANITE_MOE.but(biases=_ATTENTION).spelling(
    shared_expert_intermediate_size=("shared_intermediate_size",)
).reading(shared_expert_intermediate_size=0)
_OLMO2 = _PLAIN.but(whole_norm=True).sized(4096, 11008, 32, None, None, 50304, 2048, **_EPS5)
_ERNIE = _BARE.but(
    interleaved=True, biases=dict.fromkeys(_LAYERS, "use_bias")
).reading(**_EPS5, rope_theta=5e5)
_HUNYUAN = _QWEN3.but(stretches_theta=True).sized(
    4096, 11008, 32, None, None, 290943, 2048, **_EPS5
)
_CENTRED = _PLAIN.but(norm="layer_norm").spelling(rms_norm_eps=("layer_norm_eps",)).reading(**_EPS5)
_COHERE = _CENTRED.but(interleaved=True).sized(
    8192, 22528, 64, None, None, 256000, 8192, logit_scale=0.0625
)
_OLMOE = _OLMO2.routed(64, 8, 2048, _LOCAL, "num_experts").only_experts().reading(
    norm_topk_prob=False
)
_EXAONE4 = _BARE.but(head_norm=True).sized(
    4096, 16384, 32, 32, None, 102400, 2048, **_EPS5, sliding_window=4096
)
_UNGATED = _CENTRED.but(has_glu=False, biases=_ALL_BIASED)
_OLD = _UNGATED.fixing(num_key_value_heads=None, head_dim=None)  # from before grouped heads
_GPT2 = _OLD.spelling(
    hidden_size=("hidden_size", "n_embd"), num_attention_heads=("num_attention_heads", "n_head"),
    max_position_embeddings=("max_position_embeddings", "n_positions"),
    intermediate_size=("n_inner",), hidden_act=("activation_function",),
    rms_norm_eps=("layer_norm_epsilon",),
).sized(768, _four_times, 12, None, None, 50257, 1024, hidden_act="gelu_new")
_LEARNED = _GPT2.reading(scale_attn_weights=True).fixing(
    has_rope=False, attention_multiplier=lambda c: None if c.flag("scale_attn_weights") else 1.0
)
_GPTJ = _GPT2.but(interleaved=True, biases={"mlp": True, "head": True}).sized(
    4096, _four_times, 16, None, None, 50400, 2048, rotary_dim=64
).fixing(rope_theta=1e4, rope_scaling={}, rope_parameters={})
_LFM = _BARE.but(head_norm=True, beyond="the products that gate its convolutions").spelling(
    rms_norm_eps=("norm_eps",)
).fixing(hidden_act="silu").sized(
    2048, 7168, 32, 8, None, 65536, 128000, **_EPS5, rope_theta=1e6, conv_L_cache=3
)
_MAMBA = "the Mamba layers"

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
    "qwen2": _QWEN2.sized(4096, 22016, 32, 32, None, 151936, 32768, **_LAST_SLIDE),
    "qwen2_moe": _QWEN2.but(biases={"qkv": "qkv_bias"}, gates_shared=True).routed(
        60, 4, 1408
    ).sized(
        2048, 5632, 16, 16, None, 151936, 32768, **_SOME_DENSE, norm_topk_prob=False,
        shared_expert_intermediate_size=5632, qkv_bias=True,
    ),
    "qwen2_vl_text": _QWEN2_VL,
    "qwen2_5_vl_text": _QWEN2_VL,
    "qwen3": _QWEN3.sized(4096, 22016, 32, 32, 128, 151936, 32768, **_MAY_SLIDE, **_LAST_SLIDE),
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
    "gemma": _GEMMA.but(tanh_gelu=True).sized(3072, 24576, 16, 16, 256, 256000, 8192),
    **dict.fromkeys(["gemma2", "vaultgemma"], _CAPPED_GEMMA),
    "gemma3_text": _GEMMA2.but(head_norm=True).sized(
        2304, 9216, 8, 4, 256, 262208, 131072, **_TWO_THETAS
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
    **dict.fromkeys(["deepseek_v3", "kimi_k2"], _DEEPSEEK),
    "youtu": _LATENT.sized(2048, 6144, 16, None, None, 128256, 131072, rope_interleave=True),
    "minicpm3": _LATENT.but(interleaved=False, biases=_LLAMA.biases).sized(
        2560, 6400, 40, None, None, 73448, 32768, **_EPS5, q_lora_rank=768, kv_lora_rank=256,
        qk_nope_head_dim=64, qk_rope_head_dim=32, v_head_dim=64, embedding_multiplier=12,
        scale_depth=1.4, num_hidden_layers=62, dim_model_base=256,
    ).spelling(embedding_multiplier=("scale_emb",)).fixing(
        residual_multiplier=lambda c: c.need("scale_depth", POSITIVE)
        / c.need("num_hidden_layers") ** 0.5,
        hidden_scale=lambda c: c.need("dim_model_base") / c.need("hidden_size"),
    ),
    "deepseek_v32": _SPARSE.reading(max_position_embeddings=163840),
    **dict.fromkeys(["glm", "glm4"], _GLM),
    "glm4v_text": _BARE.but(interleaved=True, biases={"qkv": True}).spelling(head_dim=()).sized(
        4096, 13696, 32, 2, None, 151552, 32768, **_EPS5, partial_rotary_factor=1.0
    ),
    "glm4v_moe_text": _GLM_MOE.sized(4096, 10944, 96, 8, None, 151424, 65536, attention_bias=True),
    "glm4_moe": _GLM_MOE.sized(4096, 10944, 96, 8, None, 151552, 131072, use_qk_norm=False),
    "solar_open": _GLM_MOE.fixing(first_k_dense_replace=0).sized(
        4096, None, 64, 8, 128, 196608, 131072, rope_theta=1e6, partial_rotary_factor=1.0,
        moe_intermediate_size=1280,
    ),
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
    "phi": _UNGATED.but(biases=_ALL_BIASED | {"head": True}).spelling(
        use_qk_norm=("qk_layernorm",)
    ).sized(
        2048, 8192, 32, None, None, 51200, 2048, partial_rotary_factor=0.5, hidden_act="gelu_new",
        use_qk_norm=False,
    ),
    "phi3": _MISTRAL.sized(
        3072, 8192, 32, None, None, 32064, 4096, **_EPS5, partial_rotary_factor=1.0,
        original_max_position_embeddings=4096,
    ),
    "phimoe": _MISTRAL.but(
        norm="layer_norm", biases=_ATTENTION | {"head": "lm_head_bias"}
    ).routed(16, 2, 6400, _LOCAL, scoring="sparsemixer").only_experts().sized(
        4096, 6400, 32, 8, None, 32064, 131072, **_EPS5, rope_theta=1e6
    ),
    "granite": _GRANITE,
    "granitemoe": _GRANITE_MOE,
    "granitemoeshared": _GRANITE_SHARED,
    "granitemoehybrid": _GRANITE_SHARED.but(beyond=_MAMBA).spelling(
        intermediate_size=("shared_intermediate_size",)
    ).reading(
        intermediate_size=1024, shared_expert_intermediate_size=1024,
        has_rope=lambda c: c.get("position_embedding_type", None) == "rope",
    ),
    "hyperclovax": _GRANITE.spelling(logit_scale=("logits_scaling",)).reading(
        logit_scale=1.0, attention_multiplier=lambda c: (
            c.get("head_dim") or c.need("hidden_size") / c.need("num_attention_heads")
        ) ** -0.5,
    ),
    "olmo": _CENTRED.spelling(rms_norm_eps=()).sized(4096, 11008, 32, None, None, 50304, 2048),
    "olmo2": _OLMO2,
    "olmo3": _OLMO2.spelling(rope_local_base_freq=()).reading(
        rope_theta=5e5, rope_local_base_freq=5e5, sliding_window=4096
    ),
    "olmoe": _OLMOE.sized(2048, 2048, 16, None, None, 50304, 4096),
    "flex_olmo": _OLMOE.sized(
        4096, 11008, 32, None, None, 100352, 4096, rms_norm_eps=1e-6, rope_theta=5e5, num_experts=7,
        num_experts_per_tok=5, moe_intermediate_size=11008,
    ),
    "smollm3": _LLAMA.sized(
        2048, 11008, 16, 4, None, 128256, 32768, rope_theta=2e6, use_sliding_window=False,
        sliding_window=None,
    ),
    "exaone": _LLAMA.spelling(
        rms_norm_eps=("layer_norm_epsilon", "rms_norm_eps"),
        hidden_act=("activation_function", "hidden_act"),
    ).sized(4096, 14336, 32, 8, None, 102400, 4096, **_EPS5, rope_theta=5e5),
    "exaone4": _EXAONE4,
    "exaone_moe": _EXAONE4.routed(64, 8, 1024, **_BIASED).spelling(
        n_shared_experts=("num_shared_experts",)
    ).reading(**_grouped(1, 1, 2.5, 1), norm_topk_prob=True, mlp_layer_types=None),
    "internlm3": _LLAMA.spelling(
        attention_bias=("qkv_bias", "attention_bias"), mlp_bias=("bias", "mlp_bias")
    ).sized(4096, 10240, 32, 2, 128, 128512, 32768, **_EPS5),
    "cwm": _BARE.but(biases={"mlp": "mlp_bias"}).sized(
        6144, 21504, 48, 8, 128, 128256, 131072, **_EPS5, sliding_window=8192, rope_theta=1e6,
        rope_parameters=_LLAMA3 | {"rope_theta": 1e6, "factor": 16.0},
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
    "hunyuan_v1_moe": _HUNYUAN.routed(1, 1, 11008, _LOCAL, "num_experts").only_experts().spelling(
        num_experts_per_tok=("num_experts_per_tok", "moe_topk")
    ).fixing(n_shared_experts=1),
    "minimax_m2": _BARE.but(whole_norm=True).routed(
        256, 8, 1536, "num_experts", _LOCAL, **_BIASED
    ).only_experts().sized(
        3072, 1536, 48, 8, 128, 200064, 196608, rope_theta=5e6, partial_rotary_factor=1.0
    ),
    "dots1": _QWEN3.routed(None, None, 1408, _LOCAL, _ROUTED, **_BIASED).sized(
        4608, 10944, 32, 32, None, 152064, 2048, norm_topk_prob=False, sliding_window=4096,
        **_grouped(1, 1, 1.0, 0) | {"n_shared_experts": None}, **dict.fromkeys(_LAST_SLIDE, 62),
    ),
    "cohere": _COHERE.reading(rope_theta=5e5, use_qk_norm=False),
    "cohere2": _COHERE.reading(sliding_window=4096),
    "starcoder2": _UNGATED.but(always_slides=True, biases=_ERNIE.biases).spelling(
        rms_norm_eps=("norm_epsilon",)
    ).sized(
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
        rope_parameters=_LLAMA3 | {"rope_theta": 1.2e7, "factor": 8.0},
    ),
    "nemotron": _UNGATED.but(biases=_LLAMA.biases).spelling(rms_norm_eps=("norm_eps",)).sized(
        6144, 24576, 48, None, None, 256000, 4096, hidden_act="relu2", partial_rotary_factor=0.5
    ),
    "nemotron_h": _BARE.but(has_glu=False, beyond=_MAMBA, biases={"mlp": "mlp_bias"}).routed(
        8, 2, 7688, _LOCAL, _ROUTED, **_BIASED
    ).spelling(
        rms_norm_eps=("layer_norm_epsilon",), hidden_act=("mlp_hidden_act",),
        shared_expert_intermediate_size=("moe_shared_expert_intermediate_size",),
    ).sized(
        4096, 21504, 32, 8, 128, 131072, 4096, **_grouped(1, 1, 1.0, 1), **_EPS5, has_rope=False,
        hidden_act="relu2", norm_topk_prob=True, shared_expert_intermediate_size=7688,
    ),
    "jamba": _BARE.but(beyond=_MAMBA).routed(
        16, 2, 14336, _LOCAL, "num_experts", renormalize=False
    ).only_experts().fixing(first_k_dense_replace=1).sized(
        4096, 14336, 32, 8, None, 65536, 262144, has_rope=False
    ),
    "bamba": _LLAMA.but(beyond=_MAMBA).sized(
        4096, 14336, 32, 8, None, 128000, 262144, **_EPS5, partial_rotary_factor=0.5
    ),
    "lfm2": _LFM.fixing(intermediate_size=_lfm_width).spelling(
        block_ff_dim=("block_ff_dim", "intermediate_size")
    ).reading(
        hidden_size=2560, block_ff_dim=12288, block_auto_adjust_ff_dim=True, block_multiple_of=256,
        block_ffn_dim_multiplier=1.0,
    ),
    "lfm2_moe": _LFM.routed(32, 4, 1792, scoring="sigmoid").spelling(
        first_k_dense_replace=("num_dense_layers",)
    ).reading(
        first_k_dense_replace=2, norm_topk_prob=True, routed_scaling_factor=1.0,
        use_expert_bias=True,
    ),
    "jais2": _UNGATED.but(biases=_LLAMA.biases).sized(
        3328, 26624, 26, None, None, 150272, 8192, hidden_act="relu2", attention_bias=True,
        mlp_bias=True,
    ),
    "gpt2": _LEARNED,
    "gpt_bigcode": _LEARNED.reading(
        hidden_act="gelu_pytorch_tanh", multi_query=True,
        num_key_value_heads=lambda c: 1 if c.flag("multi_query") else None,
    ),
    **dict.fromkeys(["gptj", "codegen"], _GPTJ),
    "gpt_neox": _OLD.but(biases=_ATTENTION | {"mlp": True}).spelling(
        rope_theta=("rotary_emb_base",), partial_rotary_factor=("rotary_pct",)
    ).sized(
        6144, 24576, 64, None, None, 50432, 2048, hidden_act="gelu", partial_rotary_factor=0.25,
        attention_bias=True,
    ),
    "falcon": _OLD.but(biases=dict.fromkeys(_LAYERS, "bias")).spelling(
        hidden_size=("n_embed", "hidden_size"), intermediate_size=("ffn_hidden_size",),
        hidden_act=("activation",), rms_norm_eps=("layer_norm_epsilon",),
    ).sized(
        4544, _four_times, 71, _falcon_heads, None, 65024, 2048, hidden_act="gelu",
        multi_query=True, has_rope=lambda c: not c.flag("alibi"),
    ),
}
# fmt: on
