"""gemm.h5 and moe.h5: their references, marks, rules, cases and shapes."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kernelgate import GateError
from kernelgate.dtypes import BF16, E4M3, F16, F32, I32, U8, cast
from kernelgate.gen import case_from, decoded, operation, product, tensor
from kernelgate.gen.audit.trials import findings, in_profile, outputs_of
from kernelgate.gen.build import build_case
from kernelgate.gen.define.complete import completed
from kernelgate.gen.formats import fp4, int4
from kernelgate.gen.ops.gemm.scaled_quant import expect
from kernelgate.gen.ops.moe import cases as moe_cases
from kernelgate.gen.registry import operations
from kernelgate.gen.sources import from_shape

OPS = "gemm", "scaled_gemm", "int4_gemm", "fp4_gemm", "scaled_quant", "glu", "moe"
ONE = np.ones((1, 1))


def reference(op, *arguments, **named):
    return operations()[op](*arguments, **named)


def assert_variants_pass(op, draft, seed=0):
    case = build_case(one := operations()[op], draft, seed)
    for profile in case.profiles:
        for variant in in_profile(one.variants, profile):
            if outputs := outputs_of(variant, case, profile, one):
                for finding in findings(case.rules[profile], outputs):
                    assert finding.passed, f"{case.id}, {profile}, {variant.name}: {finding}"


def test_block_scales_follow_k():
    a, scales = np.ones((1, 256)), np.array([[1.0, 2.0]])
    y = reference(
        "scaled_gemm", a, a, np.ones((1, 2)), scales, granularity="block", out_dtype="f16"
    )
    assert y.item() == 384


@pytest.mark.parametrize("packing", int4.ORDERS)
def test_each_group_has_its_zero(packing):
    zeros = np.repeat([[1], [3], [5], [7]], 8, axis=1)
    packed = int4.pack(np.full((128, 8), 9), zeros, packing)
    y = reference(
        "int4_gemm", np.ones((1, 128)), **packed, scales=np.ones((4, 8)), packing=packing, group=32
    )
    assert (y == 640).all()


def test_int4_words_are_those_of_the_formats():
    codes = np.arange(8)[:, None] + np.arange(8)
    gptq, awq = (int4.pack(codes, codes[1:2], packing) for packing in ("gptq", "awq"))
    assert (gptq["qweight"][0, 0], gptq["qzeros"][0, 0]) == (0x76543210, 0x76543210)
    assert (awq["qweight"][0, 0], awq["qzeros"].view("u4")[0, 0]) == (0x75316420, 0x86427531)


@given(st.sampled_from(list(int4.ORDERS)), st.integers(0, 2**32))
def test_int4_comes_back(packing, seed):
    random = np.random.default_rng(seed)
    codes, zeros = random.integers(0, 16, (24, 16)), random.integers(1, 16, (3, 16))
    packed = int4.pack(codes, zeros, packing)
    assert (int4.codes_of(packed["qweight"], packing) == codes).all()
    assert (int4.zeros_of(packed["qzeros"], packing) == zeros).all()


def test_fp4_has_the_even_element_low_and_subnormal_scales():
    w = np.array([[0xF1, *[0] * 15]], U8)
    assert fp4.decode(w[:, :8], np.array([[1]], U8), "nvfp4")[0, :2].tolist() == [
        2**-10,
        -6 * 2**-9,
    ]
    assert fp4.decode(w, np.array([[128]], U8), "mxfp4")[0, :2].tolist() == [1, -12]
    assert (fp4.values_of(fp4.pack(fp4.VALUES[None])) == fp4.VALUES).all()


def test_glu_is_pytorchs():
    torch = pytest.importorskip("torch")
    gate, functions = np.linspace(-12, 12, 97)[None], torch.nn.functional
    for kind, function in {
        "silu": functions.silu,
        "gelu": functions.gelu,
        "gelu_tanh": lambda g: functions.gelu(g, approximate="tanh"),
    }.items():
        want = 3 * function(torch.from_numpy(gate)).numpy()
        assert np.allclose(reference("glu", gate, 3.0, kind=kind), want, 1e-12, 1e-14)


def test_the_limit_comes_before_the_activation():
    y = reference("glu", 20 * ONE, 20 * ONE, kind="silu", limit=10.0)
    assert y.item() == pytest.approx(99.995, abs=5e-4)


@given(st.integers(0, 2**32))
@settings(max_examples=10)
def test_moe_is_its_sum_over_tokens_and_choices(seed):
    random, options = np.random.default_rng(seed), {"limit": 1.5, "alpha": 1.702, "beta": 1.0}
    x, w1, w2, weights, b1, b2 = map(
        random.standard_normal, [(5, 6), (4, 14, 6), (4, 6, 7), (5, 3), (4, 14), (4, 6)]
    )
    ids, want = random.integers(-1, 4, (5, 3)).astype(I32), np.zeros((5, 6))
    for (t, j), e in np.ndenumerate(ids):
        hidden = reference("glu", *np.split(w1[e] @ x[t] + b1[e], 2), kind="silu", **options)
        want[t] += (e >= 0) * weights[t, j] * (w2[e] @ hidden + b2[e])
    assert np.allclose(reference("moe", x, w1, w2, ids, weights, b1, b2, **options), want)


@np.errstate(invalid="ignore")
def judged(values, codes, scale, format="e4m3", **options):
    """One group, whose other values and codes are 0."""
    x, a = (np.pad([row], ((0, 0), (0, 32 - len(row)))) for row in (values, codes))
    (rule,) = expect(cast(x, F32), format=format, group=32, **options).rules
    packed = format == "mxfp4"
    outputs = {
        "a": fp4.pack(a) if packed else cast(a, E4M3),
        "scale": cast([[scale]], U8 if packed else F32),
    }
    return findings([rule], outputs)[0]


@pytest.mark.parametrize(
    ("value", "passing"),
    [(17, {16, 18}), (17 * (1 + 2**-22), {16, 18}), (17 * (1 + 2**-20), {18}), (16.9, {16})],
)
def test_only_a_near_tie_may_go_either_way(value, passing):
    assert {c for c in (15, 16, 18, 20) if judged([448, value], [448, c], 1).passed} == passing


def test_a_scale_is_its_formulas_and_codes_follow_it():
    assert judged([448], [448], 1 + 2**-22).passed
    assert "at scale[0,0]: got 2, want" in str(judged([448], [224], 2))
    assert judged([449, 20], [224, 10], 2, rule="ceil").passed
    assert not judged([448], [224], 2, rule="ceil").passed
    assert "got 20, want 10, for value 1" in str(judged([449, 20], [224, 20], 2, rule="ceil"))


@pytest.mark.parametrize(
    ("peak", "rule", "byte"), [(7, None, 127), (6.5, "ceil", 128), (6, "ceil", 127)]
)
def test_mxfp4s_exponent(peak, rule, byte):
    passing = [
        b
        for b in range(255)
        if judged([peak], [peak / 2.0 ** (b - 127)], b, "mxfp4", rule=rule).passed
    ]
    assert passing == [byte]


def test_a_tiny_group_may_have_any_scale_but_must_decode():
    assert judged([9e-5], [0], 7).passed
    assert not judged([9e-5], [1], 7).passed
    assert not judged([0], [np.nan], 0).passed
    assert not judged([0], [0], np.inf).passed
    assert not judged([1.1e-4], [0], 7).passed


@pytest.mark.slow
def test_a_users_formula_gets_the_marks():
    @operation(x="rows k", w=tensor("n k", "u8"), y="rows n")
    def fp4_linear(x, w):
        return product(x, decoded(lambda codes: fp4.VALUES[codes & 15], w).T, split=["half"])

    one = completed(fp4_linear)
    draft = next(d for d in one.drafts() if d.id.startswith("fp4_linear/bf16/basic"))
    case = build_case(one, draft, 0)
    x, w = case.inputs["x"].astype(F32), fp4.VALUES[case.inputs["w"] & 15].T
    assert case.judge(y=cast(x @ w, BF16))
    in_parts = cast(x[:, ::2] @ w[::2], BF16) + cast(x[:, 1::2] @ w[1::2], BF16)
    assert case.judge(y=in_parts, profile="half")
    assert not case.judge(y=in_parts)


@pytest.mark.parametrize("op", ["gemm", "int4_gemm", "fp4_gemm", "scaled_gemm"])
def test_exact_cases_show_one_unit_in_the_loosest_profile(op):
    one = operations()[op]
    draft = next(
        d for d in one.drafts() if "/exact/" in d.id and "bf16" in d.id and "bias" not in d.id
    )
    strict, *_, loose = (rules[0].bound for rules in build_case(one, draft, 0).rules.values())
    assert np.mean(strict == loose) > 0.9


@pytest.mark.parametrize(("packing", "dtype"), [("gptq", F16), ("awq", BF16)])
def test_a_decode_case_reads_every_code_and_zero(packing, dtype):
    one, name = operations()["int4_gemm"], "f16" if dtype == F16 else "bf16"
    draft = next(
        d for d in one.drafts() if d.id.startswith(f"int4_gemm/{name}/exact/1x256x512-{packing}")
    )
    tiles = {name: tiled.tile for name, tiled in build_case(one, draft, 0).tiles.items()}
    live = int4.codes_of(tiles["qweight"], packing)[tiles["x"][0] != 0]
    assert set(live.ravel()) == set(range(16))
    assert set(int4.zeros_of(tiles["qzeros"], packing).ravel()) == set(range(packing == "gptq", 16))


@pytest.mark.parametrize("op", OPS)
@given(data=st.data(), seed=st.integers(1, 1000))
@settings(max_examples=6)
def test_the_variants_pass_at_any_shape(op, data, seed):
    step = 1 if op in ("gemm", "scaled_gemm", "glu") else 32
    count = 2 if op in ("scaled_quant", "glu") else 3
    sizes = [data.draw(st.integers(1, 40))]
    sizes += [step * data.draw(st.integers(1, 320 // step)) for _ in range(count - 1)]
    one = operations()[op]
    assert_variants_pass(
        op, data.draw(st.sampled_from(list(one.at_shape(one.geometry(*sizes))))), seed
    )


@pytest.mark.parametrize(
    ("op", "spec", "words"),
    [
        ("int4_gemm", "1x100x128", "N cannot be 100"),
        ("int4_gemm", "1x64x100", "K cannot be 100"),
        ("int4_gemm", "1x64x192,group=128", "group 128 does not divide K"),
        ("int4_gemm", "1x64x128,group=128,g_idx=true", "g_idx needs more than one group"),
        ("int4_gemm", "1x64x40,g_idx=true", "no group of 32 to 256 divides K"),
        ("fp4_gemm", "1x8x48,format=mxfp4", "K cannot be 48"),
        ("scaled_gemm", "1x8x131072", "k: 131072 is not in"),
        ("scaled_quant", "1x64,format=nvfp4,group=32", "nvfp4 has groups of 16"),
        ("scaled_quant", "1x64,format=int8,global_scale=true", "only nvfp4 has global_scale"),
        ("scaled_quant", "1x24,global_scale=true", "a group of 16 does not divide K"),
        ("glu", "1x8,kind=gelu,alpha=2", "only silu has an alpha"),
        ("moe", "1x64x64,experts=4,top_k=5", "more than the 4 experts"),
        ("moe", "1x48x64,format=mxfp4", "must divide K and N"),
        ("moe", "1x64x64,format=e4m3,dtype=f32", "x is f16 or bf16"),
    ],
)
def test_a_bad_shape_is_refused_with_its_cause(op, spec, words):
    with pytest.raises(GateError, match=words):
        from_shape.read([op], [spec])


@pytest.mark.parametrize("seed", range(5))
def test_equal_terms_stay_within_f16_just_under_a_power_of_two(seed):
    layer = moe_cases.Moe(7, 63, 63, experts=16, top_k=8, dtype="f16", format="plain", beta=16.0)
    case = build_case(operations()["moe"], moe_cases.draft(layer, "same-sign"), seed)
    assert case.profiles == ["half", "f32", "eager", "fp8", "tf32", "f16_sums"]


@pytest.mark.parametrize(("profile", "admitted"), [("half", [2049]), ("tf32", [2048, 2049, 2050])])
def test_tf32_admits_a_cut_operand_and_no_coarser_one(profile, admitted):
    case = case_from(operations()["gemm"], x=np.full((1, 1), 2049, F32), w=np.ones((1, 1), F32))
    results = 2040, 2048, 2049, 2050, 2064
    assert [
        y for y in results if case.judge(y=np.full((1, 1), y, F32), profile=profile)
    ] == admitted


def test_fp8_tensor_cores_may_cut_more_beside_a_subnormal_code():
    """y is what an H200 gives. It aligns the sum to 416 * 2^-6, not to 416 * 2^-9."""
    a, b = np.array([[-416, 72, -0.203125]]), np.array([[1, 2, -6]]) * 2.0**-9
    scales = {"a_scale": F32.type([[-200285120]]), "b_scale": F32.type([[-1.61528256e-11]])}

    def judged(b, scales):
        codes = {"a": cast(a, E4M3), "b": cast(b, E4M3)}
        case = case_from("scaled_gemm", **codes, **scales, granularity="row", out_dtype="f16")
        return case.judge(y=F16.type([[-0.001713]]))

    assert judged(b, scales)
    assert not judged(8 * b, scales | {"b_scale": scales["b_scale"] / 8})
