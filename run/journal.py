"""A pytest plugin that follows each `gate_tests` to its last test, across xdist's processes.

Whichever test ends last fails if they all prove nothing, even if it is one that the user's own mark
or fixture skips. PYTEST_DONT_REWRITE, since it is imported before it is registered.
"""

import fcntl
import hashlib
import json
import warnings
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import pytest

from kernelgate.errors import GateError
from kernelgate.terminal import printable

from .console import lost_guard_lines
from .decision import conclude
from .options import Options
from .results import Result
from .unmet import unmet_lines

# A condition in a string is the one place where pytest hands a test its `config` before any skip.
with_plugin = pytest.mark.skipif(f"config.pluginmanager.import_plugin({__name__!r})", reason="")
_JOURNALS = pytest.StashKey[dict[str, "_Journal"]]()


class NotChecked(UserWarning):
    """Names the kernels and the guards that a `gate_tests` left out."""


class _Journal:
    def __init__(self, test: pytest.Function) -> None:
        self._cases = {
            _case_of(item)
            for item in test.session.items  # each of xdist's processes knows them all
            if isinstance(item, pytest.Function) and _function_id(item) == _function_id(test)
        }
        self._offset = 0
        self._notes: list[str] = []
        self._results: dict[str, list[Result] | None] = {}  # None if its test did not run

    def add(
        self, test: pytest.Function, results: Sequence[Result] | None, notes: Sequence[str]
    ) -> None:
        """Raises GateError if this is the last test, and the tests prove nothing."""
        records = None if results is None else [result.record() for result in results]
        entries: list[Any] = [[_case_of(test), records, notes]]
        key = hashlib.sha256(f"{test.path} {_function_id(test)}".encode()).hexdigest()
        with shared_file(test.config, f"{key}.jsonl") as file:
            if file:
                file.write(f"{json.dumps(entries[0])}\n".encode())
                file.seek(self._offset)
                entries, self._offset = list(map(json.loads, file.readlines())), file.tell()
        for case_id, own, more in entries:
            self._results[case_id] = own and [Result(**record) for record in own]
            self._notes += more
        ran = [own for own in self._results.values() if own is not None]
        if ran and self._results.keys() >= self._cases:
            self._conclude(test, [result for own in ran for result in own])

    def has(self, test: pytest.Function) -> bool:
        return _case_of(test) in self._results

    def _conclude(self, test: pytest.Function, whole: Sequence[Result]) -> None:
        options: Options = test.obj.gate_options
        if not whole:
            raise GateError(f"no case passed: {options.impl} has no kernel for these tests")
        _tell(test, [*dict.fromkeys(self._notes), *unmet_lines(whole), *lost_guard_lines(whole)])
        conclude(options, whole)


def journal_of(test: pytest.Function) -> _Journal:
    journals = test.session.stash.setdefault(_JOURNALS, {})
    if (name := _function_id(test)) not in journals:
        journals[name] = _Journal(test)
    return journals[name]


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(
    item: pytest.Item,
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if report.skipped and isinstance(item, pytest.Function) and hasattr(item.obj, "gate_options"):
        try:
            if not (journal := journal_of(item)).has(item):
                journal.add(item, None, ())
        except GateError as error:
            report.outcome, report.longrepr = "failed", "\n".join(error_lines(error))
    return report


@contextmanager
def shared_file(config: pytest.Config, name: str) -> Iterator[IO[bytes] | None]:
    """A file that xdist's processes hold one at a time; None if there is only this process."""
    if not (hasattr(config, "workerinput") and config.option.basetemp):
        yield None
        return
    folder = Path(config.option.basetemp).parent  # each process has a folder in the run's
    with (folder / f"kernelgate-{name}").open("a+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield file


def error_lines(error: GateError) -> list[str]:
    return list(map(printable, [f"gate: {error}", *getattr(error, "__notes__", ())]))


def _case_of(test: pytest.Function) -> str:
    return str(test.callspec.params["case_id"])


def _function_id(test: pytest.Function) -> str:
    """The test's id without its case."""
    assert test.parent
    return f"{test.parent.nodeid}::{test.originalname}"


def _tell(test: pytest.Function, lines: Sequence[str]) -> None:
    """In the summary of warnings, which xdist passes on. `warnings.warn` would fail -W error."""
    if lines:
        text = "\n".join(map(printable, lines))
        message = warnings.WarningMessage(NotChecked(text), NotChecked, str(test.path), 0)
        about = {"when": "runtest", "nodeid": _function_id(test), "location": None}
        hook = test.config.hook.pytest_warning_recorded
        hook.call_historic(kwargs={"warning_message": message, **about})
