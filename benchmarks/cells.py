"""Writes the cases that docs/speed.md times, for `make bench`.

python benchmarks/cells.py FOLDER

An id is OP/MODEL/ROW/COLUMN, by which speed_page.py lays out its tables. MODEL is `tuned` for the
shapes that the kernels were tuned on.
"""

import io
import sys
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path

from kernelgate.gen.build import generate
from kernelgate.gen.define.operation import Draft
from kernelgate.gen.sources import from_shape
from kernelgate.gen.sources.source import Source


@dataclass(frozen=True)
class Row:
    op: str
    name: str
    spec: str  # as for `gate gen --shape`, with {} for each column
    columns: Sequence[object]
    model: str = "tuned"

    def drafts(self) -> Iterator[Draft]:
        for column in self.columns:
            with redirect_stdout(io.StringIO()):
                source = from_shape.read([self.op], [self.spec.format(column)])
            timed = next(draft for draft in source.drafts if draft.flops)
            yield replace(timed, id=f"{self.op}/{self.model}/{self.name}/{column}")


BF16 = "dtype=bf16"
TOKENS = 1, 64, 8192
PRODUCTS = {
    "bf16": ("gemm", f"{BF16},bias=false"),
    "row-scales": ("scaled_gemm", "dtype=e4m3,granularity=row,out_dtype=bf16,bias=false"),
    "block-scales": ("scaled_gemm", "dtype=e4m3,granularity=block,out_dtype=bf16,bias=false"),
    "int4": ("int4_gemm", f"{BF16},packing=gptq,group=128,g_idx=false"),
    "nvfp4": ("fp4_gemm", f"{BF16},format=nvfp4,alpha=true"),
}
DEEPSEEK_ROUTER = "256,k=8,dtype=f32,scoring=sigmoid,bias=true,groups=8,top_groups=4,scale=2.5"


def experts(width: int, hidden: int, count: int, top_k: int) -> str:
    return f"{{}}x{width}x{hidden},experts={count},top_k={top_k},{BF16},format=plain,bias=none"


def sampling(vocabulary: int, top_k: int) -> str:
    return f"{{}}x{vocabulary},dtype=f32,temperature=1,top_k={top_k},top_p=0.9,min_p=0"


def products() -> Iterator[Row]:
    for name, (op, options) in PRODUCTS.items():
        for layer in "14336x4096", "2048x7168":
            yield Row(op, f"{name}-{layer}", f"{{}}x{layer},{options}", (1, 16, 64, 256, 4096))
    for name, options in {
        "e4m3-groups-of-128": "format=e4m3,group=128,ceil=false",
        "e4m3-by-row": "format=e4m3,group=7168,ceil=false",
        "int8-by-row": "format=int8,group=7168",
        "nvfp4": "format=nvfp4,global_scale=false",
    }.items():
        yield Row("scaled_quant", f"{name}-7168", f"{{}}x7168,{BF16},{options}", TOKENS)
    for kind in "silu", "gelu":
        yield Row("glu", f"{kind}-14336", f"{{}}x14336,{BF16},kind={kind}", TOKENS)
    yield Row("moe", "8-of-128x2048x768", experts(2048, 768, 128, 8), (1, 16, 256, 4096))


def quantized_layers() -> Iterator[Row]:
    for codebook in "mcg", "mul1":
        for bits, layer in (2, "5120x17408"), (3, "17408x5120"), (2, "2048x1024"):
            spec = f"{{}}x{layer},bits={bits},codebook={codebook}"
            rows = 1, 8, 16, 32, 64, 128, 512, 2048
            yield Row("act", f"{codebook}-{bits}bit-{layer}", spec, rows)
    layers = [(qtype, "4096x14336") for qtype in ("q3_K", "q4_K", "q5_K", "q6_K", "q8_0")]
    for qtype, layer in *layers, ("q4_K", "8192x2048"), ("f32", "256x2048"):
        spec = f"{layer},n={{}},qtype={qtype}"
        yield Row("matvec", f"{qtype}-{layer}", spec, (1, 2, 4, 8, 16, 32, 128, 512))
    yield Row("dequantize", "4096x14336", "4096x14336,qtype={}", ("q4_0", "q8_0", "q3_K", "q4_K"))


def attention() -> Iterator[Row]:
    decode = "1x1x1024", "1x1x8192", "1x1x131072", "16x1x2048", "64x1x4096"
    both, layer = (*decode, "1x512x512", "1x4096x4096", "1x16384x16384"), "heads=32,kv_heads=8"
    yield Row("attention", "32on8x128", f"{{}},{layer},{BF16}", both)
    for name, cache in ("bf16", ""), ("e4m3", ",cache=e4m3"):
        options = f"page=16,{BF16}{cache}"
        yield Row("paged_attention", f"{name}-32on8x128", f"{{}},{layer},{options}", both)
        yield Row("kv_append", f"{name}-8x128", f"{{}}x8x128,{options}", TOKENS)
    for heads in 16, 128:
        yield Row("mla", f"{heads}-heads", f"{{}},heads={heads},page=64,{BF16}", decode)
    yield Row("merge_attention", "2-parts-32x128", f"2x{{}}x32x128,{BF16}", TOKENS)


def small_operations() -> Iterator[Row]:
    for op in "filter_logits", "sample":
        for top_k in 50, 0:
            yield Row(op, f"top_k{top_k}-151936", sampling(151936, top_k), (1, 64))
    batches = "1x1", "64x1", "1x4096"
    yield Row("gated_delta_rule", "32on16x128x128", f"{{}}x16x32x128x128,{BF16}", batches)
    yield Row("causal_conv1d", "8192x4", f"{{}}x8192x4,{BF16}", batches)
    yield Row("rmsnorm", "4096", f"{{}}x4096,{BF16}", TOKENS)
    for op in "rope", "rope_apply":
        yield Row(op, "32+8x128", f"1x{{}}x32x128,kv_heads=8,{BF16}", TOKENS)
    yield Row("router", "10-of-512-f32", "{}x512,k=10,dtype=f32", TOKENS)
    yield Row("router", "8-of-128-bf16", f"{{}}x128,k=8,{BF16}", TOKENS)
    yield Row("router", "8-of-256-grouped", f"{{}}x{DEEPSEEK_ROUTER}", TOKENS)
    yield Row("softmax", "4096", "{}x4096,dtype=f32", TOKENS)
    yield Row("softmax", "151936", "{}x151936,dtype=f32", (1, 64))
    for op in "layer_norm", "gated_rmsnorm", "sigmoid_gate", "activate":
        yield Row(op, "4096", f"{{}}x4096,{BF16}", TOKENS)


@dataclass(frozen=True)
class Model:
    name: str
    width: int
    mlp: int  # or one expert's
    heads: int
    kv_heads: int
    qtype: str
    product: str  # of PRODUCTS

    def rows(self) -> Iterator[Row]:
        width, mlp, few, more = self.width, self.mlp, (1, 3, 24, 300), (3, 24, 100, 600)
        up, down, heads = f"{mlp}x{width}", f"{width}x{mlp}", f"{self.heads}on{self.kv_heads}x128"
        op, options = PRODUCTS[self.product]
        layer = f"kv_heads={self.kv_heads},{BF16}"
        batches = "3x1x3000", "24x1x700", "5x4x10000", "2x1000x1000"
        yield Row("act", f"mcg-3bit-{up}", f"{{}}x{up},bits=3", (1, 24, 100, 1000))
        yield Row("matvec", f"{self.qtype}-{up}", f"{up},n={{}},qtype={self.qtype}", few)
        yield Row(op, f"{self.product}-{down}", f"{{}}x{down},{options}", more)
        yield Row("paged_attention", heads, f"{{}},heads={self.heads},{layer}", batches)
        yield Row("rmsnorm", f"{width}", f"{{}}x{width},{BF16}", more)
        yield Row("rope", heads, f"1x{{}}x{self.heads}x128,{layer}", more)
        yield Row("glu", f"silu-{mlp}", f"{{}}x{mlp},{BF16},kind=silu", more)


MODELS = (
    Model("qwen3-0.6b", 1024, 3072, 16, 8, "q8_0", "bf16"),
    Model("qwen3-4b", 2560, 9728, 32, 8, "q5_K", "block-scales"),
    Model("qwen2.5-7b", 3584, 18944, 28, 4, "q3_K", "int4"),
    Model("qwen3-235b", 4096, 1536, 64, 4, "q4_K", "row-scales"),
    Model("llama-70b", 8192, 28672, 64, 8, "q6_K", "nvfp4"),
)


def other_models() -> Iterator[Row]:
    for model in MODELS:
        yield from (replace(row, model=model.name) for row in model.rows())
    rows, tokens, batches = (2, 7, 24, 100), (3, 24, 100, 600), ("3x1", "24x1", "5x4", "2x600")
    for model, count, top_k in (
        ("mixtral", 8, 2),
        ("phi-3.5-moe", 16, 2),
        ("gpt-oss-20b", 32, 4),
        ("olmoe", 64, 8),
        ("qwen1.5-moe", 60, 4),
    ):
        spec = f"{{}}x{count},k={top_k},{BF16}"
        yield Row("router", f"{top_k}-of-{count}", spec, (3, 100, 600, 3000), model)
    yield Row("moe", "8-of-64x2048x1024", experts(2048, 1024, 64, 8), tokens, "olmoe")
    yield Row("moe", "4-of-60x2048x1408", experts(2048, 1408, 60, 4), tokens, "qwen1.5-moe")
    for model, vocabulary, top_k in (
        ("mistral-7b", 32768, 40),
        ("phi-4", 100352, 0),
        ("llama-70b", 128256, 0),
        ("gpt-oss-20b", 201088, 20),
        ("gemma-3", 262144, 64),
    ):
        yield Row("sample", f"top_k{top_k}-{vocabulary}", sampling(vocabulary, top_k), rows, model)
        yield Row("softmax", f"{vocabulary}", f"{{}}x{vocabulary},dtype=f32", rows, model)
    for model, heads in ("qwen3.5-0.8b", 16), ("qwen3.5-27b", 48):
        spec = f"{{}}x16x{heads}x128x128,{BF16}"
        yield Row("gated_delta_rule", f"{heads}on16x128x128", spec, batches, model)
    for model, channels in ("qwen3.5-0.8b", 6144), ("qwen3.5-27b", 10240), ("mamba-2.8b", 5120):
        yield Row("causal_conv1d", f"{channels}x4", f"{{}}x{channels}x4,{BF16}", batches, model)


ROWS = [*products(), *quantized_layers(), *attention(), *small_operations(), *other_models()]

if __name__ == "__main__":
    drafts = [draft for row in ROWS for draft in row.drafts()]
    generate([], Path(sys.argv[1]), 0, Source({"shape": "the cells of `make bench`"}, drafts))
