"""The files that `gate run` leaves, and `gate report`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

from kernelgate.errors import GateError
from kernelgate.terminal import printable, say

from ..options import Options
from .document import Findings, describe_run, read_document
from .junit import junit
from .merge import alone, merge
from .page import page
from .summary import Report, gpu_of, tally
from .targets import write_reports

_MOST_FAILURES = 20


def write_results(options: Options, findings: Findings) -> None:
    """Write what --json, --junit and --html ask for.

    Call it with no findings before a run: that fails early on a bad path, and no earlier run's
    passes outlive one that is killed.
    """
    paths = {"json": options.json_path, "junit": options.junit_path, "html": options.html_path}
    if any(paths.values()):
        _write(alone(describe_run(options, findings)), paths, options.inputs())


def mark_incomplete(paths: Mapping[str, Path | None], inputs: Iterable[Path]) -> None:
    """For a command whose options are not known, as they could not be read."""
    _write(alone(describe_run(Options([], impl=""), Findings())), paths, inputs)


def report_on(results: Sequence[Path], junit_path: Path | None, html_path: Path | None) -> int:
    """Print the merged table, and give the exit status."""
    paths = {"junit": junit_path, "html": html_path}
    mark_incomplete(paths, results)
    try:
        report = merge([read_document(path) for path in results])
    except GateError as error:
        _write(Report([], [str(error)]), paths, results)
        raise
    say(*_lines(report))
    _write(report, paths, results)
    return report.exit_status


def _write(report: Report, paths: Mapping[str, Path | None], inputs: Iterable[Path]) -> None:
    forms = {"json": _json, "junit": junit, "html": page}
    texts = {form: (path, partial(forms[form], report)) for form, path in paths.items() if path}
    write_reports(texts, inputs)


def _json(report: Report) -> str:
    return report.documents[0].text(report.exit_status)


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
