"""Compiles the .cu files through CuPy, and launches their kernels on its current stream."""

import ctypes
from functools import cache, lru_cache
from typing import Any

import cupy
import numpy as np
from cuda.bindings import driver

from .gpu import Gpu, path_for
from .source import OPTIONS, source


def _path(device: int) -> tuple[int, str | None]:
    found = cupy.cuda.runtime.getDeviceProperties(device)
    return path_for(10 * found["major"] + found["minor"], cupy.cuda.nvrtc.getVersion())


@cache
def _gpu(device: int) -> Gpu:
    found = cupy.cuda.runtime.getDeviceProperties(device)
    return Gpu(_path(device)[0], found["multiProcessorCount"], found["sharedMemPerBlockOptin"])


def why_portable() -> str | None:
    """Why this GPU does not get its own kernels, if it does not."""
    return _path(cupy.cuda.runtime.getDevice())[1]


def gpu() -> Gpu:
    return _gpu(cupy.cuda.runtime.getDevice())


@cupy.memoize(for_each_device=True)  # type: ignore[untyped-decorator]
def _compiled(file: str, name: str, arch: int) -> cupy.RawKernel:
    # CuPy appends its own -arch, which lacks Hopper's wgmma; NVRTC takes the first.
    options = (*OPTIONS, f"-DTARGET_ARCH={arch}", *["-arch=sm_90a"] * (arch == 90))
    module = cupy.RawModule(code=source(file), options=options, name_expressions=[name])
    kernel = module.get_function(name)
    kernel.max_dynamic_shared_size_bytes = gpu().shared_bytes - kernel.shared_size_bytes
    if arch == 90:  # or a cluster could have only 8 blocks
        attribute = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
        driver.cuFuncSetAttribute(driver.CUfunction(kernel.kernel.ptr), attribute, 1)
    return kernel


@lru_cache(maxsize=4096)
def _configuration(
    grid: int | tuple[int, ...],
    threads: int,
    shared_bytes: int,
    cluster: tuple[int, int, int] | None,
    overlap: bool,
    stream: int,
) -> driver.CUlaunchConfig:
    attributes, ids = [], driver.CUlaunchAttributeID
    if cluster:
        attributes.append(attribute := driver.CUlaunchAttribute())
        attribute.id = ids.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        size = attribute.value.clusterDim
        size.x, size.y, size.z = cluster
    if overlap:
        attributes.append(attribute := driver.CUlaunchAttribute())
        attribute.id = ids.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1

    config = driver.CUlaunchConfig()
    blocks = (grid,) if isinstance(grid, int) else grid
    config.gridDimX, config.gridDimY, config.gridDimZ = (*blocks, 1, 1)[:3]
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes = shared_bytes
    config.hStream = driver.CUstream(stream)
    config.attrs, config.numAttrs = attributes, len(attributes)
    return config


def _argument(value: Any) -> bytes:
    if type(value) is bytes:
        return value
    if value is None or isinstance(value, cupy.ndarray):
        return (0 if value is None else value.data.ptr).to_bytes(8, "little")
    if isinstance(value, np.generic):
        return bytes(value.data)
    return bytes(ctypes.c_float(value) if isinstance(value, float) else ctypes.c_int(value))


def launch(
    file: str,
    name: str,
    grid: int | tuple[int, ...],
    threads: int,
    *arguments: Any,
    shared_bytes: int = 0,
    cluster: tuple[int, int, int] | None = None,
    overlap: bool = False,
) -> None:
    """Launch `name`, a C++ expression such as "delta_gates<Half>", from `file`, such as
    "steps/steps.cu".

    Arrays and None become pointers, int an int, float a float, NumPy scalars keep their type, and
    bytes are a struct.
    cluster: blocks to a cluster; needs sm_90.
    overlap: from sm_90 on, the kernel may start before the previous one has finished. It must
        call wait_for_previous_kernel() before it touches memory that others write or read.
    """
    arch, stream = gpu().arch, cupy.cuda.get_current_stream().ptr
    config = _configuration(grid, threads, shared_bytes, cluster, overlap and arch >= 90, stream)
    pointers = (ctypes.c_char_p * len(arguments))(*map(_argument, arguments))
    function = driver.CUfunction(_compiled(file, name, arch).kernel.ptr)
    (status,) = driver.cuLaunchKernelEx(config, function, ctypes.addressof(pointers), 0)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"{name} did not launch: {status.name}")


gpu()  # refuses an old GPU once, while the kernels are loaded, and not in every case
