"""The gate as tests in a user's own pytest suite."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from os import PathLike, fspath
from typing import NoReturn

import pytest

from kernelgate.catalog import load_catalog
from kernelgate.errors import GateError
from kernelgate.terminal import printable

from .causes import find_causes
from .commands import parse_run
from .console import failure_lines
from .known_failures import read_known_failures
from .options import Options
from .plan import make_plan, selected
from .pool.runners import open_runner
from .results import Result
from .verdict import run_task

RunCase = Callable[[str], list[Result]]


def gate_tests(*arguments: str | PathLike[str]) -> Callable[..., None]:
    """A test for each case, given the arguments of `gate run`.

    test_mine = gate_tests("vectors/rmsnorm.h5", "--impl", "mine.py")
    """
    with _as_failure():
        options = parse_run([fspath(argument) for argument in arguments])
        with selected(options) as selection:
            ids = list(dict.fromkeys(entry.id for _, entry in selection))
    # The worker starts with the first test, so that collecting needs no GPU.
    started: list[RunCase | GateError] = []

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
        with _as_failure():
            if isinstance(run_case := started[0], GateError):
                raise run_case
            _report(options, run_case(case_id))

    return test


@contextmanager
def _running(options: Options) -> Iterator[RunCase]:
    catalog, known = load_catalog(options.ops), read_known_failures(options.known_failures)
    with open_runner(options) as runner, selected(options) as selection:
        tasks = make_plan(options, selection, runner.kernels(), catalog.operations).tasks

        def run_case(case_id: str) -> list[Result]:
            """One result for each kernel."""
            finished = (run_task(runner, options, t, known) for t in tasks if t.entry.id == case_id)
            return [find_causes([one], catalog.diagnose)[0][0] for one in finished]

        yield run_case


def _report(options: Options, results: Sequence[Result]) -> None:
    if not results:
        pytest.skip(f"{options.impl} has no kernel for this operation and the case's profiles")
    skipped = [result for result in results if result.verdict == "skip"]
    if failed := [result for result in results if result.failed] or skipped * options.strict:
        _fail([line for result in failed for line in failure_lines(options, result)])
    if known := [result.known_failure for result in results if result.status == "known"]:
        pytest.xfail(printable(str(known[0])))
    if len(skipped) == len(results):
        pytest.skip(printable(skipped[0].lines[0]))


def _fail(lines: Sequence[str]) -> NoReturn:
    raise pytest.fail.Exception("\n".join(map(printable, lines)), pytrace=False) from None


@contextmanager
def _as_failure() -> Iterator[None]:
    try:
        yield
    except GateError as error:
        _fail([f"gate: {error}", *getattr(error, "__notes__", ())])
