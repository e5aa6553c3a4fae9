"""The scripts behind docs/speed.md, on made-up timings."""

import runpy
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parent.parent / "benchmarks"
SCRIPT = runpy.run_path(str(BENCHMARKS / "speed_page.py"))
PAGE = SCRIPT["PAGE"].read_text("utf-8")


def timed(case_id, impl, median_us, chain_us=None, **others):
    return {
        "id": case_id,
        "impl": impl,
        "kernel": "k",
        "profile": "f32",
        "verdict": "pass",
        "median_us": median_us,
        "chain_us": chain_us or median_us,
        "limit_us": 1.7,
        "limit_share": 1.7 / median_us,
        "method": "graph replay",
        "in_cache": False,
    } | others


def page(*cases, complete=True):
    limits = {"copy_gb_per_s": 3000, "empty_launch_us": 1, "product_tflop_per_s": {"16": 700}}
    run = {"complete": complete, "devices": {"GPU": limits}, "cases": cases}
    return SCRIPT["rewritten"](PAGE, [run])


def test_a_cell_has_the_fastest_peer_of_each_figure():
    case = "matvec/tuned/w/1"
    other = timed(case, "with the host's time", 1, method="events")
    text = page(
        timed(case, "cuda", 10, 5), timed(case, "a", 40, 20), timed(case, "b", 30, 25), other
    )
    assert "| w | ours, `f32` | 10.0 (5.00) |" in text
    assert "| b `k`, `f32` | 30.0 (20.0) |" in text
    assert "| `matvec` | 1 | 3.00 | 3.00 | 150% | 17% | 4.00 |" in text
    assert "In no cell." in text


@pytest.mark.parametrize(("peers", "wanted"), [([30], "15.0"), ([3], "2.00"), ([], "2.00")])
def test_the_target_is_the_longer_of_half_the_peer_and_the_limit_with_slack(peers, wanted):
    case = "glu/tuned/w/1"
    text = page(timed(case, "cuda", 10), *(timed(case, "peer", us) for us in peers))
    assert f"; 1.70; {wanted} |" in text


def test_a_loss_is_listed_even_for_another_model():
    cases = {"gemm/tuned/w/1": 10.2, "gemm/tuned/w/16": 20, "gemm/llama/v/3": 5}
    text = page(*(timed(c, *one) for c, us in cases.items() for one in (("cuda", 10), ("p", us))))
    assert "| `gemm` | llama's v: **0.50** at 3; w: 1.02 at 1 |" in text
    assert "| 1 | **0.50** | **0.50** | 25% |" in text
    assert "`gemm` v |" not in text


def test_a_failed_peer_and_a_cut_run_are_told():
    failed = timed("act/tuned/w/1", "peer", 1, verdict="fail", lines=["y[0] | wrong"])
    del failed["median_us"], failed["method"]
    text = page(timed("act/tuned/w/1", "cuda", 10), failed, complete=False)
    assert "| peer `k` | 1 | `act/tuned/w/1`: `y[0] wrong` |" in text
    assert "cut short" in text
    assert text.endswith(PAGE.rpartition("<!-- to here -->")[2])


def test_every_cell_is_a_case_with_a_place_on_the_page():
    rows = runpy.run_path(str(BENCHMARKS / "cells.py"))["ROWS"]
    ids = [draft.id for row in rows for draft in row.drafts()]
    assert len(set(ids)) == len(ids)
    cells = SCRIPT["cells_of"]([{"cases": [timed(one, "cuda", 1) for one in ids]}])
    assert {cell.op for cell in cells} == set(SCRIPT["OPERATIONS"])
