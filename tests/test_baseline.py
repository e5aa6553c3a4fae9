"""`--baseline`, for `gate run` and `gate bench`."""

import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from conftest import SKIP

from kernelgate import GateError
from kernelgate.run.baseline import Baseline, baseline_for
from kernelgate.run.bench import baseline as bench_baseline
from kernelgate.run.options import Options
from kernelgate.run.results import Result
from kernelgate.run.side_files import SideFiles

PASS = Result("a", "op", "pass", "v.h5", "mine.py", "one", "", "", "", used=0.2)
SKIPPED = replace(PASS, verdict="skip", lines=["why"], used=None)


def baseline(*olds, kernels=("one",)):
    return Baseline(Path("old.json"), {"a": olds}, frozenset(("op", name) for name in kernels))


def by(kernel, result=PASS):
    return replace(result, kernel=kernel)


@pytest.mark.parametrize(
    ("olds", "kernels", "results", "is_lost"),
    [
        ([PASS], ["one"], [PASS], False),
        ([PASS], ["one"], [SKIPPED], True),
        ([PASS], ["one"], [replace(SKIPPED, outside_domain=True)], True),
        ([PASS], [], [], True),
        ([PASS], ["renamed"], [by("renamed")], False),
        ([PASS], ["renamed"], [by("renamed", SKIPPED)], True),
        ([PASS], ["a", "b", "c"], [by("a", SKIPPED), by("b"), by("c", SKIPPED)], False),
        ([PASS], ["one", "new"], [PASS, by("new", SKIPPED)], False),
        ([PASS], ["one", "new"], [SKIPPED, by("new")], True),
        ([PASS], ["one", "new"], [by("new", SKIPPED)], False),  # another shard has `one`
        ([PASS, by("deleted")], ["one"], [PASS], True),
        ([PASS, by("deleted")], ["merged"], [by("merged")], True),
        ([SKIPPED, by("deleted")], ["one"], [PASS], False),  # `one` has taken the case over
        ([PASS, by("two"), by("deleted")], ["one", "two"], [PASS], True),
        ([PASS, by("two"), by("deleted")], ["one", "two"], [by("two")], False),  # one shard says it
    ],
)
def test_a_pass_that_no_longer_runs_is_a_failure(olds, kernels, results, is_lost):
    held = baseline(*olds, kernels=kernels).held_to(Options([]), "a", results, kernels)
    assert sum(result.failed for result in held) == is_lost


def test_a_failure_that_a_looser_profile_admits_is_not_called_fixed():
    old = replace(PASS, verdict="fail", profile="f32")
    *lines, last = baseline(old).lines([replace(PASS, profile="half")])
    assert "op: one had profile f32, and has half now" in lines and "0 fixed" in last


def test_a_looser_profile_hides_no_loss(gate, impl, vectors, tmp_path):
    def run(profile, held_in, *flags):
        mine = impl(f"""
            @kernelgate.kernel("softmax", profile="{profile}")
            def mine(x, y):
                terms = np.exp((x - x.max(1, keepdims=True).astype("f4")).astype({held_in}))
                y[:] = terms / terms.sum(1, keepdims=True, dtype="f4")
        """)
        return gate("run", vectors("softmax/f16/tails/?x25?"), "--impl", mine, *flags)

    assert run("f32", "'f4'").status == 0
    (tmp_path / "results.json").rename(tmp_path / "old.json")
    ran = run("half", "'f4'", "--baseline", "old.json")
    assert ran.status == 0 and "mine had profile f32, and has half now" in ran.out
    ran = run("half", "x.dtype", "--baseline", "old.json")
    assert ran.status == 1 and "no longer passes in profile 'f32'" in ran.out, ran.out


@pytest.mark.parametrize(("used", "has_grown"), [(0.25, False), (0.6, True)])
def test_a_share_that_grew_is_named(used, has_grown):
    lines = list(baseline(PASS).lines([replace(PASS, used=used)]))
    assert ("uses more of its bound: a (0.20 to 0.60)" in lines) == has_grown


def test_a_run_says_what_changed(gate, casts, three, tmp_path):
    gate("run", three, "--impl", casts(cast="if x.size == 255: x = -x"))
    (tmp_path / "results.json").rename(tmp_path / "old.json")
    flags = "run", three, "--baseline", "old.json", "--impl"
    ran = gate(*flags, casts(cast="if x.size == 256: x = -x"))
    assert ran.status == 1 and "fixed: cast_e4m3/tails/1x255" in ran.out
    assert "newly fails: cast_e4m3/tails/1x256" in ran.out
    ran = gate(*flags, picky := casts(cast=f"if x.size == 257: {SKIP}"))
    assert ran.status == 1 and "1x257   it passed in old.json, and does not run now" in ran.out
    assert json.loads((tmp_path / "results.json").read_text())["exit_status"] == 1
    assert gate(*flags, picky, "-k", "255").status == 0
    assert gate(*flags, picky, "--json", "old.json").refused("would overwrite")


@pytest.mark.slow
def test_a_cell_that_is_slower_or_not_timed_fails_the_bench(gate, casts, three, tmp_path):
    flags = "bench", three, "-k", "256", "-k", "257", "--impl"
    gate(*flags, casts(cast="time.sleep(0.003)"))
    (tmp_path / "results.json").rename(tmp_path / "old.json")
    for body, status, words in (
        ("pass", 0, "0 slower, 2 faster"),
        ("time.sleep(0.015 * (x.size == 256))", 1, "slower: cast_e4m3/tails/1x256"),
        (f"if x.size == 257: {SKIP}", 1, "no longer timed: cast_e4m3/tails/1x257"),
    ):
        ran = gate(*flags, casts("renamed.py", cast=body), "--baseline", "old.json")
        assert ran.status == status and words in ran.out, ran.out


@pytest.mark.parametrize("text", ["", "[]", '{"cases": []}', '{"cases": [{"median_us": 1}]}'])
def test_what_is_no_bench_result_is_refused(tmp_path, text):
    (path := tmp_path / "old.json").write_text(text)
    with pytest.raises(GateError, match="gate bench --json"):
        bench_baseline.Baseline(path, ["cpu"])


def old_bench(tmp_path, complete=True, **times):
    cell = {"id": "a", "impl": "./mine.py", "device": "", "spread": 0}
    cases = [cell | {"kernel": kernel, "median_us": us} for kernel, us in times.items()]
    cases.append(cases[0] | {"impl": "cpu", "id": "b"})
    (path := tmp_path / "old.json").write_text(json.dumps({"complete": complete, "cases": cases}))
    return bench_baseline.Baseline(path, ["mine.py", "cpu"])


@pytest.mark.parametrize(
    ("times", "left_out", "is_slower"),
    [
        ({"fast": 1, "slow": 9}, [], False),
        ({"fast": 1}, [], False),
        ({"slow": 9}, [], True),
        ({"slow": 9}, ["fast"], False),
        ({"one": 9, "two": 9}, [], True),
        ({"one": 1, "two": 20}, [], False),
        ({"fast": 1, "slow": 20}, [], True),
    ],
)
def test_the_fastest_kernel_answers_for_one_that_is_gone(tmp_path, times, left_out, is_slower):
    old, chosen = old_bench(tmp_path, fast=1, slow=9), {("a", "mine.py", name) for name in times}
    old.narrow({"a"}, chosen | {("a", "mine.py", name) for name in left_out}, chosen)
    timed = [
        SimpleNamespace(result=by(name), speed=SimpleNamespace(median_us=us, spread=0))
        for name, us in times.items()
    ]
    assert old.has_slower(timed) == is_slower and not old.untimed(timed)


def test_a_bench_that_was_cut_short_or_shares_no_case_is_no_baseline(tmp_path):
    with pytest.raises(GateError, match="did not finish"):
        old_bench(tmp_path, complete=False, fast=1)
    with pytest.raises(GateError, match="none of the selected cases"):
        old_bench(tmp_path, fast=1).narrow({"c"}, set(), set())


def test_a_run_that_was_cut_short_or_shares_no_case_is_no_baseline(gate, casts, three, tmp_path):
    for flags, cause in (["-x"], "did not finish"), (["-k", "255"], "none of the selected cases"):
        gate("run", three, "--impl", casts(cast="x = -x"), *flags)
        (tmp_path / "results.json").rename(tmp_path / "old.json")
        ran = gate("run", three, "--impl", "cpu", "-k", "256", "--baseline", "old.json")
        assert ran.refused(cause)


@pytest.mark.parametrize(("known", "status"), [({}, "fail"), ({"a": "now"}, "known")])
def test_only_this_runs_known_failures_excuse_a_lost_pass(known, status):
    files = SideFiles(known, [replace(PASS, known_failure="then")])
    old = baseline_for(Path("old.json"), files, [(None, SimpleNamespace(id="a"))], [])
    assert [one.status for one in old.held_to(Options([]), "a", [], [])] == [status]
