"""What a Python kernel's author meets: array libraries, wrong names, debugging, and pytest."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest
from conftest import cases

NORM = """
def norm(x, weight, eps):
    h = x.astype("f4")
    return (h / np.sqrt((h * h).mean(1, keepdims=True) + eps) * weight.astype("f4")).astype(x.dtype)
"""


@pytest.fixture
def basic(vectors):
    return vectors("rmsnorm/*/basic/*")


@pytest.fixture
def norm(impl):
    def write(statement="pass", declared='"rmsnorm"', arguments="x, weight, eps", more=""):
        body = f"def mine({arguments}):\n    {statement}\n    return norm(x, weight, eps)\n"
        return impl(f"{NORM}\n@kernelgate.kernel({declared})\n{body}\n{more}")

    return write


LIBRARIES = {
    "torch": (
        "import torch",
        "x.clamp(-448, 448).to(torch.float8_e4m3fn)",
        "torch.nn.functional.rms_norm(x, weight.shape, weight, eps)",
    ),
    "jax": (
        "import jax.numpy as jnp",
        "x.clip(-448, 448).astype(jnp.float8_e4m3fn)",
        "(x / jnp.sqrt((x.astype('f4') ** 2).mean(1)[:, None] + eps) * weight).astype(x.dtype)",
    ),
}


@pytest.mark.parametrize("device", ["cpu", pytest.param("0", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("library", ["torch", "jax"])
def test_a_library_takes_and_gives_bf16_and_fp8(gate, impl, vectors, library, device):
    if not find_spec(library):
        pytest.skip(f"needs {library}")
    head, cast, norm = LIBRARIES[library]
    mine = impl(f"""
        {head}
        kernelgate.kernel("cast_e4m3", arrays="{library}")(lambda x: {cast})
        kernelgate.kernel("rmsnorm", arrays="{library}")(lambda x, weight, eps: {norm})
    """)
    path = vectors("rmsnorm/*/basic/*", "cast_e4m3/tails/1x255")
    ran = gate("run", path, "--impl", mine, "--device", device)
    assert (ran.status, ran.verdicts) == (0, ["pass"] * 4), ran.out + ran.err
    assert ran.cases[0]["device"].startswith("CPU") == (device == "cpu")


@pytest.mark.skipif(not find_spec("jax"), reason="needs jax")
def test_jax_kernels_may_donate_but_cannot_fill(gate, impl, vectors):
    mine = impl(f"""
        import jax, jax.numpy as jnp
        donating = jax.jit(lambda x, weight, eps: {LIBRARIES["jax"][2]}, donate_argnames="x")
        kernelgate.kernel("rmsnorm", arrays="jax")(donating)
        kernelgate.kernel("rmsnorm", arrays="jax")(lambda x, weight, y, eps: x)
    """)
    ran = gate("run", vectors("rmsnorm/f32/basic/*"), "--impl", mine)
    assert ran.verdicts == ["pass", "fail"]
    assert "jax arrays cannot be filled: return y" in ran.out
    assert set(ran.cases[0]["guards"]) == {"deadline", "repeat", "past-65535-rows"}


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ({"declared": '"rms_norm"'}, ["'rms_norm'", "rmsnorm", "softmax"]),
        ({"more": 'kernelgate.kernel("sofmax")(lambda x: x)'}, ["'sofmax'", "softmax"]),
        ({"declared": '"rmsnorm", profile="fp32"'}, ["'fp32'", "f32, half"]),
        ({"declared": '"rmsnorm", arrays="pytorch"'}, ["'pytorch'", "cupy, jax, numpy, torch"]),
        ({"declared": '"rmsnorm", strided=["z"]'}, ["'z'", "x, weight"]),
        ({"declared": '"rmsnorm", in_place={"out": "x"}'}, ["'out'", "x, weight"]),
        ({"arguments": "x, w, eps"}, ["'w'", "x, weight, eps"]),
    ],
)
def test_a_misspelt_name_gets_the_right_ones(gate, norm, basic, mistake, words):
    assert gate("run", basic, "--impl", norm(**mistake)).refused(*words)


def test_so_does_an_argument_that_prepare_might_have_given(gate, norm, basic):
    mine = norm(declared='"rmsnorm", prepare=lambda weight: {"packed": 1}', arguments="x, paked")
    ran = gate("run", basic, "--impl", mine)
    assert ran.status == 1
    assert "needs 'paked', but there are only eps, weight, packed, x" in ran.out


def test_a_kernel_for_another_file_is_no_mistake(gate, norm, basic):
    mine = norm(more='kernelgate.kernel("softmax")(lambda x: x)')
    assert gate("run", basic, "--impl", mine).status == 0


def test_failures_are_saved_for_numpy(gate, norm, basic, tmp_path):
    mine = norm("if x.dtype.name == 'bfloat16': return x\n    assert x.itemsize == 4")
    ran = gate("run", basic, "--impl", mine, "--save-failures", "saved")
    assert ran.verdicts == ["pass", "error", "fail"]
    assert len(list((tmp_path / "saved").rglob("*.npz"))) == 2
    raised, wrong = (np.load(tmp_path / record["saved"]) for record in ran.cases[1:])
    (case,) = cases("rmsnorm/bf16/basic/*")
    about = json.loads(str(wrong["case"]))
    assert (about["params"], about["dtypes"]["x"]) == (case.params, "bf16")
    np.testing.assert_array_equal(wrong["x"], case.inputs["x"].astype("f4"))
    np.testing.assert_array_equal(wrong["y.got"], wrong["x"])
    case.check(y=wrong["y.want"].astype(case.outputs["y"].dtype))
    assert "y.bound" in raised
    assert "y.got" not in raised
    assert f"saved: {ran.cases[2]['saved']}" in ran.out


def test_a_case_that_does_not_fit_in_memory_does_not_blame_the_kernel(gate, norm, basic):
    mine = norm(declared='"rmsnorm", scratch=lambda: 1 << 60')
    assert gate("run", basic, "--impl", mine).refused("basic/4x32: no memory")


def test_pdb_works_in_process(gate, norm, basic):
    arguments = "run", basic, "-k", "*/f32/*", "--impl", norm("breakpoint()"), "--in-process"
    ran = gate(*arguments, input="p x.shape\n" + "c\n" * 9)
    assert (ran.status, "(4, 32)" in ran.out) == (0, True)
    assert "deadline" in ran.cases[0]["guards_not_run"]
    assert gate(*arguments, input="q\ny\n").refused("the debugger quit")


def test_a_crash_in_process_ends_the_run_and_is_no_pass(gate, norm, basic):
    ran = gate("run", basic, "--impl", norm("raise SystemExit(0)"), "--in-process")
    assert (ran.status, ran.verdicts) == (1, ["crash"])


@pytest.fixture
def suite(tmp_path, basic):
    """Run a user's suite of three lines."""

    def run(gate_arguments, *pytest_arguments):
        (tmp_path / "test_mine.py").write_text(
            "from kernelgate.run.testing import gate_tests\n\n"
            f"test_mine = gate_tests(*{list(map(str, [basic, *gate_arguments]))})\n"
        )
        words = [sys.executable, "-m", "pytest", "-q", "-p", "xdist.plugin", *pytest_arguments]
        environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        return subprocess.run(words, cwd=tmp_path, env=environment, capture_output=True, text=True)

    return run


FAULTS = """\
if x.dtype.name == "float16": raise kernelgate.Unsupported("no f16")
    if x.dtype.name == "float32": eps = 0"""


def test_pytest_gets_a_test_for_each_case_with_the_gates_words(suite, norm):
    done = suite(["--impl", norm(FAULTS)], "-n2")
    assert "1 failed, 1 passed, 1 skipped" in done.stdout
    assert "FAIL  rmsnorm/f32/basic/4x32" in done.stdout
    assert "rerun: gate run" in done.stdout


def test_pytest_takes_its_own_k_and_the_gates_options(suite, norm, tmp_path):
    (tmp_path / "known").write_text("*/f32/*  no eps yet")
    done = suite(
        ["--impl", norm(FAULTS), "--strict", "--known-failures", "known"], "-k", "not bf16"
    )
    assert "1 failed, 1 deselected, 1 xfailed" in done.stdout


def test_pytest_fails_where_the_gate_cannot_run(suite):
    done = suite(["--impl", "missing.py"])
    assert "3 failed" in done.stdout
    assert "gate: missing.py: no such Python file" in done.stdout
