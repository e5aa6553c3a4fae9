"""libggml's CPU build passes the gate, apart from the listed findings."""

import os
import runpy
from pathlib import Path

import numpy as np
import pytest

from kernelgate import GateError, ggml
from kernelgate.gen.build import build_case
from kernelgate.gen.define.operation import call
from kernelgate.gen.ops.quant import cases as quantize_cases
from kernelgate.gen.ops.quant import quantize
from kernelgate.rules.packed import overall_error

PEER = Path(__file__).parent.parent / "peers" / "ggml_cpu.py"
KNOWN = PEER.with_suffix(".known-failures")


@pytest.fixture(scope="module")
def peer():
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.syspath_prepend(PEER.parent)
            return runpy.run_path(str(PEER))
    except GateError as error:
        if "no libggml-cpu.so in" not in str(error):
            raise
        pytest.skip(f"needs libggml: {error}")


def test_codecs(gate, family, peer):
    ran = gate("run", family("quant"), "--impl", PEER, "--known-failures", KNOWN)
    assert ran.status == 0, ran.out + ran.err
    failed = [case["id"] for case in ran.cases if case["verdict"] != "pass"]
    assert failed == ["quantize/q8_K/degenerate/32x1024"]


@pytest.mark.parametrize(
    "pattern", ["matvec/*x[235]??-n*", pytest.param("*", marks=pytest.mark.slow)]
)
def test_matvec(gate, family, peer, pattern):
    ran = gate("run", family("matvec"), "-k", pattern, "--impl", PEER, "--known-failures", KNOWN)
    assert ran.status == 0, ran.out + ran.err
    failed = {case["id"] for case in ran.cases if case["verdict"] != "pass"}
    assert failed == {f"matvec/{qtype}/same-sign/9x512-n5" for qtype in ("q4_1", "q5_1")}


@pytest.mark.slow
@pytest.mark.parametrize("qtype", quantize_cases.QTYPES)
def test_the_recorded_ratios_are_libggmls(peer, qtype):
    """With -s, prints a column of the table in docs/quant.md."""
    ratios = {}
    for name in quantize_cases.DISTRIBUTIONS:
        case = build_case(quantize.OPERATION, quantize_cases.draft(qtype, name, 128, 1024), 0)
        x, (rule,) = case.inputs["x"], case.rules["search"]
        ours = call(quantize.yardstick, {"x": x, "qtype": qtype}, "search")
        theirs = np.zeros_like(ours)
        peer["quantize"](x, theirs, qtype=qtype)
        limits = rule.block_limits[:, 0]
        errors = [(ggml.decode(q, qtype) - x.astype(float)) for q in (theirs, ours)]
        top, bottom = (overall_error(e.reshape(len(limits), -1), limits) for e in errors)
        ratios[name] = round(top / bottom, 3)
    print(qtype, ratios)
    assert max(ratios.values()) == pytest.approx(quantize.LIBGGML.get(qtype, 1), abs=0.005)


def test_a_missing_library_is_named(gate, vectors, tmp_path):
    env = os.environ | {"GGML_LIB_DIR": str(tmp_path)}
    ran = gate("run", vectors("dequantize/q4_0/tails/1x32"), "--impl", PEER, env=env)
    assert ran.status == 2
    assert f"no libggml-cpu.so in {tmp_path}" in ran.err
