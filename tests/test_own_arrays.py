"""`case_from` and `save`."""

from dataclasses import replace

import numpy as np
import pytest
from conftest import cases, first_case
from one_path import run

import kernelgate
from kernelgate import GateError, Mismatch
from kernelgate.dtypes import BF16, F16, F32
from kernelgate.gen import case_from, operation, save
from kernelgate.gen.build import build_case
from kernelgate.gen.registry import operations

X = np.random.default_rng(0).normal(size=(3, 40)).astype(F32)
WEIGHT = X[0] + 3


def normed(x, weight, eps):
    return x / np.sqrt((x * x).mean(axis=1, keepdims=True) + eps) * weight


def test_a_case_checks_at_once_and_keeps_its_own_copy():
    x = X.copy()
    case = case_from("rmsnorm", x=x, weight=WEIGHT, eps=np.float32(0.25), weight_offset=0.0)
    x[:] = 0
    assert case.params == {"eps": 0.25}
    case.check(y=normed(X, WEIGHT, F32.type(0.25)))
    with pytest.raises(Mismatch):
        case.check(y=normed(X, WEIGHT, F32.type(0.24)))


def test_pytorch_tensors_go_in_and_are_checked():
    torch = pytest.importorskip("torch")
    x = torch.tensor(X.T.copy(), dtype=torch.bfloat16, requires_grad=True).T
    w = torch.tensor(X, dtype=torch.bfloat16)
    case = case_from("gemm", x=x, w=w)
    assert case.inputs["x"].dtype == BF16
    assert case.judge(y=x @ w.T) and not case.judge(y=x @ w.T * 1.02)


def test_a_users_operation_takes_arrays_too():
    @operation(x="rows n", y="rows n")
    def damped(x, *, rate=0.5):
        return x * np.exp(-rate * x * x)

    case = case_from(damped, x=X.astype(F16))
    assert case.judge(y=damped(X.astype(F16).astype(F32)).astype(F16))
    assert not case.judge(y=X.astype(F16))


def test_saved_cases_run_and_replace_only_their_like(gate, tmp_path, vectors):
    both = [case_from("rmsnorm", x=x, weight=WEIGHT, eps=1e-5) for x in (X, 2 * X)]
    save(tmp_path / "mine.h5", both[0])
    save(tmp_path / "mine.h5", *both, both[0])
    assert gate("run", "mine.h5", "--impl", "cpu").verdicts == ["pass"] * 2
    golden = vectors("rmsnorm/f32/basic/*")
    with pytest.raises(GateError, match="replaces only what it wrote"):
        save(golden, *both)
    assert all("basic" in case.id for case in kernelgate.load(golden))


@pytest.mark.parametrize("op", [op for op in operations() if op != "sample"])
def test_the_inputs_of_a_default_case_are_taken(op):
    def size(draft):
        return sum(np.prod([n or 1 for n in shape]) for shape in draft.repeated.values())

    drafts = sorted(operations()[op].drafts(), key=size)
    small = [draft for draft in drafts if size(draft) < 1 << 18] or drafts[:1]
    for draft in small[len(small) // 4 :: len(small) // 3 + 1]:
        usual = build_case(operations()[op], draft, 0)
        case = case_from(op, **usual.inputs, **usual.params)
        assert {n: one.shape for n, one in case.outputs.items()} == {
            n: one.shape for n, one in usual.outputs.items()
        }, draft.id


def test_int8_operands_are_held_to_their_axes():
    a, scale = X.astype("i1"), np.ones((3, 1), F32)
    given = {"a": a, "b": a, "b_scale": scale, "granularity": "row", "out_dtype": "bf16"}
    assert case_from("scaled_gemm", a_scale=scale, **given).outputs["y"].shape == (3, 3)
    with pytest.raises(GateError, match="a_scale has 1 along rows, where 3 must be"):
        case_from("scaled_gemm", a_scale=scale[:1], **given)


@pytest.mark.parametrize(
    ("op", "changes", "cause"),
    [
        ("rms_norm", {}, "there are .*rmsnorm"),
        (
            "rmsnorm",
            {"gamma": WEIGHT},
            "no gamma; it takes x, weight, eps, and optionally residual",
        ),
        ("rmsnorm", {"eps": None}, "eps must be given"),
        ("rmsnorm", {"y": X}, "give the output y to the case's check"),
        ("rmsnorm", {"eps": "small"}, "eps: 'small' is not a valid float"),
        ("rmsnorm", {"x": X.astype(float)}, "x has type f64, but must be f32 or f16 or bf16"),
        ("rmsnorm", {"weight": WEIGHT.astype(F16)}, "weight has type f16, but must be f32"),
        ("rmsnorm", {"weight": WEIGHT[:7]}, r"7 along n, where 40 must be; .* x \[rows, n\]"),
        ("rmsnorm", {"weight": WEIGHT * np.nan}, "any output would pass"),
        ("rmsnorm", {"x": X[:, :0], "weight": WEIGHT[:0]}, "x is empty"),
        ("rmsnorm", {"x": X[None]}, r"x has shape \[1, 3, 40\]; the axes are x \[rows, n\]"),
    ],
)
def test_a_wrong_name_type_or_shape_is_told_the_right_ones(op, changes, cause):
    with pytest.raises(GateError, match=cause):
        case_from(op, **{"x": X, "weight": WEIGHT, "eps": 1e-5} | changes)


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("kv_lens", lambda a: a + 99, "past a page table"),
        ("kv_lens", lambda a: a.astype(np.int64), "kv_lens has type i64, but must be i32"),
        ("page_table", lambda a: a + 99, "page_table must lie from"),
        ("q_offsets", lambda a: a[::-1], "q_offsets must ascend from 0 to 2"),
    ],
)
def test_a_batch_that_is_not_whole_is_refused(name, change, cause):
    (case,) = cases("paged_attention/f32/basic/decode/*")
    with pytest.raises(GateError, match=cause):
        case_from(case.op, **case.inputs | {name: change(case.inputs[name])}, **case.params)


@pytest.mark.parametrize(
    ("pattern", "name", "change", "cause"),
    [
        ("scaled_gemm/*-block*", "b_scale", lambda a: np.tile(a, (2, 1)), "b_scale has shape"),
        ("kv_append/*/padded/e4m3/*", "k_scale", lambda a: None, "e4m3 caches come with"),
        ("kv_append/*/padded/*", "slots", lambda a: a * 0, "slots must be distinct"),
        (
            "rope_apply/f32/*",
            "cos",
            lambda a: a + np.eye(*a.shape, dtype=a.dtype),
            "pair i",
        ),
        ("rope/f32/*", "positions", lambda a: a + (1 << 20), "positions must lie from 0"),
        ("gated_delta_rule/f16/*", "g", np.exp, "g is the decay's logarithm"),
        ("filter_logits/f32/*", "min_p", lambda a: a + 2, "min_p must lie from 0 to 1"),
    ],
)
def test_inputs_that_break_the_contract_are_refused(pattern, name, change, cause):
    case = first_case(pattern)
    with pytest.raises(GateError, match=cause):
        case_from(case.op, **case.inputs | {name: change(case.inputs[name])}, **case.params)


def test_no_option_is_guessed_or_dropped():
    q, positions = X[None, :, None], np.arange(3, dtype="i4")[None]
    for scaling, cause in (
        ({"type": "yarn", "factor": 4}, "lacks original_max_position_embeddings"),
        ({"type": "linear", "factor": 4, "rope_theta": 5e5}, "has no key rope_theta"),
    ):
        with pytest.raises(GateError, match=cause):
            case_from("rope", q=q, k=q, positions=positions, theta=1e4, scaling=scaling)
    with pytest.raises(GateError, match="mxfp4 has groups of 32"):
        case_from("scaled_quant", x=X, format="mxfp4", group=8)


def test_a_sampler_is_judged_by_frequencies_or_not_at_all():
    def draws(rows):
        zeros = np.zeros(rows, F32)
        settings = {"temperature": zeros + 1, "top_p": zeros + 1, "min_p": zeros}
        logits = np.resize(X, (rows, X.shape[1]))
        return case_from("sample", logits=logits, top_k=zeros.astype("i4"), **settings, seed=1)

    logits = draws(3000).inputs["logits"]
    noise = np.random.default_rng(0).gumbel(size=logits.shape)
    assert draws(3000).judge(ids=(logits + noise).argmax(axis=1).astype("i4"))
    assert not draws(3000).judge(ids=logits.argmax(axis=1).astype("i4"))
    with pytest.raises(GateError, match="frequencies"):
        draws(3)


def test_no_profile_is_kept_that_zeros_would_pass():
    x = np.random.default_rng(0).normal(size=(4, 4096)).astype(np.float32)
    assert case_from("softmax", x=(4 * x).astype(BF16), scale=10.0).profiles == ["f32"]
    with pytest.raises(GateError, match="even an output of zeros"):
        case_from("softmax", x=x + np.float32(1e8))


def test_the_same_bytes_in_another_shape_are_another_case(tmp_path):
    bits = X.astype(F16)
    both = [case_from("softmax", x=x) for x in (bits, bits.reshape(6, 20))]
    assert len({case.id.rpartition("/")[2] for case in both}) == 2
    with pytest.raises(GateError, match="two different cases are called"):
        save(tmp_path / "mine.h5", both[0], replace(both[1], id=both[0].id))
    assert not (tmp_path / "mine.h5").exists()


def test_two_operations_of_one_name_are_not_saved_together(tmp_path):
    def named(**axes):
        @operation(**axes)
        def twice(x):
            return 2 * x

        return case_from(twice, x=X)

    with pytest.raises(GateError, match="two different operations are called"):
        save(tmp_path / "mine.h5", named(x="rows n", y="rows n"), named(x="rows n", z="rows n"))


def test_padding_may_hold_nan():
    for pattern, names, padding in (
        ("paged_attention/f32/basic/decode/*", "q", {"kv_lens": 0}),
        ("gated_delta_rule/f32/ordinary/*", "q k v g beta", {"slots": -1}),
    ):
        case = first_case(pattern)
        inputs = {name: array.copy() for name, array in case.inputs.items()}
        ((key, value),), end = padding.items(), inputs.get("offsets", inputs.get("q_offsets"))[1]
        inputs[key][0] = value
        for name in names.split():
            inputs[name][:end] = np.nan
        own = case_from(case.op, **inputs, **case.params)
        assert own.judge(**run(own)) and not own.judge(**run(own) | {"out": 2 * run(own)["out"]})


def test_a_batch_of_nothing_but_nan_is_refused():
    with pytest.raises(GateError, match="any output would pass"):
        case_from("rmsnorm", x=X * np.nan, weight=WEIGHT, eps=1e-5)


def sampler_case(row, top_k=0, seed=1):
    zeros = np.zeros(256, F32)
    settings = {"temperature": zeros + 1, "top_p": zeros + 1, "min_p": zeros, "seed": seed}
    logits = np.tile(np.array(row, F32), (256, 1))
    return case_from("sample", logits=logits, top_k=np.full(256, top_k, "i4"), **settings)


@pytest.mark.parametrize(("logit", "top_k"), [(np.nan, 0), (-np.inf, 0), (0, 2)])
def test_a_sampler_that_may_draw_any_token_is_refused(logit, top_k):
    with pytest.raises(GateError, match="any token would pass"):
        sampler_case([logit] * 5, top_k)


@pytest.mark.parametrize("seed", [1.5, "a", 2**70])
def test_a_seed_is_an_integer(seed):
    with pytest.raises(GateError, match="sample: seed"):
        sampler_case([1, 2], seed=seed)


def test_a_case_that_is_in_the_file_may_be_added_again(tmp_path):
    case, path = case_from("rmsnorm", x=X, weight=WEIGHT, eps=1e-5), tmp_path / "mine.h5"
    save(path, case)
    save(path, *kernelgate.load(path), case, case_from("softmax", x=X))
    assert [one.op for one in kernelgate.load(path)] == ["rmsnorm", "softmax"]


def test_a_kernel_that_works_in_place_does_not_change_what_is_saved(gate, tmp_path):
    case = case_from("rmsnorm", x=X, weight=WEIGHT, eps=0.25)
    x = case.inputs["x"]
    x[:] = normed(x, WEIGHT, F32.type(0.25))
    case.check(y=x)
    save(tmp_path / "mine.h5", case)
    assert gate("run", "mine.h5", "--impl", "cpu").verdicts == ["pass"]
