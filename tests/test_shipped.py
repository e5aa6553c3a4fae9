"""`--impl NAME[:PART]` finds an adapter by its file's name, and imports only that one."""

import sys
from dataclasses import replace
from importlib.machinery import ModuleSpec
from types import ModuleType

import pytest

from kernelgate import GateError
from kernelgate.decorator import DECLARED
from kernelgate.reader import VectorFile
from kernelgate.run import shipped
from kernelgate.run.causes import find_causes
from kernelgate.run.console import failure_lines, summary_lines
from kernelgate.run.decision import unproved
from kernelgate.run.options import Options
from kernelgate.run.plan import Task
from kernelgate.run.protocol import Load, Outcome
from kernelgate.run.results import Result
from kernelgate.run.verdict import Answered, judge
from kernelgate.run.worker.loader import Functions

NAME = "kernelgate.kernels.engines"
ADAPTERS = {
    "plain": "@kernel('softmax')\ndef plain(x): ...",
    "two_parts": """
from . import plain
def load(part):
    kernel(part or "rope")(lambda x: x)
FINDINGS = [("*", "*/1x25?", "its bound", "it negates"), ("other", "*", "", "not this one")]
def notes():
    return ["version 7"]
""",
    "absent": "import an_engine_that_is_not_installed",
    "_helper": "",
}


@pytest.fixture(autouse=True)
def adapters(tmp_path, monkeypatch):
    for name, code in ADAPTERS.items():
        (tmp_path / f"{name}.py").write_text(f"from kernelgate import kernel\n{code}")
    package = ModuleType(NAME)
    package.__spec__ = ModuleSpec(NAME, None, is_package=True)
    package.__path__ = package.__spec__.submodule_search_locations = [str(tmp_path)]
    monkeypatch.setitem(sys.modules, NAME, package)
    declared, DECLARED[:] = DECLARED[:], []
    shipped.engines.cache_clear()
    yield
    shipped.engines.cache_clear()
    DECLARED[:] = declared
    for name in ADAPTERS:
        sys.modules.pop(f"{NAME}.{name}", None)


@pytest.mark.parametrize(("impl", "op"), [("two-parts", "rope"), ("two-parts:act", "act")])
def test_an_adapter_gets_its_part_and_only_its_own_kernels_count(impl, op):
    loaded = Functions(Load(impl)).load()
    assert [kernel.op for kernel in loaded.kernels] == [op] and loaded.notes == ["version 7"]
    assert [finding.text for finding in loaded.kernels[0].findings] == ["it negates"]


@pytest.mark.parametrize(
    ("line", "finding"), [("9x its bound", "it negates"), ("wrote past the end", None)]
)
def test_a_finding_names_only_the_failure_that_it_matches(three, line, finding):
    (kernel,) = Functions(Load("two-parts:cast_e4m3")).load().kernels
    with VectorFile(three) as vectors:
        task = Task(vectors, entry := vectors.entries[0], 0, kernel, entry.profiles[0])
        answered = Answered(task, vectors.read(entry), Outcome("fail", [line]), 0)
    result = judge(Options([three]), answered).result
    assert result.failed and result.finding == finding


def test_a_new_fault_is_printed_apart_from_a_finding_that_it_resembles(three):
    (kernel,) = Functions(Load("two-parts:cast_e4m3")).load().kernels
    options, finished = Options([three], impl="two-parts"), []
    with VectorFile(three) as vectors:
        for entry in vectors.entries:
            task = Task(vectors, entry, 0, replace(kernel, name="odd"), entry.profiles[0])
            outcome = Outcome("fail", ["9x its bound"])
            finished.append(judge(options, Answered(task, vectors.read(entry), outcome, 0)))
        finished[0] = replace(finished[0], result=replace(finished[0].result, finding=None))
        results, causes = find_causes(finished, [])
    assert {cause.smallest.finding for cause in causes} == {None, "it negates"}
    assert "no known finding, in 1 case" in summary_lines(options, results, 3, 0)
    assert "      kernel: odd" in failure_lines(options, results[0])


@pytest.mark.parametrize(
    ("impl", "words"),
    [
        ("absent", "an_engine_that_is_not_installed"),
        ("plain:part", "has no parts"),
        ("-helper", "takes cuda, cpu, absent, plain, two-parts or FILE.py"),
    ],
)
def test_what_cannot_be_loaded_is_no_wrong_kernel(impl, words):
    with pytest.raises(GateError, match=words):
        Functions(Load(impl))


@pytest.mark.parametrize(("impl", "is_green"), [("plain", True), ("mine.py", False)])
def test_only_an_engines_kernel_may_have_no_selected_case_in_its_domain(impl, is_green):
    passed = Result("a", "attention", "pass", "v.h5", impl, "prefill", "", "", "")
    outside = replace(passed, verdict="skip", kernel="decode", outside_domain=True)
    assert (not unproved([passed, outside])) == is_green
    assert unproved([outside])
    assert (not unproved([passed, outside], strict=True)) == is_green
    assert (not unproved([passed, replace(outside, op="other")])) == is_green
    assert unproved([passed, replace(outside, op="other")], strict=True)
