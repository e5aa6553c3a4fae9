"""An external program as kernels, in the worker. docs/programs.md describes the protocol.

Each launch goes through a folder, so the guards meet the program as they do a NumPy function.
"""

import math
import shutil
import statistics
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kernelgate.decorator import Kernel
from kernelgate.dtypes import U8
from kernelgate.errors import GateError, Unsupported
from kernelgate.processes import die_with_parent, exit_words
from kernelgate.terminal import printable
from kernelgate.tiled import Layout, Tiled

from ..job import Job
from ..protocol import (
    BeginTiming,
    Ending,
    EndTiming,
    KernelInfo,
    Load,
    Loaded,
    Outcome,
    Request,
    TakeSample,
    Timing,
)
from ..worker.buffers import NAN_POISON, Fault
from ..worker.execute import Announce, Crash, execute
from ..worker.guards import run_guarded
from ..worker.guards.trial import Trial
from ..worker.sources import program_digests
from . import folders

_MARK = b"kernelgate: "
_LONGEST_LINE = 1 << 13
_SHOWN_BYTES = 1 << 13  # of what else it prints before one answer
_FLOOD_BYTES = 1 << 20
_EXIT_SECONDS = 1


@dataclass(frozen=True)
class _Offer:
    op: str
    options: frozenset[str]
    name: str  # from a `kernel` line, which only a program with several for one operation needs


class Program:
    _job: Job  # the one being run
    _reported: list[str]  # the times of its last launch

    def __init__(self, load: Load) -> None:
        assert load.folder
        self._load, self._folder = load, load.folder / "case"
        self._timed: dict[int, tuple[Job, list[float]]] = {}  # by kernel, with the samples
        try:
            self._process = subprocess.Popen(
                load.program,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                preexec_fn=die_with_parent,
            )
            self._device, self._offers = self._greeting()
        except OSError as error:
            raise GateError(f"{load.impl}: cannot start it: {error.strerror}") from error
        except Crash as crash:
            raise GateError(f"{load.impl}: before it said 'ready', {crash}") from crash
        _check_offers(load.impl, self._offers)
        self._kernel = Kernel(
            "", self._launch, "", "numpy", load.promises, None, None, external=True
        )

    def load(self) -> Loaded:
        program = Path(self._load.program[0]).name
        kernels = [
            KernelInfo(
                op=offer.op,
                name=f"{program}#{offer.name}" if offer.name else program,
                device=self._device,
                promises=self._load.promises,
                takes=offer.options,
            )
            for offer in self._offers
        ]
        return Loaded(kernels, sources=program_digests(self._load.program))

    def run(self, request: Request, announce: Announce) -> Outcome:
        match request:
            case Job():
                return self._execute(request, announce, run_guarded)
            case BeginTiming(job):
                self._timed[job.kernel] = job, []
                return Outcome()
            case TakeSample(index) if index in self._timed:
                return self._execute(self._timed[index][0], announce, self._sample)
            case EndTiming(index) if index in self._timed:
                job, samples = self._timed.pop(index)
                return Outcome(timing=Timing("reported", samples, job.moved_bytes))
        return Outcome("skip", ["a program is timed only by what it reports"])

    def _execute(self, job: Job, announce: Announce, work: Callable[[Trial], Outcome]) -> Outcome:
        unnamed = set(job.optional) - self._offers[job.kernel].options
        outputs = {name: layout for name, layout in job.outputs.items() if name not in unnamed}
        self._job = replace(job, outputs=outputs)
        return execute(self._kernel, self._job, announce, work)

    def _sample(self, trial: Trial) -> Outcome:
        launch = trial.launch()
        launch.poison(NAN_POISON)
        outputs = launch.run()
        try:
            seconds = statistics.median(map(float, self._reported))
        except ValueError:
            seconds = math.nan
        if not 1e-12 < seconds < 1e6:
            got = f"the time {self._reported[0]!r}" if self._reported else "no time"
            want = "say 'kernelgate: time SECONDS' before 'done', as kg_report_time does"
            raise GateError(f"{self._load.impl}: it reported {got} for {trial.job.id}; {want}")
        self._timed[trial.job.kernel][1].append(seconds)
        remark = "right at first, but not in the timed calls"  # shown only if these outputs fail
        return Outcome(lines=[remark], outputs=[outputs])

    def finish(self) -> Ending:
        """The end of its input tells it to exit. A sanitizer then reports, and sets its status."""
        assert self._process.stdin
        with suppress(BrokenPipeError):
            self._process.stdin.close()
        faults: list[str] = []

        def read_last_words() -> None:
            with suppress(Crash):
                lines = self._lines(most_bytes=math.inf)
                faults.extend(f"said {w} {text}" for w, text in lines if w in ("fail", "abort"))

        # A process that it started may keep the pipe open for ever.
        reader = threading.Thread(target=read_last_words, daemon=True)
        reader.start()
        status = self._process.wait()  # the parent keeps the deadline
        reader.join(_EXIT_SECONDS)
        if status:
            faults.append(exit_words(status))
        return Ending(Outcome("crash", [f"the program {faults[0]}"]) if faults else None)

    def _greeting(self) -> tuple[str, list[_Offer]]:
        """Its device, and its kernels."""
        device, name, offers = "unnamed device", "", []
        lines = self._lines()
        while True:
            match word_and_text := next(lines):
                case "device", text:
                    device = text
                case "kernel", text if text:
                    name = text
                case "op", text if text:
                    op, *options = text.split()
                    offers.append(_Offer(op, frozenset(options), name))
                    name = ""
                case "ready", version if version == str(folders.VERSION):
                    return device, offers
                case _:
                    raise _unexpected(*word_and_text, f"op NAME, device or ready {folders.VERSION}")

    def _launch(self, **arrays: Any) -> None:
        """The arrays may be another batch than the job's. The outputs come poisoned."""
        inputs = {name: Tiled(arrays[name], arrays[name].shape) for name in self._job.inputs}
        outputs = {name: arrays[name] for name in self._job.outputs}
        layouts = {name: Layout(a.dtype, a.shape, a.shape) for name, a in outputs.items()}
        poisoned = [array for name, array in outputs.items() if name not in inputs and array.size]
        poison = int(poisoned[0].view(U8).flat[0]) if poisoned else NAN_POISON
        params = {name: arrays[name] for name in self._job.params}
        job = replace(self._job, inputs=inputs, outputs=layouts, params=params)
        self._hand_over(job, poison)
        lines, self._reported = self._lines(), []
        while (word_and_text := next(lines))[0] == "time":
            self._reported.append(word_and_text[1])
        match word_and_text:
            case "done", _:
                for name, tiled in folders.read_outputs(self._folder, job).items():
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
            folders.write_manifest(self._folder, job, poison, self._offers[job.kernel].name)
            for name, tiled in job.inputs.items():
                folders.tensor_path(self._folder, name).write_bytes(folders.raw_bytes(tiled.tile))
        except OSError as error:
            cause = f"cannot write a case: {error.strerror}; TMPDIR chooses the place"
            raise GateError(f"{self._folder}: {cause}") from error
        assert self._process.stdin
        with suppress(BrokenPipeError):  # its last words and its exit status say more
            self._process.stdin.write(bytes(self._folder) + b"\n")
            self._process.stdin.flush()

    def _lines(self, most_bytes: float = _FLOOD_BYTES) -> Iterator[tuple[str, str]]:
        """Each line of the protocol, as its first word and the rest. Other prints are passed on."""
        assert self._process.stdout
        printed = 0
        while line := self._process.stdout.readline(_LONGEST_LINE):
            other, mark, message = line.partition(_MARK)
            if other and printed < _SHOWN_BYTES:
                more = " (and more; standard error has no limit)"
                print(_text(other) + more * (printed + len(line) >= _SHOWN_BYTES), file=sys.stderr)
            if (printed := printed + len(line)) > most_bytes:
                raise Crash("the program flooded its standard output: over 1 MiB without an answer")
            if mark:
                word, _, text = _text(message).strip().partition(" ")
                yield word, text.strip()
        try:
            status = self._process.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            raise Crash("the program closed its standard output") from None
        raise Crash(f"the program {exit_words(status)}")


def _check_offers(impl: str, offers: list[_Offer]) -> None:
    if not offers:
        raise GateError(f"{impl}: no kernels; print 'kernelgate: op NAME' for each")
    for op in dict.fromkeys(offer.op for offer in offers):
        names = [offer.name for offer in offers if offer.op == op]
        if len(names) > 1 and len(set(names) - {""}) < len(names):
            advice = "build it with the header of `gate header`, or give each a 'kernel NAME' line"
            raise GateError(
                f"{impl}: its {len(names)} kernels for {op} cannot be told apart; {advice}"
            )


def _text(data: bytes) -> str:
    return printable(data.decode(errors="replace").rstrip().expandtabs())


def _unexpected(word: str, text: str, want: str) -> Crash:
    if word == "abort":
        return Crash(f"the program gave up: {text}")
    return Crash(f"the program said {f'{word} {text}'.strip()!r}, want {want}")
