"""The adapters: the layouts that they make, what they say of a missing engine, and their verdicts.

The quick tests of ggml's codecs, RoPE and the row operations lie beside those operations' own.
"""

import os
import sys
from importlib.util import find_spec
from types import ModuleType

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kernelgate
from kernelgate.kernels.engines._engine import Engine
from kernelgate.kernels.engines._sequences import runs_of

GPU, SLOW = pytest.mark.gpu, pytest.mark.slow
ATTENTION = (
    "attention/f16/basic/*x128",
    "attention/bf16/window/few/*",
    "attention/bf16/sinks/decode/*",
    "attention/bf16/softcap/decode/*",
    "attention/bf16/mask/few/*",
)
OTHERS = ("gemm/bf16/exact/1x256x512*", "glu/bf16/tails/*-silu", "moe/bf16/exact/1x128x64-*")


@given(
    st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), min_size=1).filter(
        lambda lengths: any(queries for queries, _ in lengths)
    ),
    st.sampled_from([None, 1, 2]),
)
def test_runs_give_each_query_its_own_keys(lengths, window):
    q_offsets, kv_offsets = np.cumsum([(0, 0), *lengths], axis=0).T
    want = [
        (
            q_start + i,
            [k_start + j for j in range(keys) if 0 <= i + keys - queries - j < (window or 9)],
        )
        for (queries, keys), q_start, k_start in zip(lengths, q_offsets, kv_offsets, strict=False)
        for i in range(queries)
    ]
    q, k = (np.arange(offsets[-1]).reshape(-1, 1, 1) for offsets in (q_offsets, kv_offsets))
    got = [
        (query, keys.ravel()[seen].tolist())
        for run in runs_of(q_offsets, kv_offsets)
        for queries, keys, _ in zip(*run.split(q, k, k), strict=True)
        for query, seen in zip(queries.ravel(), run.seen(True, window), strict=True)
    ]
    assert got == want


def test_a_changed_entry_point_is_no_wrong_kernel(monkeypatch):
    module = ModuleType("some_engine")
    module.add = lambda a, *, to: a + to
    monkeypatch.setitem(sys.modules, "some_engine", module)
    engine = Engine("some_engine", "some-engine==1.2")
    assert engine.call(":add", 1, to=2) == 3
    with pytest.raises(kernelgate.GateError, match=r"has changed: .*'to'.*'some-engine==1.2'"):
        engine.call(":add", 1, onto=2)
    with pytest.raises(kernelgate.GateError, match=r"cannot import some_engine:subtract.*install"):
        engine.call(":subtract", 1, 2)
    with pytest.raises(TypeError):  # the kernel's own error
        engine.call(":add", 1, to="")


@pytest.mark.parametrize(
    ("name", "package", "advice"),
    [("vllm", "vllm", "pip install 'vllm=="), ("flashinfer", "flashinfer", "flashinfer-python")],
)
def test_a_missing_engine_says_what_to_install(gate, vectors, name, package, advice):
    if find_spec(package):
        pytest.skip(f"{package} is installed")
    assert gate("run", vectors(ATTENTION[0]), "--impl", name).refused(package, advice)


def test_a_back_end_that_the_build_lacks_is_named(gate, vectors, tmp_path):
    env = os.environ | {"GGML_LIB_DIR": str(tmp_path)}
    ran = gate("run", vectors(ATTENTION[0]), "--impl", "ggml:vulkan", env=env)
    assert ran.refused("no libggml-vulkan.so", tmp_path, "GGML_LIB_DIR")


@pytest.mark.parametrize(
    ("name", "kernels"),
    [
        ("ggml", {"flash_attn_ext", "mul_mat", "glu", "mul_mat_id"}),
        pytest.param("torch", {"flash", "math", "linear", "glu"}, marks=SLOW),
        pytest.param("transformers", {"eager", "experts_eager", "experts_grouped_mm"}, marks=SLOW),
        pytest.param("flashinfer", {"prefill_fa2"}, marks=[GPU, SLOW]),
        pytest.param("vllm", {"triton_prefill", "act_and_mul", "fused_experts"}, marks=[GPU, SLOW]),
    ],
)
def test_an_engine_passes_or_its_failure_is_a_finding(gate, vectors, name, kernels):
    ran = gate("run", vectors(*ATTENTION, *OTHERS), "--impl", name, "--timeout", 900)
    if ran.status == 2 and ("pip install" in ran.err or "GGML_LIB_DIR" in ran.err):
        pytest.skip(ran.err)
    assert kernels <= {case["kernel"] for case in ran.cases if case["verdict"] == "pass"}, ran.err
    failures = [case for case in ran.cases if case["verdict"] not in ("pass", "skip")]
    assert all(case["finding"] for case in failures), ran.out


@SLOW
@pytest.mark.skipif(not find_spec("transformers"), reason="needs torch and transformers")
def test_transformers_samples_and_recurs(gate, vectors):
    ids = "filter_logits/*x1001", "sample/f32/top-p/*", "*/bf16/faint/5x5x*", "*/basic/1x6x8x4"
    ran = gate("run", vectors(*ids), "--impl", "transformers")
    assert ran.status == 0, ran.out + ran.err
    assert len({case["op"] for case in ran.cases if case["verdict"] == "pass"}) == 4
