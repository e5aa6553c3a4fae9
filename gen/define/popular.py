"""The sizes of the open model families. Kernels are specialised for them, so every operation's
cases draw on this table.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple


@dataclass(frozen=True, order=True)
class Routing:
    """The router of a mixture of experts, with the options of the `router` operation."""

    experts: int
    k: int
    scoring: str = "softmax"
    bias: bool = False
    renormalize: bool = True
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1


class Sizes(NamedTuple):
    """With latent attention, head_dim is that of q and k, and `latents` has the ranks."""

    hidden: int
    ffn: int  # in a mixture, of one expert
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    router: Routing | None = None
    other_ffn: int | None = None  # of a mixture's dense layers or shared expert
    latents: tuple[int, ...] = ()


def _raw(experts: int, k: int, scale: float = 1.0, groups: int = 1, top: int = 1) -> Routing:
    return Routing(experts, k, "softmax", False, False, scale, groups, top)


def _biased(experts: int, k: int, scale: float = 1.0, groups: int = 1, top: int = 1) -> Routing:
    return Routing(experts, k, "sigmoid", True, True, scale, groups, top)


# Models that differ from a listed one in none of these sizes are left out.
# fmt: off
_TABLE: dict[str, tuple[Any, ...]] = {
    "llama-7b": (4096, 11008, 32, 32, 128, 32000),
    "llama-13b": (5120, 13824, 40, 40, 128, 32000),
    "llama-33b": (6656, 17920, 52, 52, 128, 32000),
    "llama-65b": (8192, 22016, 64, 64, 128, 32000),
    "codellama-7b": (4096, 11008, 32, 32, 128, 32016),
    "tinyllama": (2048, 5632, 32, 4, 64, 32000),
    "llama3-1b": (2048, 8192, 32, 8, 64, 128256),
    "llama3-3b": (3072, 8192, 24, 8, 128, 128256),
    "llama3-8b": (4096, 14336, 32, 8, 128, 128256),
    "llama3-70b": (8192, 28672, 64, 8, 128, 128256),
    "llama3-405b": (16384, 53248, 128, 8, 128, 128256),
    "llama4-scout": (5120, 8192, 40, 8, 128, 202048, Routing(16, 1, "sigmoid", False, False)),
    "llama4-maverick": (
        5120, 8192, 40, 8, 128, 202048, Routing(128, 1, "sigmoid", False, False), 16384),
    "qwen1.5-0.5b": (1024, 2816, 16, 16, 64, 151936),
    "qwen1.5-1.8b": (2048, 5504, 16, 16, 128, 151936),
    "qwen1.5-4b": (2560, 6912, 20, 20, 128, 151936),
    "qwen1.5-14b": (5120, 13696, 40, 40, 128, 152064),
    "qwen1.5-32b": (5120, 27392, 40, 8, 128, 152064),
    "qwen1.5-72b": (8192, 24576, 64, 64, 128, 152064),
    "qwen1.5-110b": (8192, 49152, 64, 8, 128, 152064),
    "qwen1.5-moe": (2048, 1408, 16, 16, 128, 151936, _raw(60, 4), 5632),
    "qwen2-57b": (3584, 2560, 28, 4, 128, 151936, _raw(64, 8), 20480),
    "qwen2.5-0.5b": (896, 4864, 14, 2, 64, 151936),
    "qwen2.5-1.5b": (1536, 8960, 12, 2, 128, 151936),
    "qwen2.5-3b": (2048, 11008, 16, 2, 128, 151936),
    "qwen2.5-7b": (3584, 18944, 28, 4, 128, 152064),
    "qwen2.5-14b": (5120, 13824, 40, 8, 128, 152064),
    "qwen2.5-32b": (5120, 27648, 40, 8, 128, 152064),
    "qwen2.5-72b": (8192, 29568, 64, 8, 128, 152064),
    "qwen3-0.6b": (1024, 3072, 16, 8, 128, 151936),
    "qwen3-1.7b": (2048, 6144, 16, 8, 128, 151936),
    "qwen3-4b": (2560, 9728, 32, 8, 128, 151936),
    "qwen3-8b": (4096, 12288, 32, 8, 128, 151936),
    "qwen3-14b": (5120, 17408, 40, 8, 128, 151936),
    "qwen3-32b": (5120, 25600, 64, 8, 128, 151936),
    "qwen3-30b": (2048, 768, 32, 4, 128, 151936, Routing(128, 8)),
    "qwen3-235b": (4096, 1536, 64, 4, 128, 151936, Routing(128, 8)),
    "qwen3-coder-480b": (6144, 2560, 96, 8, 128, 151936, Routing(160, 8)),
    "qwen3-next": (2048, 512, 16, 2, 256, 151936, Routing(512, 10)),
    "qwen3.5-0.8b": (1024, 3584, 8, 2, 256, 248320),
    "qwen3.5-2b": (2048, 6144, 8, 2, 256, 248320),
    "qwen3.5-4b": (2560, 9216, 16, 4, 256, 248320),
    "qwen3.5-9b": (4096, 12288, 16, 4, 256, 248320),
    "qwen3.5-27b": (5120, 17408, 24, 4, 256, 248320),
    "qwen3.5-35b": (2048, 512, 16, 2, 256, 248320, Routing(256, 8)),
    "qwen3.5-122b": (3072, 1024, 32, 2, 256, 248320, Routing(256, 8)),
    "qwen3.5-397b": (4096, 1024, 32, 2, 256, 248320, Routing(512, 10)),
    "gemma-2b": (2048, 16384, 8, 1, 256, 256000),
    "gemma-7b": (3072, 24576, 16, 16, 256, 256000),
    "gemma2-2b": (2304, 9216, 8, 4, 256, 256000),
    "gemma2-9b": (3584, 14336, 16, 8, 256, 256000),
    "gemma2-27b": (4608, 36864, 32, 16, 128, 256000),
    "gemma3-270m": (640, 2048, 4, 1, 256, 262144),
    "gemma3-1b": (1152, 6912, 4, 1, 256, 262144),
    "gemma3-4b": (2560, 10240, 8, 4, 256, 262208),
    "gemma3-12b": (3840, 15360, 16, 8, 256, 262208),
    "gemma3-27b": (5376, 21504, 32, 16, 128, 262208),
    "gemma3n": (2048, 16384, 8, 2, 256, 262400),
    "gemma4-26b": (2816, 704, 16, 2, 512, 262144, Routing(128, 8), 2112),  # its global layers
    "mistral-7b": (4096, 14336, 32, 8, 128, 32768),
    "mistral-nemo": (5120, 14336, 32, 8, 128, 131072),
    "mistral-small": (5120, 32768, 32, 8, 128, 131072),
    "mistral-large2": (12288, 28672, 96, 8, 128, 32768),
    "mistral-large3": (7168, 4096, 128, 128, 192, 131072, Routing(128, 4), 16384, (1536, 512)),
    "mistral-small4": (4096, 2048, 32, 32, 128, 131072, Routing(128, 4), None, (1024, 256)),
    "ministral-3b": (3072, 9216, 32, 8, 128, 131072),
    "ministral-8b": (4096, 12288, 32, 8, 128, 131072),
    "ministral-14b": (5120, 16384, 32, 8, 128, 131072),
    "mixtral-8x7b": (4096, 14336, 32, 8, 128, 32000, Routing(8, 2)),
    "mixtral-8x22b": (6144, 16384, 48, 8, 128, 32768, Routing(8, 2)),
    "deepseek-coder-33b": (7168, 19200, 56, 8, 128, 32256),
    "deepseek-v2-lite": (2048, 1408, 16, 16, 192, 102400, _raw(64, 6), 10944, (512,)),
    "deepseek-v2": (5120, 1536, 128, 128, 192, 102400, _raw(160, 6, 16, 8, 3), 12288, (1536, 512)),
    "deepseek-v3": (
        7168, 2048, 128, 128, 192, 129280, _biased(256, 8, 2.5, 8, 4), 18432, (1536, 512)),
    "deepseek-v4-flash": (4096, 2048, 64, 1, 512, 129280, _biased(256, 6, 1.5), None, (1024,)),
    "deepseek-v4-pro": (7168, 3072, 128, 1, 512, 129280, _biased(384, 6, 2.5), None, (1536,)),
    "glm4-9b": (4096, 13696, 32, 2, 128, 151552),
    "glm4-32b": (6144, 23040, 48, 2, 128, 151552),
    "glm4.5-air": (4096, 1408, 96, 8, 128, 151552, _biased(128, 8), 10944),
    "glm4.5": (5120, 1536, 96, 8, 128, 151552, _biased(160, 8, 2.5), 12288),
    "glm4.7-flash": (2048, 1536, 20, 20, 256, 154880, _biased(64, 4, 1.8), 10240, (768, 512)),
    "glm5": (6144, 2048, 64, 64, 256, 154880, _biased(256, 8, 2.5), 12288, (2048, 512)),
    "kimi-k2": (7168, 2048, 64, 64, 192, 163840, _biased(384, 8, 2.827), 18432, (1536, 512)),
    "kimi-linear": (2304, 1024, 32, 32, 192, 163840, _biased(256, 8, 2.446), 9216, (512,)),
    "moonlight": (2048, 1408, 16, 16, 192, 163840, _biased(64, 6, 2.446), 11264, (512,)),
    "phi-1.5": (2048, 8192, 32, 32, 64, 51200),
    "phi-2": (2560, 10240, 32, 32, 80, 51200),
    "phi3-mini": (3072, 8192, 32, 32, 96, 32064),
    "phi3.5-moe": (4096, 6400, 32, 8, 128, 32064, Routing(16, 2)),
    "phi4-mini": (3072, 8192, 24, 8, 128, 200064),
    "phi4": (5120, 17920, 40, 10, 128, 100352),
    "gpt2": (768, 3072, 12, 12, 64, 50257),
    "gpt-oss-20b": (2880, 2880, 64, 8, 64, 201088, Routing(32, 4)),
    "gpt-oss-120b": (2880, 2880, 64, 8, 64, 201088, Routing(128, 4)),
    "olmo2-1b": (2048, 8192, 16, 16, 128, 100352),
    "olmo3-32b": (5120, 27648, 40, 8, 128, 100278),
    "olmoe": (2048, 1024, 16, 16, 128, 50304, _raw(64, 8)),
    "granite3-8b": (4096, 12800, 32, 8, 128, 49155),
    "granite3-1b": (1024, 512, 16, 8, 64, 49155, Routing(32, 8)),
    "granite3-3b": (1536, 512, 24, 8, 64, 49155, Routing(40, 8)),
    "granite4-micro": (2560, 8192, 40, 8, 64, 100352),
    "granite4-tiny": (1536, 512, 12, 4, 128, 100352, Routing(64, 6), 1024),
    "granite4-small": (4096, 768, 32, 8, 128, 100352, Routing(72, 10), 1536),
    "smollm2-135m": (576, 1536, 9, 3, 64, 49152),
    "smollm2-360m": (960, 2560, 15, 5, 64, 49152),
    "smollm3": (2048, 11008, 16, 4, 128, 128256),
    "minimax-m1": (6144, 9216, 64, 8, 128, 200064, Routing(32, 2)),
    "minimax-m2": (3072, 1536, 48, 8, 128, 200064, _biased(256, 8)),
    "minimax-m3": (6144, 3072, 64, 4, 128, 200064, _biased(128, 4, 2)),
    "ernie4.5-0.3b": (1024, 3072, 16, 2, 128, 103424),
    "ernie4.5-21b": (2560, 1536, 20, 4, 128, 103424, Routing(64, 6, bias=True), 12288),
    "ernie4.5-300b": (8192, 3584, 64, 8, 128, 103424, Routing(64, 8, bias=True), 28672),
    "hunyuan-a13b": (4096, 3072, 32, 8, 128, 128167, Routing(64, 8)),
    "longcat-flash": (
        6144, 2048, 64, 64, 192, 131072, Routing(768, 12, "softmax", True, False, 6), 12288,
        (1536, 512)),
    "ling-flash": (4096, 1024, 32, 4, 128, 157184, _biased(256, 8, 2.5, 8, 4), 9216),
    "mimo-v2-flash": (4096, 2048, 64, 4, 192, 152576, _biased(256, 8), 16384),
    "nemotron3-nano": (2688, 1856, 32, 2, 128, 131072, _biased(128, 6, 2.5), 3712),
    "nemotron3-super": (4096, 2688, 32, 2, 128, 131072, _biased(512, 22, 5), 5376),
    "step3.5-flash": (4096, 1280, 64, 8, 128, 128896, _biased(288, 8, 3), 11264),
    "seed-oss": (5120, 27648, 80, 8, 128, 155136),
    "lfm2-8b": (2048, 1792, 32, 8, 64, 65536, _biased(32, 4), 7168),
    "dbrx": (6144, 10752, 48, 8, 128, 100352, Routing(16, 4)),
    "command-r": (8192, 22528, 64, 64, 128, 256000),
    "yi-34b": (7168, 20480, 56, 8, 128, 64000),
    "falcon-7b": (4544, 18176, 71, 1, 64, 65024),
}
# fmt: on
MODELS = {name: Sizes(*row) for name, row in _TABLE.items()}


_ALL = MODELS.values()
WIDTHS = tuple(sorted({width for m in _ALL for width in (m.hidden, *m.latents)}))
FFN_WIDTHS = tuple(sorted({width for m in _ALL for width in (m.ffn, m.other_ffn) if width}))
HEAD_DIMS = tuple(sorted({m.head_dim for m in _ALL}))
HEADS = tuple(sorted({(m.heads, m.kv_heads, m.head_dim) for m in _ALL}))
VOCABULARIES = tuple(sorted({m.vocabulary for m in _ALL}))
ROUTERS = tuple(sorted({m.router for m in _ALL if m.router}))

# One row more than a block, a wave, a 16-bit counter or a grid's y axis holds.
MANY_ROWS = tuple(2**power + 1 for power in range(7, 21))
