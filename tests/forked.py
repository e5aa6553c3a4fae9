"""Runs `gate` in a fork of a process that has done the imports, which are most of a small run.

Its workers start as they always do.
"""

import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(
    ["pytest", "kernelgate.__main__", "kernelgate.run.gate", "kernelgate.gen.catalog"]
)


def run(words, cwd):
    """As `subprocess.run` with its output captured."""
    with tempfile.TemporaryDirectory() as folder:
        streams = Path(folder, "out"), Path(folder, "err")
        process = _SERVER.Process(target=_gate, args=(words, cwd, dict(os.environ), streams))
        process.start()
        try:
            process.join()
        finally:
            process.kill()
        return subprocess.CompletedProcess(words, process.exitcode, *map(Path.read_text, streams))


def _gate(words, cwd, environment, streams):
    from kernelgate.__main__ import main

    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None
    for descriptor, path in enumerate(streams, 1):
        with path.open("wb") as stream:
            os.dup2(stream.fileno(), descriptor)
    sys.argv = ["gate", *words]
    main()
