"""Formulas as kernel authors type them: masks, ignored labels, biases, optimizers, casts."""

from contextlib import suppress

import numpy as np
import pytest

from kernelgate import GateError
from kernelgate.dtypes import BF16, F32, I32, cast
from kernelgate.gen import case_from, index, operation, state, tensor
from kernelgate.gen.build import build_case
from kernelgate.gen.define.complete import completed
from kernelgate.gen.define.derive import Unbounded

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.normal(size=shape).astype(F32)


@np.errstate(all="ignore")
def passes(op, word, *kernels):
    """Whether each passes the narrow float32 cases whose ids hold the word."""
    op, found = completed(op), []
    for draft in op.drafts():
        if "/f32/" in draft.id and word in draft.id and int(draft.id.rpartition("x")[2]) < 2000:
            with suppress(Unbounded):
                found.append(build_case(op, draft, 0))
    assert found
    return [all(c.judge(y=cast(kernel(**c.inputs), F32)) for c in found) for kernel in kernels]


def _softmax(s):
    e = np.exp(s - s.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


@pytest.mark.parametrize("shows", [True, False])
def test_masks_hide_whole_blocks_and_meet_low_values(shows):
    @operation(x="rows n", mask=tensor("rows n", "bool"), y="rows n")
    def masked(x, mask):
        return _softmax(np.where(mask if shows else ~mask, x, -np.inf))

    def by_blocks(x, mask):
        is_lost = x.shape[1] > 64 and ~(mask[:, :64] == shows).any(-1, keepdims=True)
        return np.where(is_lost, np.nan, masked(x, mask))

    def filled(x, mask):
        return _softmax(np.where(mask == shows, x, -1e4))

    assert passes(masked, "mask-", masked, by_blocks, filled) == [True, False, False]


@pytest.mark.parametrize(
    ("counts", "value"),
    [(lambda i: i != -100, -100), (lambda i: i[:, None][:, 0] >= 0, -1), (lambda i: i > 0, None)],
)
def test_an_index_holds_what_the_formula_tests_it_for(counts, value):
    @operation(x="rows n", labels=index("rows", into="n"), y="rows")
    def picked(x, labels):
        return np.where(counts(labels), x[np.arange(len(x)), labels], 0)

    assert completed(picked).sentinels == ({("labels", value)} if value else set())
    if value:
        kernels = picked, lambda x, labels: x[np.arange(len(x)), labels]
        assert passes(picked, "labels=", *kernels) == [True, False]
        assert case_from(picked, x=normal(2, 128), labels=np.array([3, value], I32)).profiles


def test_an_accumulator_may_start_at_the_bias():
    @operation(x="rows k", w="n k", bias="n", y="rows n")
    def linear(x, w, bias):
        return x @ w.T + bias

    x, w, bias = normal(4, 1024) / 8192, normal(32, 1024) / 32, normal(32)
    case, total = case_from(linear, x=x, w=w, bias=bias), bias
    for k in range(1024):
        total = total + x[:, k, None] * w[:, k]
    assert case.judge(y=total)
    assert not case.judge(y=total * F32.type(1.002))


@operation(m=state("n"), g="n")
def moment(m, g, *, beta=0.999):
    return beta * m + (1 - beta) * g


def test_a_kernel_may_fold_its_parameters_in_float32():
    case = case_from(moment, m=(m := np.zeros(64, F32)), g=(g := normal(64)))
    assert case.judge(m=moment(m, g, beta=F32.type(0.999)))
    assert not case.judge(m=moment(m, g * F32.type(1.002)))


@pytest.mark.parametrize("last", [0, 1])
def test_a_computed_state_may_lose_the_sign_of_a_zero(last):
    m = np.array([-0.0, -0.0, last], F32)
    assert case_from(moment, m=m, g=m).judge(m=moment(m, m) + 0)


def test_a_cast_to_an_inputs_type_is_a_rounding_and_the_last_is_made_once():
    @operation(x="rows n", w="n", y="rows n")
    def scaled(x, w):
        return (w * (x.astype(np.float32) / 3).astype(x.dtype)).astype(x.dtype)

    @operation(x="rows n", y="rows n")
    def third(x):
        return (x.astype(np.float32) / 3).astype(x.dtype)

    x, w = cast(normal(4, 256), BF16), cast(normal(256), BF16)
    assert case_from(scaled, x=x, w=w).judge(y=scaled(x, w))
    truncated = ((x.astype(F32) / 3).view(np.uint32) >> 16).astype(np.uint16).view(BF16)
    assert not case_from(third, x=x).judge(y=truncated)


def test_the_limits_of_a_cases_type_are_refused():
    with pytest.raises(GateError, match="one formula serves every type"):
        completed(operation(x="n", y="n")(_plus_eps))


def _plus_eps(x):
    return x + np.finfo(x.dtype).eps


def test_groups_divide_the_axis_that_they_split():
    @operation(x="batch channels hw", y="batch channels hw")
    def centred(x, *, groups=32):
        grouped = x.reshape(len(x), groups, -1)
        return (grouped - grouped.mean(-1, keepdims=True)).reshape(x.shape)

    assert completed(centred).multiples == {"channels": 32}


def test_a_butterfly_gets_powers_of_two():
    @operation(x="rows n", y="rows n")
    def hadamard(x):
        (rows, n), half = x.shape, 1
        while half < n:
            a, b = np.moveaxis(x.reshape(rows, -1, 2, half), 2, 0)
            x, half = np.stack([a + b, a - b], 2), 2 * half
        return x.reshape(rows, n)

    assert {size.bit_count() for size in completed(hadamard).sizes["n"]} == {1}


def test_a_number_is_an_output_of_one_element():
    @operation(x="rows n", y="1")
    def roughness(x):
        steps = np.diff(x, axis=0)
        return np.sum(steps * steps, where=np.arange(x.shape[1]) > 0) + np.diag(x).sum()

    case = case_from(roughness, x=(x := normal(5, 9)))
    assert case.judge(y=roughness(x)[None])
    assert not case.judge(y=roughness(x[::-1])[None])
