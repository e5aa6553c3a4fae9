"""The parent's handle on the worker process: start, deadline, and replacement after a crash."""

import os
import pickle
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace
from typing import Self

from kernelgate.errors import GateError
from kernelgate.run.messages import Channel, Job, KernelInfo, Outcome
from kernelgate.run.options import DEFAULT_TIMEOUT_SECONDS, Options

_EXIT_GRACE_SECONDS = 2
_LOST = (EOFError, ConnectionError, pickle.UnpicklingError, TimeoutError)


class Worker:
    """Starts at once, so that the kernels load while the parent verifies the files."""

    _channel: Channel
    _kernels: list[KernelInfo] | None  # None until the worker has loaded them
    _stopped: bool

    def __init__(self, options: Options) -> None:
        self._options = options
        self._start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        # A clean exit lets profilers and sanitizers write their reports.
        self._stop(0 if failure or self._kernels is None else _EXIT_GRACE_SECONDS)

    def kernels(self) -> list[KernelInfo]:
        if self._stopped:
            self._start()
        if self._kernels is None:
            # Importing a framework may well take longer than a short --timeout.
            self._channel.socket.settimeout(max(self._options.timeout, DEFAULT_TIMEOUT_SECONDS))
            try:
                answer = self._channel.receive()
            except _LOST as error:
                cause = self._lost(error).lines[0]
                raise GateError(f"{self._options.impl}: while loading, {cause}") from error
            if isinstance(answer, GateError):
                raise answer
            self._kernels = answer
        return self._kernels

    def run(self, job: Job) -> Outcome:
        outcome = self._attempt(job)
        if outcome.verdict == "crash" and self._channel.stage.vague:
            located = self._attempt(replace(job, locate=True))
            return located if located.verdict == "crash" else outcome
        return outcome

    def _attempt(self, job: Job) -> Outcome:
        self.kernels()
        self._channel.socket.settimeout(self._options.timeout)
        try:
            self._channel.send(job)
            outcome: Outcome = self._channel.receive()
        except _LOST as error:
            return self._channel.stage.explain(self._lost(error))
        if outcome.verdict == "crash":
            self._stop(0)
        return outcome

    def _start(self) -> None:
        self._kernels = None
        self._stopped = False
        ours, theirs = socket.socketpair()
        self._channel = Channel(ours)
        with theirs:
            arguments = (theirs.fileno(), os.getpid(), self._options.impl)
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", "kernelgate.run.serve", *map(str, arguments)],
                env=os.environ | _visible_device(self._options.device),
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=2,  # a kernel's prints stay out of the report
                start_new_session=True,  # so that its own children can be killed with it
            )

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
        if status < 0:
            return Outcome("crash", [f"the process was killed: {signal.strsignal(-status)}"])
        return Outcome("crash", [f"the process exited with status {status}"])


def _visible_device(device: int | None) -> dict[str, str]:
    """Hiding the other GPUs selects one for every library alike."""
    if device is None:
        return {}
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return {"CUDA_VISIBLE_DEVICES": str(device)}
    if device >= len(devices := visible.split(",")):
        raise GateError(f"no GPU {device}: CUDA_VISIBLE_DEVICES is {visible!r}")
    return {"CUDA_VISIBLE_DEVICES": devices[device]}
