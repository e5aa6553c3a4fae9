"""Faults planted in real CUDA kernels: each is caught by its guard, and the right kernels pass."""

import re

import pytest
from guarded import IMPLS, told, write_case
from stateful import append_case, lookup_case, scan_case

from kernelgate.writer import write_vectors

pytestmark = pytest.mark.gpu

WRONG = "^fail: .*(its bound|wrong value)"
LATE = WRONG + ".*inputs arrive late"
GRAPH = WRONG + ".*captured graph"
VARIES = "^fail: not batch-invariant.*in a batch of "

# By the guard that must catch them: the row length, options, promises, and each fault's words.
PLANTED = {
    "poison": (1001, [], {}, {
        "skips_tail": WRONG + ".* 37 elements of y were never written",
        "skips_last_row": WRONG + ".* 1,001 elements of y were never written",
        "accumulates": WRONG + ".*got nan",
        "keeps_maximum": WRONG + ".*second launch",
    }),
    "canaries": (1001, [], {}, {
        "stores_whole_vectors": "^fail: wrote 12 bytes past the end of y",
        "stores_before_start": "^fail: wrote 4 bytes before the start of y",
        "stores_spare_row": "^fail: wrote 4,004 bytes past the end of y",
        "stores_spare_partial": "^fail: wrote 4 bytes past the end of scratch",
    }),
    "poisoned-slack": (1001, [], {}, {
        "masks_tail_by_zero": WRONG + r" at y\[36,0\]: got nan",
        "masks_head_by_zero": WRONG + r" at y\[0,0\]: got nan",
    }),
    "past-x": (1001, [], {}, {"prefetches_next_row": "^crash: read past the end of x"}),
    "past-weight": (1001, [], {}, {"prefetches_weight": "^crash: read past the end of weight"}),
    "past-scratch": (1001, [], {}, {"peeks_past_scratch": "^crash: .* past the end of scratch"}),
    "input-unchanged": (1001, [], {}, {
        "normalizes_x_too": r"^fail: modified its input: x\[",
        "folds_scale_into_weight": r"^fail: modified its input: weight\[",
    }),
    "repeat": (1001, [], {}, {
        "no_barrier": WRONG,
        "sums_with_atomics": "^fail: the same inputs gave other bits",
    }),
    "scratch": (1001, [], {}, {
        "adds_to_partials": WRONG + ".*got nan",
        "trusts_zeroed_scratch": WRONG,
        "never_resets_counter": WRONG + ".*second launch",
    }),
    "hang": (1001, ["--timeout", 5], {}, {"waits_for_itself": "^timeout: no answer within 5 s"}),
    "crash": (1001, [], {}, {
        "wild_pointer": "^crash: the device faulted.*illegal memory access",
        "misaligned_load": "^crash: the device faulted.*misaligned address",
        "host_segfault": "^crash: .*Segmentation fault",
    }),
    "batch-invariance": (1001, [], {"batch_invariant": True}, {
        "narrow_blocks_at_1_row": VARIES + "1 ",
        "narrow_blocks_from_5_rows": VARIES + r"([5-9]|1\d) ",
        "narrow_blocks_from_256_rows": VARIES + "256 ",
        "order_by_row": VARIES,
        "stores_spare_row_at_7": "^fail: wrote 4,004 bytes past the end of y.*in a batch of 7 ",
        "wild_pointer_at_7": "^crash: .*illegal memory access.*in a batch of 7 ",
    }),
    "strided": (1000, [], {"strided": True}, {
        "dense_x": WRONG + ".*gaps between the rows of x",
        "stride_of_x_for_y": "^fail: wrote .* past the end of y.*gaps between the rows of x",
        "clears_padding": "^fail: wrote into the gaps between the rows of y",
    }),
    "unaligned": (1000, [], {"unaligned": True}, {
        "vectors_always": "^crash: .*misaligned address.*with x one element past",
        "vectors_if_x_aligned": "^crash: .*misaligned address.*with y one element past",
    }),
    "in-place": (1000, [], {"in_place": {"y": "x"}}, {
        "parks_in_y": WRONG + ".*in place, with y in the buffer of x",
    }),
    "repeat-100": (1001, ["--stress"], {}, {"rarely_no_barrier": WRONG + ".*on launch 41"}),
    "late-inputs": (1001, [], {}, {
        "default_stream": LATE,
        "own_stream": LATE,
        "never_joins": LATE,
        "clears_on_default_stream": LATE,
    }),
    "graph-replay": (1001, [], {}, {
        "counts_epochs": GRAPH,
        "stages_x_outside_graph": GRAPH,
    }),
    "many-rows": (301, [], {}, {
        "rows_in_grid_y": "^error: .*in a batch of 66,008",
        "grid_stops_at_65535": WRONG + r".*from row 65,\d+ on",
        "shares_slots_past_8192": "^fail: .*in a batch of 66,008",
    }),
    "past-2^31-elements": (1001, [], {}, {
        "unsigned_byte_offset": WRONG + ".*in a batch of 2,149,",
        "int_index": "^(crash|fail): .*in a batch of 2,149,",
    }),
}  # fmt: skip

EVERY_PROMISE = {
    "batch_invariant": True,
    "strided": True,
    "unaligned": True,
    "in_place": {"y": "x"},
}
EVERY_GUARD = {
    "deadline", "input-unchanged", "output-poison", "canaries", "unmapped-page", "repeat",
    "repeat-100", "batch-invariance", "strided", "unaligned", "in-place", "late-inputs",
    "graph-replay", "past-65535-rows",
}  # fmt: skip


@pytest.fixture
def run(gate, impl, tmp_path):
    def planted(faults, n, options, promises):
        code = f"""
            import sys
            sys.path.append({str(IMPLS)!r})
            from planted import plant
            for fault in {list(faults)}:
                plant(fault, **{promises})
        """
        ran = gate("run", write_case(tmp_path, 37, n), "--impl", impl(code), *options)
        assert len(ran.cases) == len(faults), ran.out + ran.err
        return {record["kernel"]: record for record in ran.cases}

    return planted


@pytest.mark.parametrize("guard", PLANTED)
def test_planted_faults_are_caught(run, guard):
    *setting, faults = PLANTED[guard]
    records = run(faults, *setting)
    if any("free memory" in r["guards_not_run"].get(guard, "") for r in records.values()):
        pytest.skip("the GPU has too little free memory")
    reports = {fault: told(record) for fault, record in records.items()}
    assert not {f: report for f, report in reports.items() if not re.search(faults[f], report)}


def test_the_same_kernels_pass_every_guard_without_a_fault(run):
    for record in run(["right", "right_split_rows"], 301, ["--stress"], EVERY_PROMISE).values():
        assert record["verdict"] == "pass", told(record)
        assert set(record["guards"]) >= EVERY_GUARD
        lost = record["guards_not_run"].get("past-2^31-elements", "")
        assert "past-2^31-elements" in record["guards"] or "free memory" in lost


def test_kernels_that_wait_allocate_or_fork_a_stream_pass(run):
    records = run(
        ["right_but_waits", "right_but_allocates", "right_on_own_stream"], 301, ["--stress"], {}
    )
    assert [told(record) for record in records.values()] == ["pass: "] * 3
    assert "waits for the GPU" in records.pop("right_but_waits")["guards_not_run"]["graph-replay"]
    assert all("graph-replay" in record["guards"] for record in records.values())


def test_atomics_pass_where_they_are_admitted(run):
    (record,) = run(["sums_with_atomics"], 301, ["--stress"], {"deterministic": False}).values()
    assert record["verdict"] == "pass", told(record)


FAR = "past 2\\^31 elements"
WITH_ROLES = {
    "scan": "^pass",
    "append": "^pass",
    "lookup": "^pass",
    "torch_append": "^pass",
    "torch_lookup": "^pass",
    "scan_on_default_stream": "^fail: .*inputs arrive late",
    "scan_with_offsets_of_the_capture": "^fail: .*captured graph",
    "append_with_slots_of_the_capture": "^fail: .*captured graph",
    "lookup_with_table_of_the_capture": "^fail: .*captured graph",
    "append_with_byte_offsets": "^fail: .*wrote into a place of cache.*" + FAR,
    "lookup_with_byte_offsets": "^fail: .*" + FAR,
    "lookup_with_int_offsets": "^(crash|fail): .*" + FAR,
}


def test_faults_with_state_offsets_and_pools_are_caught_in_a_default_run(gate, tmp_path):
    pytest.importorskip("torch")
    cases = scan_case(n=256), append_case((9, -1, *range(10, 19)), n=2048), lookup_case(n=256)
    write_vectors(tmp_path / "roles.h5", cases, {})
    ran = gate("run", "roles.h5", "--impl", IMPLS / "planted_roles.py")
    reports = {one["kernel"]: f"{told(one)} {one['guards_not_run']}" for one in ran.cases}
    assert reports.keys() == WITH_ROLES.keys(), ran.out + ran.err
    assert not {k: report for k, report in reports.items() if not re.search(WITH_ROLES[k], report)}
    costly = {"late-inputs", "graph-replay", "past-2^31-elements", "pool-past-2^31-elements"}
    for record in ran.cases:
        crowded = [guard for guard, why in record["guards_not_run"].items() if "memory" in why]
        assert record["verdict"] != "pass" or costly <= {*record["guards"], *crowded}, record


def test_a_right_kernel_that_breaks_the_capture_passes_and_so_does_the_next(gate, impl, tmp_path):
    pytest.importorskip("torch")
    mine = impl("""
        import torch
        def plain(x, weight, eps):
            torch.rand(1, device=x.device)
            return torch.nn.functional.rms_norm(x, x.shape[1:], weight, eps)
        @kernelgate.kernel("rmsnorm", arrays="torch")
        def asks_its_stream(x, weight, eps):
            torch.cuda.current_stream().query()
            return plain(x, weight, eps)
        kernelgate.kernel("rmsnorm", arrays="torch")(plain)
    """)
    first, second = gate("run", write_case(tmp_path, 37, 301), "--impl", mine).cases
    assert (told(first), told(second)) == ("pass: ", "pass: ")
    assert first["guards_not_run"]["graph-replay"] == "the call cannot be captured"
    assert "graph-replay" in second["guards"]
