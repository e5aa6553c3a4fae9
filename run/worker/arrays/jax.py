"""JAX arrays, on its default device: a CPU, a GPU or a TPU.

They are immutable, so the runner's buffers stay on the host, and each launch uploads its inputs.
"""

import os
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import jax
import numpy as np

from kernelgate.dtypes import label
from kernelgate.errors import GateError
from kernelgate.tiled import Shape

from ..events import finished
from . import numpy as host_library

ON_GPU = False  # the buffers are not, and JAX shows no streams
IMMUTABLE = True
OutOfMemory: type[Exception] = MemoryError

empty, fenced, fill = host_library.empty, host_library.fenced, host_library.fill
upload, download = host_library.upload, host_library.download
repeat_into, repeats = host_library.repeat_into, host_library.repeats

# Else JAX takes most of the GPU at once, and a second worker finds none.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def device() -> str:
    try:
        kind = jax.devices()[0].device_kind
    except RuntimeError as error:
        raise GateError(f"JAX has no device: {' '.join(str(error).split())}") from error
    return f"{'CPU' if kind == 'cpu' else kind}, JAX {jax.__version__}"


def typed(data: np.ndarray, dtype: np.dtype) -> jax.Array:
    with jax.enable_x64() if dtype.itemsize == 8 else nullcontext():  # else JAX narrows it
        return jax.device_put(data.view(dtype), may_alias=False)


def untyped(array: jax.Array) -> np.ndarray:
    return host_library.untyped(np.asarray(array))


def form(array: Any, want: np.dtype) -> tuple[str, Shape] | None:
    return (label(array.dtype), array.shape) if isinstance(array, jax.Array) else None


def synchronize() -> None:
    jax.block_until_ready(jax.live_arrays())


def cache_bytes() -> int:
    return 64 << 20  # JAX does not say; a large GPU's


def stopwatch(calls: Callable[[], None], capture: bool = True) -> tuple[str, Callable[[], float]]:
    return host_library.stopwatch(finished(calls, synchronize))
