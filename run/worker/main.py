"""The worker process: loads the kernels, then runs jobs until the parent hangs up."""

import ctypes
import os
import socket
import sys
import threading
from contextlib import suppress

from kernelgate.errors import GateError
from kernelgate.processes import die_with_parent

from ..channel import Channel
from ..protocol import Finish


def answer_requests(channel: Channel) -> None:
    load = channel.receive()
    # Not for a user's file, which may set the driver's environment variables, or use no GPU.
    if load.impl == "cuda" and not load.program:
        threading.Thread(target=_make_cuda_context).start()
    from ..programs.program import Program
    from .loader import Functions

    try:
        impl = Program(load) if load.program else Functions(load)
        channel.send(impl.load())
        while not isinstance(request := channel.receive(), Finish):
            channel.send(impl.run(request, channel.announce))
        channel.send(impl.finish())
    except GateError as error:
        channel.send(error)


def _make_cuda_context() -> None:
    """It takes about as long as the imports. CuPy then finds it made, or says what is wrong."""
    with suppress(OSError):
        driver = ctypes.CDLL("libcuda.so.1")
        if driver.cuInit(0) == 0:
            driver.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), 0)


if __name__ == "__main__":
    descriptor, shared_file, parent = map(int, sys.argv[1:])
    del sys.argv[1:]
    die_with_parent()
    if os.getppid() != parent:
        sys.exit()
    os.set_inheritable(descriptor, False)
    channel = Channel(socket.socket(fileno=descriptor), shared_file)
    os.close(shared_file)
    with suppress(ConnectionError, EOFError):  # the parent may give up at any time
        answer_requests(channel)
