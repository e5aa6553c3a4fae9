"""The connection between the parent and one worker."""

import mmap
import os
import pickle
import socket
import struct
import time
from contextlib import suppress
from typing import Any

from .protocol import NextLaunch

_NOTICE = struct.Struct("d?1024s1024s")  # when it was posted, and a NextLaunch


class Channel:
    """Pickles over a socket, and a notice of the next launch in a file that both sides map.

    The parent reads the notice only when the worker is lost or late, so no launch wakes it.
    """

    def __init__(self, connection: socket.socket, shared_file: int) -> None:
        self.socket = connection
        self._reader = connection.makefile("rb")
        os.pwrite(shared_file, bytes(_NOTICE.size), 0)
        self._notice = mmap.mmap(shared_file, _NOTICE.size)

    def announce(self, launch: NextLaunch) -> None:
        words = (one.encode(errors="replace") for one in (launch.circumstances, launch.diagnosis))
        self._notice[:] = _NOTICE.pack(time.monotonic(), launch.vague, *words)

    @property
    def next_launch(self) -> NextLaunch:
        """The last that was announced."""
        _, vague, *words = _NOTICE.unpack(self._notice)
        circumstances, diagnosis = (one.rstrip(b"\0").decode(errors="replace") for one in words)
        return NextLaunch(circumstances, diagnosis, vague)

    def send(self, message: object) -> None:
        self.socket.sendall(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))

    def receive(self) -> Any:
        return pickle.load(self._reader)

    def ask(self, request: object, seconds: float) -> None:
        """Send it, and wait. Raises TimeoutError after so long without an answer or a notice."""
        self.announce(NextLaunch())
        self._set_timeout(seconds)
        self.send(request)
        posted, left = self._posted, seconds
        try:
            while not self._has_message(left):
                if posted == (posted := self._posted):
                    raise TimeoutError
                left = posted + seconds - time.monotonic()
        finally:
            self._set_timeout(seconds)

    @property
    def _posted(self) -> float:
        return float(_NOTICE.unpack(self._notice)[0])

    def _set_timeout(self, seconds: float) -> None:
        if self.socket.gettimeout() != seconds:  # a system call would hand the GIL to others
            self.socket.settimeout(seconds)

    def _has_message(self, within: float) -> bool:
        self._set_timeout(max(within, 1e-3))
        with suppress(TimeoutError):
            self.socket.recv(1, socket.MSG_PEEK)
            return True
        return False

    def close(self) -> None:
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)  # wakes a thread that waits for an answer
        self._reader.close()
        self.socket.close()
