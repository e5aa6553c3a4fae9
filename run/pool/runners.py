"""Where outputs come from: a worker, this process, or the folder that `gate check` reads.

This module imports little, so that a worker can start while the gate imports the rest.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol

from ..job import Job
from ..options import Options
from ..protocol import KernelInfo, Outcome
from .worker import Worker


class Runner(Protocol):
    def kernels(self) -> list[KernelInfo]:
        """Raises GateError if there are none to be had. Until then, a runner raises nothing."""

    def start(self, job: Job, on_done: Callable[[], None]) -> Callable[[], Outcome]:
        """Give what finishes the job. `on_done` says, from any thread, when to call that.

        A worker begins at once. The others leave all the work to that call.
        """


def open_runner(options: Options) -> AbstractContextManager[Runner]:
    if options.delivered:
        from ..programs.export import Delivered

        return nullcontext(Delivered(options, options.delivered))
    if options.in_process:
        from .in_process import InProcess

        return nullcontext(InProcess(options))
    return Worker(options)
