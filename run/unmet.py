"""Names the costly guards that a kernel met on none of its cases, for want of a marked one."""

from collections.abc import Iterator, Sequence

from kernelgate.huge import PAST_2_31, PAST_65535_ROWS

from .results import Result

_COSTLY = ("late-inputs", "graph-replay", PAST_65535_ROWS, PAST_2_31)


def unmet_lines(results: Sequence[Result], stress: bool = False) -> Iterator[str]:
    """Guards that were tried and could not run have a line already, with their own reason."""
    tried: dict[tuple[str, str], set[str]] = {}
    for result in results:
        if result.verdict == "pass":
            names = tried.setdefault((result.op, result.kernel), set())
            names.update(result.guards, result.guards_not_run)
    operations: dict[tuple[str, ...], dict[str, None]] = {}
    for (op, kernel), names in tried.items():
        if unmet := tuple(guard for guard in _COSTLY if guard not in names):
            has_rivals = sum(other == op for other, _ in tried) > 1
            operations.setdefault(unmet, {})[f"{op} ({kernel})" if has_rivals else op] = None
    for unmet, ops in operations.items():
        reason = "no case that passed is marked for that; --stress tries every case"
        if stress or unmet == (PAST_65535_ROWS,):
            reason = "the cases that were tried are too large to repeat so often"
        yield f"{', '.join(ops)} ran without {', '.join(unmet)}: {reason}"
