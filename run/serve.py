"""The worker process: loads the kernels, then runs jobs until the parent hangs up."""

import faulthandler
import os
import socket
import sys
from contextlib import suppress

from kernelgate.errors import GateError
from kernelgate.run.loader import Functions
from kernelgate.run.messages import Channel
from kernelgate.run.processes import die_with_parent
from kernelgate.run.program import Program


def serve(channel: Channel) -> None:
    options, folder = channel.receive()
    try:
        impl = Program(options, folder) if options.program else Functions(options.impl)
        channel.send(impl.kernels())
        with suppress(EOFError):
            while True:
                channel.send(impl.run(channel.receive(), channel.send))
        if isinstance(impl, Program):
            impl.close()
    except GateError as error:
        channel.send(error)


if __name__ == "__main__":
    descriptor, parent = map(int, sys.argv[1:])
    del sys.argv[1:]
    die_with_parent()
    if os.getppid() != parent:
        sys.exit()
    faulthandler.enable()
    os.set_inheritable(descriptor, False)
    with suppress(ConnectionError):  # the parent may give up before it has heard the kernels
        serve(Channel(socket.socket(fileno=descriptor)))
