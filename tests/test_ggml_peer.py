"""libggml's CPU build passes the gate, apart from the listed findings."""

import os
import shutil
import subprocess

import numpy as np
import pytest

from kernelgate import GateError, ggml
from kernelgate.gen.build import build_case
from kernelgate.gen.define.operation import call
from kernelgate.gen.ops.quant import cases as quantize_cases
from kernelgate.gen.ops.quant import quantize
from kernelgate.kernels.engines.ggml import library
from kernelgate.kernels.engines.ggml.graph import compute, op
from kernelgate.rules.packed import overall_error

SLOW = pytest.mark.slow
GRAPHS = (
    "causal_conv1d/f16-silu-bias/padding-first/3x141x128x4",
    "gated_delta_rule/bf16-l2norm/padding-first/3x141x1x1x128x128",
    "gated_delta_rule/bf16/no-decay/5x5x2x4x128x128",
    "kv_append/bf16/padded/11x1x128-2p16",
    "rope/bf16/llama3.1/b1-s8-h1+1-d128-BNSD",
    "rope/bf16/yarn-deepseek/b1-s8-h1+1-d64",
    "rope/f16/rotary-32/b2-s3-h2+1-d70-SBND",
    "router/f32/deepseek-v3/clustered/t11-e256-k8",
    "rmsnorm/f32/residual-offset/5x33",
    "softmax/f32/scale-temperature/7x1100",
    "layer_norm/f32/ramps/4x40-*",
    "gated_rmsnorm/f32/ramps/4x40-*",
    *(f"{op}/f32/ramps/4x40*" for op in ("sigmoid_gate", "row_gate", "delta_gates", "activate")),
    *(f"{op}/f32/ramps/4x40*" for op in ("cap_logits", "multiply")),
)
ON_THE_CPU = (
    "mla/f16/basic/decode/2x2x23-2on1x576v512-p64",
    "scaled_quant/bf16/ordinary/1x1024-mxfp4-group32",
)
SINCE_1_0 = (
    "paged_attention/f16/window-sinks/usual-decode/2x2x183-16on2x64-p16",
    "cast_e4m3/tails/1x255",
)


@pytest.fixture(scope="module")
def peer():
    try:
        return library.choose("cpu")
    except GateError as error:
        if "no libggml-cpu.so in" not in str(error):
            raise
        pytest.skip(f"needs libggml: {error}")


@pytest.mark.parametrize("ids", ["*quantize/q[48]_K/*", pytest.param("*quantize/*", marks=SLOW)])
def test_codecs(gate, vectors, peer, ids):
    ran = gate("run", vectors(ids), "--impl", "ggml")
    assert ran.status == 1, ran.out + ran.err
    assert "known finding: a block of zeros" in ran.out
    failed = [case["id"] for case in ran.cases if case["verdict"] != "pass"]
    assert failed == ["quantize/q8_K/degenerate/32x1024"]


@pytest.mark.parametrize(
    "ids", ["matvec/*/same-sign/9x512-n5", pytest.param("matvec/*", marks=SLOW)]
)
def test_matvec(gate, vectors, peer, ids):
    ran = gate("run", vectors(ids), "--impl", "ggml")
    assert "known finding: block_q8_1" in ran.out, ran.out + ran.err
    failed = {case["id"] for case in ran.cases if case["verdict"] != "pass"}
    assert failed == {f"matvec/{qtype}/same-sign/9x512-n5" for qtype in ("q4_1", "q5_1")}


@SLOW
@pytest.mark.parametrize("qtype", quantize_cases.QTYPES)
def test_the_recorded_ratios_are_libggmls(peer, qtype):
    """With -s, prints a column of the table in docs/quant.md."""
    ratios = {}
    for name in quantize_cases.DISTRIBUTIONS:
        case = build_case(quantize.OPERATION, quantize_cases.draft(qtype, name, 128, 1024), 0)
        x, (rule,) = case.inputs["x"], case.rules["search"]
        ours = call(quantize.yardstick, {"x": x, "qtype": qtype}, "search")
        theirs = np.zeros_like(ours)
        peer.call(f"quantize_row_{qtype}", x, theirs, x.size)
        limits = rule.block_limits[:, 0]
        errors = [(ggml.decode(q, qtype) - x.astype(float)) for q in (theirs, ours)]
        top, bottom = (overall_error(e.reshape(len(limits), -1), limits) for e in errors)
        ratios[name] = round(top / bottom, 3)
    print(qtype, ratios)
    assert max(ratios.values()) == pytest.approx(quantize.LIBGGML.get(qtype, 1), abs=0.005)


def test_a_missing_library_is_named(gate, vectors, tmp_path):
    env = os.environ | {"GGML_LIB_DIR": str(tmp_path)}
    ran = gate("run", vectors("dequantize/q4_0/tails/1x32"), "--impl", "ggml", env=env)
    assert ran.status == 2
    assert f"no libggml-cpu.so in {tmp_path}" in ran.err


def verdicts(ran):
    return {(case["op"], case["verdict"]) for case in ran.cases}


def each(ids, verdict):
    return {(one.partition("/")[0], verdict) for one in ids}


def test_the_graphs_pass_and_a_newer_one_needs_a_newer_build(gate, vectors, peer):
    ran = gate("run", vectors(*GRAPHS, *ON_THE_CPU, *SINCE_1_0), "--impl", "ggml")
    assert ran.status == 0, ran.out + ran.err
    newer = each(SINCE_1_0, "pass" if peer.version >= (1,) else "skip")
    assert verdicts(ran) == each(GRAPHS + ON_THE_CPU, "pass") | newer


def test_an_operation_that_the_build_lacks_says_what_to_install(gate, vectors, peer):
    with pytest.raises(GateError, match="has no ggml_unheard_of; use llama"):
        compute(op("unheard_of", np.ones(2)))
    if peer.version < (1,):
        ran = gate("run", vectors(SINCE_1_0[0]), "--impl", "ggml")
        assert ran.status == 2
        assert "no ggml_flash_attn_ext_rows; use ggml 1.0" in ran.out + ran.err


@SLOW
def test_vulkan_passes_and_what_it_declines_is_outside_its_domain(gate, vectors):
    declined = "gated_delta_rule/f32/basic/1x3x1x1x16x16"
    ids = [one for one in GRAPHS if one.startswith(("causal_conv1d", "kv_append", "delta_gates"))]
    ran = gate("run", vectors(*ids, declined), "--impl", "ggml:vulkan", "--timeout", 600)
    if ran.status == 2 and not ran.cases:
        pytest.skip(ran.err)
    assert ran.status == 0, ran.out + ran.err
    assert verdicts(ran) == each(ids, "pass") | each([declined], "skip")


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
@pytest.mark.parametrize(
    ("scores", "error"),
    [((1, 5, 0), "libggml-cpu-5.so has no ggml_backend_cpu_reg"), ((0,), "nor a variant for this")],
)
def test_the_variant_that_suits_the_host_best_is_taken(tmp_path, scores, error):
    for score in scores:
        command = "cc", "-shared", "-xc", "-", "-o", tmp_path / f"libggml-cpu-{score}.so"
        source = f"int ggml_backend_score(void) {{ return {score}; }}"
        subprocess.run(command, input=source, text=True, check=True)
    with pytest.raises(GateError, match=error):
        library.Backend("cpu", tmp_path)
