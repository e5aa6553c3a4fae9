"""libggml's CPU build passes the gate, apart from the listed findings."""

import os

import numpy as np
import pytest

from kernelgate import GateError, ggml
from kernelgate.gen.build import build_case
from kernelgate.gen.define.operation import call
from kernelgate.gen.ops.quant import cases as quantize_cases
from kernelgate.gen.ops.quant import quantize
from kernelgate.kernels.engines.ggml import library
from kernelgate.rules.packed import overall_error

SLOW = pytest.mark.slow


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
