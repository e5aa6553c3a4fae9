"""An exception in a user's code, with their frames and none of the runner's."""

import traceback
from pathlib import Path

_RUNNER = Path(__file__).parents[1]
_MOST_LINES = 40


def explain(error: BaseException) -> list[str]:
    """The exception in one line, then the rest of its message and the traceback."""
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not Path(frame.filename).is_relative_to(_RUNNER) and "<frozen " not in frame.filename
    ]
    headline, *more = f"{type(error).__name__}: {error}".rstrip().splitlines()
    return [headline, *more[:_MOST_LINES], *"".join(traceback.format_list(frames)).splitlines()]
