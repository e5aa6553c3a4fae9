"""Where outputs come from: a worker, this process, or the folder that `gate check` reads.

This module imports little, so that a worker can start while the gate imports the rest.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Protocol

from ..job import Job
from ..options import Options
from ..protocol import AskDomain, Ending, Loaded, Outcome
from .worker import Worker


class Runner(Protocol):
    def load(self) -> Loaded:
        """Raises GateError if it has no kernels. Until then, a runner raises nothing."""

    def run(self, request: Job | AskDomain, /) -> Outcome:
        """Returns when the job is done. Only a kernel that has a domain is asked for it."""

    def finish(self) -> Ending:
        """After the last job."""


def open_runner(options: Options) -> AbstractContextManager[Runner]:
    if options.delivered:
        from ..programs.delivered import Delivered

        return nullcontext(Delivered(options, options.delivered))
    if options.in_process:
        from .in_process import InProcess

        return nullcontext(InProcess(options))
    return Worker(options)
