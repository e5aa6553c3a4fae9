"""Times GPU work between two events, for the libraries that have them."""

from collections.abc import Callable
from typing import Any

Action = Callable[[], object]
GRAPH_REPLAY = "graph replay"
_HEAD_START_CYCLES = 100_000  # in which the host queues the rest of a sample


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
    stall: Callable[[int], None],
    synchronize: Action,
) -> tuple[str, Callable[[], float]]:
    """A library's `stopwatch`. `replay` is of the calls' graph, if there is one."""
    start, end = event(), event()
    # Plain calls may use another stream, which an event does not wait for.
    work = replay or finished(calls, synchronize)

    def seconds() -> float:
        stall(_HEAD_START_CYCLES)
        work()  # warms the caches, and keeps the GPU busy so that no launch latency is timed
        start.record()
        work()
        end.record()
        synchronize()
        return elapsed_ms(start, end) / 1e3

    return GRAPH_REPLAY if replay else "events", seconds
