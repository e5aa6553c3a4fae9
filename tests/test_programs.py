"""`gate run -- PROGRAM`: the protocol, the header, and programs that misbehave."""

import ctypes
import os
import shlex
import shutil
import subprocess
import sys
import textwrap

import ml_dtypes
import numpy as np
import pytest
from conftest import cases
from hypothesis import example, given
from hypothesis import strategies as st
from programs import CC, EXAMPLES, c_example, compiled
from test_vector_file import edit_manifest

from kernelgate import GateError
from kernelgate.run.commands import parse_run
from kernelgate.run.job import job_for
from kernelgate.run.options import Options
from kernelgate.run.pool import worker
from kernelgate.run.programs.program import Program
from kernelgate.run.protocol import Load

# Written from docs/programs.md alone.
SOFTMAX = """
import math, os, struct, sys, time
def say(text):
    print("kernelgate:", text, flush=True)
say("op softmax")
say("ready 1")
for launch, line in enumerate(sys.stdin):
    folder = line.rstrip("\\n")
    manifest = [line.split() for line in open(f"{folder}/case.txt")]
    rows, n = next(map(int, words[3:]) for words in manifest if words[:2] == ["input", "x"])
    x = struct.unpack(f"<{rows * n}f", open(f"{folder}/x.bin", "rb").read())
    terms = [[math.exp(v) for v in x[row * n : row * n + n]] for row in range(rows)]
    y = b"".join(struct.pack(f"<{n}f", *(v / sum(row) for v in row)) for row in terms)
    STATEMENT
    open(f"{folder}/y.bin", "wb").write(y)
    say("done")
"""


@pytest.fixture(scope="module")
def one(vectors, tmp_path_factory):
    """Without marks, so that it is launched just twice, and only at its own size."""
    path = shutil.copy(vectors("softmax/f32/basic/1x32"), tmp_path_factory.mktemp("one") / "one.h5")
    edit_manifest(path, lambda manifest: manifest["cases"][0].update(marks=[]))
    return path


@pytest.fixture
def small(vectors):
    return vectors("rmsnorm/*/basic/*", "rmsnorm/f32/offset/5x33", "rmsnorm/f32/residual/5x33")


@pytest.fixture
def program(tmp_path):
    def write(statement="pass", text=SOFTMAX):
        (path := tmp_path / "program.py").write_text(text.replace("STATEMENT", statement))
        return ["--", sys.executable, "-I", "-S", path]

    return write


def test_one_process_serves_every_launch_and_sees_only_inputs(gate, one, program, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    words = program("print(os.getpid(), *sorted(os.listdir(folder)), manifest[-1][1])")
    ran = gate("run", one, *words, env=os.environ | {"TMPDIR": str(scratch)})
    first, second = (line.split() for line in ran.err.splitlines())
    assert ran.status == 0
    assert first[1:] == ["case.txt", "x.bin", "255"]
    assert second == [*first[:-1], "123"]
    assert set(ran.cases[0]["guards"]) == {"deadline", "output-poison", "repeat"}
    assert not list(scratch.iterdir())


def told(command, case_id, folder):
    """All that the gate says of one case. With no worker, which is quicker, but has no deadline."""
    (case,) = cases(case_id)
    program = Program(Load("it", program=list(map(str, command)), folder=folder))
    outcome = program.run(job_for(case), lambda stage: None)
    program.finish()
    judgements = [case.judge_tiled(outputs, "f32") for outputs in outcome.outputs]
    assert outcome.verdict or not all(judgements)
    return " ".join(outcome.lines)


@pytest.mark.parametrize(
    ("statement", "words"),
    [
        ("say('done'); continue", "y.bin was not written"),
        ("if launch: say('done'); continue", "y.bin was not written on the second launch"),
        ("y += bytes(4)", "y.bin has 132 bytes"),
        ("y = y[:64] + bytes([int(manifest[-1][1])]) * 64", "16 elements of y were never written"),
        ("y = bytes([y[0] ^ launch]) + y[1:]", "the same inputs gave other bits"),
        ("say('finished')", "said 'finished', want done"),
        ("say('abort no memory')", "the program gave up: no memory"),
        ("print('x' * (1 << 20))", "flooded its standard output"),
    ],
)
def test_a_wrong_answer_is_explained(program, tmp_path, statement, words):
    assert words in told(program(statement)[1:], "softmax/f32/basic/1x32", tmp_path)


@pytest.mark.parametrize(
    ("statement", "verdict", "words"),
    [
        ("sys.exit(0)", "crash", "the program exited with status 0"),
        ("y = y[:64]", "fail", "y.bin has 64 bytes, want 128 for f32 [1, 32]"),
        ("launch and os.abort()", "crash", "the program was killed: Abort"),
        ("time.sleep(60)", "timeout", "no answer within 1 s"),
        ("while True: print('x' * 99)", "crash", "flooded its standard output"),
        ("os.close(1); time.sleep(60)", "crash", "closed its standard output"),
    ],
)
def test_a_program_that_misbehaves_never_passes(gate, one, program, statement, verdict, words):
    ran = gate("run", one, "--timeout", 1 if verdict == "timeout" else 20, *program(statement))
    assert (ran.status, ran.verdicts) == (1, [verdict])
    assert words in ran.out
    assert len(ran.err) < 20_000


@pytest.mark.parametrize(
    ("ending", "verdict", "words"),
    [
        ("sys.exit(23)", "crash", "the program exited with status 23"),
        ("os.close(1); time.sleep(2.5); sys.exit(1)", "crash", "exited with status 1"),
        ("say('fail a leak')", "crash", "the program said fail a leak"),
    ],
)
def test_a_bad_end_after_the_last_case_fails(gate, one, program, tmp_path, ending, verdict, words):
    ran = gate("run", one, "--junit", "r.xml", *program(text=SOFTMAX + ending))
    assert (ran.status, ran.verdicts) == (1, ["pass", verdict])
    assert words in ran.out.partition("after the last case")[2]
    assert words in (tmp_path / "r.xml").read_text()
    assert gate("report", (tmp_path / "results.json").rename(tmp_path / "r.json")).status == 1


def test_a_program_that_never_exits_times_out(program, monkeypatch):
    monkeypatch.setattr(worker, "_LEAST_EXIT_SECONDS", 0)
    words = list(map(str, program(text=SOFTMAX + "time.sleep(600)")[1:]))
    with worker.Worker(Options([], "it", program=words, timeout=0.3)) as runner:
        runner.load()
        assert runner.finish().fault.verdict == "timeout"


def test_a_child_that_outlives_the_program_is_no_fault(gate, one, program):
    assert gate("run", one, *program(text=SOFTMAX + "os.fork() or time.sleep(600)")).status == 0


TWO_KERNELS = """
#include "kernelgate.h"
#include <math.h>
static const char *zeros(const kg_case *c) {
  memset(kg_get(c, "y")->data, 0, kg_get(c, "y")->bytes);
  return NULL;
}
static const char *right(const kg_case *c) {
  double sum = 0;
  for (int i = 0; i < 32; i++) sum += exp(kg_load(kg_get(c, "x"), i));
  for (int i = 0; i < 32; i++) kg_store(kg_get(c, "y"), i, exp(kg_load(kg_get(c, "x"), i)) / sum);
  return NULL;
}
int main(void) {
  const kg_kernel all[] = {{"softmax", zeros, ""}, {"rmsnorm", zeros, ""}, {"softmax", right, ""}};
  return kg_serve(all, 3);
}
"""


def test_each_of_two_kernels_for_one_operation_is_judged(gate, one, tmp_path):
    (source := tmp_path / "two.c").write_text(TWO_KERNELS)
    ran = gate("run", one, "--", two := compiled(source))
    assert [(c["kernel"], c["verdict"]) for c in ran.cases] == [
        ("two#1", "fail"),
        ("two#2", "pass"),
    ]

    assert gate("export", one, "-o", "cases").status == 0
    listed = (tmp_path / "cases" / "cases.txt").read_bytes()
    for chosen, status, checked in ("", 1, 1), ("1", 0, 1), ("2", 0, 0):
        done = subprocess.run(two, input=listed, cwd=tmp_path / "cases", env={"KG_KERNEL": chosen})
        assert (done.returncode, gate("check", one, "cases").status) == (status, checked)


def test_the_case_after_a_crash_gets_a_new_process(gate, vectors, program):
    path = vectors("softmax/f32/tails/*x3[13]")
    ran = gate("run", path, *program("n == 31 and os.abort()"))
    assert ran.verdicts == ["crash", "pass"]
    rerun = shlex.split(ran.out.partition("rerun: ")[2].splitlines()[0])
    assert gate(*rerun[1:]).verdicts == ["crash"]


def test_promises_are_tested_and_admit_what_they_say(gate, one, program):
    by_batch = program("y = bytes([y[0] ^ (rows == 7)]) + y[1:]")
    ran = gate("run", one, "--promise", "batch-invariant", *by_batch)
    assert ran.status == 1
    assert "not batch-invariant" in ran.out
    assert "in a batch of 7" in ran.out
    by_launch = program("y = bytes([y[0] ^ launch]) + y[1:]")
    ran = gate("run", one, "--promise", "nondeterministic", "--profile", "half", *by_launch)
    assert (ran.status, ran.cases[0]["profile"]) == (0, "half")


@pytest.mark.parametrize(
    ("command", "words"),
    [
        (["true"], "before it said 'ready', the program exited with status 0"),
        (["./missing"], "cannot start it: No such file"),
        (["echo", "kernelgate: ready 1"], "no kernels"),
        (
            ["printf", r"kernelgate: %s\n", "op a", "op a", "ready 1"],
            "2 kernels for a cannot be told",
        ),
        (["echo", "kernelgate: ready 2"], "said 'ready 2', want .* ready 1"),
    ],
)
def test_a_program_that_never_gets_ready_is_refused(tmp_path, command, words):
    with pytest.raises(GateError, match=words):
        Program(Load("it", program=command, folder=tmp_path))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--", "must follow --"),
        ("--impl cpu -- true", "not for a program"),
        ("--impl cpu --promise batch_invariant", "decorator"),
        ("--promise strided -- true", "batch_invariant or nondeterministic"),
        ("--device gpu", "neither a GPU's number nor cpu"),
    ],
)
def test_options_that_do_not_fit_are_refused(arguments, words):
    with pytest.raises(GateError, match=words):
        parse_run(["some.h5", *arguments.split()])


@pytest.mark.parametrize(
    ("offer", "profile", "words"),
    [
        ("sofmax", "f32", ["'sofmax'", "softmax"]),
        ("softmax sale", "f32", ["'sale'", "scale"]),
        ("softmax", "softmax=q8", ["softmax has f32, half"]),
    ],
)
def test_a_misspelt_name_gets_the_right_ones(gate, one, offer, profile, words):
    greeting = "printf", r"kernelgate: %s\n", f"op {offer}", "ready 1"
    assert gate("run", one, "--profile", profile, "--", *greeting).refused(*words)


WORDS = st.sampled_from([b"kernelgate: ", b"op ", b"ready", b" 1", b"device ", b"\n", b"abort"])


@given(st.lists(WORDS | st.binary(max_size=8), max_size=20))
@example([b"ready 1\n"])
def test_any_greeting_is_understood_or_refused(tmp_path_factory, pieces):
    folder = tmp_path_factory.getbasetemp()
    (folder / "greeting").write_bytes(b"kernelgate: op a\nkernelgate: " + b"".join(pieces))
    try:
        program = Program(Load("it", program=["cat", str(folder / "greeting")], folder=folder))
    except GateError:
        assert pieces != [b"ready 1\n"]
        return
    program.finish()
    assert program.load().kernels[0].op == "a"


def test_the_installed_command_writes_the_header(gate, small, tmp_path):
    assert gate("header", "-o", "kernelgate.h").status == 0
    assert gate("header").out == (tmp_path / "kernelgate.h").read_text()
    build = ["cc", "-std=c99", "-Wall", "-Werror", "-I.", EXAMPLES / "rmsnorm.c", "-lm"]
    subprocess.run(build, cwd=tmp_path, check=True)
    ran = gate("run", small, "--", "./a.out")
    assert (ran.status, ran.verdicts) == (0, ["pass"] * 4 + ["skip"])
    assert "the kernel takes no residual" in ran.out


@pytest.mark.parametrize(
    ("right", "wrong", "words"),
    [
        ("row < rows", "row + 1 < rows", "32 elements of y were never written"),
        ("return NULL", "kg_store(y, rows * n, 0); return NULL", "wrote past the end of y"),
        ("return NULL", "((char *)y->data)[-1] = 0; return NULL", "wrote before the start of y"),
        ("return NULL", "kg_store(x, 5, 0); return NULL", "modified its input x"),
        ('"weight")', '"w")', "no tensor is called 'w'; the case has x weight y"),
    ],
)
def test_the_header_guards_memory_and_names(tmp_path, right, wrong, words):
    assert words in told([c_example(tmp_path, right, wrong)], "rmsnorm/f32/basic/4x32", tmp_path)


@pytest.mark.parametrize(("label", "dtype"), [("f16", np.float16), ("bf16", ml_dtypes.bfloat16)])
def test_the_header_converts_as_numpy_does(tmp_path, label, dtype):
    (source := tmp_path / "convert.c").write_text(
        textwrap.dedent(f"""
        #include "kernelgate.h"
        void convert(void *narrow, float *wide, size_t count, int store) {{
          kg_tensor t = {{.dtype = "{label}", .data = narrow}};
          for (size_t i = 0; i < count; i++)
            if (store) kg_store(&t, i, wide[i]); else wide[i] = kg_load(&t, i);
        }}""")
    )
    convert = ctypes.CDLL(str(compiled(source, "-shared", "-fPIC"))).convert
    convert.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    every, loaded = np.arange(1 << 16, dtype="u2").view(dtype), np.empty(1 << 16, "f4")
    convert(every.ctypes.data, loaded.ctypes.data, len(every), 0)
    # Every tie of both types is a multiple of 2^12 in its bits: try each, and its neighbours.
    ties = np.arange(1 << 20, dtype="u4") << 12
    wide = np.concatenate([ties - 1, ties, ties + 1]).view("f4")
    stored = np.empty(len(wide), dtype)
    convert(stored.ctypes.data, wide.ctypes.data, len(wide), 1)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(loaded, every.astype("f4"))
        np.testing.assert_array_equal(stored.astype("f4"), wide.astype(dtype).astype("f4"))


@pytest.fixture(scope="module")
def sanitized(tmp_path_factory):
    """The header's reader, with a kernel that touches every byte that it is promised."""
    (source := tmp_path_factory.mktemp("sanitized") / "reader.c").write_text(
        textwrap.dedent("""
        #include "kernelgate.h"
        static const char *run(const kg_case *c) {
          memset(kg_get(c, "y")->data, (int)kg_number(c, "k"), kg_get(c, "y")->bytes);
          return NULL;
        }
        int main(void) { kg_kernel kernel = {"a", run, NULL}; return kg_serve(&kernel, 1); }
        """)
    )
    return compiled(source, "-fsanitize=address,undefined", "-fno-sanitize-recover=all")


MANIFEST = ["op a", "param k 1", "input x u8 4", "output y f32 2 3", "poison 255"]
TOKENS = ["x", "y", "f32", "u8", "0", "7", "-1", str(1 << 40), str(1 << 64), "../x", "w" * 99]
LINES = st.builds(
    lambda kind, words, times: [" ".join([kind, *words])] * times,
    st.sampled_from(
        [
            "input",
            "output",
            "state x f32",
            "optional z i8",
            "output z f32",
            "param",
            "op",
            "case",
            "poison",
            "?" * 5000,
        ]
    ),
    st.lists(st.sampled_from(TOKENS), max_size=10),
    st.sampled_from([1, 1, 40]),
)


@given(LINES, st.integers(0, len(MANIFEST)), st.integers(0, 1))
@example([], 0, 0)
def test_the_header_survives_any_manifest(sanitized, lines, place, replaced):
    manifest = ["kernelgate 1", *MANIFEST[:place], *lines, *MANIFEST[place + replaced :]]
    (sanitized.parent / "case.txt").write_text("\n".join(manifest))
    (sanitized.parent / "x.bin").write_bytes(bytes(4))
    options = {"ASAN_OPTIONS": "allocator_may_return_null=1:detect_leaks=0"}
    done = subprocess.run(
        sanitized, input=b".\n", cwd=sanitized.parent, env=options, capture_output=True
    )
    _, word, *_ = done.stdout.splitlines()[-1].split()
    assert (word, done.returncode) in [(b"done", 0), (b"skip", 0), (b"abort", 1)], done.stderr
    assert lines or replaced or word != b"abort"


def test_the_header_is_also_cpp():
    subprocess.run(["c++", *CC[2:], "-fsyntax-only", "-xc++", EXAMPLES / "rmsnorm.c"], check=True)


@pytest.mark.parametrize(
    ("statement", "words"),
    [
        ("[say(f'time {t}e-6') for t in (1, 5, 90)]", None),
        ("", "no time"),
        ("say('time 0')", "'0'"),
    ],
)
def test_bench_times_a_program_by_what_it_reports(gate, one, tmp_path, statement, words):
    (tmp_path / "timed.py").write_text(SOFTMAX.replace("STATEMENT", statement))
    ran = gate("bench", one, "-k", "1x32", "--", sys.executable, "timed.py")
    if words:
        assert ran.refused(words, "kg_report_time")
    else:
        assert (ran.status, ran.cases[0]["method"]) == (0, "reported")
        assert ran.cases[0]["median_us"] == pytest.approx(5)


def test_the_header_reports_a_time(gate, vectors, tmp_path):
    program = c_example(tmp_path, "return NULL;", "kg_report_time(2.5e-6); return NULL;")
    ran = gate("bench", vectors("rmsnorm/*/basic/4x32"), "-k", "f32", "--", program)
    assert ran.status == 0 and ran.cases[0]["median_us"] == pytest.approx(2.5)


SAMPLER = """
#define _XOPEN_SOURCE
#include "kernelgate.h"
#include <math.h>
static const char *sample(const kg_case *c) {
  const kg_tensor *x = kg_get(c, "logits");
  int32_t *ids = (int32_t *)kg_get(c, "ids")->data;
  srand48(SEED);
  for (size_t row = 0; row < kg_get(c, "ids")->bytes / 4; row++) {
    double sum = 0;
    for (int i = 0; i < 4096; i++) {
      double p = exp(kg_load(x, row * 4096 + i));
      if (drand48() * (sum += p) < p) ids[row] = i;
    }
  }
  return NULL;
}
int main(void) {
  const kg_kernel all[] = {{"sample", sample, ""}};
  return kg_serve(all, 1);
}
"""


@pytest.mark.parametrize(("seed", "status"), [('kg_number(c, "seed")', 0), ("7", 1)])
def test_a_sampler_gets_other_seeds(gate, vectors, tmp_path, seed, status):
    (source := tmp_path / "sampler.c").write_text(SAMPLER.replace("SEED", seed))
    ran = gate("run", vectors("sample/*/edge-plain/1x4096"), "--", compiled(source))
    assert ran.status == status and ("other seeds" in ran.out) == bool(status), ran.out
