"""Diagnosis gives the right name for a known mistake, and none for anything else."""

import itertools
from dataclasses import replace
from functools import cache, partial

import numpy as np
import pytest

from kernelgate import Unsupported
from kernelgate.gen.audit import diagnose as diagnosis
from kernelgate.gen.audit.trials import in_profile, outputs_of
from kernelgate.gen.define.operation import Model, call
from kernelgate.gen.registry import operations
from kernelgate.kernels.cpu import act, rope
from kernelgate.reader import VectorFile
from kernelgate.tiled import Tiled, corner

F32 = np.float32


def size(entry):
    return entry.elements


def whole(case):
    """The case as a kernel gets it."""
    tiles = {name: Tiled(array, array.shape) for name, array in case.inputs.items()}
    outputs = {name: replace(layout, tile=layout.shape) for name, layout in case.outputs.items()}
    return replace(case, tiles=tiles, outputs=outputs)


@pytest.fixture(scope="module")
def names_given(family):
    """Run a model as a kernel on the smaller cases, and give each failure's name."""

    @cache
    def load(op, most):
        vectors = VectorFile(family(operations()[op].family))
        entries = (
            entry
            for entry in vectors.entries
            if entry.op == op and size(entry) < most and "out_dtype" not in entry.params
        )
        return vectors, [vectors.read(entry) for entry in entries]

    def run(op, profile, kernel, most=1 << 15):
        vectors, cases = load(op, most)
        wrong, passed = {}, set()
        for case in cases:
            if profile in case.rules and (
                got := outputs_of(Model("", kernel), whole(case), profile)
            ):
                if case.judge(profile=profile, **got):
                    passed.add(case.id)
                else:
                    wrong[case.id] = {
                        name: got[name][corner(case.outputs[name].tile)] for name in got
                    }
        return set(diagnosis.diagnose(vectors, profile, wrong, passed).values()) if wrong else set()

    return run


# Kernels as users write them, apart from the references, each with its own rounding noise.


def eager_rmsnorm(x, weight, eps, rms, **options):
    if options:
        raise Unsupported
    wide = x.astype(F32)
    return (wide / rms(wide, F32(eps))).astype(x.dtype) * weight


def mean_square(x):
    return (x * x).mean(axis=1, keepdims=True)


def eps_outside(x, eps):
    return np.sqrt(mean_square(x)) + eps


def sample_variance(x, eps):
    return np.sqrt(mean_square(x) * x.shape[1] / F32(x.shape[1] - 1) + eps)


def eager_softmax(x, scale=1.0, *, extra):
    terms = np.exp((x.astype(F32) - x.max(axis=1, keepdims=True)) * F32(scale)).astype(x.dtype)
    return terms / (terms.astype(F32).sum(axis=1, keepdims=True) + F32(extra))


def truncating_softmax(x, scale=1.0):
    terms = np.exp((x.astype(F32) - x.max(axis=1, keepdims=True)) * F32(scale))
    y = terms / terms.sum(axis=1, keepdims=True)
    if x.dtype.name != "bfloat16":
        return y
    return (y.view(np.uint32) & np.uint32(0xFFFF0000)).view(F32)


def always_interleaved(q, k, positions, **options):
    outputs = {"q_out": np.empty_like(q), "k_out": np.empty_like(k)}
    rope.rope(q, k, positions, **outputs, **options | {"mode": "interleaved"})
    return outputs


def last_of_ties(logits, k, **options):
    if options:
        raise Unsupported
    wide = logits.astype(F32)
    ids = np.argsort(wide, axis=1, kind="stable")[:, ::-1][:, :k]
    terms = np.exp(wide - wide.max(axis=1, keepdims=True))
    scores = np.take_along_axis(terms / terms.sum(axis=1, keepdims=True), ids, 1)
    return {"ids": ids, "weights": scores / np.maximum(scores.sum(1, keepdims=True), F32(2**-14))}


def prefill_forgets_s_out(x, code, s_in, rin, rout, s_out, **trellis):
    y = np.empty((len(x), len(rout)), x.dtype)
    w = act.decode_once(code, **trellis)["w"]
    act.act(x, w, s_in, rin, rout, s_out ** (len(x) <= 32), y)
    return y


def q8_0_rounding_down(x, qtype):
    if qtype != "q8_0":
        raise Unsupported
    blocks = x.reshape(-1, 32)
    d = (np.abs(blocks).max(axis=1, keepdims=True) / 127).astype(np.float16)
    codes = np.floor(np.nan_to_num(blocks / d.astype(F32))).clip(-127, 127).astype(np.int8)
    return np.hstack([d.view(np.uint8), codes.view(np.uint8)])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("op", "profile", "kernel", "name"),
    [
        ("rmsnorm", "f32", partial(eager_rmsnorm, rms=eps_outside), "outside the root"),
        ("rmsnorm", "half", partial(eager_rmsnorm, rms=eps_outside), "outside the root"),
        ("rmsnorm", "f32", partial(eager_rmsnorm, rms=sample_variance), "n - 1"),
        ("softmax", "half", partial(eager_softmax, extra=1), "the sum starts at 1"),
        ("softmax", "f32", truncating_softmax, "truncated"),
        ("rope", "f32", always_interleaved, "interleaved, not half-split"),
        ("router", "ordered", last_of_ties, "ties go to the largest index"),
        ("act", "e4m3", prefill_forgets_s_out, "s_out is ig"),
        ("quantize", "minmax", q8_0_rounding_down, "rounded down"),
    ],
)
def test_a_mistake_is_named_through_a_kernels_own_noise(names_given, op, profile, kernel, name):
    (given,) = names_given(op, profile, kernel) - {None}
    assert name in given


def spoiled(op, spoil):
    """A correct kernel, with `spoil` applied to its first output."""
    correct = in_profile(operations()[op].variants, operations()[op].signature.profiles[0])[0]

    def kernel(**arguments):
        result = call(correct.compute, arguments, operations()[op].signature.profiles[0])
        if not isinstance(result, dict):
            return spoil(result)
        name = next(iter(result))
        return result | {name: spoil(result[name])}

    return kernel


SPOILS = {
    "zeros": np.zeros_like,
    "NaN": lambda y: y * np.nan,
    "garbage": lambda y: np.random.default_rng(0).normal(size=y.shape),
    "a gain of 0.997": lambda y: y.astype(F32) * 0.997,
    "a zero first row": lambda y: np.concatenate([y[:1] * 0, y[1:]]),
    "zeros in big cases": lambda y: y * (y.size < 2000),
    "NaN in big cases": lambda y: y * (1 if y.size < 2000 else np.nan),
}


@pytest.mark.parametrize(
    ("op", "how"),
    [
        *(
            pytest.param(op, how, marks=[pytest.mark.slow] * (turn % 5 > 0))
            for turn, (op, how) in enumerate(itertools.product(["rmsnorm", "rope_apply"], SPOILS))
        ),
        # Several mistakes each give zeros on some shapes.
        pytest.param("matvec", "zeros", marks=pytest.mark.slow),
        ("dequantize", "zeros in big cases"),
    ],
)
def test_an_unknown_fault_gets_no_name(names_given, op, how):
    profile = operations()[op].signature.profiles[0]
    assert names_given(op, profile, spoiled(op, SPOILS[how]), most=1 << 13) == {None}


@pytest.mark.parametrize("spoil", [lambda y: y * 0, np.negative, lambda y: y * 2])
def test_one_tiny_case_is_no_evidence(names_given, spoil):
    """At width 1, some known mistake gives each of these."""
    assert names_given("rmsnorm", "f32", spoiled("rmsnorm", spoil), most=8) == {None}


@pytest.mark.slow
def test_twins_are_told_apart_by_passing_cases_or_not_at_all(names_given, monkeypatch):
    operation = operations()["cast_e4m3"]

    def with_mistakes(*mistakes):
        monkeypatch.setattr(
            diagnosis, "operation_of", lambda *_: replace(operation, mistakes=mistakes)
        )
        return names_given("cast_e4m3", "exact", wide.compute)

    wide = Model("negates wide rows", lambda x: -x if x.shape[1] > 200 else x)
    assert with_mistakes(Model("negates", lambda x: -x), wide) == {wide.name}
    assert with_mistakes(replace(wide, name="its twin"), wide) == {None}


def test_another_revision_gets_no_name(vectors):
    with VectorFile(vectors("cast_e4m3/tails/1x25?")) as file:
        mistake, case = operations()["cast_e4m3"].mistakes[0], file.read(file.entries[0])
        wrong = {case.id: outputs_of(mistake, case, "exact")}
        assert diagnosis.diagnose(file, "exact", wrong, []) == {case.id: mistake.name}
        file.signatures["cast_e4m3"] = replace(case.signature, revision=99)
        assert diagnosis.diagnose(file, "exact", wrong, []) == {}


@pytest.mark.slow
def test_nine_in_ten_known_mistakes_are_named_and_none_wrongly(names_given):
    named = []
    for op, operation in operations().items():
        for mistake in operation.mistakes:
            profile = (mistake.profiles or operation.signature.profiles)[0]
            given = names_given(op, profile, mistake.compute, most=1 << 20)
            assert given <= {mistake.name, None}, f"{op}: {mistake.name}"
            named.append(mistake.name in given)
            if not named[-1]:
                print(f"not named: {op}: {mistake.name}")
    print(f"{sum(named)} of {len(named)} mistakes named")
    assert sum(named) >= 0.9 * len(named)
