"""PyTorch tensors: on its GPU if it has one, else on the CPU."""

import platform
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from kernelgate.dtypes import DTYPES
from kernelgate.run.arrays import numpy as host_library
from kernelgate.tiled import Shape

_ON_GPU = torch.cuda.is_available()
_DEVICE = torch.device("cuda" if _ON_GPU else "cpu")
_LABELS = {getattr(torch, dtype.name): name for name, dtype in DTYPES.items()}


def device() -> str:
    name = torch.cuda.get_device_name() if _ON_GPU else f"CPU ({platform.machine()})"
    return f"{name}, PyTorch {torch.__version__}"


def empty(nbytes: int) -> torch.Tensor:
    return torch.empty(nbytes, dtype=torch.uint8, device=_DEVICE)


def upload(host: np.ndarray) -> torch.Tensor:
    return torch.tensor(host, device=_DEVICE)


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
    if _ON_GPU:
        torch.cuda.synchronize()


def cache_bytes() -> int:
    if not _ON_GPU:
        return host_library.cache_bytes()
    return torch.cuda.get_device_properties(_DEVICE).L2_cache_size


def stopwatch(calls: Callable[[], None]) -> tuple[str, Callable[[], float]]:
    if not _ON_GPU:
        return host_library.stopwatch(calls)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    graph = torch.cuda.CUDAGraph()
    try:
        with torch.cuda.stream(torch.cuda.current_stream()), torch.cuda.graph(graph):
            calls()
        method, replay = "graph replay", graph.replay
    except RuntimeError:
        method, replay = "events", calls

    def seconds() -> float:
        replay()  # keeps the GPU busy, so that the next launch's latency is not timed
        start.record()
        replay()
        end.record()
        synchronize()
        return start.elapsed_time(end) / 1e3

    return method, seconds
