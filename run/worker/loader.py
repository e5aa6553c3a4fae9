"""Imports an implementation, in the worker, and finds the kernels that it declares."""

import importlib
import importlib.util
import pkgutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kernelgate.decorator import DECLARED, Kernel
from kernelgate.errors import GateError

from ..job import Job
from ..options import BUNDLED
from ..protocol import KernelInfo, Outcome
from .arrays import Library, on_gpu, open_library
from .call import SCRATCH, parameters, required, takes_any_name
from .execute import Announce, execute
from .tracebacks import explain

_BUNDLED_PACKAGE = "kernelgate.kernels"


class Functions:
    """The kernels of a Python file, or the bundled ones."""

    def __init__(self, impl: str) -> None:
        self._kernels = load_kernels(impl)

    def kernels(self) -> list[KernelInfo]:
        return [_describe(kernel) for kernel in self._kernels]

    def run(self, job: Job, announce: Announce) -> Outcome:
        return execute(self._kernels[job.kernel], job, announce)


def load_kernels(impl: str) -> list[Kernel]:
    try:
        kernels = _bundled(impl) if impl in BUNDLED else _from_file(Path(impl))
        for kernel in kernels:
            _check_library(kernel)
    except GateError as error:
        raise GateError(f"{impl}: {error}") from error
    except (Exception, SystemExit) as error:
        headline, *notes = explain(error)
        failure = GateError(f"{impl}: cannot load it: {headline}")
        for note in notes:
            failure.add_note(note)
        raise failure from error
    if not kernels:
        raise GateError(f'{impl}: no kernels; decorate a function with @kernelgate.kernel("OP")')
    return kernels


def _check_library(kernel: Kernel) -> None:
    promises = kernel.promises
    needs_buffers = kernel.scratch or promises.strided or promises.unaligned or promises.in_place
    if open_library(kernel.arrays).IMMUTABLE and needs_buffers:
        raise GateError(f"{kernel.arrays} arrays admit no scratch, strided, unaligned or in_place")


def _bundled(impl: str) -> list[Kernel]:
    open_library(BUNDLED[impl])  # "no GPU" says more than a failed import
    package = importlib.import_module(f"{_BUNDLED_PACKAGE}.{impl}")
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        importlib.import_module(module.name)
    return list(DECLARED)


def _from_file(path: Path) -> list[Kernel]:
    """The file's kernels, and its neighbours' for other operations, but never the bundled ones."""
    if not path.is_file() or path.suffix != ".py":
        raise GateError(f"no such Python file; --impl takes {', '.join(BUNDLED)} or FILE.py")
    sys.path.insert(0, str(path.resolve().parent))
    name = f"{path.stem}_kernels" if path.stem in sys.modules else path.stem
    spec = importlib.util.spec_from_file_location(name, path.absolute())
    assert spec and spec.loader
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    # Not exec_module: its cache misses an edit of the same length within the same second.
    exec(compile(path.read_bytes(), str(path.absolute()), "exec"), vars(module))
    own = {kernel.op for kernel in DECLARED if kernel.module == name}
    return [
        kernel
        for kernel in DECLARED
        if kernel.module == name
        or not (kernel.op in own or kernel.module.startswith(f"{_BUNDLED_PACKAGE}."))
    ]


def _describe(kernel: Kernel) -> KernelInfo:
    functions: list[Callable[..., Any]] = list(filter(None, [kernel.function, kernel.prepare]))
    named = frozenset(name for function in functions for name in parameters(function))
    # What `prepare` adds is not known before it runs, so only its own needs are.
    needs = set(required(functions[-1]))
    library = open_library(kernel.arrays)
    return KernelInfo(
        op=kernel.op,
        name=getattr(kernel.function, "__name__", kernel.op),
        device=library.device(),
        promises=kernel.promises,
        takes=None if any(map(takes_any_name, functions)) else named,
        needs=frozenset(needs - {SCRATCH} if kernel.scratch else needs),
        free_gpu_bytes=_free_gpu_bytes(library),
    )


def _free_gpu_bytes(library: Library) -> int:
    """The first use of the GPU. If another process holds it, no kernel gets the blame."""
    try:
        return on_gpu(library).free_bytes() if library.ON_GPU else 0
    except RuntimeError as error:
        raise GateError(f"cannot use the GPU: {' '.join(str(error).split())}") from error
