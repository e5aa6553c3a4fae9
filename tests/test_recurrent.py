import numpy as np
import pytest
from conftest import cases
from hypothesis import given, settings
from hypothesis import strategies as st

from kernelgate import huge
from kernelgate.batch import Batch
from kernelgate.dtypes import BF16, F32, I32, cast
from kernelgate.gen.audit.trials import findings, in_profile, outputs_of
from kernelgate.gen.build import build_case
from kernelgate.gen.define.draws import Draws
from kernelgate.gen.define.operation import call
from kernelgate.gen.ops.recurrent import conv1d, delta_cases, delta_rule
from kernelgate.kernels.cpu import recurrent as cpu
from kernelgate.tiled import Layout


def ragged(lengths, slots):
    return {"offsets": np.cumsum([0, *lengths]).astype(I32), "slots": np.array(slots, I32)}


def test_the_delta_rule_on_a_worked_example():
    # S = [[2], [4]] halves to [[1], [2]]. The key reads 1, so half of 7 - 1 is written.
    tokens = {
        "q": [[[1, 10]]],
        "k": [[[1, 0]]],
        "v": [[[7]]],
        "g": [[np.log(0.5)]],
        "beta": [[0.5]],
    }
    case = {name: np.array(x, F32) for name, x in tokens.items()} | ragged([1], [1])
    case |= {"state": np.array([[[[9], [9]]], [[[2], [4]]]], F32), "scale": 2.0}
    for got in delta_rule.reference(**case), call(delta_rule.expect, case, "f32").outputs:
        np.testing.assert_allclose(got["out"].ravel(), [48], 1e-6)
        np.testing.assert_allclose(got["state"].ravel(), [9, 9, 4, 2], 1e-6)


def test_a_state_does_not_cross_sequences():
    zeros, state = np.zeros((5, 1, 1), F32), np.ones((2, 1, 1, 1), F32)
    g = np.full((5, 1), np.log(0.5), F32)
    got = delta_rule.reference(
        zeros, zeros, zeros, g, -g, **ragged([3, 2], [0, 1]), state=state, scale=1
    )
    np.testing.assert_allclose(got["state"].ravel(), [0.125, 0.25], 1e-6)


def test_the_convolution_on_a_worked_example():
    x, state = np.array([[3.0], [5], [6]]), np.array([[[1.0, 2]], [[7, 8]], [[4, 4]]])
    batch, weight = ragged([1, 1, 0, 1], [0, -1, 2, 1]), np.array([[100.0, 10, 1]])
    y, after = conv1d.causal_conv1d(
        x, weight, **batch, state=state, bias=np.array([0.5]), silu=False
    )
    np.testing.assert_array_equal(y.ravel(), [123.5, np.nan, 786.5])
    assert after.ravel().tolist() == [2, 3, 8, 6, 4, 4]


@pytest.mark.parametrize("profile", ["chunked", "f32"])
def test_the_bound_does_not_grow_with_the_length(profile):
    rng, n = np.random.default_rng(0), 1024
    case = {name: cast(rng.standard_normal((n, 1, 16)), BF16) for name in "qkv"}
    case |= {"g": np.zeros((n, 1), F32), "beta": np.full((n, 1), 0.5, F32), **ragged([n], [0])}
    case |= {"state": np.zeros((1, 1, 16, 16), F32), "scale": 1.0, "l2norm": True}
    out, state = call(delta_rule.expect, case, profile).rules
    assert out.bound[-256:].mean() < 1.3 * out.bound[128:384].mean()
    assert state.bound.mean() / np.abs(state.want).mean() < (0.25 if profile == "chunked" else 1e-4)


def test_padding_may_give_anything_and_must_write_no_state():
    (case,) = cases("gated_delta_rule/bf16/faint/5x5x*")
    given = {name: array.copy() for name, array in case.inputs.items()}
    out = np.empty_like(given["v"])
    cpu.gated_delta_rule(**given, **case.params, out=out)
    out[given["slots"] < 0] = np.nan
    assert case.judge(out=out, state=given["state"])
    spare = np.setdiff1d(range(len(given["state"])), given["slots"])
    given["state"][spare] = 0
    assert "changed state" in str(case.judge(out=out, state=given["state"]))


@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.data(), st.integers(1, 3), st.integers(1, 150), st.integers(1, 40), st.booleans())
def test_every_variant_passes_at_any_shape(data, sequences, length, key_dim, l2norm):
    shape = delta_cases.DeltaRule(sequences, length, 1, 2, key_dim, 3, l2norm=l2norm)
    draft = data.draw(st.sampled_from(list(delta_cases.at_shape(shape))))
    case = build_case(delta_rule.OPERATION, draft, length)
    for profile in case.profiles:
        for variant in in_profile(delta_rule.OPERATION.variants, profile):
            outputs = outputs_of(variant, case, profile, delta_rule.OPERATION)
            assert all(one.passed for one in findings(case.rules[profile], outputs)), variant.name


def test_the_error_of_a_large_state_outlasts_its_erasure():
    # Equal keys erase the state within a chunk, but what a kernel rounds next is its own error.
    n, rng = 200, np.random.default_rng(0)
    case = {
        "q": np.ones((n, 1, 1)),
        "k": np.full((n, 1, 1), 0.99),
        "v": rng.random((n, 1, 8)) / 1e4,
    }
    case = {name: cast(x, BF16) for name, x in case.items()} | ragged([n], [0])
    case |= {"g": np.full((n, 1), -1e-4, F32), "beta": np.full((n, 1), 0.3, F32), "scale": 0.3}
    case["state"] = cast(100 * rng.standard_normal((1, 1, 1, 8)), F32)
    rules = call(delta_rule.expect, case, "chunked").rules
    for variant in delta_rule.OPERATION.variants:
        got = call(variant.compute, case, "chunked")
        assert all(one.passed for one in findings(rules, got | {"out": cast(got["out"], BF16)}))


@pytest.mark.gpu
def test_the_cuda_kernel_meets_f32_a_token_at_a_time():
    import cupy

    from kernelgate.kernels.cuda.recurrent.delta_rule import gated_delta_rule

    for case in cases("gated_delta_rule/*f16*/*/5x200x*", "gated_delta_rule/*/long-*"):
        given = {name: cupy.asarray(array) for name, array in case.inputs.items()}
        out = cupy.empty_like(given["v"])
        gated_delta_rule(**given, **case.params, out=out, scratch=None)
        case.check(profile="f32", out=out.get(), state=given["state"].get())


def test_the_cases_keep_the_contract():
    for case in cases(
        "gated_delta_rule/*/reflections/5x5x*", "gated_delta_rule/*/strong-decay/5x5x*"
    ):
        k, g, beta = (case.inputs[name].astype(float) for name in ("k", "g", "beta"))
        squares = 1 if case.params.get("l2norm") else np.square(k).sum(axis=2).repeat(2, axis=1)
        assert g.min() >= -100 and g.max() <= 0 and (beta * squares).max() <= 2


@pytest.mark.parametrize(
    ("op", "shape", "words"),
    [
        ("gated_delta_rule", "1x8x3x4x16x16", "a multiple of key_heads"),
        ("gated_delta_rule", "64x2000x1x1x16x16", "over 65,536 tokens"),
        ("causal_conv1d", "1x8x16x1", "width"),
    ],
)
def test_a_wrong_shape_is_refused(gate, tmp_path, op, shape, words):
    ran = gate("gen", op, "--shape", shape, "-o", tmp_path / "out")
    assert ran.status == 2 and words in ran.err and not (tmp_path / "out").exists()


@pytest.mark.parametrize("dtype", ["bf16", "f16", "bf16-l2norm"])
def test_a_prefill_case_can_grow_past_2_to_the_31_elements(dtype):
    wanted = f"gated_delta_rule/{dtype}/heads/"
    drafts = [d for d in delta_cases.drafts() if d.id.startswith(wanted) and "/2x2x" not in d.id]
    roles, outputs = delta_rule.OPERATION.roles({}), ["out", "state"]

    def batch(draft):
        types = delta_rule.OPERATION.types(draft.inputs(Draws(0, draft.id)))
        layouts = {n: Layout(types[n], shape, shape) for n, shape in draft.repeated.items()}
        return Batch(layouts, roles, outputs)

    assert any(huge.many_elements(batch(draft)) for draft in drafts)
