"""Small things that a day's use asks for."""

import os

import pytest

from kernelgate.entry import matching
from kernelgate.run.worker.tracebacks import explain

IDS = ["a/tails/1x2", "a/tails/1x25", "a/basic/1x2"]


@pytest.mark.parametrize(
    ("pattern", "found"),
    [("tails", IDS[:2]), ("a/tails/1x2", IDS[:1]), ("*1x2", IDS[::2]), ("tails*", []), ("", [])],
)
def test_plain_text_is_a_whole_id_or_else_part_of_one(pattern, found):
    assert matching(pattern, IDS) == set(found)


def test_show_takes_a_folder_or_nothing(gate, three):
    assert "cast_e4m3/tails/1x257" in gate("show", three.parent).out
    assert gate("show", three.parent, "x256").out.startswith("cast_e4m3/tails/1x256\n")
    assert "softmax(x, scale=" in gate("show").out


def test_profile_overrides_the_decorator(gate, vectors):
    ran = gate("run", vectors("softmax/f32/basic/1x32"), "--impl", "cpu", "--profile", "half")
    assert ran.status == 0 and ran.cases[0]["profile"] == "half"


def test_the_page_has_the_terminals_remarks(gate, casts, vectors, tmp_path):
    mine = casts(cast="if x.size > 200: x = -x")
    ran = gate("run", vectors("cast_e4m3/tails/*"), "--impl", mine, "--html", "r.html")
    page = (tmp_path / "r.html").read_text()
    for start in "only when", "rerun: ":
        lines = [line.strip() for line in ran.out.splitlines() if line.strip().startswith(start)]
        assert lines and all(line in page for line in lines)


def test_a_chained_exception_shows_its_cause():
    error, cause = RuntimeError("compilation failed"), NameError("BLOCK")
    error.__cause__, cause.__context__ = cause, error
    assert explain(error) == ["RuntimeError: compilation failed", "caused by NameError: BLOCK"]


def test_tritons_interpreter_is_named_in_a_failure(gate, casts, three, tmp_path):
    (tmp_path / "triton.py").touch()
    mine = casts(head="import triton\n", cast="x = -x")
    ran = gate("run", three, "--impl", mine, env=os.environ | {"TRITON_INTERPRET": "1"})
    assert "Triton's interpreter is on" in ran.out


def test_a_cases_notes_come_only_with_its_failure(gate, impl, vectors):
    path = vectors("router/bf16/tails/t7-e1-k1")
    assert "clamp" not in gate("run", path, "--impl", "cpu").out
    ran = gate("run", path, "--impl", impl("kernelgate.kernel('router')(lambda **_: 1 / 0)"))
    assert ran.out.count("the clamp is unreachable") == 1


def test_only_the_first_crashes_print_a_stack(gate, casts, three):
    ran = gate("run", three, "--impl", casts(a="os.abort()", b="x.size == 255 and os.abort()"))
    assert ran.verdicts.count("crash") == 4 and ran.err.count("Fatal Python error") == 3
