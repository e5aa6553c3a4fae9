"""`--in-process`: the kernels run in the gate's own process, where a debugger can reach them."""

import faulthandler
import os
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial

from ..job import Job
from ..options import Options
from ..protocol import KernelInfo, Outcome
from ..worker.loader import Functions


class InProcess:
    def __init__(self, options: Options) -> None:
        self._options = options

    @cached_property
    def _functions(self) -> Functions:
        os.environ.update(self._options.device_environment())
        faulthandler.enable()
        return Functions(self._options.impl)

    def kernels(self) -> list[KernelInfo]:
        return self._functions.kernels()

    def start(self, job: Job, on_done: Callable[[], None]) -> Callable[[], Outcome]:
        on_done()
        return partial(self._run, job)

    def _run(self, job: Job) -> Outcome:
        outcome = self._functions.run(job, lambda stage: None)
        guards = [guard for guard in outcome.guards if guard != "deadline"]
        not_run = {**outcome.guards_not_run, "deadline": "--in-process has no worker to stop"}
        return replace(outcome, guards=guards, guards_not_run=not_run)
