"""`gate audit`."""

import re
from dataclasses import replace

import pytest
from conftest import cases

from kernelgate.rules import Exact
from kernelgate.writer import write_vectors

SMALL_CASTS = "cast_e4m3/*/2x*"


def row(ran, name):
    (line,) = (line for line in ran.out.splitlines() if line.endswith(name))
    return line.removesuffix(name).split()


def written(tmp_path, found):
    write_vectors(tmp_path / "edited.h5", found, {"seed": 0})
    return tmp_path / "edited.h5"


def test_a_good_file_catches_every_mistake_with_its_margin(gate, vectors):
    ran = gate(
        "audit",
        vectors(
            SMALL_CASTS,
            "cast_e4m3/scalar-overflow/*",
            "rotate_quant/*/m6-384",
            "rotate_quant/*/m9-5120",
        ),
    )
    assert ran.status == 0, ran.out + ran.err
    assert row(ran, "clamp turns NaN into a number")[:5] == ["caught", "1", "of", "9", "outright"]
    verdict, *_, margin = row(ran, "activations are truncated to e4m3")
    assert (verdict, float(margin)) == ("caught", pytest.approx(2, abs=0.01))
    assert row(ran, "float32 butterflies")[:4] == ["passes", "0", "of", "18"]
    assert re.search(r"cast_e4m3 +10 of 10 +9 of 9", ran.out)


def test_a_survivor_fails_the_audit(gate, vectors):
    ran = gate("audit", vectors("cast_e4m3/ties/*"))
    assert ran.status == 1
    assert row(ran, "ties round away from zero")[0] == "caught"
    assert row(ran, "overflow gives NaN instead of 448")[0] == "SURVIVES"


def test_a_mistake_that_survives_in_two_profiles_counts_once(gate, vectors):
    ran = gate("audit", vectors("softmax/*/basic/*"))
    caught, listed = map(int, re.search(r"\nall +(\d+) of (\d+)", ran.out).groups())
    assert f"\n{listed - caught} survivors" in ran.out


def test_a_rule_that_fails_a_correct_variant_fails_the_audit(gate, tmp_path):
    first, *rest = cases(SMALL_CASTS, "cast_e4m3/scalar-overflow/*")
    (rule,) = first.rules["exact"]
    spoiled = replace(first, rules={"exact": [Exact("a", -rule.want)]})
    ran = gate("audit", written(tmp_path, [spoiled, *rest]))
    assert ran.status == 1
    assert row(ran, "binary search among the ties")[:4] == ["FAILS", "1", "of", "9"]
    assert f"{first.id}   wrong value" in ran.out
    assert "0 survivors, 9 variants failed" in ran.out


def test_a_variant_that_never_runs_is_no_pass(gate, vectors):
    ran = gate("audit", vectors("act/*/tiny/m6-*"))  # a case of profile e4m3 only
    assert ran.status == 1
    assert row(ran, "int8 with a scale for each row") == ["NEVER", "RAN"]


def test_another_revision_is_refused(gate, tmp_path):
    (case,) = cases("cast_e4m3/ties/*")
    path = written(tmp_path, [replace(case, signature=replace(case.signature, revision=99))])
    assert gate("audit", path).refused(path, "revision 99 of cast_e4m3")


def test_allclose_on_normal_inputs_misses_what_needs_special_ones(gate, vectors):
    ran = gate("audit", vectors(SMALL_CASTS), "--allclose")
    assert row(ran, "the cast truncates")[0] == "caught"
    assert row(ran, "overflow gives NaN instead of 448")[0] == "SURVIVES"


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1, 11))
def test_the_variants_pass_on_other_seeds(gate, seed):
    assert gate("gen", "--seed", seed).status == 0
    ran = gate("audit", "vectors")
    assert ", 0 variants failed or never ran" in ran.out, ran.out + ran.err


def test_allclose_keeps_settings_and_passes_over_cases_that_overflow(gate, vectors):
    patterns = "filter_logits/f32/basic/*", "int4_gemm/f16/faint-rows/1x256x512-gptq*"
    ran = gate(
        "audit", vectors(*patterns, "mla/bf16/empty/all/*", "mla/f16/empty/all/*"), "--allclose"
    )
    assert ran.status == 1 and "SURVIVES" in ran.out, ran.err
