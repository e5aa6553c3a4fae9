"""`--in-process`: the kernels run in the gate's own process, where a debugger can reach them."""

import faulthandler
import os
from dataclasses import replace
from functools import cached_property

from ..job import Job
from ..options import Options
from ..protocol import AskDomain, Ending, Loaded, Outcome
from ..worker.loader import Functions


class InProcess:
    def __init__(self, options: Options) -> None:
        self._options = options

    @cached_property
    def _functions(self) -> Functions:
        os.environ.update(self._options.device_environment())
        faulthandler.enable()
        return Functions(self._options.to_load())

    def load(self) -> Loaded:
        return self._functions.load()

    def finish(self) -> Ending:
        return self._functions.finish()

    def run(self, request: Job | AskDomain) -> Outcome:
        outcome = self._functions.run(request, lambda next_launch: None)
        guards = [guard for guard in outcome.guards if guard != "deadline"]
        not_run = {**outcome.guards_not_run, "deadline": "--in-process has no worker to stop"}
        return replace(outcome, guards=guards, guards_not_run=not_run)
