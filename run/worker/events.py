"""Times GPU work between two events, for the libraries that have them."""

from collections.abc import Callable
from typing import Any

Action = Callable[[], object]


def finished(calls: Action, synchronize: Action) -> Callable[[], None]:
    def calls_and_wait() -> None:
        calls()
        synchronize()

    return calls_and_wait


def event_stopwatch(
    calls: Action,
    replay: Action | None,
    *,
    event: Callable[[], Any],
    elapsed_ms: Callable[[Any, Any], float],
    synchronize: Action,
) -> tuple[str, Callable[[], float]]:
    """A library's `stopwatch`. `replay` is of the calls' graph, if there is one."""
    start, end = event(), event()
    # Plain calls may use another stream, which an event does not wait for.
    work = replay or finished(calls, synchronize)

    def seconds() -> float:
        work()  # a replay keeps the GPU busy, so that the next one's latency is not timed
        start.record()
        work()
        end.record()
        synchronize()
        return elapsed_ms(start, end) / 1e3

    return "graph replay" if replay else "events", seconds
