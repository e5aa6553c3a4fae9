"""The worker process: loads the kernels, then runs jobs until the parent hangs up."""

import ctypes
import faulthandler
import os
import signal
import socket
import sys
from collections.abc import Callable

from kernelgate.decorator import Kernel
from kernelgate.errors import GateError, Unsupported
from kernelgate.run.arrays import open_library
from kernelgate.run.buffers import Fault
from kernelgate.run.guards import run_guarded
from kernelgate.run.guards.trial import Trial
from kernelgate.run.loader import describe, load_kernels
from kernelgate.run.messages import Channel, Job, Outcome, Stage
from kernelgate.run.timing import run_timed
from kernelgate.run.tracebacks import explain

_PR_SET_PDEATHSIG = 1


def execute(
    kernel: Kernel, job: Job, announce: Callable[[Stage], None] = lambda stage: None
) -> Outcome:
    trial = Trial(kernel, open_library(kernel.arrays), job, announce)
    try:
        return run_timed(kernel, trial.library, job) if job.timed else run_guarded(trial)
    except Fault as fault:
        return trial.ended("fail", fault.args)
    except SystemExit as stop:
        return trial.ended("crash", [f"the kernel called exit({stop.code!r})"])
    except Exception as error:
        try:
            trial.library.synchronize()
        except Exception as fault:  # the context is lost, and only a new process gets another
            return trial.ended("crash", [f"the device faulted: {explain(fault)[0]}"])
        if isinstance(error, Unsupported):
            return Outcome("skip", [str(error) or "unsupported"])
        return trial.ended("error", explain(error))


def serve(channel: Channel, impl: str) -> None:
    try:
        kernels = load_kernels(impl)
        channel.send([describe(kernel) for kernel in kernels])
    except GateError as error:
        channel.send(error)
        return
    while True:
        try:
            job = channel.receive()
        except EOFError:
            return
        channel.send(execute(kernels[job.kernel], job, channel.send))


def _die_with(parent: int) -> None:
    """Even a parent that is killed outright leaves no kernel spinning."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        sys.exit()


if __name__ == "__main__":
    descriptor, parent, impl = sys.argv[1:]
    del sys.argv[1:]
    _die_with(int(parent))
    faulthandler.enable()
    os.set_inheritable(int(descriptor), False)
    serve(Channel(socket.socket(fileno=int(descriptor))), impl)
