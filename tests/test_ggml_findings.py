"""Each of ggml's findings in docs/findings.md, on a small input and without the gate.

A test fails when ggml has been mended: then the finding leaves the page.
"""

import subprocess
import sys

import numpy as np
import pytest

from kernelgate import GateError
from kernelgate.kernels.engines.ggml import library
from kernelgate.kernels.engines.ggml.graph import Stored, compute, op

SLOW = pytest.mark.slow
GPU = [pytest.mark.gpu, SLOW]


def ggml_on(name):
    try:
        return library.choose(name)
    except GateError as error:
        pytest.skip(str(error))


def values_of(node):
    return compute(node)[0].tolist()


def abort_message(name, code):
    """Of a process that runs `code` with this file's names."""
    ggml_on(name)
    start = f"from runpy import run_path; globals().update(run_path({__file__!r}))"
    quiet = "import os; os.environ['GGML_NO_BACKTRACE'] = '1'"
    program = f"{start}; {quiet}; ggml_on({name!r}); {code}"
    ran = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert ran.returncode < 0
    return ran.stderr


def flash_attn_ext(k, v, mask, softcap=0.0):
    """One query of ones, in 16 heads."""
    q, halves = np.ones((16, 1, k.shape[1])), [Stored(x.astype(np.float16)) for x in (k, v, mask)]
    out = op("flash_attn_ext", q, *halves, 1.0, 0.0, softcap)
    return compute(out.summed_in_float32("ggml_flash_attn_ext_set_prec"))[0]


def routed(logits, bias, k):
    """The ids of a graph that Vulkan and CUDA fuse into topk_moe."""
    (tokens, experts), scores = logits.shape, op("sigmoid", logits)
    ids = op("argsort_top_k", op("add", scores, bias), k)
    chosen = op("get_rows", op("reshape_3d", scores, 1, experts, tokens), ids)
    chosen = op("reshape_2d", chosen, k, tokens)
    weights = op("div", chosen, op("clamp", op("sum_rows", chosen), 2.0**-14, np.inf))
    return compute(op("scale", op("reshape_3d", weights, 1, k, tokens), 2.0), op("cont", ids))[
        1
    ].tolist()


def by_one_expert(name, *operands):
    return values_of(op(name, *operands, np.zeros((65536, 1), np.int32)))


def quantized(qtype, x, nbytes):
    blocks = np.full(nbytes, 0xAA, np.uint8)
    ggml_on("cpu").call(f"quantize_row_{qtype}", x.astype(np.float32), blocks, x.size)
    return blocks


@pytest.mark.parametrize("name", ["geglu_split", "gelu"])
def test_gelu_is_looked_up_by_its_input_in_f16(name):
    ggml_on("cpu")
    x = np.array([1, 1 + 2**-12])
    inputs = (x,) if name == "gelu" else (x, np.ones(2))
    assert values_of(op(name, *inputs)) == [np.float16(0.841192)] * 2


def test_the_sum_of_a_q8_1_block_overflows():
    w = Stored(quantized("q4_1", np.ones(32), 20), "q4_1")
    assert values_of(op("mul_mat", w, np.full(32, 1024.0))) == [32768]
    assert values_of(op("mul_mat", w, np.full(32, 2048.0))) == [np.inf]


def test_a_q8_k_block_of_zeros_keeps_stale_sums():
    assert (quantized("q8_K", np.zeros(256), 292)[260:] == 0xAA).all()


@pytest.mark.parametrize(
    ("scale", "stored", "nearest"), [(256, 0x7E, 0x78), (7.9 * 2**-9, 0x07, 0x08)]
)
def test_nvfp4_scales_miss_the_nearest_e4m3(scale, stored, nearest):
    assert quantized("nvfp4", np.full(64, 6 * scale), 36)[0] == stored != nearest


@pytest.mark.parametrize(
    ("name", "is_right"), [("cpu", True), ("vulkan", False), pytest.param("cuda", False, marks=GPU)]
)
def test_a_gpus_variance_cancels(name, is_right):
    ggml_on(name)
    y = values_of(op("norm", np.array([4096.0, 4097.0]), 1e-5))
    assert np.allclose(y, [-1, 1], atol=0.1) == is_right


@pytest.mark.parametrize(
    ("name", "distinct"), [("cpu", 2), ("vulkan", 1), pytest.param("cuda", 1, marks=GPU)]
)
def test_the_fused_router_repeats_an_id_when_the_rest_are_excluded(name, distinct):
    ggml_on(name)
    assert len(set(routed(np.zeros((1, 8)), np.array([0, *[-np.inf] * 7]), 2))) == distinct


@SLOW
@pytest.mark.parametrize(("rows", "is_right"), [(8, True), (9, False)])
def test_vulkans_tiles_overflow_on_a_float32_operand(rows, is_right):
    ggml_on("vulkan")
    y = op("mul_mat", np.eye(1, 32), np.full((rows, 32), 65536.0))
    assert (set(values_of(y.summed_in_float32("ggml_mul_mat_set_prec"))) == {65536}) == is_right


@SLOW
@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("compute(op('rms_norm', np.ones((65536, 8)), 1e-5))", "WorkGroupCount"),
        ("routed(np.ones((262141, 8)), np.ones(8), 2)", "WorkGroupCount"),
        ("by_one_expert('add_id', np.ones((65536, 1, 8)), np.ones((1, 8)))", "WorkGroupCount"),
        (
            "by_one_expert('mul_mat_id', Stored(np.ones((1, 64, 64), 'bfloat16')), "
            "np.ones((65536, 1, 64)))",
            "too large",
        ),
    ],
)
def test_vulkan_aborts_past_a_limit_of_the_device(code, words):
    if "llvmpipe" not in ggml_on("vulkan").description:
        pytest.skip("another device has other limits")
    assert words in abort_message("vulkan", code)


@SLOW
@pytest.mark.gpu
def test_cudas_tanh_is_within_the_profile_fast():
    """No finding, but the measure behind that profile: every float32 from 2^-12 to 16."""
    ggml_on("cuda")
    for exponent in range(-12, 4):
        x = np.ldexp(np.linspace(1, 2, 1 << 23, endpoint=False, dtype=np.float32), exponent)
        assert np.abs(compute(op("tanh", x))[0] / np.tanh(x) - 1).max() < 2**-16


@pytest.mark.parametrize(("name", "want"), [("cpu", 132.375), pytest.param("cuda", 132, marks=GPU)])
def test_cuda_divides_a_blocks_sum_as_an_integer(name, want):
    """The weights are 5.375, 1, 1 and so on."""
    ggml_on(name)
    block, x = np.zeros(66, np.uint8), np.zeros(256)
    block[:3], x[:2] = (*np.array([1], np.float16).view(np.uint8), 1), (1, 127)
    assert values_of(op("mul_mat", Stored(block, "iq2_xxs"), x)) == [want]


@pytest.mark.parametrize(("name", "want"), [("cpu", 0), pytest.param("cuda", np.nan, marks=GPU)])
def test_cuda_gives_nan_for_a_row_without_keys(name, want):
    ggml_on(name)
    ones = np.ones((256, 128))
    np.testing.assert_equal(flash_attn_ext(ones, ones, np.full((1, 256), -np.inf)), want)


@pytest.mark.parametrize(("name", "want"), [("cpu", 1), pytest.param("cuda", 0, marks=GPU)])
def test_cuda_reads_k_for_v_at_576_channels(name, want):
    ggml_on(name)
    out = flash_attn_ext(np.zeros((256, 576)), np.ones((256, 512)), np.zeros((1, 256)))
    np.testing.assert_equal(out, want)


@SLOW
@pytest.mark.gpu
def test_cuda_aborts_for_a_softcap_at_64_channels():
    code = "flash_attn_ext(np.ones((256, 64)), np.ones((256, 64)), np.zeros((1, 256)), 30.0)"
    assert "CUDA error" in abort_message("cuda", code)


@SLOW
@pytest.mark.gpu
@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("by_one_expert('add_id', np.ones((65536, 1, 8)), np.ones((1, 8)))", "invalid argument"),
        (
            "x, gate = np.ones((1, 1, 1, 256)), np.ones((1, 1, 1, 1)); "
            "compute(op('gated_delta_net', x, x, x, gate, gate, np.ones((1, 1, 256, 256)), 1))",
            "gated_delta_net.cu",
        ),
    ],
)
def test_cuda_aborts_on_a_graph_that_it_says_it_supports(code, words):
    assert words in abort_message("cuda", code)
