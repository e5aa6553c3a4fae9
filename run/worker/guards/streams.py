"""Runs a kernel as an engine does: on a stream that is still busy, and from a captured graph."""

import time
from typing import Any

from ...protocol import NextLaunch
from ..arrays import GpuLibrary, Unavailable, on_gpu
from ..buffers import NAN_POISON
from ..call import Launch
from .trial import Trial

_STALL_SECONDS = (0.002, 0.04)  # the second is for a call that outlasts the first
_CYCLES_A_SECOND = 3e9  # no GPU is faster, so a stall is never shorter than asked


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
    saved = _withhold_inputs(gpu, launch)
    with gpu.side_stream():
        launch.poison(NAN_POISON)  # an allocation or a compilation would outlast the stall
        gpu.stall(0)
        gpu.synchronize()
        start = time.perf_counter()
        gpu.stall(int(seconds * _CYCLES_A_SECOND))
        _deliver_inputs(launch, saved)
        result = launch.caller()()
        in_time = time.perf_counter() - start < seconds
        # Work that the stream does not wait for then finds its inputs gone.
        for buffer in launch.inputs.values():
            gpu.fill(buffer.bytes, 0)
    trial.keep(launch.collect(result))
    return in_time


def _replay_graph(trial: Trial, gpu: GpuLibrary) -> None:
    trial.begin(
        NextLaunch("in a captured graph, replayed on new inputs: does the host keep any state?")
    )
    launch = trial.launch()
    saved = _withhold_inputs(gpu, launch)
    launch.poison(NAN_POISON)
    gpu.synchronize()
    results = []
    replay = gpu.captured(lambda: results.append(launch.caller()()))
    if replay is None:
        raise Unavailable("the call cannot be captured")
    gpu.synchronize()
    replay()
    gpu.synchronize()
    _deliver_inputs(launch, saved)
    replay()
    trial.keep(launch.collect(results[-1]))


def _withhold_inputs(gpu: GpuLibrary, launch: Launch) -> dict[str, Any]:
    """Move the batch inputs aside. Zeros take their place, which are valid for any operation."""
    saved = {name: gpu.empty(len(buffer.bytes)) for name, buffer in launch.inputs.items()}
    for name, buffer in launch.inputs.items():
        saved[name][:] = buffer.bytes
        gpu.fill(buffer.bytes, 0)
    gpu.synchronize()
    return saved


def _deliver_inputs(launch: Launch, saved: dict[str, Any]) -> None:
    for name, buffer in launch.inputs.items():
        buffer.bytes[:] = saved[name]
    launch.poison(NAN_POISON)
