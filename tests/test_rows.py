"""RMSNorm and softmax: the references, their bounds, and what the gate makes of kernels."""

import math
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from conftest import cases
from hypothesis import given
from hypothesis import strategies as st

from kernelgate.dtypes import BF16, F16, F32, cast
from kernelgate.gen.define.draws import Draws
from kernelgate.gen.define.operation import call
from kernelgate.gen.ops import rmsnorm, softmax
from kernelgate.gen.ops.rows import CHAIN, in_lanes, sum_drift, total

PEER = Path(__file__).parent.parent / "peers" / "torch_rows.py"
needs_torch = pytest.mark.skipif(
    not (find_spec("torch") and find_spec("transformers")), reason="needs torch and transformers"
)
types = st.sampled_from([F32, F16, BF16])
seeds = st.integers(0, 2**32)


def test_rmsnorm_of_a_row_worked_by_hand():
    x, residual, weight = (np.array(v, F32) for v in ([[1, -2]], [[2, -2]], [1, -0.5]))
    outputs = rmsnorm.reference(x, weight, residual, eps=3.5, weight_offset=1)
    assert outputs["residual_out"].tolist() == [[3, -4]]
    assert outputs["y"].tolist() == [[1.5, -0.5]]  # √((9 + 16) / 2 + 3.5) = 4


def test_softmax_of_a_row_worked_by_hand():
    y = softmax.reference(np.array([[1001, -np.inf, 1000]], F32), scale=math.log(3))
    assert y.tolist() == [[pytest.approx(0.75), 0, pytest.approx(0.25)]]


def test_the_required_cases_exist():
    for name in "f32", "f16", "bf16":
        (norm,) = cases(f"rmsnorm/{name}/basic/4x32")
        assert norm.params == {"eps": 1e-5}
        (row,) = cases(f"softmax/{name}/basic/1x32")
        want = row.rules["f32"][0].want
        assert (want > 0).all() and want.sum() == pytest.approx(1)
    for operation in rmsnorm.OPERATION, softmax.OPERATION:
        widths = {int(draft.id.rpartition("x")[2]) for draft in operation.drafts()}
        assert widths >= {1, 769, 3584, 4096, 151936}


@given(seeds, st.integers(1, CHAIN), st.sampled_from([1, 4, 32]), st.sampled_from([0, 1e-3, 1]))
def test_the_bound_on_a_sum_holds_in_any_order(seed, n, lanes, spread):
    draw = Draws(seed, "sum")
    terms = draw.uniform("level", (3, 1), 0.1, 9) + spread * draw.normal("terms", (3, n)) ** 4
    terms[1, 0] *= 1e7
    terms = terms.astype(F32).astype(float)
    assert (np.abs(in_lanes(terms, lanes) - total(terms)) <= sum_drift(terms)).all()


def assert_variants_pass(operation, arguments):
    for profile in operation.signature.profiles:
        expected = call(operation.expect, arguments, profile)
        for variant in operation.variants:
            if profile in (variant.profiles or [profile]):
                got = call(variant.compute, arguments, profile)
                got = got if isinstance(got, dict) else {"y": got}
                outputs = {name: cast(v, arguments["x"].dtype) for name, v in got.items()}
                for rule in expected.rules:
                    finding = rule.judge(outputs)
                    assert finding.passed, f"{variant.name}, in {profile}: {finding}"


@given(
    seeds, types, st.integers(1, 600), st.integers(-9, 4), st.booleans(), st.sampled_from([0, 1])
)
def test_correct_rmsnorms_pass_on_any_input(seed, dtype, n, exponent, fused, offset):
    draw = Draws(seed, "rmsnorm")
    tensors = {name: draw.normal(name, (3, n)) * 2.0**exponent for name in ("x", "residual")}
    tensors["weight"] = 1 - offset + draw.normal("weight", n) * 2.0 ** -(seed % 10)
    inputs = {k: cast(v, dtype) for k, v in tensors.items() if fused or k != "residual"}
    assert_variants_pass(rmsnorm.OPERATION, inputs | {"eps": 1e-5, "weight_offset": offset})


@given(seeds, types, st.integers(1, 600), st.integers(-6, 3), st.sampled_from([1, 0.09, 1.3]))
def test_correct_softmaxes_pass_on_any_input(seed, dtype, n, exponent, scale):
    draw = Draws(seed, "softmax")
    x = draw.normal("x", (3, n)) * 2.0**exponent + 20 * draw.normal("shift", (3, 1))
    x[1].sort()
    x[2, : n // 2] = -np.inf
    assert_variants_pass(softmax.OPERATION, {"x": cast(x, dtype), "scale": scale})


def test_a_factor_near_one_may_round_a_whole_row_one_way():
    x = cast(Draws(0, "near one").normal("x", (1, 8192)), BF16)
    eps = 1.0019**-2 * 4 - np.mean(x.astype(float) ** 2)
    assert_variants_pass(rmsnorm.OPERATION, {"x": x, "weight": np.full(8192, 2, BF16), "eps": eps})


@pytest.mark.parametrize("pattern", ["rmsnorm/f32/long-rows/2x131076", "softmax/f32/*/2x131076"])
def test_a_long_row_is_held_as_tightly_as_a_short_one(pattern):
    (case,) = cases(pattern)
    want = case.rules["f32"][0].want
    assert case.judge(y=cast(want, F32))
    assert not case.judge(y=cast(want * 1.00002, F32))


def test_eps_outside_the_root_fails_where_rows_are_tiny(gate, impl, vectors):
    mine = impl("""
        @kernelgate.kernel("rmsnorm")
        def rmsnorm(x, weight, y, *, eps):
            h = x.astype(np.float32)
            y[:] = h / (np.sqrt((h * h).mean(axis=1, keepdims=True)) + eps) * weight
    """)
    ran = gate("run", vectors("rmsnorm/bf16/basic/*", "rmsnorm/*/tiny/*"), "--impl", mine)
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
    (case,) = cases("softmax/bf16/scale-attention/*")
    z = cast(case.inputs["x"].astype(F32) * case.params["scale"], BF16)
    y = cast(softmax.reference(z), BF16)
    assert "it would pass in profile 'half'" in str(case.judge(y=y))


@needs_torch
@pytest.mark.parametrize(("name", "kernels"), [("rmsnorm", 3), ("softmax", 2)])
def test_pytorch_and_transformers_pass(gate, family, name, kernels):
    ran = gate("run", family(name), "--impl", PEER)
    assert ran.status == 0, ran.out + ran.err
    assert ran.out.count(f"{PEER.name}:") == kernels
    passed = {case["id"] for case in ran.cases if case["verdict"] == "pass"}
    left = {case["id"] for case in ran.cases} - passed
    assert all("/offset-other/" in case_id for case_id in left)  # no model has such an offset
