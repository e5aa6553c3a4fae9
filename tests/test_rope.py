from importlib.util import find_spec

import numpy as np
import pytest
from conftest import cases
from hypothesis import given
from hypothesis import strategies as st

from kernelgate.dtypes import cast
from kernelgate.gen.build import build_case
from kernelgate.gen.define import popular
from kernelgate.gen.ops.rope import rope, rope_apply
from kernelgate.gen.ops.rope.cases import (
    DTYPES,
    LAST_POSITION,
    LAYOUTS,
    MODES,
    SCALINGS,
    Layer,
    rope_draft,
)
from kernelgate.kernels.cpu.rope import rope as cpu_rope

POSITIONS = st.integers(0, LAST_POSITION)
ANY_SCALING = st.sampled_from([None, *(scaling for _, _, scaling in SCALINGS.values())])


@pytest.mark.parametrize(
    ("mode", "want"), [("half", [-3, 2, 1, 4]), ("interleaved", [-2, 1, 3, 4])]
)
def test_a_quarter_turn_of_pair_0(mode, want):
    head = np.array([1.0, 2, 3, 4], ndmin=4)
    cos, sin = np.array([[0, 1, 0, 1]]), np.array([[1, 0, 1, 0]])
    turned = rope_apply.OPERATION(head, head, cos, sin, mode=mode)
    assert turned["q_out"].ravel().tolist() == turned["k_out"].ravel().tolist() == want


@given(POSITIONS, POSITIONS, st.sampled_from(MODES), ANY_SCALING)
def test_a_score_depends_only_on_the_distance(start, distance, mode, scaling):
    q, k = np.random.default_rng(0).normal(size=(2, 1, 1, 1, 64)).repeat(4, axis=2)
    positions = np.array([[0, distance, start, start + distance]])
    out = rope.reference(q, positions, 1e4, 48, scaling, k=k, mode=mode)
    near, far = (out["q_out"][0, 1::2] * out["k_out"][0, ::2]).sum(axis=(1, 2))
    assert near == pytest.approx(far, abs=1e-7)


@given(
    st.builds(
        Layer,
        st.just("any"),
        st.just(""),
        dtype=st.sampled_from(DTYPES),
        batch=st.integers(1, 3),
        tokens=st.integers(1, 4),
        heads=st.tuples(st.integers(1, 4), st.integers(1, 4)),
        width=st.integers(8, 40).map(lambda pairs: 2 * pairs),
        mode=st.sampled_from(MODES),
        layout=st.sampled_from(LAYOUTS),
        angles=st.fixed_dictionaries(
            {"theta": st.floats(100, 1e8), "scaling": ANY_SCALING},
            optional={"rotary_dim": st.sampled_from([2, 10, 16])},
        ),
        positions=POSITIONS.map(lambda position: lambda draw, shape: np.full(shape, position)),
    )
)
def test_the_cpu_kernel_passes_on_any_layer(layer):
    case = build_case(rope.OPERATION, rope_draft(layer), 0)
    outputs = {f"{name}_out": np.empty_like(case.inputs[name]) for name in "qk"}
    cpu_rope(**case.inputs, **outputs, **case.params)
    for profile in case.profiles:
        case.check(profile=profile, **outputs)


@pytest.mark.parametrize(
    ("pair", "units", "passes"), [(0, 0.01, False), (3, 9, True), (3, 20, False)]
)
def test_pair_i_may_be_off_by_2i_plus_4_units_but_pair_0_by_none(pair, units, passes):
    def nudged(*arguments):
        frequency = rope.frequencies(*arguments)
        frequency[pair] *= 1 + units * 2**-24
        return frequency

    (case,) = cases("rope/f32/to-131071/*")
    outputs = rope.reference(**case.inputs, **case.params, frequencies=nudged)
    assert bool(case.judge(**{n: cast(v, np.float32) for n, v in outputs.items()})) == passes


def test_every_popular_head_geometry_has_a_case_in_each_type():
    found = {
        (draft.id.split("/")[1], draft.repeated["q"][2], *draft.repeated["k"][2:])
        for draft in rope.OPERATION.drafts()
        if "/popular/" in draft.id and draft.params.keys() == {"theta"}
    }
    assert found == {(t, *heads) for t in ("f32", "f16", "bf16") for heads in popular.HEADS}


@pytest.mark.parametrize("op", ["rope", "rope_apply"])
def test_every_path_meets_large_small_and_nan_values(op):
    paths = cases(f"{op}/*/paths/*")
    assert len(paths) == len(DTYPES) * len(LAYOUTS) * len(MODES)
    for case in paths:
        peaks = np.abs(case.inputs["q"].astype(float)).max(axis=-1)
        assert np.isnan(peaks).any() and (peaks == 0).any() and (peaks > 2**14).any()
        assert ((peaks > 0) & (peaks <= 2**-14)).any()


def test_the_gate_fails_rope_in_the_wrong_mode(gate, vectors, impl):
    kernel = impl("""
        from kernelgate.kernels.cpu import rope as bundled

        @kernelgate.kernel("rope")
        def rope(q, k, positions, q_out, k_out, *, theta, layout="BSND", mode="half"):
            options = dict(theta=theta, layout=layout, mode="interleaved")
            bundled.rope(q, k, positions, q_out, k_out, **options)
    """)
    ran = gate("run", vectors("rope/*/first-tokens/*"), "--impl", kernel)
    assert ran.status == 1
    assert len(ran.cases) == 8
    for case in ran.cases:
        assert case["verdict"] == ("pass" if "interleaved" in case["id"] else "fail")
    assert "every token but 0" in ran.out


@pytest.mark.skipif(not find_spec("transformers"), reason="needs torch and transformers")
@pytest.mark.slow
def test_transformers_passes_in_both_profiles(gate, vectors):
    ran = gate("run", vectors("rope*"), "--impl", "transformers", "--strict")
    assert ran.status == 0, ran.out + ran.err
    assert {case["profile"] for case in ran.cases} == {"f32", "half"}
