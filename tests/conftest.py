import compileall
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import textwrap
from contextlib import nullcontext
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import forked
import pytest
from hypothesis import settings

from kernelgate import huge
from kernelgate.gen.build import build_case
from kernelgate.gen.registry import operations
from kernelgate.run.worker import guards, reserve
from kernelgate.writer import write_vectors

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")

# Test processes share the cores, and BLAS threads that wait for one spin.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

# A job in the background ignores SIGINT, and so would the commands that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

GATE = [sys.executable, "-m", "kernelgate"]
CAST = """
import ctypes, os, time
import ml_dtypes

def right(x):
    return x.clip(-448, 448).astype(ml_dtypes.float8_e4m3fn)
"""
KERNEL = '\n@kernelgate.kernel("cast_e4m3")\ndef {}(x):\n    {}\n    return right(x)\n'
SKIP = "raise kernelgate.Unsupported('not today')"


@cache
def has_gpu():
    """By the driver, so that a broken CuPy fails the tests and does not skip them."""
    listed = shutil.which("nvidia-smi") and subprocess.run(
        ["nvidia-smi", "-L"], capture_output=True
    )
    return bool(listed) and b"GPU" in listed.stdout


def pytest_configure():
    """Under PYTHONDONTWRITEBYTECODE, each of a thousand processes would compile the source anew."""
    for folder in "kernelgate", "gen", "run", "kernels":
        compileall.compile_dir(Path(__file__).parent.parent / folder, quiet=2)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs a CUDA GPU and CuPy")


def cases(*patterns, seed=0):
    """Build, in memory, the cases whose ids match."""
    starts = [re.split(r"[*?[]", pattern)[0] for pattern in patterns]
    found = [
        build_case(operation, draft, seed)
        for op, operation in operations().items()
        if any(f"{op}/".startswith(start) or start.startswith(f"{op}/") for start in starts)
        for draft in _drafts(op)
        if any(fnmatchcase(draft.id, pattern) for pattern in patterns)
    ]
    assert found, f"no case matches {patterns}"
    return found


@cache
def _drafts(op):
    return list(operations()[op].drafts())


@cache
def first_case(pattern):
    """The first whose id matches. The pattern spells out its operation."""
    op = pattern.partition("/")[0]
    found = (draft for draft in _drafts(op) if fnmatchcase(draft.id, pattern))
    return build_case(operations()[op], next(found), 0)


@dataclass
class Ran:
    status: int
    out: str
    err: str
    cases: list  # the records of --json

    @property
    def verdicts(self):
        return [case["verdict"] for case in self.cases]

    def refused(self, *words):
        """Exit 2, with one line that holds all the words."""
        assert self.status == 2, self.out + self.err
        (line,) = self.err.splitlines()
        assert all(str(word) in line for word in words), line
        return True


@pytest.fixture
def gate(tmp_path):
    """Run the command as a user does, in an empty folder."""

    def run(command, *arguments, **options):
        results = tmp_path / "results.json"
        results.unlink(missing_ok=True)
        extra = ["--json", results] if command in ("run", "bench", "check") else []
        words = [command, *map(str, [*extra, *arguments])]
        if options or "--in-process" in words:  # a fork would skip the kernel's exit handlers
            done = subprocess.run(
                [*GATE, *words], capture_output=True, text=True, cwd=tmp_path, **options
            )
        else:
            done = forked.run(words, tmp_path)
        records = json.loads(results.read_text())["cases"] if results.exists() else []
        return Ran(done.returncode, done.stdout, done.stderr, records)

    return run


@pytest.fixture
def impl(tmp_path):
    """Write a user's kernel file."""

    def write(code, name="mine.py"):
        path = tmp_path / name
        path.write_text("import numpy as np\nimport kernelgate\n" + textwrap.dedent(code))
        return path

    return write


@pytest.fixture(scope="session")
def vectors(tmp_path_factory):
    """A vector file of the cases whose ids match. Tests share it, and must not change it."""

    @cache
    def write(*patterns):
        path = tmp_path_factory.mktemp("vectors") / "some.h5"
        write_vectors(path, cases(*patterns), {"seed": 0})
        return path

    return write


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """A family's whole file, from `gate gen`."""
    folder = tmp_path_factory.mktemp("families")

    @cache
    def generate(name):
        subprocess.run([*GATE, "gen", name, "-o", folder], check=True, capture_output=True)
        return folder / f"{name}.h5"

    return generate


@pytest.fixture
def three(vectors):
    """Cases of 255, 256 and 257 columns."""
    return vectors("cast_e4m3/tails/1x25?")


@pytest.fixture
def casts(impl):
    """A file of right kernels, each of which runs one statement first."""

    def write(file="mine.py", head="", **bodies):
        return impl(CAST + head + "".join(KERNEL.format(*one) for one in bodies.items()), file)

    return write


@pytest.fixture
def small_gpu(monkeypatch):
    """The host stands in for a GPU, and 2^13 elements for 2^31."""
    monkeypatch.setattr(huge, "MANY_ELEMENTS", 1 << 13)
    monkeypatch.setattr(guards.streams, "_STALL_SECONDS", [1e3])
    gpu = SimpleNamespace(
        free_bytes=lambda: 1 << 30,
        side_stream=nullcontext,
        stall=lambda cycles: None,
        synchronize=lambda: None,
        captured=lambda calls: calls,
    )
    for module in guards.huge, guards.pools, guards.streams, reserve:
        monkeypatch.setattr(module, "on_gpu", lambda _: gpu)
