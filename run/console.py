"""The lines that a run prints."""

import shlex
from collections import Counter
from collections.abc import Iterator, Sequence

from kernelgate.terminal import count

from .options import Options
from .results import AT_EXIT, Result, counts

_INDENT = " " * 6
_PAST_TENSE = {"error": "raised", "crash": "crashed", "timeout": "timed out"}


def notice_lines(result: Result) -> list[str]:
    return [f"failing: {result.id}   {result.lines[0]} (more after the kernel's last case)"]


def failure_lines(options: Options, result: Result, remarks: Sequence[str] = ()) -> Iterator[str]:
    headline, *details = result.lines
    yield f"{result.verdict.upper():5} {result.id}   {headline}"
    yield from (_INDENT + line for line in details)
    if options.is_shipped and result.kernel != result.op:  # an engine has several
        yield f"{_INDENT}kernel: {result.kernel}"
    if result.looks_like:
        yield f"{_INDENT}looks like: {result.looks_like}"
    if result.finding:
        yield f"{_INDENT}known finding: {result.finding}"
    yield from (_INDENT + line for line in remarks)
    yield from (f"{_INDENT}note: {note}" for note in result.notes)
    if result.id == AT_EXIT:
        return
    yield f"{_INDENT}the case hunts: {result.hazard}"
    if result.saved:
        yield f"{_INDENT}saved: {result.saved}"
    yield f"{_INDENT}rerun: {rerun_command(options, result)}"


def rerun_command(options: Options, result: Result) -> str:
    only_this = result.id.translate({ord(special): f"[{special}]" for special in "*?["})
    chosen = ["-k", only_this, *options.promise_words()]
    chosen += [word for path in options.ops for word in ("--ops", str(path))]
    if options.baseline and not options.is_timed:  # which may be why it fails
        chosen += ["--baseline", str(options.baseline)]
    if options.delivered:
        return shlex.join(["gate", "check", result.file, options.impl, *chosen, "--again"])
    impl = [] if options.program else ["--impl", options.impl]
    words = ["gate", "run", result.file, *impl, *chosen]
    if options.stress:
        words.append("--stress")
    if options.device is not None:
        words += ["--device", str(options.device)]
    if options.timeout:
        words += ["--timeout", f"{options.timeout:g}"]
    return shlex.join([*words, "--", *options.program] if options.program else words)


def lost_guard_lines(results: Sequence[Result]) -> Iterator[str]:
    """Operations that lost the same guards for the same reason share a line.

    Where other cases of the operation had those guards, it says how many did not.
    """
    guards: dict[tuple[str, str], Counter[str]] = {}
    for result in results:
        for guard, reason in result.guards_not_run.items():
            guards.setdefault((result.op, reason), Counter())[guard] += 1
    met = {(result.op, guard) for result in results for guard in result.guards}
    ops: dict[str, list[str]] = {}
    for (op, reason), names in guards.items():
        is_partial = all((op, guard) in met for guard in names)
        who = f"{op} ({count(max(names.values()), 'case')})" if is_partial else op
        ops.setdefault(f"ran without {', '.join(names)}: {reason}", []).append(who)
    yield from (f"{', '.join(names)} {words}" for words, names in ops.items())


def summary_lines(
    options: Options, results: Sequence[Result], planned: int, seconds: float
) -> Iterator[str]:
    skips = Counter(f"{r.op}: {r.lines[0]}" for r in results if r.verdict == "skip")
    yield from (f"skipped {count(number, 'case')} of {why}" for why, number in skips.items())
    yield from lost_guard_lines(results)
    tally = counts(results)
    if tally["skip"] and options.strict:
        yield "--strict: skipped cases fail the run"
    known = Counter(result.known_failure for result in results if result.status == "known")
    yield from (f"{count(number, 'known failure')}: {why}" for why, number in known.items())
    findings = Counter(result.finding for result in results if result.finding)
    yield from (f"known finding, in {count(n, 'case')}: {text}" for text, n in findings.items())
    if findings and (new := sum(result.failed and not result.finding for result in results)):
        yield f"no known finding, in {count(new, 'case')}"
    still_failing = {result.id for result in results if result.status == "known"}
    mended = (r.id for r in results if r.known_failure and r.verdict == "pass")
    for case_id in dict.fromkeys(mended):
        if case_id not in still_failing:  # with another kernel for its operation
            yield f"now passes, though listed as a known failure: {case_id}"

    parts = [f"{tally['pass']} passed", f"{tally['fail']} failed"]
    parts += [f"{tally[verdict]} {word}" for verdict, word in _PAST_TENSE.items() if tally[verdict]]
    if tally["known"]:
        parts.append(count(tally["known"], "known failure"))
    parts.append(f"{tally['skip']} skipped")
    if tally["outside"]:
        parts.append(f"{tally['outside']} outside the domain")
    if (missing := planned - sum(result.id != AT_EXIT for result in results)) > 0:
        parts.append(f"{missing} not run")
    yield f"{', '.join(parts)} in {seconds:.1f} s"
