"""`gate export` and `gate check`: cases go out, and outputs come back."""

import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy
from conftest import GATE, cases
from hypothesis import example, given
from hypothesis import strategies as st
from programs import c_example
from stateful import copy_case

from kernelgate.dtypes import F32
from kernelgate.run.job import job_for
from kernelgate.run.programs import folders
from kernelgate.run.worker.buffers import Fault
from kernelgate.writer import write_vectors

FIRST = "rmsnorm/f32/basic/4x32"


@pytest.fixture(scope="module")
def basic(vectors):
    return vectors("rmsnorm/*/basic/*")


@pytest.fixture(scope="module")
def answered(basic, tmp_path_factory):
    """An export that the C example has run, with no gate beside it."""
    folder = tmp_path_factory.mktemp("export")
    export = [*GATE, "export", basic, "-o", folder / "cases", "--promise", "batch_invariant"]
    subprocess.run(export, check=True)
    listed = (folder / "cases" / "cases.txt").read_bytes()
    subprocess.run(c_example(folder), input=listed, cwd=folder / "cases", check=True)
    return folder / "cases"


@pytest.fixture
def outputs(answered, tmp_path):
    return shutil.copytree(answered, tmp_path / "outputs")


def test_outputs_that_come_back_get_their_verdicts(gate, basic, outputs):
    ran = gate("check", basic, outputs, "--promise", "batch_invariant", "--profile", "rmsnorm=half")
    assert (ran.status, ran.verdicts) == (0, ["pass"] * 3)
    assert (ran.cases[0]["guards"], ran.cases[0]["profile"]) == (["batch-invariance"], "half")
    assert "repeat" in ran.cases[0]["guards_not_run"]


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda y: shutil.rmtree(y.parent), "y.bin was not written"),
        (lambda y: y.write_bytes(y.read_bytes()[:-1]), "y.bin has 511 bytes, want 512"),
        (lambda y: (np.fromfile(y, "f4") * 1.001).tofile(y), "its bound at y["),
    ],
)
def test_a_missing_short_or_wrong_output_fails(gate, basic, outputs, damage, words):
    damage(outputs / FIRST / "y.bin")
    ran = gate("check", basic, outputs)
    assert (ran.status, ran.verdicts) == (1, ["fail", "pass", "pass"])
    assert words in ran.out
    assert f"rerun: gate check {basic} {outputs} -k {FIRST} --again" in ran.out


def test_outputs_are_judged_once_unless_they_are_written_again(gate, basic, outputs):
    files = set(outputs.rglob("*"))
    assert gate("check", basic, outputs, "-k", FIRST).status == 0
    assert gate("check", basic, outputs).refused("1 case", FIRST, "--again")
    assert gate("check", basic, outputs, "--again").status == 0
    assert files <= set(outputs.rglob("*"))
    for y in outputs.rglob("y.bin"):
        y.write_bytes(y.read_bytes())
    assert [gate("check", basic, outputs, "--shard", f"{i}/2").status for i in (1, 2)] == [0, 0]


def test_outputs_in_both_formats_are_a_fault(outputs):
    (outputs / FIRST / "outputs.safetensors").touch()
    with pytest.raises(Fault, match=r"both y\.bin and outputs"):
        folders.read_outputs(outputs / FIRST, job_for(cases(FIRST)[0]))


def test_a_row_alone_must_keep_its_bits_if_that_is_promised(gate, basic, outputs):
    (np.fromfile(alone := outputs / FIRST / "rows-3" / "y.bin", "u4") ^ 1).tofile(alone)
    assert gate("check", basic, outputs).status == 0
    ran = gate("check", basic, outputs, "--promise", "batch_invariant", "--again")
    assert ran.verdicts == ["fail", "pass", "pass"]
    assert "not batch-invariant" in ran.out


def test_safetensors_keep_their_types_both_ways(gate, basic, answered, tmp_path):
    assert gate("export", basic, "--format", "safetensors", "-o", "packed").status == 0
    for case in cases("rmsnorm/*/basic/*"):
        folder = tmp_path / "packed" / case.id
        inputs = safetensors.numpy.load_file(folder / "inputs.safetensors")
        assert inputs.keys() == case.inputs.keys()
        np.testing.assert_array_equal(inputs["x"], case.inputs["x"], strict=True)
        y = np.fromfile(answered / case.id / "y.bin", inputs["x"].dtype).reshape(4, 32)
        y = y.astype(F32) if "/f16/" in case.id else y
        safetensors.numpy.save_file({"y": y}, folder / "outputs.safetensors")
    ran = gate("check", basic, "packed")
    assert ran.verdicts == ["pass", "fail", "pass"]
    assert "y has type f32, want f16" in ran.out


def test_old_outputs_and_missing_folders_are_refused(gate, basic, outputs):
    assert gate("export", basic, "-o", outputs).refused("not empty")
    assert gate("export", basic, "-o", outputs / "cases.txt").refused("cannot write")
    assert gate("check", basic, "nowhere").refused("nowhere: no such folder")


def test_repeated_tensors_are_written_whole_and_an_id_stays_inside(gate, tmp_path):
    (case,) = cases("rmsnorm/f32/many-rows/70001x5")
    write_vectors(tmp_path / "odd.h5", [replace(case, id="../a b")], {})
    assert gate("export", "odd.h5", "-o", "out").status == 0
    (listed,) = (tmp_path / "out" / "cases.txt").read_text().splitlines()
    assert listed == "%2E./a%20b"
    assert (tmp_path / "out" / listed / "x.bin").read_bytes() == case.inputs["x"].tobytes()


@given(st.text(st.sampled_from("./\\a\0\n") | st.characters(), max_size=12))
def test_no_id_leaves_the_folder(case_id):
    path = folders.relative_path(case_id)
    assert path.parts and not path.is_absolute()
    assert not any(part.startswith(".") or not part.isprintable() for part in path.parts)


def test_a_manifest_has_defaults_and_flat_parameters(tmp_path):
    (case,) = cases(FIRST)
    params = {"eps": 1e-5, "scaling": {"kind": "yarn", "truncate": True}}
    folders.write_manifest(tmp_path, replace(job_for(case), params=params), 255)
    assert (tmp_path / "case.txt").read_text().splitlines() == [
        "kernelgate 1",
        f"case {FIRST}",
        "op rmsnorm",
        "param weight_offset 0.0",
        "param eps 1e-05",
        "param scaling.kind yarn",
        "param scaling.truncate 1",
        "input x f32 4 32",
        "input weight f32 32",
        "output y f32 4 32",
        "poison 255",
    ]


@given(st.floats(0, 1, exclude_max=True), st.binary(max_size=2))
@example(0.99, b"x")
def test_a_damaged_safetensors_file_is_a_fault_or_has_the_right_form(tmp_path_factory, at, bytes_):
    whole = safetensors.numpy.save({"y": np.ones((2, 3), F32)})
    place = int(at * len(whole))
    damaged = whole[:place] + bytes_ + whole[place + 1 :]
    (folder := tmp_path_factory.getbasetemp() / "damaged").mkdir(exist_ok=True)
    (folder / "outputs.safetensors").write_bytes(damaged)
    try:
        read = folders.read_outputs(folder, job_for(copy_case(np.ones((2, 3), F32))))
    except Fault:
        assert len(damaged) != len(whole) or place < len(whole) - 24  # any values are readable
        return
    assert read["y"].tile.tobytes() == damaged[-24:]
