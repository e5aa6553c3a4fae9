"""The bundled CUDA kernels, dispatched and compiled as for the GPU in $OLDER_ARCH: see gpus.py.

Blackwell's paths (100, 120) use nothing that Hopper lacks, so they run from sm_90 on.
"""

import importlib
import os
import pkgutil
from dataclasses import replace

from gpus import GPUS

import kernelgate
import kernelgate.kernels.cuda as bundled
from kernelgate.decorator import DECLARED
from kernelgate.kernels.cuda.runtime import launch

real, other = launch.gpu(), GPUS[int(os.environ["OLDER_ARCH"])]
if real.arch < min(other.arch, 90):
    raise kernelgate.GateError(f"sm_{real.arch} cannot run the path of sm_{other.arch}")
other = replace(other, shared_bytes=min(real.shared_bytes, other.shared_bytes))
launch._gpu = lambda device: other

for module in pkgutil.walk_packages(bundled.__path__, f"{bundled.__name__}."):
    importlib.import_module(module.name)
DECLARED[:] = [replace(kernel, module=__name__) for kernel in DECLARED]
