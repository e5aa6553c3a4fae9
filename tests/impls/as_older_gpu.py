"""The bundled CUDA kernels, dispatched and compiled as for the GPU in $OLDER_ARCH (75, 80, 89)."""

import importlib
import os
import pkgutil
from dataclasses import replace

import kernelgate.kernels.cuda as bundled
from kernelgate.decorator import DECLARED
from kernelgate.kernels.cuda import launch

arch = int(os.environ["OLDER_ARCH"])
real = launch.gpu()
shared_bytes = min(real.shared_bytes, {75: 64, 80: 163, 89: 99}[arch] * 1024)
older = launch.Gpu(min(arch, real.arch), 40, shared_bytes)
launch._gpu = lambda device: older

for module in pkgutil.iter_modules(bundled.__path__, f"{bundled.__name__}."):
    importlib.import_module(module.name)
DECLARED[:] = [replace(kernel, module=__name__) for kernel in DECLARED]
