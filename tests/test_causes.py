"""A failure's pattern, what failing cases share, and one report for each cause."""

import subprocess
from dataclasses import replace

import numpy as np
import pytest
from conftest import GATE, cases
from hypothesis import given
from hypothesis import strategies as st

from kernelgate.pattern import describe
from kernelgate.run.only_when import Trait, only_when
from kernelgate.run.symptoms import without_numbers
from kernelgate.writer import write_vectors

WANT = np.random.default_rng(0).normal(size=(48, 256)).astype(np.float32)
ROWS, WIDTH, TYPE = Trait("y has", "rows"), Trait("y has", "columns"), Trait("x has type")


def described(where, change):
    got = WANT.copy()
    got[where] = change(got[where])
    return "\n".join(describe(got, WANT, got != WANT, ["row", "column"]))


@pytest.mark.parametrize(
    ("where", "words"),
    [
        (np.s_[:], "12,288 of 12,288 elements out of bounds: everywhere"),
        (np.s_[1:], ": every row but 0"),
        (np.s_[7], ": row 7"),
        (np.s_[-1], ": the last row, 47"),
        (np.s_[:, -3:], ": the last columns, 253 to 255"),
        (np.s_[:, 15::16], ": column 15 of every 16"),
        (np.s_[1::3], ": row 1 of every 3"),
        (np.s_[:, np.arange(256) % 32 >= 24], ": columns 24 to 31 of every 32"),
        (np.s_[16:32, 64:96], ": rows 16 to 31; columns 64 to 95 (one 16x32 tile)"),
        (np.s_[:, [3, 20, 50, 51, 99, 200]], ": 6 of 256 columns, from 3 on"),
        (WANT > 1, ": scattered throughout"),
    ],
)
def test_where_the_wrong_elements_lie(where, words):
    assert described(where, lambda values: values + 1).endswith(words)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (np.zeros_like, "they are all zeros"),
        (lambda values: values * np.nan, "they are all NaN"),
        (lambda values: values * np.inf, "they are all infinite"),
        (np.negative, "a constant gain: they are -1 times"),
        (lambda values: (values * 1.02).astype(np.float16), "a constant gain: they are 1.02 times"),
    ],
)
def test_what_their_values_share(change, words):
    assert words in described(np.s_[:8], change)


@given(st.integers(0, 2**32), st.floats(1e-5, 1e3))
def test_noise_is_no_gain_and_has_no_period(seed, size):
    rng = np.random.default_rng(seed)
    text = described(np.s_[:, rng.random(256) < 0.2], lambda v: v + size * rng.normal(size=v.shape))
    assert "gain" not in text
    assert "every" not in text


def test_a_remainder_is_a_condition():
    failing, passing = ([{WIDTH: n} for n in range(99) if (n % 8 == 3) == side] for side in (1, 0))
    assert only_when(failing, passing) == "only when y has 8k + 3 columns"


@given(st.lists(st.floats(0, 1e6) | st.integers(0, 1 << 20), min_size=4, unique=True))
def test_any_numbers_that_a_threshold_parts_get_a_condition(numbers):
    cases = [{Trait("eps is"): number} for number in sorted(numbers)]
    assert only_when(cases[:2], cases[2:]).startswith("only when eps is ")


def condition(fails):
    cases = [
        {TYPE: dtype, ROWS: rows, WIDTH: width}
        for dtype in ("f32", "f16", "bf16")
        for rows in (1, 2, 63, 64, 65, 128, 300)
        for width in (7, 8, 12, 32, 33, 1024)
    ]
    failing = [case for case in cases if fails(*case.values())]
    return only_when(failing, [case for case in cases if case not in failing])


@pytest.mark.parametrize(
    ("fails", "words"),
    [
        (lambda dtype, rows, width: rows > 64, "y has more than 64 rows"),
        (lambda dtype, rows, width: rows < 3, "y has at most 2 rows"),
        (lambda dtype, rows, width: width % 8, "y has no multiple of 8 columns"),
        (lambda dtype, rows, width: width % 32 == 0, "y has a multiple of 32 columns"),
        (lambda dtype, rows, width: dtype != "f32", "x has type f16 or bf16"),
        (
            lambda dtype, rows, width: dtype == "f16" and rows > 64,
            "x has type f16 and y has more than 64 rows",
        ),
        (
            lambda dtype, rows, width: rows > 64 and (dtype, rows, width) != ("f16", 65, 8),
            "y has more than 64 rows (53 of 54 such cases)",
        ),
    ],
)
def test_what_failing_cases_share(fails, words):
    assert condition(fails) == f"only when {words}"


@given(st.randoms(use_true_random=True), st.floats(0.1, 0.9))
def test_failures_at_random_share_nothing(rng, share):
    assert condition(lambda *_: rng.random() < share) is None


def test_each_cause_prints_once_and_json_keeps_every_case(gate, impl, vectors):
    mine = impl("""
        from kernelgate.kernels.cpu.act import rotate_quant

        @kernelgate.kernel("rotate_quant")
        def three_faults(x, s_in, rin, a, scale):
            if x.shape[1] > 5000:
                raise ValueError(f"{x.shape[1]} columns at {id(x):#x} do not fit")
            rotate_quant(x, s_in ** (len(x) < 7), rin, a, scale)
            if len(x) < 2:
                scale *= 3
    """)
    ran = gate("run", vectors("rotate_quant/tails/*"), "--impl", mine)
    value, named, error = ran.out.split("rerun: ")[:3]
    assert ran.out.count("rerun: ") == 3
    assert "FAIL  rotate_quant/tails/m1-128 " in value
    assert "looks like" not in value
    assert "FAIL  rotate_quant/tails/m7-1024 " in named
    assert "looks like: s_in is ignored\n      5 cases fail like this" in named
    assert "only when a has more than 5 rows" in named
    assert "ERROR rotate_quant/tails/m1-5120 " in error
    assert "4 cases fail like this" in error
    assert "only when a has more than 4224 columns" in error
    assert [case["looks_like"] for case in ran.cases].count("s_in is ignored") == 5
    assert len(ran.cases) == 15


def test_a_long_run_announces_its_first_failure_and_reports_it_when_stopped(impl, vectors):
    mine = impl("""
        import time

        @kernelgate.kernel("cast_e4m3")
        def wrong_then_stuck(x, a):
            time.sleep(600 * (x.shape[1] == 256))
            a[:] = -x
    """)
    words = [*GATE, "run", vectors("cast_e4m3/tails/1x25?"), "--impl", mine]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as run:
        assert any(line.startswith("failing: cast_e4m3/tails/1x255") for line in run.stdout)
        run.terminate()
        rest = run.stdout.read()
    assert rest.startswith("FAIL  cast_e4m3/tails/1x255")
    assert "passed" not in rest


@pytest.mark.parametrize(
    ("gain", "words"),
    [
        ("1", "it would pass in profile 'half'"),
        ("(3 if x.shape[1] > 32 else 1)", "profile 'half' admits only"),
    ],
)
def test_another_profile_is_named_only_if_it_mends_every_case(gate, impl, tmp_path, gain, words):
    def right_only_in_half(case):
        doubled = [replace(rule, want=2 * rule.want) for rule in case.rules["f32"]]
        return replace(case, rules={**case.rules, "f32": doubled})

    two = cases("softmax/f32/basic/1x32", "softmax/f32/tails/5x100")
    write_vectors(tmp_path / "two.h5", map(right_only_in_half, two), {})
    mine = impl(f"""
        @kernelgate.kernel("softmax")
        def mine(x):
            powers = np.exp(x.astype("f8"))
            return (powers / powers.sum(1, keepdims=True) * {gain}).astype(x.dtype)
    """)
    ran = gate("run", "two.h5", "--impl", mine)
    assert ran.verdicts == ["fail", "fail"] and ran.out.count("rerun: ") == 1, ran.out
    assert words in ran.out
    assert ("would pass" in ran.out) == (gain == "1")


@pytest.mark.parametrize(
    ("in_f32", "in_others", "causes"),
    [
        ("y[:, -1] = y[:, -1] * noise[:, -1] + 1", "y *= 1 + noise", 2),
        ("y *= 1 + noise / 1e4", "y *= 1 + noise", 2),  # a harmless difference hides no real fault
        ("y[:, ::2] = 0", "y *= 1 + noise", 2),
        ("y *= 1 + noise", "y *= 1 + noise", 1),
        ("y *= 1 + 30 / x.shape[1]", "y *= 1 + 30 / x.shape[1]", 1),
    ],
)
def test_faults_without_a_name_are_parted_by_how_and_where(
    gate, impl, vectors, in_f32, in_others, causes
):
    mine = impl(f"""
        @kernelgate.kernel("softmax")
        def mine(x):
            y = np.exp(x.astype("f8") - x.max(1, keepdims=True))
            y, noise = y / y.sum(1, keepdims=True), np.random.default_rng(0).random(x.shape)
            if x.dtype == np.float32:
                {in_f32}
            else:
                {in_others}
            return y.astype(x.dtype)
    """)
    ran = gate("run", vectors("softmax/*/tails/[359]x???"), "--impl", mine)
    assert set(ran.verdicts) == {"fail"} and "looks like" not in ran.out
    assert ran.out.count("rerun: ") == causes, ran.out


def test_ties_in_another_order_hide_no_wrong_weight(gate, impl, vectors):
    mine = impl("""
        from kernelgate.kernels.cpu.router import router

        @kernelgate.kernel("router")
        def mine(logits, k, ids, weights):
            router(logits[:, ::-1], ids, weights, k=k)
            ids[:] = logits.shape[1] - 1 - ids
            weights *= 1 + np.arange(k) / 7 * (logits.shape[1] > 100)
    """)
    ran = gate(
        "run",
        vectors("router/f32/all-equal/t11-e8-k2", "router/f32/s*/t11-e512-k10"),
        "--impl",
        mine,
    )
    causes = ran.out.split("rerun: ")[:-1]
    assert ["ties with it" in one for one in causes].count(True) == 1, ran.out
    assert [" at weights[" in one for one in causes].count(True) == 1, ran.out


def test_a_temporary_path_or_a_digest_makes_no_new_cause():
    lines = (
        "CompileException: /tmp/tmpju6wjb1m/acf7d53ea9.cu(1419): no Ring in f0e1d2c3b4",
        "CompileException: /tmp/tmph52g42cx/1377a85534.cu(1420): no Ring in 1377a85534",
        "CompileException: /tmp/tmph52g42cx/1377a85534.cu(1420): no Tile in 1377a85534",
    )
    first, same, other = map(without_numbers, lines)
    assert first == same != other
