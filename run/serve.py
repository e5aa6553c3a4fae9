"""The worker process: loads the kernels, then runs jobs until the parent hangs up."""

import ctypes
import faulthandler
import os
import signal
import socket
import sys

from kernelgate.decorator import Kernel
from kernelgate.errors import GateError, Unsupported
from kernelgate.run.arrays import open_library
from kernelgate.run.guards import run_guarded
from kernelgate.run.launch import Fault
from kernelgate.run.loader import describe, load_kernels
from kernelgate.run.messages import Channel, Job, Outcome
from kernelgate.run.timing import run_timed
from kernelgate.run.tracebacks import explain

_PR_SET_PDEATHSIG = 1


def execute(kernel: Kernel, job: Job) -> Outcome:
    library = open_library(kernel.arrays)
    try:
        return (run_timed if job.timed else run_guarded)(kernel, library, job)
    except Fault as fault:
        return Outcome("fail", fault.args)
    except SystemExit as stop:
        return Outcome("crash", [f"the kernel called exit({stop.code!r})"])
    except Exception as error:
        try:
            library.synchronize()
        except Exception as fault:  # the context is lost, and only a new process gets another
            return Outcome("crash", [f"the device faulted: {explain(fault)[0]}"])
        if isinstance(error, Unsupported):
            return Outcome("skip", [str(error) or "unsupported"])
        return Outcome("error", explain(error))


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
        channel.send(execute(kernels[job.kernel], job))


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
