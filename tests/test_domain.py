"""`takes=`: a kernel's declared domain."""

import pytest

SOFTMAX = """
@kernelgate.kernel("softmax", {})
def mine(x, y):
    {}
    e = np.exp(x.astype("f8") - x.max(axis=1, keepdims=True))
    y[:] = e / e.sum(axis=1, keepdims=True)
"""


@pytest.fixture
def run(gate, impl, vectors):
    path = vectors("softmax/f32/basic/*x32", "softmax/f32/tails/*x33")
    return lambda declared, body, *flags: gate(
        "run", path, "--impl", impl(SOFTMAX.format(declared, body)), *flags
    )


def test_cases_outside_are_counted_apart_and_pass_strict(run, tmp_path):
    declared = "takes=lambda x: x.shape[1] % 8 == 0, scratch=lambda x: 1 // (x.shape[1] != 33)"
    ran = run(declared, "assert x.shape[1] == 32", "--strict", "--junit", "r.xml")
    assert ran.status == 0, ran.out
    for case in ran.cases:
        is_odd = case["id"].endswith("33")
        assert (case["verdict"], case["outside_domain"]) == ("skip" if is_odd else "pass", is_odd)
    assert f"0 skipped, {ran.verdicts.count('skip')} outside the domain" in ran.out
    assert "<skipped" in (junit := (tmp_path / "r.xml").read_text()) and "<failure" not in junit


def test_a_skip_inside_the_domain_still_fails_strict(run):
    body = "if x.shape[1] == 33: raise kernelgate.Unsupported('odd')"
    assert run("takes=lambda: True", body, "--strict").status == 1


@pytest.mark.parametrize("refusal", ["Unsupported", "OutsideDomain"])
@pytest.mark.parametrize(("first", "words"), [("y[:] = 7; return", "got 7"), ("pass", "declined")])
def test_a_later_refusal_does_not_undo_a_launch(run, refusal, first, words):
    body = f"""if x.shape[1] == 33:
        if x.tobytes() in vars(mine).setdefault("seen", []): raise kernelgate.{refusal}("no")
        mine.seen.append(x.tobytes()); {first}"""
    ran = run("", body)
    assert ran.status == 1 and words in ran.out


def test_the_guards_stay_inside(run):
    ran = run("takes=lambda y: len(y) < 10, batch_invariant=True", "assert len(x) < 10", "--stress")
    assert ran.status == 0 and "-rows: outside the kernel's domain" in ran.out
    assert all("batch-invariance" in c["guards"] for c in ran.cases if c["verdict"] == "pass")


@pytest.mark.parametrize(
    ("takes", "words"), [("lambda x: False", "domain holds no"), ("lambda z: 1", "asks for 'z'")]
)
def test_an_empty_or_misspelt_domain_is_not_green(run, takes, words):
    assert run(f"takes={takes}", "pass", "--strict").refused(words)


def test_the_domain_may_rule_out_an_option_that_the_kernel_does_not_name(gate, impl, vectors):
    mine = impl("""
        def takes(residual):
            if residual is not None:
                raise kernelgate.Unsupported("not fused")
            return True

        @kernelgate.kernel("rmsnorm", takes=takes)
        def mine(x, weight, *, eps):
            return x / np.sqrt((x * x).mean(1, keepdims=True) + np.float32(eps)) * weight
    """)
    path = vectors("rmsnorm/f32/basic/4x32", "rmsnorm/f32/residual/*")
    ran = gate("run", path, "--impl", mine, "--strict")
    assert ran.status == 0 and "domain: not fused" in ran.out, ran.out
