"""What the gate's child processes have in common."""

import ctypes
import signal
import sys

_PR_SET_PDEATHSIG = 1


def die_with_parent() -> None:
    """Even a parent that is killed outright leaves no child spinning."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def exit_words(status: int) -> str:
    if status < 0:
        return f"was killed: {signal.strsignal(-status)}"
    return f"exited with status {status}"
