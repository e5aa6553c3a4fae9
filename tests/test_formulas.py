"""Bounds, cases and mistakes that follow from a formula."""

from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernelgate.dtypes import BF16, F16, F32, cast
from kernelgate.gen import case_from, may_round, operation
from kernelgate.gen.audit.trials import findings, in_profile, outputs_of
from kernelgate.gen.build import build_case, build_cases
from kernelgate.gen.define.complete import completed
from kernelgate.gen.define.derive import Unbounded
from kernelgate.gen.define.draws import Draws
from kernelgate.gen.define.operation import Draft
from kernelgate.gen.define.primitives import CHAIN
from kernelgate.gen.define.reading import read
from kernelgate.gen.define.replay import replay
from kernelgate.gen.registry import operations

HERE = Path(__file__).parent
FORMULAS = operations(HERE / "formulas.py", HERE.parent / "examples" / "layernorm_op.py")
seeds = st.integers(0, 2**32)


@cache
def drafts(name):
    return FORMULAS[name].drafts()


def built(name, chosen, seed=0):
    for draft in chosen:
        with suppress(Unbounded):
            yield build_case(FORMULAS[name], draft, seed)


def assert_variants_pass(operation, case):
    for profile in case.profiles:
        for variant in in_profile(operation.variants, profile):
            outputs = outputs_of(variant, case, profile, operation)
            for finding in findings(case.rules[profile], outputs):
                assert finding.passed, f"{case.id}: {variant.name}, in {profile}: {finding}"


def is_small(draft, most=3000):
    return sum(np.prod(shape) for shape in draft.tiles.values()) < most


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMULAS)
def test_the_variants_pass_a_sample_of_the_cases(name):
    found = list(built(name, [d for d in drafts(name) if is_small(d, 12000)][::11]))
    assert len(found) > 10
    for case in found:
        assert_variants_pass(FORMULAS[name], case)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1, 11))
@pytest.mark.parametrize("name", FORMULAS)
def test_the_variants_pass_on_other_seeds(name, seed):
    for case in built(name, drafts(name), seed):
        assert_variants_pass(FORMULAS[name], case)


def test_what_a_formula_needs_is_found_by_trying_it():
    assert FORMULAS["geglu"].multiples == {"both": 2}
    assert [n for n, t in FORMULAS["rmsprop"].tensors.items() if t.between] == ["v"]
    assert FORMULAS["layernorm"].separable == ["rows"]
    assert FORMULAS["swiglu"].separable == ["rows", "n"]
    assert FORMULAS["turn"].separable == ["tokens"]  # its angles depend on the column
    assert {role.batch for role in FORMULAS["batchnorm"].roles({}).values()} == {None}


def test_options_are_tried_at_other_values():
    assert {draft.params["kind"] for draft in drafts("geglu")} == {"erf", "tanh"}
    assert {draft.params.get("limit") for draft in drafts("swiglu")} == {None, 7.0}
    assert {draft.params["eps"] for draft in drafts("layernorm")} == {1e-5, 7e-6}


def layernorm(x, weight, bias, eps, gain=1, outside=False, one_pass=False):
    x, weight, bias = (array.astype(F32) for array in (x, weight, bias))
    mean = x.mean(-1, keepdims=True)
    variance = (x * x).mean(-1, keepdims=True) - mean**2 if one_pass else x.var(-1, keepdims=True)
    with np.errstate(invalid="ignore"):
        spread = np.sqrt(variance) + eps if outside else np.sqrt(variance + eps)
    return ((x - mean) / spread * weight + bias) * F32.type(gain)


@pytest.mark.parametrize("dtype", ["f32", "f16", "bf16"])
def test_quiet_faults_of_layernorm_fail_in_each_type(dtype):
    small = (d for d in drafts("layernorm") if is_small(d) and d.id.split("/")[1] == dtype)
    found = [case for case in built("layernorm", small) if not case.id.count("many-rows")]

    def failures(**fault):
        results = ((c, layernorm(**c.inputs, **c.params, **fault)) for c in found)
        return sum(not c.judge(y=cast(y, c.outputs["y"].dtype)) for c, y in results)

    assert failures() == 0
    assert failures(gain=1.002) > len(found) / 4
    assert failures(outside=True) and failures(one_pass=True)


@pytest.mark.parametrize("dtype", ["f32", "f16", "bf16"])
def test_large_values_overflow_a_naive_sigmoid(dtype):
    chosen = (d for d in drafts("swiglu") if d.id.startswith(f"swiglu/{dtype}/large-gate/"))
    case = next(built("swiglu", chosen))
    gate, up = (case.inputs[name].astype(F32) for name in ("gate", "up"))
    with np.errstate(all="ignore"):
        right, naive = gate / (1 + np.exp(-gate)), gate * np.exp(gate) / (1 + np.exp(gate))
    assert case.judge(y=cast(right * up, case.outputs["y"].dtype))
    assert not case.judge(y=cast(naive * up, case.outputs["y"].dtype))


def test_a_case_in_which_an_overflow_changes_the_result_is_not_judged():
    x = cast(Draws(0, "squares").normal("x", (2, 64)) * 200, F16)
    with pytest.raises(Unbounded, match="no finite bound in profile half"):
        case_of(lambda x: x + 99 * x / np.sqrt((x * x).mean(-1, keepdims=True)), x)


def test_a_value_that_only_its_error_takes_past_the_range_may_overflow():
    def formula(x):
        s = (x + 200) - 200
        return s / (1 + np.exp(-s))

    x = cast(np.array([[-11.07, 1]]), F16)  # exp(11.07) fits f16, and exp(11.125) does not
    _, case = case_of(formula, x)
    with np.errstate(over="ignore"):
        y = formula(x)
    assert y[0, 0] == 0
    assert case.judge(profile="half", y=y)


def test_an_infinity_that_a_kernel_may_not_reach_keeps_its_error():
    def formula(x):
        return 1 / (1 + np.exp(2**17 - (x + 2**17)))

    # y[0] is 0, as exp(200) overflows. In bf16 the sum loses the -200, and a kernel gives 1/2.
    with pytest.raises(Unbounded, match="no finite bound in profile half"):
        case_of(formula, cast(np.array([[-200, 9000, 9000, 9000]]), BF16))
    _, case = case_of(formula, cast(np.array([[-9000, 9000, 9000, 9000]]), BF16))
    assert not case.judge(profile="half", y=cast(np.array([[0.5, 1, 1, 1]]), BF16))


def test_the_usual_faults_of_a_norm_are_among_its_mistakes():
    names = {model.name for model in FORMULAS["layernorm"].mistakes}
    assert {"eps is added outside the root", "the variance is E[x²] - E[x]²"} <= names


def test_a_case_without_a_useful_bound_in_half_gets_a_milder_twin():
    (draft,) = (d for d in drafts("layernorm") if d.id == "layernorm/bf16/offset/4x24")
    strong, mild = build_cases(FORMULAS["layernorm"], draft, 0)
    assert (strong.profiles, mild.profiles) == (["f32"], ["f32", "half"])
    assert mild.id == "layernorm/bf16/offset/mild/4x24"


def test_an_integer_that_shapes_nothing_is_varied_and_passed_by_a_size():
    def recent(x, *, window=1024, groups=8):
        rows = np.where(np.arange(x.shape[1]) < window, x, 0).reshape(len(x), groups, -1)
        return rows.sum(-1).max(-1)

    found = completed(operation(x="rows n", y="rows")(recent)).drafts()
    assert {(d.params["window"], d.params["groups"]) for d in found} == {(1024, 8), (19, 8)}
    assert "recent/f16/edges/1x1040" in {d.id for d in found}


def test_small_terms_that_a_rounded_addition_loses_add_up():
    x = cast(100 * Draws(0, "lost").normal("x", (2, 16384)), BF16)
    assert_variants_pass(*case_of(lambda x: (x + 0.05).sum(-1), x, y="rows"))


def test_a_state_keeps_its_bits_where_the_formula_does_not_write():
    case = next(built("append", drafts("append")))
    cache, places = case.inputs["cache"].copy(), case.inputs["places"]
    cache[places] = case.inputs["k"]
    assert len(set(places)) == len(places) and case.judge(cache=cache)
    idle = min(set(range(len(cache))) - set(places))
    cache[idle, 0] = np.nextafter(cache[idle, 0], np.inf)
    assert not case.judge(cache=cache)


def case_of(formula, x, y="rows n", **parts):
    made = completed(
        operation(x="rows n", y=y)(formula).using(name="f", family="f", cases=list, **parts)
    )
    return made, build_case(made, Draft("f/drawn", "", lambda _: {"x": x}), 0)


@given(seeds, st.integers(1, CHAIN), st.sampled_from([0, 1e-3, 1]), st.sampled_from([0, 0.3, 9]))
def test_the_bound_on_a_sum_holds_in_any_order(seed, n, spread, level):
    draw = Draws(seed, "sum")
    terms = level * draw.uniform("level", (4, 1)) + spread * draw.normal("terms", (4, n)) ** 3
    terms[1, 0] *= 1e7
    terms[2].sort()
    terms[3] = np.where(terms[3] > terms[3].mean(), 0.1, -0.3)
    assert_variants_pass(*case_of(lambda x: x.sum(-1), cast(terms, F32), y="rows"))


STEPS = [
    lambda a, b: a + b,
    lambda a, b: a * b,
    lambda a, b: a / (1.5 + b * b),
    lambda a, b: a - b.mean(-1, keepdims=True),
    lambda a, b: np.exp(a - a.max(-1, keepdims=True)),
    lambda a, b: np.tanh(a) * 0.7,
    lambda a, b: np.sqrt(abs(a) + 0.1) + np.log1p(b * b),
    lambda a, b: np.where(a > b, a, 0.3 * b),
    lambda a, b: np.clip(a, -1.1, np.cos(b) + 2),
    lambda a, b: may_round(a) * b.sum(-1, keepdims=True),
    lambda a, b: np.cumsum(a, -1) / a.shape[-1],
    lambda a, b: may_round(a) @ b.T @ a / a.size,
    lambda a, b: np.concatenate([a[:, 1:], -b[:, :1]], -1),
]
chains = st.lists(st.tuples(st.sampled_from(STEPS), st.integers(0, 9)), min_size=1, max_size=5)


def chained(chain, x):
    values = [x]
    for step, other in chain:
        values.append(step(values[-1], values[other % len(values)]))
    return values[-1]


@given(
    chains, seeds, st.sampled_from([F32, F16, BF16]), st.integers(1, 300), st.sampled_from([0, 3])
)
def test_correct_variants_pass_any_chain_of_steps(chain, seed, dtype, n, offset):
    x = cast(offset + Draws(seed, "chain").normal("x", (3, n)), dtype)
    with suppress(Unbounded):
        assert_variants_pass(*case_of(lambda x: chained(chain, x), x))


@pytest.mark.parametrize(
    "formula",
    [
        lambda x: np.einsum("ij,kj,kl->il", x, x, x),
        lambda x: np.einsum("...j,...j", x, x)[:, None] * np.einsum("ij->j", x),
        lambda x: np.pad(x, ((0, 0), (2, 0)), constant_values=-1)[:, :-2] + np.tril(x),
        lambda x: x.reshape(-1, 2, 3).transpose(0, 2, 1).reshape(4, 6) * x.std(0, ddof=1),
        lambda x: np.take_along_axis(x, np.arange(24).reshape(4, 6) % 5, 1) - x.min(),
        lambda x: np.logaddexp(x, 1) + 2**x + np.log2(abs(x) ** 1.3 + 1) + (x > 0) * np.round(x, 1),
        lambda x: x / np.linalg.norm(x, axis=1, keepdims=True) + np.outer(x @ x[0], x.cumsum(0)[2]),
        lambda x: np.hypot(x, x[0]) + np.trunc(3 * x) + np.log10(abs(x)),
        lambda x: np.select([x < 0, x < 1], [x[0], x * x], 7) + np.count_nonzero(x > 0, axis=0),
        lambda x: x * (x > 1).any(1)[:, None] + (x > -1).all(axis=1, keepdims=True) * x[1],
        lambda x: np.add.accumulate(x) + np.add.reduce(x) * np.minimum.reduce(x, 1, keepdims=True),
        lambda x: np.logaddexp.reduce(x) + np.logaddexp.reduce(x, axis=-1, keepdims=True),
        lambda x: np.inner(x, x) @ x + (np.vecdot(x, x) + np.tensordot(x, x[0], 1))[:, None],
        lambda x: np.tensordot(x[:, :, None] * x[0], x[:, :, None] * x[:, None], ([2, 0], [1, 0]))[
            :4
        ],
        lambda x: np.column_stack([x[:, -1], x[:, :-1]]) * np.add.reduce(np.arange(3)),
    ],
)
def test_a_formula_is_read_as_numpy_runs_it(formula):
    x = Draws(0, "reading").normal("x", (4, 6))
    program = read(operation(x="rows n", y="rows n")(formula), {"x": x})
    got = replay(program, {"x": x}, dtype=np.dtype(float))["y"]
    np.testing.assert_allclose(got, formula(x), rtol=1e-12)


def test_a_shared_error_cancels_as_the_true_one_does():
    """A row's scale is off by up to n U / 2. Through a product, that must stay a scale."""
    x = cast(Draws(0, "shared").normal("x", (2, 4096)), F32)
    w = Draws(0, "shared").integers("w", (4096, 64), -1, 1)
    _, case = case_of(
        lambda x: x / np.sqrt((x * x).mean(-1, keepdims=True)) @ w,
        x,
        y="rows 64",
        sizes={"n": [4096]},
    )
    (rule,) = case.rules["f32"]
    assert np.median(rule.bound) < 5e-4 * rule.want.std()


def test_a_rounded_factor_near_1_may_round_its_whole_row_one_way():
    @operation(x="rows n", gate="rows 1", y="rows n")
    def gated(x, gate):
        return x * may_round(1 / (1 + np.exp(-gate)))

    x = np.random.default_rng(0).normal(8, 1, (1, 3000)).astype(np.float16)
    for gate in np.arange(7.5, 8.5, 1 / 32, dtype=np.float16):
        case = case_from(gated, x=x, gate=np.full((1, 1), gate))
        case.check(y=x * np.float16(1 / (1 + np.exp(-float(gate)))))
