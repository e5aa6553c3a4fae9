"""An external program as kernels, in the worker. docs/programs.md describes the protocol.

Each launch goes through a folder, so the guards meet the program as they do a NumPy function.
"""

import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from kernelgate.decorator import Kernel
from kernelgate.dtypes import U8
from kernelgate.errors import GateError, Unsupported
from kernelgate.terminal import printable
from kernelgate.tiled import Layout, Tiled

from ..job import Job
from ..options import Options
from ..processes import die_with_parent, exit_words
from ..protocol import KernelInfo, Outcome
from ..worker.buffers import Fault
from ..worker.execute import Announce, Crash, execute
from . import folders

_MARK = b"kernelgate: "
_LONGEST_LINE = 1 << 13
_SHOWN_BYTES = 1 << 13  # of what else it prints before one answer
_FLOOD_BYTES = 1 << 20
_EXIT_SECONDS = 1


class Program:
    _job: Job  # the one being run

    def __init__(self, options: Options, folder: Path) -> None:
        self._folder = folder / "case"
        try:
            self._process = subprocess.Popen(
                options.program,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                preexec_fn=die_with_parent,
            )
            device, offers = self._greeting()
        except OSError as error:
            raise GateError(f"{options.impl}: cannot start it: {error.strerror}") from error
        except Crash as crash:
            raise GateError(f"{options.impl}: before it said 'ready', {crash}") from crash
        if not offers:
            raise GateError(f"{options.impl}: no kernels; print 'kernelgate: op NAME' for each")
        name, promises = Path(options.program[0]).name, options.promised()
        self._kernel = Kernel("", self._launch, name, "numpy", promises, None, None, external=True)
        self._infos = [
            KernelInfo(op, name, device, promises, takes, takes) for op, takes in offers.items()
        ]

    def kernels(self) -> list[KernelInfo]:
        return self._infos

    def run(self, job: Job, announce: Announce) -> Outcome:
        self._job = job
        return execute(self._kernel, job, announce)

    def close(self) -> None:
        """The end of its input tells it to exit. A sanitizer then prints its report."""
        assert self._process.stdin
        with suppress(Crash, BrokenPipeError):
            self._process.stdin.close()
            list(self._lines())
        if status := self._process.poll():
            print(f"note: after its last case, the program {exit_words(status)}", file=sys.stderr)

    def _greeting(self) -> tuple[str, dict[str, frozenset[str]]]:
        """Its device, and the options that it takes for each operation."""
        device, offers = "unnamed device", {}
        lines = self._lines()
        while True:
            match word_and_text := next(lines):
                case "device", text:
                    device = text
                case "op", text if text:
                    op, *options = text.split()
                    offers[op] = frozenset(options)
                case "ready", version if version == str(folders.VERSION):
                    return device, offers
                case _:
                    raise _unexpected(*word_and_text, f"op NAME, device or ready {folders.VERSION}")

    def _launch(self, **arrays: Any) -> None:
        """The arrays may be another batch than the job's. The outputs come poisoned."""
        inputs = {name: Tiled(arrays[name], arrays[name].shape) for name in self._job.inputs}
        outputs = {name: arrays[name] for name in self._job.outputs}
        layouts = {name: Layout(a.dtype, a.shape, a.shape) for name, a in outputs.items()}
        poison = int(next(iter(outputs.values())).view(U8).flat[0])
        self._hand_over(replace(self._job, inputs=inputs, outputs=layouts), poison)
        match word_and_text := next(self._lines()):
            case "done", _:
                for name, tiled in folders.read_outputs(self._folder, layouts).items():
                    outputs[name][:] = tiled.tile
            case "skip", reason:
                raise Unsupported(reason)
            case "fail", reason:
                raise Fault(reason or "the program gave no reason")
            case _:
                raise _unexpected(*word_and_text, "done, skip, fail or abort")

    def _hand_over(self, job: Job, poison: int) -> None:
        try:
            with suppress(FileNotFoundError):
                shutil.rmtree(self._folder)  # with the last launch's outputs
            self._folder.mkdir()
            folders.write_manifest(self._folder, job, poison)
            for name, tiled in job.inputs.items():
                folders.tensor_path(self._folder, name).write_bytes(tiled.tile.view(U8).data)
        except OSError as error:
            cause = f"cannot write a case: {error.strerror}; TMPDIR chooses the place"
            raise GateError(f"{self._folder}: {cause}") from error
        assert self._process.stdin
        with suppress(BrokenPipeError):  # its last words and its exit status say more
            self._process.stdin.write(bytes(self._folder) + b"\n")
            self._process.stdin.flush()

    def _lines(self) -> Iterator[tuple[str, str]]:
        """Each line of the protocol, as its first word and the rest. Other prints are passed on."""
        assert self._process.stdout
        printed = 0
        while line := self._process.stdout.readline(_LONGEST_LINE):
            other, mark, message = line.partition(_MARK)
            if other and printed < _SHOWN_BYTES:
                more = " (and more; standard error has no limit)"
                print(_text(other) + more * (printed + len(line) >= _SHOWN_BYTES), file=sys.stderr)
            if (printed := printed + len(line)) > _FLOOD_BYTES:
                raise Crash("the program flooded its standard output: over 1 MiB without an answer")
            if mark:
                word, _, text = _text(message).strip().partition(" ")
                yield word, text.strip()
        try:
            status = self._process.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            raise Crash("the program closed its standard output") from None
        raise Crash(f"the program {exit_words(status)}")


def _text(data: bytes) -> str:
    return printable(data.decode(errors="replace").rstrip().expandtabs())


def _unexpected(word: str, text: str, want: str) -> Crash:
    if word == "abort":
        return Crash(f"the program gave up: {text}")
    return Crash(f"the program said {f'{word} {text}'.strip()!r}, want {want}")
