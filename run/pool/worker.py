"""The parent's handle on the worker process: start, deadline, and replacement after a crash."""

import os
import pickle
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from kernelgate.errors import GateError

from ..job import Job
from ..options import DEFAULT_TIMEOUT_SECONDS, Options
from ..processes import exit_words
from ..protocol import Channel, KernelInfo, Outcome

_EXIT_GRACE_SECONDS = 2
_PROGRAM_START_SECONDS = 5
_MEMORY_FOLDER, _ROOM_BYTES = "/dev/shm", 4 << 30
_LOST = (EOFError, ConnectionError, pickle.UnpicklingError, TimeoutError)


class Worker:
    """Starts at once, so that the kernels load while the parent gets ready.

    A job names its kernel by place, so each process must find the kernels that the first did.
    """

    _channel: Channel
    _loaded = False
    _stopped = True

    def __init__(self, options: Options, kernels: Sequence[KernelInfo] = ()) -> None:
        self._options, self._kernels = options, list(kernels)
        self._listener = ThreadPoolExecutor(1)  # keeps the deadline while the gate does other work
        # For a program's cases. It is the parent's, since a worker that is killed cannot clean up.
        self._folder = _temporary_folder() if options.program else None
        with suppress(GateError):  # `kernels` tries again, and raises it
            self._spawn()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        # A clean exit lets profilers and sanitizers write their reports.
        self._stop(_EXIT_GRACE_SECONDS if self._loaded and not failure else 0)
        self._listener.shutdown()
        if self._folder:
            self._folder.cleanup()

    def kernels(self) -> list[KernelInfo]:
        if self._stopped:
            self._spawn()
        if not self._loaded:
            found = self._await_kernels()
            if self._kernels and _names(found) != _names(self._kernels):
                cause = "a new worker found other kernels than the first, or in another order"
                raise GateError(f"{self._options.impl}: {cause}")
            self._kernels, self._loaded = found, True
        return self._kernels

    def start(self, job: Job, on_done: Callable[[], None]) -> Callable[[], Outcome]:
        if self._stopped:  # a new worker is slow and may fail: the last verdict must not wait
            on_done()
            return partial(self.run, job)
        if lost := self._send(job):
            on_done()
            return lambda: lost
        answer = self._listener.submit(self._receive)
        answer.add_done_callback(lambda _: on_done())
        return partial(self._finish, job, answer.result)

    def run(self, job: Job) -> Outcome:
        return self._send(job) or self._finish(job, self._receive)

    def hang_up(self) -> None:
        """Tell it to exit, without waiting."""
        if not self._stopped:
            self._channel.close()

    def _await_kernels(self) -> list[KernelInfo]:
        # Importing a framework may well take longer than a short --timeout.
        least = _PROGRAM_START_SECONDS if self._options.program else DEFAULT_TIMEOUT_SECONDS
        self._channel.socket.settimeout(max(self._options.timeout, least))
        try:
            return self._receive()
        except _LOST as error:
            cause = self._lost(error).lines[0]
            when = "before it said 'ready'" if self._options.program else "while loading"
            raise GateError(f"{self._options.impl}: {when}, {cause}") from error

    def _send(self, job: Job) -> Outcome | None:
        """An outcome only if the worker did not take the job."""
        self.kernels()
        self._channel.socket.settimeout(self._options.timeout)
        try:
            self._channel.send(job)
        except _LOST as error:
            return self._lost(error)
        return None

    def _finish(self, job: Job, receive: Callable[[], Outcome]) -> Outcome:
        try:
            outcome = receive()
        except _LOST as error:
            outcome = self._channel.stage.explain(self._lost(error))
        if outcome.verdict != "crash":
            return outcome
        self._stop(0)
        if self._channel.stage.vague and not job.locate:
            located = self.run(replace(job, locate=True))
            return located if located.verdict == "crash" else outcome
        return outcome

    def _receive(self) -> Any:
        if isinstance(answer := self._channel.receive(), GateError):
            raise answer
        return answer

    def _spawn(self) -> None:
        environment = os.environ | self._options.device_environment()
        self._loaded = self._stopped = False
        ours, theirs = socket.socketpair()
        self._channel = Channel(ours)
        with theirs:
            arguments = (theirs.fileno(), os.getpid())
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-u",
                    "-m",
                    "kernelgate.run.worker.main",
                    *map(str, arguments),
                ],
                env=environment,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=2,  # a kernel's prints stay out of the report
                start_new_session=True,  # so that its own children can be killed with it
            )
        with suppress(ConnectionError):  # `kernels` then says how the worker ended
            self._channel.send((self._options, self._folder and Path(self._folder.name)))

    def _stop(self, grace: float) -> int | None:
        """Return the exit status, or None if the worker had to be killed."""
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
        return Outcome("crash", [f"the process {exit_words(status)}"])


def _names(kernels: Sequence[KernelInfo]) -> list[tuple[str, str]]:
    return [(kernel.op, kernel.name) for kernel in kernels]


def _temporary_folder() -> tempfile.TemporaryDirectory[str]:
    """In memory if there is room, where a small case takes a quarter of the time."""
    with suppress(OSError):
        if "TMPDIR" not in os.environ and shutil.disk_usage(_MEMORY_FOLDER).free >= _ROOM_BYTES:
            return tempfile.TemporaryDirectory(prefix="gate-", dir=_MEMORY_FOLDER)
    return tempfile.TemporaryDirectory(prefix="gate-")
