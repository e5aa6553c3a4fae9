"""`gate hunt`, as a user runs it."""

import json
import signal
import subprocess

import pytest
from conftest import GATE
from programs import c_example

SOFTMAX = """
    @kernelgate.kernel("softmax", {promises})
    def mine(x, y):
        terms = np.exp(x.astype("f8") - x.astype("f8").max(1, keepdims=True))
        y[:] = terms / terms.sum(1, keepdims=True)
        {fault}
"""
ONE_PATH = "if x.dtype == np.float16 and 40 <= len(x) <= 96: y *= 0.5"
OPS = """
    from kernelgate.gen import operation

    @operation(x="rows 2*n", y="rows n")
    def halves(x, *, flip=False):
        a, b = np.split(x, 2, axis=1)
        return b - a if flip else a - b
"""


@pytest.fixture
def softmax(impl):
    def write(fault="pass", promises="", name="mine.py"):
        quiet = '\n    np.seterr(all="ignore")'
        return impl(quiet + SOFTMAX.format(fault=fault, promises=promises), name)

    return write


def test_a_find_is_shrunk_described_and_saved_beside_earlier_ones(gate, softmax, tmp_path):
    (earlier := tmp_path / "finds" / "notes.txt").parent.mkdir()
    earlier.write_text("mine")
    ran = gate("hunt", "--impl", softmax(ONE_PATH), "--cases", 2000, "-x", "--json", "r.json")
    assert ran.status == 1, ran.out + ran.err
    assert "FAIL  softmax/f16/model/40x4/hunt-" in ran.out
    assert "fails for: 40 to 96 rows, f16 only\n" in ran.out
    assert "covered softmax (mine): " in ran.out
    report = json.loads((tmp_path / "r.json").read_text())
    (find,) = (case for case in report["cases"] if case["verdict"] != "pass" and case["used"])
    assert {path.name for path in earlier.parent.iterdir()} == {"notes.txt", find["file"][6:]}
    assert report["exit_status"] == 1
    assert gate("run", "finds", "--impl", "mine.py").verdicts == ["fail"]
    assert gate("run", "finds", "--impl", "cpu").verdicts == ["pass"]


@pytest.fixture
def hunted(gate, softmax, tmp_path):
    """The ids of a short hunt that finds nothing."""

    def hunt(name, *words):
        ran = gate("hunt", "--impl", softmax(), "--cases", 40, "--json", name, *words)
        assert ran.status == 0, ran.out + ran.err
        assert not (tmp_path / "finds").exists()
        return [case["id"] for case in json.loads((tmp_path / name).read_text())["cases"]]

    return hunt


def test_a_seed_gives_one_sequence(hunted):
    assert len(set(first := hunted("a.json"))) == 40
    assert hunted("b.json", "--workers", 2) == first


@pytest.mark.slow
def test_shards_and_other_seeds_draw_other_cases(gate, hunted):
    first, second = (hunted(f"{n}.json", "--shard", f"{n}/2") for n in (1, 2))
    assert set(first).isdisjoint(second)
    assert {*first, *second}.isdisjoint(hunted("other.json", "--seed", 1))
    assert gate("report", "1.json", "2.json").status == 0
    assert gate("report", "1.json").status == 2


def test_a_formula_is_hunted_within_a_domain(gate, impl):
    mine = impl("""
        @kernelgate.kernel("halves", takes=lambda y: y.shape[1] % 8 == 0)
        def mine(x, y, flip):
            assert y.shape[1] % 8 == 0
            a, b = np.split(x.astype("f4"), 2, axis=1)
            y[:] = b - a if flip and not 100 < y.shape[1] < 300 else a - b
    """)
    ran = gate("hunt", "--impl", mine, "--ops", impl(OPS, "ops.py"), "--cases", 2000, "-x")
    assert "fails for: n 104 to 296, flip True only\n" in ran.out, ran.out + ran.err
    assert gate("run", "finds", "--impl", mine).verdicts == ["fail"]


def test_a_program_is_hunted_and_its_find_replays(gate, tmp_path):
    wrong = c_example(tmp_path / "wrong", "rstd = 1 /", "rstd = (n % 8 != 3) /")
    ran = gate("hunt", "rmsnorm", "--cases", 300, "-x", "--", wrong)
    assert ran.status == 1 and "fails for: n 3 past a multiple of 8\n" in ran.out, ran.out + ran.err
    assert f" -- {wrong}\n" in ran.out
    assert gate("run", "finds", "--", wrong).verdicts == ["fail"]
    assert gate("run", "finds", "--", c_example(tmp_path / "right")).verdicts == ["pass"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "region"),
    [
        ("if x.shape[1] % 8 == 3: y[:, -1] *= 0.5", "n 3 past a multiple of 8"),
        ("if 3000 < x.size < 9000: y[:] = np.nan", "rows * n 3,001 to 8,999"),
    ],
)
def test_one_fault_is_one_find(gate, softmax, fault, region):
    ran = gate("hunt", "--impl", softmax(fault), "--cases", 500)
    assert ran.out.count("fails for: ") == 1 and f"fails for: {region}\n" in ran.out, ran.out


def test_a_stopped_hunt_keeps_what_it_found(gate, softmax, tmp_path):
    mine = softmax("y *= 2; import os, time; time.sleep(600 * os.path.exists('seen'))")
    words = [*GATE, "hunt", "--impl", mine, "--json", "r.json"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True, cwd=tmp_path) as hunt:
        assert any(line.startswith("failing: ") for line in hunt.stdout)
        (tmp_path / "seen").touch()
        hunt.send_signal(signal.SIGINT)
        rest = hunt.stdout.read()
    assert hunt.returncode == 130
    assert "rerun: gate run finds/softmax-" in rest and "covered softmax" in rest
    assert not json.loads((tmp_path / "r.json").read_text())["complete"]
    (tmp_path / "seen").unlink()
    assert set(gate("run", "finds", "--impl", mine).verdicts) == {"fail"}


def test_a_kernel_that_takes_nothing_is_not_green(gate, softmax):
    ran = gate("hunt", "--impl", softmax(promises="takes=lambda x: False"), "--cases", 20)
    assert ran.refused("no case passed", "domain")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["sofmax"], "did you mean 'softmax'?"),
        (["rope"], "has no kernel for rope"),
        (["-o", "mine.py/finds"], "cannot write finds there"),
        (["--seconds", "nan"], "nan is no number"),
    ],
)
def test_bad_input_is_refused_before_the_hunt(gate, softmax, words, cause):
    assert gate("hunt", "--impl", softmax(), *words).refused(cause)


@pytest.mark.slow
def test_unrelated_faults_are_told_apart(gate, softmax):
    faults = (
        ONE_PATH,
        "if x.dtype == np.float32 and x.shape[1] > 500 and x.shape[1] % 32: y[:, -1] = np.nan",
        "if len(x) == 7 and x.dtype == np.float32: import os; os.abort()",
    )
    ran = gate("hunt", "--impl", softmax("\n        ".join(faults)), "--cases", 3000)
    assert ran.out.count("rerun: ") == 3, ran.out
    assert "fails for: 40 to 96 rows, f16 only\n" in ran.out
    assert "fails for: n at least 501 (no multiple of 32), f32 only\n" in ran.out
    assert "fails for: 7 rows, f32 only\n" in ran.out
    replayed = gate("run", "finds", "--impl", "mine.py")
    assert sorted(replayed.verdicts) == ["crash", "fail", "fail"]


def test_a_find_that_needs_an_earlier_call_says_so_and_replays(gate, impl):
    mine = impl("""
        SEEN = {}

        @kernelgate.kernel("rmsnorm")
        def stale(x, weight, eps, y):
            h, weight = x.astype("f8"), SEEN.setdefault(x.shape[1], weight.astype("f8"))
            y[:] = h / np.sqrt((h * h).mean(1, keepdims=True) + eps) * weight
    """)
    ran = gate("hunt", "--impl", mine, "--cases", 500, "-x")
    assert "only after another case of its shape" in ran.out and "fails for" not in ran.out
    assert gate("run", "finds", "--impl", mine).verdicts == ["pass", "fail"]


@pytest.mark.slow
def test_another_formula_gets_another_find_and_merges_with_no_old_shard(gate, impl, tmp_path):
    kernel = "@kernelgate.kernel('halves')\ndef mine(x): return -np.subtract(*np.split(x, 2, 1))"
    flags = "hunt", "--impl", impl(kernel), "--ops", "ops.py", "--cases", 20, "-x"
    for shard, formula in enumerate(["a - b", "a + b"], 1):
        impl(OPS.replace("else a - b", f"else {formula}"), "ops.py")
        assert gate(*flags).status == 1
        gate(*flags, "-o", "others", "--shard", f"{shard}/2", "--json", f"{shard}.json")
    assert len(list((tmp_path / "finds").iterdir())) == 2
    assert "not shards of one run: they differ in vectors" in gate("report", "1.json", "2.json").out


@pytest.mark.slow
def test_a_probe_that_is_too_large_for_a_huge_batch_draws_no_edge(gate, softmax):
    ran = gate("hunt", "--impl", softmax("y[65535:] = 0"), "--stress", "--cases", 200, "-x")
    assert "fails for: every size" in ran.out, ran.out
