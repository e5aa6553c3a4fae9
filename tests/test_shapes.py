"""`gate gen FAMILY --shape`, and which files a source may replace."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sources import assert_no_variant_fails

import kernelgate
from kernelgate import GateError
from kernelgate.gen.build import generate
from kernelgate.gen.sources import from_shape
from kernelgate.reader import VectorFile

YARN = '{"type": "yarn", "factor": 4, "original_max_position_embeddings": 512}'
STEEP = '{"type": "llama3", "factor": 8, "low_freq_factor": 3.999, "high_freq_factor": 4}'
SPECS = [
    ("rmsnorm", "7x769,eps=1.5625e-7,weight_offset=1", "x", (7, 769)),
    ("softmax", "9x77,dtype=BF16,scale=0.135", "x", (9, 77)),
    ("router", "40x24,k=5,scoring=sigmoid,bias=true,groups=3,top_groups=2", "logits", (40, 24)),
    ("rope", f"5x40x7x24,kv_heads=1,dtype=f32,theta=1e6,scaling={YARN}", "q", (5, 40, 7, 24)),
    ("matvec", "4099x768,n=5,qtype=Q4_K", "w", (4099, 432)),
    ("quant", "9x96,qtype=q8_0", "x", (9, 96)),
    ("act", "5x384x1152,bits=4,codebook=mul1", "x", (5, 384)),
]


@pytest.mark.parametrize(("family", "spec", "name", "shape"), SPECS)
def test_every_case_has_the_shape_and_passes(gate, tmp_path, family, spec, name, shape):
    generate([family], tmp_path, 0, from_shape.read([family], [spec]))
    cases = [case for case in kernelgate.load(tmp_path / f"{family}.h5") if name in case.tiles]
    assert len(cases) > 8
    assert {case.tiles[name].shape for case in cases} == {shape}
    ran = gate("run", f"{family}.h5", "--impl", "cpu", "--strict")
    assert ran.status == 0, ran.out + ran.err


@pytest.mark.parametrize(("family", "spec"), [spec[:2] for spec in SPECS])
def test_a_geometry_spells_itself(family, spec):
    source = from_shape.read([family], [spec])
    spelled = source.origin["shape"].split("; ")[0]
    again = from_shape.read([family], [spelled])
    assert again.origin["shape"].split("; ")[0] == spelled
    assert {draft.id for draft in again.drafts} <= {draft.id for draft in source.drafts}


def specs(family, template, *strategies):
    return st.tuples(*strategies).map(lambda values: (family, template.format(*values)))


rows, width = st.integers(1, 40), st.integers(1, 300)
dtypes = st.sampled_from(["f32", "f16", "bf16"])


@settings(max_examples=15)
@given(
    specs("rmsnorm", "{}x{},dtype={},eps=1e-{}", rows, width, dtypes, st.integers(0, 30))
    | specs("softmax", "{}x{},dtype={},scale={}", rows, width, dtypes, st.floats(0.004, 256))
    | specs("router", "{}x{},k=1,bias={},dtype=f32", rows, width, st.booleans())
    | specs("rope", "1x{}x3x{}0,dtype={},theta=1e{}", rows, rows, dtypes, st.integers(1, 12))
    | specs("matvec", "{}x{},n={},qtype=f32", rows, width, rows)
)
def test_no_right_kernel_fails_at_any_shape(request_):
    family, spec = request_
    assert_no_variant_fails(from_shape.read([family], [spec]))


def test_a_narrow_head_allows_for_its_exponents_at_late_positions():
    assert_no_variant_fails(from_shape.read(["rope"], ["1x11x2x6,dtype=f32,theta=1e9"]))


@pytest.mark.parametrize(
    "keys",
    [
        '"original_max_position_embeddings": 1, "truncate": false',  # its ramp ends before pair 0
        '"beta_fast": 1, "beta_slow": 32',  # ... runs backwards
        '"beta_fast": 1.01, "truncate": false',  # ... is narrower than a pair
    ],
)
def test_yarn_with_an_odd_ramp_fails_no_right_kernel(gate, tmp_path, keys):
    spec = f'2x12x1x128,dtype=f32,theta=1e12,scaling={{"type": "yarn", "factor": 4, {keys}}}'
    source = from_shape.read(["rope"], [spec])
    assert_no_variant_fails(source)
    generate(["rope"], tmp_path, 0, source)
    assert gate("run", "rope.h5", "--impl", "cpu").status == 0


def test_the_hazards_find_a_quiet_mistake_at_the_shape(gate, impl):
    assert gate("gen", "rmsnorm", "--shape", "6x4096,dtype=bf16,eps=1e-6", "-o", ".").status == 0
    eps_outside = impl("""
        @kernelgate.kernel("rmsnorm")
        def rmsnorm(x, weight, *, eps):
            h = x.astype(np.float32)
            rms = np.sqrt((h * h).mean(axis=1, keepdims=True))
            return (h / (rms + eps) * weight).astype(x.dtype)
    """)
    verdicts = {c["id"]: c["verdict"] for c in gate("run", ".", "--impl", eps_outside).cases}
    assert verdicts["rmsnorm/bf16/model/6x4096/shape1"] == "pass"
    assert verdicts["rmsnorm/bf16/tiny/6x4096/shape1"] == "fail"


@pytest.mark.parametrize(
    ("family", "spec", "cause"),
    [
        ("rmsnorm", "4096", "2 sizes; rmsnorm takes ROWSxN"),
        ("rmsnorm", "0x8", "rows: 0 is not in the range"),
        ("rmsnorm", "4x8.5", "n: '8.5' is not a valid integer"),
        ("rmsnorm", "4x8,eps=nan", "eps: it is not finite"),
        ("rmsnorm", "4x8,epsilon=1", "no key 'epsilon'"),
        ("rmsnorm", "4x8,n=9", "n is among its sizes"),
        ("rmsnorm", "2000000000x8", "past the limit"),
        ("router", "4x8", "it lacks k"),
        ("router", "4x8,k=5,groups=2", "more than the 4 experts"),
        ("router", "4x8,k=1,groups=3", "do not divide"),
        ("rope", "1x1x1x7", "must be even"),
        ("rope", "1x1x1x8,scaling=yarn", "scaling: "),
        ("rope", '1x1x1x8,scaling={"type": "yarn"}', "yarn scaling lacks factor"),
        ("rope", '1x1x1x8,scaling={"type": "linear", "factr": 2}', "no key factr"),
        ("rope", '1x1x1x8,scaling={"factor": 8}', "scaling lacks rope_type"),
        ("rope", f"1x3x1x128,dtype=f16,context=1048576,scaling={STEEP}", "no finite bound"),
        ("matvec", "4x100,qtype=q4_K", "no multiple of a block of 256"),
        ("act", "1x128x200", "multiples of 128"),
    ],
)
def test_a_bad_shape_is_named(tmp_path, family, spec, cause):
    with pytest.raises(GateError, match=cause):
        generate([family], tmp_path, 0, from_shape.read([family], [spec]))
    assert not list(tmp_path.iterdir())


def test_a_shape_needs_one_family_and_no_model(gate):
    assert gate("gen", "--shape", "4x8").refused("one family")
    assert gate("gen", "quant", "--shape", "4x8", "--gguf", "a.gguf").refused("only one of")


def test_the_default_cases_are_never_replaced(tmp_path, vectors):
    default = vectors("rmsnorm/*/basic/*").read_bytes()
    (tmp_path / "rmsnorm.h5").write_bytes(default)
    with pytest.raises(GateError, match="holds the default cases"):
        generate([], tmp_path, 0, from_shape.read(["rmsnorm"], ["4x8"]))
    assert (tmp_path / "rmsnorm.h5").read_bytes() == default


def test_other_replacements_are_announced_and_origins_recorded(tmp_path, capsys):
    for shapes in ["4x8"], ["4x9", "4x9,eps=1e-6"]:
        generate([], tmp_path, 3, from_shape.read(["rmsnorm"], shapes))
    assert capsys.readouterr().out.count("it replaces vectors of shape 4x8,") == 1
    with VectorFile(tmp_path / "rmsnorm.h5") as file:
        assert file.manifest["origin"] == {
            "seed": 3,
            "shape": "4x9,eps=1e-05,weight_offset=0.0; 4x9,eps=1e-06,weight_offset=0.0",
        }
