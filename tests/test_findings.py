"""Each finding of docs/findings.md, on a small input and without the gate.

A test fails when its engine has been mended: then the finding leaves the page.
"""

import subprocess
import sys
from contextlib import nullcontext
from importlib.util import find_spec
from textwrap import dedent

import pytest

pytestmark = pytest.mark.slow
GPU = pytest.mark.gpu


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def test_pytorch_gives_nan_for_no_keys_when_the_queries_sum_overflows(torch):
    if torch.__version__ < "2.13":
        pytest.skip("2.11 gives zeros")
    q, none = torch.ones(1, 1, 512, 128).half(), torch.empty(1, 1, 0, 128).half()
    attend = torch.nn.functional.scaled_dot_product_attention
    assert not attend(q[:, :, :511], none, none).any()
    assert attend(q, none, none).isnan().all()


@GPU
def test_cudnn_attends_to_hidden_keys_when_a_row_has_no_other(torch):
    from torch.nn.attention import SDPBackend, sdpa_kernel

    x = torch.ones(1, 1, 8, 64, dtype=torch.half, device="cuda")
    hidden = torch.zeros(8, 8, dtype=torch.bool, device="cuda")
    for backend, value in ("MATH", 0), ("EFFICIENT_ATTENTION", 0), ("CUDNN_ATTENTION", 1):
        with sdpa_kernel(getattr(SDPBackend, backend)):
            assert (
                torch.nn.functional.scaled_dot_product_attention(x, x, x, hidden) == value
            ).all()


@GPU
def test_pytorchs_ragged_decode_raises_for_an_empty_sequence(torch):
    q, k = (torch.ones(1, heads, 64, dtype=torch.half, device="cuda") for heads in (2, 1))
    offsets = torch.tensor([0, 1, 1], dtype=torch.int32, device="cuda")
    with pytest.raises(RuntimeError, match="is invalid for input of size"):
        torch.ops.aten._flash_attention_forward(q, k, k, offsets, offsets, 1, 1, 0, False, False)


@pytest.fixture
def cuda(torch):
    """Makes tensors on the GPU, for vLLM."""
    pytest.importorskip("vllm")
    with torch.device("cuda"):
        yield torch


def mla_decode(torch, q, cache, length):
    from vllm.v1.attention.ops.triton_decode_attention import decode_attention_fwd

    heads, table = q.shape[1], torch.zeros(1, 8, dtype=torch.int32)
    out, lse, parts = q.new_ones(1, heads, 512), torch.ones(1, heads), torch.ones(1, heads, 1, 513)
    lengths, values = table.new_tensor([length]), cache[..., :512]
    decode_attention_fwd(q, cache, values, out, lse, table, lengths, parts, 1, 1.0, 16, is_mla=True)
    return out, lse


@GPU
def test_vllms_mla_gives_nan_for_padding(cuda):
    out, _ = mla_decode(cuda, cuda.ones(1, 16, 576).half(), cuda.ones(1, 16, 1, 576).half(), 0)
    assert out.isnan().all()


@GPU
@pytest.mark.parametrize(("heads", "score"), [(16, 2049), (1, 2048)])
def test_vllms_mla_rounds_the_scores_of_one_head(cuda, heads, score):
    cache = cuda.zeros(1, 16, 1, 576).half()
    cache[..., 0], cache[..., 1] = 2048, 1
    _, lse = mla_decode(cuda, cuda.ones(1, heads, 576).half(), cache, 1)
    assert (lse == score).all()


@GPU
def test_vllms_split_attention_leaves_padding_unwritten(cuda):
    from vllm.v1.attention.ops.triton_unified_attention import unified_attention

    q, cache, out = (cuda.ones(*shape, 1, 64).half() for shape in ([1], [1, 16], [1]))
    table = cuda.zeros(1, 8, dtype=cuda.int32)
    batch = table.new_tensor([0, 1]), 1, table.new_tensor([0]), 0, 1.0, True, (-1, -1), table, 0
    split = 128, 16, cuda.ones(1, 1, 16, 64), cuda.ones(1, 1, 16), cuda.ones(1, 1, 16)
    unified_attention(q, cache, cache, out, *batch, None, None, None, *split)
    assert (out == 1).all()
    unified_attention(q, cache, cache, out, *batch, None, None, None)
    assert (out == 0).all()


@GPU
def test_flash_attention_3_reads_a_nan_past_the_length(cuda):
    from vllm.vllm_flash_attn import flash_attn_varlen_func

    q, cache = cuda.ones(2, 128, 576).half(), cuda.ones(1, 64, 1, 576).half()
    cache[0, 63] = cuda.nan
    table = cuda.zeros(1, 2, dtype=cuda.int32)
    out = flash_attn_varlen_func(
        q[..., 512:], cache[..., 512:], cache[..., :512], 2, table.new_tensor([0, 2]), 8,
        seqused_k=table.new_tensor([8]), q_v=q[..., :512], block_table=table, causal=True,
        fa_version=3,
    )  # fmt: skip
    assert out.isnan().any()


@GPU
def test_marlin_loses_a_subnormal_scale_beside_a_large_one(cuda):
    from vllm.model_executor.layers.quantization.utils import marlin_utils_fp4

    scales = cuda.tensor([[448, 2**-7, 2**-6, 448]], dtype=cuda.bfloat16)
    stored, _ = marlin_utils_fp4.nvfp4_marlin_process_scales(scales)
    assert stored.view(cuda.uint8).count_nonzero() == 3


@GPU
@pytest.mark.parametrize(("groups", "y"), [(2, 480), (1, float("inf"))])
def test_marlin_rounds_its_sum_to_f16_before_a_scale_for_all_of_k(cuda, groups, y):
    from vllm.model_executor.layers.quantization.utils import marlin_utils
    from vllm.scalar_type import scalar_types

    x, scales = cuda.full((1, 256), 32.0).half(), cuda.full((groups, 64), 2.0**-8).half()
    fifteens, zeros = cuda.full((16, 128), -1).int(), cuda.zeros(groups, 8).int()
    workspace = marlin_utils.marlin_make_workspace_new(x.device)
    weights = fifteens, scales, zeros, workspace, scalar_types.uint4
    assert (marlin_utils.apply_gptq_marlin_linear(x, *weights, 64, 256) == y).all()


@GPU
def test_vllms_scale_of_a_row_has_a_floor(cuda):
    from vllm._custom_ops import scaled_fp8_quant

    _, scale = scaled_fp8_quant(cuda.full((1, 128), 2.0**-12), use_per_token_if_dynamic=True)
    assert scale.item() == pytest.approx(8 * 2**-12 / 448)


@GPU
@pytest.mark.parametrize(("groups", "is_right"), [(8, True), (16, False)])
def test_vllms_router_ignores_the_groups_after_the_eighth(cuda, groups, is_right):
    from vllm._custom_ops import grouped_topk

    logits = (cuda.arange(256.0) / 256)[None]
    _, ids = grouped_topk(logits, groups, 4, 8, True, 1.0, cuda.zeros(256), 1)
    assert (sorted(ids[0].tolist()) == list(range(248, 256))) == is_right


def topk_softmax(torch, logits, k, bias=None):
    from vllm import _custom_ops

    weights, (ids, rows) = torch.empty(1, k), torch.empty(2, 1, k, dtype=torch.int32)
    _custom_ops.topk_softmax(weights, ids, rows, logits[None], True, bias)
    return ids[0].tolist()


@GPU
def test_vllms_topk_softmax_chooses_its_padding_for_a_masked_row(cuda):
    assert topk_softmax(cuda, cuda.full((60,), -cuda.inf), 2) == [60, 60]


@GPU
@pytest.mark.parametrize(
    ("experts", "bias", "is_right"), [(512, -2.0, True), (640, -0.5, True), (640, -2.0, False)]
)
def test_vllms_topk_softmax_of_many_experts_needs_keys_above_minus_1(cuda, experts, bias, is_right):
    ids = topk_softmax(cuda, cuda.arange(experts) / 64, 2, cuda.full([experts], bias))
    assert ids == ([experts - 1, experts - 2] if is_right else [0, 0])


def all_but_one_excluded(torch):
    return torch.tensor([0, *[-torch.inf] * 15])


@GPU
def test_vllms_routers_repeat_an_id_when_the_rest_are_excluded(cuda):
    from vllm._custom_ops import grouped_topk

    logits, bias = cuda.zeros(1, 16), all_but_one_excluded(cuda)
    assert topk_softmax(cuda, logits[0], 2, bias) == [0, 0]
    ids = grouped_topk(logits, 4, 2, 3, True, 1.0, bias, 1)[1]
    assert len(ids.unique()) < 3


@GPU
@pytest.mark.parametrize(("logit", "chosen"), [(1e30, 3), (float("inf"), 0)])
def test_vllms_grouped_topk_excludes_an_infinite_logit(cuda, logit, chosen):
    from vllm._custom_ops import grouped_topk

    logits = cuda.tensor([[0, 0, 0, logit]])
    assert grouped_topk(logits, 1, 1, 1, True, 1.0, cuda.zeros(4), 1)[1].item() == chosen


@GPU
def test_vllms_cast_to_fp8_clamps_a_nan(cuda):
    from vllm._custom_ops import scaled_fp8_quant

    assert scaled_fp8_quant(cuda.tensor([[cuda.nan]]), cuda.ones(1))[0].float().item() == 448


@GPU
def test_vllms_triton_awq_stalls_in_f16(cuda):
    from vllm.model_executor.layers.quantization.awq_triton import awq_gemm_triton

    x = cuda.full((1, 8192), 2.0**-6).half()
    x[0, 0] = 4096
    ones, zeros = (cuda.full((k, 8), n, dtype=cuda.int32) for k, n in ((8192, 0x11111111), (64, 0)))
    assert (awq_gemm_triton(x, ones, cuda.ones(64, 64).half(), zeros, 1) == 4096).all()  # not 4,224


@pytest.fixture
def flashinfer(torch):
    with torch.device("cuda"):
        yield pytest.importorskip("flashinfer")


@GPU
@pytest.mark.parametrize(("rotary_dim", "is_right"), [(8, True), (2, False), (62, False)])
def test_flashinfers_rope_turns_whole_vectors(torch, flashinfer, rotary_dim, is_right):
    q, position = torch.ones(1, 1, 64).half(), torch.tensor([100_000], dtype=torch.int32)
    turned, _ = flashinfer.apply_rope_pos_ids(q, q, position, rotary_dim, interleave=True)
    assert (turned[..., rotary_dim:] == 1).all() == is_right


def deepseek_ids(torch, logits, bias, groups, top_groups, k):
    from flashinfer.fused_moe import fused_topk_deepseek

    weights, ids = torch.empty(1, k), torch.empty(1, k, dtype=torch.int32)
    fused_topk_deepseek(logits[None], bias, groups, top_groups, k, 1.0, weights, ids)
    return sorted(ids[0].tolist())


@GPU
@pytest.mark.parametrize(("groups", "is_right"), [(8, True), (16, False)])
def test_flashinfers_router_ignores_the_groups_after_the_eighth(
    torch, flashinfer, groups, is_right
):
    ids = deepseek_ids(torch, torch.arange(256.0) / 256, torch.zeros(256), groups, 4, 8)
    assert (ids == list(range(248, 256))) == is_right


@GPU
@pytest.mark.parametrize(("top_groups", "is_right"), [(4, True), (6, False)])
def test_flashinfers_router_keeps_at_most_four_groups(torch, flashinfer, top_groups, is_right):
    logits = torch.zeros(8, 8)
    logits[:, 0] = 1 + torch.arange(8.0) / 8
    ids = deepseek_ids(torch, logits.flatten(), torch.zeros(64), 8, top_groups, top_groups)
    assert (ids == list(range(0, 64, 8))[-top_groups:]) == is_right


@GPU
def test_flashinfers_router_repeats_an_id_when_the_rest_are_excluded(torch, flashinfer):
    assert len(set(deepseek_ids(torch, torch.zeros(16), all_but_one_excluded(torch), 4, 2, 3))) < 3


@GPU
def test_flashinfers_min_p_draws_a_token_of_probability_0(torch, flashinfer):
    probs = torch.arange(4096.0).sin().exp()[None]
    probs[:, ::4] = 0
    rows = torch.zeros(1 << 22, dtype=torch.int32)
    ids = flashinfer.sampling.min_p_sampling_from_probs(
        probs / probs.sum(), 0.0, rows, seed=0, offset=0
    )
    assert (ids % 4 == 0).any()


def left_an_error(torch):
    """PyTorch's next launch reports the error of an earlier one that nobody asked about."""
    try:
        torch.ones(1)
    except RuntimeError as error:
        assert "invalid argument" in str(error)
        return True
    return False


@GPU
@pytest.mark.parametrize(("rows", "is_right"), [(65535, True), (65536, False)])
def test_flashinfers_top_p_has_a_row_of_its_grid_for_each_row(torch, flashinfer, rows, is_right):
    probs = torch.full((rows, 2048), 0.25 / 2047)
    probs[:, 0] = 0.75
    kept = flashinfer.sampling.top_p_renorm_probs(probs, 0.5)
    assert left_an_error(torch) != is_right
    assert (kept[0, 0].item() == pytest.approx(1)) == is_right


@GPU
@pytest.mark.parametrize(("n", "is_right"), [(24000, True), (24560, False), (24576, True)])
def test_flashinfers_layernorm_is_not_launched_just_under_48_kib(torch, flashinfer, n, is_right):
    y = flashinfer.norm.layernorm(torch.ones(1, n).bfloat16(), torch.ones(n), torch.full([n], 3.0))
    assert left_an_error(torch) != is_right
    assert (y == 3).all() == is_right


def raises_unless(is_right):
    return nullcontext() if is_right else pytest.raises(RuntimeError, match="invalid")


@GPU
@pytest.mark.parametrize(("n", "is_right"), [(58080, True), (58088, False)])
def test_flashinfers_fused_norm_needs_a_row_in_shared_memory(torch, flashinfer, n, is_right):
    x, residual, weight = torch.ones(3, 1, n).half()
    with raises_unless(is_right):
        flashinfer.norm.fused_add_rmsnorm(x, residual, weight[0])
    left_an_error(torch)


@GPU
@pytest.mark.parametrize(
    ("tokens", "heads", "is_right"), [(3, 64, True), (3, 128, False), (2, 128, True)]
)
def test_flashinfers_merge_has_all_heads_in_one_block(torch, flashinfer, tokens, heads, is_right):
    parts, lse = torch.ones(tokens, 2, heads, 128).half(), torch.ones(tokens, 2, heads)
    with raises_unless(is_right):
        flashinfer.merge_states(parts, lse)
    left_an_error(torch)


@GPU
@pytest.mark.parametrize(("heads", "is_right"), [(64, True), (72, False)])
def test_flashinfers_append_has_all_heads_in_one_block(torch, flashinfer, heads, is_right):
    k, cache = torch.ones(1, heads, 128).half(), torch.zeros(1, 2, 16, heads, 128).half()
    zero, offsets, one = (torch.tensor(x, dtype=torch.int32) for x in ([0], [0, 1], [1]))
    with raises_unless(is_right):
        flashinfer.append_paged_kv_cache(k, k, zero, zero, cache, zero, offsets, one)
    left_an_error(torch)


@GPU
def test_flashinfers_top_p_finds_a_row_by_a_32_bit_offset(flashinfer):
    """In a process of its own, since the device faults unless the stray address is mapped."""
    code = """
        import torch, flashinfer
        probs = torch.full((2**13 + 64, 2**18), 2.0**-18, device="cuda")
        for rows in 2**13 - 1, len(probs):
            kept = flashinfer.sampling.top_p_renorm_probs(probs[:rows], 0.5)
            print(kept[-1].sum().round().item())
    """
    ran = subprocess.run([sys.executable, "-c", dedent(code)], capture_output=True, text=True)
    first, *second = ran.stdout.split()
    assert first == "1.0" and second != ["1.0"], ran.stderr


@GPU
def test_flash_attns_ragged_decode_raises_for_an_empty_sequence(torch):
    flash_attn = pytest.importorskip("flash_attn")
    q, k = (torch.ones(1, heads, 128, dtype=torch.bfloat16, device="cuda") for heads in (2, 1))
    offsets = torch.tensor([0, 1, 1], dtype=torch.int32, device="cuda")
    with pytest.raises(RuntimeError, match="is invalid for input of size"):
        flash_attn.flash_attn_varlen_func(q, k, k, offsets, offsets, 1, 1)


def passes_in_triton(package, code, *binaries):
    """In a process of its own, since Triton reads TRITON_INTERPRET once. A GPU is used if any."""
    if not find_spec(package):
        pytest.skip(f"{package} is not installed")
    head = (
        "import os, torch\n"
        "if torch.cuda.is_available(): torch.set_default_device('cuda')\n"
        "else: os.environ['TRITON_INTERPRET'] = '1'\n"
        "from kernelgate.kernels.engines._interpreter import ready_interpreter\n"
        f"ready_interpreter(*{binaries})\n"
    )
    ran = subprocess.run([sys.executable, "-c", head + dedent(code)], capture_output=True)
    assert ran.returncode == 0, ran.stderr.decode()


def test_flash_attn_drops_a_supplied_residual_out():
    code = """
        from flash_attn.ops.triton.layer_norm import rms_norm_fn
        x, total = torch.ones(1, 8), torch.zeros(1, 8)
        _, returned = rms_norm_fn(x, x[0], None, x, prenorm=True, residual_out=total)
        assert (total == 0).all() and (returned == 1).all()
        assert (rms_norm_fn(x, x[0], None, x, prenorm=True)[1] == 2).all()
    """
    passes_in_triton("flash_attn", code, "flash_attn_2_cuda")


def test_ligers_softmax_is_nan_after_a_masked_block():
    code = """
        from liger_kernel.ops import LigerSoftmaxFunction
        x = torch.zeros(2, 65537)
        x[0, :65536] = x[1, :65535] = -torch.inf
        y = LigerSoftmaxFunction.apply(x)
        assert y[0].isnan().all() and y[1, -1] == 0.5
    """
    passes_in_triton("liger_kernel", code)


def test_flash_attn_finds_a_row_by_a_32_bit_offset():
    """The memory between the rows is never touched. Row 2 is read 2^32 elements too early."""
    code = """
        from flash_attn.ops.triton.layer_norm import rms_norm_fn
        memory = torch.empty(2**32 + 8, dtype=torch.half)
        x = memory.as_strided((3, 8), (2**30, 1), 2**31).fill_(1)
        memory[:8] = -1
        assert rms_norm_fn(x, x[0], None)[:, 0].tolist() == [1, 1, -1]
    """
    passes_in_triton("flash_attn", code, "flash_attn_2_cuda")


def test_flas_convolution_loses_the_sign_of_a_zero_in_its_state():
    code = """
        from fla.modules.causal_conv1d import causal_conv1d
        x, weight, state = -torch.zeros(1, 1, 8), torch.ones(8, 4), -torch.zeros(1, 8, 4)
        _, last = causal_conv1d(x, weight, initial_state=state, output_final_state=True)
        assert not last.signbit().all()
    """
    passes_in_triton("fla", code)
