"""Exit 0 means proof: nothing failed, and each kernel that was offered a case passed one."""

import json
import os
import platform
import signal
import subprocess
import sys
from dataclasses import replace
from types import ModuleType

import pytest
from conftest import GATE, KERNEL, SKIP, cases
from programs import c_example

from kernelgate import GateError
from kernelgate.run.options import Options
from kernelgate.run.worker.sources import IMPL_FILE, Sources, program_digests
from kernelgate.writer import write_vectors


def shard(gate, folder, index, *arguments):
    """Its exit status. Its results are left in INDEX.json."""
    status = gate("run", "--shard", f"{index}/2", *arguments).status
    (folder / "results.json").rename(folder / f"{index}.json")
    return status


def test_a_kernel_that_skips_everything_is_named(gate, casts, three, tmp_path):
    mine = casts(good="pass", idle=SKIP)
    assert gate("bench", three, "--impl", mine, "-k", "*256").refused("idle", "not today")
    assert gate("run", three, "--impl", mine, "--junit", "r.xml").refused("idle", "not today")
    assert "idle" in (tmp_path / "r.xml").read_text().partition("<error")[2].partition(">")[0]
    assert json.loads((tmp_path / "results.json").read_text())["exit_status"] == 2
    merged = gate("report", (tmp_path / "results.json").rename(tmp_path / "r.json"))
    assert merged.status == 2 and "no case passed with idle" in merged.out


def test_kernels_of_one_name_are_told_apart(gate, casts, three):
    mine = casts(head=KERNEL.format("cast", SKIP), cast="pass")
    assert gate("run", three, "--impl", mine).refused("cast#1")


@pytest.mark.parametrize(("when", "merged"), [("x.size != 256", 0), ("True", 2)])
def test_for_shards_the_merged_run_needs_the_pass(gate, casts, three, tmp_path, when, merged):
    mine = casts(picky=f"if {when}: {SKIP}")
    assert [shard(gate, tmp_path, index, three, "--impl", mine) for index in (1, 2)] == [0, 0]
    assert gate("report", "1.json", "2.json").status == merged


@pytest.mark.parametrize(
    ("head", "body"), [("import helper\n", "pass"), ("", "import helper")], ids=["early", "late"]
)
def test_shards_must_agree_on_the_modules_beside_the_file(gate, casts, three, tmp_path, head, body):
    mine = casts(head=head, cast=body)
    for index in 1, 2:
        (tmp_path / "helper.py").write_text(f"VERSION = {index}")
        assert shard(gate, tmp_path, index, three, "--impl", mine) == 0
    ran = gate("report", "1.json", "2.json")
    assert ran.status == 2 and "helper.py changed" in ran.out


def test_shards_must_agree_on_a_program_script(gate, vectors, tmp_path):
    path, program = vectors("rmsnorm/*/basic/4x32"), c_example(tmp_path)
    for index, remark in (1, "one"), (2, "two"):
        (tmp_path / "start.sh").write_text(f"exec {program} # {remark}")
        assert shard(gate, tmp_path, index, path, "--", "sh", "start.sh") == 0
    ran = gate("report", "1.json", "2.json")
    assert ran.status == 2 and "start.sh changed" in ran.out


def test_the_scripts_that_a_command_line_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "a.jl", "b.py", "c d.sh", "run.log":
        (tmp_path / name).write_text(name)
    digests = program_digests(["sh", "-c", "cd .;x 'a.jl'>run.log", "--with=b.py", "c d.sh"])
    assert {name for name in digests if "/" not in name} == {"a.jl", "b.py", "c d.sh"}


def test_modules_count_behind_a_link_and_when_compiled(tmp_path, monkeypatch):
    (folder := tmp_path / "real").mkdir()
    (link := tmp_path / "link").symlink_to(folder)
    (folder / "mine.py").touch()
    for name, data in ("helper.py", b"A = 1"), ("extension.so", b"\0"):
        (folder / name).write_bytes(data)
        monkeypatch.setitem(sys.modules, name, type("Special", (ModuleType,), {})(name))
        sys.modules[name].__file__ = str(link / name)
    names = Sources(link / "mine.py").digests().keys()
    assert names == {IMPL_FILE, "helper.py", f"extension.so on {platform.node()}"}


def test_a_neighbour_is_never_taken_from_stale_bytecode(gate, casts, three, tmp_path):
    mine = casts(head="from helper import SIGN\n", cast="x = x * SIGN")
    for sign, status in ("+1", 0), ("-1", 1):
        (tmp_path / "helper.py").write_text(f"SIGN = {sign}")
        os.utime(tmp_path / "helper.py", (1e9, 1e9))
        ran = gate("run", three, "--impl", mine, env=os.environ | {"PYTHONDONTWRITEBYTECODE": ""})
        assert ran.status == status


def test_strict_wants_every_selected_case_to_run(gate, casts, vectors, tmp_path):
    path, mine = vectors("cast_e4m3/tails/1x256", "softmax/f32/basic/1x32"), casts(cast="pass")
    assert gate("run", path, "--impl", mine, "--html", "r.html").status == 0
    assert "left out, with no kernel" in (tmp_path / "r.html").read_text()
    ran = gate("run", path, "--impl", mine, "--strict", "--junit", "r.xml")
    assert (ran.status, ran.verdicts) == (1, ["pass", "skip"])
    assert "skipped 1 case of softmax: there is no kernel" in ran.out
    assert 'failures="1"' in (tmp_path / "r.xml").read_text()


def test_strict_wants_the_cases_of_other_profiles_too(gate, tmp_path):
    (case,) = cases("softmax/f32/basic/1x32")
    only_half = replace(case, id="other", rules={"half": case.rules["half"]})
    write_vectors(tmp_path / "two.h5", [case, only_half], {})
    ran = gate("run", "two.h5", "--impl", "cpu", "--strict")
    assert ran.status == 1 and "there is no kernel in profile half" in ran.out


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        ("from other import broken", 1, "FAIL "),
        ("import other", 0, "left out: other.broken"),
        ("from kernelgate.kernels.cpu.act import cast_e4m3", 0, "act.cast_e4m3, a bundled kernel"),
    ],
)
def test_an_imported_kernel_is_judged_or_named(gate, casts, three, line, status, words):
    casts("other.py", broken="x = -x")
    ran = gate("run", three, "--impl", casts(head=f"{line}\n", cast="pass"))
    assert ran.status == status and words in ran.out


def test_a_kernel_that_a_running_one_imports_is_named(gate, casts, three, tmp_path):
    casts("other.py", broken="x = -x")
    ran = gate("run", three, "--impl", casts(cast="import other"))
    assert ran.out.count("left out: other.broken") == 1
    assert "other.broken" in json.loads((tmp_path / "results.json").read_text())["notes"][0]


@pytest.mark.parametrize("flags", [[], ["--in-process"]])
def test_a_process_that_fails_at_its_exit_fails_the_run(gate, casts, three, tmp_path, flags):
    head = "import atexit\natexit.register(os._exit, 66)\n"
    ran = gate("run", three, "--impl", casts(head=head, cast="pass"), *flags)
    assert ran.status == 1
    assert "after the last case   the process exited with status 66" in ran.out
    assert json.loads((tmp_path / "results.json").read_text())["exit_status"] != 0


def test_a_rival_that_fails_at_its_exit_fails_the_bench(gate, casts, three):
    mine = casts(head="import atexit\natexit.register(os._exit, 66)\n", cast="pass")
    ran = gate("bench", three, "--impl", "cpu", "--impl", mine, "-k", "*256")
    assert (ran.status, ran.verdicts) == (1, ["pass", "pass", "crash"])


EXITS = ["ctypes.CDLL(None).exit(0)", "os._exit(0)", "ctypes.CDLL(None)._exit(0)"]


@pytest.mark.parametrize(
    "statement", [*EXITS, "import atexit; atexit.register(os._exit, 0); x = -x"]
)
def test_no_kernel_can_end_the_gate_with_0(gate, casts, three, tmp_path, statement):
    assert gate("run", three, "--impl", casts(cast=statement), "--in-process").status == 1
    assert json.loads((tmp_path / "results.json").read_text())["exit_status"] != 0


def test_nor_can_it_under_a_debugger(casts, three):
    traced = "import sys, kernelgate.__main__ as gate; sys.settrace(lambda *_: None); gate.main()"
    words = [sys.executable, "-c", traced, "run", three, "--in-process", "--impl"]
    done = subprocess.run([*words, casts(cast=EXITS[0])], capture_output=True, text=True)
    assert done.returncode == 1 and "a kernel ended the process" in done.stderr


@pytest.mark.parametrize("flags", [[], ["--in-process"]])
def test_an_interrupted_run_keeps_its_verdicts(casts, three, tmp_path, flags):
    mine = casts(cast="if x.size == 257: time.sleep(0.5), os.write(2, b'.'), time.sleep(600)")
    words = [*GATE, "run", three, "--impl", mine, "--json", tmp_path / "r.json", *flags]
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as run:
        assert run.stderr.read(1) == b"."
        run.terminate()
    assert run.returncode == 128 + signal.SIGTERM
    record = json.loads((tmp_path / "r.json").read_text())
    assert [case["verdict"] for case in record["cases"]] == ["pass", "pass"]
    assert not record["complete"]


@pytest.fixture
def suite(tmp_path, three):
    def run(mine, *pytest_arguments, flags=(), more=""):
        (tmp_path / "test_mine.py").write_text(
            "from kernelgate.run.testing import gate_tests\n"
            f"test_mine = gate_tests(*{list(map(str, [three, '--impl', mine, *flags]))})\n{more}"
        )
        words = [sys.executable, "-m", "pytest", "-q", "-p", "xdist.plugin", *pytest_arguments]
        environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        return subprocess.run(words, cwd=tmp_path, env=environment, capture_output=True, text=True)

    return run


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        pytest.param(["-n2"], 0, marks=pytest.mark.slow),
        (["-k", "not 256"], 1),
        (["-n2", "-k255 or 257"], 1),
    ],
)
def test_in_pytest_the_selected_tests_need_the_pass(suite, casts, arguments, status):
    done = suite(casts(good="pass", picky=f"if x.size != 256: {SKIP}"), *arguments)
    assert done.returncode == status, done.stdout
    assert ("no case passed with picky" in done.stdout) == bool(status)


MARKED = """
def pytest_collection_modifyitems(items):
    for n, item in enumerate(items): item.add_marker(pytest.mark.skipif(str(n), reason=""))
"""
FIXTURE = """
@pytest.fixture(autouse=True)
def some(request):
    if "{}" not in request.node.name: pytest.skip()
"""


@pytest.mark.parametrize(
    ("conftest", "arguments", "status"),
    [
        (MARKED, [], 1),
        (FIXTURE.format(256), ["-Werror"], 1),
        pytest.param(FIXTURE.format(255), ["-n2"], 1, marks=pytest.mark.slow),
        (FIXTURE.format("none"), [], 0),
    ],
    ids=["string", "fixture", "xdist", "all"],
)
def test_in_pytest_the_users_own_skips_hide_no_idle_kernel(
    suite, casts, tmp_path, conftest, arguments, status
):
    (tmp_path / "conftest.py").write_text(f"import pytest\n{conftest}")
    done = suite(casts(good="pass", idle=SKIP), *arguments)
    assert done.returncode == status, done.stdout
    assert ("no case passed with idle" in done.stdout) == bool(status)


@pytest.mark.slow
def test_in_pytest_huge_batches_take_turns(suite, casts, tmp_path):
    alone = (
        "os.close(os.open('busy', os.O_CREAT | os.O_EXCL)), time.sleep(0.004), os.remove('busy')"
    )
    done = suite(casts(cast=alone), "-n2", flags=["--stress"])
    assert done.returncode == 0, done.stdout


def test_in_pytest_tests_of_one_name_in_two_classes_are_judged_apart(suite, casts, three):
    casts("idle.py", idle=SKIP)
    idle = f"gate_tests('{three}', '--impl', 'idle.py', '-k', '*256')"
    done = suite(casts(cast="pass"), more=f"class TestIdle: test_mine = staticmethod({idle})")
    assert "1 failed, 3 passed" in done.stdout


@pytest.mark.parametrize("arguments", [[], pytest.param(["-n2"], marks=pytest.mark.slow)])
def test_pytest_is_told_what_was_left_out(suite, casts, arguments):
    casts("other.py", broken="x = -x")
    done = suite(casts(head="import other\n", cast="pass"), "-Werror", *arguments)
    assert done.returncode == 0, done.stdout
    for words in "left out: other.broken", "cast_e4m3 ran without output-poison":
        assert done.stdout.count(words) == 1, done.stdout


@pytest.mark.parametrize(
    ("head", "body"), [("pytest.importorskip('absent')", "pass"), ("", "pytest.skip()")]
)
def test_no_kernel_can_skip_its_own_tests(suite, casts, head, body):
    done = suite(casts(head=f"import pytest\n{head}\n", cast=body), flags=["--in-process"])
    assert done.returncode == 1 and "3 failed" in done.stdout


def test_in_pytest_a_bad_exit_is_an_error(suite, casts):
    done = suite(casts(head="import atexit\natexit.register(os._exit, 66)\n", cast="pass"))
    assert done.returncode == 1 and "exited with status 66" in done.stdout


@pytest.mark.parametrize(("statement", "status"), [("pass", 0), (EXITS[0], 1), (EXITS[1], 1)])
def test_no_kernel_can_end_pytest_with_0(suite, casts, statement, status):
    assert suite(casts(cast=statement), flags=["--in-process"]).returncode == status


@pytest.mark.parametrize(
    ("environment", "device", "want"),
    [
        ({}, 1, {"CUDA_VISIBLE_DEVICES": "1", "ZE_AFFINITY_MASK": "1"}),
        ({"CUDA_VISIBLE_DEVICES": "4, 6"}, 1, {"CUDA_VISIBLE_DEVICES": "6"}),
        ({"HIP_VISIBLE_DEVICES": "2,3"}, 1, {"HIP_VISIBLE_DEVICES": "3"}),
        ({"ROCR_VISIBLE_DEVICES": "2,3"}, 1, {"CUDA_VISIBLE_DEVICES": "1"}),
        ({"ZE_AFFINITY_MASK": "0.1,1.0"}, 1, {"ZE_AFFINITY_MASK": "1.0"}),
        ({"HIP_VISIBLE_DEVICES": "2,3"}, "cpu", {"HIP_VISIBLE_DEVICES": "-1"}),
        ({"HIP_VISIBLE_DEVICES": "2"}, 1, None),
        ({"ROCR_VISIBLE_DEVICES": "2"}, 1, None),
        ({"CUDA_VISIBLE_DEVICES": ""}, 0, None),
    ],
)
def test_device_counts_among_the_visible_gpus(monkeypatch, environment, device, want):
    monkeypatch.setattr(os, "environ", environment)
    if want:
        assert want.items() <= Options([], device=device).device_environment().items()
    else:
        with pytest.raises(GateError, match=f"no GPU {device}: {next(iter(environment))}"):
            Options([], device=device).device_environment()


@pytest.mark.slow
def test_a_gpu_that_is_not_there_is_not_replaced_by_the_cpu(gate, impl, three):
    pytest.importorskip("torch")
    mine = impl('kernelgate.kernel("cast_e4m3", arrays="torch")(lambda x: x)')
    assert gate("run", three, "--impl", mine, "--device", 99).refused("GPU")
