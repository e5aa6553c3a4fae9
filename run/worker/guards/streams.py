"""Runs a kernel as an engine does: on a stream that is still busy, and from a captured graph."""

import time
from collections.abc import Iterable
from typing import Any

from ...job import Job
from ...protocol import NextLaunch
from ..arrays import GpuLibrary, Unavailable, on_gpu
from ..buffers import NAN_POISON, Buffer
from ..call import Launch, overwritten
from .stand_ins import in_own_order, reordered, stand_ins
from .trial import Trial

_STALL_SECONDS = (0.002, 0.04)  # the second is for a call that outlasts the first
_CYCLES_A_SECOND = 3e9  # no GPU is faster, so a stall is never shorter than asked
_REORDERED = (
    "in a captured graph, replayed on the batch in another order: "
    "does the host keep any lengths or indices?"
)


def check_streams(trial: Trial) -> None:
    waits = False
    with trial.guard("late-inputs"):
        waits = not launch_on_busy_stream(trial)
    with trial.guard("graph-replay"):
        gpu = on_gpu(trial.library)
        if waits:  # not even tried, since a capture that fails can leave a library unusable
            raise Unavailable("the call waits for the GPU, so it cannot be captured")
        _replay_graph(trial, gpu)


def launch_on_busy_stream(trial: Trial) -> bool:
    """False if the call waits for the GPU. Work on another stream makes the outputs wrong."""
    gpu = on_gpu(trial.library)
    return any(_launch_late(trial, gpu, seconds) for seconds in _STALL_SECONDS)


def _launch_late(trial: Trial, gpu: GpuLibrary, seconds: float) -> bool:
    """Queue the inputs and the poison behind a stall. True if the call returned before it ended."""
    trial.begin(
        NextLaunch("on a side stream whose inputs arrive late: is all work on the current stream?")
    )
    launch = trial.launch()
    late = _LateInputs(trial, launch)
    with gpu.side_stream():
        launch.poison(NAN_POISON)  # an allocation or a compilation would outlast the stall
        gpu.stall(0)
        gpu.synchronize()
        start = time.perf_counter()
        gpu.stall(int(seconds * _CYCLES_A_SECOND))
        late.deliver()
        result = launch.caller()()
        in_time = time.perf_counter() - start < seconds
        # Work that the stream does not wait for then finds its inputs gone.
        late.withhold(launch.inputs.values())
    trial.keep(launch.collect(result))
    return in_time


def _replay_graph(trial: Trial, gpu: GpuLibrary) -> None:
    words = "in a captured graph, replayed on new inputs: does the host keep any state?"
    trial.begin(NextLaunch(words))
    launch = trial.launch()
    late = _LateInputs(trial, launch)
    launch.poison(NAN_POISON)
    gpu.synchronize()
    results = []
    replay = gpu.captured(lambda: results.append(launch.caller()()))
    if replay is None:
        trial.spoils_process = True  # PyTorch's allocator and generator then think that it goes on
        raise Unavailable("the call cannot be captured")
    gpu.synchronize()
    replay()
    gpu.synchronize()
    late.deliver()
    replay()
    trial.keep(launch.collect(results[-1]))
    # What the host kept of the case's own batch, in the launches before, is right only for that.
    if other := reordered(trial):
        trial.begin(NextLaunch(_REORDERED))
        late.replace(other.job)
        replay()
        trial.keep(in_own_order(other, launch.collect(results[-1])))


class _LateInputs:
    """Holds back a launch's inputs and state. Other values, which are valid too, stand in."""

    def __init__(self, trial: Trial, launch: Launch) -> None:
        self._library, self._launch = trial.library, launch
        shared = overwritten(trial.kernel, trial.job)
        buffers = launch.inputs | {shared[name]: b for name, b in launch.updated.items()}
        self._buffers = buffers
        self._own = {buffer: self._copy(buffer) for buffer in buffers.values()}
        self._stand_ins = {}
        for name, content in stand_ins(trial).items():
            buffers[name].hold(content)
            self._stand_ins[buffers[name]] = self._copy(buffers[name])
        self.withhold(buffers.values())
        self._library.synchronize()

    def _copy(self, buffer: Buffer) -> Any:
        copy = self._library.empty(len(buffer.bytes))
        copy[:] = buffer.bytes
        return copy

    def withhold(self, buffers: Iterable[Buffer]) -> None:
        for buffer in buffers:
            if buffer in self._stand_ins:
                buffer.bytes[:] = self._stand_ins[buffer]
            else:
                self._library.fill(buffer.bytes, 0)

    def replace(self, job: Job) -> None:
        for name, buffer in self._buffers.items():
            buffer.hold(job.inputs[name])
        self._launch.poison(NAN_POISON)

    def deliver(self) -> None:
        for buffer, own in self._own.items():
            buffer.bytes[:] = own
        self._launch.poison(NAN_POISON)
