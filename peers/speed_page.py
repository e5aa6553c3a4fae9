"""Rewrites the figures of docs/speed.md, and its plot: python peers/speed_page.py BENCH.json..."""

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
BEGIN, END = "<!-- peers/speed_page.py writes from here -->", "<!-- to here -->"
OURS = "cuda"
Record = dict[str, Any]


@dataclass(frozen=True)
class Grid:
    """An operation with weights: its table's columns, and the targets for that table."""

    peer: str
    batch_name: str
    batches: Sequence[int]
    mean_up_to: int  # the largest batch that counts in the geometric mean
    lowest: float


GRIDS = {
    "act": Grid("exllamav3", "M", (1, 8, 16, 32, 64, 128, 512, 2048), 2048, 1.5),
    "matvec": Grid("ggml", "n", (1, 2, 4, 8, 16, 32, 128, 512), 128, 1.0),
}
AGAINST_PYTORCH = ("router", "rmsnorm", "softmax", "rope_apply")
AGAINST_COPY = ("rope", "dequantize")
TARGET_RATIO = 2
LARGE_BYTES = 1e8


@dataclass(frozen=True)
class Cell:
    """One case of one run."""

    ours: Record
    peers: Sequence[Record]
    empty_launch_us: float

    @property
    def peer(self) -> Record:
        return min(self.peers, key=lambda record: record["median_us"])

    @property
    def ratio(self) -> float:
        return self.peer["median_us"] / self.ours["median_us"]

    @property
    def launches(self) -> float:
        return self.ours["median_us"] / self.empty_launch_us

    @property
    def name(self) -> str:
        return f"`{self.ours['id']}`"


Shapes = dict[str, dict[int, Cell]]  # by weights, then by batch


def cells_of(run: Record) -> Iterator[Cell]:
    timed = [record for record in run["cases"] if "median_us" in record]
    for ours in timed:
        if ours["impl"] == OURS:
            peers = [other for other in timed if other["id"] == ours["id"] and other is not ours]
            yield Cell(ours, peers, run["devices"][ours["device"]]["empty_launch_us"])


def full_rows(cells: Sequence[Cell], op: str) -> Shapes:
    """The weights that were timed beside the peer at every batch of the operation's table."""
    shapes: Shapes = {}
    for cell in cells:
        if cell.ours["op"] == op and cell.peers and cell.ours["batch"] in GRIDS[op].batches:
            kind, size = re.findall(r"/(.*?)/.*?(\d+x\d+)", cell.ours["id"])[0]
            shapes.setdefault(f"{kind}, {size}", {})[cell.ours["batch"]] = cell
    return {name: row for name, row in shapes.items() if len(row) == len(GRIDS[op].batches)}


def table(titles: Sequence[object], rows: Iterable[Sequence[object]]) -> list[str]:
    lines = [titles, ["---"] * len(titles), *rows]
    return [*("| " + " | ".join(map(str, line)) + " |" for line in lines), ""]


def us(record: Record) -> str:
    """A star marks a time that holds the host's work too."""
    time = record["median_us"]
    decimals = 2 if time < 10 else 1 if time < 100 else 0
    star = "" if record["method"] == "graph replay" else "\\*"
    return f"{time:.{decimals}f}{star}"


def times(cell: Cell) -> str:
    return f"**{cell.ratio:.2f}**" if cell.ratio < 1 else f"{cell.ratio:.2f}"


def grid_table(grid: Grid, shapes: Shapes) -> list[str]:
    rows = []
    for name, by_batch in shapes.items():
        cells = [by_batch[batch] for batch in grid.batches]
        gains = (cell.ours["batching_gain"] or 1 for cell in cells)
        rows += [
            [name, "ours, µs", *(us(cell.ours) for cell in cells)],
            ["", f"{grid.peer}, µs", *(us(cell.peer) for cell in cells)],
            ["", "ratio", *map(times, cells)],
            ["", "our batching gain", *(f"{gain:.1f}" for gain in gains)],
        ]
    return table(["Weights", grid.batch_name, *grid.batches], rows)


def case_table(cells: Iterable[Cell]) -> list[str]:
    rows = (
        [
            cell.name,
            us(cell.ours),
            f"{cell.ours['copy_share']:.0%}",
            ", ".join(f"{us(peer)} ({peer['kernel']})" for peer in cell.peers),
            times(cell) if cell.peers else "",
        ]
        for cell in cells
    )
    return table(["Case", "Ours, µs", "Of the copy rate", "Peer, µs", "Ratio"], rows)


def target(what: str, goal: str, result: str, met: bool) -> list[str]:
    return [what, goal, result, "met" if met else "**missed**"]


def grid_targets(op: str, shapes: Shapes) -> Iterator[list[str]]:
    grid, cells = GRIDS[op], [cell for row in shapes.values() for cell in row.values()]
    ratios = [cell.ratio for cell in cells if cell.ours["batch"] <= grid.mean_up_to]
    mean = geometric_mean(ratios)
    goal = f"geometric mean ≥ {TARGET_RATIO}× {grid.peer}, {grid.batch_name} ≤ {grid.mean_up_to}"
    yield target(f"`{op}`", goal, f"{mean:.3f}× over {len(ratios)} cells", mean >= TARGET_RATIO)
    under = sum(cell.ratio < grid.lowest for cell in cells)
    result = f"{under} of {len(cells)} are; the lowest is {min(c.ratio for c in cells):.2f}×"
    yield target(f"`{op}`", f"no cell under {grid.lowest:g}×", result, not under)


def case_targets(cells: Sequence[Cell]) -> Iterator[list[str]]:
    for cell in cells:
        share, op = cell.ours["copy_share"], cell.ours["op"]
        if op in AGAINST_PYTORCH and cell.peers:
            goal = f"≥ {TARGET_RATIO}× PyTorch, ≥ 90% of the copy rate, or ≤ 1.5 empty launches"
            met = cell.ratio >= TARGET_RATIO or share >= 0.9 or cell.launches <= 1.5
            yield target(
                cell.name, goal, f"{cell.ratio:.2f}×, {share:.0%}, {cell.launches:.2f}", met
            )
        elif (
            op in AGAINST_COPY
            and cell.ours["gb_per_s"] * cell.ours["median_us"] > LARGE_BYTES / 1e3
        ):
            yield target(cell.name, "≥ 80% of the copy rate", f"{share:.0%}", share >= 0.8)


def section(runs: Sequence[Record], cells: Sequence[Cell], grids: dict[str, Shapes]) -> list[str]:
    devices = {name: limits for run in runs for name, limits in run["devices"].items()}
    measured = (
        [name, f"{limits['copy_gb_per_s']:,.0f}", f"{limits['empty_launch_us']:.2f}"]
        for name, limits in devices.items()
    )
    lines = table(["Device and library", "Copy rate, GB/s", "Empty launch, µs"], measured)
    lines += ["![Each peer's time over ours](speed.svg)", "", "## Targets", ""]
    targets = [row for op, shapes in grids.items() for row in grid_targets(op, shapes)]
    lines += table(["What", "Target", "Measured", ""], [*targets, *case_targets(cells)])
    timed = {cell.ours["op"] for cell in cells}
    if absent := [op for op in (*GRIDS, *AGAINST_PYTORCH, *AGAINST_COPY) if op not in timed]:
        lines += [f"Not measured: {', '.join(f'`{op}`' for op in absent)}.", ""]
    if not any(run["complete"] for run in runs):
        lines += ["The run was cut short, so some cases may be missing.", ""]
    for op, shapes in grids.items():
        lines += [f"## {op} against {GRIDS[op].peer}", "", *grid_table(GRIDS[op], shapes)]
    shown = [cell for shapes in grids.values() for row in shapes.values() for cell in row.values()]
    lines += ["## The other cases", "", *case_table(cell for cell in cells if cell not in shown)]
    lines += ["## Where a peer wins", ""]
    lost = [cell for cell in cells if cell.peers and cell.ratio < 1]
    lines += case_table(lost) if lost else ["In none of these cases.", ""]
    failed = [r for run in runs for r in run["cases"] if r["verdict"] not in ("pass", "skip")]
    if failed:
        rows = ([f"`{r['id']}`", f"{r['impl']}:{r['kernel']}", r["lines"][0]] for r in failed)
        lines += ["## Failed, so not timed", "", *table(["Case", "Kernel", "Why"], rows)]
    return lines


def plot(cells: Sequence[Cell], grids: dict[str, Shapes], path: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "speed", "font.size": 9}
    figure = plt.figure(figsize=(10, 7), layout="constrained")
    top, bottom = figure.subfigures(2)
    for place, (op, shapes) in enumerate(grids.items(), 1):
        grid, panel = GRIDS[op], top.add_subplot(1, len(grids), place)
        for name, row in shapes.items():
            panel.semilogx(grid.batches, [row[b].ratio for b in grid.batches], "o-", label=name)
        panel.set(title=f"{op}: {grid.peer}'s time over ours", xlabel=grid.batch_name, ylim=0)
        panel.set_xticks(grid.batches, map(str, grid.batches))
        panel.minorticks_off()
        panel.axhline(1, color="black", linewidth=1)
        panel.legend(fontsize=7, ncols=2)
    small = [cell for cell in cells if cell.ours["op"] in AGAINST_PYTORCH and cell.peers][::-1]
    panel = bottom.add_subplot()
    bars = panel.barh([cell.ours["id"] for cell in small], [cell.ratio for cell in small])
    panel.bar_label(bars, fmt="%.2f", padding=2)
    panel.axvline(1, color="black", linewidth=1)
    panel.set(title="PyTorch's best time over ours")
    figure.savefig(path, metadata={"Date": None})


def main(paths: Sequence[str]) -> None:
    runs = [json.loads(Path(path).read_text()) for path in paths]
    cells = list({cell.ours["id"]: cell for run in runs for cell in cells_of(run)}.values())
    if not cells:
        sys.exit(f"no timing of --impl {OURS}; give the JSON files of `gate bench`")
    grids = {op: shapes for op in GRIDS if (shapes := full_rows(cells, op))}
    text = PAGE.read_text("utf-8")
    before, after = text[: text.index(BEGIN)], text[text.index(END) :]
    PAGE.write_text("\n".join([before + BEGIN, "", *section(runs, cells, grids), after]), "utf-8")
    plot(cells, grids, PAGE.with_suffix(".svg"))


if __name__ == "__main__":
    main(sys.argv[1:])
