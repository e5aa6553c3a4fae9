"""PyTorch tensors: on its accelerator (CUDA, ROCm, XPU, MPS) if it has one, else on the CPU."""

import os
import platform
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import cache
from typing import Any

import numpy as np
import torch

from kernelgate import tiled
from kernelgate.dtypes import DTYPES, label
from kernelgate.tiled import Shape

from ..events import event_stopwatch, finished
from ..pages import GpuPages, host_pages
from . import Unavailable
from . import numpy as host_library

# The device that PyTorch was built for, if this host has one, unless `--device cpu` hides it.
_HAS_ONE = torch.accelerator.is_available() and os.environ.get("KERNELGATE_ON_CPU") != "1"
_DEVICE = (_HAS_ONE and torch.accelerator.current_accelerator()) or torch.device("cpu")
_ON_HOST = _DEVICE.type == "cpu"
ON_GPU = _DEVICE.type == "cuda"  # only there does the runner use streams, graphs and mapped pages
IMMUTABLE = False
OutOfMemory = torch.OutOfMemoryError
_LABELS = {getattr(torch, d.name): name for name, d in DTYPES.items() if hasattr(torch, d.name)}

repeat_into, repeats = tiled.repeat_into, tiled.repeats


def device() -> str:
    name = f"CPU ({platform.machine()})" if _ON_HOST else _DEVICE.type.upper()
    if _DEVICE.type in ("cuda", "xpu"):
        name = torch.get_device_module(_DEVICE).get_device_name()
    return f"{name}, PyTorch {torch.__version__}"


def empty(nbytes: int) -> torch.Tensor:
    return torch.empty(nbytes, dtype=torch.uint8, device=_DEVICE)


def fenced(nbytes: int) -> torch.Tensor:
    if not (ON_GPU or _ON_HOST):
        raise Unavailable(f"the runner cannot map pages on {_DEVICE.type}")
    return torch.as_tensor(GpuPages(nbytes) if ON_GPU else host_pages(nbytes))


def fill(array: torch.Tensor, byte: int) -> None:
    array.fill_(byte)


def upload(array: torch.Tensor, host: np.ndarray) -> None:
    array.copy_(torch.from_numpy(np.require(host, requirements="W")))


def download(array: torch.Tensor) -> np.ndarray:
    return array.to("cpu", copy=True).contiguous().numpy()


def _stand_in(dtype: np.dtype) -> torch.dtype:
    """uint8 for a type that PyTorch lacks, such as e2m1 with one value a byte."""
    return getattr(torch, dtype.name, torch.uint8)


def typed(data: torch.Tensor, dtype: np.dtype) -> torch.Tensor:
    if not data.numel():  # it has no strides to view by
        shape = (*data.shape[:-1], data.shape[-1] // dtype.itemsize)
        return data.new_empty(shape, dtype=_stand_in(dtype))
    return data.view(_stand_in(dtype))


def untyped(array: torch.Tensor) -> torch.Tensor:
    # Flat, because a last axis of length 1 may have any stride, which `view` refuses.
    flat = array.detach().contiguous().as_strided((array.numel(),), (1,))
    return flat.view(torch.uint8).reshape(*array.shape[:-1], -1)


def form(array: Any, want: np.dtype) -> tuple[str, Shape] | None:
    if not isinstance(array, torch.Tensor):
        return None
    own = _LABELS.get(array.dtype, str(array.dtype))
    return label(want) if array.dtype == _stand_in(want) else own, tuple(array.shape)


def synchronize() -> None:
    """Also clears the error of a refused launch, which PyTorch would raise in some later case.

    That launch wrote nothing, so its own case fails by its outputs. A fault is still raised.
    """
    if ON_GPU:
        with suppress(RuntimeError):
            stall(0)
    _wait()


def _wait() -> None:
    if not _ON_HOST:
        torch.accelerator.synchronize()


def cache_bytes() -> int:
    if not ON_GPU:
        return host_library.cache_bytes()
    return torch.cuda.get_device_properties(_DEVICE).L2_cache_size


def pooled_bytes() -> int:
    return torch.cuda.memory_reserved() - torch.cuda.memory_allocated()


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
    synchronize()  # the side stream does not wait for earlier calls, whose results these may use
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
        return host_library.stopwatch(finished(calls, _wait))
    return event_stopwatch(
        calls,
        captured(calls) if capture else None,
        event=lambda: torch.cuda.Event(enable_timing=True),
        elapsed_ms=torch.cuda.Event.elapsed_time,
        stall=stall,
        synchronize=_wait,
    )
