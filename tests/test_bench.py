"""`gate bench`, on NumPy kernels whose times are known."""

import json
import statistics
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from kernelgate import untimed
from kernelgate.layout_changes import UntimedSteps
from kernelgate.reader import VectorFile
from kernelgate.run.bench.limits import Limits
from kernelgate.run.worker.stopwatches import Stopwatches

CASE = "cast_e4m3/tails/1x256"
CAST = """
import itertools, os, time
import ml_dtypes

calls = itertools.count(1)

def right(x):
    return x.clip(-448, 448).astype(ml_dtypes.float8_e4m3fn)
"""
KERNEL = """
@kernelgate.kernel("cast_e4m3")
def {name}(x):
    {body}
    return right(x)
"""


@pytest.fixture
def casts(impl):
    """A file of right kernels, each of which runs one statement first."""

    def write(file, **bodies):
        kernels = (KERNEL.format(name=name, body=body) for name, body in bodies.items())
        return impl(CAST + "".join(kernels), file)

    return write


@pytest.fixture
def bench(gate, vectors):
    def run(*impls, pattern=CASE, kernels=()):
        options = [word for impl in impls for word in ("--impl", impl)]
        options += [word for glob in kernels for word in ("--kernel", glob)]
        return gate("bench", vectors("cast_e4m3/tails/1x25[567]"), *options, "-k", pattern)

    return run


def test_only_a_right_kernel_is_timed(bench, casts):
    ran = bench("cpu", casts("wrong.py", negated="x = -x"))
    assert (ran.status, ran.verdicts) == (1, ["pass", "fail"])
    assert ran.cases[0]["median_us"] > 0
    assert ran.cases[0]["guards"]
    assert "median_us" not in ran.cases[1]
    assert "times as fast" not in ran.out


def test_there_is_no_ratio_to_a_failed_kernel(bench, casts):
    ran = bench(casts("wrong.py", negated="x = -x"), "cpu")
    assert ran.cases[1]["median_us"] > 0
    assert ran.cases[1]["ratio"] is None


@pytest.mark.parametrize(
    ("fault", "verdict"), [("x = -x", "fail"), ("raise OSError", "error"), ("os.abort()", "crash")]
)
def test_a_fault_in_the_timed_calls_gets_no_time(bench, casts, fault, verdict):
    ran = bench(casts("tired.py", tired=f"if next(calls) > 6: {fault}"), "cpu")
    assert (ran.status, ran.verdicts) == (1, [verdict, "pass"])
    assert "median_us" not in ran.cases[0]
    assert ("right at first, but not in the timed calls" in ran.out) == (verdict == "fail")


def test_a_crash_is_not_blamed_on_its_neighbour(bench, casts):
    ran = bench(casts("two.py", fine="pass", tired="if next(calls) > 6: os.abort()"))
    assert (ran.status, ran.verdicts) == (1, ["skip", "crash"])


def test_samples_alternate(bench, casts, tmp_path):
    log = "open('calls', 'a').write({!r})"
    ran = bench(casts("a.py", a=log.format("a")), casts("b.py", b=log.format("b")))
    assert 5 <= ran.cases[0]["samples"] == ran.cases[1]["samples"] <= 15
    assert (tmp_path / "calls").read_text().count("ab") > ran.cases[0]["samples"]


def test_a_slow_kernel_is_called_few_times(bench, casts, tmp_path):
    ran = bench(casts("slow.py", slow="open('calls', 'a').write('.'), time.sleep(0.05)"))
    assert ran.cases[0]["samples"] == 5
    assert ran.cases[0]["median_us"] >= 50_000
    assert len((tmp_path / "calls").read_text()) < 16


def test_ratios_are_between_each_sides_fastest_kernel(bench, casts, tmp_path):
    first = casts("first.py", slow="time.sleep(0.004)", quick="pass")
    rival = casts("rival.py", slower="time.sleep(0.008)", slow="time.sleep(0.002)")
    ran = bench(first, rival, pattern="*25[56]")
    times = [case["median_us"] for case in ran.cases]
    assert times[2] >= 8000
    assert [case["ratio"] for case in ran.cases[:4]] == [time / times[1] for time in times[:4]]

    (comparison,) = json.loads((tmp_path / "results.json").read_text())["comparisons"]
    ratios = [min(times[i + 2 : i + 4]) / times[i + 1] for i in (0, 4)]
    assert comparison["geometric_mean"] == pytest.approx(statistics.geometric_mean(ratios))
    assert comparison["lowest"] == min(ratios)
    assert f"{first} (exact) is {comparison['geometric_mean']:.2f} times as fast as" in ran.out


def test_rates_count_each_tensor_once(bench, tmp_path):
    ran = bench("cpu")
    (case,) = ran.cases
    limits = json.loads((tmp_path / "results.json").read_text())["devices"][case["device"]]
    assert case["gb_per_s"] == pytest.approx(256 * (4 + 1) / case["median_us"] / 1e3)
    assert case["copy_share"] == pytest.approx(case["gb_per_s"] / limits["copy_gb_per_s"])
    assert 0.01 < limits["copy_gb_per_s"] < 1000
    assert limits["empty_launch_us"] is None
    assert case["limit_share"] == pytest.approx(case["copy_share"])
    assert case["chain_us"] == case["median_us"]
    assert case["batching_gain"] is None
    assert case["in_cache"]
    assert "wall clock, in cache" in ran.out


def test_batching_is_measured_against_one_row_of_the_same_weights(gate, vectors):
    file = vectors("matvec/q4_K/model/2048x512-n[12]", "matvec/q3_K/model/2048x512-n32")
    ran = gate("bench", file, "--impl", "cpu")
    by_batch = {case["batch"]: case for case in ran.cases}
    gains = {batch: case["batching_gain"] for batch, case in by_batch.items()}
    wanted = 2 * by_batch[1]["median_us"] / by_batch[2]["median_us"]
    assert gains == {1: None, 2: pytest.approx(wanted), 32: None}
    assert by_batch[1]["limit_us"] > 0
    copies = by_batch[1]["weight_copies"]  # a slow host gets fewer
    assert copies > 1
    assert by_batch[1]["in_cache"] == (copies * 2048 * 288 < 32 << 20)


@pytest.mark.parametrize(
    ("globs", "timed"), [(["*:b*", "!*:b2"], ["b1"]), (["!*.py:*", "*:a"], ["cast_e4m3", "a"])]
)
def test_kernel_globs_apply_in_order(bench, casts, globs, timed):
    ran = bench("cpu", casts("three.py", a="pass", b1="pass", b2="x = -x"), kernels=globs)
    assert (ran.status, [case["kernel"] for case in ran.cases]) == (0, timed)


@pytest.mark.parametrize(
    ("glob", "words"),
    [("gpu:*", "cpu:cast_e4m3"), ("!cpu:typo", "matches no"), ("!*", "every kernel")],
)
def test_kernel_globs_must_leave_a_kernel(bench, glob, words):
    assert bench("cpu", kernels=[glob]).refused("--kernel", words)


def test_an_untimed_step_runs_once_for_the_timing_and_is_marked(bench, casts, tmp_path):
    step = "x = untimed(lambda: (open('steps', 'a').write('.'), untimed(x.copy))[1])"
    body = f"untimed = kernelgate.untimed; {step}; assert untimed(int) == 0"
    ran = bench(casts("mine.py", mine=body))
    assert ran.status == 0 and ran.cases[0]["untimed_steps"] and "untimed steps" in ran.out
    assert (tmp_path / "steps").read_text() == "..."  # two launches of the gate, and the timing


def test_an_untimed_step_may_not_make_the_output(bench, casts):
    kept = casts("kept.py", kept="return kernelgate.untimed(lambda: right(x))")
    ran = bench(kept, casts("fair.py", fair="x = kernelgate.untimed(x.copy)"))
    assert (ran.status, ran.verdicts) == (1, ["fail", "pass"])
    assert "an untimed step runs only once" in ran.out


def test_the_comparison_says_who_has_untimed_steps(bench, casts):
    mine = casts("mine.py", mine="x = kernelgate.untimed(x.copy)")
    assert f"; {mine} has untimed steps" in bench("cpu", mine).out


def test_an_untimed_step_on_a_weight_has_a_result_for_each_copy():
    x, weights = np.ones(2), [np.ones(2), np.ones(2)]
    steps = UntimedSteps(weights)

    def kernel(w):
        return untimed(x.copy), untimed(w.copy), untimed(lambda: w + x), untimed(partial(abs, w))

    calls = [steps.call(partial(kernel, w)) for w in weights * 2]
    assert [len(set(map(id, results))) for results in zip(*calls, strict=True)] == [1, 2, 2, 2]


def test_a_kernel_that_is_left_out_is_not_missed_in_the_baseline(gate, vectors, casts, tmp_path):
    steady = casts("a.py", a="time.sleep(0.002)")
    both = (
        "bench",
        vectors("cast_e4m3/tails/1x25[567]"),
        "-k",
        CASE,
        "--impl",
        steady,
        "--impl",
        "cpu",
    )
    gate(*both)
    old = (tmp_path / "results.json").rename(tmp_path / "old.json")
    assert "0 no longer timed" in gate(*both, "--kernel", "!cpu:*", "--baseline", old).out


@pytest.mark.slow
def test_the_calls_over_many_copies_share_no_deadline(gate, vectors, impl):
    slow = impl("""
        import time

        @kernelgate.kernel("rmsnorm")
        def slow(x, weight, eps):
            time.sleep(0.2)
            return x / ((x * x).mean(1, keepdims=True) + eps) ** 0.5 * weight
    """)
    case = "rmsnorm/f32/long-rows/2x262147"
    ran = gate("bench", vectors(case), "-k", case, "--impl", slow, "--timeout", 1.5)
    assert ran.status == 0, ran.out
    assert ran.cases[0]["weight_copies"] <= 2


def test_the_spacers_time_is_not_counted():
    class Gpu:
        """Each launch advances a clock. A call overlaps the one before by 1 µs."""

        ON_GPU, now, last = True, 0.0, ""

        def launch(self, name, micros):
            self.now, self.last = self.now + micros - (name == self.last == "call"), name

        def stall(self, cycles):
            self.launch("spacer", cycles / 1000)

        def stopwatch(self, calls, capture):
            def seconds():
                calls()
                self.now = 0
                calls()
                return self.now / 1e6

            return "graph replay", seconds

    gpu = Gpu()
    stopwatches = Stopwatches(gpu, [lambda: gpu.launch("call", 3)] * 5)
    assert stopwatches.sample() == pytest.approx((3e-6, 2e-6))


@pytest.mark.parametrize(
    ("pattern", "bits"),
    [
        ("gemm/bf16/model/1x2048x7168", 16),
        ("scaled_gemm/e4m3/model/1x2048x7168-row-bf16", 8),
        ("act/mcg-2bit/model/m1-2048x1024", 8),
        ("matvec/q4_K/model/2048x512-n1", 16),
        ("paged_attention/bf16/model/1x1x1024-32on8x128-p16", 16),
        ("softmax/f32/model/8192x4096", 32),
    ],
)
def test_the_limit_takes_the_product_rate_of_the_operands(vectors, pattern, bits):
    with VectorFile(vectors(pattern)) as file:
        (entry,) = file.entries
    limits = Limits(1000, 1, {16: 2, 32: 1})
    assert limits.least_us(entry, 0) == pytest.approx(entry.flops / (32 / bits) / 1e6 + 1)
    assert limits.least_us(entry, 10**12) == pytest.approx(1e6 + 1)


def test_an_interrupted_run_keeps_its_figures(bench, casts, tmp_path):
    interrupt = "if x.size == 256: os.kill(os.getppid(), 2), time.sleep(9)"
    ran = bench(casts("mine.py", mine=interrupt), pattern="*25[56]")
    assert ran.status not in (0, 1)
    assert [case["median_us"] > 0 for case in ran.cases] == [True]
    assert not json.loads((tmp_path / "results.json").read_text())["complete"]


def test_it_needs_cases_worth_timing(gate, vectors):
    ran = gate("bench", vectors("cast_e4m3/tails/1x25[567]"), "--impl", "cpu")
    assert ran.refused("no model-sized case", "-k")


@pytest.mark.gpu
def test_a_kernel_that_no_graph_can_hold_is_timed_with_events(gate, vectors):
    kernels = Path(__file__).parent / "impls" / "uncapturable.py"
    ran = gate("bench", vectors("softmax/f32/tails/5x100"), "--impl", kernels, "-k", "*")
    assert ran.status == 0, ran.out
    assert [case["method"] for case in ran.cases] == ["graph replay"] + ["events"] * 4
    assert all(case["median_us"] > 400_000 / 3e3 for case in ran.cases)  # the stall, at 3 GHz


@pytest.mark.gpu
def test_pytorch_is_captured_again_after_a_kernel_that_reads_back(gate, vectors, impl):
    pytest.importorskip("torch")
    kernels = impl("""
        @kernelgate.kernel("softmax", arrays="torch")
        def reads_back(x):
            return x.cpu().softmax(1).to(x.device)

        @kernelgate.kernel("softmax", arrays="torch")
        def plain(x):
            return x.softmax(1)
    """)
    ran = gate("bench", vectors("softmax/f32/tails/5x100"), "--impl", kernels, "-k", "*")
    assert [case.get("method") for case in ran.cases] == ["events", "graph replay"], ran.out


def test_a_plan_is_marked_as_untimed(bench, impl):
    kernel = KERNEL.format(name="mine", body="pass").replace('")', '", plan=lambda: {})')
    assert bench(impl(CAST + kernel)).cases[0]["untimed_steps"]
