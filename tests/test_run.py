"""`gate run`, as a user meets it."""

import json
import os
import pty
import shlex
import signal
import subprocess
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest
from conftest import GATE

import kernelgate
from kernelgate import GateError, terminal
from kernelgate.run.console import failure_lines, summary_lines
from kernelgate.run.known_failures import read_known_failures
from kernelgate.run.options import Options
from kernelgate.run.results import Result

HEAD = """
import ctypes, os, sys, time
import ml_dtypes

def right(x):
    return x.clip(-448, 448).astype(ml_dtypes.float8_e4m3fn)
"""


@pytest.fixture
def three(vectors):
    """Cases of 255, 256 and 257 columns."""
    return vectors("cast_e4m3/tails/1x25?")


@pytest.fixture
def faulty(impl):
    """A kernel that is right, but for running `statement` when `when` holds."""

    def write(statement, when="x.shape[1] == 256", name="mine.py"):
        body = f"def cast(x):\n    if {when}:\n        {statement}\n    return right(x)\n"
        return impl(f'{HEAD}\n@kernelgate.kernel("cast_e4m3")\n{body}', name)

    return write


def test_a_run_names_the_device_and_ends_with_counts(gate, three, tmp_path):
    ran = gate("run", three, "--impl", "cpu")
    lines = ran.out.splitlines()
    assert (ran.status, ran.err) == (0, "")
    assert lines[0].startswith("device: CPU")
    assert lines[-1].startswith("3 passed, 0 failed, 0 skipped")
    assert [(case["id"], case["op"], case["verdict"]) for case in ran.cases] == [
        (f"cast_e4m3/tails/1x{n}", "cast_e4m3", "pass") for n in (255, 256, 257)
    ]
    assert json.loads((tmp_path / "results.json").read_text())["complete"]


def test_operations_that_lose_the_same_guards_share_a_line():
    result = Result("a/b", "a", "pass", "a.h5", "k.py", "k", "f32", "CPU", "")
    results = [replace(result, op=op, guards_not_run={"g": "no GPU"}) for op in "aab"]
    assert next(summary_lines(Options([]), results, 3, 0)) == "a, b ran without g: no GPU"


def test_no_gpu_never_falls_back_to_the_cpu(gate, three):
    ran = gate("run", three, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    assert ran.refused("no GPU", "--impl cpu")
    assert ran.cases == []


def test_a_glob_that_selects_nothing_is_refused_beside_one_that_does(gate, three):
    assert gate("run", three, "--impl", "cpu", "-k", "*256", "-k", "heads").refused(three, "heads")


def test_a_file_without_the_selected_operations_is_refused(gate, impl, three):
    mine = impl('kernelgate.kernel("act")(lambda x: x)')
    assert gate("run", three, "--impl", mine).refused("nothing to run", "act", "cast_e4m3")


def test_skipping_everything_is_refused(gate, faulty, three):
    ran = gate("run", three, "--impl", faulty("raise kernelgate.Unsupported('no way')", "True"))
    assert ran.refused("every case was skipped", "no way")
    assert ran.verdicts == ["skip"] * 3


@pytest.mark.parametrize(("flags", "status"), [([], 0), (["--strict"], 1)])
def test_skips_are_counted_by_reason(gate, faulty, three, flags, status):
    mine = faulty("raise kernelgate.Unsupported('odd width')", "x.shape[1] % 2")
    ran = gate("run", three, "--impl", mine, *flags)
    assert (ran.status, ran.verdicts) == (status, ["skip", "pass", "skip"])
    assert "skipped 2 cases of cast_e4m3: odd width" in ran.out


def test_x_stops_at_the_first_failure(gate, faulty, three, tmp_path):
    mine = faulty("print(x.shape[1]); return right(-x)", "x.shape[1] >= 256")
    ran = gate("run", three, "--impl", mine, "-x")
    assert (ran.status, ran.verdicts) == (1, ["pass", "fail"])
    assert set(ran.err.split()) == {"256"}  # the next case was not even started
    assert "1 not run" in ran.out
    assert not json.loads((tmp_path / "results.json").read_text())["complete"]


ACCIDENTS = [
    ("raise ValueError('no such tile')", "error", "ValueError: no such tile"),
    ("return right(x).T", "fail", "a has shape [126, 2], want [2, 126]"),
    ("return x", "fail", "a has type f32, want e4m3"),
    ("return None", "fail", "returned None as a"),
    ("return right(x).tolist()", "fail", "list as a"),
    ("sys.exit(0)", "crash", "exit(0)"),
    ("os._exit(0)", "crash", "exited with status 0"),
    ("ctypes.string_at(0)", "crash", "Segmentation fault"),
    ("time.sleep(600)", "timeout", "no answer within 2 s"),
]


@pytest.mark.parametrize("workers", [1, 3])
def test_each_accident_gets_its_verdict_and_the_run_goes_on(gate, faulty, vectors, workers):
    path = vectors("cast_e4m3/*/2x*", "cast_e4m3/tails/1x25?")
    shapes = [case.inputs["x"].shape for case in kernelgate.load(path)]
    branches = (
        f"if x.shape == {shape}: {statement}"
        for shape, (statement, *_) in zip(shapes, ACCIDENTS, strict=False)
    )
    mine = faulty("\n        ".join(branches), "True")
    ran = gate("run", path, "--impl", mine, "--timeout", 2, "--workers", workers)
    assert ran.status == 1
    assert set(ran.verdicts[len(ACCIDENTS) :]) == {"pass"}
    for case, (_, verdict, words) in zip(ran.cases, ACCIDENTS, strict=False):
        assert case["verdict"] == verdict
        assert words in case["lines"][0]
        assert words in ran.out


def test_a_crash_is_reported_even_if_no_new_worker_can_load(gate, faulty, three):
    ran = gate("run", three, "--impl", faulty("os.remove(__file__); os._exit(3)"))
    assert ran.refused("no such Python file")
    assert "CRASH cast_e4m3/tails/1x256   the process exited with status 3" in ran.out


def test_a_new_worker_must_find_the_same_kernels(gate, faulty, three):
    other = faulty("pass", name="other.py")
    other.write_text(other.read_text().replace("def cast", "def other"))
    mine = faulty("os.replace('other.py', __file__); os._exit(3)")
    assert gate("run", three, "--impl", mine).refused("a new worker found other kernels")


def test_the_rerun_line_repeats_the_failure(gate, faulty, three):
    mine = faulty("return right(-x)", name="my kernel.py")
    ran = gate("run", three, "--impl", mine, "--stress", "--timeout", 50)
    (line,) = (line for line in ran.out.splitlines() if "rerun: " in line)
    _, _, *words = shlex.split(line)
    assert {"--stress", "--timeout"} <= set(words)
    assert gate(*words).verdicts == ["fail"]


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("import no_such_module", "No module named 'no_such_module'"),
        ("def broken(:", "SyntaxError"),
        ("import os; os._exit(0)", "while loading, the process exited with status 0"),
        ("", "no kernels"),
        ("kernelgate.kernel('cast_e4m3')(lambda y: y)", "needs 'y', but cast_e4m3 has x, a"),
        ("kernelgate.kernel('cast_e4m3', profile='q8')(lambda x: x)", "no profile 'q8'"),
    ],
)
def test_a_file_that_cannot_be_used_is_exit_2(gate, impl, three, code, words):
    ran = gate("run", three, "--impl", impl(code))
    assert (ran.status, ran.cases) == (2, [])
    assert "mine.py" in ran.err.splitlines()[0]
    assert words in ran.err.splitlines()[0]


def test_json_spares_vectors_and_leaves_no_stale_pass(gate, three, tmp_path):
    assert gate("run", three, "--json", "act.h5").refused("would overwrite")
    stale = tmp_path / "old.json"
    stale.write_text('{"cases": [{"verdict": "pass"}]}')
    assert gate("run", "missing.h5", "--impl", "cpu", "--json", stale).refused("missing.h5")
    assert json.loads(stale.read_text())["cases"] == []


def test_a_kernels_text_stays_text(gate, faulty, three):
    mine = faulty(r"print('9 passed'); raise OSError('\x1b[2J[red]\x07\n8 passed\r7 passed')")
    ran = gate("run", three, "--impl", mine)
    assert r"OSError: \x1b[2J[red]\x07" in ran.out
    assert all(line.isprintable() for line in ran.out.split("\n"))
    assert not any(line[0] in "789" for line in ran.out.splitlines())


def is_running(pid):
    with suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return False


@pytest.mark.skipif(not Path("/proc").is_dir(), reason="reads /proc")
@pytest.mark.parametrize(
    ("number", "workers"), [(signal.SIGINT, 2), (signal.SIGTERM, 1), (signal.SIGKILL, 2)]
)
def test_a_stopped_run_leaves_no_worker(faulty, three, number, workers):
    mine = faulty("os.write(2, b'%d\\n' % os.getpid()); ctypes.PyDLL(None).sleep(600)", "True")
    with subprocess.Popen(
        [*GATE, "run", three, "--impl", mine, "--workers", str(workers)],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        # A suite that runs in the background inherits an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as parent:
        pids = {int(parent.stderr.readline()) for _ in range(workers)}
        assert sum(map(is_running, pids)) == workers
        time.sleep(0.2)  # until the main thread waits: a signal to another does not wake it
        os.kill(max(int(one.name) for one in Path(f"/proc/{parent.pid}/task").iterdir()), number)
        said = b"gate: stopped by a signal, before the end\n" * (number != signal.SIGKILL)
        assert parent.communicate(timeout=30)[1] == said
    assert parent.returncode == (-number if number == signal.SIGKILL else 128 + number)
    deadline = time.monotonic() + 10
    while any(map(is_running, pids)):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_terminal_gets_a_progress_bar(faulty, three):
    ours, theirs = pty.openpty()
    words = [*GATE, "run", three, "--impl", faulty("raise OSError('[red]as typed')")]
    with subprocess.Popen(words, stdout=theirs, env=os.environ | {"TERM": "xterm"}):
        os.close(theirs)
        screen = b""
        with suppress(OSError):  # Linux ends a terminal's output with EIO
            while chunk := os.read(ours, 4096):
                screen += chunk
    os.close(ours)
    assert b"0/3" in screen
    assert b"OSError: [red]as typed" in screen
    assert b"2 passed" in screen


def test_a_log_gets_plain_lines_now_and_then(capsys, monkeypatch):
    now = 0
    monkeypatch.setattr(terminal.time, "monotonic", lambda: now)
    with terminal.progress("cases", 5) as step:
        for _ in range(5):
            now += 3
            step()
    assert capsys.readouterr().out == "cases: 2 of 5\ncases: 4 of 5\n"


def test_prepare_scratch_options_and_neighbours(gate, impl, vectors):
    impl("from kernelgate.kernels.cpu.act import trellis_decode as decode", "neighbour.py")
    mine = impl("""
        from neighbour import decode

        def flip(code):
            return {"flipped": ~code}

        @kernelgate.kernel("trellis_decode", prepare=flip, scratch=lambda code: code.nbytes)
        def without_codebook(flipped, scratch, w, bits):
            code = scratch.view(np.uint32).reshape(flipped.shape)
            code[:] = ~flipped
            decode(code, w, bits=bits)

        @kernelgate.kernel("trellis_decode")
        def with_codebook(code, w, bits, codebook):
            decode(code, w, bits=bits, codebook=codebook)
    """)
    path = vectors("trellis_decode/m*-2bit/random/*", "cast_e4m3/ties/*")
    ran = gate("run", path, "--impl", mine)
    assert (ran.status, ran.verdicts) == (0, ["pass", "skip", "pass", "pass"])
    assert "the kernel takes no codebook" in ran.out
    assert ran.out.count("cast_e4m3") == 1  # left out, and named once


@pytest.mark.parametrize(
    ("listed", "status", "words"),
    [
        (
            "*x25[56]  bug #7",
            0,
            ["1 known failure: bug #7", "known failure: cast_e4m3/tails/1x255"],
        ),
        ("*x257  another", 1, ["FAIL  cast_e4m3/tails/1x256"]),
    ],
)
def test_known_failures_are_counted_apart(gate, faulty, three, tmp_path, listed, status, words):
    (tmp_path / "known.txt").write_text(listed)
    ran = gate("run", three, "--impl", faulty("return right(-x)"), "--known-failures", "known.txt")
    assert (ran.status, ran.verdicts) == (status, ["pass", "fail", "pass"])
    assert all(word in ran.out for word in words)
    assert ran.cases[1]["known_failure"] == (None if status else "bug #7")


def test_known_failures_alone_are_not_green(gate, faulty, three, tmp_path):
    (tmp_path / "known.txt").write_text("*  all of them")
    mine = faulty("raise OSError", "True")
    ran = gate("run", three, "--impl", mine, "--known-failures", "known.txt", "-x")
    assert ran.refused("no case passed")
    assert ran.verdicts == ["error"] * 3


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_known_failures_as_any_editor_saves_them(tmp_path, encoding):
    path = tmp_path / "known.txt"
    path.write_bytes("a/*\tcafé  #1 \r\n\r\n  # a comment\r\nb  two words".encode(encoding))
    assert read_known_failures(path) == {"a/*": "café  #1", "b": "two words"}


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"# peers\r\n\r\nrope/*  \r\n", r"line 3: rope/\* has no reason"),
        (b"a  b\nc  caf\xe9\n", "line 2: not UTF-8"),
        ("a  b".encode("utf-16"), "line 1: not UTF-8 text; save it as UTF-8"),
        (None, "cannot read it: No such file"),
    ],
)
def test_a_bad_known_failures_file_names_the_cause(tmp_path, data, words):
    path = tmp_path / "known.txt"
    if data:
        path.write_bytes(data)
    with pytest.raises(GateError, match=f"known.txt.*{words}"):
        read_known_failures(path)


def test_a_broken_file_of_operations_is_refused_before_any_launch(gate, faulty, three, tmp_path):
    (tmp_path / "ops.py").write_text("import sys; sys.exit(0)")
    ran = gate("run", three, "--impl", faulty("open('launched', 'w')", "True"), "--ops", "ops.py")
    assert ran.status == 2 and "ops.py" in ran.err
    assert not (tmp_path / "launched").exists()


def test_the_rerun_line_names_the_files_of_operations():
    result = Result("a/b", "a", "fail", "a.h5", "k.py", "k", "f32", "CPU", "", ["wrong"])
    *_, line = failure_lines(Options([], "k.py", ops=[Path("my ops.py")]), result)
    assert line.endswith("gate run a.h5 --impl k.py -k a/b --ops 'my ops.py'")
