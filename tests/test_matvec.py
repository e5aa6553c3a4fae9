"""The matvec vectors: what they demand, and what they catch."""

from functools import partial

import numpy as np
import pytest
from conftest import cases
from hypothesis import given
from hypothesis import strategies as st

from kernelgate import ggml
from kernelgate.gen.build import build_case
from kernelgate.gen.define.operation import Model, call
from kernelgate.gen.formats.gguf import FORMATS, WITH_SIGNS, Field, blocks_of
from kernelgate.gen.ops.matvec import cases as matvec_cases
from kernelgate.gen.ops.matvec import matvec
from kernelgate.gen.ops.quant import dequantize
from kernelgate.rules import Exact

MISTAKES = {model.name: model for model in matvec.MISTAKES}


def passes(case, model, profile):
    y = call(model.compute, {**case.inputs, **case.params}, profile)
    return case.judge(y=y.astype(np.float32), profile=profile)


def test_required_shapes_are_there_and_timed():
    timed = {draft.id for draft in matvec_cases.drafts() if draft.flops}
    for name in (
        "q3_K/model/512x2048-n6", "q4_K/model/8192x2048-n256", "q5_K/model/4096x14336-n512",
        "q6_K/model/32768x2048-n2", "q8_0/model/4096x2048-n12", "f32/model/256x2048-n1",
    ):  # fmt: skip
        assert f"matvec/{name}" in timed


def test_exact_cases_have_no_tolerance_in_any_profile():
    for case in cases("matvec/*/exact-codes/35x*-n3", "matvec/*/exact-scales/*-n20"):
        assert case.profiles == ["f32", "f16", "q8"]
        for profile, (rule,) in case.rules.items():
            assert isinstance(rule, Exact), (case.id, profile)


def test_it_takes_every_type_that_dequantize_does_but_q8_k():
    taken = {draft.params["qtype"] for draft in matvec_cases.drafts()}
    assert taken == set(dequantize.QTYPES) - {"q8_K"}


@pytest.mark.parametrize("qtype", [*WITH_SIGNS, "iq1_s", "iq1_m"])
def test_each_entry_of_a_grid_is_in_an_exact_sum(qtype):
    (case,) = cases(f"matvec/{qtype}/every-entry/*-n3")
    entries = Field(FORMATS[qtype].codes.bits)
    used = entries.read(blocks_of(case.inputs["w"], qtype))
    assert len(np.unique(used)) == 1 << entries.width
    assert all(isinstance(case.rules[profile][0], Exact) for profile in ("f32", "q8"))


@pytest.mark.parametrize("qtype", WITH_SIGNS)
def test_a_negative_weight_against_a_code_of_minus_128_must_give_a_positive_product(qtype):
    (case,) = cases(f"matvec/{qtype}/lowest-code/*-n1")
    widened = Model("", partial(matvec.signs_on_x, negated=np.negative))
    wrapped = MISTAKES["a weight's sign goes to an int8 code of x, where -128 has no opposite"]
    assert passes(case, widened, "q8") and not passes(case, wrapped, "q8")


@pytest.mark.parametrize("qtype", [q for q in matvec_cases.QTYPES if q in FORMATS])
def test_each_bit_of_a_block_changes_an_exact_case(qtype):
    patterns = [f"matvec/{qtype}/exact-codes/*-n12", f"matvec/{qtype}/exact-scales/*-n20"]
    size = ggml.block_shape(qtype)[1]
    flips = np.packbits(np.eye(8 * size, dtype=bool), axis=1)
    seen = np.zeros(len(flips), bool)
    if qtype == "nvfp4":
        seen[:32:8] = True  # its scales have no sign
    for case in cases(*patterns):
        w, x = case.inputs["w"], case.inputs["x"].astype(float)
        for row in range(3):
            with np.errstate(all="ignore"):
                values = ggml.decode(w[row, :size] ^ flips, qtype)
                change = values - ggml.decode(w[row : row + 1, :size], qtype)
                seen |= (change @ x[:, : values.shape[1]].T != 0).any(axis=1)
    assert seen.all()


@pytest.mark.parametrize("qtype", matvec_cases.QTYPES)
@pytest.mark.parametrize(
    "name",
    ["both operands are rounded to tf32", "x is split in two bf16 parts", "x is rounded to f16"],
)
def test_less_than_float32_fails_f32_in_every_type_but_passes_f16(qtype, name):
    (case,) = cases(f"matvec/{qtype}/one-hot/19x256-n7")
    assert not passes(case, MISTAKES[name], "f32")
    assert passes(case, MISTAKES[name], "f16")


@pytest.mark.parametrize("qtype", matvec_cases.QTYPES)
def test_8_bit_activations_fail_f16_in_every_type_but_pass_q8(qtype):
    (case,) = cases(f"matvec/{qtype}/nine-bit-x/*-n1")
    assert not passes(case, MISTAKES["x is quantized to 8 bits"], "f16")
    assert passes(case, MISTAKES["x is quantized to 8 bits"], "q8")


@given(
    kind=st.sampled_from(sorted(set(matvec_cases.KINDS) - {"silent-peak"})),
    qtype=st.sampled_from(matvec_cases.QTYPES),
    rows=st.integers(1, 40),
    blocks=st.integers(1, 5),
    n=st.integers(1, 9),
    seed=st.integers(0, 1000),
)
def test_correct_variants_pass_at_any_shape(kind, qtype, rows, blocks, n, seed):
    cols = blocks * max(ggml.block_shape(qtype)[0], 32)
    case = build_case(matvec.OPERATION, matvec_cases.draft(kind, qtype, rows, cols, n), seed)
    for profile in case.profiles:
        for model in matvec.VARIANTS:
            if profile in (model.profiles or [profile]):
                judgement = passes(case, model, profile)
                assert judgement, f"{model.name}, {profile}: {judgement}"


COLUMN_BY_COLUMN = """
    import gguf

    @kernelgate.kernel("matvec", batch_invariant=True)
    def matvec(w, x, *, qtype):
        terms = x[:, None] * gguf.dequantize(w, gguf.GGMLQuantizationType[qtype.upper()])
        if len(x) == {width}:
            terms = terms[..., ::-1]
        return np.cumsum(terms, axis=2)[..., -1].copy()
"""


def test_bits_that_change_only_at_n_5_fail(gate, vectors, impl):
    path = vectors("matvec/q4_K/batch/21x768-n2")
    assert gate("run", path, "--impl", impl(COLUMN_BY_COLUMN.format(width=0))).verdicts == ["pass"]
    ran = gate("run", path, "--impl", impl(COLUMN_BY_COLUMN.format(width=5), "five.py"))
    assert (ran.status, ran.verdicts) == (1, ["fail"])
    assert "not batch-invariant" in ran.out and "a batch of 5" in ran.out


@pytest.mark.parametrize("qtype", ["q4_K", "q4_1"])
def test_truncating_partial_sums_far_past_the_total_is_no_false_alarm(qtype):
    """With one row of w and x of one sign, every column has the same error."""
    (model,) = (one for one in matvec.VARIANTS if "longest truncating chain" in one.name)
    for seed in 416728215, *range(5):
        case = build_case(
            matvec.OPERATION, matvec_cases.draft("same-sign", qtype, 1, 768, 56), seed
        )
        assert passes(case, model, "f32")
