"""Runs one job on one kernel, and says how it ended."""

from bdb import BdbQuit
from collections.abc import Callable

from kernelgate.decorator import Kernel
from kernelgate.errors import GateError, Unsupported

from ..job import Job
from ..protocol import Outcome, Stage
from .arrays import open_library
from .buffers import Fault
from .guards import run_guarded
from .guards.trial import Trial
from .timing import run_timed
from .tracebacks import explain

Announce = Callable[[Stage], None]


class Crash(Exception):
    """An external program is lost. The message says how."""


def execute(kernel: Kernel, job: Job, announce: Announce = lambda stage: None) -> Outcome:
    trial = Trial(kernel, open_library(kernel.arrays), job, announce)
    try:
        return run_timed(trial) if job.timed else run_guarded(trial)
    except Fault as fault:
        return trial.ended("fail", fault.args)
    except Crash as crash:
        return trial.ended("crash", crash.args)
    except SystemExit as stop:
        return trial.ended("crash", [f"the kernel called exit({stop.code!r})"])
    except BdbQuit:
        raise GateError("the debugger quit; it can read commands only with --in-process") from None
    except GateError:
        raise
    except Exception as error:
        try:
            trial.library.synchronize()
        except Exception as fault:  # the context is lost, and only a new process gets another
            return trial.ended("crash", [f"the device faulted: {explain(fault)[0]}"])
        if isinstance(error, Unsupported):
            return Outcome("skip", [str(error) or "unsupported"])
        return trial.ended("error", explain(error))
