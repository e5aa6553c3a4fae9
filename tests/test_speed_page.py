"""The script behind docs/speed.md, on made-up timings."""

import runpy
from pathlib import Path

import pytest

SCRIPT = runpy.run_path(str(Path(__file__).parent.parent / "peers" / "speed_page.py"))
COLUMNS = (1, 2, 4, 8, 16, 32, 128, 512)


def timed(case_id, impl, median_us, **others):
    return {
        "id": case_id,
        "op": case_id.split("/")[0],
        "impl": impl,
        "kernel": "k",
        "device": "GPU",
        "verdict": "pass",
        "median_us": median_us,
        "gb_per_s": 1,
        "copy_share": 0.5,
        "method": "graph replay",
        "batch": 1,
        "batching_gain": None,
    } | others


def page(*cases):
    devices = {"GPU": {"copy_gb_per_s": 4000, "empty_launch_us": 2}}
    run = {"cases": cases, "devices": devices, "complete": True}
    cells = list(SCRIPT["cells_of"](run))
    grids = {"matvec": shapes} if (shapes := SCRIPT["full_rows"](cells, "matvec")) else {}
    return "\n".join(SCRIPT["section"]([run], cells, grids))


def test_a_lost_cell_is_listed_though_the_mean_is_met():
    cases = [
        timed(f"matvec/q4_K/model/64x256-n{n}", impl, median_us, batch=n)
        for n in COLUMNS
        for impl, median_us in (("cuda", 10), ("peer", 50), ("peer", 5 if n == 512 else 30))
    ]
    text, lost = page(*cases).split("## Where a peer wins")
    assert "over 7 cells | met |" in text
    assert "| 3.00" in text
    assert "1 of 8 are; the lowest is 0.50" in text
    assert lost.count("matvec/") == 1
    assert "-n512" in lost


@pytest.mark.parametrize(
    ("ours", "share", "met"), [(5, 0.5, True), (9, 0.9, True), (9, 0.89, False), (5.1, 0.5, False)]
)
def test_a_small_operation_has_several_ways_to_its_target(ours, share, met):
    text = page(timed("softmax/a", "cuda", ours, copy_share=share), timed("softmax/a", "peer", 10))
    assert ("**missed**" not in text) == met


def test_a_failed_kernel_is_named():
    failed = {"id": "softmax/a", "impl": "peer", "kernel": "k", "verdict": "fail", "lines": ["off"]}
    assert "| `softmax/a` | peer:k | off |" in page(timed("softmax/a", "cuda", 1), failed)
