"""An exception in a user's code, with their frames and none of the runner's."""

import traceback
from pathlib import Path

_RUNNER = Path(__file__).parents[1]
_MOST_LINES = 40
_MOST_CAUSES = 4


def explain(error: BaseException) -> list[str]:
    """The exception in one line, the rest of its message, the traceback, and what caused it."""
    lines, seen = _alone(error), {id(error)}
    while cause := error.__cause__ or (None if error.__suppress_context__ else error.__context__):
        if id(cause) in seen or len(seen) > _MOST_CAUSES:
            break
        headline, *more = _alone(cause)
        lines += [f"{'caused by' if error.__cause__ else 'while handling'} {headline}", *more]
        seen.add(id(error := cause))
    return lines


def _alone(error: BaseException) -> list[str]:
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not Path(frame.filename).is_relative_to(_RUNNER) and "<frozen " not in frame.filename
    ]
    headline, *more = f"{type(error).__name__}: {error}".rstrip().splitlines()
    return [headline, *more[:_MOST_LINES], *"".join(traceback.format_list(frames)).splitlines()]
