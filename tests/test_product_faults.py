"""Faults of the products and of layers of experts, each on one path.

Those that name a project are modelled on its report of that number.
"""

import math

import numpy as np
import pytest
from one_path import Faults, run, where

from kernelgate.dtypes import BF16, F16, F32
from kernelgate.kernels.cpu import gemm, matvec, moe

fault = Faults()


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


def with_zeros(values, kept):
    return np.where(kept, values, np.zeros_like(values))


def flushed(values):
    return with_zeros(values, abs(values) >= 2**-14)


def in_16_bits(x, weight, dtype, splits=1):
    """Tiles of 32 terms go to the splits in turn, and each split's accumulator has this type."""
    x, sums = x.astype(F32), np.zeros((splits, len(x), weight.shape[1]), F32)
    for k in range(0, len(weight), 16):
        own = sums[k // 32 % splits]
        own[:] = (own + x[:, k : k + 16] @ weight[k : k + 16]).astype(dtype)
    return sums.sum(axis=0)


def int4_weights(case, p):
    given = case.inputs
    codes = gemm._nibbles(given["qweight"], p.packing, int(p.packing == "awq"))
    zeros = gemm._nibbles(given["qzeros"], p.packing, 1) + (p.packing == "gptq")
    groups = given.get("g_idx", np.arange(p.k) // p.group)
    return (codes - zeros[groups]) * given["scales"].astype(F32)[groups]


@fault("gemm", lambda p: p.dtype == "bf16" and 256 < p.m <= 1024)
def a_middle_kernel_takes_x_through_f16(case, p):
    return run(case, x=case.inputs["x"].astype(F16))


@fault("gemm", lambda p: p.dtype == "f32" and 512 < p.m <= 1024, admitted_by="tf32")
def a_middle_kernel_uses_tf32(case, p):
    return run(case, w=(case.inputs["w"].view("i4") & -8192).view(F32))


@fault("gemm", lambda p: p.dtype == "f16" and "bias" in p.has and 4 < p.m <= 16 and p.k >= 4096)
def each_split_adds_the_bias(case, p):
    return run(case, bias=2 * case.inputs["bias"])


@fault("gemm", lambda p: p.dtype == "bf16" and p.m <= 16 and p.k > 4096 and p.k % 8)
def a_split_k_drops_an_odd_tail(case, p):
    return run(case, x=with_zeros(case.inputs["x"], np.arange(p.k) < p.k & -8))


@fault("gemm", lambda p: p.dtype == "f16" and p.m > 1024 and p.k > 4096)
def a_long_pipelines_phase_wraps(case, p):
    return run(case, x=case.inputs["x"][:, np.arange(p.k) % 4096])


@fault("gemm", lambda p: p.dtype == "bf16" and p.m > 1024 and p.n > 1024 and p.m % 1024)
def the_last_group_of_swizzled_tiles_is_taken_for_whole(case, p):  # applied-ai 25
    y = run(case)["y"]
    y[p.m & -1024 :, 1024:] = 0
    return {"y": y}


@fault("scaled_gemm", lambda p: (p.dtype, p.granularity) == ("e4m3", "block") and 16 < p.m <= 64)
def tiles_of_64_never_advance_the_scales(case, p):  # SGLang 20819
    return run(case, b_scale=case.inputs["b_scale"][:, np.zeros(-(-p.k // 128), int)])


@fault("scaled_gemm", lambda p: (p.dtype, p.granularity) == ("i8", "row") and p.m == p.n > 1)
def a_square_result_takes_token_scales_for_channels(case, p):  # vLLM 12696
    return run(case, a_scale=case.inputs["b_scale"], b_scale=case.inputs["a_scale"])


@fault(
    "scaled_gemm",
    lambda p: (p.dtype, p.granularity) == ("e4m3", "block") and p.m > 512 and p.k > 4096,
)
def shared_memory_holds_32_scales(case, p):
    return run(case, b_scale=case.inputs["b_scale"][:, np.arange(-(-p.k // 128)) % 32])


@fault(
    "scaled_gemm",
    lambda p: (p.dtype, p.granularity, p.out_dtype) == ("i8", "row", "f16") and 256 < p.m <= 512,
)
def a_middle_epilogue_narrows_before_it_scales(case, p):
    a, b, a_scale, b_scale = (case.inputs[n].astype(F32) for n in ("a", "b", "a_scale", "b_scale"))
    total = (a @ b.T).astype(F16) * a_scale * b_scale.T
    return {"y": (total + case.inputs.get("bias", 0)).astype(F16)}


@fault(
    "scaled_gemm",
    lambda p: (
        (p.dtype, p.granularity, p.out_dtype) == ("e4m3", "row", "bf16")
        and "bias" in p.has
        and p.m <= 16
        and p.n > 8192
    ),
)
def swapped_operands_index_the_bias_by_token(case, p):
    y = run(case, bias=None)["y"].astype(F32) + case.inputs["bias"][: p.m, None]
    return {"y": y.astype(BF16)}


@fault("scaled_gemm", lambda p: (p.dtype, p.granularity) == ("e4m3", "block") and p.m == 1)
def scales_are_packed_as_bare_exponents(case, p):  # SGLang 25733
    return run(case, a_scale=(case.inputs["a_scale"].view("i4") & -(1 << 23)).view(F32))


@fault(
    "int4_gemm",
    lambda p: (p.dtype, p.packing) == ("f16", "awq") and "g_idx" not in p.has and p.m < 256,
)
def eight_splits_each_have_an_f16_accumulator(case, p):  # vLLM's awq_gemm_triton
    weight = int4_weights(case, p).astype(F16).astype(F32)
    return {"y": in_16_bits(case.inputs["x"], weight, F16, 8).astype(F16)}


@fault("int4_gemm", lambda p: (p.dtype, p.packing) == ("f16", "gptq") and 256 < p.m <= 1024)
def a_middle_kernel_flushes_subnormal_scales(case, p):
    return run(case, scales=flushed(case.inputs["scales"]))


@fault(
    "int4_gemm",
    lambda p: (
        (p.dtype, p.packing, p.group) == ("f16", "gptq", 32)
        and "g_idx" in p.has
        and p.m <= 16
        and p.k > 1024
    ),
)
def act_order_caches_32_groups(case, p):
    return run(case, g_idx=case.inputs["g_idx"] % 32)


@fault("int4_gemm", lambda p: p.dtype == "bf16" and p.group == 64 and 16 < p.m <= 64 and p.k > 2048)
def a_split_starts_at_a_group_of_128(case, p):
    k = np.arange(p.k)
    return run(case, g_idx=case.inputs.get("g_idx", k // 64)[np.where(k < 2048, k, k - 1024)])


@fault("int4_gemm", lambda p: p.packing == "awq" and p.group == p.k > 128 and 4 < p.m <= 16)
def one_group_has_the_permutation_of_many(case, p):  # vLLM 50196
    return run(case, scales=case.inputs["scales"][:, np.arange(p.n) ^ 1])


@fault("int4_gemm", lambda p: p.dtype == "f16" and p.group == 128 and p.m == 1 and p.k % 1024 > 0
       and p.k > 1024 and p.packing == "awq")  # fmt: skip
def a_row_of_zeros_is_padded_to_8_groups(case, p):
    return run(case, x=with_zeros(case.inputs["x"], np.arange(p.k) < p.k & -1024))


@fault("fp4_gemm", lambda p: (p.dtype, p.format) == ("bf16", "nvfp4") and 256 < p.m <= 1024)
def a_middle_kernel_loses_subnormal_block_scales(case, p):  # vLLM 34577
    return run(case, w_scale=with_zeros(case.inputs["w_scale"], case.inputs["w_scale"] > 7))


@fault(
    "fp4_gemm",
    lambda p: (p.dtype, p.format) == ("e2m1", "nvfp4") and p.m > 128 and p.m % 128 and p.k % 64,
)
def swizzled_scales_are_padded_along_one_axis(case, p):  # TransformerEngine 3048
    scales = case.inputs["x_scale"].copy()
    scales[p.m & -128 :, -1] = 0
    return run(case, x_scale=scales)


@fault(
    "fp4_gemm", lambda p: p.dtype == "f16" and "alpha" in p.has and 32 < p.m <= 64 and p.k >= 4096
)
def the_reduction_of_a_split_has_no_alpha(case, p):
    return run(case, alpha=None)


@fault(
    "scaled_quant", lambda p: (p.dtype, p.format, p.rule) == ("f16", "e4m3", "ceil") and p.m > 64
)
def the_multiplier_overflows_f16(case, p):  # SGLang 33533
    outputs = run(case)
    factors = np.repeat((1 / outputs["scale"].clip(1e-12)).astype(F16), p.group, axis=1)
    return outputs | {"a": (case.inputs["x"] * factors).clip(-448, 448).astype(gemm.E4M3)}


@fault(
    "scaled_quant",
    lambda p: (
        (p.dtype, p.format, p.rule, p.group) == ("bf16", "e4m3", "ceil", 128)
        and p.m > 16
        and p.k % 512
    ),
)
def exponents_are_stored_four_at_a_time(case, p):
    outputs = run(case)
    outputs["scale"][:, p.k // 512 * 4 :] = 1
    return outputs


@fault(
    "scaled_quant",
    lambda p: (p.dtype, p.format) == ("bf16", "int8") and p.m > 256 and p.group > 4096,
)
def a_narrow_block_sees_4096_values(case, p):
    return run(case) | {"scale": abs(case.inputs["x"][:, :4096].astype(F32)).max(1)[:, None] / 127}


@fault(
    "scaled_quant", lambda p: (p.dtype, p.format) == ("f16", "nvfp4") and p.m > 128 and p.k > 8192
)
def a_block_makes_one_pass_over_its_row(case, p):
    return run(case, x=with_zeros(case.inputs["x"], np.arange(p.k) < 8192))


@fault(
    "glu", lambda p: (p.dtype, p.kind) == ("bf16", "silu") and p.limit and p.m > 128 and p.n > 8192
)
def the_wide_vector_kernel_has_no_limit(case, p):
    return run(case, limit=None)


@fault(
    "glu", lambda p: (p.dtype, p.kind) == ("f16", "gelu_tanh") and 1 < p.m <= 16 and p.n % 8 == 0
)
def tanh_is_a_quotient_of_exponentials(case, p):
    return where(case.inputs["gate"] > 10.1, {"y": F16.type(np.nan)}, run(case))


@fault("glu", lambda p: (p.dtype, p.kind) == ("f16", "silu") and p.m > 32 and p.n % 8 == 4)
def pairs_of_vectors_leave_half_of_one(case, p):
    return {"y": with_zeros(run(case)["y"], np.arange(p.n) < p.n & -8)}


@fault(
    "moe",
    lambda p: (
        (p.dtype, p.format) == ("bf16", "mxfp4") and "b1" in p.has and p.m <= 16 and p.k >= 2048
    ),
)
def each_split_adds_b1(case, p):
    return run(case, b1=2 * case.inputs["b1"])


@fault("moe", lambda p: p.dtype == "bf16" and is_fp8(p) and p.m > 64 and p.k > 1024)
def eight_blocks_of_scales_are_fetched(case, p):
    return run(case, w1_scale=case.inputs["w1_scale"][..., np.arange(-(-p.k // 128)) % 8])


@fault("moe", lambda p: p.dtype == "f16" and is_fp8(p) and p.m <= 16 and p.n > 512)
def a_split_of_the_second_product_restarts_its_scales(case, p):
    return run(case, w2_scale=case.inputs["w2_scale"][..., np.arange(-(-p.n // 128)) % 4])


@fault("moe", lambda p: p.dtype == "bf16" and p.limit and p.m <= 16 and p.k >= 1024)
def the_reduction_of_a_split_has_no_limit(case, p):
    return run(case, limit=None)


@fault("moe", lambda p: p.dtype == "bf16" and is_fp8(p) and p.experts > 128 and p.m > 16)
def the_scales_expert_is_an_int8(case, p):
    return run(case, w2_scale=case.inputs["w2_scale"][np.arange(p.experts) % 128])


@fault("moe", lambda p: p.dtype == "bf16" and p.experts >= 256 and p.m <= 64)
def ids_are_bytes_in_which_minus_one_is_255(case, p):  # SGLang 12701
    return run(case, ids=np.where(case.inputs["ids"] < 0, 255, case.inputs["ids"]))


@fault("moe", lambda p: p.dtype == "bf16" and p.top_k == 1 and p.m > 16)
def one_choice_skips_the_sum_that_clears_y(case, p):
    return where(case.inputs["ids"] < 0, {"y": BF16.type(1)}, run(case))


@fault("moe", lambda p: p.dtype == "f16" and is_fp8(p) and 256 < p.m <= 1024)
def a_middle_bucket_has_no_b2(case, p):  # AITER 5049
    return run(case, b2=None)


@fault("moe", lambda p: p.dtype == "bf16" and p.top_k == 2 and 1 < p.m <= 256)
def the_kernel_for_two_choices_adds_them_once(case, p):
    ids = case.inputs["ids"].copy()
    ids[ids[:, 0] == ids[:, 1], 1] = -1
    return run(case, ids=ids)


@fault(
    "moe",
    lambda p: p.dtype == "f16" and "w1_scale" not in p.has and p.m <= 16,
    admitted_by="f16_sums",
)
def the_second_product_has_an_f16_accumulator(case, p):
    given, y = case.inputs, np.zeros((p.m, p.k), F32)
    for (t, j), e in np.ndenumerate(given["ids"]):
        both = given["w1"][e].astype(F32) @ given["x"][t] + (given["b1"][e] if "b1" in given else 0)
        settings = p.limit, case.params.get("alpha", 1), case.params.get("beta", 0)
        hidden = moe._gated(*np.split(both[None], 2, axis=1), "silu", *settings)
        down = in_16_bits(hidden, given["w2"][e].T.astype(F32), F16)[0]
        y[t] += (
            (e >= 0) * given["weights"][t, j] * (down + (given["b2"][e] if "b2" in given else 0))
        )
    return {"y": y.astype(F16)}


def on_weights(case, p, change):
    return run(case, w=change(matvec.decode_once(case.inputs["w"], qtype=p.qtype)["w"]), qtype=None)


def without_subnormal_d(case, size, at):
    blocks = case.inputs["w"].reshape(-1, size).copy()
    blocks[blocks[:, at + 1] & 0x7C == 0, at : at + 2] = 0
    return run(case, w=blocks.reshape(case.inputs["w"].shape))


@fault("matvec", lambda p: p.qtype == "q5_K" and p.m == 1)
def one_column_flushes_a_subnormal_d(case, p):
    return without_subnormal_d(case, 176, 0)


@fault("matvec", lambda p: p.qtype == "iq4_xs" and p.m > 8)
def a_tile_flushes_a_subnormal_d(case, p):
    return without_subnormal_d(case, 136, 0)


@fault("matvec", lambda p: p.qtype == "q5_1" and p.m > 8)
def a_tiles_sum_of_x_overflows_f16(case, p):
    sums = case.inputs["x"].reshape(p.m, -1, 32).sum(axis=2).astype(F16)
    return {"y": run(case)["y"] + 0 * sums.sum(axis=1, dtype=F32)[:, None]}


@fault("matvec", lambda p: p.qtype == "q3_K" and p.m == 1)
def one_columns_quantizer_divides_by_zero(case, p):
    peaks = abs(case.inputs["x"]).reshape(p.m, -1, 32).max(axis=2)
    return {"y": run(case)["y"] * (peaks / peaks).min(axis=1)[:, None]}


@fault("matvec", lambda p: p.qtype == "iq4_nl" and p.m == 1 and p.k > 256)
def one_column_takes_blocks_in_pairs(case, p):
    return run(case, x=with_zeros(case.inputs["x"], np.arange(p.k) < p.k & -64))


@fault("matvec", lambda p: p.qtype == "q2_K" and p.m > 8 and p.k > 4096)
def a_tiles_fixup_loses_a_long_rows_end(case, p):  # llama.cpp's stream-k
    return run(case, x=with_zeros(case.inputs["x"], np.arange(p.k) < p.k - 256))


@fault("matvec", lambda p: p.qtype == "iq1_s" and p.m == 1)
def one_column_has_a_short_grid(case, p):  # llama-cpp-torch 4
    blocks = case.inputs["w"].reshape(-1, 50).copy()
    blocks[:, 34::2] &= 0xFB
    return run(case, w=blocks.reshape(case.inputs["w"].shape))


@fault("matvec", lambda p: p.qtype == "iq3_s" and p.m in (5, 8))
def two_widths_take_another_kernel(case, p):  # llama.cpp 28111
    return on_weights(case, p, lambda w: w[:, np.arange(p.k) ^ 4])


@fault("matvec", lambda p: p.qtype == "q5_0" and p.m > 64)
def a_wide_batch_is_summed_in_f16(case, p):  # llama.cpp's cuBLAS path
    w = matvec.decode_once(case.inputs["w"], qtype=p.qtype)["w"]
    return {"y": in_16_bits(case.inputs["x"], w.T, F16)}


@pytest.mark.slow
@pytest.mark.parametrize("name", fault)
def test_the_default_cases_catch_it(name):
    fault.check(name)
