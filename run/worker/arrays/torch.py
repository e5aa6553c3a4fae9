"""PyTorch tensors: on its GPU if it has one, else on the CPU."""

import platform
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import numpy as np
import torch

from kernelgate import tiled
from kernelgate.dtypes import DTYPES
from kernelgate.tiled import Shape

from ..events import event_stopwatch
from ..pages import GpuPages, host_pages
from . import numpy as host_library

ON_GPU = torch.cuda.is_available()
IMMUTABLE = False
OutOfMemory = torch.cuda.OutOfMemoryError
_DEVICE = torch.device("cuda" if ON_GPU else "cpu")
_LABELS = {getattr(torch, dtype.name): name for name, dtype in DTYPES.items()}

repeat_into, repeats = tiled.repeat_into, tiled.repeats


def device() -> str:
    name = torch.cuda.get_device_name() if ON_GPU else f"CPU ({platform.machine()})"
    return f"{name}, PyTorch {torch.__version__}"


def empty(nbytes: int) -> torch.Tensor:
    return torch.empty(nbytes, dtype=torch.uint8, device=_DEVICE)


def fenced(nbytes: int) -> torch.Tensor:
    return torch.as_tensor(GpuPages(nbytes) if ON_GPU else host_pages(nbytes))


def fill(array: torch.Tensor, byte: int) -> None:
    array.fill_(byte)


def upload(array: torch.Tensor, host: np.ndarray) -> None:
    array.copy_(torch.from_numpy(np.require(host, requirements="W")))


def download(array: torch.Tensor) -> np.ndarray:
    return array.to("cpu", copy=True).contiguous().numpy()


def typed(data: torch.Tensor, dtype: np.dtype) -> torch.Tensor:
    return data.view(getattr(torch, dtype.name))


def untyped(array: torch.Tensor) -> torch.Tensor:
    # Flat, because a last axis of length 1 may have any stride, which `view` refuses.
    flat = array.detach().contiguous().as_strided((array.numel(),), (1,))
    return flat.view(torch.uint8).reshape(*array.shape[:-1], -1)


def form(array: Any, want: np.dtype) -> tuple[str, Shape] | None:
    if not isinstance(array, torch.Tensor):
        return None
    return _LABELS.get(array.dtype, str(array.dtype)), tuple(array.shape)


def synchronize() -> None:
    if ON_GPU:
        torch.cuda.synchronize()


def cache_bytes() -> int:
    if not ON_GPU:
        return host_library.cache_bytes()
    return torch.cuda.get_device_properties(_DEVICE).L2_cache_size


def free_bytes() -> int:
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()[0]


@cache
def _side_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def side_stream() -> AbstractContextManager[object]:
    return torch.cuda.stream(_side_stream())


def stall(cycles: int) -> None:
    torch.cuda._sleep(cycles)


def captured(calls: Callable[[], object]) -> Callable[[], None] | None:
    graph = torch.cuda.CUDAGraph()
    with side_stream():
        calls()  # libraries set up their state for this stream
        synchronize()
        graph.capture_begin()
        try:
            try:
                calls()
            finally:
                graph.capture_end()
        except RuntimeError:
            return None
    return graph.replay


def stopwatch(calls: Callable[[], None], capture: bool = True) -> tuple[str, Callable[[], float]]:
    if not ON_GPU:
        return host_library.stopwatch(calls)
    return event_stopwatch(
        calls,
        captured(calls) if capture else None,
        event=lambda: torch.cuda.Event(enable_timing=True),
        elapsed_ms=torch.cuda.Event.elapsed_time,
        synchronize=synchronize,
    )
