"""Attention and the KV cache: the contracts' small examples, fair bounds, and typed shapes."""

import numpy as np
import pytest
from conftest import cases
from hypothesis import given, settings
from hypothesis import strategies as st

from kernelgate.dtypes import BF16, E4M3, F16, F32, cast
from kernelgate.gen.audit.trials import findings, in_profile, outputs_of
from kernelgate.gen.build import build_case
from kernelgate.gen.define.operation import Draft
from kernelgate.gen.ops.attention import cases as defaults
from kernelgate.gen.ops.attention.reference import attend
from kernelgate.gen.registry import operations

INF, NAN = np.inf, np.nan


def case_of(op, dtype=F16, **given):
    def typed(name, value):
        own = operations()[op].tensors[name].type(dtype, {})
        return value if getattr(value, "dtype", None) == E4M3 else cast(np.array(value), own)

    inputs = {n: typed(n, v) for n, v in given.items() if n in operations()[op].tensors}
    params = {n: v for n, v in given.items() if n not in inputs}
    return build_case(operations()[op], Draft(f"{op}/own", "", lambda _: inputs, params), 0)


def rows(values, heads=1):
    return np.repeat(np.array(values, float).reshape(-1, 1, 1), heads, axis=1)


def ragged(v, q_lens=(1,), kv_lens=None, q=0, k=0, causal=True, **options):
    """One head and one channel."""
    return case_of(
        "attention",
        q=rows([q] * sum(q_lens)),
        k=rows([k] * len(v)),
        v=rows(v),
        q_offsets=np.cumsum([0, *q_lens]),
        kv_offsets=np.cumsum([0, *(kv_lens or [len(v)])]),
        scale=1.0,
        causal=causal,
        **options,
    )


def paged(v_cache, k_cache=None, **options):
    k_cache = 0 * v_cache if k_cache is None else k_cache
    table = {"q_offsets": [0, 1], "kv_lens": [1], "page_table": [[0]]}
    pools = {"k_cache": k_cache[None], "v_cache": v_cache[None]}
    return case_of("paged_attention", q=rows([0]), **pools, **table, scale=1.0, **options)


def passes(case, out, **more):
    out = cast(np.reshape(out, case.outputs["out"].shape), case.outputs["out"].dtype)
    return [bool(case.judge(profile=p, out=out, **more)) for p in case.profiles]


ONE_IN_E4M3 = {"k_scale": [1], "v_scale": [0.5]}
EXAMPLES = {
    "no keys": (lambda: ragged([1, 3, 5], (1, 1, 1), (2, 0, 1)), [2, 0, 5], [2, NAN, 5]),
    "all masked": (lambda: ragged([1, 3], mask=[[-INF, -INF]]), 0, 2),
    "more queries than keys": (lambda: ragged([7], (2,)), [0, 7], [7, 7]),
    "not causal": (lambda: ragged([1, 3], (2,), causal=False), [2, 2], [1, 2]),
    "NaN in the page": (lambda: paged(rows([3, *[NAN] * 15])), 3, NAN),
    "mask after the cap": (lambda: ragged([0, 100], softcap=1.0, mask=[[0, -INF]]), 0, 26.9),
    "window": (lambda: ragged([8, 2, 4], window=2), 3, 14 / 3),
    "v_scale": (lambda: paged(*[cast(rows([2]), E4M3)] * 2, **ONE_IN_E4M3), 1, 2),
    "sink": (lambda: ragged([1], sinks=[0]), 0.5, 1 / 3),
    "far below": (lambda: ragged([1, 3], q=500, k=-490, dtype=F32), 2, NAN),
    "large values": (lambda: ragged([1000] * 256, dtype=BF16), 1000, INF),
    "the last of 40,000": (lambda: ragged([1] * 39999 + [5], window=1), 5, 1),
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_right_result_of_a_small_example_passes_and_the_usual_wrong_one_fails(name):
    make, right, wrong = EXAMPLES[name]
    case = make()
    assert all(passes(case, right))
    assert not any(passes(case, wrong))


def test_heads_read_their_own_groups_kv_head():
    v = np.arange(2.0).reshape(1, 2, 1)
    lengths = {"q_offsets": [0, 1], "kv_offsets": [0, 1]}
    case = case_of("attention", q=rows([0], 48), k=0 * v, v=v, **lengths, scale=1.0, causal=True)
    assert all(passes(case, np.arange(48) // 24))
    assert not any(passes(case, np.arange(48) % 2))


@pytest.mark.parametrize(
    "make",
    [
        lambda: ragged([1], (1, 0), (0, 1)),
        lambda: case_of("merge_attention", parts=[rows([4])] * 2, part_lse=[[[-INF]]] * 2),
    ],
)
def test_the_lse_of_a_row_without_keys_is_an_infinity_of_either_sign(make):
    case = make()
    verdicts = [all(passes(case, 0, lse=np.full((1, 1), lse, F32))) for lse in (-INF, INF, 0, NAN)]
    assert verdicts == [True, True, False, False]


@pytest.mark.parametrize("dtype", [F16, BF16])
def test_equal_channels_of_q_round_alike(dtype):
    k = np.linspace(0, 1, 16)[:, None, None] * np.ones(128)
    lengths = {"q_offsets": [0, 1], "kv_offsets": [0, 16]}
    q = np.ones((1, 1, 128))
    case = case_of("attention", dtype, q=q, k=k, v=k, **lengths, scale=128**-0.5, causal=True)
    for variant in in_profile(operations()["attention"].variants, "flash"):
        assert case.judge(**outputs_of(variant, case, "flash")), variant.name


def test_half_does_not_judge_a_product_that_overflows_its_type():
    assert "half" not in ragged([1, 3], q=500, k=-490).profiles
    assert "half" in ragged([1, 3], q=500, k=-490, dtype=BF16).profiles


def test_kv_append_saturates_takes_either_side_of_a_tie_and_keeps_the_rest():
    old = cast(rows([9, 9, 9, 9])[None], E4M3)
    new = rows([1000, 17, 5])
    case = case_of(
        "kv_append", k=new, v=new, slots=[0, 2, -1], k_cache=old, v_cache=old,
        k_scale=[1], v_scale=[1],
    )  # fmt: skip

    def is_right(values):
        cache = cast(rows(values)[None], E4M3)
        return bool(case.judge(k_cache=cache, v_cache=cache))

    assert is_right([448, 9, 16, 9]) and is_right([448, 9, 18, 9])
    assert not any(map(is_right, [[NAN, 9, 16, 9], [448, 9, 20, 9], [448, 9, 16, 5]]))


# Structure that real activations have, and that errors follow.
VALUES = {
    "normal": lambda k, v: v,
    "offset": lambda k, v: v / 8 + 3,
    "the keys": lambda k, v: k,
    "two halves": lambda k, v: v / 50 + np.sign(np.arange(len(v)) - len(v) / 2)[:, None, None],
}
KEYS = {
    "normal": lambda k: k,
    "nearly equal": lambda k: k[:1] + k / 300,
    "two clusters": lambda k: k[np.arange(len(k)) % 2] + k / 30,
    "an outlying channel": lambda k: k + 20 * (np.arange(k.shape[-1]) == 3),
    "a sink token": lambda k: k * np.where(np.arange(len(k)), 1, 9)[:, None, None],
}


@settings(max_examples=60)
@given(
    st.sampled_from([F16, BF16, F32]),
    st.sampled_from([1, 2, 9, 70, 300, 1100]),
    st.sampled_from([0.01, 1, 4]),
    st.sampled_from([*KEYS]),
    st.sampled_from([*VALUES]),
    st.sampled_from([{}, {"softcap": 5.0}, {"window": 40}, {"sinks": [0, 2, 5, 9]}]),
    st.integers(0, 99),
)
def test_correct_variants_pass_on_inputs_with_structure(
    dtype, n, size, keys, values, options, seed
):
    q, k, v = (np.random.default_rng([seed, m]).normal(size=(rows, heads, 32))
        for m, (rows, heads) in enumerate([(min(n, 3), 4), (n, 2), (n, 2)]))  # fmt: skip
    k = KEYS[keys](k)
    case = case_of(
        "attention", dtype, q=q * size, k=k, v=VALUES[values](k, v), q_offsets=[0, len(q)],
        kv_offsets=[0, n], scale=32**-0.5, causal=True, **options,
    )  # fmt: skip
    for profile in case.profiles:
        for variant in in_profile(operations()["attention"].variants, profile):
            found = findings(case.rules[profile], outputs_of(variant, case, profile))
            assert all(one.passed for one in found), (profile, variant.name, *map(str, found))


@pytest.mark.parametrize(
    "pattern",
    ["attention/bf16/census/1x1x131072-*", "paged_attention/bf16/census/split-decode/*"],
)
def test_any_one_lost_key_of_a_long_row_shows(pattern):

    case = cases(pattern)[0]
    lengths = case.tiles.get("kv_lens") or case.tiles["kv_offsets"]
    for lost in np.random.default_rng(0).integers(lengths.tile.max(), size=2):
        changes = {"seen": lambda value, j, lost=lost: value & (j != lost)}
        out = cast(attend({**case.tiles, **case.params}, changes)["out"], BF16)
        assert not case.rules["flash"][0].judge({"out": out}).passed, lost


@pytest.mark.parametrize("op", ["attention", "paged_attention"])
def test_each_option_meets_each_path_type_and_page(op, monkeypatch):
    monkeypatch.setattr(defaults, "draft", lambda batch, _, name, path="", **__: (batch, path))
    made = [(batch, path) for batch, path in defaults.defaults(op) if path in defaults._PATHS]
    for option in "window", "softcap", "sinks", "mask" if op == "attention" else "e4m3":
        own = [(batch, path) for batch, path in made if getattr(batch, option)]
        assert len({(path, batch.dtype) for batch, path in own}) == 3 * len(defaults._PATHS)
        assert (
            len({(path, batch.page) for batch, path in own}) == (1 if op == "attention" else 4) * 9
        )
        assert {batch.dim for batch, _ in own} == {64, 80, 96, 128, 192, 256, 576}
        assert {batch.heads // batch.kv_heads for batch, _ in own} == {1, 4, 5, 7, 8, 16, 24}


def test_a_tiled_case_is_right_for_its_whole_tensors():
    """The reference works on tiles, with counts of equal keys. PyTorch knows nothing of those."""
    torch = pytest.importorskip("torch")
    (case,) = cases("attention/bf16/model/1x512x512-*")
    q, k, v = (torch.tensor(case.inputs[name].astype(float)).transpose(0, 1) for name in "qkv")
    out = torch.nn.functional.scaled_dot_product_attention(
        q, k, v, is_causal=True, scale=case.params["scale"], enable_gqa=True
    )
    case.check(profile="f32", out=cast(out.transpose(0, 1).numpy(), BF16))


def test_a_shape_gives_cases_for_each_of_the_five(gate):
    shapes = "3x2x70,heads=2,dtype=f16", "3x2x4x8,dtype=f16"
    shapes += ("5x2x16,op=kv_append,cache=e4m3,dtype=bf16",)
    assert gate("gen", "attention", *(f"--shape={spec}" for spec in shapes)).status == 0
    ran = gate("run", "vectors", "--impl", "cpu", "--strict")
    assert ran.status == 0, ran.out
    assert len({case["id"].split("/")[0] for case in ran.cases}) == 5


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ("1x1x64,heads=6,kv_heads=4", "4 KV heads do not divide 6 heads"),
        ("1x1x65,page=16,entries=4", "a length of 65 is past a page table of 4 entries of 16"),
        ("1x9x4,op=mla", "4 keys cannot count the tokens of 9 queries"),
        ("1x1x4,op=mla,head_dim=64,value_dim=128", "value_dim 128 is past head_dim 64"),
        ("1x4x4,causal=false,window=2", "a window comes only with causal"),
        ("2x4x4,mask=true", "one sequence"),
        ("4096x1x131072,kv_heads=8", "past 16,777,216"),
        ("40x2x64,op=kv_append,pages=2", "40 tokens are past the 32 slots"),
    ],
)
def test_a_bad_shape_is_refused_with_its_cause(gate, tmp_path, spec, cause):
    assert gate("gen", "attention", "--shape", spec).refused(cause)
    assert not (tmp_path / "vectors").exists()


@pytest.mark.parametrize(
    ("result", "words"),
    [
        ("{'out': q[..., :1], 'LSE': 0}", "returned LSE, which is no output; did you mean lse?"),
        ("{'out': q[..., :1], 'softmax_lse': 0}", "did you mean lse?"),
        ("q, q", "must return a dict with out"),
    ],
)
def test_an_output_that_would_be_dropped_fails(gate, vectors, impl, result, words):
    names = "q, cache, q_offsets, kv_lens, page_table, scale, value_dim"
    kernel = impl(f"@kernelgate.kernel('mla')\ndef mla({names}):\n    return {result}")
    ran = gate("run", vectors("mla/f32/basic/decode/*"), "--impl", kernel)
    assert ran.status == 1 and words in ran.out, ran.out + ran.err
