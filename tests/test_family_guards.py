"""The guards on experts, on slots of state and on a sampler's draws."""

import itertools

import numpy as np
import pytest
from conftest import first_case
from in_worker import EVERY_MARK, run

from kernelgate import huge
from kernelgate.kernels.cpu.moe import moe
from kernelgate.kernels.cpu.recurrent import causal_conv1d, gated_delta_rule
from kernelgate.kernels.cpu.sampling import sample
from kernelgate.run.verdict import is_trivial
from kernelgate.tiled import Tiled

IDS = {
    moe: "moe/*/ordinary/[3-9]x128x64-top_k*",
    causal_conv1d: "causal_conv1d/f32/padding-first/*",
    gated_delta_rule: "gated_delta_rule/f16/padding-first/*",
    sample: "sample/f32/tails/43008x2",
    None: "causal_conv1d/f16/only-padding/*",
}


def case(kernel):
    return first_case(IDS[kernel])


def changed(kernel, change):
    def wrapper(**arguments):
        (name,) = case(kernel).outputs.keys() - arguments
        layout = case(kernel).outputs[name]
        rows = len(arguments[next(iter(case(kernel).tiles))])
        arguments[name] = np.empty((rows, *layout.shape[1:]), layout.dtype)
        kernel(**arguments | change(arguments))
        return {name: arguments[name]}

    return wrapper


@pytest.fixture(autouse=True)
def small(small_gpu, monkeypatch):
    monkeypatch.setattr(huge, "MANY_ELEMENTS", 1 << 18)
    monkeypatch.setattr(huge, "MARKED_ON_CPU", (1 << 20, 1 << 20))


@pytest.mark.parametrize("kernel", [*filter(None, IDS)], ids=lambda kernel: kernel.__name__)
def test_a_right_kernel_passes_every_guard(kernel):
    wrong, outcome = run(kernel, case(kernel), EVERY_MARK, strided=True)
    assert wrong is None and {"graph-replay", "past-2^31-elements"} <= set(outcome.guards)
    assert ("pool-past-2^31-elements" in outcome.guards) == (kernel is not sample)


@pytest.mark.parametrize(
    ("kernel", "index", "pool"), [(moe, "ids", "w1"), (gated_delta_rule, "slots", "state")]
)
def test_an_offset_that_wraps_and_an_index_that_the_host_keeps(kernel, index, pool, monkeypatch):
    monkeypatch.setattr(huge, "MANY_ELEMENTS", 1 << 19)

    def wrap(a):
        return {index: np.where(a[index] < 0, -1, a[index] % ((1 << 19) // a[pool][0].size))}

    wrapping = changed(kernel, wrap)
    assert run(wrapping, case(kernel))[0] is None
    assert "past 2^31" in run(wrapping, case(kernel), ["far-pool"])[0]
    keeping = changed(kernel, lambda a: {index: case(kernel).inputs[index]})
    assert "another order" in run(keeping, case(kernel), ["streams"])[0]


def test_a_sampler_that_ignores_its_seed_must_admit_it():
    seeds = itertools.count()
    unseeded = changed(sample, lambda a: {"seed": next(seeds)})
    assert "the same inputs gave other bits" in run(unseeded, case(sample))[0]
    assert run(unseeded, case(sample), EVERY_MARK, deterministic=False)[0] is None


def test_draws_that_go_wrong_only_in_a_huge_batch_fail():
    def greedy_far_on(a):
        return {"temperature": np.where(np.arange(len(a["ids"])) < 90_000, a["temperature"], 0)}

    assert "more than 2^31" in run(changed(sample, greedy_far_on), case(sample), EVERY_MARK)[0]


@pytest.mark.parametrize("kernel", [None, causal_conv1d])
def test_a_batch_of_padding_has_nothing_to_write(kernel):
    one = case(kernel)
    outputs = {rule.output: Tiled(rule.want, rule.want.shape) for rule in one.rules["f32"]}
    assert is_trivial(one, outputs | {"state": one.tiles["state"]}) == (kernel is None)
