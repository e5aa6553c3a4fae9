"""The bundled kernels pass the real gate, family by family."""

import os
from pathlib import Path

import pytest

from kernelgate.gen.registry import operations

FAMILIES = sorted({operation.family for operation in operations().values()})
BUNDLED_TYPES = {"q8_K"} | {draft.params["qtype"] for draft in operations()["matvec"].drafts()}
AS_OLDER_GPU = Path(__file__).parent / "impls" / "as_older_gpu.py"


def assert_all_pass(ran):
    assert ran.status == 0, ran.out + ran.err
    assert "left out" not in ran.out
    skipped = {tuple(case["id"].split("/")[:2]) for case in ran.cases if case["verdict"] != "pass"}
    assert all(op == "dequantize" and qtype not in BUNDLED_TYPES for op, qtype in skipped), skipped


@pytest.mark.parametrize("shard", ["4/4", pytest.param("1/1", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", FAMILIES)
def test_cpu_kernels(gate, family, name, shard):
    ran = gate("run", family(name), "--impl", "cpu", "--shard", shard)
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
