"""The gate as tests in a user's own pytest suite."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from os import PathLike, fspath
from typing import NoReturn

import pytest

from kernelgate.errors import GateError
from kernelgate.terminal import printable

from .baseline import baseline_for
from .causes import find_causes
from .commands import parse_run
from .console import failure_lines
from .decision import fails
from .journal import NotChecked, error_lines, journal_of, shared_file, with_plugin
from .options import Options
from .plan import make_plan, selected
from .pool.runners import open_runner
from .pool.watch import exit_is_a_failure
from .results import Result, faults_at_exit
from .side_files import read_side_files
from .verdict import run_task

__all__ = ["NotChecked", "gate_tests"]

# Given a case's id, it gives a result for each kernel, and the notes that are new.
_RunCase = Callable[[str], tuple[list[Result], list[str]]]


def gate_tests(*arguments: str | PathLike[str]) -> Callable[..., None]:
    """A test for each case, given the arguments of `gate run`.

    test_mine = gate_tests("vectors/rmsnorm.h5", "--impl", "mine.py")
    """
    with _as_failure():
        options = replace(parse_run([fspath(argument) for argument in arguments]), shard=(1, 1))
        with selected(options) as selection:
            ids = list(dict.fromkeys(entry.id for _, entry in selection))
    # The worker starts with the first test, so that collecting needs no GPU.
    started: list[_RunCase | GateError] = []

    @pytest.mark.parametrize("case_id", ids)
    @with_plugin
    def test(case_id: str, request: pytest.FixtureRequest) -> None:
        if not started:
            stack = ExitStack()
            stack.callback(started.clear)
            assert request.node.parent
            request.node.parent.addfinalizer(stack.close)
            try:
                started.append(stack.enter_context(_running(options, request.config)))
            except GateError as error:
                started.append(error)
        with _as_failure():
            if isinstance(run_case := started[0], GateError):
                raise run_case
            results, notes = run_case(case_id)
            journal_of(request.node).add(request.node, results, notes)
            _report(options, results)

    vars(test)["gate_options"] = options
    return test


@contextmanager
def _running(options: Options, config: pytest.Config) -> Iterator[_RunCase]:
    files = read_side_files(options)
    with open_runner(options) as runner, selected(options) as selection:
        with exit_is_a_failure(options):
            plan = make_plan(options, selection, runner.load())
        baseline = options.baseline and baseline_for(options.baseline, files, selection, plan.tasks)
        plan = baseline.with_old_profiles(plan) if baseline else plan
        latest: list[Result] = []
        untold = list(plan.notes)

        def run_case(case_id: str) -> tuple[list[Result], list[str]]:
            own = [task for task in plan.tasks if task.entry.id == case_id]
            is_huge = any(task.is_huge(options) for task in own)
            turn = shared_file(config, "huge-batch") if is_huge else nullcontext()
            with turn, exit_is_a_failure(options):
                finished = [run_task(runner, options, task, files.known) for task in own]
            results = [find_causes([one], options.ops)[0][0] for one in finished]
            latest[:] = results or latest
            notes = [*untold, *(note for one in finished for note in one.notes)]
            untold.clear()
            if baseline:
                results = baseline.held_to(options, case_id, results, [t.kernel.name for t in own])
            return results, notes

        yield run_case
        if latest and (faults := faults_at_exit([runner.finish()], latest[0])):
            _fail(list(failure_lines(options, faults[0])))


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
        _fail(error_lines(error))
