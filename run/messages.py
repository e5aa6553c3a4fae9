"""What the parent and its worker tell each other. No message holds an expected value."""

import pickle
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from kernelgate.decorator import Promises
from kernelgate.tiled import Layout, Tiled

Verdict = Literal["pass", "fail", "error", "crash", "timeout", "skip"]
Outputs = Mapping[str, Tiled]


@dataclass(frozen=True)
class KernelInfo:
    op: str
    name: str
    device: str
    promises: Promises
    takes: frozenset[str] | None  # None if it takes any name
    needs: frozenset[str]  # arguments without a default


@dataclass(frozen=True)
class Job:
    kernel: int  # its place in the worker's list
    inputs: Mapping[str, Tiled]
    params: Mapping[str, Any]
    defaults: Mapping[str, Any]  # of the options, for a function that names one without a default
    outputs: Mapping[str, Layout]
    batch: Mapping[str, int]
    timed: bool = False
    stress: bool = False


@dataclass(frozen=True)
class Timing:
    method: str
    copies: int  # of the weights
    seconds: Sequence[float]  # a call, in each sample


@dataclass(frozen=True)
class Outcome:
    """What happened. Without a verdict, the outputs are still to be judged."""

    verdict: Verdict | None = None
    lines: Sequence[str] = ()  # the reason for the verdict, or else remarks for a failure
    outputs: Sequence[Outputs] = ()  # of each launch that gave other bits
    guards: Sequence[str] = ()
    guards_not_run: Mapping[str, str] = field(default_factory=dict)  # with the reason
    timing: Timing | None = None


class Channel:
    """Pickles over a socket, whose timeout bounds every read and write."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._reader = connection.makefile("rb")

    def send(self, message: object) -> None:
        self.socket.sendall(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))

    def receive(self) -> Any:
        return pickle.load(self._reader)

    def close(self) -> None:
        self._reader.close()
        self.socket.close()
