"""Rewrites the figures and the plot of docs/speed.md from the results of `make bench`.

python benchmarks/speed_page.py BENCH.json...
"""

import json
import re
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean
from string import ascii_lowercase
from typing import Any, TypeVar

PAGE = Path(__file__).parent.parent / "docs" / "speed.md"
OURS = "cuda"
TARGET_RATIO, TARGET_SHARE = 2, 0.85
CLOSE, BEHIND = 1.03, 0.97
Record = dict[str, Any]  # of the JSON
Item, Key = TypeVar("Item"), TypeVar("Key", bound=Hashable)

# Each table's title and what its columns count, with its operations.
TABLES = {
    ("Products and experts", "Rows of x"): ("gemm", "scaled_gemm", "int4_gemm", "fp4_gemm", "moe"),
    ("`act`", "Rows of x"): ("act",),
    ("`matvec`", "Rows of x"): ("matvec",),
    ("Attention", "Sequences x queries x keys"): ("attention", "paged_attention", "mla"),
    ("Sampling and `softmax`", "Rows"): ("filter_logits", "sample", "softmax"),
    ("Recurrences", "Sequences x tokens"): ("gated_delta_rule", "causal_conv1d"),
    ("The small operations", "Tokens"): (
        *("scaled_quant", "glu", "merge_attention", "kv_append", "rmsnorm", "rope", "rope_apply"),
        *("router", "layer_norm", "gated_rmsnorm", "sigmoid_gate", "activate"),
    ),
    ("`dequantize`", "Type"): ("dequantize",),
}
OPERATIONS = [op for ops in TABLES.values() for op in ops]


@dataclass(frozen=True)
class Cell:
    """Our time for one case, and the peers' times from the same run."""

    op: str
    model: str
    row: str
    column: str
    ours: Record
    peers: Sequence[Record]

    @property
    def is_tuned(self) -> bool:
        return self.model == "tuned"

    @property
    def peer(self) -> Record:
        return min(self.peers, key=lambda record: record["median_us"])

    @property
    def peer_chain_us(self) -> float:
        return min(record["chain_us"] for record in self.peers)

    @property
    def ratio(self) -> float:
        return self.peer["median_us"] / self.ours["median_us"]

    @property
    def chain_ratio(self) -> float:
        return self.peer_chain_us / self.ours["chain_us"]

    @property
    def target_us(self) -> float:
        by_peer = self.peer["median_us"] / TARGET_RATIO if self.peers else 0
        return max(by_peer, self.ours["limit_us"] / TARGET_SHARE)

    @property
    def target_share(self) -> float:
        return self.target_us / self.ours["median_us"]


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def cells_of(runs: Sequence[Record]) -> list[Cell]:
    """Each side's fastest kernel counts. Of a case that several runs have, the last counts."""
    cells = {}
    for run in runs:
        # Another method holds the host's time too, which would wrong that side.
        timed = (record for record in run["cases"] if record.get("method") == "graph replay")
        for case_id, records in grouped(timed, lambda record: record["id"]).items():
            op, model, row, column = case_id.split("/")
            peers = [record for record in records if record["impl"] != OURS]
            if own := [record for record in records if record["impl"] == OURS]:
                ours = min(own, key=lambda record: record["median_us"])
                cells[case_id] = Cell(op, model, row, column, ours, peers)
    return sorted(cells.values(), key=lambda c: (OPERATIONS.index(c.op), natural(c.row)))


def natural(text: str) -> list[tuple[int, str]]:
    """Sorts by the value of each number."""
    return [(int(digits or 0), rest) for digits, rest in re.findall(r"(\d*)(\D*)", text)]


def column_order(column: str) -> tuple[bool, list[tuple[int, str]]]:
    """Prompts come after decoding, whose second size is 1."""
    return column.split("x")[1:2] not in ([], ["1"]), natural(column)


def table(titles: Sequence[object], rows: Iterable[Sequence[object]]) -> list[str]:
    lines = [titles, ["---"] * len(titles), *rows]
    return [*("| " + " | ".join(map(str, line)) + " |" for line in lines), ""]


def micros(time: float) -> str:
    return f"{time:.{2 if time < 10 else 1 if time < 100 else 0}f}"


def times(record: Record, chain_us: float) -> str:
    return f"{micros(record['median_us'])} ({micros(chain_us)})"


def ratio_text(ratio: float) -> str:
    return f"**{ratio:.2f}**" if ratio < BEHIND else f"{ratio:.2f}"


def devices(runs: Sequence[Record]) -> list[str]:
    found = {name: limits for run in runs for name, limits in run["devices"].items()}
    rows = (
        [
            name,
            f"{limits['copy_gb_per_s']:,.0f}",
            " / ".join(
                f"{limits['product_tflop_per_s'].get(b, 0):,.0f}" for b in ("8", "16", "32")
            ),
            f"{limits['empty_launch_us']:.2f}",
        ]
        for name, limits in found.items()
    )
    titles = "Device and library", "Copy, GB/s", "Products in 8 / 16 / 32 bits, TFLOP/s"
    return table([*titles, "Empty launch, µs"], rows)


def means(cells: Sequence[Cell]) -> list[str]:
    """The number of cells, their ratio and its lowest, and their share of the target."""
    if not cells:
        return [""] * 4
    ratios = [cell.ratio for cell in cells if cell.peers]
    against = [ratio_text(mean(ratios)) if ratios else "" for mean in (geometric_mean, min)]
    return [str(len(cells)), *against, f"{geometric_mean(c.target_share for c in cells):.0%}"]


def summary_row(op: str, cells: Sequence[Cell]) -> list[str]:
    tuned, others = ([cell for cell in cells if cell.is_tuned == kind] for kind in (True, False))
    chains = [cell.chain_ratio for cell in tuned if cell.peers]
    shares = [cell.ours["limit_share"] for cell in tuned]
    return [
        f"`{op}`",
        *means(tuned),
        f"{geometric_mean(shares):.0%}" if shares else "",
        ratio_text(geometric_mean(chains)) if chains else "",
        *means(others),
    ]


def close_rows(cells: Sequence[Cell]) -> Iterator[list[str]]:
    close = (cell for cell in cells if cell.peers and cell.ratio < CLOSE)
    for op, own in grouped(close, lambda cell: cell.op).items():
        rows = grouped(own, lambda c: c.row if c.is_tuned else f"{c.model}'s {c.row}")
        listed = (
            f"{name}: " + ", ".join(f"{ratio_text(c.ratio)} at {c.column}" for c in some)
            for name, some in rows.items()
        )
        yield [f"`{op}`", "; ".join(listed)]


def failure_rows(runs: Sequence[Record]) -> Iterator[list[str]]:
    failed = (r for run in runs for r in run["cases"] if r["verdict"] not in ("pass", "skip"))
    for kernel, own in grouped(failed, lambda r: f"{r['impl']} `{r['kernel']}`").items():
        why = re.sub(r"[`|\s]+", " ", own[0]["lines"][0])
        yield [kernel, str(len(own)), f"`{own[0]['id']}`: `{why}`"]


def summary(runs: Sequence[Record]) -> Iterator[str]:
    cells = cells_of(runs)
    yield from devices(runs)
    if not all(run["complete"] for run in runs):
        yield from ["The run was cut short, so some cells are missing.", ""]
    own = ["Cells", "Ratio", "Lowest", "Of target"]
    yield from table(
        ["Operation", *own, "Of limit", "Ratio in a chain", "Other models' cells", *own[1:]],
        (summary_row(*pair) for pair in grouped(cells, lambda cell: cell.op).items()),
    )
    yield from ["![Each cell's ratio, and its share of the target](speed.svg)", ""]
    yield from ["## Where a peer is close or ahead", ""]
    close = list(close_rows(cells))
    titles = "Operation", f"Cells with a ratio under {CLOSE}"
    yield from table(titles, close) if close else ["In no cell.", ""]
    if failed := list(failure_rows(runs)):
        yield from table(["Failed the gate, so not timed", "Cells", "The first"], failed)


def three_lines(cells: Sequence[Cell], columns: Sequence[str], *, with_op: bool) -> list[list[str]]:
    """Ours, the fastest peer, and the yardsticks. Letters tell several peers apart."""

    def peer_name(cell: Cell) -> str:
        return f"{cell.peer['impl']} `{cell.peer['kernel']}`, `{cell.peer['profile']}`"

    names = list(grouped((cell for cell in cells if cell.peers), peer_name))
    letters = dict(zip(names, ascii_lowercase if names[1:] else [""], strict=False))

    def ours(cell: Cell) -> str:
        return times(cell.ours, cell.ours["chain_us"]) + "°" * cell.ours["in_cache"]

    def theirs(cell: Cell) -> str:
        if not cell.peers:
            return ""
        return f"{times(cell.peer, cell.peer_chain_us)} {letters[peer_name(cell)]}".strip()

    def yardsticks(cell: Cell) -> str:
        ratio = ratio_text(cell.ratio) if cell.peers else "-"
        return f"{ratio}; {micros(cell.ours['limit_us'])}; {micros(cell.target_us)}"

    first, by_column = cells[0], {cell.column: cell for cell in cells}
    peers = "; ".join(f"{letters[name]}: {name}".removeprefix(": ") for name in names)
    profiles = " or ".join(grouped(cells, lambda cell: f"`{cell.ours['profile']}`"))
    lines = (
        (f"`{first.op}` " * with_op + first.row, f"ours, {profiles}", ours),
        ("", peers or "no peer", theirs),
        ("", "ratio; limit; target", yardsticks),
    )
    return [
        [name, side, *(text(by_column[c]) if c in by_column else "" for c in columns)]
        for name, side, text in lines
    ]


def details(runs: Sequence[Record]) -> Iterator[str]:
    cells = [cell for cell in cells_of(runs) if cell.is_tuned]
    for (title, counted), ops in TABLES.items():
        if own := [cell for cell in cells if cell.op in ops]:
            columns = sorted({cell.column for cell in own}, key=column_order)
            rows = grouped(own, lambda cell: (cell.op, cell.row)).values()
            lines = (one for row in rows for one in three_lines(row, columns, with_op=len(ops) > 1))
            yield from [f"### {title}", "", *table(["", counted, *columns], lines)]


def rewritten(text: str, runs: Sequence[Record]) -> str:
    for write in summary, details:
        begin = f"<!-- benchmarks/speed_page.py writes the {write.__name__} from here -->"
        start = text.index(begin) + len(begin)
        end = text.index("<!-- to here -->", start)
        text = "\n".join([text[:start], "", *write(runs), text[end:]])
    return text


def plot(cells: Sequence[Cell], path: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "speed", "font.size": 9}
    ops = list(grouped(cells, lambda cell: cell.op))
    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 7), sharey=True, layout="constrained")
    for is_tuned, label, shift in (True, "tuned on", -0.15), (False, "other models", 0.15):
        own = [cell for cell in cells if cell.is_tuned == is_tuned]
        for panel, points in (
            (left, [(cell.ratio, cell.op) for cell in own if cell.peers]),
            (right, [(cell.target_share, cell.op) for cell in own]),
        ):
            places = [ops.index(op) + shift for _, op in points]
            panel.plot([x for x, _ in points], places, "o", markersize=4, alpha=0.6, label=label)
    for panel, title in (left, "The fastest peer's time"), (right, "The target"):
        panel.set_xscale("log", base=2)
        panel.set_title(f"{title} over our time")
        panel.xaxis.set_major_formatter("{x:g}")
        panel.axvline(1, color="black", linewidth=1)
        panel.grid(alpha=0.3)
    left.set_yticks(range(len(ops)), ops)
    left.invert_yaxis()
    figure.legend(*left.get_legend_handles_labels(), loc="outside lower center", ncols=2)
    figure.savefig(path, metadata={"Date": None})


def main(paths: Sequence[str]) -> None:
    runs = [json.loads(Path(path).read_text("utf-8")) for path in paths]
    if not (cells := cells_of(runs)):
        sys.exit(f"no timing of --impl {OURS}; give the JSON files of `make bench`")
    PAGE.write_text(rewritten(PAGE.read_text("utf-8"), runs), "utf-8")
    plot(cells, PAGE.with_suffix(".svg"))


if __name__ == "__main__":
    main(sys.argv[1:])
