import itertools
from importlib.util import find_spec

import numpy as np
import pytest
from conftest import cases
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from kernelgate.gen.audit.trials import outputs_of
from kernelgate.gen.build import build_case
from kernelgate.gen.define import popular
from kernelgate.gen.define.operation import call
from kernelgate.gen.ops.router import router
from kernelgate.gen.ops.router.cases import REQUIRED_KINDS, RouterGeometry, at_shape
from kernelgate.kernels.cpu.router import router as cpu_router

SCORINGS = st.sampled_from(["softmax", "sigmoid"])
BIASES = st.floats(-2, 2, width=32, allow_subnormal=False) | st.just(-np.inf)


def rule_for(logits, k, profile="ordered", **options):
    case = {"logits": np.array(logits, np.float32, ndmin=2), "k": k, **options}
    (rule,) = call(router.expect, case, profile).rules
    return rule


def judge(rule, ids, weights=None):
    """By default with the weights that belong to the ids."""
    ids = np.array(ids, np.int32, ndmin=2)
    if weights is None:
        weights = rule.weight_bounds(ids % rule.key.shape[1])[0]
    with np.errstate(all="ignore"):
        return rule.judge({"ids": ids, "weights": np.array(weights, np.float32, ndmin=2)})


def test_the_reference_on_a_worked_example():
    # Scores are 1/2, 1/2 | 3/4, 1/10 | 1/4, 1/4. The bias lifts the last group over the second.
    logits = np.log([[1, 1, 3, 1 / 9, 1 / 3, 1 / 3]])
    bias = np.array([0, 0, 0, 0, 0, 0.4])
    got = router.reference(logits, 3, bias, "sigmoid", scale=2.5, groups=3, top_groups=2)
    assert got["ids"].tolist() == [[5, 0, 1]]
    np.testing.assert_allclose(got["weights"], [[0.5, 1, 1]])


@pytest.mark.parametrize(
    ("ids", "ordered", "unordered"),
    [
        ([3, 1], None, None),
        ([1, 3], "wrong order at ids[0,0]: got 1, but 3 has a larger key", None),
        ([3, 2], "wrong choice at ids[0,1]: got 2, but 1 ties with it", None),
        ([3, 0], "got 0, but 1 has a larger key", "got 0, but 1 has a larger key"),
        ([3, 3], "repeated id at ids[0,1]", "repeated id"),
        ([3, -1], "got -1, want 0 to 3", "out of range"),
        ([4, 1], "got 4, want 0 to 3", "out of range"),
    ],
)
def test_the_rule_says_what_is_wrong_with_ids(ids, ordered, unordered):
    for profile, words in ("ordered", ordered), ("unordered", unordered):
        finding = judge(rule_for([0, 1, 1, 2], 2, profile), ids)
        assert finding.passed == (words is None)
        assert (words or "") in str(finding)


def test_only_keys_that_float32_cannot_tell_apart_may_swap():
    assert judge(rule_for([2, 2 + 2**-22], 1), [0]).passed
    assert not judge(rule_for([2, 2 + 2**-18], 1), [0]).passed
    assert judge(rule_for([0, -100, -90], 2), [0, 1]).passed  # both under 2^-126
    assert not judge(rule_for([0, -100, -100], 2), [0, 2]).passed


def test_weights_stay_paired_with_their_ids():
    rule = rule_for(np.log([1, 3, 0.5]), 2, "unordered")
    assert judge(rule, [0, 1], [0.25, 0.75]).passed
    assert "for id 0" in str(swapped := judge(rule, [0, 1], [0.75, 0.25]))
    assert not swapped.passed
    assert not judge(rule, [0, 1], [0.25, np.nan]).passed


def test_a_nan_row_needs_only_distinct_ids():
    rule = rule_for([[0, np.nan, 1], [0, 2, 1]], 2)
    weights = [[np.nan, 7], rule.weight_bounds(np.array([[0, 1], [1, 2]]))[0][1]]
    assert judge(rule, [[2, 0], [1, 2]], weights).passed
    assert not judge(rule, [[0, 0], [1, 2]], weights).passed
    assert not judge(rule, [[2, 0], [1, 0]], weights).passed


def test_a_bias_of_minus_infinity_ranks_last():
    bias = np.array([-np.inf, -np.inf, 0, -np.inf], np.float32)
    rule = rule_for([0, 1, 2, 3], 3, scoring="sigmoid", bias=bias)
    assert judge(rule, [2, 0, 1]).passed and judge(rule, [2, 3, 1]).passed
    assert "2 has a larger key" in str(judge(rule, [0, 1, 3]))
    assert "wrong order" in str(judge(rule, [0, 2, 1]))
    assert "repeated id" in str(judge(rule, [2, 0, 0]))


def test_another_group_may_fill_in_only_where_the_best_has_too_few_finite_keys():
    bias = np.array([0, 0, 0, 0, 0, -np.inf], np.float32)
    options = {"scoring": "sigmoid", "bias": bias, "groups": 2, "top_groups": 1}
    assert judge(rule_for([0, 0, 0, 2, 1, 0], 3, **options), [3, 4, 0]).passed
    assert judge(rule_for([0, 0, 0, 2, 1, 0], 3, **options), [3, 4, 5]).passed
    assert not judge(rule_for([3, 2, 1, 0, 0, 0], 3, **options), [0, 1, 5]).passed


@pytest.mark.parametrize(
    "mistake",
    [
        "a penalty by index breaks ties",
        "the search for the best key starts at -1",
        "a chosen key is marked with -inf, which other keys may be",
    ],
)
def test_a_mistake_with_biases_fails_on_each_path(mistake):
    (model,) = (model for model in router.OPERATION.mistakes if model.name == mistake)
    failed = {}
    for case in cases("router/*/paths/*-e256-*"):
        outputs = outputs_of(model, case, "unordered")
        path = case.id.split("/")[1], case.id.split("/")[3]
        failed[path] = failed.get(path) or not case.judge(profile="unordered", **outputs)
    assert len(failed) == 8 and all(failed.values()), failed


def test_every_popular_router_has_a_case_in_each_type():
    found = set()
    for case in cases("router/*/popular/*/t13-*"):
        logits = case.inputs["logits"]
        routing = popular.Routing(logits.shape[1], bias="bias" in case.inputs, **case.params)
        found.add((routing, logits.dtype.name))
    assert found == set(itertools.product(popular.ROUTERS, ["float32", "bfloat16"]))


def test_vanishing_sigmoid_scores_need_only_finite_weights():
    rule = rule_for([-20, -30], 2, scoring="sigmoid")
    assert judge(rule, [0, 1], [0, 0]).passed
    assert "want any finite weight" in str(judge(rule, [0, 1], [np.nan, 0]))


def test_each_profile_of_the_chain_admits_what_the_one_before_it_does():
    chain = ["ordered", "unordered", "unclamped", "fast", "bf16"]
    models = [*router.OPERATION.variants, *router.OPERATION.mistakes]
    first_passes = set()
    for case in cases("router/*/paths/sigmoid/biased/*-e16-*"):
        for model in models:
            outputs = outputs_of(model, case, "ordered")
            passes = [bool(case.judge(profile=profile, **outputs)) for profile in chain]
            assert passes == sorted(passes), (case.id, model.name)
            first_passes.add(sum(passes))
    assert first_passes == {0, 1, 2, 3, 4, 5}


def test_only_a_sum_that_can_vanish_may_give_nan():
    nan = [np.nan, np.nan]
    for logit, first in (-200, "unclamped"), (-30, "fast"), (-8, "bf16"), (-2, None):
        chain = ["unordered", "unclamped", "fast", "bf16"]
        rules = (rule_for([logit] * 2, 2, profile, scoring="sigmoid") for profile in chain)
        passes = (
            p for p, rule in zip(chain, rules, strict=True) if judge(rule, [0, 1], nan).passed
        )
        assert next(passes, None) == first


@pytest.mark.parametrize(
    ("profile", "chosen", "weight"),
    [("unclamped", 0, 0.5), ("logit_bias", 1, 1 / (1 + np.exp(-2.5))), ("logit_keys", 1, 0.880797)],
)
def test_the_profile_says_where_the_bias_goes(profile, chosen, weight):
    # On the scores the keys are 1.5 and 1.38; on the logits they are 1 and 2.5.
    bias = np.array([1, 0.5], np.float32)
    rule = rule_for([0, 2], 1, profile, scoring="sigmoid", bias=bias, renormalize=False)
    assert judge(rule, [chosen], [weight]).passed
    assert not judge(rule, [chosen], [weight * 1.0001]).passed
    assert not judge(rule, [1 - chosen]).passed


@given(arrays(int, 8, elements=st.integers(0, 3), fill=st.nothing()), st.integers(1, 4))
def test_unordered_admits_exactly_the_choices_that_some_tie_break_gives(bias, top_groups):
    keys, legitimate = bias.reshape(4, 2), set()
    for kept in itertools.combinations(range(4), top_groups):
        if sorted(keys[list(kept)].sum(1)) == sorted(keys.sum(1))[-top_groups:]:
            experts = [2 * group + i for group in kept for i in (0, 1)]
            best = sorted(bias[experts])[-2:]
            choices = itertools.combinations(experts, 2)
            legitimate |= {ids for ids in choices if sorted(bias[list(ids)]) == best}
    options = {"bias": bias.astype(np.float32), "groups": 4, "top_groups": top_groups}
    rule = rule_for([0] * 8, 2, "unordered", scoring="sigmoid", **options)
    admitted = {ids for ids in itertools.combinations(range(8), 2) if judge(rule, ids).passed}
    assert admitted == legitimate


@given(arrays(int, 8, elements=st.integers(0, 3), fill=st.nothing()), st.integers(1, 4))
def test_ordered_admits_one_answer_where_ties_are_exact(logits, top_groups):
    options = {"groups": 4, "top_groups": top_groups}
    rule = rule_for(logits, 2, **options)
    admitted = [list(ids) for ids in itertools.permutations(range(8), 2) if judge(rule, ids).passed]
    assert admitted == router.reference(logits[None], 2, **options)["ids"].tolist()


@settings(max_examples=150)
@given(
    arrays(np.float32, (3, 12), elements=st.floats(-120, 120, width=32)),
    st.none() | arrays(np.float32, 12, elements=BIASES),
    st.integers(1, 4),
    SCORINGS,
    st.booleans(),
    st.sampled_from([(1, 1), (3, 1), (4, 2), (6, 5)]),
)
def test_float32_passes_on_any_input(logits, bias, k, scoring, renormalize, grouping):
    options = {"bias": bias, "scoring": scoring, "renormalize": renormalize, "scale": 2.5}
    options["groups"], options["top_groups"] = grouping
    ids, weights = np.empty((3, k), np.int32), np.empty((3, k), np.float32)
    cpu_router(logits, ids, weights, k=k, **options)
    assert (finding := judge(rule_for(logits, k, **options), ids, weights)).passed, finding


@settings(max_examples=15)
@given(st.data(), st.integers(1, 9), st.integers(1, 5), st.integers(2, 5), st.booleans())
def test_float32_passes_at_any_shape(data, tokens, groups, size, bias):
    top = data.draw(st.integers(1, groups))
    k, scoring = data.draw(st.integers(1, top * size)), data.draw(SCORINGS)
    options = {"scoring": scoring, "bias": bias, "groups": groups, "top_groups": top}
    for draft in at_shape(RouterGeometry(tokens, groups * size, k=k, dtype="f32", **options)):
        case = build_case(router.OPERATION, draft, 0)
        ids, weights = np.empty((tokens, k), np.int32), np.empty((tokens, k), np.float32)
        cpu_router(**case.inputs, ids=ids, weights=weights, **case.params)
        case.check(ids=ids, weights=weights)


@pytest.mark.parametrize("kind", REQUIRED_KINDS)
def test_required_cases_hold_weights_within_1e_5(kind):
    for case in cases(f"router/*/{kind}/t64-e512-k10"):
        (rule,) = case.rules["ordered"]
        want, bound = rule.weight_bounds(router.reference(case.inputs["logits"], 10)["ids"])
        assert (bound < 1e-5 * want).all()
        np.testing.assert_allclose(want.sum(axis=1), 1)


def test_a_case_reaches_the_clamp_exactly_where_the_proof_says_that_one_can():
    reached = []
    for case in cases("router/*/clamp/*"):
        weights = router.reference(**case.inputs, **case.params)["weights"]
        reached.append(weights.sum(axis=1).min() < 0.999)
        assert ("unreachable" not in case.notes[0]) == reached[-1]
    assert reached == [False, True, True]


def test_show_prints_the_proof(gate, vectors):
    path = vectors("router/*/twelve-way-tie/*")
    proof = "the sum is at least 10/512 >= 2^-14, so the clamp is unreachable"
    assert proof in gate("show", path).out


@pytest.mark.parametrize(("profile", "verdict"), [("ordered", "fail"), ("unordered", "pass")])
def test_a_router_whose_ties_go_to_the_largest_index(gate, vectors, impl, profile, verdict):
    kernel = impl(f"""
        @kernelgate.kernel("router", profile="{profile}")
        def router(logits, ids, weights, *, k):
            x = logits.astype(np.float32)
            ids[:] = np.argsort(x, kind="stable")[:, ::-1][:, :k]
            weights[:] = np.exp(np.take_along_axis(x, ids, 1))
            weights /= weights.sum(axis=1, keepdims=True)
    """)
    ran = gate("run", vectors("router/*/twelve-way-tie/*"), "--impl", kernel)
    assert ran.verdicts == [verdict] * 2
    assert ran.status == (verdict == "fail")
    assert ("the smallest index wins" in ran.out) == (verdict == "fail")


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("transformers"), reason="needs torch and transformers")
def test_pytorch_and_transformers_pass(gate, family):
    assert gate("run", family("router"), "--impl", "torch").status == 0
    ran = gate("run", family("router"), "--impl", "transformers")
    assert ran.status == 0, ran.out + ran.err
    assert ran.verdicts.count("pass") >= 100


@pytest.mark.parametrize(
    ("pattern", "fault"),
    [
        ("router/*/groups-6-of-8/*", lambda a: {"top_groups": 4}),
        ("router/*/wide-*/negative-bias/*", lambda a: {"bias": np.maximum(a["bias"], -1)}),
    ],
)
def test_a_limit_that_no_popular_model_reaches_is_caught(pattern, fault):
    for case in cases(pattern):
        for change in {}, fault(case.inputs):
            outputs = {n: np.empty(one.shape, one.dtype) for n, one in case.outputs.items()}
            cpu_router(**case.inputs | case.params | change, **outputs)
            assert bool(case.judge(**outputs)) != bool(change), case.id
