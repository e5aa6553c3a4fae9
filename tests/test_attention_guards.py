"""The guards on attention's own tensors: right kernels pass them, and planted faults do not."""

import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from conftest import cases, first_case
from guarded import IMPLS, told
from in_worker import EVERY_MARK, run, trial_of
from programs import compiled
from test_vector_file import edit_manifest

import kernelgate
from kernelgate import huge
from kernelgate.kernels.cpu.attention import attention, kv_append, mla, paged_attention
from kernelgate.run.worker.guards.stand_ins import stand_ins
from kernelgate.writer import write_vectors

IDS = {
    "ragged": "attention/f16/basic/decode/2x2x23-2on1x128",
    "mask": "attention/*/mask/chunk/*",
    "no queries": "attention/f16/empty/all/1x0x3-4on2x128",
    "long": "attention/f16/probes/long/*",
    "paged": "paged_attention/f16/basic/decode/2x2x23-2on1x64-p16",
    "few": "paged_attention/*/e4m3/few/3x*-*on2x*",
    "latent": "mla/f16/basic/decode/2x2x23-2on1x576v512-p64",
    "append": "kv_append/f16/padded/[1-9]*",
    "e4m3": "kv_append/*/padded/e4m3/*x64-*",
}
RIGHT = {f.__name__: f for f in (attention, paged_attention, mla, kv_append)}
FAR = "pool-past-2^31-elements"


def case(name):
    return first_case(IDS[name])


@pytest.fixture(autouse=True)
def small(small_gpu, monkeypatch):
    monkeypatch.setattr(huge, "MANY_ELEMENTS", 1 << 16)
    monkeypatch.setattr(huge, "MARKED_ON_CPU", (1 << 20, 1 << 20))


def changed(name, before=lambda a: None, after=lambda a: None):
    """The right kernel, with something done to its arguments before the call or after it."""

    def kernel(**arguments):
        for output, layout in case(name).outputs.items():
            if output not in arguments:
                shape = len(arguments["q"]), *layout.shape[1:]
                arguments[output] = np.empty(shape, layout.dtype)
        before(arguments)
        RIGHT[case(name).op](**arguments)
        after(arguments)
        return arguments

    return kernel


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name == "long")) for name in IDS]
)
def test_a_right_kernel_passes_every_guard(name):
    one = case(name)
    wrong, outcome = run(RIGHT[one.op], one, EVERY_MARK, batch_invariant=True, strided=True)
    assert wrong is None and "graph-replay" in outcome.guards
    assert (FAR in outcome.guards) == (one.op != "attention")
    if name == "mask":
        assert "mask ties the rows" in outcome.guards_not_run["batch-invariance"]
    elif name != "no queries":
        assert {"batch-invariance", "past-2^31-elements"} <= set(outcome.guards)


def test_bits_that_depend_on_the_batch_fail_only_a_promise():
    def as_another_split(a):
        a["lse"].view("u4")[...] += len(a["q_offsets"]) > 3 or len(a["k_cache"]) > 9

    kernel = changed("paged", after=as_another_split)
    wrong, outcome = run(kernel, case("paged"), EVERY_MARK)
    assert wrong is None and FAR in outcome.guards
    wrong, _ = run(kernel, case("paged"), batch_invariant=True)
    assert "not batch-invariant" in wrong and "in a batch of 3 that starts with sequence" in wrong


@pytest.mark.parametrize(
    ("name", "kept"),
    [("ragged", "kv_offsets"), ("latent", "page_table"), ("paged", "kv_lens"), ("append", "slots")],
)
def test_a_graph_finds_what_the_host_keeps(name, kept):
    kernel = changed(name, before=lambda a: a.update({kept: case(name).inputs[kept]}))
    assert run(kernel, case(name))[0] is None
    assert "another order" in run(kernel, case(name), ["streams"])[0]


def test_a_graph_is_captured_on_shorter_lengths_and_other_pages():
    own, other = case("paged").inputs, stand_ins(trial_of(paged_attention, case("paged")))
    assert other["kv_lens"].whole().max() == own["kv_lens"].min() < own["kv_lens"].max()
    assert (other["page_table"].whole() == own["page_table"][own["kv_lens"].argmin()]).all()


def test_pages_move_past_where_an_offset_wraps():
    def wrap(a):
        a["page_table"] = a["page_table"] % ((1 << 16) // a["k_cache"][0].size)

    assert run(changed("paged", wrap), case("paged"))[0] is None
    wrong = run(changed("paged", wrap), case("paged"), ["far-pool"])[0]
    assert "used places of k_cache and v_cache past 2^31" in wrong


def test_a_failure_names_the_sequence_the_query_the_head_and_the_pages():
    ends, one = case("few").inputs["q_offsets"], case("few").inputs
    kernel = changed("few", after=lambda a: a["out"][ends[1] + 1, 5].fill(9))
    wrong = run(kernel, case("few"))[0]
    assert "wrong in 1 of 3 sequences: 1" in wrong
    assert f"sequence 1, query 1 of its {ends[2] - ends[1]}, head 5" in wrong
    assert f"kv_lens[1] = {one['kv_lens'][1]}; " in wrong
    assert f"page_table[1] = page {one['page_table'][1, 0]}" in wrong


def test_a_cache_is_restored_and_keeps_the_bits_that_are_not_written():
    one = case("e4m3").inputs
    token = int(one["slots"].argmax())
    page, slot = divmod(int(one["slots"][token]), one["k_cache"].shape[1])

    def as_it_was(a):
        assert a["k_cache"].tobytes() == one["k_cache"].tobytes()

    assert run(changed("e4m3", as_it_was), case("e4m3"))[0] is None
    wrong = run(changed("e4m3", after=lambda a: a["v_cache"][page, slot].fill(1)), case("e4m3"))[0]
    assert f"page {page}, slot {slot}" in wrong and f"to which slots[{token}] points" in wrong

    def pads_into_the_last_slot(a):
        a["slots"] = a["slots"] % (a["k_cache"].size // a["k"][0].size)

    wrong = run(changed("e4m3", pads_into_the_last_slot), case("e4m3"))[0]
    assert "changed state" in wrong and "to which no entry of slots points" in wrong


def test_lse_is_judged_only_if_it_is_given():
    def without(**arguments):
        return changed("ragged")(**arguments)["out"]

    wrong, outcome = run(without, case("ragged"), EVERY_MARK)
    assert wrong is None and "not judged" in outcome.guards_not_run["lse"]
    assert "at lse[" in run(changed("ragged", after=lambda a: a["lse"].fill(0)), case("ragged"))[0]


def test_a_case_with_nothing_to_write_proves_nothing(gate, impl, tmp_path):
    write_vectors(tmp_path / "a.h5", [case("ragged"), case("no queries")], {})
    mine = impl("kernelgate.kernel('attention', takes=lambda q: not len(q))(lambda out: None)")
    assert gate("run", "a.h5", "--impl", mine).refused("no case passed")
    assert gate("run", "a.h5", "--impl", mine, "-k", "empty").status == 0


def test_the_marked_cases_have_lengths_that_differ(tmp_path):
    write_vectors(tmp_path / "a.h5", cases("paged_attention/f16/[be][am][sp]*/*x128-p16"), {})
    marked = [one for one in kernelgate.load(tmp_path / "a.h5") if "far-pool" in one.marks]
    assert any(len(set(one.inputs["kv_lens"])) > 1 for one in marked)


def test_a_program_passes_also_through_an_export_and_its_fault_is_located(gate, tmp_path):
    def program(fault=""):
        return compiled(
            Path(shutil.copy(IMPLS / "attention.c", tmp_path)), "-O2", f"-DFAULT={fault}"
        )

    write_vectors(tmp_path / "a.h5", [case(name) for name in ("paged", "append")], {})
    edit_manifest(tmp_path / "a.h5", lambda all: [one.update(marks=[]) for one in all["cases"]])
    write_vectors(tmp_path / "b.h5", [case("few")], {})
    promise = "--promise", "batch_invariant"
    assert gate("export", "b.h5", "-o", "out", *promise).status == 0
    listed = (tmp_path / "out/cases.txt").read_bytes()
    subprocess.run(built := program(), input=listed, cwd=tmp_path / "out", check=True)
    assert gate("check", "b.h5", "out", *promise).verdicts == ["pass"]
    assert gate("run", "a.h5", *promise, "--", built).verdicts == ["pass", "pass"]
    ran = gate("run", "a.h5", "-k", "paged", "--", program("seen -= b == 1"))
    assert "wrong in 1 of 2 sequences: 1" in ran.out


ON_GPU = {
    "": "^pass",
    "that_reads_lengths_on_the_host": "^pass",
    "that_promises_batch_invariance": "^fail: not batch-invariant",
    "with_int_offsets": "^(crash|fail): .*2\\^31 elements",
    "with_lengths_of_the_capture": "^fail: .*captured graph",
    "with_table_of_the_capture": "^fail: .*captured graph",
    "with_the_longest_of_the_capture": "^fail: .*captured graph",
    "with_lengths_of_the_first_call": "^fail: .*another order",
}


@pytest.mark.gpu
def test_on_a_gpu_each_planted_fault_is_caught_in_a_default_run(gate, tmp_path):
    write_vectors(tmp_path / "a.h5", [case("ragged"), case("paged")], {})
    ran = gate("run", "a.h5", "--impl", IMPLS / "planted_attention.py")
    assert len(ran.cases) == 12, ran.out + ran.err
    reports = {one["kernel"]: (told(one), one["guards_not_run"]) for one in ran.cases}
    quirk = lambda name: name.partition("attention")[2].lstrip("_")  # noqa: E731
    assert not {k: r for k, r in reports.items() if not re.search(ON_GPU[quirk(k)], r[0])}
    assert "graph-replay" not in reports["paged_attention"][1]
    assert "waits" in reports["paged_attention_that_reads_lengths_on_the_host"][1]["graph-replay"]
