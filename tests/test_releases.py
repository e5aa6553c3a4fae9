"""What keeps a golden file's meaning: the frozen format-1 file, the lock, `gate diff`, dist/."""

import csv
import hashlib
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from difflib import unified_diff
from pathlib import Path
from typing import get_args

import numpy as np
import pytest
from conftest import cases
from stateful import wanted

import kernelgate
from kernelgate.diff import diff
from kernelgate.dtypes import bits_of
from kernelgate.gen.lock import lock_lines
from kernelgate.roles import RoleKind
from kernelgate.tiled import Tiled
from kernelgate.writer import write_vectors

ROOT = Path(__file__).parent.parent
# Written by kernelgate 0.1.0. Never write these again: a new format gets a new folder.
FORMAT_1 = ROOT / "tests/data/format1"
FROZEN = FORMAT_1 / "vectors.h5"
# Other vector units and BLAS kernels, as on an older x86 machine.
OLDER_CPU = {"NPY_DISABLE_CPU_FEATURES": "X86_V3 X86_V4 AVX512_ICL", "OPENBLAS_CORETYPE": "Nehalem"}


def test_the_format_1_file_is_frozen_and_has_every_kind_of_rule():
    assert hashlib.sha256(FROZEN.read_bytes()).hexdigest()[:16] == "26c3cb83ed03a981"
    profiles = [rules for case in kernelgate.load(FROZEN) for rules in case.rules.values()]
    kinds = {rule.kind for rules in profiles for rule in rules}
    assert kinds == {"exact", "bounded", "top_k", "packed"}


def test_the_format_1_file_judges_as_it_always_did():
    frozen = {case.id: case for case in kernelgate.load(FROZEN)}
    rows = list(
        csv.DictReader((FORMAT_1 / "verdicts.tsv").read_text().splitlines(), delimiter="\t")
    )
    with np.load(FORMAT_1 / "outputs.npz") as bits:
        for number, row in enumerate(rows):
            case = frozen[row["case"]]
            outputs = {
                name: Tiled(bits[f"{number}.{name}"].view(layout.dtype), layout.shape).whole()
                for name, layout in case.outputs.items()
            }
            judgement = case.judge(profile=row["profile"], **outputs)
            assert bool(judgement) == (row["verdict"] == "pass"), row
            assert judgement.used == pytest.approx(float(row["used"]), rel=1e-5), row
    both = {(case_id, verdict) for case_id in frozen for verdict in ("pass", "fail")}
    assert {(row["case"], row["verdict"]) for row in rows} == both


def test_the_format_2_file_is_frozen_and_judges_as_it_always_did():
    path = ROOT / "tests/data/format2/vectors.h5"
    assert hashlib.sha256(path.read_bytes()).hexdigest()[:16] == "7b963c25ed326cd2"
    frozen = list(kernelgate.load(path))
    assert {role.kind for case in frozen for role in case.roles.values()} == set(get_args(RoleKind))
    assert {"far-pool", "many-rows"} <= set(frozen[0].marks)
    for case in frozen:
        assert case.judge(**wanted(case))
        for name in (name for name, layout in case.outputs.items() if layout.nbytes):
            bits_of((wrong := wanted(case))[name]).flat[0] ^= 1
            assert not case.judge(**wrong), (case.id, name)


def test_the_lock_is_current():
    locked = (ROOT / "vectors/cases.lock").read_text().splitlines()
    changes = "\n".join(unified_diff(locked, list(lock_lines()), "locked", "now", n=0, lineterm=""))
    assert not changes, f"cases or inputs have changed; if you meant it, run `make lock`\n{changes}"


@pytest.fixture
def compare(tmp_path, capsys):
    """Diff the frozen file against a copy in which an operation's first case is edited."""

    def run(op, edit):
        edited = list(kernelgate.load(FROZEN))
        place = [case.op for case in edited].index(op)
        edited[place] = edit(edited[place])
        write_vectors(tmp_path / "new.h5", edited[::-1], {"seed": 0})
        status = diff(FROZEN, tmp_path / "new.h5")
        return status, capsys.readouterr().out

    return run


def in_rules(name, change):
    def edit(case):
        rules = {
            profile: [
                replace(rule, **{name: change(getattr(rule, name))}) if name in vars(rule) else rule
                for rule in rules
            ]
            for profile, rules in case.rules.items()
        }
        return replace(case, rules=rules)

    return edit


def last_bit(values):
    return np.nextafter(values, 2 * values)


def one_element(change):
    def edit(values):
        values = values.copy()
        values.flat[1] = change(values.flat[1])
        return values

    return edit


def with_options(**more):
    def edit(case):
        options = {**case.signature.options, **more}
        return replace(case, signature=replace(case.signature, options=options))

    return edit


def with_nouns(roles, noun):
    return {name: replace(role, axes=(noun,) * len(role.axes)) for name, role in roles.items()}


def other_x(case):
    x = case.tiles["x"]
    return replace(case, tiles={**case.tiles, "x": replace(x, tile=-x.tile)})


@pytest.mark.parametrize(
    ("op", "edit"),
    [
        ("act", lambda case: replace(case, hazard="in other words")),
        ("act", with_options(a_new_one=None)),
        ("act", lambda case: replace(case, roles=with_nouns(case.roles, "token"))),
        ("act", in_rules("want", last_bit)),
        ("act", in_rules("bound", last_bit)),
        ("softmax", in_rules("want", last_bit)),
        ("softmax", in_rules("gain_limit", last_bit)),
        ("router", in_rules("score", last_bit)),
        ("router", in_rules("key", last_bit)),
    ],
)
def test_last_bits_words_and_order_mean_nothing(compare, op, edit):
    assert compare(op, edit) == (0, "0 added, 0 removed, 0 changed, 12 the same\n")


@pytest.mark.parametrize(
    ("op", "edit", "what"),
    [
        ("act", other_x, "inputs: x"),
        ("act", with_options(codebook="mul1"), "defaults: codebook"),
        ("act", lambda case: replace(case, params={"bits": 3}), "parameters: bits"),
        (
            "act",
            lambda case: replace(
                case, roles={n: replace(r, batch=None) for n, r in case.roles.items()}
            ),
            "batch axes: x, y",
        ),
        ("act", lambda case: replace(case, rules={"f16": case.rules["f16"]}), "rules: e4m3"),
        (
            "act",
            lambda case: replace(case, signature=replace(case.signature, revision=9)),
            "operation: revision",
        ),
        ("softmax", in_rules("want", one_element(lambda v: v * (1 + 1e-7))), "expected values"),
        ("softmax", in_rules("want", one_element(lambda v: np.nan)), "expected values"),
        ("cast_e4m3", in_rules("want", np.flip), "expected values"),
        ("router", in_rules("group_outranks", np.logical_not), "expected values"),
        ("router", in_rules("key", one_element(lambda v: v + 1e-4)), "expected values"),
        (
            "act",
            in_rules("bound", one_element(lambda v: v * 1.001)),
            "bounds: y (e4m3) [bound largest x1.001, median x1], y (f16) [bound largest x1.001,",
        ),
        ("act", in_rules("bound", one_element(lambda v: np.inf)), "bounds"),
        (
            "act",
            in_rules("gain_limit", lambda limit: limit * 0.99),
            "bounds: y (e4m3) [gain_limit x0.99]",
        ),
        ("act", in_rules("specified", lambda _: np.zeros((1, 128), bool)), "bounds"),
        ("quantize", in_rules("overall_limit", lambda limit: limit * 1.01), "bounds"),
    ],
)
def test_diff_says_what_moved(compare, op, edit, what):
    status, out = compare(op, edit)
    line, _ = out.splitlines()
    assert status == 1
    assert line.startswith(f"changed {op}/") and f"   {what}" in line and ";" not in line


def test_diff_lists_added_and_removed_cases_across_folders(gate, tmp_path):
    first, second, third = list(kernelgate.load(FROZEN))[:3]
    write_vectors(tmp_path / "old/a.h5", [first, second], {"seed": 0})
    write_vectors(tmp_path / "new/b.h5", [second, third], {"seed": 0})
    ran = gate("diff", "old", "new")
    assert ran.status == 1
    assert ran.out.splitlines() == [
        f"removed {first.id}",
        f"added   {third.id}",
        "1 added, 1 removed, 0 changed, 1 the same",
    ]
    shutil.copy(tmp_path / "old/a.h5", tmp_path / "new")
    assert gate("diff", "old", "new").refused(second.id, "is also in")
    assert gate("diff", "old", "missing.h5").refused("missing.h5")


def test_another_seed_is_another_meaning(vectors, tmp_path):
    write_vectors(tmp_path / "one.h5", cases("softmax/f32/low/*", seed=1), {"seed": 1})
    assert diff(vectors("softmax/f32/low/*"), tmp_path / "one.h5") == 1


@pytest.mark.slow
def test_every_family_repeats_here_and_means_the_same_on_an_older_cpu(gate, tmp_path):
    for folder, changes in ("here", {}), ("again", {}), ("there", OLDER_CPU):
        assert gate("gen", "-o", folder, env=os.environ | changes).status == 0
    for path in (tmp_path / "here").iterdir():
        assert path.read_bytes() == (tmp_path / "again" / path.name).read_bytes()
    ran = gate("diff", "here", "there")
    assert ran.status == 0, ran.out


@pytest.mark.slow
def test_dist_alone_is_enough_to_gate_a_kernel(tmp_path):
    subprocess.run(["make", "release", f"PYTHON={sys.executable}"], cwd=ROOT, check=True)
    shutil.copytree(ROOT / "dist", tmp_path, dirs_exist_ok=True)
    (tmp_path / "mine.py").write_text(
        "import kernelgate\n\n@kernelgate.kernel('softmax')\ndef softmax(x):\n    return x\n"
    )
    script = f"""
        sha256sum -c SHA256SUMS
        '{sys.executable}' -m venv env
        env/bin/pip install kernelgate-*.whl
        env/bin/gate run router.h5 --impl cpu --html report.html
    """
    subprocess.run(["sh", "-ec", script], cwd=tmp_path, check=True)
    wrong = subprocess.run(["env/bin/gate", "run", ".", "--impl", "mine.py", "-x"], cwd=tmp_path)
    assert wrong.returncode == 1
