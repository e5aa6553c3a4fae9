"""Names the costly guards that a kernel met on none of its cases, for want of a marked one."""

from collections.abc import Iterator, Sequence

from kernelgate.huge import PAST_2_31, PAST_8192_ROWS, PAST_65535_ROWS

from .results import Result

_ON_GPU = (PAST_2_31, "late-inputs", "graph-replay")


def unmet_lines(results: Sequence[Result]) -> Iterator[str]:
    """Guards that were tried and could not run have a line already, with their own reason."""
    passes: dict[str, dict[str, list[Result]]] = {}
    for result in results:
        if result.verdict == "pass" and "repeat" in result.guards:  # `gate check` launches nothing
            passes.setdefault(result.op, {}).setdefault(result.kernel, []).append(result)
    who: dict[str, list[str]] = {}
    for op, kernels in passes.items():
        unmet = {kernel: list(_unmet(own)) for kernel, own in kernels.items()}
        for words in dict.fromkeys(words for own in unmet.values() for words in own):
            names = [kernel for kernel in kernels if words in unmet[kernel]]
            some = f" ({', '.join(names)})" * (len(names) < len(kernels))
            who.setdefault(words, []).append(op + some)
    yield from (f"{', '.join(names)} ran without {words}" for words, names in who.items())


def _unmet(passes: Sequence[Result]) -> Iterator[str]:
    """Of one kernel: guards, and why it met none of them."""
    tried = {guard for result in passes for guard in (*result.guards, *result.guards_not_run)}
    if PAST_8192_ROWS in tried and PAST_65535_ROWS not in tried:
        tried.add(PAST_65535_ROWS)
        yield f"{PAST_65535_ROWS}: its cases are so large that they got only {PAST_8192_ROWS}"
    possible = PAST_65535_ROWS, *_ON_GPU * any(result.on_gpu for result in passes)
    if unmet := [guard for guard in possible if guard not in tried]:
        these = "these guards" if len(unmet) > 1 else "this guard"
        reason = f"no case that passed is among the few that get {these} by default"
        yield f"{', '.join(unmet)}: {reason}; add --stress to try every case"
