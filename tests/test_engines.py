"""The adapters: the layouts that they make, what they say of a missing engine, and their verdicts.

The quick tests of ggml's codecs, RoPE and the row operations lie beside those operations' own.
"""

import fnmatch
import os
import re
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kernelgate
from kernelgate.gen.registry import operations
from kernelgate.kernels.engines._engine import Engine
from kernelgate.kernels.engines._sequences import runs_of
from kernelgate.run.commands import parse_run
from kernelgate.run.shipped import engines
from kernelgate.run.worker.arrays import open_library

ROOT = Path(__file__).parent.parent
GPU, SLOW = pytest.mark.gpu, pytest.mark.slow
NEEDS_TORCH = pytest.mark.skipif(not find_spec("torch"), reason="needs torch")
STEPS = "layer_norm", "gated_rmsnorm", "sigmoid_gate", "row_gate", "delta_gates", "multiply"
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


@pytest.mark.parametrize(
    ("entry", "has_changed"),
    [
        ("def add(a, *, onto): ...", True),
        ("def add(a, b, *, to): ...", True),
        ("def add(*all, **named): return (lambda a: a)(*all, **named)", True),
        ("def add(a, to): import its_binary", True),
        ("def add(a, to): import os; os.its_operator()", True),
        ("def subtract(a, to): ...", True),
        ("raise OSError('libcudart.so.13')", True),
        ("def add(a, to): return a + ''", False),
        ("def add(a, to): return a.shape", False),
        ("def add(a, to): rows, n = (a,)", False),
        ("def add(a, to): return divmod(a, to=to)", False),
    ],
)
def test_only_a_changed_entry_point_is_refused(tmp_path, monkeypatch, entry, has_changed):
    (tmp_path / "some_engine.py").write_text(entry)
    monkeypatch.syspath_prepend(tmp_path)
    engine = Engine("some_engine", "some-engine==1.2")
    with pytest.raises(Exception) as raised:
        try:
            engine.call(":add", 1, to=2)
        except Exception as error:
            engine.refuse_if_changed(error)
            raise
        finally:
            sys.modules.pop("some_engine", None)
    assert (raised.type is kernelgate.GateError) == has_changed
    assert str(raised.value).endswith("pip install 'some-engine==1.2'") == has_changed


@pytest.mark.parametrize(
    ("name", "package", "advice"),
    [
        ("torch", "torch", "pip install 'torch>=.*,<"),
        ("transformers", "transformers", "pip install 'transformers>=.*,<"),
        ("vllm", "vllm", "pip install 'vllm=="),
        ("flashinfer", "flashinfer", "pip install 'flashinfer-python=="),
        ("flash-attn", "flash_attn", "pip install 'flash-attn=="),
        ("liger", "liger_kernel", "pip install 'liger-kernel=="),
        ("fla", "fla", "pip install 'fla-core=="),
        ("exllamav3", "exllamav3_ext", "a compiled wheel of 'exllamav3=="),
    ],
)
def test_a_missing_engine_says_what_to_install(monkeypatch, name, package, advice):
    adapter = engines()[name]
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.delitem(sys.modules, adapter, raising=False)
    with pytest.raises(kernelgate.GateError, match=advice):
        import_module(adapter)


def _mock_engine(folder, **modules):
    for name, code in modules.items():
        (path := folder / f"{name.replace('.', '/')}.py").parent.mkdir(exist_ok=True)
        path.write_text(code)
    return os.environ | {"PYTHONPATH": str(folder), "TRITON_INTERPRET": "0"}


@SLOW
@NEEDS_TORCH
@pytest.mark.parametrize("command", ["run", "hunt", "bench"])
@pytest.mark.parametrize(
    ("native", "status"),
    [("lambda x, weight: x", 2), ("lambda x, *more: x.reshape(-1, 999_983)", 1)],
)
def test_a_changed_engine_is_refused_and_a_broken_one_fails(
    gate, vectors, tmp_path, command, native, status
):
    ir = "from types import SimpleNamespace as N\n"
    ir += f"ops = N(rms_norm=N(impls={{'native': N(impl_fn={native})}}))\n"
    ir += "import sys; sys.modules['vllm.ir.ops'] = ops; ops.fused_add_rms_norm = ops.rms_norm"
    modules = {"vllm.__init__": "__version__ = '9'; from . import ir", "vllm.ir": ir}
    what = (
        ["rmsnorm", "-x"] if command == "hunt" else [vectors("rmsnorm/f32/basic/4x32"), "-k", "*"]
    )
    ran = gate(command, *what, "--impl", "vllm", env=_mock_engine(tmp_path, **modules))
    assert ran.status == status, ran.out + ran.err
    assert status == 1 or ran.refused("has changed", "pip install 'vllm==")


@SLOW
@NEEDS_TORCH
def test_an_engine_that_needs_a_gpu_says_so(gate, vectors, tmp_path):
    env = _mock_engine(tmp_path, liger_kernel="")
    ran = gate("run", vectors(ATTENTION[0]), "--impl", "liger", "--device", "cpu", env=env)
    assert ran.refused("need a GPU", "TRITON_INTERPRET=1")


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
    ran = gate("run", vectors(*ATTENTION, *OTHERS), "--impl", name)
    if ran.status == 2 and ("pip install" in ran.err or "GGML_LIB_DIR" in ran.err):
        pytest.skip(ran.err)
    assert kernels <= {case["kernel"] for case in ran.cases if case["verdict"] == "pass"}, ran.err
    failures = [case for case in ran.cases if case["verdict"] not in ("pass", "skip")]
    assert all(case["finding"] for case in failures), ran.out


ONE_OF_EACH = (
    "cast_e4m3/beside-ties/*", "attention/f16/basic/*x128", "kv_append/f16/padded/11x2x64-3p64",
    "gemm/bf16/exact/1x256x512*", "scaled_gemm/e4m3/exact/1030x256x512-tensor-bf16",
    "int4_gemm/f16/exact/1030x256x512-gptq-group64", "scaled_quant/f16/large/1x1024-e4m3-*",
    "matvec/q4_K/batch/21x768-n10", "dequantize/q4_K/filled", "glu/f16/tails/3x*",
    "moe/f16/exact/1x128x64-experts128-top_k8", "rope*/f16/paths/b2-s7-h2+1-d64*",
    "rmsnorm/f16/residual-cancels/5x33", "rmsnorm/f16/tails/3x17", "softmax/f16/tails/3x17",
    "softmax/f32/leading-mask/*", "router/f32/twelve-way-tie/*", "filter_logits/f32/top-k/6x256",
    "sample/f32/top-k/252x4096", "gated_delta_rule/bf16/faint/5x5x*",
    "causal_conv1d/*/basic/1x6x8x4", "activate/f16/outliers/4x128-*",
    *(f"{op}/f16/outliers/4x128*" for op in STEPS),
)  # fmt: skip
SHARED = {
    "torch": "cast_e4m3 attention kv_append gemm scaled_gemm int4_gemm glu moe rope_apply rmsnorm "
    "softmax router filter_logits sample causal_conv1d "
    "layer_norm sigmoid_gate row_gate activate multiply",
    "transformers": "attention scaled_quant matvec dequantize glu moe rope rope_apply rmsnorm "
    "softmax router filter_logits sample gated_delta_rule causal_conv1d "
    "layer_norm gated_rmsnorm activate multiply",
    "flash-attn": "rope_apply rmsnorm layer_norm",
    "liger": "glu moe rope_apply rmsnorm softmax layer_norm activate",
    "fla": "glu rope_apply rmsnorm softmax layer_norm gated_rmsnorm sigmoid_gate delta_gates",
    "vllm": "rope rope_apply rmsnorm router filter_logits",
}


@SLOW
@pytest.mark.parametrize("name", SHARED)
def test_without_a_gpu_each_shared_operation_gets_a_verdict(gate, vectors, name):
    path, env = vectors(*ONE_OF_EACH), os.environ | {"TRITON_INTERPRET": "1"}
    ran = gate("run", path, "--impl", name, "--device", "cpu", "--timeout", 300, env=env)
    if " is not installed" in ran.err:
        pytest.skip(ran.err)
    passed = {case["op"] for case in ran.cases if case["verdict"] == "pass"}
    assert passed >= set(SHARED[name].split()), ran.out + ran.err
    failures = [case for case in ran.cases if case["verdict"] not in ("pass", "skip")]
    assert all(case["finding"] for case in failures), ran.out
    assert "falling back" not in ran.err  # transformers' dispatch to other packages was reached
    assert bool(failures) == (name in ("flash-attn", "liger"))


EDITING = """
import importlib.machinery as machinery
usual = machinery.SourceFileLoader.get_code
def get_code(self, name):
    if not name.endswith({!r}):
        return usual(self, name)
    return compile(open(self.path).read().replace({!r}, {!r}), self.path, "exec")
machinery.SourceFileLoader.get_code = get_code
"""


@SLOW
@pytest.mark.parametrize(
    ("name", "module", "old", "new", "pattern", "status"),
    [
        ("transformers", "modeling_deepseek_v3", " * self.routed_scaling_factor", "",
            "router/f32/deepseek-v3/decode/*", 1),
        ("transformers", "modeling_gpt_oss", "self.weight, self.bias)", "self.weight)",
            "router/f32/paths/softmax/biased/*", 1),
        ("transformers", "modeling_llama", "attn_weights, dim=-1", "attn_weights, dim=-2",
            "softmax/f16/tails/3x17", 1),
        ("transformers", "gguf.utils", "return out if", "return 0 * out if",
            "matvec/q4_K/batch/21x768-n10", 1),
        ("transformers", "modeling_llama", "self.weight", "self.gain", "rmsnorm/f16/tails/3x17", 2),
        ("transformers", "modeling_qwen3_moe", "gate_up_proj", "gate_up",
            "moe/f16/exact/1x128x64-experts128-top_k8", 2),
        ("transformers", "modeling_gemma2", "softcap", "cap", "attention/bf16/softcap/decode/*", 2),
        ("transformers", ".activations", '"relu2"', '"other"', "activate/f16/outliers/4x128-*", 2),
        ("liger", "ops.softmax", "x2d = x.contiguous()", "x2d = x.bfloat16()",
            "softmax/f16/tails/3x17", 2),
        ("liger", "ops.softmax", "[(n_rows,)]", "[(200 * n_rows,)]", "softmax/f16/tails/3x17", 1),
        ("liger", "liger_kernel.ops.softmax", "return y2d.view", "return (y2d * torch.nan).view",
            "softmax/f32/masked-slices/6x16384", 1),
        ("ggml", "engines.ggml.rows", '"gelu", x)', '"gelu", x) if kind == "gelu" else 1 / 0',
            "activate/f32/outliers/4x128-kind=gelu_tanh", 1),
    ],
)  # fmt: skip
def test_an_edited_engine_is_not_green(
    gate, vectors, tmp_path, name, module, old, new, pattern, status
):
    env = _mock_engine(tmp_path, sitecustomize=EDITING.format(module, old, new))
    env["PYTHONPATH"] += os.pathsep + os.environ.get("PYTHONPATH", str(tmp_path))
    env["TRITON_INTERPRET"] = "1"
    ran = gate("run", vectors(pattern), "--impl", name, "--device", "cpu", env=env)
    if " is not installed" in ran.err or "GGML_LIB_DIR" in ran.err:
        pytest.skip(ran.err)
    assert ran.status == status, ran.out + ran.err
    assert status == 1 or "has changed" in ran.err or "launches bf16" in ran.err
    assert "known finding" not in ran.out


def test_the_table_has_each_operation_once_and_each_engine():
    page = (ROOT / "docs" / "engines.md").read_text()
    head, _, *rows = re.search(r"(?m)^\| Operation \|.*\n(\|.*\n)+", page)[0].splitlines()
    assert sorted(head.strip("| ").split(" | ")[1:]) == sorted(engines())
    assert sorted(re.findall(r"`(\w+)`", "".join(rows))) == sorted(operations())
    assert {row.count("|") for row in rows} == {head.count("|")}


def test_the_command_of_each_finding_selects_a_case():
    ids = (ROOT / "vectors" / "cases.lock").read_text().split()
    page = (ROOT / "docs" / "findings.md").read_text()
    commands = re.findall(r"--impl ([\w-]+)\S* -k '([^']+)'", page)
    assert len(commands) > 10
    for name, glob in commands:
        assert name in engines() and fnmatch.filter(ids, glob), glob


@pytest.mark.parametrize(
    ("given", "deadline", "pace"),
    [
        (["--impl", "vllm"], 900, 60),
        (["--impl", "ggml:vulkan"], 900, 60),
        (["--impl", "vllm", "--timeout", "60"], 60, 60),
        (["--impl", "cpu"], 60, 60),
        (["--impl", "mine.py"], 60, 60),
        (["--", "torch"], 60, 60),
    ],
)
def test_an_engine_has_time_to_compile(given, deadline, pace):
    options = parse_run([str(ROOT / "vectors"), *given])
    assert (options.deadline, options.pace) == (deadline, pace)


@GPU
@NEEDS_TORCH
def test_a_refused_call_leaves_no_error_for_the_next_case():
    import torch

    library = open_library("torch")
    library.synchronize()
    assert torch.cuda.cudart().cudaHostUnregister(1) != torch.cuda.cudart().cudaError.success
    library.synchronize()
    assert torch.ones(1, device="cuda").item() == 1


@GPU
@NEEDS_TORCH
def test_a_capture_waits_for_the_calls_before_it():
    import torch

    library = open_library("torch")
    made, seen = torch.zeros(2, 1, device="cuda")
    library.captured(lambda: seen.copy_(made))  # a first use may wait by itself
    library.stall(10**9)
    made.fill_(1)
    library.captured(lambda: seen.copy_(made))
    assert seen.item() == 1
