"""The files that `gate run` leaves, and `gate report`."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from kernelgate.errors import GateError
from kernelgate.files import write_report
from kernelgate.terminal import printable, say

from ..options import Options
from ..plan import Task
from ..results import Result
from .document import describe_run, read_document
from .junit import junit
from .merge import alone, merge
from .page import page
from .summary import Report, gpu_of, tally

_MOST_FAILURES = 20


def write_results(
    options: Options, planned: Sequence[Task] = (), results: Sequence[Result] = ()
) -> None:
    """Write what --json, --junit and --html ask for. `planned` has the tasks of all shards.

    Call it with the options alone before a run: that fails early on a bad path, and no earlier
    run's passes outlive one that breaks off.
    """
    if options.json_path or options.junit_path or options.html_path:
        document = describe_run(options, planned, results)
        if options.json_path:
            write_report(options.json_path, "--json", document.text())
        _render(alone(document), options.junit_path, options.html_path)


def report_on(paths: Sequence[Path], junit_path: Path | None, html_path: Path | None) -> int:
    """Print the merged table, and give the exit status."""
    try:
        report = merge([read_document(path) for path in paths])
    except GateError as error:
        _render(Report([], [str(error)]), junit_path, html_path)
        raise
    _render(report, junit_path, html_path)
    say(*_lines(report))
    return report.exit_status


def _render(report: Report, junit_path: Path | None, html_path: Path | None) -> None:
    if junit_path:
        write_report(junit_path, "--junit", junit(report))
    if html_path:
        write_report(html_path, "--html", page(report))


def _lines(report: Report) -> Iterator[str]:
    failures = report.failures
    for case in failures[:_MOST_FAILURES]:
        yield f"{case.verdict.upper():5} {case.id} on {gpu_of(case.device)}   {case.lines[0]}"
    if len(failures) > _MOST_FAILURES:
        yield f"... and {len(failures) - _MOST_FAILURES:,} more, which --html shows"
    columns, cells = report.table()
    rows = [["operation", *columns]]
    rows += [[op, *(tally(cases) or "not run" for cases in row)] for op, row in cells.items()]
    widths = [max(len(printable(text)) for text in column) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "   ".join(map(str.ljust, map(printable, row), widths)).rstrip()
    yield from (f"note: {note}" for note in report.notes)
    yield from (f"problem: {problem}" for problem in report.problems)
    yield f"{report.verdict}: {tally(report.cases) or 'no case ran'}"
