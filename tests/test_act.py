from pathlib import Path

import numpy as np
import pytest
from conftest import cases

import kernelgate
from kernelgate.dtypes import BF16, F16, F32, cast
from kernelgate.gen.formats import trellis
from kernelgate.gen.ops.act import act, rotate_quant
from kernelgate.tiled import Tiled

# What exllamav3 1.7.4's CUDA kernels made of random codes on an H200.
KNOWN = np.load(Path(__file__).parent / "data" / "exl3_known_answers.npz")


@pytest.mark.parametrize("bits", range(1, 9))
@pytest.mark.parametrize("codebook", trellis.CODEBOOKS)
def test_decoding_matches_exllamav3_bit_for_bit(codebook, bits):
    w = trellis.decode(KNOWN[f"code_{codebook}_{bits}"], bits=bits, codebook=codebook)
    assert w.dtype == F16
    assert w.tobytes() == KNOWN[f"w_{codebook}_{bits}"].tobytes()


@pytest.mark.parametrize("bits", [1, 2, 3])
def test_half_bits_match_exllamav3_bit_for_bit(bits):
    w = trellis.decode(KNOWN[f"code_mul1_{bits}.5"], bits=bits, codebook="mul1", half_bit=True)
    assert w.tobytes() == KNOWN[f"w_mul1_{bits}.5"].tobytes()


def test_a_kernel_that_knows_no_half_bit_skips_those_cases(gate, impl, vectors):
    older = impl("""
        from kernelgate.kernels.cpu.act import trellis_decode

        @kernelgate.kernel("trellis_decode")
        def older(code, w, *, bits, codebook="mcg"):
            trellis_decode(code, w, bits=bits, codebook=codebook)
    """)
    path = vectors("trellis_decode/mul1-2*bit/random/*")
    assert sorted(gate("run", path, "--impl", older).verdicts) == ["pass", "skip"]
    assert gate("run", path, "--impl", "cpu").verdicts == ["pass", "pass"]


@pytest.mark.parametrize(("name", "values"), [("mcg", 10746), ("3inst", 10598), ("mul1", 913)])
def test_codebook_sizes(name, values):
    assert len(np.unique(trellis.table(name))) == values


@pytest.mark.parametrize("bits", [2, 3])
def test_the_layer_matches_exllamav3(bits):
    layer = {name: KNOWN[f"layer_{bits}_{name}"] for name in ("x", "code", "rin", "rout")}
    layer |= {"s_in": np.ones(256, F32), "s_out": np.ones(128, F32), "bits": bits}
    theirs, ours = KNOWN[f"layer_{bits}_y"], act.reference(**layer, profile="f16")
    assert np.linalg.norm(theirs - ours) / np.linalg.norm(ours) < 1e-3
    (rule,) = act.expect(**layer, profile="f16").rules
    assert rule.judge({"y": cast(theirs, BF16)}).passed


def test_the_required_cases_exist():
    ids = [draft.id for draft in act.drafts()]
    for bits in 2, 3:
        mine = [case_id for case_id in ids if f"mcg-{bits}bit" in case_id]
        for m in 1, 5, 8, 16, 17, 32, 33, 48, 49, 64, 65, 512:
            assert any(f"/m{m}-" in case_id for case_id in mine)
        for shape in "128x128", "5120x17408", "17408x5120":
            assert any(case_id.endswith(f"-{shape}") for case_id in mine)


def without_one_tile(*arguments):
    w = act.weights(*arguments).copy()
    w[-48:-32, 64:80] = 0
    return w


FAULTS = {
    "dropped tile": {"weights": without_one_tile},
    "0.3% gain": {"rotate_out": lambda *arguments: 1.003 * act.rotate_out(*arguments)},
    "rin after the rotation": {"rotate": lambda x, s, r: rotate_quant.hadamard(x * s) * r},
    "zeros": {"product": lambda a, w: 0 * (a @ w)},
}


@pytest.fixture(scope="module")
def small_and_large():
    return cases("act/mcg-2bit/rows/m[15]-*", "act/*2bit/rows/m65-*", "act/*/banded/m49-17408x*")


@pytest.mark.parametrize("profile", ["e4m3", "f16"])
@pytest.mark.parametrize("fault", FAULTS)
def test_the_rules_fail_a_fault_at_every_size(small_and_large, fault, profile):
    for case in small_and_large:
        arguments = {name: tiled.tile for name, tiled in case.tiles.items()} | case.params
        right, wrong = (
            cast(act.reference(**arguments, profile=profile, **stages), BF16)
            for stages in ({}, FAULTS[fault])
        )
        whole = case.outputs["y"].shape
        assert case.check(y=Tiled(right, whole).whole(), profile=profile)
        with pytest.raises(kernelgate.Mismatch, match=case.id):
            case.check(y=Tiled(wrong, whole).whole(), profile=profile)


@pytest.mark.parametrize(
    ("before", "after", "verdict"),
    [
        ("w = w.copy(); w[16:32, 32:48] = 0", "", "fail"),
        ("s_out = s_out * np.float32(1.003)", "", "fail"),
        ("w = w * rin.astype(np.float32)[:, None]; rin = np.ones_like(rin)", "", "fail"),
        ("", "y[:] = 0", "fail"),
        ("", "", "pass"),
    ],
    ids=[*FAULTS, "no fault"],
)
def test_the_command_fails_a_faulty_kernel(gate, impl, vectors, before, after, verdict):
    faulty = impl(f"""
        from kernelgate.kernels.cpu.act import act, decode_once

        @kernelgate.kernel("act", prepare=decode_once)
        def faulty(x, w, s_in, rin, rout, s_out, y):
            {before}
            act(x, w, s_in, rin, rout, s_out, y)
            {after}
    """)
    ran = gate("run", vectors("act/mcg-2bit/rows/m5-*", "act/*3bit/rows/m65-*"), "--impl", faulty)
    assert (ran.status, ran.verdicts) == (int(verdict == "fail"), [verdict] * 2)
    assert ("rerun: gate run" in ran.out) == (verdict == "fail")


def test_a_kernel_in_the_wrong_profile_is_told_the_right_one():
    (case,) = cases("act/mcg-2bit/rows/m5-*")
    y = cast(act.reference(**case.inputs, **case.params, profile="f16"), BF16)
    assert "it would pass in profile 'f16'" in str(case.judge(y=y))
