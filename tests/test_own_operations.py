"""`--ops`: a user's own operation, through the commands."""

import os
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest
from conftest import GATE

import kernelgate
from kernelgate import GateError
from kernelgate.gen.build import generate
from kernelgate.gen.sources import from_shape

EXAMPLES = Path(__file__).parent.parent / "examples"
LAYERNORM = EXAMPLES / "layernorm_op.py"
HEAD = "import numpy as np\nfrom kernelgate.gen import operation\n"


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    generate([], folder, 0, from_shape.read([], ["5x77"], [LAYERNORM]), [LAYERNORM])
    return folder / "layernorm.h5"


@pytest.mark.parametrize(
    "device",
    [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("0", marks=pytest.mark.gpu)],
)
@pytest.mark.skipif(not find_spec("torch"), reason="needs torch")
def test_pytorchs_layernorm_passes_the_example(gate, device):
    assert gate("gen", "--ops", LAYERNORM, "-o", "mine").status == 0
    kernel = EXAMPLES / "layernorm_torch.py"
    ran = gate("run", "mine/layernorm.h5", "--impl", kernel, "--device", device, "--strict")
    assert ran.status == 0 and len(ran.cases) > 500, ran.out + ran.err


def test_the_readme_shows_the_example():
    formula = LAYERNORM.read_text().partition("@operation")[2]
    assert formula in (EXAMPLES.parent / "README.md").read_text()


def test_a_failure_is_named_only_with_the_formula_at_hand(gate, impl, small):
    mine = impl("""
        @kernelgate.kernel("layernorm")
        def layernorm(x, weight, bias, *, eps):
            c = x.astype("f4") - x.astype("f4").mean(-1, keepdims=True)
            c /= np.sqrt((c * c).sum(-1, keepdims=True) / (x.shape[1] - 1) + eps)
            return (c * weight.astype("f4") + bias.astype("f4")).astype(x.dtype)
    """)
    alone, named = (gate("run", small, "--impl", mine, *ops) for ops in ([], ["--ops", LAYERNORM]))
    assert alone.status == named.status == 1 and alone.verdicts == named.verdicts
    assert "looks like" not in alone.out
    assert "looks like: the mean in line 15 divides by n - 1" in named.out


def test_the_audit_needs_the_formula(gate, small):
    assert gate("audit", small).refused("--ops layernorm_op.py")
    ran = gate("audit", small, "--ops", LAYERNORM)
    assert ", 0 variants failed" in ran.out
    assert any(
        "caught" in line and "is accumulated in bf16" in line for line in ran.out.splitlines()
    )


def test_a_shape_has_every_kind_and_passes_the_parameters(small):
    cases = list(kernelgate.load(small))
    assert {case.tiles["x"].shape for case in cases} == {(5, 77)} and len(cases) > 30
    assert all(case.params == {"eps": 1e-5} for case in cases)
    assert b"keepdims" not in small.read_bytes()


def formula(body, tensors='x="rows n", y="rows n"', arguments="x"):
    return f"{HEAD}@operation({tensors})\ndef mine({arguments}):\n    h = x * 2\n    {body}\n"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (formula("return np.sort(h)"), "line 6: np.sort has no error model"),
        (formula("return np.arctan(h)"), "line 6: np.arctan has no error model"),
        (formula("return h.astype('f2')"), "line 6: astype.* may_round"),
        (formula("return h if h.max() > 0 else -h"), "line 6: .* np.where"),
        (formula("return h.sum(-1)"), r"line 6: y has shape \[7\], but its axes are 'rows n'"),
        (formula("return h * w", 'x="rows n", w="m", y="rows n"', "x, w"), "line 6: ValueError"),
        (formula("return h", 'x="rows n", y="rows m"'), "line 3: no input has the axis 'm'"),
        (formula("return h * w", arguments="x, w"), "line 3: w needs axes"),
        (formula("return h, h"), "line 3: .* returns 2 of the outputs y"),
        (formula("raise KeyError('oops')"), "line 6: KeyError: 'oops'"),
        (formula("assert x.shape[1] < 300\n    return h"), "line 6: AssertionError"),
        (formula("return h / (x - x)"), "line 6: y has no finite bound"),
        (formula("return np.log(-abs(h) - 1)"), "line 6: y has no finite bound"),
        (formula("h[:, 1:][:] = 0\n    return h"), "fails its own bounds .* through a view"),
        (formula("return (h"), "line 6: SyntaxError"),
        (HEAD + "raise SystemExit(0)", "line 3: SystemExit"),
        (formula("return h", arguments="x, *, cap=np.inf"), "line 3: a file cannot hold cap=inf"),
        (HEAD, "no operations"),
    ],
)
def test_a_bad_formula_is_refused_by_its_line_and_nothing_is_written(tmp_path, text, cause):
    (path := tmp_path / "ops.py").write_text(text)
    with pytest.raises(GateError, match=rf"ops\.py.*{cause}"):
        generate([], tmp_path / "mine", 0, ops=[path])
    assert not (tmp_path / "mine").exists()


def test_a_signal_inside_a_formula_ends_the_command(gate, tmp_path):
    (tmp_path / "ops.py").write_text(
        "import os\n" + formula("os.kill(os.getpid(), 15)\n    return h")
    )
    assert gate("gen", "--ops", "ops.py", "-o", "mine").status == 128 + 15


def test_one_bad_operation_leaves_the_others_files_as_they_were(tmp_path):
    good = formula("return h").replace("mine", "good")
    (path := tmp_path / "ops.py").write_text(good + formula("return h / (x - x)"))
    with pytest.raises(GateError, match="no finite bound"):
        generate([], tmp_path, 0, ops=[path])
    assert [file.name for file in tmp_path.iterdir()] == ["ops.py"]


def test_a_users_softmax_neither_replaces_the_bundled_one_nor_borrows_its_mistakes(
    gate, tmp_path, vectors
):
    (tmp_path / "ops.py").write_text(formula("return h").replace("mine", "softmax"))
    (tmp_path / "softmax.h5").write_bytes(vectors("softmax/*/basic/*").read_bytes())
    assert gate("gen", "--ops", "ops.py", "-o", ".").refused("holds the default cases")
    assert gate("gen", "--ops", "ops.py", "--shape", "3x5", "-o", "mine").status == 0
    assert gate("audit", "mine").refused("--ops ops.py")


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_any_number_of_cores_gives_the_same_file(tmp_path):
    for name, cores in ("one", {min(os.sched_getaffinity(0))}), ("all", os.sched_getaffinity(0)):
        words = [
            *GATE,
            "gen",
            "matvec",
            "--shape",
            "40x512,qtype=q4_K",
            "--shape",
            "9x256",
            "-o",
            name,
        ]
        pin = lambda cores=cores: os.sched_setaffinity(0, cores)  # noqa: E731
        subprocess.run(words, cwd=tmp_path, check=True, capture_output=True, preexec_fn=pin)
    assert (tmp_path / "one/matvec.h5").read_bytes() == (tmp_path / "all/matvec.h5").read_bytes()
