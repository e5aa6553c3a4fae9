"""A report as one web page, with no script and nothing to fetch."""

import base64
import itertools
import struct
import zlib
from collections.abc import Iterator, Sequence
from importlib.resources import files
from xml.etree.ElementTree import Element, tostring

from kernelgate.error_map import SHADES, ErrorMap
from kernelgate.terminal import count, plural

from ..results import Result
from .markup import tag
from .summary import (
    Report,
    explanation,
    gpu_of,
    grouped,
    provenance,
    tally,
)

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_MOST_OPEN = 10
_NEAR_THE_BOUND = "Where a bound is little more than the last rounding, a right kernel nears 100%."


def page(report: Report) -> str:
    style = files(__package__).joinpath("page.css").read_text()
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", content=_POLICY, **{"http-equiv": "Content-Security-Policy"}),
        tag("meta", name="viewport", content="width=device-width"),
        tag("title", f"kernelgate: {report.verdict}"),
        tag("style", *style.splitlines()),
    )
    root = tag("html", head, tag("body", *_body(report)), lang="en")
    return f"<!DOCTYPE html>\n{tostring(root, encoding='unicode', method='html')}\n"


def _body(report: Report) -> Iterator[Element]:
    yield tag(
        "header",
        tag("h1", report.verdict),
        tag("p", f"kernelgate: {tally(report.cases) or 'no case ran'}"),
        *(tag("p", problem, class_="problem") for problem in report.problems),
        *(tag("p", note, class_="note") for note in report.notes),
        class_=report.verdict.lower(),
    )
    if failures := report.failures:
        yield tag("h2", "Failures")
        yield from _failures(failures)
    if report.cases:
        yield from (tag("h2", "Operation by GPU"), _table(report))
        yield tag("h2", "Every case, and how much of its bound it used")
        yield tag("p", _NEAR_THE_BOUND, class_="note")
        for op, cases in sorted(grouped(report.cases, lambda case: case.op).items()):
            yield _cases(op, cases)
    yield tag("h2", "Runs")
    for document in report.documents:
        rows = (tag("tr", tag("th", name), tag("td", text)) for name, text in provenance(document))
        title = f"{document.name}, on {document.host}"
        yield _details([tag("b", title)], [tag("table", *rows)], len(report.documents) == 1)


def _details(summary: Sequence[Element], content: Sequence[Element], is_open: bool) -> Element:
    return tag("details", tag("summary", *summary), *content, **({"open": ""} if is_open else {}))


def _failures(failures: Sequence[Result]) -> Iterator[Element]:
    """The case that stands for each cause is open, as in the terminal; the others fold up."""
    kinds = grouped(failures, lambda c: (c.op, c.kernel, gpu_of(c.device), c.verdict, c.looks_like))
    places = itertools.count()
    for kind in kinds.values():
        leading = [case for case in kind if case.rerun] or kind[:1]
        yield from (_failure(case, next(places) < _MOST_OPEN) for case in leading)
        shown = set(map(id, leading))
        if others := [case for case in kind if id(case) not in shown]:
            title = tag("span", f"{count(len(others), 'more failure')} of {kind[0].op}")
            yield tag("div", _details([title], [_failure(c) for c in others], False), class_="more")


def _failure(case: Result, is_open: bool = False) -> Element:
    where = f"{case.impl}:{case.kernel}, profile {case.profile}, on {case.device}; {case.file}"
    text = tag("div", tag("pre", *explanation(case)), tag("p", where, class_="note"))
    picture = [_figure(case.error_map)] if case.error_map else []
    summary = [_badge(case), tag("code", case.id)]
    return _details(summary, [tag("div", text, *picture, class_="failure")], is_open)


def _figure(errors: ErrorMap) -> Element:
    name = f"{errors['output']}{errors['shape']}"
    if errors["cells"]:
        *down, across = map(plural, errors["axes"] or ["element"])
        ways = [f"{' by '.join(down)} down"] * bool(down) + [f"{across} across"]
        caption = f"{name}: {', '.join(ways)}. The darker the red, the more is wrong."
    else:
        caption = f"{name}: no element is out of bounds; the fault is spread over all of them."
    source = base64.b64encode(_png(errors["cells"] or ["1"])).decode()
    image = tag("img", src=f"data:image/png;base64,{source}", alt=f"where {name} is wrong")
    return tag("figure", image, tag("figcaption", caption))


def _png(cells: Sequence[str]) -> bytes:
    """One pixel a cell. A right cell is transparent, and the least fault is already a clear red."""
    reds = [(245 - 9 * n, 150 - 14 * n, 130 - 11 * n) for n in range(SHADES + 1)]
    chunks = (
        b"IHDR" + struct.pack(">IIBBBBB", len(cells[0]), len(cells), 8, 3, 0, 0, 0),
        b"PLTE" + b"".join(map(bytes, reds)),
        b"tRNS\0",
        b"IDAT" + zlib.compress(b"".join(bytes([0, *map(int, row)]) for row in cells)),
        b"IEND",
    )
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in chunks
    )


def _table(report: Report) -> Element:
    columns, rows = report.table()
    return tag(
        "table",
        tag("tr", *(tag("th", name) for name in ("operation", *columns))),
        *(tag("tr", tag("th", op), *map(_cell, cells)) for op, cells in rows.items()),
        class_="matrix",
    )


def _cell(cases: Sequence[Result]) -> Element:
    passed = any(case.verdict == "pass" for case in cases)
    kind = "fail" if any(case.failed for case in cases) else "pass" if passed else "skip"
    return tag("td", tally(cases) or "not run", class_=kind)


def _cases(op: str, cases: Sequence[Result]) -> Element:
    """Failures first, then whatever came nearest to failing."""
    ordered = sorted(cases, key=lambda case: (not case.failed, -(case.used or 0)))
    rows = [
        tag(
            "tr",
            tag("td", _badge(case)),
            tag("td", tag("code", case.id), title=case.hazard),
            tag("td", *_share(case), class_="share"),
            tag("td", f"{case.kernel}, {case.profile}, {gpu_of(case.device)}", class_="note"),
        )
        for case in ordered
    ]
    shares = [case.used or 0 for case in cases if case.verdict == "pass"]
    nearest = f"; the nearest pass used {max(shares):.0%}" if shares else ""
    summary = [tag("b", op), tag("span", tally(cases) + nearest)]
    return _details(summary, [tag("table", *rows)], len(cases) <= _MOST_OPEN)


def _share(case: Result) -> list[Element]:
    if case.used is None or case.used == float("inf"):
        return [tag("span", case.lines[0])]
    times = f"{case.used:,.0f}x" if 100 <= case.used < 1e9 else f"{case.used:.3g}x"
    words = f"{case.used:.0%}" if case.used <= 1 else times
    bar = tag("i", style=f"width:{min(case.used, 1):.0%}", class_="over" * (case.used > 1))
    return [tag("span", bar, class_="bar"), tag("span", words)]


def _badge(case: Result) -> Element:
    kind = "fail" if case.failed else "pass" if case.verdict == "pass" else "skip"
    return tag("span", case.status, class_=f"badge {kind}")
