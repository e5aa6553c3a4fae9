"""Several workers on one run."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernelgate import GateError
from kernelgate.decorator import Promises
from kernelgate.run.options import Options
from kernelgate.run.plan import make_plan, selected
from kernelgate.run.pool.schedule import crew_size, run_tasks
from kernelgate.run.protocol import KernelInfo, Outcome
from kernelgate.run.worker.loader import _free_gpu_bytes
from kernelgate.tiled import Layout

KERNEL = KernelInfo("cast_e4m3", "cast", "GPU", Promises(), None, frozenset(), 80 << 30)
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
        yield make_plan(options, selection, [KERNEL], list).tasks


class Member:
    """Answers with the case's id, and is done when the test says so."""

    def __init__(self):
        self.started, self.on_done = [], None

    def start(self, job, on_done):
        assert self.on_done is None, "it has a job already"
        self.started.append(job.id)
        self.on_done = on_done
        return lambda: Outcome("skip", [job.id])

    def finish(self):
        on_done, self.on_done = self.on_done, None
        on_done()


@given(size=st.integers(1, 5), rng=st.randoms())
def test_each_case_runs_once_and_no_worker_idles_while_any_is_left(tasks, size, rng):
    crew, ids = [Member() for _ in range(size)], [task.entry.id for task in tasks]

    def start_last(job, on_done):  # the run then waits for a first answer
        del crew[-1].start
        finish = crew[-1].start(job, on_done)
        rng.choice(crew).finish()
        return finish

    crew[-1].start = start_last
    for judged, one in enumerate(run_tasks(crew, Options([]), tasks, {}), 1):
        assert one.result.lines == [one.task.entry.id]
        busy = [member for member in crew if member.on_done]
        assert len(busy) == min(size, len(tasks) - judged)
        if busy:
            rng.choice(busy).finish()
    assert sorted(case_id for member in crew for case_id in member.started) == sorted(ids)
    assert size > 1 or crew[0].started == ids


@pytest.mark.parametrize(
    ("given", "cases", "cores", "gibibytes", "size"),
    [
        ({}, 2000, 16, 80, 4),
        ({}, 450, 16, 80, 2),
        ({}, 1, 16, 80, 1),
        ({}, 2000, 4, 80, 2),
        ({}, 2000, 16, 3, 2),
        ({"impl": "mine.py"}, 2000, 16, 80, 1),
        ({"program": ["cuda"]}, 2000, 16, 80, 1),
        ({"stress": True}, 2000, 16, 80, 1),
        ({"stop_at_failure": True}, 2000, 16, 80, 1),
        ({"in_process": True}, 2000, 16, 80, 1),
        ({"workers": 1}, 2000, 16, 80, 1),
        ({"impl": "mine.py", "workers": 8}, 6, 1, 0, 6),
    ],
)
def test_how_many_workers(tasks, given, cases, cores, gibibytes, size):
    task = replace(tasks[0], kernel=replace(KERNEL, free_gpu_bytes=gibibytes << 30))
    assert crew_size(Options([], **given), [task] * cases, cores) == size


def test_one_large_case_leaves_room_for_fewer_workers(tasks):
    x = Layout(np.dtype(np.float32), (1 << 15, 1 << 15), (1, 1))
    large = replace(tasks[0], entry=replace(tasks[0].entry, inputs={"x": x}))
    assert crew_size(Options([]), [*tasks * 100, large], 16) == 2


def test_the_report_is_that_of_one_worker(gate, impl, path):
    mine = impl(WRONG_ON_ODD_WIDTHS)
    one, three = (gate("run", path, "--impl", mine, "--workers", n) for n in (1, 3))
    assert set(one.verdicts) == {"pass", "fail"}
    assert one.out.rpartition(" in ")[0] == three.out.rpartition(" in ")[0]
    assert [c | {"seconds": 0} for c in one.cases] == [c | {"seconds": 0} for c in three.cases]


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
