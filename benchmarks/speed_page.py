"""Rewrites the figures and the plot of docs/speed.md from the results of `make bench`.

python benchmarks/speed_page.py BENCH.json...
"""

# ruff: noqa: RUF001

import json
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean
from typing import Any

PAGE = Path(__file__).parent.parent / "docs" / "speed.md"
BEGIN, END = "<!-- benchmarks/speed_page.py writes from here -->", "<!-- to here -->"
OURS = "cuda"
Record = dict[str, Any]  # of the JSON


@dataclass(frozen=True)
class Grid:
    """The table of an operation with weights, and its targets."""

    peer: str
    weights: Sequence[str]
    batch_name: str
    batches: Sequence[int]
    mean_up_to: int  # the largest batch that counts in the geometric mean
    lowest: float


GRIDS = {
    "act": Grid(
        peer="exllamav3",
        weights=("mcg-2bit 5120x17408", "mcg-3bit 17408x5120", "mcg-2bit 2048x1024"),
        batch_name="M",
        batches=(1, 8, 16, 32, 64, 128, 512, 2048),
        mean_up_to=2048,
        lowest=1.5,
    ),
    "matvec": Grid(
        peer="ggml",
        weights=(
            *(f"{qtype} 4096x14336" for qtype in ("q3_K", "q4_K", "q5_K", "q6_K", "q8_0")),
            "q4_K 8192x2048",
        ),
        batch_name="n",
        batches=(1, 2, 4, 8, 16, 32, 128, 512),
        mean_up_to=128,
        lowest=1.0,
    ),
}
AGAINST_PYTORCH = ("router", "rmsnorm", "softmax", "rope_apply")
AGAINST_COPY = ("rope", "dequantize")
LARGE_BYTES = 1e8


@dataclass(frozen=True)
class Cell:
    """Our time for one case, and the peer's times from the same run."""

    ours: Record
    peers: Sequence[Record]
    empty_launch_us: float

    @property
    def op(self) -> str:
        return self.ours["op"]

    @property
    def model(self) -> str:
        """The label that other_models.py gave the case, if it made it."""
        return "".join(re.findall(r"/model/[^/]+/(.+)", self.ours["id"]))

    @property
    def weights(self) -> str:
        kind, size = re.findall(r"/(.+?)/.*?(\d+x\d+)", self.ours["id"])[0]
        return f"{self.model} {kind} {size}".strip()

    @property
    def peer(self) -> Record:
        return min(self.peers, key=lambda record: record["median_us"])

    @property
    def ratio(self) -> float:
        return self.peer["median_us"] / self.ours["median_us"]

    @property
    def launches(self) -> float:
        return self.ours["median_us"] / self.empty_launch_us


def cells_of(runs: Sequence[Record]) -> list[Cell]:
    """Of a case that several runs have, the last counts."""
    cells = {}
    for run in runs:
        timed = [record for record in run["cases"] if "median_us" in record]
        for ours in (record for record in timed if record["impl"] == OURS):
            peers = [other for other in timed if other["id"] == ours["id"] and other is not ours]
            cells[ours["id"]] = Cell(ours, peers, run["devices"][ours["device"]]["empty_launch_us"])
    return list(cells.values())


def in_grid(cells: Iterable[Cell], op: str) -> list[Cell]:
    grid = GRIDS[op]
    timed = [c for c in cells if c.op == op and c.peers and c.ours["batch"] in grid.batches]
    return [cell for weights in grid.weights for cell in timed if cell.weights == weights]


def of_other_models(cells: Iterable[Cell], op: str) -> list[Cell]:
    return [cell for cell in cells if cell.op == op and cell.peers and cell.model]


def by_weights(cells: Iterable[Cell]) -> dict[str, dict[int, Cell]]:
    rows: dict[str, dict[int, Cell]] = {}
    for cell in cells:
        rows.setdefault(cell.weights, {})[cell.ours["batch"]] = cell
    return rows


def meets_target(cell: Cell) -> bool | None:
    """For a small operation. None if the case has no target."""
    share = cell.ours["copy_share"]
    if cell.op in AGAINST_PYTORCH:
        return share >= 0.9 or cell.launches <= 1.5 or (bool(cell.peers) and cell.ratio >= 2)
    is_large = cell.ours["gb_per_s"] * cell.ours["median_us"] * 1e3 >= LARGE_BYTES
    return share >= 0.8 if is_large else None


def table(titles: Sequence[object], rows: Iterable[Sequence[object]]) -> list[str]:
    lines = [titles, ["---"] * len(titles), *rows]
    return [*("| " + " | ".join(map(str, line)) + " |" for line in lines), ""]


def met(is_met: bool | None) -> str:
    return {True: "met", False: "**missed**", None: ""}[is_met]


def time_text(record: Record) -> str:
    time = record["median_us"]
    decimals = 2 if time < 10 else 1 if time < 100 else 0
    return f"{time:.{decimals}f}" + " (events)" * (record["method"] == "events")


def ratio_text(cell: Cell) -> str:
    return f"**{cell.ratio:.2f}**" if cell.ratio < 1 else f"{cell.ratio:.2f}"


def mean_text(cells: Sequence[Cell]) -> str:
    return f"{geometric_mean(cell.ratio for cell in cells):.3f}× over {len(cells)} cells"


def targets(cells: Sequence[Cell], small: Sequence[Cell], failed: Sequence[Record]) -> list[str]:
    """A target is not met while one of its cells has no time."""
    rows = []
    for op, grid in GRIDS.items():
        timed = in_grid(cells, op)
        if lacking := len(grid.weights) * len(grid.batches) - len(timed):
            rows.append([op, "", f"cells without a ratio: {lacking}", met(False)])
            continue
        counted = [cell for cell in timed if cell.ours["batch"] <= grid.mean_up_to]
        goal = f"geometric mean ≥ 2× {grid.peer}, {grid.batch_name} ≤ {grid.mean_up_to}"
        is_met = geometric_mean(cell.ratio for cell in counted) >= 2
        rows.append([op, goal, mean_text(counted), met(is_met)])
        ratios = [cell.ratio for cell in timed]
        under = sum(ratio < grid.lowest for ratio in ratios)
        result = f"lowest {min(ratios):.2f}×; {under} of {len(ratios)} under"
        rows.append([op, f"no cell under {grid.lowest:g}×", result, met(not under)])
    for ops, goal in (
        (AGAINST_PYTORCH, "≥ 2× PyTorch, ≥ 90% of the copy rate, or ≤ 1.5 empty launches"),
        (AGAINST_COPY, "≥ 80% of the copy rate, on large inputs"),
    ):
        judged = [cell for cell in small if cell.op in ops and meets_target(cell) is not None]
        passed = [meets_target(cell) for cell in judged]
        passed += [False for record in failed if record["op"] in ops and record["impl"] == OURS]
        absent = [op for op in ops if all(cell.op != op for cell in judged)]
        result = f"{passed.count(True)} of {len(passed)} cases"
        result += "".join(f"; {op} not measured" for op in absent)
        rows.append([", ".join(ops), goal, result, met(all(passed) and not absent)])
    return table(["What", "Target", "Measured", ""], rows)


def grid_table(grid: Grid, cells: Sequence[Cell], *, batching: bool = False) -> list[str]:
    batches, rows = sorted({cell.ours["batch"] for cell in cells}), []
    for weights, by_batch in by_weights(cells).items():
        first = next(iter(by_batch.values()))
        lines = {
            f"ours, `{first.ours['profile']}`": lambda cell: time_text(cell.ours),
            f"{grid.peer}, `{first.peer['profile']}`": lambda cell: time_text(cell.peer),
            "ratio": ratio_text,
        }
        if batching:
            lines["our batching gain"] = lambda cell: f"{cell.ours['batching_gain'] or 1:.1f}"
        names = [weights, "(fits the L2 cache)" * first.ours["in_cache"], "", ""]
        for name, (title, text) in zip(names, lines.items(), strict=False):
            rows.append(
                [name, title, *(text(by_batch[b]) if b in by_batch else "" for b in batches)]
            )
    return table(["Weights", grid.batch_name, *batches], rows)


def case_row(cell: Cell) -> list[str]:
    peers = ", ".join(f"{time_text(peer)} {peer['kernel']}" for peer in cell.peers)
    return [
        f"`{cell.ours['id']}`",
        time_text(cell.ours),
        time_text(cell.peer) if len(cell.peers) == 1 else peers,
        ratio_text(cell) if cell.peers else "",
    ]


def case_table(cells: Iterable[Cell]) -> list[str]:
    return table(["Case", "Ours", "Peer", "Ratio"], map(case_row, cells))


def small_table(cells: Iterable[Cell]) -> list[str]:
    titles = ["Case", "Ours", "PyTorch", "Ratio", "Of the copy rate", "Empty launches", "Target"]
    rows = (
        [*case_row(c), f"{c.ours['copy_share']:.0%}", f"{c.launches:.2f}", met(meets_target(c))]
        for c in cells
    )
    return table(titles, rows)


def device_table(runs: Sequence[Record]) -> list[str]:
    devices = {name: limits for run in runs for name, limits in run["devices"].items()}
    rows = (
        [name, f"{limits['copy_gb_per_s']:,.0f}", f"{limits['empty_launch_us']:.2f}"]
        for name, limits in devices.items()
    )
    return table(["Device and library", "Copy rate, GB/s", "Empty launch, µs"], rows)


def small_cells(cells: Iterable[Cell]) -> list[Cell]:
    return [cell for cell in cells if cell.op in AGAINST_PYTORCH + AGAINST_COPY and not cell.model]


def section(runs: Sequence[Record]) -> Iterator[str]:
    cells = cells_of(runs)
    shown = small_cells(cells)
    failed = [r for run in runs for r in run["cases"] if r["verdict"] not in ("pass", "skip")]
    yield from device_table(runs)
    if not any(run["complete"] for run in runs):
        yield from ["The run was cut short, so cases may be missing.", ""]
    yield from ["![Each peer's time over ours](speed.svg)", ""]
    yield from ["## Targets", "", *targets(cells, shown, failed)]
    for op, grid in GRIDS.items():
        timed = in_grid(cells, op)
        yield from [f"## {op}", "", *grid_table(grid, timed, batching=op == "matvec")]
    yield from ["## The small operations", "", *small_table(shown)]

    yield from ["## Other shapes", "", "These count in no target above.", ""]
    for op, grid in GRIDS.items():
        if timed := of_other_models(cells, op):
            yield from [f"`{op}`: {mean_text(timed)}.", "", *grid_table(grid, timed)]
        shown += timed + in_grid(cells, op)
    yield from case_table(cell for cell in cells if cell not in shown)

    lost = [cell for cell in cells if cell.peers and cell.ratio < 1]
    yield from ["## Where a peer wins", "", *(case_table(lost) if lost else ["In no case.", ""])]
    if failed:
        rows = ([f"`{r['id']}`", f"{r['impl']}:{r['kernel']}", r["lines"][0]] for r in failed)
        yield from ["## Failed, so not timed", "", *table(["Case", "Kernel", "Why"], rows)]


def plot(cells: Sequence[Cell], path: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "speed", "font.size": 9}
    figure = plt.figure(figsize=(10, 9), layout="constrained")
    top, bottom = figure.subfigures(2, height_ratios=(2, 1))
    for (op, grid), panels in zip(GRIDS.items(), top.subplots(2, len(GRIDS)).T, strict=True):
        groups = {
            f"{op}: {grid.peer}'s time over ours": in_grid(cells, op),
            "the same, for other models": of_other_models(cells, op),
        }
        for panel, (title, timed) in zip(panels, groups.items(), strict=True):
            for weights, row in by_weights(timed).items():
                panel.semilogx(list(row), [c.ratio for c in row.values()], "o-", label=weights)
            batches = sorted({cell.ours["batch"] for cell in timed})
            panel.set(title=title, xlabel=grid.batch_name, ylim=0)
            panel.set_xticks(batches, map(str, batches))
            panel.minorticks_off()
            panel.axhline(1, color="black", linewidth=1)
            panel.legend(fontsize=7, ncols=2, loc="lower left")
    small = [cell for cell in small_cells(cells) if cell.peers][::-1]
    panel = bottom.add_subplot(title="PyTorch's best time over ours")
    bars = panel.barh([cell.ours["id"] for cell in small], [cell.ratio for cell in small])
    panel.bar_label(bars, fmt="%.2f", padding=2)
    panel.axvline(1, color="black", linewidth=1)
    figure.savefig(path, metadata={"Date": None})


def main(paths: Sequence[str]) -> None:
    runs = [json.loads(Path(path).read_text("utf-8")) for path in paths]
    if not (cells := cells_of(runs)):
        sys.exit(f"no timing of --impl {OURS}; give the JSON files of `gate bench`")
    text = PAGE.read_text("utf-8")
    before, after = text[: text.index(BEGIN)], text[text.index(END) :]
    PAGE.write_text("\n".join([before + BEGIN, "", *section(runs), after]), "utf-8")
    plot(cells, PAGE.with_suffix(".svg"))


if __name__ == "__main__":
    main(sys.argv[1:])
