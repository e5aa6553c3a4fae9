"""A kernel's names against its operation's: near misses, and the cases that it is not given."""

import json
import subprocess
import sys
from dataclasses import replace

import h5py
import numpy as np
import pytest
from conftest import cases
from hypothesis import given
from hypothesis import strategies as st

from kernelgate import GateError
from kernelgate.decorator import Kernel, Promises
from kernelgate.fileformat import digest
from kernelgate.run.options import Options
from kernelgate.run.plan import make_plan, selected
from kernelgate.run.protocol import KernelInfo, Loaded
from kernelgate.run.spelling import near_miss
from kernelgate.run.worker.loader import _describe
from kernelgate.writer import write_vectors

NAMES = [
    "x",
    "y",
    "eps",
    "scale",
    "qtype",
    "bits",
    "weight_offset",
    "out_dtype",
    "rmsnorm",
    "geglu",
]


@pytest.mark.parametrize(
    "name", ["weigth_offset", "wieght_ofset", "weightOffset", "esp", "scales", "RMS_Norm", "Y"]
)
def test_a_slip_is_a_near_miss(name):
    assert near_miss(name, NAMES)


@pytest.mark.parametrize(
    "name", ["n", "xs", "dtype", "bias", "out", "weight_scale", "in_dtype", "layernorm", "reglu"]
)
def test_another_name_is_not(name):
    assert not near_miss(name, NAMES)


@given(st.text("abc", min_size=4, max_size=14), st.data())
def test_any_swapped_dropped_or_doubled_letter_is_a_slip(name, data):
    at = data.draw(st.integers(0, len(name) - 2))
    head, (one, two), tail = name[:at], name[at : at + 2], name[at + 2 :]
    for slip in two + one, one, two, one + one + two:
        assert near_miss(head + slip + tail, [name]) == name


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """A user's operation, whose `eps` every case passes, and which has a default."""
    (plain,) = cases("rmsnorm/f32/basic/4x32")
    options = {"eps": 1e-5, "residual": None, "scaling": None, "out_dtype": None}
    signature = replace(plain.signature, name="mynorm", params=["eps"], options=options)
    assert signature.optional_inputs == ["residual"]
    plain = replace(plain, signature=signature, params={"eps": 1e-5})
    tiles = {**plain.tiles, "residual": plain.tiles["x"]}
    roles = {**plain.roles, "residual": plain.roles["x"]}
    all_cases = [
        replace(plain, id="plain"),
        replace(plain, id="eps", params={"eps": 0.5}),
        replace(plain, id="residual", tiles=tiles, roles=roles),
        replace(plain, id="mixed", params={"eps": 1e-5, "out_dtype": "f32"}),
    ]
    write_vectors(path := tmp_path_factory.mktemp("own") / "mynorm.h5", all_cases, {})
    return path


def plan_for(path, *kernels, **options):
    with selected(options := Options([path], "mine.py", **options)) as selection:
        return make_plan(options, selection, Loaded(kernels))


def described(function, prepare=None, op="mynorm"):
    return _describe(Kernel(op, function, "mine", "numpy", Promises(), prepare, None), "mine")


@pytest.mark.parametrize(
    ("function", "prepare", "taken"),
    [
        (lambda x, weight: x, None, "plain"),
        (lambda x, weight, eps, scaling: x, None, "plain eps"),
        (lambda x, weight, eps, residual: x, None, "residual"),
        (lambda x, w, residual: x, lambda weight: {}, "residual"),
        (lambda x, residual: x, lambda residual=None: {}, "plain residual"),
        (lambda x, weight, residual=None, block=128: x, None, "plain residual"),
        (lambda **named: 0, None, "plain eps residual"),
        (lambda out_dtype=None, **named: 0, None, "plain eps residual mixed"),
    ],
)
def test_the_cases_that_a_function_is_given(path, function, prepare, taken):
    tasks = plan_for(path, described(function, prepare)).tasks
    assert [task.entry.id for task in tasks if not task.skip] == taken.split()


@pytest.mark.parametrize("is_declared", [True, False])
def test_a_required_input_is_known_though_no_case_in_the_file_has_it(tmp_path, is_declared):
    write_vectors(path := tmp_path / "a.h5", cases("rmsnorm/f32/basic/4x32"), {})
    if not is_declared:  # as in format 1
        with h5py.File(path, "r+") as file:
            manifest = json.loads(file.pop("manifest")[:].tobytes())
            del manifest["operations"]["rmsnorm"]["optional_inputs"]
            file["manifest"] = text = np.frombuffer(json.dumps(manifest).encode(), np.uint8)
            file.attrs["manifest_sha256"] = np.bytes_(digest(text))
    (task,) = plan_for(path, described(lambda x, residual, out_dtype: x, op="rmsnorm")).tasks
    assert task.skip.startswith("the kernel requires residual, which")


def test_a_program_takes_every_parameter_that_all_cases_pass(path):
    plan = plan_for(path, KernelInfo("mynorm", "it", "CPU", Promises()), program=["it"])
    assert [task.entry.id for task in plan.tasks if not task.skip] == ["plain", "eps"]


@pytest.mark.parametrize(
    ("function", "prepare"),
    [
        (lambda x, weight, resdiual=None: x, None),
        (lambda x, resdiual=None, **named: x, None),
        (lambda x, resdiual=None: x, lambda weight: {}),
        (lambda x: x, lambda resdiual=None: {}),
    ],
)
def test_a_misspelt_optional_argument_is_an_error(path, function, prepare):
    with pytest.raises(GateError, match="'resdiual': did you mean 'residual'"):
        plan_for(path, described(function, prepare))


def test_a_kernel_for_no_given_file_is_named_unless_it_is_misspelt(path):
    def beside(op):
        return plan_for(path, described(lambda x: x), described(lambda x: x, op=op))

    for op in "softmax", "my_other_op":
        assert f"mine ({op})" in beside(op).notes[0]
    for op, meant in ("my_norm", "mynorm"), ("sofmax", "softmax"):
        with pytest.raises(GateError, match=f"'{op}': did you mean '{meant}'"):
            beside(op)


def test_a_run_that_passes_does_not_import_the_generator(impl, path):
    mine = impl("""
        @kernelgate.kernel("mynorm")
        def mine(x, weight):
            return x / np.sqrt((x * x).mean(1, keepdims=True) + np.float32(1e-5)) * weight
    """)
    words = [sys.executable, "-v", "-m", "kernelgate", "run", path, "--impl", mine]
    done = subprocess.run(words, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert "'kernelgate.run.gate'" in done.stderr and "'kernelgate.gen.registry'" not in done.stderr
