"""The gate as tests in a user's own pytest suite."""

import fcntl
import hashlib
import json
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from os import PathLike, fspath
from pathlib import Path
from typing import NoReturn

import pytest

from kernelgate.catalog import load_catalog
from kernelgate.errors import GateError
from kernelgate.terminal import printable

from .causes import find_causes
from .commands import parse_run
from .console import failure_lines, lost_guard_lines
from .decision import conclude, fails
from .known_failures import read_known_failures
from .options import Options
from .plan import make_plan, selected
from .pool.runners import open_runner
from .pool.watch import exit_is_a_failure
from .results import Result, faults_at_exit
from .unmet import unmet_lines
from .verdict import run_task


class NotChecked(UserWarning):
    """Names the kernels and the guards that a `gate_tests` left out."""


@dataclass(frozen=True)
class _Running:
    run_case: Callable[[str], list[Result]]
    notes: Sequence[str]


def gate_tests(*arguments: str | PathLike[str]) -> Callable[..., None]:
    """A test for each case, given the arguments of `gate run`.

    test_mine = gate_tests("vectors/rmsnorm.h5", "--impl", "mine.py")
    """
    with _as_failure():
        options = replace(parse_run([fspath(argument) for argument in arguments]), shard=(1, 1))
        with selected(options) as selection:
            ids = list(dict.fromkeys(entry.id for _, entry in selection))
    # The worker starts with the first test, so that collecting needs no GPU.
    started: list[_Running | GateError] = []
    journals: dict[Path, _Journal] = {}

    @pytest.mark.parametrize("case_id", ids)
    def test(case_id: str, request: pytest.FixtureRequest) -> None:
        if not started:
            stack = ExitStack()
            stack.callback(started.clear)
            assert request.node.parent
            request.node.parent.addfinalizer(stack.close)
            try:
                started.append(stack.enter_context(_running(options)))
            except GateError as error:
                started.append(error)
        if (path := _journal_path(request)) not in journals:
            journals[path] = _Journal(path, _selected_cases(request.node))
        with _as_failure():
            if isinstance(running := started[0], GateError):
                raise running
            results = running.run_case(case_id)
            if (whole := journals[path].add(case_id, results)) is not None:
                if not whole:
                    raise GateError(f"no case passed: {options.impl} has no kernel for these tests")
                _tell(request, [*running.notes, *unmet_lines(whole), *lost_guard_lines(whole)])
                conclude(options, whole)
            _report(options, results)

    return test


@contextmanager
def _running(options: Options) -> Iterator[_Running]:
    known = read_known_failures(options.known_failures)
    if options.ops:
        load_catalog(options.ops)
    with open_runner(options) as runner, selected(options) as selection:
        with exit_is_a_failure(options):
            plan = make_plan(options, selection, runner.load())
        latest: list[Result] = []

        def run_case(case_id: str) -> list[Result]:
            """One result for each kernel."""
            own = [task for task in plan.tasks if task.entry.id == case_id]
            with exit_is_a_failure(options):
                finished = [run_task(runner, options, task, known) for task in own]
            results = [find_causes([one], options.ops)[0][0] for one in finished]
            latest[:] = results or latest
            return results

        yield _Running(run_case, plan.notes)
        if latest and (faults := faults_at_exit([runner.finish()], latest[0])):
            _fail(list(failure_lines(options, faults[0])))


class _Journal:
    """The results of one `gate_tests`, in a file that all of xdist's processes append to.

    Whichever test comes last sees them all, and fails if they prove nothing.
    """

    def __init__(self, path: Path, cases: Collection[str]) -> None:
        self._path, self._cases, self._offset = path, set(cases), 0
        self._results: dict[str, list[Result]] = {}

    def add(self, case_id: str, results: Sequence[Result]) -> list[Result] | None:
        """The results of all the selected cases, once there are all."""
        line = json.dumps([case_id, [result.record() for result in results]])
        with self._path.open("a+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.write(f"{line}\n".encode())
            file.seek(self._offset)
            for name, records in map(json.loads, file.readlines()):
                self._results[name] = [Result(**record) for record in records]
            self._offset = file.tell()
        if not self._results.keys() >= self._cases:
            return None
        return [result for own in self._results.values() for result in own]


def _journal_path(request: pytest.FixtureRequest) -> Path:
    folder = request.getfixturevalue("tmp_path_factory").getbasetemp()
    if hasattr(request.config, "workerinput"):  # xdist gives each process a folder in the run's
        folder = folder.parent
    key = hashlib.sha256(f"{request.path} {_function_id(request.node)}".encode()).hexdigest()
    return folder / f"kernelgate-{key}.jsonl"


def _function_id(test: pytest.Function) -> str:
    """The test's id without its case."""
    assert test.parent
    return f"{test.parent.nodeid}::{test.originalname}"


def _selected_cases(test: pytest.Function) -> list[str]:
    """Those of this `gate_tests` that pytest will run. Each of xdist's processes knows them all."""
    return [
        str(item.callspec.params["case_id"])
        for item in test.session.items
        if isinstance(item, pytest.Function)
        and (item.parent, item.originalname) == (test.parent, test.originalname)
        and not _is_marked_to_skip(item)
    ]


def _is_marked_to_skip(test: pytest.Function) -> bool:
    """A condition in a string counts as false, since only pytest can evaluate it."""
    marks = test.iter_markers("skipif")
    conditions = [c for mark in marks for c in mark.args or [mark.kwargs.get("condition", True)]]
    return bool(test.get_closest_marker("skip")) or any(
        condition for condition in conditions if not isinstance(condition, str)
    )


def _tell(request: pytest.FixtureRequest, lines: Sequence[str]) -> None:
    """In the summary of warnings, which xdist passes on. `warnings.warn` would fail -W error."""
    if lines:
        text = "\n".join(map(printable, lines))
        message = warnings.WarningMessage(NotChecked(text), NotChecked, str(request.path), 0)
        about = {"when": "runtest", "nodeid": _function_id(request.node), "location": None}
        hook = request.config.hook.pytest_warning_recorded
        hook.call_historic(kwargs={"warning_message": message, **about})


def _report(options: Options, results: Sequence[Result]) -> None:
    if not results:
        pytest.skip(f"{options.impl} has no kernel for this operation and the case's profiles")
    if failed := [result for result in results if fails(result, options.strict)]:
        _fail([line for result in failed for line in failure_lines(options, result)])
    if known := [result.known_failure for result in results if result.status == "known"]:
        pytest.xfail(printable(str(known[0])))
    if all(result.verdict == "skip" for result in results):
        pytest.skip(printable(results[0].lines[0]))


def _fail(lines: Sequence[str]) -> NoReturn:
    raise pytest.fail.Exception("\n".join(map(printable, lines)), pytrace=False) from None


@contextmanager
def _as_failure() -> Iterator[None]:
    try:
        yield
    except GateError as error:
        _fail([f"gate: {error}", *getattr(error, "__notes__", ())])
