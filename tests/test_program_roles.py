"""State, ragged batches, empty tensors, optional outputs and every type, for programs."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import safetensors
from guarded import IMPLS, told
from programs import EXAMPLES, compiled
from stateful import copy_case, scan_case

from kernelgate.dtypes import DTYPES, cast
from kernelgate.run.job import job_for
from kernelgate.run.programs import folders
from kernelgate.writer import write_vectors

SCANS = [scan_case(), scan_case((0, 0), (1, 2)), scan_case((), ())]
COPIES = [copy_case(cast(np.arange(6).reshape(2, 3), dtype)) for dtype in DTYPES.values()]
INVARIANT = "--promise", "batch_invariant"


def program(folder, options="", fault=""):
    source = Path(shutil.copy(IMPLS / "stateful.c", folder))
    return compiled(source, f'-DOPTIONS="{options}"', f"-DFAULT={fault}")


def test_a_right_program_passes_and_is_told_what_was_not_judged(gate, tmp_path):
    write_vectors(tmp_path / "a.h5", SCANS + COPIES, {})
    ran = gate("run", "a.h5", *INVARIANT, "--", program(tmp_path))
    assert (ran.status, set(ran.verdicts)) == (0, {"pass"}), ran.out
    assert {"batch-invariance", "past-65535-rows"} <= set(ran.cases[0]["guards"])
    assert "scan ran without total: an optional output is not judged" in ran.out


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("kg_store(total, 0, 1)", "at total[0]"),
        ("state[2 * n] = 0", "changed state at state[2,0]"),
        ("state[8 * n] = 0", "wrote past the end of state"),
    ],
)
def test_a_programs_faults_in_state_and_optional_outputs(gate, tmp_path, fault, words):
    write_vectors(tmp_path / "a.h5", SCANS[:1], {})
    assert words in told(gate("run", "a.h5", "--", program(tmp_path, "total", fault)).cases[0])


def test_exported_state_comes_back_beside_its_input(gate, tmp_path):
    def checked(options="", fault=""):
        listed = (tmp_path / "out/cases.txt").read_bytes()
        built = program(tmp_path, options, fault)
        subprocess.run(built, input=listed, cwd=tmp_path / "out", check=True)
        return gate("check", "a.h5", "out", *INVARIANT)

    write_vectors(tmp_path / "a.h5", SCANS + COPIES, {})
    assert gate("export", "a.h5", "-o", "out", *INVARIANT).status == 0
    ran = checked("total", "if (slots->shape[0] == 3) state[7 * n] = 0")
    assert "not batch-invariant" in told(ran.cases[0]) and "rows-4-0-1" in told(ran.cases[0])
    ran = checked()
    assert (ran.status, set(ran.verdicts)) == (0, {"pass"}), ran.out
    assert "scan ran without total" in ran.out


@pytest.mark.parametrize("case", [*COPIES, copy_case(np.ones((0, 3), "f4"))], ids=lambda c: c.id)
def test_every_type_goes_through_safetensors(tmp_path, case):
    folders.write_safetensors(path := tmp_path / "outputs.safetensors", {"y": case.inputs["x"]})
    assert case.judge_tiled(folders.read_outputs(tmp_path, job_for(case)), "exact")
    assert len(safetensors.deserialize(path.read_bytes())) == 1


def test_a_program_built_with_the_first_header_keeps_working(gate, vectors, tmp_path):
    shutil.copy(Path(__file__).parent / "data/format1/kernelgate.h", tmp_path)
    built = compiled(Path(shutil.copy(EXAMPLES / "rmsnorm.c", tmp_path)))
    ran = gate("run", vectors("rmsnorm/*/basic/*"), *INVARIANT, "--", built)
    assert (ran.status, set(ran.verdicts)) == (0, {"pass"}), ran.out
