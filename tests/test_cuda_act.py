"""The bundled CUDA act under every plan, and not only those that this GPU's cost model picks."""

import numpy as np
import pytest

from kernelgate.dtypes import BF16
from kernelgate.gen.build import build_case
from kernelgate.gen.ops.act.act import reference
from kernelgate.gen.ops.act.cases import draft
from kernelgate.gen.registry import operations

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


# Narrow enough for clusters; wider than a band of columns; rows that a cluster rotates.
@pytest.mark.parametrize(("m", "ic", "oc"), [(139, 1024, 128), (139, 384, 2432), (19, 8576, 128)])
def test_every_plan_passes(m, ic, oc, monkeypatch):
    import cupy

    from kernelgate.kernels.cuda.act import act
    from kernelgate.kernels.cuda.act.plan import candidates
    from kernelgate.kernels.cuda.runtime.launch import gpu

    case = build_case(operations()["act"], draft("tails", 2, m, ic, oc), 0)
    inputs = {
        name: cupy.asarray(array.view(np.uint16) if name == "x" else array)
        for name, array in case.inputs.items()
    }
    plans = set(candidates(gpu(), m, ic // 128, oc // 128, bits=2))
    assert len(plans) > 4
    for plan in plans:
        monkeypatch.setattr(act, "choose", lambda *_, plan=plan: plan)
        y = cupy.full((m, oc), 0xFFFF, np.uint16)
        scratch = cupy.full(act._scratch_bytes(inputs["x"], y, bits=2), 0xFF, np.uint8)
        act.act(**inputs, y=y, scratch=scratch, bits=2)
        judgement = case.judge(y=y.get().view(case.outputs["y"].dtype))
        assert judgement, f"{plan}: {judgement}"


def test_int8_sums_that_pass_32_bits():
    """The gate's cases are too short for that. Zero bits are weights of the largest size."""
    import cupy

    from kernelgate.kernels.cuda.act.int8 import _scratch_bytes, act_int8

    ic, oc = 3 << 15, 128
    x = np.zeros((1, ic), BF16)
    x[:, ::128] = 1  # which the rotation spreads evenly
    code = np.zeros((ic // 16, oc // 16, 16), np.uint32)
    scales = [np.ones(*one) for one in ((ic, "f4"), (ic, "f2"), (oc, "f2"), (oc, "f4"))]
    inputs = [*map(cupy.asarray, (x.view(np.uint16), code, *scales))]
    y = cupy.empty((1, oc), np.uint16)
    scratch = cupy.full(_scratch_bytes(inputs[0], y), 0xFF, np.uint8)
    act_int8(*inputs, y, scratch, bits=2, codebook="mul1")
    wanted = reference(x, code, *scales, bits=2, codebook="mul1", profile="int8")
    assert y.get().view(BF16).astype(float) == pytest.approx(wanted, rel=0.01, abs=1)
