"""The script behind docs/speed.md, on made-up timings."""

import runpy
from pathlib import Path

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


def test_a_lost_cell_is_listed_though_the_mean_is_a_win():
    parts = page(*matvec_table(lambda n: 5 if n == 512 else 30))
    assert "48 ratios, with a geometric mean of 2.40; the lowest is 0.50." in parts["matvec"]
    lost = parts["Where a peer wins"]
    assert lost.count("matvec/") == lost.count("-n512") == 6


def test_a_cell_without_a_time_stays_empty():
    text = page(*matvec_table(lambda n: 30)[1:])["matvec"]
    assert "47 ratios" in text and "| ratio |  | 3.00 |" in text


def test_other_models_can_lose_and_stay_out_of_the_main_table():
    table = matvec_table(lambda n: 30)
    others = [
        timed(case_id, impl, median_us)
        for case_id in ("matvec/q4_K/model/4096x14336-n1/llama", "softmax/f32/model/3x5/llama")
        for impl, median_us in (("cuda", 10), ("peer", 5))
    ]
    parts = page(*table, *others)
    assert parts["matvec"] == page(*table)["matvec"]
    assert "| llama q4_K 4096x14336 |" in parts["Other shapes"]
    assert "softmax/f32/model/3x5/llama" in parts["Other shapes"]
    assert parts["Where a peer wins"].count("/llama") == 2


def test_a_small_operation_is_set_against_its_peer_the_copy_rate_and_a_launch():
    parts = page(timed("softmax/a", "cuda", 5), timed("softmax/a", "peer", 8))
    assert "| `softmax/a` | 5.00 | 8.00 | 1.60 | 50% | 2.50 |" in parts["The small operations"]


def test_a_failed_kernel_is_named():
    failed = timed("softmax/b", "cuda", 1, verdict="fail", lines=["off"])
    del failed["median_us"]
    parts = page(timed("softmax/a", "cuda", 1), failed)
    assert "| `softmax/b` | cuda:k | off |" in parts["Failed, so not timed"]


def test_a_run_of_attention_rewrites_its_part_of_the_page_alone():
    case_id = "mla/bf16/model/1x1x8-16on1x576v512-p64/bf16-cache"
    cases = [timed(case_id, impl, us) for impl, us in (("cuda", 10), ("slow", 30), ("fast", 8))]
    devices = {"GPU": {"copy_gb_per_s": 4000, "empty_launch_us": 2}}
    before = SCRIPT["PAGE"].read_text("utf-8")
    after = SCRIPT["rewritten"](before, [{"cases": cases, "devices": devices, "complete": True}])
    (head, old), (new_head, new) = (t.split(SCRIPT["BEGIN_ATTENTION"]) for t in (before, after))
    assert new_head == head and new.split(SCRIPT["END"])[1:] == old.split(SCRIPT["END"])[1:]
    assert "| `mla 1x1x8-16on1x576v512-p64` | 10.0 | 8.00 fast `k` | **0.80** | 50% |" in new
