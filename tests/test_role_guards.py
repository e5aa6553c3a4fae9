"""The guards on state, ragged batches, pools, optional outputs and kernels that work in place."""

import itertools
import time
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from guarded import rmsnorm_case
from hypothesis import given
from hypothesis import strategies as st
from in_worker import EVERY_MARK, declared, run, trial_of
from stateful import append, append_case, copy_case, lookup, lookup_case, scan, scan_case, wanted
from test_guards import LAYOUTS, beyond, norm

import kernelgate
from kernelgate import huge
from kernelgate.dtypes import DTYPES, cast
from kernelgate.roles import Role
from kernelgate.run.job import PARTS, job_for
from kernelgate.run.protocol import BeginTiming, EndTiming, TakeSample
from kernelgate.run.worker.execute import execute
from kernelgate.run.worker.guards.stand_ins import stand_ins
from kernelgate.run.worker.regroup import Regrouping
from kernelgate.run.worker.reserve import release
from kernelgate.run.worker.timing import Timer

SCAN, APPEND, LOOKUP = scan_case(), append_case(), lookup_case()


def functional_scan(x, weight, offsets, slots, state):
    y, state, total = np.zeros_like(x), state.copy(), np.zeros(len(slots), "f4")
    scan(x, weight, offsets, slots, state, y, total)
    return {"y": y, "state": state, "total": total}


@pytest.mark.parametrize(
    ("kernel", "case"),
    [(scan, SCAN), (functional_scan, SCAN), (append, APPEND), (lookup, LOOKUP)],
    ids=["scan", "functional", "append", "lookup"],
)
def test_right_kernels_pass_every_guard(small_gpu, kernel, case):
    promises = {"batch_invariant": True, "strided": True, "unaligned": True}
    wrong, outcome = run(kernel, case, EVERY_MARK, **promises)
    assert wrong is None
    costly = {"past-65535-rows", "past-2^31-elements", "pool-past-2^31-elements", "graph-replay"}
    assert set(outcome.guards) >= {"batch-invariance", "strided", "unaligned", *costly}


@pytest.mark.parametrize(
    "case", [scan_case((0, 0), (1, 2)), scan_case((), ()), append_case(())], ids=lambda c: c.id
)
def test_empty_batches_pass(small_gpu, case):
    kernel = scan if case.op == "scan" else append
    assert run(kernel, case, EVERY_MARK, batch_invariant=True, strided=True)[0] is None


@pytest.mark.parametrize(
    "arrays", ["numpy", "torch", "jax", pytest.param("cupy", marks=pytest.mark.gpu)]
)
def test_every_type_and_empty_tensors_reach_a_kernel_and_come_back(arrays):
    pytest.importorskip(arrays)
    for dtype, shape in itertools.product(DTYPES.values(), [(3, 4), (0, 4), (3, 0)]):
        case = copy_case(cast(np.arange(np.prod(shape)).reshape(shape) % 3, dtype))
        assert run(lambda x: x, case, arrays=arrays)[0] is None, case.id


@given(
    lengths=st.lists(st.integers(0, 4), min_size=1, max_size=6),
    order=st.permutations(range(-2, 8)),
    size=st.integers(1, 20),
    data=st.data(),
)
def test_a_regrouped_batch_gives_what_is_predicted(lengths, order, size, data):
    case = scan_case(lengths, [max(slot, -1) for slot in order[: len(lengths)]])
    members = data.draw(st.permutations(range(len(lengths))))[: min(size, len(lengths))]
    other = Regrouping(job_for(case), members, size)
    got = functional_scan(**{name: tiled.whole() for name, tiled in other.job.inputs.items()})
    own = {
        name: replace(case.tiles["x"], tile=a, shape=a.shape) for name, a in wanted(case).items()
    }
    for name, want in other.outputs(own).items():
        assert want.shape == other.job.outputs[name].shape == got[name].shape
        assert want.whole().tobytes() == got[name].tobytes()


def then(fault):
    def kernel(x, weight, offsets, slots, state, y):
        scan(x, weight, offsets, slots, state, y)
        fault(SimpleNamespace(x=x, offsets=offsets, slots=slots, state=state, y=y))

    return kernel


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (lambda a: np.add(a.state, 0, a.state), "changed state at state[2,0]"),
        (lambda a: a.state[-1].fill(0), "changed state at state[7,0]"),
        (lambda a: beyond(a.state, a.state.size).fill(0), "wrote 4 bytes past the end of state"),
        (lambda a: a.slots.sort(), "modified its input: slots"),
        (lambda a: len(a.slots) == 9 and a.y.fill(0), "in a batch of 9 that starts with seq"),
        (lambda a: len(a.slots) == 9 and a.state[7].fill(0), "batch of 5, state[7,0] went from"),
        (lambda a: len(a.slots) == 3 and a.offsets.fill(0), "modified its input: offsets"),
        (lambda a: a.y[65_538:65_540].fill(0), "from sequence 29,790 on"),
        (lambda a: a.state[100_004:100_005].fill(0), "from sequence 62,500 on"),
    ],
)
def test_faults_with_state(fault, words):
    marks = ["many-rows"] * ("from sequence" in words)
    assert words in run(then(fault), SCAN, marks, batch_invariant=not marks)[0]


def test_a_kernel_that_never_writes_its_state_fails():
    assert "at cache[" in run(lambda k, slots, cache: None, APPEND)[0]


def test_a_returned_state_must_have_its_form():
    assert "has shape" in run(lambda k, slots, cache: {"cache": cache[1:]}, APPEND)[0]


def test_jax_returns_its_state():
    pytest.importorskip("jax")

    def kernel(k, slots, cache):
        assert slots.dtype == np.int64
        append(np.asarray(k), np.asarray(slots), new := np.array(cache))
        return cache.at[:].set(new)

    assert run(kernel, APPEND, arrays="jax")[0] is None
    assert run(lambda **a: {"cache": kernel(**a)}, APPEND, arrays="jax")[0] is None
    assert "returned None as cache" in run(lambda k, slots: None, APPEND, arrays="jax")[0]


def test_an_optional_output_is_judged_if_named_or_returned_and_else_said_not_to_be():
    def named(x, weight, offsets, slots, state, y, total=None):
        scan(x, weight, offsets, slots, state, y)

    assert "at total[0]" in run(named, SCAN)[0]
    assert "at total[" in run(lambda **a: functional_scan(**a) | {"total": a["x"][:5, 0]}, SCAN)[0]
    for kernel in then(lambda a: None), lambda **a: functional_scan(**a) | {"total": None}:
        wrong, outcome = run(kernel, SCAN)
        assert wrong is None and "not judged" in outcome.guards_not_run["total"]
    assert "total" not in run(scan, SCAN)[1].guards_not_run


def wrapping(pool, place):
    """A place of a pool, through an offset that wraps round at 2^13 elements."""
    start = int(place) * pool[0].size % (1 << 13)
    return pool.reshape(-1)[start : start + pool[0].size].reshape(pool[0].shape)


def test_an_offset_into_a_pool_that_wraps_is_found(small_gpu):
    def reads(q, table, cache, y):
        y[:] = q + [sum(wrapping(cache, page).sum(0) for page in row) for row in table]

    def writes(k, slots, cache):
        for row, slot in zip(k[slots >= 0], slots[slots >= 0], strict=True):
            wrapping(cache.reshape(-1, k.shape[1]), slot)[:] = row

    assert run(reads, LOOKUP)[0] is run(writes, APPEND)[0] is None
    assert "used places of cache past 2^31" in run(reads, LOOKUP, ["far-pool"])[0]
    assert "wrote into a place of cache that no index" in run(writes, APPEND, ["far-pool"])[0]


@pytest.mark.parametrize("deterministic", [True, False])
def test_a_pool_that_is_read_whole_is_not_enlarged(small_gpu, deterministic):
    def kernel(q, table, cache, y):
        lookup(q + cache.sum() - LOOKUP.inputs["cache"].sum(), table, cache, y)

    wrong, outcome = run(kernel, LOOKUP, ["far-pool"], deterministic=deterministic)
    assert wrong is None
    assert "depend on the size" in outcome.guards_not_run["pool-past-2^31-elements"]


def test_rows_that_an_index_ties_together_are_not_regrouped():
    roles = LOOKUP.roles | {"table": Role("index", ("row", "entry"), 0, ("row",))}
    wrong, outcome = run(lookup, replace(LOOKUP, roles=roles), EVERY_MARK, batch_invariant=True)
    assert wrong is None and "ties the rows" in outcome.guards_not_run["batch-invariance"]


def test_indices_and_offsets_that_stand_in_are_valid_and_not_the_cases():
    other = {
        name: tiled.whole().tolist() for name, tiled in stand_ins(trial_of(scan, SCAN)).items()
    }
    assert other == {"offsets": [0, 0, 1, 6, 8, 11], "slots": [1, 0, 6, -1, 4]}


def test_a_kernel_that_works_only_in_place_meets_every_guard(small_gpu):
    def kernel(x, weight):
        x[:] = norm(x, weight)
        x[wrong_row : wrong_row + 1] = 0

    case, wrong_row = rmsnorm_case(5, 8), 1 << 20
    promises = {"only_in_place": {"y": "x"}, "batch_invariant": True, **LAYOUTS}
    wrong, outcome = run(kernel, case, EVERY_MARK, **promises)
    assert wrong is None
    assert set(outcome.guards) >= {"batch-invariance", "strided", "unaligned", "past-65535-rows"}
    for wrong_row, words in (4, "at y[4,"), (16, "in a batch of 17"), (65_536, "batch of 66,000"):  # noqa: B007
        assert words in run(kernel, case, EVERY_MARK, **promises)[0]
    assert "does not fit" in run(kernel, case, only_in_place={"y": "weight"})[0]


def test_a_timed_kernel_starts_from_its_state_and_moves_what_the_file_says():
    timer = Timer([declared(scan, SCAN)])
    for request in (
        BeginTiming(replace(job_for(SCAN), moved=123), False),
        TakeSample(0),
        EndTiming(0),
    ):
        outcome = timer.answer(request, lambda launch: None)
    assert SCAN.judge_tiled(outcome.outputs[0], "exact")
    assert outcome.timing.moved == 123


def test_a_plan_is_made_for_each_batch_and_may_decline_one(small_gpu):
    workspace = {}

    def plan(offsets):
        if len(offsets) == 8:
            raise kernelgate.Unsupported
        workspace["ends"] = offsets.tolist()
        return {"planned": workspace}

    def kernel(x, weight, slots, state, y, planned):
        scan(x, weight, planned["ends"], slots, state, y)

    wrong, outcome = run(kernel, SCAN, EVERY_MARK, plan=plan, batch_invariant=True)
    assert wrong is None and {"batch-invariance", "past-65535-rows"} <= set(outcome.guards)
    assert stand_ins(trial_of(kernel, SCAN, plan=plan))["offsets"] is SCAN.tiles["offsets"]


def test_a_graph_finds_offsets_that_the_host_keeps(small_gpu):
    kept = {}

    def kernel(x, weight, offsets, slots, state, y):
        if offsets.tolist() == SCAN.inputs["offsets"].tolist():
            kept["offsets"] = offsets.copy()
        scan(x, weight, kept["offsets"], slots, state, y)

    assert run(kernel, SCAN)[0] is None
    assert "replayed on the batch in another order" in run(kernel, SCAN, ["streams"])[0]


def test_a_kernel_that_is_slow_on_many_rows_loses_the_guard_and_does_not_time_out():
    def kernel(q, table, cache, y):
        assert len(q) < 66_000
        time.sleep(len(q) * 1e-4)
        lookup(q, table, cache, y)

    job = replace(job_for(LOOKUP), marks=["many-rows"], timeout=5)
    outcome = execute(declared(kernel, LOOKUP), job)
    assert not outcome.verdict and "--timeout" in outcome.guards_not_run["past-65535-rows"]


@pytest.mark.parametrize(("kernel", "case"), [(scan, SCAN), (append, APPEND), (lookup, LOOKUP)])
def test_a_job_in_parts_gives_what_the_whole_does(small_gpu, kernel, case):
    kernel, outcome = declared(kernel, case), None
    job = replace(job_for(case), stress=True, keeps_reserve=True)
    whole = execute(kernel, job)
    for part in PARTS:
        outcome = execute(kernel, replace(job, parts=[part], earlier=outcome))
    release()
    assert (outcome.guards, outcome.guards_not_run) == (whole.guards, whole.guards_not_run)
    assert (outcome.verdict, outcome.circumstances) == (None, whole.circumstances)
    assert all(case.judge_tiled(outputs, case.profiles[0]) for outputs in outcome.outputs)


def test_a_huge_batch_is_never_the_first_call_of_a_part():
    def sized_once(x, weight, y, rows):
        rows[:] = rows or [len(x)]
        y[: rows[0]] = norm(x, weight)[: rows[0]]

    case = rmsnorm_case(5, 32)
    kernel = declared(sized_once, case, prepare=lambda: {"rows": []})
    job = replace(job_for(case), marks=["many-rows"])
    earlier = execute(kernel, replace(job, parts=["own size"]))
    outcome = execute(kernel, replace(job, parts=["huge"], earlier=earlier))
    assert not all(case.judge_tiled(outputs, "f32") for outputs in outcome.outputs)


def test_a_returned_state_is_read_before_the_next_call_reuses_its_memory():
    calls, own = itertools.count(1), {}

    def reuses(x, weight, offsets, slots, state, y, total):
        kept = own.setdefault(state.shape, state.copy())
        kept[:] = state
        scan(x, weight, offsets, slots, kept, y, total)
        kept += next(calls) == 50
        return {"state": kept}

    outcome = execute(declared(reuses, SCAN), replace(job_for(SCAN), stress=True))
    assert outcome.verdict == "fail" and "on launch 50" in outcome.lines


def test_the_number_of_experts_stays_that_of_a_model(small_gpu, monkeypatch):
    roles = {"table": Role("index", ("row", "entry"), 0, ("expert",))}
    roles["cache"] = Role("weight", ("expert", "slot", "channel"))
    case = replace(LOOKUP, roles=LOOKUP.roles | roles)
    assert "pool-past-2^31-elements" in run(lookup, case, ["far-pool"])[1].guards
    monkeypatch.setattr(huge, "MANY_ELEMENTS", 1 << 14)
    assert "experts" in run(lookup, case, ["far-pool"])[1].guards_not_run["pool-past-2^31-elements"]


def test_padding_may_hold_other_bits_in_every_launch(small_gpu):
    counter = itertools.count()

    def litter(a):
        a.y[np.repeat(a.slots < 0, np.diff(a.offsets))] = next(counter)

    wrong, outcome = run(then(litter), SCAN, EVERY_MARK, batch_invariant=True)
    assert wrong is None and "pool-past-2^31-elements" in outcome.guards
