"""Under `--in-process` a kernel can end the gate's process with any status, even 0.

No handler sees `_exit`, so the run goes on in a fork, and the first process holds it to its word.
"""

import ctypes
import mmap
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

from kernelgate.errors import GateError
from kernelgate.processes import die_with_parent, exit_words
from kernelgate.terminal import say

from ..options import Options

_STOPS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}
_UNDECIDED = 255


def watched(options: Options, run: Callable[[Options], int]) -> int:
    """Both processes return, with their exit statuses."""
    if _is_debugged():  # a debugger would stay with the process that only waits
        with exit_is_a_failure(options):
            return run(options)
    decided = mmap.mmap(-1, 1)  # shared with the fork
    decided[0] = _UNDECIDED
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    unblocked = signal.pthread_sigmask(signal.SIG_BLOCK, {*_STOPS, signal.SIGCHLD})
    if child := os.fork():
        return _verdict(options, _wait_for(child), decided[0])
    signal.pthread_sigmask(signal.SIG_SETMASK, unblocked)
    die_with_parent()
    status = 2
    try:
        status = run(options)
    except SystemExit as stop:  # a signal's
        status = stop.code if isinstance(stop.code, int) and stop.code else 2
        raise
    finally:
        decided[0] = status
    return status


def _is_debugged() -> bool:
    with suppress(OSError):
        if "TracerPid:\t0\n" not in Path("/proc/self/status").read_text():
            return True
    return sys.gettrace() is not None


def _wait_for(child: int) -> int:
    """Passes on the signals that a process sends. Those of a terminal reach the child anyway."""
    while not (ended := os.waitpid(child, os.WNOHANG))[0]:
        received = signal.sigwaitinfo({*_STOPS, signal.SIGCHLD})
        if received.si_signo in _STOPS and received.si_pid:
            os.kill(child, received.si_signo)
    return os.waitstatus_to_exitcode(ended[1])


def _verdict(options: Options, status: int, decided: int) -> int:
    if decided != _UNDECIDED and (decided or not status):
        return decided
    if not decided:  # its reports say that it passed
        from ..report.document import Findings
        from ..report.write import write_results

        with suppress(GateError):
            write_results(options, Findings())
    when = "before the last verdict" if decided else "after the last case"
    say(f"CRASH {when}   the process {exit_words(status)}")
    if decided:
        say("      without --in-process, the gate names the case and goes on")
    return 1


@contextmanager
def exit_is_a_failure(options: Options) -> Iterator[None]:
    """Under pytest or a debugger there is no fork: here `exit` and `os._exit` give status 1."""
    if not options.in_process:
        yield
        return
    libc, real_exit, process, is_armed = ctypes.CDLL(None), os._exit, os.getpid(), True

    def crash(_: object) -> None:
        if is_armed and os.getpid() == process:
            os.write(2, b"gate: a kernel ended the process\n")
            real_exit(1)

    def fake_exit(status: int) -> None:
        crash(status)
        real_exit(status)

    handler, key = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(crash), ctypes.byref(ctypes.c_int())
    libc["__cxa_atexit"](handler, None, key)
    try:
        with mock.patch("os._exit", fake_exit):
            yield
    finally:
        is_armed = False
        libc["__cxa_finalize"](key)  # calls the handler, and forgets it
