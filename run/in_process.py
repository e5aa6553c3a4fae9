"""`--in-process`: the kernels run in the gate's own process, where a debugger can reach them."""

import faulthandler
import os
from dataclasses import replace

from kernelgate.run.loader import Functions
from kernelgate.run.messages import Job, KernelInfo, Outcome
from kernelgate.run.options import Options


class InProcess:
    def __init__(self, options: Options) -> None:
        os.environ.update(options.device_environment())
        faulthandler.enable()
        self._functions = Functions(options.impl)

    def kernels(self) -> list[KernelInfo]:
        return self._functions.kernels()

    def run(self, job: Job) -> Outcome:
        outcome = self._functions.run(job, lambda stage: None)
        guards = [guard for guard in outcome.guards if guard != "deadline"]
        not_run = {**outcome.guards_not_run, "deadline": "--in-process has no worker to stop"}
        return replace(outcome, guards=guards, guards_not_run=not_run)
