"""A fault that is on no list gets a true description, or none."""

from functools import cache
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest

from kernelgate.catalog import load_catalog
from kernelgate.dtypes import BF16
from kernelgate.gen.audit.describe import describe
from kernelgate.gen.registry import operations
from kernelgate.kernels.cpu import rope as cpu_rope
from kernelgate.kernels.cpu.attention import merge_attention, paged_attention
from kernelgate.reader import VectorFile
from kernelgate.run.hunt.held import Held
from kernelgate.run.hunt.points import Points, Wish
from kernelgate.tiled import corner

F32 = np.float32
ROWS = [{"rows": rows, "n": n} for rows, n in ((3, 96), (5, 200), (4, 130), (7, 256))]
HEADS = [{"batch": 1, "tokens": n, "heads": 6, "head_dim": 8 * n} for n in (2, 3, 4)]


@cache
def held(op, *kinds, **options):
    points = Points(load_catalog().space(op), "f32", False)
    shapes = product(HEADS if op == "rope" else ROWS, ["f32", "f16"])
    every = (points.defaults | options | shape | {"dtype": dtype} for shape, dtype in shapes)
    offers = (one for values in every for one in points.offers(values) if one.kind in kinds)
    return Held(points.space, 0, [one.build(0, "f32") for one in offers])


def described(vectors, kernel):
    wrong = {}
    for case in map(vectors.read, vectors.entries):
        with np.errstate(all="ignore"):
            got = kernel(**case.inputs, **case.params)
            got = {name: got[name].astype(case.outputs[name].dtype) for name in got}
        if not case.judge(**got):
            wrong[case.id] = got
    assert len(wrong) > 2
    return set(describe(vectors, "f32", wrong).values()) - {None}


def rmsnorm(**changes):
    def kernel(x, weight, eps, weight_offset=0.0):
        def step(name, value):
            return changes.get(name, lambda value: value)(value)

        x, gain = x.astype(F32), step("weight", weight.astype(F32)) + F32(weight_offset)
        mean = step("squares", x * x).sum(axis=1, keepdims=True) / F32(x.shape[1])
        rstd = step("rstd", 1 / np.sqrt(mean + F32(step("eps", eps))))
        return {"y": step("y", x * rstd * gain)}

    return kernel


def past(values, start, change):
    return np.where(np.arange(values.shape[-1]) < start, values, change(values))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"eps": lambda _: 1e-4}, "behaves as if eps were 1e-4"),
        ({"squares": lambda s: s[:, :-64]}, "the sum of `squares` lacks its last 64 terms"),
        ({"squares": lambda s: s[:, :-20]}, "the sum of `squares` lacks its last 20 terms"),
        ({"rstd": lambda r: r.astype(BF16).astype(F32)}, "`rstd` is rounded to bf16"),
        ({"y": lambda y: y * F32(1.03)}, "behaves as if y were multiplied by 1.03"),
        (
            {"weight": lambda w: past(w, 64, np.ones_like)},
            "where it is wrong: behaves as if weight were all 1",
        ),
    ],
)
def test_a_change_of_the_formula_is_described(changes, words):
    assert described(held("rmsnorm", "model", "tiny"), rmsnorm(**changes)) == {words}


def test_an_option_without_effect_is_named():
    def kernel(weight_offset, **case):
        return rmsnorm()(**case)

    names = described(held("rmsnorm", "model", weight_offset=0.5), kernel)
    assert names == {"the option `weight_offset` has no effect"}


def rope(change=lambda q: q, **wrong):
    def kernel(q, k, positions, **options):
        outputs = {"q_out": np.empty_like(q), "k_out": np.empty_like(k)}
        cpu_rope.rope(q, k, positions, **outputs, **options | wrong)
        return outputs | {"q_out": change(outputs["q_out"])}

    return kernel


@pytest.mark.parametrize(
    ("kernel", "words"),
    [
        (rope(lambda q: q[:, :, [3] * 6]), "q_out holds the values of head 3"),
        (rope(theta=50000.0), "behaves as if theta were 50000"),
    ],
)
def test_an_operation_without_steps_is_described_too(kernel, words):
    assert described(held("rope", "model", "first-tokens"), kernel) == {words}


@pytest.mark.parametrize(
    "changes",
    [
        {"y": lambda y: y + np.random.default_rng(0).normal(size=y.shape) / 100},
        {"rstd": lambda r: r * np.random.default_rng(r.size).uniform(0.9, 1.1, r.shape)},
        {"y": lambda y: y * (1 + 3 / y.shape[1])},  # each case alone has a constant gain
        {"y": lambda y: y + y**3 / 1000},
        {"y": lambda y: past(y, 90, np.zeros_like)},
    ],
)
def test_what_no_guess_predicts_gets_no_description(changes):
    assert described(held("rmsnorm", "model", "tiny"), rmsnorm(**changes)) == set()


def test_a_row_that_is_not_stored_is_not_blamed_on_the_slots():
    space = load_catalog().space("kv_append")
    points = Points(space, space.signature.profiles[0], False)
    wishes = (Wish(0, {"dtype": "f32"}, 0, seed, (), {}, False) for seed in range(6))
    vectors = Held(space, 0, [one.case for one in map(points.draw, wishes) if one])
    wrong = {}
    for case in map(vectors.read, vectors.entries):
        if not case.judge(**{name: case.inputs[name] for name in case.outputs}):
            wrong[case.id] = {name: case.tiles[name].tile for name in case.outputs}
    assert len(wrong) > 2
    names = set(describe(vectors, case.profiles[0], wrong).values()) - {None}
    assert all(name.endswith("keeps its old values") for name in names)


def explained(path, function, **changes):
    """The names of a bundled kernel's failures, where some of its arguments are changed."""
    wrong = {}
    with VectorFile(path) as vectors, np.errstate(all="ignore"):
        for case in map(vectors.read, vectors.entries):
            given = case.inputs | case.params
            new = {name: change(SimpleNamespace(**given)) for name, change in changes.items()}
            got = {name: np.empty(one.shape, one.dtype) for name, one in case.outputs.items()}
            function(**given | new, **got)
            if not case.judge(**got):
                wrong[case.id] = {n: got[n][corner(one.tile)] for n, one in case.outputs.items()}
        names = load_catalog().diagnose(vectors, case.profiles[0], wrong, ())
    assert len(wrong) > 2
    return set(names.values()) - {None}


def last_page_twice(a):
    last = (a.kv_lens[:, None] - 1) // a.k_cache.shape[1]
    entries = np.arange(a.page_table.shape[1])
    return np.take_along_axis(a.page_table, entries - (entries == last) * (last > 0), axis=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("table", "words"),
    [
        (last_page_twice, "the last page of each sequence is replaced by that of the entry before"),
        # Most small cases have two sequences, where the next is also the one before.
        (lambda a: np.roll(a.page_table, -1, 0), "page_table is read from the next sequence"),
        # No guess is right, though several are where the cache has one page.
        (lambda a: a.page_table // 3, None),
    ],
)
def test_a_wrong_page_is_named_truly_or_not_at_all(vectors, table, words):
    path = vectors("paged_attention/f16/*/*x??-*", "paged_attention/f16/*/*x???-*")
    assert explained(path, paged_attention, page_table=table) == {words} - {None}


def test_one_description_replaces_a_mistake_that_matches_only_some_cases(vectors):
    path = vectors("merge_attention/f32/*")
    names = explained(path, merge_attention, part_lse=lambda a: a.part_lse * F32(np.log2(np.e)))
    assert names == {"behaves as if `part_lse` were multiplied by log2(e)"}


def test_a_model_follows_new_indices_in_a_case_of_the_same_shape():
    """Models share one reading of the formula, which holds the values of its integers."""
    append = operations()["kv_append"].variants[0].compute
    rows, cache = np.ones((1, 1, 2), F32), np.zeros((1, 4, 1, 2), F32)
    for slot in 1, 3:
        new = append(k=rows, v=rows, slots=np.array([slot]), k_cache=cache, v_cache=cache)
        assert np.flatnonzero(new["k_cache"][0, :, 0, 0]).tolist() == [slot]
