"""RMSNorm and softmax: the references, their bounds, and what the gate makes of kernels."""

import math
from importlib.util import find_spec
from itertools import product

import numpy as np
import pytest
from conftest import cases
from hypothesis import given
from hypothesis import strategies as st

from kernelgate.dtypes import BF16, F16, F32, cast
from kernelgate.gen.audit.trials import findings, in_profile, outputs_of
from kernelgate.gen.build import build_case
from kernelgate.gen.define import popular
from kernelgate.gen.define.draws import Draws
from kernelgate.gen.define.operation import Draft
from kernelgate.gen.ops.rmsnorm import rmsnorm
from kernelgate.gen.ops.softmax import softmax
from kernelgate.gen.registry import operations

needs_torch = pytest.mark.skipif(
    not (find_spec("torch") and find_spec("transformers")), reason="needs torch and transformers"
)
types = st.sampled_from([F32, F16, BF16])
seeds = st.integers(0, 2**32)


def test_rmsnorm_of_a_row_worked_by_hand():
    x, residual, weight = (np.array(v, F32) for v in ([[1, -2]], [[2, -2]], [1, -0.5]))
    y, residual_out = rmsnorm(x, weight, residual, eps=3.5, weight_offset=1)
    assert residual_out.tolist() == [[3, -4]]
    assert y.tolist() == [[1.5, -0.5]]  # √((9 + 16) / 2 + 3.5) = 4


def test_softmax_of_a_row_worked_by_hand():
    y = softmax(np.array([[1001, -np.inf, 1000]]), scale=math.log(3))
    assert y.tolist() == [[pytest.approx(0.75), 0, pytest.approx(0.25)]]


def test_the_required_cases_exist():
    for name in "f32", "f16", "bf16":
        (norm,) = cases(f"rmsnorm/{name}/basic/4x32")
        assert norm.params == {"eps": 1e-5}
        (row,) = cases(f"softmax/{name}/basic/1x32")
        want = row.rules["f32"][0].want
        assert (want > 0).all() and want.sum() == pytest.approx(1)
    for op in "rmsnorm", "softmax":
        widths = {int(draft.id.rpartition("x")[2]) for draft in operations()[op].drafts()}
        assert widths >= {1, 769, 3584, 4096, 151936}


def assert_variants_pass(op, arguments):
    operation = operations()[op]
    inputs = {name: v for name, v in arguments.items() if name in operation.tensors}
    params = {name: v for name, v in arguments.items() if name not in inputs}
    case = build_case(operation, Draft(f"{op}/drawn", "", lambda _: inputs, params), 0)
    assert case.profiles == ["f32", "half"] and len(operation.variants) >= 6
    for profile in case.profiles:
        for variant in in_profile(operation.variants, profile):
            for finding in findings(case.rules[profile], outputs_of(variant, case, profile)):
                assert finding.passed, f"{variant.name}, in {profile}: {finding}"


@given(
    seeds, types, st.integers(1, 600), st.integers(-9, 4), st.booleans(), st.sampled_from([0, 1])
)
def test_correct_rmsnorms_pass_on_any_input(seed, dtype, n, exponent, fused, offset):
    draw = Draws(seed, "rmsnorm")
    tensors = {name: draw.normal(name, (3, n)) * 2.0**exponent for name in ("x", "residual")}
    tensors["weight"] = 1 - offset + draw.normal("weight", n) * 2.0 ** -(seed % 10)
    inputs = {k: cast(v, dtype) for k, v in tensors.items() if fused or k != "residual"}
    assert_variants_pass("rmsnorm", inputs | {"eps": 1e-5, "weight_offset": offset})


@given(seeds, types, st.integers(1, 600), st.integers(-6, 3), st.sampled_from([1, 0.09, 1.3]))
def test_correct_softmaxes_pass_on_any_input(seed, dtype, n, exponent, scale):
    draw = Draws(seed, "softmax")
    x = draw.normal("x", (3, n)) * 2.0**exponent + 20 * draw.normal("shift", (3, 1))
    x[1].sort()
    x[2, : n // 2] = -np.inf
    assert_variants_pass("softmax", {"x": cast(x, dtype), "scale": scale})


def test_a_factor_near_one_may_round_a_whole_row_one_way():
    x = cast(Draws(0, "near one").normal("x", (1, 8192)), BF16)
    eps = 1.0019**-2 * 4 - np.mean(x.astype(float) ** 2)
    assert_variants_pass("rmsnorm", {"x": x, "weight": np.full(8192, 2, BF16), "eps": eps})


@pytest.mark.parametrize("pattern", ["rmsnorm/f32/long-rows/2x131076", "softmax/f32/*/2x131076"])
def test_a_long_row_is_held_as_tightly_as_a_short_one(pattern):
    (case,) = cases(pattern)
    want = case.rules["f32"][0].want
    assert case.judge(y=cast(want, F32))
    assert not case.judge(y=cast(want * 1.00002, F32))


@pytest.mark.parametrize(
    ("op", "sizes"),
    [("rmsnorm", popular.WIDTHS), ("softmax", popular.WIDTHS + popular.VOCABULARIES)],
)
def test_every_popular_size_comes_in_every_type_and_rows_pass_powers_of_two(op, sizes):
    ids = [draft.id.split("/") for draft in operations()[op].drafts()]
    shapes = [(dtype, *map(int, shape.split("x"))) for _, dtype, *_, shape in ids]
    assert {(t, n) for t, _, n in shapes} >= set(product(["f32", "f16", "bf16"], sizes))
    assert {rows for _, rows, _ in shapes} >= set(popular.MANY_ROWS)


def test_a_vocabulary_that_repeats_a_tile_still_shows_a_lost_last_logit():
    (case,) = cases("softmax/bf16/vocabulary/1x128256")
    terms = np.exp(case.inputs["x"].astype(float))
    assert case.judge(y=cast(terms / terms.sum(), BF16))
    assert not case.judge(y=cast(terms / terms[:, :-1].sum(), BF16))


@pytest.mark.parametrize("block", [1024, 32768, 65536, 131072])
def test_an_online_softmax_that_starts_on_masked_logits_fails(block):
    for case in cases("softmax/*/leading-mask/2x151936"):
        x = case.inputs["x"].astype(float)
        y = softmax(x)
        assert case.judge(y=cast(y, case.outputs["y"].dtype))
        y[np.isinf(x[:, :block]).all(axis=1)] = np.nan
        assert not case.judge(y=cast(y, case.outputs["y"].dtype))


def test_mixed_types_are_skipped_by_a_kernel_that_does_not_name_them(gate, impl, vectors):
    mine = impl("""
        @kernelgate.kernel("rmsnorm")
        def rmsnorm(x, weight, *, eps):
            h = x.astype(np.float32)
            h = h / np.sqrt((h * h).mean(axis=1, keepdims=True) + eps)
            return (h * weight.astype(np.float32)).astype(x.dtype)
    """)
    path = vectors("rmsnorm/bf16/basic/*", "rmsnorm/bf16/weight-f32-out-*/2x24")
    assert gate("run", path, "--impl", mine).verdicts == ["pass", "skip", "skip", "skip"]
    assert set(gate("run", path, "--impl", "cpu").verdicts) == {"pass"}


def test_eps_outside_the_root_fails_where_rows_are_tiny(gate, impl, vectors):
    mine = impl("""
        @kernelgate.kernel("rmsnorm")
        def rmsnorm(x, weight, y, *, eps):
            h = x.astype(np.float32)
            y[:] = h / (np.sqrt((h * h).mean(axis=1, keepdims=True)) + eps) * weight
    """)
    ran = gate("run", vectors("rmsnorm/bf16/basic/*", "rmsnorm/*/tiny/5x*"), "--impl", mine)
    assert ran.status == 1
    assert ran.verdicts == ["pass", "fail", "fail", "fail"]


def test_a_softmax_of_zeros_fails_though_it_is_close(gate, impl, vectors):
    mine = impl("""
        @kernelgate.kernel("softmax")
        def softmax(x):
            return np.zeros_like(x)
    """)
    patterns = "softmax/bf16/uniform/3x12000", "softmax/f16/large-sum/*"
    assert all(np.allclose(0, case.rules["f32"][0].want, 1e-2, 1e-2) for case in cases(*patterns))
    ran = gate("run", vectors(*patterns), "--impl", mine)
    assert ran.status == 1
    assert ran.verdicts == ["fail", "fail"]


def test_scaling_in_the_tensors_type_passes_only_as_half():
    (case,) = cases("softmax/bf16/scale-attention/7x255")
    z = cast(case.inputs["x"].astype(F32) * case.params["scale"], BF16)
    y = cast(softmax(z.astype(float)), BF16)
    assert "it would pass in profile 'half'" in str(case.judge(y=y))


@needs_torch
@pytest.mark.slow
def test_pytorch_and_transformers_pass(gate, vectors):
    path = vectors("rmsnorm/*", "softmax/*")
    ran = gate("run", path, "--impl", "torch", "--strict")
    assert ran.status == 0, ran.out + ran.err
    ran = gate("run", path, "--impl", "transformers")
    assert ran.status == 0, ran.out + ran.err
    passed = {case["kernel"] for case in ran.cases if case["verdict"] == "pass"}
    assert passed == {"llama", "gemma", "eager_softmax"}
