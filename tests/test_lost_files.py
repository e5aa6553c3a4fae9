"""No command replaces its inputs or a foreign HDF5 file, and no old report outlives an error."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import h5py
import pytest
from click.testing import CliRunner
from conftest import GATE, cases

from kernelgate import GateError
from kernelgate.__main__ import gate as command
from kernelgate.files import check_vector_target
from kernelgate.writer import write_vectors

CASE = "softmax/f32/basic/1x32"
OLD = "an earlier run's pass"
WRONG = "import kernelgate\nkernelgate.kernel('softmax')(lambda x: x)\n"


@pytest.fixture(autouse=True)
def folder(vectors, tmp_path, monkeypatch):
    """The current one, with a user's files under several names."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(vectors(CASE), "v.h5")
    with h5py.File("golden.hdf5", "w", userblock_size=512) as file:
        file["data"] = [1, 2]
    for name, text in {"known": "a  b", "mine.py": WRONG, "ops": "", "result": "{}"}.items():
        Path(name).write_text(text)
    Path("data").mkdir()
    shutil.copy("golden.hdf5", "data/softmax.h5")
    Path("link").symlink_to("known")
    Path("hard").hardlink_to("mine.py")
    Path("cases", CASE).mkdir(parents=True)
    for name in "cases/cases.txt", f"cases/{CASE}/y.bin", "program":
        Path(name).write_text("data")
    for name in "r.json", "r.xml", "r.html":
        Path(name).write_text(OLD)


def refusal(line):
    """In this process, which is quicker."""
    error = CliRunner().invoke(command, line.split()).exception
    assert isinstance(error, GateError) or error.code == 2
    return str(error)


def contents():
    return {
        path: path.read_bytes() for path in Path().rglob("*") if path.is_file() and path.stem != "r"
    }


@pytest.mark.parametrize(
    "line",
    [
        "run v.h5 --impl cpu --json golden.hdf5",
        "run v.h5 --impl cpu --known-failures known --json known",
        "run v.h5 --impl cpu --known-failures known --json link",
        "run v.h5 --impl cpu --known-failures link --junit cases/../known",
        "run v.h5 --impl cpu --known-failures new --junit new",
        "run v.h5 --impl mine.py --junit hard",
        "run v.h5 --impl cpu --ops ops --junit ops",
        "run v.h5 --junit program -- false program",
        "run v.h5 --junit program -- sh -c true;./program",
        f"check v.h5 cases --json cases/{CASE}/y.bin",
        "report result --junit result",
        "report result --junit golden.hdf5",
    ],
)
def test_a_refused_report_is_untouched_and_the_others_are_incomplete(line):
    before = contents()
    name, rest = line.split(maxsplit=1)
    assert "would overwrite" in refusal(f"{name} --html r.html {rest}")
    assert contents() == before
    assert "<h1>INCOMPLETE</h1>" in Path("r.html").read_text()


@pytest.mark.parametrize(
    "line",
    [
        "bench v.h5 --impl cpu --json golden.hdf5",
        "bench v.h5 --impl cpu --impl mine.py --json hard",
        "header -o golden.hdf5",
        "header -o v.h5",
        "export v.h5 --format act-bin -o golden.hdf5",
        "export v.h5 --format act-bin -o v.h5",
        "gen softmax -o data",
        "import result -o v.h5",
        "import result -o golden.hdf5",
        "import result -o result",
    ],
)
def test_no_command_writes_over_hdf5_or_its_input(line):
    before = contents()
    assert "would overwrite" in refusal(line)
    assert contents() == before


def test_a_usage_error_spares_a_program_on_the_path(monkeypatch):
    Path("program").rename("data/program").chmod(0o755)
    monkeypatch.setenv("PATH", "data")
    refusal("run v.h5 --shard 3/2 --junit data/program -- program")
    assert Path("data/program").read_text() == "data"


@pytest.mark.parametrize("call", ["subprocess.Popen", "tempfile.mkdtemp"])
def test_a_worker_that_cannot_start_leaves_no_old_report(call):
    with mock.patch(call, side_effect=OSError("no more")):
        ran = CliRunner().invoke(command, ["run", "v.h5", "--html", "r.html", "--", "true"])
    assert str(ran.exception) == "no more"
    assert "<h1>INCOMPLETE</h1>" in Path("r.html").read_text()


def test_a_folder_that_cannot_be_written_keeps_no_old_report():
    with mock.patch("pathlib.Path.touch", side_effect=PermissionError(13, "")):  # root may write
        assert "Permission denied" in refusal("run v.h5 --impl cpu --junit r.xml")
    assert not Path("r.xml").read_text()


def test_a_signal_during_the_first_imports_leaves_no_old_report():
    code = """
import os, sys, kernelgate.__main__ as gate
sys.addaudithook(lambda event, what: (event, *what[:1]) == ("import", "numpy") and os.kill(os.getpid(), 15))
gate.main()"""  # noqa: E501
    words = [sys.executable, "-c", code, "run", "v.h5", "--impl", "cpu", "--html", "r.html"]
    assert subprocess.run(words).returncode == 128 + 15
    assert "<h1>INCOMPLETE</h1>" in Path("r.html").read_text()


def test_two_reports_cannot_share_a_file():
    Path("twin").symlink_to("r.xml")
    assert "what --junit writes" in refusal("run v.h5 --impl cpu --junit r.xml --html twin")
    assert "<error" in Path("r.xml").read_text()


def test_saved_failures_spare_what_a_link_points_to(gate):
    Path("saved", CASE).parent.mkdir(parents=True)
    Path("saved", f"{CASE}.%3Clambda%3E.npz").symlink_to(Path("golden.hdf5").absolute())
    assert gate("run", "v.h5", "--impl", "mine.py", "--save-failures", "saved").refused("HDF5")
    assert h5py.is_hdf5("golden.hdf5")


def test_saved_failures_of_one_id_from_two_files_are_both_kept(gate):
    shutil.copy("v.h5", "w.h5")
    ran = gate("run", "v.h5", "w.h5", "--impl", "mine.py", "--save-failures", "saved")
    assert len({case["saved"] for case in ran.cases}) == len(list(Path().rglob("*.npz"))) == 2


def test_gen_and_import_replace_only_their_own():
    write_vectors(Path("imported.h5"), cases(CASE), {"imported from": "a.bin"})
    Path("cut.h5").write_bytes(Path("v.h5").read_bytes()[:999])
    Path("empty.h5").touch()
    for writer, own in ("gate gen", "v.h5"), ("gate import", "imported.h5"):
        assert check_vector_target(Path(own), writer)
        assert not check_vector_target(Path("empty.h5"), writer)
        for other in {"v.h5", "imported.h5", "golden.hdf5", "cut.h5", "known"} - {own}:
            with pytest.raises(GateError, match=f"{other}.*would overwrite"):
                check_vector_target(Path(other), writer)


@pytest.mark.parametrize("redirect", ["/dev/stdout >>", "/dev/fd/3 3>>", "known >>"])
def test_a_log_is_not_erased(redirect):
    line = f'"$@" run v.h5 --impl cpu --json {redirect} known'
    assert subprocess.run(["sh", "-c", line, "sh", *GATE], capture_output=True).returncode == 2
    assert Path("known").read_text() == "a  b"


@pytest.mark.parametrize(
    "line",
    [
        "run v.h5 --shard 5/4 REPORTS",
        "run v.h5 --strict=1 REPORTS",
        "run v.h5 --no-such-option REPORTS",
        "run v.h5 REPORTS --timeout",
        "run v.h5 REPORTS --timeout nan",
        "run REPORTS",
        "run v.h5 REPORTS --",
        "run v.h5 REPORTS --promise what -- true",
        "run v.h5 REPORTS --impl cpu -- true",
        "run v.h5 REPORTS --impl cpu --known-failures missing",
        "check v.h5 REPORTS",
    ],
)
def test_a_usage_error_leaves_no_earlier_pass(line):
    refusal(line.replace("REPORTS", "--json=r.json --junit r.xml --html r.html"))
    assert json.loads(Path("r.json").read_text())["complete"] is False
    assert 'errors="1"' in Path("r.xml").read_text()
    assert "<h1>INCOMPLETE</h1>" in Path("r.html").read_text()


def test_nor_does_one_of_bench_or_report():
    refusal("bench v.h5 --device gpu --json r.json")
    refusal("report --junit r.xml")
    assert json.loads(Path("r.json").read_text())["complete"] is False
    assert 'errors="1"' in Path("r.xml").read_text()


def test_a_usage_error_loses_no_file_either():
    before = contents()
    refusal("run v.h5 --shard 5/4 --known-failures=known --junit link --json golden.hdf5")
    refusal("run v.h5 --shard 5/4 -- ./program --json result")
    refusal(f"check v.h5 cases --shard 5/4 --json cases/{CASE}/y.bin")
    assert contents() == before


@pytest.mark.parametrize("line", ["run v.h5 --impl cpu --json r.json", "show v.h5", "header", "-h"])
def test_a_full_disk_under_standard_output_is_exit_2(line):
    with Path("/dev/full").open("w") as full:
        done = subprocess.run(
            [*GATE, *line.split()], stdout=full, stderr=subprocess.PIPE, text=True
        )
        assert subprocess.run([*GATE, *line.split()], stdout=full, stderr=full).returncode == 2
    (message,) = done.stderr.splitlines()
    assert done.returncode == 2 and "No space left" in message


def test_so_is_a_closed_pipe_but_without_words():
    read, write = os.pipe()
    os.close(read)
    words = [*GATE, "run", "v.h5", "--impl", "cpu", "--json", "r.json"]
    done = subprocess.run(words, stdout=write, stderr=subprocess.PIPE)
    os.close(write)
    assert (done.returncode, done.stderr) == (2, b"")
    assert not json.loads(Path("r.json").read_text())["complete"]
