import numpy as np
import pytest
from conftest import cases
from hypothesis import given, settings
from hypothesis import strategies as st

from kernelgate.dtypes import BF16, F32, I32, cast
from kernelgate.gen.audit.resemblance import fit
from kernelgate.gen.define.operation import call
from kernelgate.gen.ops.sampling import filter_logits, sample
from kernelgate.kernels.cpu import sampling as cpu

TIED = np.log([4, 2, 2, 2, 1])


def inputs(logits, temperature=1, top_k=0, top_p=1, min_p=0, rows=1, dtype=F32):
    return {
        "logits": cast(np.array(logits, float, ndmin=2), dtype),
        "temperature": np.full(rows, temperature, F32),
        "top_k": np.array([top_k], I32),
        "top_p": np.array([top_p], F32),
        "min_p": np.array([min_p], F32),
    }


def judged(case, probs, profile="any"):
    (rule,) = call(filter_logits.expect, case, profile).rules
    return rule.judge({"probs": np.array(probs, F32, ndmin=2)})


def keeping(case, tokens):
    z = case["logits"][0].astype(float) / (case["temperature"][0] or 1)
    terms = np.exp(z - z.max()) * np.isin(np.arange(len(z)), tokens)
    return terms / terms.sum()


def drawn_rule(case):
    return call(sample.expect, case | {"seed": 0}, "any").rules[0]


@pytest.mark.parametrize(
    ("logits", "options", "want"),
    [
        ([0.8, 0.7], {"top_k": 1}, [1, 0]),
        (np.log([0.6, 0.4]), {"temperature": 0.5, "top_p": 0.65}, [1, 0]),
        (np.log([0.6, 0.4]), {"top_p": 0.65}, [0.6, 0.4]),
        (np.log([0.4, 0.6]), {"top_p": 0}, [0, 1]),
        (np.log([5, 3, 2]), {"top_k": 2, "top_p": 0.6}, [1, 0, 0]),  # 5/8 reaches it; 5/10 does not
        (np.log([5, 3, 2]), {"top_p": 0.6, "min_p": 0.5}, [5 / 8, 3 / 8, 0]),
        ([0, -np.inf, 0], {"top_k": 3}, [0.5, 0, 0.5]),
        ([-1e30, -2e30], {}, [1, 0]),  # float64 cannot add a power to such a peak
        ([1, 3, 2], {"temperature": 0, "top_k": 2}, [0, 1, 0]),
    ],
)
def test_worked_examples(logits, options, want):
    case = inputs(logits, **options)
    np.testing.assert_allclose(filter_logits.reference(**case), [want], atol=1e-7)
    assert judged(case, want).passed
    assert not judged(case, np.roll(want, 1)).passed


@pytest.mark.parametrize(
    ("options", "tokens", "passes_in"),
    [
        ({"top_k": 2}, [0, 1], {"any", "first_ties"}),
        ({"top_k": 2}, [0, 3], {"any"}),
        ({"top_k": 2}, [0, 2, 3], {"any"}),
        ({"top_k": 2}, [0, 1, 2, 3], {"any", "all_ties"}),
        ({"top_k": 2}, [0], set()),
        ({"top_k": 2}, [1, 2], set()),
        ({"top_k": 2}, [0, 1, 4], set()),
        ({"top_p": 0.6}, [0, 1, 2], {"any", "first_ties"}),
        ({"top_p": 0.6}, [0, 1], set()),
        # Top-p sees 6 with one of the ties, and 10 with all.
        ({"top_k": 2, "top_p": 0.65}, [0], {"any", "first_ties"}),
        ({"top_k": 2, "top_p": 0.65}, [0, 1, 2, 3], {"any", "all_ties"}),
    ],
)
def test_ties_across_a_cut(options, tokens, passes_in):
    case = inputs(TIED, **options)
    passed = {p for p in filter_logits.PROFILES if judged(case, keeping(case, tokens), p).passed}
    assert passed == passes_in


def test_a_temperature_of_0_keeps_one_of_the_largest():
    case = inputs([2, 1, 2], temperature=0)
    for profile in filter_logits.PROFILES:
        rows = [1, 0, 0], [0, 0, 1], [0.5, 0, 0.5], [0, 1, 0], [0, 0, 0]
        assert [judged(case, row, profile).passed for row in rows] == [1, 1, 0, 0, 0]


@pytest.mark.parametrize(
    ("top_p", "counts"),
    [(0.6 - 2e-5, [1]), (0.6 - 9e-6, [1, 2]), (0.6 + 9e-6, [1, 2]), (0.6 + 2e-5, [2])],
)
def test_the_top_p_cut_is_open_within_1e_5(top_p, counts):
    case = inputs(np.log([0.6, 0.3, 0.1]), top_p=top_p)
    assert [n for n in (1, 2, 3) if judged(case, keeping(case, range(n))).passed] == counts


def test_a_failure_names_the_token_and_its_rank():
    case = inputs([3, 1, 2], top_k=1)
    finding = str(judged(case, keeping(case, [0, 2])))
    assert "kept, but must be 0 at probs[0,2]" in finding and "rank 2; the first 1 stay" in finding


def test_a_degenerate_row_needs_only_an_id_in_range():
    for row in [np.nan, 0], [-np.inf, -np.inf]:
        assert judged(inputs(row), [np.nan, 7]).passed
        rule = drawn_rule(inputs(row))
        assert [rule.judge({"ids": np.array([i], I32)}).passed for i in range(-1, 3)] == [
            0,
            1,
            1,
            0,
        ]


@settings(max_examples=120, deadline=None, derandomize=True)
@given(
    st.integers(0, 2**32),
    st.sampled_from([2, 5, 40, 700, 9000]),
    st.sampled_from([0.01, 1, 30]),
    st.sampled_from([F32, BF16]),
    st.sampled_from([0, 0.02, 0.7, 5]),
    st.sampled_from([0, 1, 3, 128, 129, 5000]),
    st.sampled_from([0, 0.3, 0.9, 0.9999, 1]),
    st.sampled_from([0, 0, 0.1, 1]),
)
def test_the_numpy_kernel_and_the_formula_pass_at_any_settings(
    seed, n, spread, dtype, t, k, p, ratio
):
    rng = np.random.default_rng(seed)
    logits = np.where(rng.random(n) < seed % 3 / 2.1, -np.inf, spread * rng.standard_normal(n))
    case, probs = inputs(logits, t, k, p, ratio, dtype=dtype), np.empty((1, n), F32)
    cpu.filter_logits(**case, probs=probs)
    assert judged(case, probs, "all_ties").passed and judged(case, probs).passed
    for profile in filter_logits.PROFILES:
        assert judged(case, call(filter_logits.reference, case, profile), profile).passed


def test_correct_draws_stay_far_from_the_limits():
    rng, p = np.random.default_rng(0), np.array([0.5, 0.3, 0.19, 0.01])
    rule = drawn_rule(inputs(np.log(p), rows=4000))
    used = [rule.judge({"ids": rng.choice(4, 4000, p=p).astype(I32)}).used for _ in range(300)]
    assert 0.2 < max(used) < 0.65


@pytest.mark.parametrize(
    ("n", "rows", "edit", "words"),
    [
        (2, 4000, lambda u: u * 0.85, "frequency limit"),
        (32000, 512, lambda u: np.floor(u * 256) / 256, "variety limit"),
        (2, 4000, lambda u: np.resize(u[:1999], len(u)), "rows 1,999 apart"),
    ],
)
def test_each_test_of_the_draws_has_a_fault_of_its_own(n, rows, edit, words):
    rule, u = drawn_rule(inputs(np.zeros(n), rows=rows)), np.random.default_rng(1).random(rows)
    assert rule.judge({"ids": (u * n).astype(I32)}).passed
    finding = rule.judge({"ids": (edit(u) * n).astype(I32)})
    assert not finding.passed and words in str(finding)


def test_an_open_tie_hides_no_bias_among_the_other_tokens():
    rule = drawn_rule(inputs([2, 1, 0, 0], top_k=3, rows=4000))
    rng, p = np.random.default_rng(2), np.exp([2, 1, 0]) / np.exp([2, 1, 0]).sum()
    for tokens, passes in ([0, 1, 2], True), ([0, 1, 3], True), ([1, 0, 2], False):
        assert rule.judge({"ids": rng.choice(tokens, 4000, p=p).astype(I32)}).passed == passes


def test_a_mistake_explains_its_own_probabilities_and_no_others():
    (case,) = cases("filter_logits/f32/leaders/21x256")
    tiles = {name: tiled.tile for name, tiled in case.tiles.items()}
    own, other = (
        {"probs": filter_logits.reference(**tiles, **filter_logits.WRONG[name]).astype(F32)}
        for name in ("top_k is ignored", "min_p is ignored")
    )
    assert fit(case.rules["any"], own, own).explains
    assert not fit(case.rules["any"], own, other).explains


@pytest.mark.parametrize(
    ("shape", "words"),
    [("4x100,dtype=f16", "dtype"), ("4x100,top_p=1.5", "top_p"), ("4", "2 sizes")],
)
def test_a_wrong_shape_is_refused(gate, tmp_path, shape, words):
    ran = gate("gen", "sampling", "--shape", shape, "-o", tmp_path / "out")
    assert ran.status == 2 and words in ran.err and not (tmp_path / "out").exists()


SAMPLER = """
from kernelgate.kernels.cpu import sampling

@kernelgate.kernel("sample", profile="all_ties")
def mine(logits, temperature, top_k, top_p, min_p, ids, seed):
    {}
    sampling.sample(logits, temperature, top_k, top_p, min_p, ids, seed=seed)
    {}
"""


@pytest.mark.parametrize(
    ("change", "failing"),
    [
        ("", ""),
        ("temperature = 0 * temperature", "edge-top-k zipf-top-p"),
        ("seed = 5", "edge-top-k zipf-top-p"),
        ("top_k = (top_k - 1).clip(0)", "edge-top-k"),
        ("temperature = temperature / np.float32(0.8)", "zipf-top-p"),
    ],
)
def test_one_row_is_held_to_its_frequencies(gate, impl, vectors, change, failing):
    file = vectors("sample/*/edge-top-k/1x4096", "sample/*/zipf-top-p/1x4096")
    ran = gate("run", file, "--impl", impl(SAMPLER.format(change, "")))
    failed = [case["id"].split("/")[2] for case in ran.cases if case["verdict"] != "pass"]
    assert failed == failing.split(), ran.out
    assert ("512 launches with other seeds" in ran.out) == bool(failing)


def test_rows_that_share_a_draw_fail_in_a_batch_of_three(gate, impl, vectors):
    file = vectors("sample/*/edge-plain/3x20000")
    assert gate("run", file, "--impl", impl(SAMPLER.format("", ""))).verdicts == ["pass"]
    ran = gate("run", file, "--impl", impl(SAMPLER.format("", "ids[:] = ids[0]")))
    assert ran.verdicts == ["fail"] and "rows 1 apart" in ran.out


def test_a_slow_sampler_is_judged_on_some_of_the_seeds(gate, impl, vectors):
    file, slow = vectors("sample/*/edge-top-k/1x4096"), "__import__('time').sleep(0.01)"
    right, greedy = (
        gate("run", file, "--impl", impl(SAMPLER.format(change, slow)), "--timeout", "12")
        for change in ("", "temperature = 0 * temperature")
    )
    assert right.verdicts == ["pass"] and "ran without other-seeds" in right.out
    assert greedy.verdicts == ["fail"] and "64 launches with other seeds" in greedy.out


@pytest.mark.parametrize(
    ("logits", "options", "share"),
    [
        ([0, 0, -1e4], {}, 0),
        ([1, 0, 0], {"temperature": 0.01}, 0),
        (np.log([6, 3, 1]), {"top_p": 0.9}, 0.1),
        (np.log([8, 1, 1]), {"top_k": 2}, 0.2),
    ],
)
def test_a_token_that_may_be_cut_is_not_drawn_too_often(logits, options, share):
    case = inputs(logits, rows=4000, **options)
    rule, rng = drawn_rule(case), np.random.default_rng(0)
    ids = rng.choice(3, 4000, p=keeping(case, range(3)))
    assert rule.judge({"ids": ids}).passed
    ids[: int(4000 * share) + 8] = 2
    finding = rule.judge({"ids": ids})
    assert not finding.passed and "tokens that may be cut got" in finding.detail


@pytest.mark.parametrize("name", ["", "logits", "temperature", "top_k", "top_p", "min_p"])
def test_each_of_a_few_rows_has_its_own_inputs(gate, impl, vectors, name):
    file, change = vectors("sample/f32/few-rows/*"), name and f"{name} = {name}[[0] * len({name})]"
    ran = gate("run", file, "--impl", impl(SAMPLER.format(change, "")))
    assert set(ran.verdicts) <= {"pass", "fail"} and ("fail" in ran.verdicts) == bool(name)


def test_a_sampler_that_works_only_in_place_gets_its_input_back_for_each_seed(gate, impl, vectors):
    source = SAMPLER.format("ids = top_k.copy()", "top_k[:] = ids").replace("ids, seed)", "seed)")
    source = source.replace('"all_ties"', '"all_ties", only_in_place={"ids": "top_k"}')
    ran = gate("run", vectors("sample/*/edge-top-k/1x4096"), "--impl", impl(source))
    assert ran.verdicts == ["pass"] and "other-seeds" in ran.cases[0]["guards"], ran.out
