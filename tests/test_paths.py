"""A kernel that errs on only one of its paths, or only on rare values, fails too."""

from functools import cache, partial
from itertools import product

import numpy as np
import pytest
from conftest import cases

from kernelgate.dtypes import BF16, F16, F32, label, rounded
from kernelgate.gen.audit.trials import findings, outputs_of
from kernelgate.gen.define.operation import Model
from kernelgate.gen.ops.act import act, rotate_quant
from kernelgate.gen.ops.matvec import matvec
from kernelgate.gen.registry import operations

built = cache(cases)


def listed(op, name):
    (mistake,) = (model for model in operations()[op].mistakes if model.name == name)
    return mistake


def is_caught(mistake, found, profile=None):
    assert not fails(operations()[found[0].op].variants[0], found[:1], profile)
    return fails(mistake, found, profile)


def fails(mistake, found, profile):
    return any(
        not finding.passed
        for case in found
        for judged in [profile or case.profiles[0]]
        for finding in findings(case.rules[judged], outputs_of(mistake, case, judged))
    )


WIDTHS = {
    "part of a warp": lambda n: n <= 32,
    "a warp": lambda n: 32 < n <= 1024 and n % 8 == 0,
    "no vectors": lambda n: n % 2 == 1,
    "a block": lambda n: 1024 < n <= 8192,
    "several blocks": lambda n: n > 16384,
}


@pytest.mark.parametrize(
    ("op", "kind", "name"),
    [
        ("softmax", "scale-paths", "scale is ignored"),
        ("softmax", "scale-paths", "the peak starts at 0"),
        ("softmax", "scale-paths", "the peak is not subtracted"),
        ("rmsnorm", "paths", "eps is fixed at 1e-6"),
        ("rmsnorm", "paths", "the sum of squares is stored as f16"),
        ("rmsnorm", "residual-paths", "eps is fixed at 1e-5"),
        ("rmsnorm", "residual-paths", "the sum of squares is stored as f16"),
        ("rmsnorm", "offset-paths", "weight_offset is ignored"),
    ],
)
def test_a_mistake_in_one_type_and_range_of_widths(op, kind, name):
    for dtype, path in product((F32, F16, BF16), WIDTHS):
        found = built(f"{op}/{label(dtype)}/{kind}/*")
        taken = [case for case in found if WIDTHS[path](case.outputs["y"].shape[1])]
        assert is_caught(listed(op, name), taken), (label(dtype), path)


@pytest.mark.parametrize("experts", [8, 128, 512, 1100])
@pytest.mark.parametrize(
    "name",
    [
        "ties go to the largest index",
        "a NaN row chooses expert 0 in every slot",
        "the search for the peak starts at 0",
    ],
)
def test_a_router_mistake_at_one_count_of_experts(experts, name):
    assert is_caught(listed("router", name), built(f"router/*/t11-e{experts}-*"))


def test_every_combination_of_the_routers_options_has_a_case():
    seen = {
        (p["scoring"], "bias" in case.tiles, p.get("groups", 1) > 1, p.get("renormalize", True))
        for case in built("router/*/options/*")
        for p in [case.params]
    }
    assert len(seen) == 16


@pytest.mark.parametrize("name", ["scaling is ignored", "positions wrap at 16 bits"])
@pytest.mark.parametrize("shape", ["b1-s1-*", "b3-s1-*-interleaved"])
def test_a_rope_mistake_in_decoding_alone(name, shape):
    assert is_caught(listed("rope", name), built(f"rope/*/{shape}"))


def flushed(values, smallest=2.0**-14):
    return values * (np.abs(values) >= smallest)


def on_outputs(rout=np.asarray, s_out=np.asarray):
    return {"rotate_out": lambda c, r, s: rotate_quant.hadamard(c) * rout(r) * s_out(s)}


@pytest.mark.parametrize(
    ("kind", "stages"),
    [
        ("dead-outputs", on_outputs(s_out=np.abs)),
        ("subnormal-rout", on_outputs(rout=flushed)),
        ("subnormal-rout", on_outputs(s_out=partial(rounded, dtype=F16))),
        ("fine-outputs", on_outputs(rout=partial(rounded, dtype=BF16))),
        ("fine-outputs", on_outputs(s_out=partial(rounded, dtype=BF16))),
        ("faint-weights", {"weights": lambda *a: flushed(act.weights(*a), 2.0**-6)}),
    ],
)
def test_act_with_narrowed_output_scales_or_weights(kind, stages):
    mistake = Model(kind, partial(act.reference, **stages))
    for case in built(f"act/*/{kind}/*"):
        assert is_caught(mistake, [case]), case.id


def without_faint_blocks(x):
    blocks = x.reshape(len(x), -1, 32)
    return (blocks * (flushed(np.abs(blocks).max(2, keepdims=True) / 127) > 0)).reshape(x.shape)


@pytest.mark.parametrize(("profile", "on_x"), [("f16", flushed), ("q8", without_faint_blocks)])
def test_matvec_that_flushes_f16_subnormals_of_x(profile, on_x):
    mistake = Model("flushed", partial(matvec.reference, on_x=on_x))
    for case in built("matvec/*/faint-columns/*"):
        assert is_caught(mistake, [case], profile), case.id
