"""The block codecs: their bit maps, the packed rule, and what the vectors catch."""

from contextlib import suppress

import gguf
import numpy as np
import pytest
from conftest import cases
from hypothesis import given
from hypothesis import strategies as st

from kernelgate import ggml
from kernelgate.gen.build import build_case
from kernelgate.gen.define.draws import Draws
from kernelgate.gen.define.operation import call
from kernelgate.gen.formats.gguf import FORMATS, unpack
from kernelgate.gen.ops.quant import cases as quantize_cases
from kernelgate.gen.ops.quant import dequantize, quantize
from kernelgate.kernels.cpu import quantize as cpu

MODELS = {model.name: model for model in (*quantize.VARIANTS, *quantize.MISTAKES)}


def packed_by(name, case):
    return call(MODELS[name].compute, {**case.inputs, **case.params}, "minmax")


def test_every_type_that_gguf_decodes_has_cases():
    decoded = {"Q8_K"}
    for qtype, (_, size) in gguf.GGML_QUANT_SIZES.items():
        with suppress(NotImplementedError):
            gguf.dequantize(np.zeros((1, size), np.uint8), qtype)
            decoded.add(qtype.name)
    assert {draft.params["qtype"].upper() for draft in dequantize.drafts()} == decoded


@pytest.mark.parametrize("qtype", FORMATS)
def test_fields_cover_each_bit_once_and_decode_as_gguf_does(qtype):
    size = ggml.block_shape(qtype)[1]
    bits = np.concatenate([field.bits.ravel() for field in vars(FORMATS[qtype]).values()])
    assert sorted(bits) == list(range(8 * (260 if qtype == "q8_K" else size)))
    q = Draws(0, qtype).bytes("q", (50, 2 * size))
    if qtype == "nvfp4":
        q[q == 255] = 0  # as a scale, that is no e4m3 number
    with np.errstate(all="ignore"):
        ours, theirs = unpack(q, qtype).values.astype(np.float32), ggml.decode(q, qtype)
    np.testing.assert_array_equal(ours, theirs)


def test_a_decoder_that_returns_zeros_fails_every_type(gate, vectors, impl):
    zeros = impl("""
        @kernelgate.kernel("dequantize")
        def dequantize(q, y, *, qtype):
            y[:] = 0
    """)
    ran = gate("run", vectors("dequantize/*/tails/3x*"), "--impl", zeros)
    assert (ran.status, ran.verdicts) == (1, ["fail"] * len(dequantize.QTYPES))


@pytest.mark.parametrize("profile", ["minmax", "search"])
def test_a_quantizer_that_wastes_one_bit_fails(gate, vectors, impl, profile):
    code = f"""
        @kernelgate.kernel("quantize", profile="{profile}")
        def quantize(x, *, qtype):
            blocks = x.reshape(-1, 32)
            d = np.abs(blocks).max(axis=1, keepdims=True) / TOP
            fields = [d.astype(np.float16), np.rint(blocks / d).astype(np.int8)]
            return np.hstack([field.view(np.uint8) for field in fields]).reshape(len(x), -1)
    """
    path = vectors("quantize/q8_0/uniform-*")
    for top, verdict in ("127", "pass"), ("63", "fail"):
        ran = gate("run", path, "--impl", impl(code.replace("TOP", top), f"top{top}.py"))
        assert ran.verdicts == [verdict] * 3


@pytest.mark.parametrize("qtype", quantize_cases.QTYPES)
def test_zeros_or_a_lost_bit_fail_both_profiles_at_every_scale(qtype):
    for case in cases(f"quantize/{qtype}/uniform-*"):
        for name in (
            "nothing is packed: the bytes are zeros",
            "only half of the codes' range is used",
            "the lowest bit of each code is lost",
        ):
            q = packed_by(name, case)
            assert not any(case.judge(q=q, profile=profile) for profile in case.profiles), name


@pytest.mark.parametrize("qtype", ["q2_K", "q3_K", "q4_K", "q5_K", "q6_K"])
def test_min_max_fails_search_and_is_told_its_profile(qtype):
    (case,) = cases(f"quantize/{qtype}/normal/128x1024")
    judgement = case.judge(q=packed_by("min/max", case), profile="search")
    assert not judgement
    assert "would pass in profile 'minmax'" in str(judgement)


def test_a_failure_points_at_the_block():
    (case,) = cases("quantize/q8_K/normal/3x1792")
    good = packed_by("min/max", case)
    assert case.judge(q=good)
    for byte, words in (4 + 9, "value 9 of the block"), (260 + 2 * 5, "bsums[5]"):
        q = good.copy()
        q[2, 3 * 292 + byte] ^= 0x40
        judgement = case.judge(q=q)
        assert not judgement
        assert "at q[2,876]" in str(judgement) and words in str(judgement)


@pytest.mark.parametrize("d", [np.nan, np.inf, 2.0**-24])
def test_a_block_of_zeros_must_decode_to_zeros(d):
    (case,) = cases("quantize/q8_0/degenerate/*")
    q = packed_by("min/max", case)
    q[0, :2], q[0, 2] = np.array([d], np.float16).view(np.uint8), 1
    assert "wrong block at q[0,0]" in str(case.judge(q=q))


@given(
    qtype=st.sampled_from(quantize_cases.QTYPES),
    name=st.sampled_from(sorted(quantize_cases.DISTRIBUTIONS)),
    rows=st.integers(1, 9),
    blocks=st.integers(1, 4),
    seed=st.integers(0, 1000),
)
def test_correct_quantizers_pass_at_any_shape(qtype, name, rows, blocks, seed):
    draft = quantize_cases.draft(qtype, name, rows, 256 * blocks)
    case = build_case(quantize.OPERATION, draft, seed)
    for model in quantize.VARIANTS:
        q = packed_by(model.name, case)
        for profile in model.profiles or case.profiles:
            case.check(q=q, profile=profile)
    cpu.quantize(case.inputs["x"], q, qtype=qtype)
    case.check(q=q, profile="search")
