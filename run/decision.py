"""Whether a run is green. `run`, `check`, `bench`, `report` and `gate_tests` all ask here.

It is green only if nothing failed, and every kernel that was offered a case passed at least one.
"""

from collections import Counter
from collections.abc import Sequence

from kernelgate.errors import GateError

from .options import Options
from .results import Result
from .shipped import is_engine


def fails(result: Result, strict: bool) -> bool:
    return result.failed or (strict and result.status == "skip")


def unproved(results: Sequence[Result], strict: bool = False) -> list[str]:
    """A line for each kernel of one whole run that has only skips and known failures."""
    by_kernel: dict[tuple[str, str], list[Result]] = {}
    for result in results:
        if result.kernel:
            by_kernel.setdefault((result.op, result.kernel), []).append(result)
    lines, proved = [], {result.op for result in results if result.verdict == "pass"}
    for (op, kernel), own in by_kernel.items():
        # The user did not choose an engine's kernels, and may select cases for only some of them.
        has_stand_in = op in proved if strict else bool(proved)
        if has_stand_in and is_engine(own[0].impl) and all(one.outside_domain for one in own):
            continue
        # A case with nothing to write is proof only where the user asked for no other.
        own = [result for result in own if not result.is_trivial] or own
        if not any(result.verdict == "pass" or result.failed for result in own):
            lines.append(f"no case passed with {kernel} ({op}): {_why_none_passed(own)}")
    return lines


def _why_none_passed(results: Sequence[Result]) -> str:
    if any(result.status == "known" for result in results):
        return "all that ran are known failures"
    if any(result.status == "skip" for result in results):
        ((reason, _),) = Counter(one.lines[0] for one in results if one.lines).most_common(1)
        return f"every case was skipped: {reason}"
    return "its domain holds no selected case"


def exit_status(
    results: Sequence[Result], failures: Sequence[Result], problems: Sequence[str]
) -> int:
    """`failures` are the results that `fails`. `problems` say what else keeps it from green."""
    if problems and not any(result.failed or result.verdict == "pass" for result in results):
        return 2  # even under --strict, where a skip is a failure
    return 1 if failures else 2 if problems else 0


def conclude(options: Options, *runs: Sequence[Result]) -> int:
    """The exit status for the results of each implementation. Raises GateError in place of 2.

    One shard need prove nothing: `gate report` judges the whole run.
    """
    results = [result for run in runs for result in run]
    failures = [result for result in results if fails(result, options.strict)]
    whole = runs if options.shard[1] == 1 else ()
    problems = [f"{run[0].impl}: {line}" for run in whole for line in unproved(run, options.strict)]
    if (status := exit_status(results, failures, problems)) == 2:
        error = GateError(problems[0])
        for problem in problems[1:]:
            error.add_note(problem)
        raise error
    return status
