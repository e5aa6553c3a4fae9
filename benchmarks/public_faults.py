"""Faults from public reports, as NumPy kernels, and what the gate says that they do.

python benchmarks/public_faults.py VECTORS [WORD...]

A model wrote each from its report. It runs on cases from the folder VECTORS, or of the formulas
below: the smaller half, and all up to 2^16 elements. The reader judges what is true.
"""

import sys
from collections import Counter
from contextlib import suppress
from functools import cache
from inspect import signature
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from kernelgate.catalog import load_catalog
from kernelgate.files import vector_files
from kernelgate.gen import index, operation, tensor
from kernelgate.gen.audit.diagnose import diagnose
from kernelgate.gen.build import build_cases
from kernelgate.gen.define.derive import Unbounded
from kernelgate.gen.registry import operations
from kernelgate.kernels.cpu import attention, gemm, moe, recurrent, rope, router, sampling, steps
from kernelgate.reader import VectorFile
from kernelgate.run.hunt.held import Held
from kernelgate.tiled import corner

F32, HERE = np.float32, Path(__file__)
ROW: dict[str, Any] = {"axis": -1, "keepdims": True}


@operation(x="rows n", weight="n", bias="n", y="rows n")
def layernorm(x, weight, bias=None, *, eps=1e-5):
    c = x - x.mean(**ROW)
    y = c / np.sqrt((c * c).mean(**ROW) + eps) * weight
    return y if bias is None else y + bias


@operation(x="rows heads n", weight="heads n", y="rows heads n")
def head_norm(x, weight, *, eps=1e-6):
    return x / np.sqrt((x * x).mean(**ROW) + eps) * weight


@operation(gate="rows n", up="rows n", y="rows n")
def swiglu(gate, up):
    return gate / (1 + np.exp(-gate)) * up


@operation(x="rows n", y="rows n")
def gelu(x):
    return 0.5 * x * (1 + np.tanh(0.7978846 * (x + 0.044715 * x * x * x)))


@operation(x="rows n", y="rows n")
def quick_gelu(x):
    return x / (1 + np.exp(-1.702 * x))


@operation(logits="rows n", labels=index("rows", into="n"), loss=tensor("rows", "f32"))
def cross_entropy(logits, labels):
    z = logits - logits.max(**ROW)
    return np.log(np.exp(z).sum(axis=-1)) - z[np.arange(len(labels)), labels]


@operation(x="rows k", w="n k", bias="n", y="rows n")
def linear(x, w, bias):
    return x @ w.T + bias


@operation(x="rows blocks 32", w="n blocks 32", scale="n blocks", y="rows n")
def block_linear(x, w, scale):
    return x.reshape(len(x), -1) @ (w * scale[..., None]).reshape(len(w), -1).T


@operation(x="rows n", y="rows n")
def softplus(x, *, beta=0.5, threshold=20.0):
    return np.where(x * beta > threshold, x, np.logaddexp(beta * x, 0) / beta)


@operation(x="rows n", y="rows n")
def selu(x, *, alpha=1.6732632, scale=1.050701):
    return scale * np.where(x > 0, x, alpha * np.expm1(np.minimum(x, 0)))


def centred(root):
    def kernel(x, weight, eps, bias=0):
        c = x - x.mean(**ROW)
        return c / root((c * c).mean(**ROW) + F32(eps)) * weight + bias

    return kernel


def padded_variance(x, weight, eps, bias=0):
    mean, n = x.mean(**ROW), x.shape[1]
    squares = ((x - mean) ** 2).sum(**ROW) + ((1 << (n - 1).bit_length()) - n) * mean**2
    return (x - mean) / np.sqrt(squares / n + eps) * weight + bias


def eps_beside_n(x, weight, eps, bias=0):
    c = x - x.mean(**ROW)
    return c / np.sqrt((c * c).sum(**ROW) / F32(x.shape[1] + eps)) * weight + bias


def weight_only_with_bias(x, weight, eps, bias=None):
    return layernorm(x, 1 if bias is None else weight, bias, eps=eps)


def late_subtraction(logits, labels):
    peak = logits.max(axis=1)
    total = peak + np.log(np.exp(logits - peak[:, None]).sum(axis=1))
    return total - logits[np.arange(len(labels)), labels]


def rmsnorm(x, weight, eps, rstd=lambda r: r):
    return x * rstd(1 / np.sqrt((x * x).mean(**ROW) + F32(eps))) * weight


def by_blocks(x, peak=lambda block, whole: whole.max(**ROW), size=256):
    blocks = np.split(x, range(size, x.shape[1], size), axis=1)
    return [np.exp(block - peak(block, x)) for block in blocks]


def softmax_in_blocks(x):
    return np.hstack(
        [terms / terms.sum(**ROW) for terms in by_blocks(x, lambda b, _: b.max(**ROW))]
    )


def last_tile_without_peak(x):
    terms, last = np.exp(x - x.max(**ROW)), (x.shape[1] - 1) // 32 * 32
    return terms / (terms[:, :last].sum(**ROW) + np.exp(x[:, last:]).sum(**ROW))


def peak_of_each_lane(x):
    lanes = np.pad(x, ((0, 0), (0, -x.shape[1] % 32)), constant_values=-np.inf)
    lanes = lanes.reshape(len(x), -1, 32)
    total = np.nansum(np.exp(lanes - lanes.max(axis=1, keepdims=True)), axis=(1, 2))
    return np.exp(x - x.max(**ROW)) / total[:, None]


def turned(q, k, cos, sin):
    cos, sin = (table[..., None, :].astype(F32) for table in (cos, sin))

    def turn(x):
        a, b = np.split(x, 2, axis=-1)
        return x * cos + np.concatenate([-b, a], axis=-1) * sin

    return {"q_out": turn(q), "k_out": turn(k)}


def with_angles(angles):
    def kernel(q, k, positions, theta):
        each = angles(positions[..., None], np.arange(q.shape[-1] // 2), q.shape[-1], theta)
        each = each if each.shape[-1] == q.shape[-1] else np.concatenate([each, each], axis=-1)
        return turned(q, k, np.cos(each), np.sin(each))

    return kernel


def sine_at_padded_offset(q, k, cos, sin):
    half = q.shape[-1] // 2
    late = np.pad(sin[:, :half], ((0, 0), (0, 2 * half)))[
        :, (1 << (half - 1).bit_length()) - half :
    ]
    return turned(q, k, np.tile(cos[:, :half], 2), np.tile(late[:, :half], 2))


def called(function, given):
    return function(**{name: given[name] for name in signature(function).parameters})


def bundled(function, **changes):
    """The bundled kernel on changed arguments. Each change takes those that it names."""

    def kernel(*, case, **_):
        given = {name: np.empty(one.shape, one.dtype) for name, one in case.outputs.items()}
        given |= case.signature.options | case.params
        given |= {name: array.copy() for name, array in case.inputs.items()}
        called(function, given | {name: called(one, given) for name, one in changes.items()})
        return {name: given[name] for name in case.outputs}

    return function.__name__, kernel


def by_kv_heads(a, q):
    """Query head h reads KV head h div Hk."""
    return a[:, (np.arange(q.shape[1]) // a.shape[1]).clip(0, a.shape[1] - 1)]


def one_token_stride(q, q_offsets):
    lengths = np.diff(q_offsets)
    return q.take(np.arange(len(q)) + np.repeat(np.arange(len(lengths)) - q_offsets[:-1], lengths),
                  axis=0, mode="clip")  # fmt: skip


def first_of_each_tile(a, group):
    return a[np.arange(len(a)) // max(128 // group, 1) * max(128 // group, 1)]


# fmt: off
FAULTS = {
    "triton-lang/triton#9838 padding joins the variance": ("layernorm", padded_variance),
    "xlite-dev/LeetCUDA#309 eps is added to n": ("layernorm", eps_beside_n),
    "pytorch/pytorch#69208 no weight without a bias": ("layernorm", weight_only_with_bias),
    "vllm-project/vllm-xpu-kernels#573 row 0 of a stacked weight serves all":
        ("head_norm", lambda x, weight, eps: head_norm(x, weight[:1], eps=eps)),
    "ml-explore/mlx-lm#767 gate and up are swapped": ("swiglu", lambda gate, up: swiglu(up, gate)),
    "huggingface/transformers#11514 the two constants are swapped":
        ("gelu", lambda x: 0.5 * x * (1 + np.tanh(0.044715 * x * (1 + 0.7978846 * x * x)))),
    "tensorflow/tfjs#8224 the factor x is missing":
        ("gelu", lambda x: 0.5 * (1 + np.tanh(0.7978846 * (x + 0.044715 * x**3)))),
    "ml-explore/mlx#744 1.773 for 1.702": ("quick_gelu", lambda x: x / (1 + np.exp(-1.773 * x))),
    "ml-explore/mlx#4188 the peak is added back first": ("cross_entropy", late_subtraction),
    "keras-team/keras#17634 probabilities are clipped at 1e-7":
        ("cross_entropy", lambda **case: cross_entropy(**case).clip(None, -np.log(F32(1e-7)))),
    "ROCm/tritonBLAS#67 split tiles get no bias":
        ("linear", lambda x, w, bias: x @ w.T + bias * (x.shape[1] < 128)),
    "ROCm/rocm-libraries#6663 three tiles of K are accumulated five times":
        ("linear", lambda x, w, bias: x @ w.T + bias
            + (64 < x.shape[1] <= 96) * (x[:, 32:] @ w[:, 32:].T)),
    "NVIDIA/cutlass#3615 both halves of K use the first half's scales":
        ("block_linear", lambda x, w, scale: block_linear(
            x, w, scale[:, np.arange(scale.shape[1]) % -(-scale.shape[1] // 2)])),
    "guoqingbao/xinfer#467 half of each block is read":
        ("block_linear", lambda x, w, scale: block_linear(x * (np.arange(32) < 16), w, scale)),
    "nntrainer/nntrainer#4318 eps is at least 1e-4":
        ("rmsnorm", lambda x, weight, eps: rmsnorm(x, weight, max(eps, 1e-4))),
    "mosaicml/llm-foundry#372 x is divided by rsqrt":
        ("rmsnorm", lambda x, weight, eps: rmsnorm(x, weight, eps, np.reciprocal)),
    "amd/IRON#139 rsqrt is cast to bf16": ("rmsnorm", lambda x, weight, eps: rmsnorm(
        x, weight, eps, lambda r: r.astype("bfloat16").astype(F32))),
    "xlite-dev/LeetCUDA#392 each block normalises alone": ("softmax", softmax_in_blocks),
    "uTensor/uTensor#171 the sum runs over all rows":
        ("softmax", lambda x: (terms := np.exp(x - x.max(**ROW))) / terms.sum()),
    "tenstorrent/tt-metal#51278 the last tile keeps its peak": ("softmax", last_tile_without_peak),
    "KarhouTam/cuda-kernels#1 lanes' sums keep their own peaks": ("softmax", peak_of_each_lane),
    "xlite-dev/LeetCUDA#289 positions are divided by the frequency":
        ("rope", with_angles(lambda p, i, d, theta: p * theta ** (2 * i / d))),
    "stanford-cs336/assignment1-basics#22 the exponent is (2i + 1) / d":
        ("rope", with_angles(lambda p, i, d, theta: p * theta ** (-(2 * i + 1) / d))),
    "raiyanyahya/how-to-train-your-gpt#7 frequencies are interleaved, and pairs are not":
        ("rope", with_angles(lambda p, i, d, theta: p * theta ** (-2 * i.repeat(2) / d))),
    "mirage-project/mirage#398 positions are one too large":
        bundled(rope.rope, positions=lambda positions: positions + 1),
    "vllm-project/vllm-ascend#12723 sin starts at the padded half":
        ("rope_apply", sine_at_padded_offset),
    "sgl-project/sglang-jax#1282 scale only with renormalize":
        bundled(router.router, scale=lambda scale, renormalize: scale if renormalize else 1.0),
    "sgl-project/sglang#31449 scale only without renormalize":
        bundled(router.router, scale=lambda scale, renormalize: 1.0 if renormalize else scale),
    "vllm-project/vllm#45037 scale is applied twice":
        bundled(router.router, scale=lambda scale: scale**2),
    "MetaX-MACA/vLLM-metax#270 softmax for sigmoid at 128 experts": bundled(router.router,
        scoring=lambda scoring, logits: "softmax" if logits.shape[1] == 128 else scoring),
    "kekzl/imp#688 softcap is lost unless heads have 128 channels": bundled(
        attention.attention, softcap=lambda softcap, q: softcap if q.shape[2] == 128 else None),
    "zml/zml#763 the window is one too long":
        bundled(attention.attention, window=lambda window: window and window + 1),
    "PSAL-POSTECH/ONNXim#34 the head is divided by the number of KV heads": bundled(
        attention.attention, k=lambda k, q: by_kv_heads(k, q), v=lambda v, q: by_kv_heads(v, q)),
    "flashinfer-ai/flashinfer#3800 sequence b's queries start at token b":
        bundled(attention.attention, q=one_token_stride),
    "mlc-ai/mlc-llm#3426 scale is left at 1": bundled(attention.attention, scale=lambda: 1.0),
    "golang-design/accel#10 the page table is ignored": bundled(attention.paged_attention,
        page_table=lambda page_table, k_cache: np.indices(page_table.shape)[1] % len(k_cache)),
    "gittensor-ai-lab/sparkinfer#289 another sequence's row of the table is read": bundled(
        attention.paged_attention, page_table=lambda page_table: np.roll(page_table, -1, axis=0)),
    "ROCm/aiter#3498 the stride of a page is half of what it should be":
        bundled(attention.paged_attention, page_table=lambda page_table: page_table // 2),
    "flashinfer-ai/flashinfer#787 exp2 without log2(e) in the scale":
        bundled(attention.mla, scale=lambda scale: scale * np.log(2)),
    "AI-Hypercomputer/maxtext#3138 scale is applied twice":
        bundled(attention.mla, scale=lambda scale: scale**2),
    "sgl-project/sglang#35045 the parts' lse is in base 2":
        bundled(attention.merge_attention, part_lse=lambda part_lse: part_lse * F32(1.442695)),
    "RL-Align/RL-Kernel#81 temperature is applied twice":
        bundled(sampling.filter_logits, temperature=lambda temperature: temperature**2),
    "vllm-project/tpu-inference#1386 top_k 0 becomes 1":
        bundled(sampling.filter_logits, top_k=lambda top_k: np.maximum(top_k, 1)),
    "vllm-project/vllm#39705 a tile of 128 uses its first group's scales and zeros": bundled(
        gemm.int4_gemm, scales=lambda scales, group: first_of_each_tile(scales, group),
        qzeros=lambda qzeros, group: first_of_each_tile(qzeros, group)),
    "sgl-project/sglang#20819 the scales never advance along K": bundled(gemm.scaled_gemm,
        a_scale=lambda a_scale: a_scale[:, :1] + 0 * a_scale,
        b_scale=lambda b_scale: b_scale[:, :1] + 0 * b_scale),
    "1bit-MONSTER/1bit-MONSTER#1273 the first 16 of x serve every tile of K":
        bundled(gemm.gemm, x=lambda x: x[:, np.arange(x.shape[1]) % 16]),
    "vllm-project/vllm#41935 limit is lost with quantized weights":
        bundled(moe.moe, limit=lambda limit, w1_scale: limit if w1_scale is None else None),
    "tile-ai/tilelang-ascend#926 bias is never added":
        bundled(recurrent.causal_conv1d, bias=lambda: None),
    "jianlin-cheng/DProQA#3 the sigmoid is applied twice":
        bundled(steps.sigmoid_gate, gate=lambda gate: 1 / (1 + np.exp(-gate.astype(F32)))),
    "VeriSilicon/TIM-VX#589 eps is always 0": bundled(steps.layer_norm, eps=lambda: 0.0),
    "deepspeedai/DeepSpeed#581 variance + eps is cast to f16":
        ("layernorm", centred(lambda v: np.sqrt(v.astype(np.float16).astype(F32)))),
    "131250208/TPlinker-joint-extraction#37 a square for the root":
        ("layernorm", centred(np.square)),
    "brainpy/BrainPy#580 the linear part has slope beta": ("softplus", lambda x, beta, threshold:
        np.where(x > threshold, x * beta, np.logaddexp(beta * x, 0) / beta)),
    "tenstorrent/tt-metal#55550 the two parameters are swapped":
        ("selu", lambda x, alpha, scale: selu(x, alpha=scale, scale=alpha)),
    # The describer has not changed since these were first run.
    "pegainfer-project/pegainfer#291 a full last page is followed by one more": bundled(
        attention.paged_attention, kv_lens=lambda kv_lens, page_table, k_cache: np.minimum(
            kv_lens + k_cache.shape[1] * ((kv_lens % k_cache.shape[1] == 0) & (kv_lens > 0)),
            page_table.shape[1] * k_cache.shape[1])),
    "AI-Hypercomputer/maxtext#1370 scores are divided by the scale":
        bundled(attention.mla, scale=lambda scale: 1 / scale),
    "NVIDIA/Megatron-LM#1429 the scale has YaRN's factor of another mscale":
        bundled(attention.mla, scale=lambda scale: scale * (1.3689 / 1.2608) ** 2),
    "flashinfer-ai/flashinfer#5340 top_k and min_p are another row's": bundled(
        sampling.filter_logits, top_k=lambda top_k: top_k[::-1], min_p=lambda min_p: min_p[::-1]),
    "kingoflolz/mesh-transformer-jax#164 top_k keeps one more":
        bundled(sampling.filter_logits, top_k=lambda top_k: top_k + (top_k > 0)),
    "mit-han-lab/llm-awq#324 8 is taken from the zero point twice": ("block_linear",
        lambda x, w, scale: block_linear(x, w - 8, scale)),
}
# fmt: on


@cache
def cases_of(op: str) -> VectorFile:
    if not (own := operations(HERE).get(op)):
        files = map(VectorFile, vector_files([Path(sys.argv[1])]))
        return next(one for one in files if op in one.signatures)
    cases = []
    for draft in own.drafts():
        if sum(prod(n or 1 for n in shape) for shape in draft.repeated.values()) <= 1 << 16:
            with suppress(Unbounded):
                cases += build_cases(own, draft, 0)
    return Held(load_catalog([HERE]).space(op), 0, cases)


def said(op: str, kernel: Any) -> str:
    vectors, wrong, passed = cases_of(op), {}, set()
    profile, code = vectors.signatures[op].profiles[0], kernel.__code__
    takes = code.co_varnames[: code.co_argcount]
    own = sorted((one for one in vectors.entries if one.op == op), key=lambda one: one.elements)
    most = max(1 << 16, own[len(own) // 2].elements)
    for case in (vectors.read(one) for one in own if one.elements <= most):
        floats = {n: a if a.dtype.kind == "i" else a.astype(F32) for n, a in case.inputs.items()}
        given = {"case": case} if code.co_kwonlyargcount else {**floats, **case.params}
        if profile in case.rules and (not takes or given.keys() <= set(takes)):
            result = kernel(**given)
            named = result if isinstance(result, dict) else dict.fromkeys(case.outputs, result)
            got = {name: named[name].astype(one.dtype) for name, one in case.outputs.items()}
            if case.judge(profile=profile, **got):
                passed.add(case.id)
            else:
                wrong[case.id] = {n: got[n][corner(case.outputs[n].tile)] for n in got}
    if not wrong:
        return "passes"
    listed = set(diagnose(vectors, profile, wrong, passed, [HERE]).values())
    names = Counter(load_catalog([HERE]).diagnose(vectors, profile, wrong, passed).values())
    parts = [f"{n}: {'(listed) ' * (one in listed)}{one}" for one, n in names.items() if one]
    return f"{len(wrong)} fail. {'; '.join(parts) or 'No description'}"


if __name__ == "__main__":
    with threadpool_limits(1), np.errstate(all="ignore"):
        for title, fault in FAULTS.items():
            if any(word in f"{title} {fault[0]}" for word in sys.argv[2:] or [""]):
                print(f"{title}\n    {said(*fault)}", flush=True)
