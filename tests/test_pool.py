"""Several workers on one run."""

import re
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernelgate import GateError
from kernelgate.decorator import Promises
from kernelgate.marks import HUGE, STREAMS
from kernelgate.reader import VectorFile, verify_all
from kernelgate.run.job import PARTS
from kernelgate.run.options import Options
from kernelgate.run.plan import make_plan, selected
from kernelgate.run.pool.judges import Judge
from kernelgate.run.pool.schedule import Pool
from kernelgate.run.pool.worker import Worker
from kernelgate.run.pool.workers import Workers, worker_count
from kernelgate.run.protocol import KernelInfo, Loaded, Outcome
from kernelgate.run.worker.loader import _free_gpu_bytes
from kernelgate.tiled import Layout

KERNEL = KernelInfo("cast_e4m3", "cast", "GPU", Promises(), on_gpu=True, free_gpu_bytes=80 << 30)
WRONG_ON_ODD_WIDTHS = """
from kernelgate.kernels.cpu.act import cast_e4m3

@kernelgate.kernel("cast_e4m3")
def cast(x, a):
    cast_e4m3(-x if x.shape[1] % 2 else x, a)
"""


@pytest.fixture(scope="module")
def path(vectors):
    return vectors("cast_e4m3/*")


@pytest.fixture(scope="module")
def tasks(path):
    with selected(options := Options([path])) as selection:
        yield make_plan(options, selection, Loaded([KERNEL])).tasks


class Member:
    """Answers with the case's id. Its first answer waits until every member has a job."""

    def __init__(self, all_busy, seconds):
        self.started, self.busy = [], threading.Lock()
        self.all_busy, self.seconds = all_busy, seconds

    def run(self, job):
        assert self.busy.acquire(blocking=False), "it has a job already"
        if not self.started:
            self.all_busy.wait(30)
        self.started.append(job.id)
        time.sleep(self.seconds)
        self.busy.release()
        return Outcome("skip", [job.id])


def run_on(members, tasks, is_over=lambda: False, **options):
    with ExitStack() as stack:
        threads = [stack.enter_context(ThreadPoolExecutor(1)) for _ in members]
        return list(
            Pool(members, threads, Judge(Options([], **options), {})).run_tasks(tasks, is_over)
        )


@given(st.integers(1, 6), st.booleans(), st.sampled_from([1, 256]))
def test_the_parts_of_a_case_run_in_order_and_the_huge_ones_on_the_first(tasks, size, stress, most):
    ran = defaultdict(list)

    def run(place, job):
        assert [*getattr(job.earlier, "guards", ())] == ran[job.id]
        assert place == 0 or "huge" not in job.parts or not (stress or HUGE & {*job.marks})
        ran[job.id] += job.parts
        return Outcome(guards=[*ran[job.id]])

    members = [SimpleNamespace(run=partial(run, place)) for place in range(size)]
    with mock.patch("kernelgate.run.pool.schedule._MOST_WAITING", most):
        finished = run_on(members, tasks, stress=stress)
    assert len(finished) == len(tasks) and any(HUGE & {*task.entry.marks} for task in tasks)
    for one in finished:
        has_streams = stress or STREAMS in one.task.entry.marks
        assert one.result.guards in ([*PARTS], [*PARTS[: 2 + has_streams]])


@given(st.lists(st.sampled_from([0, 1e-4, 1e-3]), min_size=1, max_size=5))
def test_each_case_runs_once_and_the_workers_run_side_by_side(tasks, paces):
    all_busy, ids = threading.Barrier(len(paces)), [task.entry.id for task in tasks]
    members = [Member(all_busy, seconds) for seconds in paces]
    finished = run_on(members, [replace(t, entry=replace(t.entry, marks=())) for t in tasks])
    assert sorted(one.result.id for one in finished) == sorted(ids)
    assert all(one.result.lines == [one.task.entry.id] for one in finished)
    assert sorted(case_id for member in members for case_id in member.started) == sorted(ids)
    assert len(members) > 1 or members[0].started == ids


@pytest.mark.parametrize(
    ("given", "cases", "cores", "gibibytes", "size"),
    [
        ({}, 20_000, 16, 80, 14),
        ({}, 450, 16, 80, 2),
        ({}, 1, 16, 80, 1),
        ({}, 2000, 4, 80, 2),
        ({}, 2000, 16, 3, 2),
        ({"impl": "mine.py"}, 2000, 16, 80, 1),
        ({"program": ["cuda"]}, 2000, 16, 80, 1),
        ({"stress": True}, 200, 16, 80, 5),
        ({"stop_at_failure": True}, 2000, 16, 80, 1),
        ({"in_process": True}, 2000, 16, 80, 1),
        ({"workers": 1}, 2000, 16, 80, 1),
        ({"impl": "mine.py", "workers": 8}, 6, 1, 0, 6),
    ],
)
def test_how_many_workers(tasks, given, cases, cores, gibibytes, size):
    task = replace(tasks[0], kernel=replace(KERNEL, free_gpu_bytes=gibibytes << 30))
    assert worker_count(Options([], **given), [task] * cases, cores) == size


@pytest.mark.parametrize(("cores", "gibibytes", "size"), [(2, 16, 2), (16, 64, 10), (16, 4, 3)])
def test_the_numpy_kernels_get_every_core_that_memory_allows(
    monkeypatch, tasks, cores, gibibytes, size
):
    monkeypatch.setattr("os.sysconf", {"SC_PHYS_PAGES": gibibytes << 18, "SC_PAGE_SIZE": 4096}.get)
    task = replace(tasks[0], kernel=replace(KERNEL, on_gpu=False, free_gpu_bytes=0))
    assert worker_count(Options([], impl="cpu"), [task] * 2000, cores) == size


def test_large_cases_take_turns_and_leave_room_for_fewer_workers(tasks):
    x = Layout(np.dtype(np.float32), (1 << 15, 1 << 15), (1, 1))
    entry = replace(tasks[0].entry, inputs={"x": x}, marks=())
    large = replace(tasks[0], entry=entry, kernel=replace(KERNEL, free_gpu_bytes=16 << 30))
    assert large.is_huge(Options([]))
    assert worker_count(Options([]), [large, *tasks * 100], 16) == 3


@pytest.mark.parametrize(
    ("cases", "gibibytes", "early"), [(900, 80, 3), (900, 11, 1), (300, 80, 0)]
)
def test_workers_that_start_early_are_those_of_the_pool(
    monkeypatch, tasks, cases, gibibytes, early
):
    kernel, started = replace(KERNEL, free_gpu_bytes=gibibytes << 30), []
    monkeypatch.setattr("kernelgate.run.pool.workers.usable_cores", lambda: 16)
    monkeypatch.setattr(Worker, "__init__", lambda self, *_: started.append(self))
    monkeypatch.setattr(Worker, "load", lambda _: Loaded([kernel]))
    monkeypatch.setattr(Worker, "close", lambda self: started.remove(self))
    with Workers(Options([]), Worker()) as workers:
        workers.start_early(cases)
        assert len(started) == 1 + early
        with workers.pool_for([replace(tasks[0], kernel=kernel)] * cases, {}) as pool:
            assert pool.runners == started and len(started) == cases // 200
    assert not started


@pytest.mark.parametrize("workers", [3, 4])  # from 4 on, forks judge
def test_the_report_is_that_of_one_worker(gate, impl, path, tmp_path, workers):
    (tmp_path / "known").write_text("cast_e4m3/every-value/* on purpose")
    flags = "--impl", impl(WRONG_ON_ODD_WIDTHS), "--known-failures", "known", "--save-failures", "f"
    one, many = (gate("run", path, *flags, "--workers", n) for n in (1, workers))
    assert set(one.verdicts) == {"pass", "fail"}
    timeless = [re.sub(r"(?m)^(failing|cases): .*\n| in .* s$", "", ran.out) for ran in (one, many)]
    assert timeless[0] == timeless[1] and "known" in one.out
    assert [c | {"seconds": 0} for c in one.cases] == [c | {"seconds": 0} for c in many.cases]


def test_no_huge_batch_starts_once_the_time_is_over(tasks):
    parts = []
    member = SimpleNamespace(run=lambda job: parts.append(job.parts) or Outcome(guards=["some"]))
    finished = run_on([member] * 4, tasks, lambda: bool(parts), stress=True)
    assert len(finished) == len(parts) and all(own == ["own size"] for own in parts)


def test_a_run_that_breaks_off_keeps_the_verdicts_that_forks_were_to_give(gate, impl, path):
    mine = impl("""
        import itertools
        calls = itertools.count()

        @kernelgate.kernel("cast_e4m3")
        def cast(x, a):
            if next(calls) == 4:
                raise kernelgate.GateError("the engine has changed")
    """)
    ran = gate("run", path, "--impl", mine, "--workers", 4)
    assert "the engine has changed" in ran.err and ran.verdicts.count("fail") >= 2


def test_no_worker_waits_for_the_last_case_of_a_kernel(gate, impl, vectors):
    mine = impl("""
        import os, time
        from kernelgate.kernels.cpu import act

        @kernelgate.kernel("cast_e4m3")
        def first(x, a):
            while not os.path.exists("begun"):
                time.sleep(0.01)
            act.cast_e4m3(-x, a)

        @kernelgate.kernel("cast_e4m3")
        def second(x, a):
            open("begun", "w").close()
            act.cast_e4m3(2 * x, a)
    """)
    ran = gate("run", vectors("cast_e4m3/tails/*"), "--impl", mine, "--workers", 3, "--timeout", 20)
    assert set(ran.verdicts) == {"fail"}
    kernels = [case["kernel"] for case in ran.cases]
    assert kernels == sorted(kernels) and len(set(kernels)) == 2


@pytest.mark.parametrize(
    ("later", "words"),
    [
        ("raise OSError('the GPU is taken')", "cannot load it: OSError: the GPU is taken"),
        ("kernelgate.kernel('act')(lambda x: x)", "other kernels than the first"),
    ],
)
def test_a_worker_that_loads_otherwise_is_left_out(gate, impl, path, later, words):
    only_once = f"try: open('loaded', 'x').close()\nexcept FileExistsError: {later}\n"
    mine = impl(only_once + WRONG_ON_ODD_WIDTHS.replace("-x", "x"))
    ran = gate("run", path, "--impl", mine, "--workers", 2)
    assert (ran.status, set(ran.verdicts)) == (0, {"pass"})
    assert words in ran.out.partition("note: one worker fewer: ")[2]


def test_a_gpu_that_another_process_holds_is_no_kernels_fault():
    def free_bytes():
        raise RuntimeError("cudaErrorDevicesUnavailable:\nbusy")

    with pytest.raises(GateError, match="cannot use the GPU: cudaErrorDevicesUnavailable: busy"):
        _free_gpu_bytes(SimpleNamespace(ON_GPU=True, free_bytes=free_bytes))


@pytest.mark.parametrize("flag", ["-x", "--in-process"])
def test_one_case_at_a_time_excludes_several_workers(gate, path, flag):
    assert gate("run", path, "--impl", "cpu", "--workers", 2, flag).refused(flag, "--workers")


@pytest.mark.parametrize(("timed", "want"), [(False, "PASSIVE 7"), (True, "None 7")])
def test_a_worker_idles_cheaply_unless_it_is_timed(impl, monkeypatch, timed, want):
    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)
    monkeypatch.setenv("MALLOC_TRIM_THRESHOLD_", "7")  # the user's own setting wins
    mine = impl("""
        from os import getenv
        raise ValueError(f"{getenv('OMP_WAIT_POLICY')} {getenv('MALLOC_TRIM_THRESHOLD_')}")
    """)
    options = Options([], str(mine), is_timed=timed)
    with Worker(options) as worker, pytest.raises(GateError, match=want):
        worker.load()


def test_files_are_verified_side_by_side(path, tmp_path):
    damaged = bytearray(path.read_bytes())
    with VectorFile(path) as whole, VectorFile(path) as twin:
        verify_all([whole, twin], cores=4)
        assert len(twin._offsets) == len(twin.manifest["tensors"])
        assert twin.read(twin.entries[0]).id == whole.ids[0]
        damaged[max(twin._offsets.values())] ^= 1
    (tmp_path / "bad.h5").write_bytes(damaged)
    with VectorFile(path) as whole, VectorFile(tmp_path / "bad.h5") as bad:  # noqa: SIM117
        with pytest.raises(GateError, match=r"bad\.h5: damaged"):
            verify_all([whole, bad], cores=4)
