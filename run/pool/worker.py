"""The parent's handle on the worker process: start, deadline, and replacement after a crash."""

import os
import pickle
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from kernelgate.errors import GateError
from kernelgate.processes import exit_words

from ..channel import Channel
from ..job import Job
from ..options import DEFAULT_TIMEOUT_SECONDS, Options
from ..protocol import Ending, Finish, Loaded, Outcome, Request

_ARGUMENTS = "-P", "-u", "-m", "kernelgate.run.worker.main"
_MOST_STACKS = 3  # of crashes. A hunt may repeat one dozens of times
_EXIT_GRACE_SECONDS = 2  # for a process that has closed its connection
_LEAST_EXIT_SECONDS = 10
_PROGRAM_START_SECONDS = 5
_MEMORY_FOLDER, _ROOM_BYTES = "/dev/shm", 4 << 30
# A worker allocates alike for case after case, and waits between them. By default glibc would give
# that memory back and fault it in again, and OpenMP's idle threads would spin on the judge's cores.
_THRIFTY = {
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
    "OMP_WAIT_POLICY": "PASSIVE",
}
_LOST = (EOFError, ConnectionError, pickle.UnpicklingError, TimeoutError)


class Worker:
    """Starts at once, so that the kernels load while the parent gets ready.

    A job names its kernel by place, so each process must find the kernels that the first did.
    One thread at a time may use it, but any may close it. A process ends with the thread that
    started it, so a thread that has called `run` must last until `finish`.
    """

    _channel: Channel
    _is_loaded = _is_closed = False
    _starts = 0
    _stopped = True
    # For a program's cases. It is the parent's, since a worker that is killed cannot clean up.
    _folder: tempfile.TemporaryDirectory[str] | None = None

    def __init__(self, options: Options, first: Loaded | None = None) -> None:
        self._options, self._first = options, first
        self._lock = threading.RLock()  # no process may start once `close` has been called
        # `load` tries again and raises it, by when the reports are marked as incomplete.
        with suppress(GateError, OSError):
            self._spawn()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def load(self) -> Loaded:
        if self._stopped:
            self._spawn()
        if not (self._is_loaded and self._first):
            found = self._await_kernels()
            self._first = self._first or found
            if _identity(found) != _identity(self._first):
                self._stop(0)
                cause = "a new worker found other kernels than the first, or in another order"
                raise GateError(f"{self._options.impl}: {cause}")
            self._is_loaded = True
        return self._first

    def run(self, request: Request) -> Outcome:
        self.load()
        try:
            outcome: Outcome = self._ask(request, self._options.deadline)
        except _LOST as error:
            outcome = self._channel.next_launch.explain(self._lost(error))
        if outcome.verdict == "crash" or outcome.spoils_process:
            self._stop(0)
        if outcome.verdict != "crash":
            return outcome
        if self._channel.next_launch.vague and isinstance(request, Job) and not request.locate:
            located = self.run(replace(request, locate=True))
            return located if located.verdict == "crash" else outcome
        return outcome

    def finish(self) -> Ending:
        """Wait for a clean exit. A sanitizer reports then, and may take its time."""
        if self._stopped or not self._is_loaded:
            return Ending()
        seconds = max(self._options.deadline, _LEAST_EXIT_SECONDS)
        hung = Outcome("timeout", [f"no exit within {seconds:g} s (--timeout sets it)"])
        try:
            ending: Ending = self._ask(Finish(), seconds)
        except _LOST as error:
            fault = self._lost(error)
            return Ending(hung if fault.verdict == "timeout" else fault)
        if (status := self._stop(seconds)) == 0 or ending.fault:
            return ending
        return replace(ending, fault=hung if status is None else _crash(status))

    def close(self) -> None:
        """Kill it, and so end any `run` that another thread waits in."""
        with self._lock:
            self._is_closed = True
            if self._starts:
                self._process.kill()
        self._stop(0)
        if self._folder:
            self._folder.cleanup()

    def _await_kernels(self) -> Loaded:
        # Importing a framework may well take longer than a short --timeout.
        least = _PROGRAM_START_SECONDS if self._options.program else DEFAULT_TIMEOUT_SECONDS
        self._channel.socket.settimeout(max(self._options.deadline, least))
        try:
            return self._receive()
        except _LOST as error:
            cause = self._lost(error).lines[0]
            when = "before it said 'ready'" if self._options.program else "while loading"
            raise GateError(f"{self._options.impl}: {when}, {cause}") from error

    def _ask(self, request: Request | Finish, seconds: float) -> Any:
        self._channel.ask(request, seconds)
        return self._receive()

    def _receive(self) -> Any:
        if isinstance(answer := self._channel.receive(), GateError):
            raise answer
        return answer

    def _spawn(self) -> None:
        options = self._options
        defaults = {} if options.program or options.is_timed else _THRIFTY
        if defaults and options.is_bundled:  # there may be a worker on every core
            defaults = defaults | {"OPENBLAS_NUM_THREADS": "1"}
        environment = defaults | dict(os.environ) | options.device_environment()
        tracing = ["-X", "faulthandler"] * (self._starts < _MOST_STACKS)
        ours, theirs = socket.socketpair()
        with self._lock, theirs, tempfile.TemporaryFile() as shared:
            if self._is_closed:
                raise GateError("the run has ended")
            if options.program and not self._folder:
                self._folder = _temporary_folder()
            self._channel = Channel(ours, shared.fileno())
            descriptors = theirs.fileno(), shared.fileno()
            self._process = subprocess.Popen(
                [sys.executable, *tracing, *_ARGUMENTS, *map(str, [*descriptors, os.getpid()])],
                env=environment,
                pass_fds=descriptors,
                stdin=subprocess.DEVNULL,
                stdout=2,  # a kernel's prints stay out of the report
                start_new_session=True,  # so that its own children can be killed with it
            )
            self._starts, self._is_loaded, self._stopped = self._starts + 1, False, False
        with suppress(ConnectionError):  # `load` then says how the worker ended
            self._channel.send(options.to_load(Path(self._folder.name) if self._folder else None))

    def _stop(self, grace: float) -> int | None:
        """Return the exit status, or None if the worker had to be killed."""
        with self._lock:
            if self._stopped:
                return None
            self._stopped = True
        self._channel.close()
        try:
            return self._process.wait(grace)
        except subprocess.TimeoutExpired:
            return None
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def _lost(self, error: Exception) -> Outcome:
        timed_out, deadline = isinstance(error, TimeoutError), self._channel.socket.gettimeout()
        status = self._stop(0 if timed_out else _EXIT_GRACE_SECONDS)
        if status is None and timed_out:
            return Outcome("timeout", [f"no answer within {deadline:g} s (--timeout sets it)"])
        if status is None:
            return Outcome("crash", ["the process closed its connection to the gate"])
        return _crash(status)


def _crash(status: int) -> Outcome:
    return Outcome("crash", [f"the process {exit_words(status)}"])


def _identity(loaded: Loaded) -> object:
    return [(kernel.op, kernel.name) for kernel in loaded.kernels]


def _temporary_folder() -> tempfile.TemporaryDirectory[str]:
    """In memory if there is room, where a small case takes a quarter of the time."""
    with suppress(OSError):
        if "TMPDIR" not in os.environ and shutil.disk_usage(_MEMORY_FOLDER).free >= _ROOM_BYTES:
            return tempfile.TemporaryDirectory(prefix="gate-", dir=_MEMORY_FOLDER)
    return tempfile.TemporaryDirectory(prefix="gate-")
