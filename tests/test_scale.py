"""Time and memory as files grow, and the size limits under a memory cap."""

import os
import resource
import subprocess
import sys
from dataclasses import replace

import h5py
import numpy as np
import pytest
from conftest import GATE, cases
from test_vector_file import edit_manifest

from kernelgate import fileformat
from kernelgate.tiled import Tiled
from kernelgate.writer import write_vectors

CAPPED = {
    "preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30)),
    "env": os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # each thread reserves address space
}
# From a small process, since a child's peak memory starts at its parent's.
MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(used.ru_utime + used.ru_stime, used.ru_maxrss)
"""


@pytest.fixture
def path(tmp_path):
    write_vectors(tmp_path / "big.h5", cases("softmax/f32/low/5x33"), {"seed": 0})
    return tmp_path / "big.h5"


def add_sparse(path, name, size):
    """A dataset that is a hole in the file, but for its last byte."""
    with h5py.File(path, "r+") as file:
        file.pop(name, None)
        file.create_dataset(name, (size,), "u1", fill_time="never")[-1] = 1


@pytest.mark.parametrize(("excess", "cause"), [(0, "not enough memory"), (1, "past the limit")])
def test_the_largest_stored_tensor_under_a_memory_cap(gate, path, excess, cause):
    size = fileformat.MAX_STORED_BYTES + excess
    edit_manifest(path, lambda m: m["tensors"].update(big={"dtype": "u8", "shape": [size]}))
    add_sparse(path, "tensors/big", size)
    assert gate("verify", path, **CAPPED).refused(path, cause)


def test_too_large_a_manifest_under_a_memory_cap(gate, path):
    add_sparse(path, "manifest", fileformat.MAX_MANIFEST_BYTES + 1)
    assert gate("verify", path, **CAPPED).refused(path, "manifest", "past the limit")


@pytest.mark.parametrize(("excess", "cause"), [(0, "no memory"), (1, "past the limit")])
def test_the_largest_repeated_tensor_under_a_memory_cap(gate, path, excess, cause):
    def enlarge(manifest):
        shape = [fileformat.MAX_REPEATED_BYTES // (33 * 4) + excess, 33]
        manifest["cases"][0]["inputs"]["x"]["shape"] = shape
        manifest["cases"][0]["outputs"]["y"]["shape"] = shape

    edit_manifest(path, enlarge)
    assert gate("run", path, "--impl", "cpu", **CAPPED).refused("softmax/f32/low/5x33", cause)


@pytest.mark.slow
def test_ten_times_the_cases_take_no_more_than_tenfold_time_and_flat_memory(tmp_path):
    (case,) = cases("softmax/bf16/tails/3x4100")

    def copy(number):  # the file would store equal tensors once
        def rolled(array):
            return np.roll(array, number, axis=1)

        x = case.tiles["x"]
        rules = {
            profile: [replace(r, want=rolled(r.want), bound=rolled(r.bound)) for r in rules]
            for profile, rules in case.rules.items()
        }
        tiles = {"x": Tiled(rolled(x.tile), x.shape)}
        return replace(case, id=f"softmax/{number}", tiles=tiles, rules=rules)

    def usage(count):
        write_vectors(tmp_path / "v.h5", map(copy, range(count)), {"seed": 0})
        words = [*GATE, "run", "v.h5", "--impl", "cpu", "--json", "r.json", "--html", "r.html"]
        out = subprocess.check_output([sys.executable, "-c", MEASURE, *words], cwd=tmp_path)
        return map(float, out.splitlines()[-1].split())

    (seconds, memory), (more_seconds, more_memory) = usage(200), usage(2000)
    assert more_seconds < 12 * seconds
    assert more_memory < 1.5 * memory
