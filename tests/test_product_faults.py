"""Faults from public reports, each on one path: a range of sizes, a type and an option together.

A known mistake sees only a case's tile. These are kernels, and see its whole tensors.
"""

import inspect
import math
import re
from types import SimpleNamespace

import numpy as np
import pytest

from kernelgate.gen.build import build_case
from kernelgate.gen.registry import operations
from kernelgate.kernels.cpu import gemm, moe

FAULTS = {}


def fault(op, on_path):
    def add(function):
        FAULTS[function.__name__] = op, on_path, function

    return add


def path_of(draft):
    _, dtype, _, rest = draft.id.split("/")
    sizes = [int(size) for size in re.findall(r"\d+", rest.split("-")[0])]
    names = {"scaled_quant": "mk", "moe": "mkn"}.get(draft.id.split("/")[0], "mnk")
    shapes = draft.repeated
    routing = {"experts": shapes["w1"][0], "top_k": shapes["ids"][1]} if "ids" in shapes else {}
    named = {"format": None, "rule": None, **draft.params, **routing}
    return SimpleNamespace(dtype=dtype, has=shapes, **dict(zip(names, sizes, strict=True)), **named)


def run(case, **changes):
    kernel = getattr(moe if case.op == "moe" else gemm, case.op)
    outputs = {name: np.zeros(out.shape, out.dtype) for name, out in case.outputs.items()}
    given = {**case.inputs, **case.params, **outputs, **changes}
    kernel(**{n: v for n, v in given.items() if n in inspect.signature(kernel).parameters})
    return outputs


def where(mask, wrong, right):
    return {name: np.where(mask, wrong[name], right[name]) for name in right}


def tiles(p):
    return math.ceil(p.m / 128) * math.ceil(p.n / 128)


@fault("gemm", lambda p: p.dtype == "bf16" and "bias" in p.has and p.m > 256 and tiles(p) > 132)
def stream_k_tiles_lack_the_bias(case, p):  # tritonBLAS 67
    m, n = np.indices((p.m, p.n), sparse=True)
    is_streamed = m // 128 * math.ceil(p.n / 128) + n // 128 >= tiles(p) // 132 * 132
    return where(is_streamed, run(case, bias=None), run(case))


@fault("gemm", lambda p: p.dtype == "bf16" and "bias" in p.has and 1 < p.m <= 4 and p.n % 2)
def a_skinny_kernel_stores_a_column_past_the_last(case, p):  # vLLM 33762
    y = run(case)["y"]
    y[1:, 0] = case.inputs["bias"][0]
    return {"y": y}


@fault(
    "scaled_gemm",
    lambda p: (
        (p.dtype, p.granularity, p.out_dtype, p.m, p.k % 16) == ("e4m3", "tensor", "f16", 1, 0)
    ),
)
def a_skinny_kernel_has_no_bias(case, p):  # vLLM 24895
    return run(case, bias=None)


@fault(
    "scaled_gemm",
    lambda p: (p.dtype, p.granularity) == ("e4m3", "block") and 64 < p.m <= 256 and p.k >= 4096,
)
def each_slice_of_k_has_the_first_ones_scales(case, p):  # CUTLASS 3615
    blocks = np.arange(count := math.ceil(p.k / 128)) % math.ceil(count / 2)
    return run(case, **{name: case.inputs[name][:, blocks] for name in ("a_scale", "b_scale")})


@fault(
    "scaled_gemm",
    lambda p: (p.dtype, p.granularity, p.out_dtype) == ("e4m3", "row", "f16") and 1 < p.m <= 16,
)
def channel_scales_are_taken_for_blocks(case, p):  # vllm-xpu-kernels 440
    return run(case, b_scale=case.inputs["b_scale"][np.arange(p.n) // 128])


@fault(
    "fp4_gemm",
    lambda p: (p.dtype, p.format) == ("f16", "nvfp4") and 8 < p.m <= 64 and 16 < p.k <= 64,
)
def a_part_of_k_is_shorter_than_a_tile(case, p):  # MLX 3854
    return run(case, x=case.inputs["x"] * (1 + (np.arange(p.k) >= 16)).astype(np.float16))


@fault(
    "fp4_gemm",
    lambda p: (p.dtype, p.format) == ("bf16", "mxfp4") and p.m <= 16 and 128 < p.k < 256,
)
def a_ragged_k_is_masked_by_its_bytes(case, p):  # AITER 4181
    x = case.inputs["x"].copy()
    x[:, p.k // 2 :] = 0
    return run(case, x=x)


@fault(
    "fp4_gemm",
    lambda p: (p.dtype, p.format) == ("bf16", "mxfp4") and p.m <= 128 and 256 < p.k <= 512,
)
def more_parts_are_summed_than_ran(case, p):  # AITER 3766
    return {"y": (y := run(case)["y"]) + y[::-1, ::-1]}


@fault(
    "int4_gemm",
    lambda p: (
        (p.dtype, p.packing, p.n % 128) == ("f16", "awq", 64)
        and p.m <= 256
        and "g_idx" not in p.has
    ),
)
def the_narrow_tile_has_the_wide_ones_zeros(case, p):  # vLLM 13227
    return run(case, qzeros=case.inputs["qzeros"][:, np.arange(p.n // 8) & ~4])


@fault(
    "int4_gemm",
    lambda p: (p.dtype, p.packing) == ("f16", "awq") and 128 < p.group < p.k and p.m > 16,
)
def every_group_is_taken_for_128(case, p):  # llm-awq 21
    return run(case, g_idx=np.arange(p.k) // 128 % (p.k // p.group))


def is_fp8(p):
    return "w1_scale" in p.has and not p.format


@fault("moe", lambda p: (p.dtype, p.format) == ("bf16", "mxfp4") and p.m > 16 and p.k > 128)
def the_grid_strides_128_over_tiles_of_64(case, p):  # Atlas 474
    y = run(case)["y"]
    y[:, 64 * math.ceil(p.k / 128) :] = 0
    return {"y": y}


@fault("moe", lambda p: p.dtype == "f16" and p.m > 1 << 16 and p.top_k > 1)
def the_last_chunks_cache_has_a_row_for_each_token(case, p):  # SGLang 3679
    ids = case.inputs["ids"].copy()
    ids[1 << 16 :].reshape(-1)[p.m % (1 << 16) :] = -1
    return run(case, ids=ids)


def ranks(ids):
    """How many pairs before each have its expert."""
    order = np.argsort(ids, axis=None, kind="stable")
    found = np.empty(ids.size, int)
    found[order] = np.arange(ids.size) - np.searchsorted(ids.ravel()[order], ids.ravel()[order])
    return found.reshape(ids.shape)


@fault("moe", lambda p: (p.dtype, p.format) == ("bf16", "mxfp4") and p.m > 1)
def an_experts_list_has_room_for_each_token_once(case, p):  # llama.cpp 26310
    return run(case, ids=np.where(ranks(case.inputs["ids"]) < p.m, case.inputs["ids"], -1))


@fault("moe", lambda p: p.dtype == "f16" and is_fp8(p) and 1 < p.m <= 16)
def a_token_gives_one_row_to_an_expert(case, p):  # llama.cpp 27015
    ids = case.inputs["ids"]
    return run(case, ids=np.where(np.tril(ids[:, :, None] == ids[:, None], -1).any(2), -1, ids))


@fault("moe", lambda p: p.dtype == "bf16" and is_fp8(p) and p.m > 1024)
def minus_one_is_an_index(case, p):  # vLLM 57787
    return run(case, ids=case.inputs["ids"] % p.experts)


@fault("moe", lambda p: (p.dtype, p.format) == ("bf16", "mxfp4") and p.m <= 4 and p.k < 192)
def three_buffers_fetch_past_a_short_k(case, p):  # TokenSpeed 605
    return run(case, x=np.roll(case.inputs["x"], 32, axis=1))


@fault("moe", lambda p: (p.dtype, p.experts, p.top_k) == ("f16", 128, 8) and p.m > 256)
def one_template_renormalises(case, p):  # vLLM-metax 270
    return run(case, weights=case.inputs["weights"] / case.inputs["weights"].sum(1, keepdims=True))


@fault(
    "scaled_quant",
    lambda p: (p.dtype, p.format, p.rule, p.group) == ("bf16", "e4m3", "ceil", 64) and p.m > 128,
)
def the_top_binade_counts_as_overflow(case, p):  # SGLang 37140
    outputs = run(case)
    a = outputs["a"].astype(np.float32)
    return outputs | {"a": np.where(abs(a) >= 256, np.sign(a) * 448, a).astype(gemm.E4M3)}


@fault(
    "scaled_quant", lambda p: (p.dtype, p.format, p.rule) == ("f16", "mxfp4", None) and p.m > 128
)
def the_exponent_is_that_of_a_sixth_of_the_peak(case, p):  # vLLM 43557
    peak = abs(case.inputs["x"].astype(np.float32)).reshape(p.m, -1, 32).max(axis=2)
    return run(case) | {"scale": ((peak / 6).view(np.int32) >> 23).astype(np.uint8)}


@fault(
    "scaled_quant",
    lambda p: (
        (p.dtype, p.format, p.rule) == ("bf16", "e4m3", None) and p.group > 8192 and p.group % 8192
    ),
)
def a_partial_tile_misses_the_peak(case, p):  # Primus-Turbo 306
    peak = abs(case.inputs["x"][:, : p.k & -8192].astype(np.float32)).max(axis=1, keepdims=True)
    return run(case) | {"scale": peak / 448}


@pytest.mark.parametrize("name", FAULTS)
def test_the_default_cases_catch_it(name):
    op, on_path, kernel = FAULTS[name]
    operation = operations()[op]
    drafts = [draft for draft in operation.drafts() if on_path(path_of(draft))]
    drafts.sort(
        key=lambda d: sum(math.prod(n or 1 for n in shape) for shape in d.repeated.values())
    )
    for draft in drafts:
        case = build_case(operation, draft, 0)
        outputs = kernel(case, path_of(draft))
        if not any(case.judge(profile=profile, **outputs) for profile in case.profiles):
            assert case.judge(**run(case))
            return
    pytest.fail(f"it passes all {len(drafts)} cases on its path in some profile")
