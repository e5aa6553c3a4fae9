"""The cases that a file marks, on which a default run tries the costly guards."""

import shutil
from pathlib import Path

import pytest
from conftest import cases
from guarded import rmsnorm_case, told

import kernelgate
from kernelgate.run.results import Result
from kernelgate.run.unmet import unmet_lines
from kernelgate.writer import write_vectors

WRONG_PAST_65535 = """
    @kernelgate.kernel("rmsnorm", profile="half")
    def picky(x, weight, y, eps):
        if x.dtype != np.float16 or x.shape[1] % 128:
            raise kernelgate.Unsupported("only aligned f16")
        wide = x[:65535].astype("f4")
        y[:65535] = wide / np.sqrt((wide * wide).mean(1, keepdims=True) + eps) * weight
"""
EVERY = {"streams", "many-rows", "many-elements"}


@pytest.fixture(scope="module")
def marked(tmp_path_factory):
    path = tmp_path_factory.mktemp("marks") / "some.h5"
    write_vectors(path, cases("rmsnorm/*tails/*x12[789]", "dequantize/*/tails/*"), {})
    return path, list(kernelgate.load(path))


def test_each_class_of_kernel_has_a_marked_case_and_few_are_marked(marked):
    def kind(case):
        x = next(iter(case.tiles.values())).tile
        return case.op, x.dtype, case.params.get("qtype"), "residual" in case.tiles

    chosen = [case for case in marked[1] if set(case.marks) >= EVERY]
    assert set(map(kind, chosen)) == set(map(kind, marked[1]))
    assert len(chosen) < len(marked[1]) / 2


def test_a_default_run_finds_a_picky_kernels_fault_past_65535_rows(gate, impl, tmp_path):
    write_vectors(tmp_path / "a.h5", cases("rmsnorm/f16/tails/*x12[789]"), {})
    ran = gate("run", "a.h5", "--impl", impl(WRONG_PAST_65535))
    (failed,) = (record for record in ran.cases if record["verdict"] == "fail")
    assert "in a batch of 66,0" in told(failed)
    assert gate("run", "a.h5", "--impl", "mine.py", "-k", failed["id"]).verdicts == ["fail"]


def test_the_summary_says_what_a_file_without_marks_leaves_out(gate, tmp_path):
    shutil.copy(Path(__file__).parent / "data/format1/vectors.h5", tmp_path)
    ran = gate("run", "vectors.h5", "--impl", "cpu", "-k", "softmax/*")
    assert ran.status == 0
    assert "softmax ran without past-65535-rows: no case that passed is among" in ran.out
    assert "late-inputs" not in ran.out  # which --stress would not bring to a CPU


@pytest.mark.parametrize(
    ("on_gpu", "guards", "want"),
    [
        (True, [], ["past-65535-rows, past-2^31-elements, late-inputs, graph-replay: no case"]),
        (True, ["late-inputs", "graph-replay", "past-2^31-elements"], ["past-65535-rows: no case"]),
        (False, ["past-8192-rows"], ["past-65535-rows: its cases are so large"]),
        (False, ["past-65535-rows"], []),
    ],
)
def test_each_guard_that_a_kernel_never_met_has_its_true_reason(on_gpu, guards, want):
    passed = Result("a", "op", "pass", *[""] * 6, guards=["repeat", *guards], on_gpu=on_gpu)
    for line, words in zip(unmet_lines([passed]), want, strict=True):
        assert line.startswith(f"op ran without {words}")


def test_kernels_are_named_only_if_their_rivals_met_the_guard():
    def passed(op, kernel, *guards):
        return Result("a", op, "pass", "", "", kernel, "", "", "", guards=["repeat", *guards])

    results = [passed("p", "a"), passed("p", "b"), passed("q", "c")]
    (line,) = unmet_lines([*results, passed("q", "d", "past-65535-rows")])
    assert line.startswith("p, q (c) ran without")


def test_tiled_cases_get_huge_batches_and_large_ones_a_word(gate, tmp_path):
    write_vectors(tmp_path / "a.h5", [rmsnorm_case(7, 8, 300), rmsnorm_case(2, 30_000)], {})
    ran = gate("run", "a.h5", "--impl", "cpu", "--stress")
    assert ran.verdicts == ["pass", "pass"]
    assert "past-65535-rows" in ran.cases[0]["guards"]
    assert "too large" in ran.cases[1]["guards_not_run"]["past-65535-rows"]
    assert "rmsnorm (1 case) ran without past-65535-rows: the case is too large" in ran.out


def test_huge_batches_run_one_at_a_time(gate, impl, tmp_path):
    mine = impl("""
        import os, time
        @kernelgate.kernel("softmax")
        def softmax(x, scale=1.0):
            if len(x) > 8192:
                os.mkdir("alone")
                time.sleep(0.3)
                os.rmdir("alone")
            e = np.exp(scale * (x.astype("f8") - x.max(1, keepdims=True).astype("f8")))
            return (e / e.sum(1, keepdims=True)).astype("f4").astype(x.dtype)
    """)
    write_vectors(tmp_path / "a.h5", cases("softmax/*/tails/*x3[12]"), {})
    ran = gate("run", "a.h5", "--impl", mine, "--workers", 3)
    assert set(ran.verdicts) == {"pass"}, ran.out
    assert sum("past-65535-rows" in record["guards"] for record in ran.cases) >= 3


@pytest.mark.parametrize(("workers", "flags"), [(3, []), (4, ["--stress"])])
def test_workers_share_a_case_and_only_its_huge_batches_wait(gate, impl, tmp_path, workers, flags):
    mine = impl("""
        import os, time
        @kernelgate.kernel("softmax")
        def softmax(x, y, scale=1.0):
            open(f"{'huge' if len(x) > 8192 else 'small'}-{os.getpid()}", "w").close()
            e = np.exp(scale * (x.astype("f8") - x.max(1, keepdims=True).astype("f8")))
            y[:] = (e / e.sum(1, keepdims=True)).astype("f4")
            y[65535:] *= x.itemsize == 2
    """)
    write_vectors(tmp_path / "a.h5", cases("softmax/*/tails/*x3[12]"), {})
    many = gate("run", "a.h5", "--impl", mine, "--workers", workers, *flags)
    assert [len([*tmp_path.glob(f"{size}-*")]) for size in ("small", "huge")] == [3, 1]
    one = gate("run", "a.h5", "--impl", mine, *flags)
    assert set(one.verdicts) == {"pass", "fail"}
    assert [c | {"seconds": 0} for c in one.cases] == [c | {"seconds": 0} for c in many.cases]
