"""Runs one job on one kernel, and says how it ended."""

import sys
from bdb import BdbQuit
from collections.abc import Callable

from kernelgate.decorator import Kernel
from kernelgate.errors import GateError, OutsideDomain, Stopped, Unsupported

from ..job import Job
from ..protocol import NextLaunch, Outcome
from ..shipped import engines
from .arrays import open_library
from .buffers import Fault
from .domain import check_domain
from .guards import run_guarded
from .guards.trial import Trial
from .tracebacks import explain

Announce = Callable[[NextLaunch], None]


class Crash(Exception):
    """An external program is lost. The message says how."""


def ask_domain(trial: Trial) -> Outcome:
    check_domain(trial.kernel, trial.library, trial.job)
    return Outcome()


def execute(
    kernel: Kernel,
    job: Job,
    announce: Announce = lambda launch: None,
    work: Callable[[Trial], Outcome] = run_guarded,
) -> Outcome:
    trial = Trial(kernel, open_library(kernel.arrays), job, announce)
    try:
        return work(trial)
    except Fault as fault:
        return trial.ended("fail", fault.args)
    except Crash as crash:
        return trial.ended("crash", crash.args)
    except (Stopped, KeyboardInterrupt):
        raise
    except SystemExit as stop:
        return trial.ended("crash", [f"the kernel called exit({stop.code!r})"])
    except BdbQuit:
        raise GateError("the debugger quit; it can read commands only with --in-process") from None
    except GateError:
        raise
    except BaseException as error:  # even pytest.skip, which would end a test without a verdict
        try:
            trial.library.synchronize()
        except Exception as fault:  # the context is lost, and only a new process gets another
            return trial.ended("crash", [f"the device faulted: {explain(fault)[0]}"])
        if isinstance(error, Unsupported) and trial.outputs:  # or a wrong output would go unjudged
            return trial.ended("fail", [f"it declined inputs that it had taken before: {error}"])
        if isinstance(error, Unsupported):
            is_outside = isinstance(error, OutsideDomain)
            return Outcome("skip", [str(error) or "unsupported"], outside_domain=is_outside)
        _let_adapter_refuse(kernel, error)
        return trial.ended("error", explain(error))


def _let_adapter_refuse(kernel: Kernel, error: BaseException) -> None:
    """An adapter raises GateError if the error shows that its engine's entry point has changed."""
    for module in engines().values():
        is_own = f"{kernel.module}.".startswith(f"{module}.")
        if is_own and hasattr(adapter := sys.modules[module], "refuse_if_changed"):
            adapter.refuse_if_changed(error)
