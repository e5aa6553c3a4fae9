"""Each example passes, and fails with a useful message once it has a one-line fault."""

import re
import shutil
from importlib.util import find_spec

import pytest
from programs import compiled, examples_with

GPU = pytest.mark.gpu
EPS = "looks like: eps is left out"
RMSNORM = "rmsnorm/f32/basic/*", "rmsnorm/f32/tiny/*", "rmsnorm/f32/eps*", "rmsnorm/f32/tails/*x33"
SOFTMAX = "softmax/*/basic/*", "softmax/f32/high/*"
PAGED = ("paged_attention/bf16/basic/*", "paged_attention/f16/probes/*decode/*x128-*")

EXAMPLES = [
    pytest.param("rmsnorm.c", "rmsnorm.c", "n) + eps)", "n) + 0 * eps)", EPS, id="c"),
    pytest.param(
        "rmsnorm_triton.py",
        "rmsnorm_triton.py",
        "rstd * weights, mask=i < n",
        "rstd * weights, mask=i <= n",
        "wrote 4 bytes past the end of y",
        marks=GPU,
        id="triton",
    ),
    pytest.param(
        "paged_decode_triton.py",
        "paged_decode_triton.py",
        "seen = j < length",
        "seen = j < length - (length > 1)",
        "FAIL  paged_attention/",
        marks=GPU,
        id="triton-paged-decode",
    ),
    pytest.param(
        "softmax_jax.py",
        "softmax_jax.py",
        "z - z.max(axis=-1, keepdims=True)",
        "z",
        "the case hunts: exp overflows unless the peak goes first",
        id="jax",
    ),
    pytest.param(
        "rmsnorm_cupy.py", "rmsnorm.cu", "sum / n + eps", "sum / n", EPS, marks=GPU, id="cupy"
    ),
    pytest.param(
        "rmsnorm_program.cu",
        "rmsnorm.cu",
        "i < n; i += 256) y[i]",
        "i <= n; i += 256) y[i]",
        "wrote past the end of y",
        marks=GPU,
        id="cuda-program",
    ),
]


@pytest.mark.parametrize("has_fault", [False, True], ids=["right", "faulty"])
@pytest.mark.parametrize(("example", "file", "right", "wrong", "message"), EXAMPLES)
def test_example(gate, vectors, tmp_path, has_fault, example, file, right, wrong, message):
    for library in "triton", "jax":
        if library in example and not find_spec(library):
            pytest.skip(f"needs {library}")
    if example.endswith(".cu") and not shutil.which("nvcc"):
        pytest.skip("needs nvcc")
    source = examples_with(tmp_path, has_fault and file, right, wrong) / example
    if source.suffix == ".py":
        impl = ["--impl", source]
    else:
        impl = ["--promise", "batch_invariant", "--", compiled(source)]
    path = vectors(
        *{"softmax": SOFTMAX, "paged": PAGED, "rmsnorm": RMSNORM}[re.split("[._]", example)[0]]
    )
    ran = gate("run", path, *impl)
    assert ran.status == has_fault, ran.out + ran.err
    assert (message in ran.out) == has_fault, ran.out
