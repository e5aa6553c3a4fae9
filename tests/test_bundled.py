"""The bundled kernels pass the real gate, family by family."""

import os
from pathlib import Path

import pytest
from test_vector_file import edit_manifest

from kernelgate.gen.build import build_case
from kernelgate.gen.registry import operations
from kernelgate.writer import write_vectors

FAMILIES = sorted({operation.family for operation in operations().values()})
BUNDLED_TYPES = {"q8_K"} | {draft.params["qtype"] for draft in operations()["matvec"].drafts()}
SAMPLE = 8  # cases of each operation
AS_OLDER_GPU = Path(__file__).parent / "impls" / "as_older_gpu.py"


def assert_all_pass(ran):
    assert ran.status == 0, ran.out + ran.err
    assert "left out" not in ran.out
    cases = [case for case in ran.cases if not case.get("outside_domain")]
    skipped = {tuple(case["id"].split("/")[:2]) for case in cases if case["verdict"] != "pass"}
    assert all(op == "dequantize" and qtype not in BUNDLED_TYPES for op, qtype in skipped), skipped


@pytest.mark.parametrize("name", FAMILIES)
def test_cpu_kernels_on_a_sample(gate, name, tmp_path):
    """Without the model-sized cases and the huge batches, which take most of a family's time."""
    sample = []
    for operation in (one for one in operations().values() if one.family == name):
        drafts = [draft for draft in operation.drafts() if not draft.flops]
        sample += [build_case(operation, d, 0) for d in drafts[:: len(drafts) // SAMPLE | 1]]
    write_vectors(tmp_path / "a.h5", sample, {})
    edit_manifest(tmp_path / "a.h5", lambda all: [one.update(marks=[]) for one in all["cases"]])
    ran = gate("run", "a.h5", "--impl", "cpu")
    assert_all_pass(ran)
    assert ran.verdicts.count("pass") > SAMPLE / 2


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_cpu_kernels(gate, family, name):
    ran = gate("run", family(name), "--impl", "cpu")
    assert_all_pass(ran)
    assert ran.verdicts.count("pass") > 50


@pytest.mark.gpu
@pytest.mark.parametrize("name", FAMILIES)
def test_cuda_kernels(gate, family, name):
    assert_all_pass(gate("run", family(name)))


@pytest.mark.gpu
@pytest.mark.parametrize("arch", ["75", "80", "86", "89", "100", "120"])
@pytest.mark.parametrize("name", FAMILIES)
def test_cuda_kernels_on_the_paths_of_other_gpus(gate, family, name, arch):
    env = os.environ | {"OLDER_ARCH": arch}
    ran = gate("run", family(name), "--impl", AS_OLDER_GPU, env=env)
    if "cannot run the path of" in ran.err:
        pytest.skip(ran.err)
    assert_all_pass(ran)
