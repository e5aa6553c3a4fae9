"""The script behind docs/speed.md, on made-up timings."""

import runpy
from pathlib import Path

import pytest

SCRIPT = runpy.run_path(str(Path(__file__).parent.parent / "benchmarks" / "speed_page.py"))
MATVEC = SCRIPT["GRIDS"]["matvec"]


def timed(case_id, impl, median_us, **others):
    return {
        "id": case_id,
        "op": case_id.split("/")[0],
        "impl": impl,
        "kernel": "k",
        "profile": "f32",
        "device": "GPU",
        "verdict": "pass",
        "median_us": median_us,
        "gb_per_s": 1,
        "copy_share": 0.5,
        "method": "graph replay",
        "in_cache": False,
        "batch": 1,
        "batching_gain": None,
    } | others


def matvec_table(peer_us):
    return [
        timed(f"matvec/{weights.replace(' ', '/model/')}-n{n}", impl, median_us, batch=n)
        for weights in MATVEC.weights
        for n in MATVEC.batches
        for impl, median_us in (("cuda", 10), ("peer", 50), ("peer", peer_us(n)))
    ]


def page(*cases):
    """The text under each heading."""
    devices = {"GPU": {"copy_gb_per_s": 4000, "empty_launch_us": 2}}
    text = "\n".join(SCRIPT["section"]([{"cases": cases, "devices": devices, "complete": True}]))
    return dict(part.split("\n", 1) for part in text.split("\n## "))


def test_a_lost_cell_is_listed_though_the_mean_is_met():
    parts = page(*matvec_table(lambda n: 5 if n == 512 else 30))
    assert "3.000× over 42 cells | met |" in parts["Targets"]  # noqa: RUF001
    assert "6 of 48 under | **missed** |" in parts["Targets"]
    lost = parts["Where a peer wins"]
    assert lost.count("matvec/") == lost.count("-n512") == 6


def test_a_table_with_a_hole_meets_no_target():
    parts = page(*matvec_table(lambda n: 30)[1:])
    assert "| met |" not in parts["Targets"]
    assert "cells without a ratio: 1 |" in parts["Targets"]


def test_other_models_can_lose_but_count_in_no_target():
    table = matvec_table(lambda n: 30)
    others = [
        timed(case_id, impl, median_us)
        for case_id in ("matvec/q4_K/model/4096x14336-n1/llama", "softmax/f32/model/3x5/llama")
        for impl, median_us in (("cuda", 10), ("peer", 5))
    ]
    parts = page(*table, *others)
    assert parts["Targets"] == page(*table)["Targets"]
    assert "| llama q4_K 4096x14336 |" in parts["Other shapes"]
    assert "softmax/f32/model/3x5/llama" in parts["Other shapes"]
    assert parts["Where a peer wins"].count("/llama") == 2


@pytest.mark.parametrize(
    ("ours", "peer", "share", "met"),
    [
        (5, 10, 0.5, True),
        (5.1, 10, 0.5, False),
        (9, 10, 0.9, True),
        (9, 10, 0.89, False),
        (3, 3, 0.5, True),
        (3.1, 3, 0.5, False),
    ],
)
def test_a_small_operation_has_several_ways_to_its_target(ours, peer, share, met):
    cases = timed("softmax/a", "cuda", ours, copy_share=share), timed("softmax/a", "peer", peer)
    assert ("**missed**" not in page(*cases)["The small operations"]) == met


def test_a_failed_kernel_is_named_and_misses_its_target():
    failed = timed("softmax/b", "cuda", 1, verdict="fail", lines=["off"])
    del failed["median_us"]
    parts = page(timed("softmax/a", "cuda", 1), failed)
    assert "| `softmax/b` | cuda:k | off |" in parts["Failed, so not timed"]
    assert "| 1 of 2 cases" in parts["Targets"]
