"""Rewrites the figures and the plot of docs/speed.md from the results of `make bench`.

python benchmarks/speed_page.py BENCH.json...
"""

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
BEGIN_ATTENTION = "<!-- benchmarks/speed_page.py writes attention from here -->"
ATTENTION = ("attention", "paged_attention", "mla", "merge_attention", "kv_append")
OURS = "cuda"
Record = dict[str, Any]  # of the JSON


@dataclass(frozen=True)
class Grid:
    """The table of an operation with weights."""

    peer: str
    weights: Sequence[str]
    batch_name: str
    batches: Sequence[int]


GRIDS = {
    "act": Grid(
        peer="exllamav3",
        weights=("mcg-2bit 5120x17408", "mcg-3bit 17408x5120", "mcg-2bit 2048x1024"),
        batch_name="M",
        batches=(1, 8, 16, 32, 64, 128, 512, 2048),
    ),
    "matvec": Grid(
        peer="ggml",
        weights=(
            *(f"{qtype} 4096x14336" for qtype in ("q3_K", "q4_K", "q5_K", "q6_K", "q8_0")),
            "q4_K 8192x2048",
        ),
        batch_name="n",
        batches=(1, 2, 4, 8, 16, 32, 128, 512),
    ),
}
SMALL_OPERATIONS = ("router", "rmsnorm", "softmax", "rope", "rope_apply", "dequantize")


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


def table(titles: Sequence[object], rows: Iterable[Sequence[object]]) -> list[str]:
    lines = [titles, ["---"] * len(titles), *rows]
    return [*("| " + " | ".join(map(str, line)) + " |" for line in lines), ""]


def time_text(record: Record) -> str:
    time = record["median_us"]
    decimals = 2 if time < 10 else 1 if time < 100 else 0
    return f"{time:.{decimals}f}" + " (events)" * (record["method"] == "events")


def ratio_text(cell: Cell) -> str:
    return f"**{cell.ratio:.2f}**" if cell.ratio < 1 else f"{cell.ratio:.2f}"


def mean_text(cells: Sequence[Cell]) -> str:
    ratios = [cell.ratio for cell in cells]
    mean, lowest = geometric_mean(ratios), min(ratios)
    return f"{len(ratios)} ratios, with a geometric mean of {mean:.2f}; the lowest is {lowest:.2f}."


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
    titles = ["Case", "Ours", "PyTorch", "Ratio", "Of the copy rate", "Empty launches"]
    rows = ([*case_row(c), f"{c.ours['copy_share']:.0%}", f"{c.launches:.2f}"] for c in cells)
    return table(titles, rows)


def device_table(runs: Sequence[Record]) -> list[str]:
    devices = {name: limits for run in runs for name, limits in run["devices"].items()}
    rows = (
        [name, f"{limits['copy_gb_per_s']:,.0f}", f"{limits['empty_launch_us']:.2f}"]
        for name, limits in devices.items()
    )
    return table(["Device and library", "Copy rate, GB/s", "Empty launch, µs"], rows)


def devices(runs: Sequence[Record]) -> Iterator[str]:
    yield from device_table(runs)
    if not any(run["complete"] for run in runs):
        yield from ["The run was cut short, so cases may be missing.", ""]


def failures(runs: Sequence[Record], level: str) -> Iterator[str]:
    if failed := [r for run in runs for r in run["cases"] if r["verdict"] not in ("pass", "skip")]:
        rows = ([f"`{r['id']}`", f"{r['impl']}:{r['kernel']}", r["lines"][0]] for r in failed)
        yield from [f"{level} Failed, so not timed", "", *table(["Case", "Kernel", "Why"], rows)]


def small_cells(cells: Iterable[Cell]) -> list[Cell]:
    return [cell for cell in cells if cell.op in SMALL_OPERATIONS and not cell.model]


def section(runs: Sequence[Record]) -> Iterator[str]:
    cells = cells_of(runs)
    shown = small_cells(cells)
    yield from devices(runs)
    yield from ["![Each peer's time over ours](speed.svg)", ""]
    for op, grid in GRIDS.items():
        if timed := in_grid(cells, op):
            yield from [f"## {op}", "", mean_text(timed), ""]
            yield from grid_table(grid, timed, batching=op == "matvec")
    yield from ["## The small operations", "", *small_table(shown)]

    yield from ["## Other shapes", "", "The kernels were not tuned on these.", ""]
    for op, grid in GRIDS.items():
        if timed := of_other_models(cells, op):
            yield from [f"`{op}`: {mean_text(timed)}", "", *grid_table(grid, timed)]
        shown += timed + in_grid(cells, op)
    yield from case_table(cell for cell in cells if cell not in shown)

    lost = [cell for cell in cells if cell.peers and cell.ratio < 1]
    yield from ["## Where a peer wins", "", *(case_table(lost) if lost else ["In no case.", ""])]
    yield from failures(runs, "##")


def attention_row(cell: Cell) -> list[str]:
    ours, peer = cell.ours, cell.peers and cell.peer
    name = re.sub(r"/[^/]+/model/", " ", ours["id"]).removesuffix("/bf16-cache")
    return [
        f"`{name}`" + " (in cache)" * ours["in_cache"],
        time_text(ours),
        f"{time_text(peer)} {peer['impl']} `{peer['kernel']}`" if peer else "",
        ratio_text(cell) if peer else "",
        f"{ours['copy_share']:.0%}",
        f"{ours['tflop_per_s']:.0f}" if ours.get("tflop_per_s") else "",
    ]


def attention_section(runs: Sequence[Record]) -> Iterator[str]:
    cells = sorted(cells_of(runs), key=lambda cell: ATTENTION.index(cell.op))
    yield from devices(runs)
    if compared := [cell for cell in cells if cell.peers]:
        yield from [mean_text(compared), ""]
    titles = ["Case", "Ours", "Fastest peer", "Ratio", "Of the copy rate", "TFLOP/s"]
    yield from table(titles, map(attention_row, cells))
    yield from failures(runs, "###")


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


def part_of(runs: Sequence[Record], *, attention: bool) -> list[Record]:
    """The runs that have attention's cases, or the others, with those alone."""
    parts = (
        run | {"cases": [r for r in run["cases"] if (r["op"] in ATTENTION) == attention]}
        for run in runs
    )
    return [part for part in parts if part["cases"]]


def rewritten(text: str, runs: Sequence[Record]) -> str:
    """A part of the page keeps its figures if the runs have none for it."""
    for begin, write in (BEGIN, section), (BEGIN_ATTENTION, attention_section):
        if cells_of(part := part_of(runs, attention=write is attention_section)):
            start = text.index(begin) + len(begin)
            text = "\n".join([text[:start], "", *write(part), text[text.index(END, start) :]])
    return text


def main(paths: Sequence[str]) -> None:
    runs = [json.loads(Path(path).read_text("utf-8")) for path in paths]
    if not cells_of(runs):
        sys.exit(f"no timing of --impl {OURS}; give the JSON files of `gate bench`")
    PAGE.write_text(rewritten(PAGE.read_text("utf-8"), runs), "utf-8")
    if cells := cells_of(part_of(runs, attention=False)):
        plot(cells, PAGE.with_suffix(".svg"))


if __name__ == "__main__":
    main(sys.argv[1:])
