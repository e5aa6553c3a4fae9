"""Imports an implementation, in the worker, and finds the kernels that it declares."""

import importlib
import pkgutil
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from types import ModuleType

from kernelgate.decorator import DECLARED, Kernel
from kernelgate.errors import GateError, Stopped

from ..job import Job
from ..protocol import AskDomain, Ending, KernelInfo, KnownFinding, Load, Loaded, Outcome, Request
from ..shipped import BUNDLED, PACKAGE, engines, is_engine
from ..spelling import numbered_apart
from .arrays import Library, on_gpu, open_library
from .call import SCRATCH, parameters, required, takes_any_name
from .execute import Announce, ask_domain, execute
from .sources import Sources, import_file
from .timing import Timer
from .tracebacks import explain


class Functions:
    """The kernels of a Python file, of an engine's adapter, or the bundled ones."""

    def __init__(self, load: Load) -> None:
        impl = load.impl
        find = _bundled if impl in BUNDLED else _adapted if is_engine(impl) else _from_file
        try:
            self.kernels, self._notes = find(impl)
            for kernel in self.kernels:
                _check_library(kernel, load.needs_gpu)
        except GateError as error:
            raise GateError(f"{impl}: {error}") from error
        except (Stopped, KeyboardInterrupt):
            raise
        except BaseException as error:
            headline, *notes = explain(error)
            failure = GateError(f"{impl}: cannot load it: {headline}")
            for note in notes:
                failure.add_note(note)
            raise failure from error
        if not self.kernels:
            raise GateError(
                f'{impl}: no kernels; decorate a function with @kernelgate.kernel("OP")'
            )
        self._sources = Sources(Path(impl) if find is _from_file else None)
        self._timer, self._declared = Timer(self.kernels), len(DECLARED)
        adapter = sys.modules[engines()[impl.partition(":")[0]]] if find is _adapted else None
        self._findings = [KnownFinding(*one) for one in getattr(adapter, "FINDINGS", ())]

    def load(self) -> Loaded:
        names = numbered_apart([(kernel.op, _name(kernel)) for kernel in self.kernels])
        kernels = [
            replace(one, findings=[f for f in self._findings if fnmatchcase(one.name, f.kernel)])
            for one in map(_describe, self.kernels, names)
        ]
        return Loaded(kernels, self._notes, self._sources.digests())

    def run(self, request: Request, announce: Announce) -> Outcome:
        outcome = self._answer(request, announce)
        late, self._declared = DECLARED[self._declared :], len(DECLARED)
        notes = [
            f"left out: {kernel.module}.{_name(kernel)}, a {kernel.op} kernel that was declared "
            "while another ran; import it at the top of the file to judge it"
            for kernel in late
            if not _is_bundled(kernel)
        ]
        return replace(outcome, notes=notes) if notes else outcome

    def _answer(self, request: Request, announce: Announce) -> Outcome:
        if isinstance(request, Job):
            return execute(self.kernels[request.kernel], request, announce)
        if isinstance(request, AskDomain):
            return execute(self.kernels[request.job.kernel], request.job, announce, ask_domain)
        return self._timer.answer(request, announce)

    def finish(self) -> Ending:
        return Ending(sources=self._sources.digests())


def _check_library(kernel: Kernel, needs_gpu: bool) -> None:
    promises, library = kernel.promises, open_library(kernel.arrays)
    in_place = promises.in_place or promises.only_in_place
    needs_buffers = kernel.scratch or promises.strided or promises.unaligned or in_place
    if library.IMMUTABLE and needs_buffers:
        raise GateError(f"{kernel.arrays} arrays admit no scratch, strided, unaligned or in_place")
    if needs_gpu and kernel.arrays != "numpy" and library.device().startswith("CPU"):
        raise GateError(f"--device names a GPU, but {kernel.arrays} finds only the CPU")


def _bundled(impl: str) -> tuple[list[Kernel], list[str]]:
    """With what the package's `notes` function, if it has one, says of this host."""
    open_library(BUNDLED[impl])  # "no GPU" says more than a failed import
    package = importlib.import_module(f"{PACKAGE}.{impl}")
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        importlib.import_module(module.name)
    return list(DECLARED), getattr(package, "notes", list)()


def _adapted(impl: str) -> tuple[list[Kernel], list[str]]:
    """The adapter's `load` function, if it has one, gets the PART and may declare more kernels."""
    name, colon, part = impl.partition(":")
    if colon and not part:
        raise GateError("nothing follows the colon")
    adapter = importlib.import_module(own := engines()[name])
    if hasattr(adapter, "load"):
        adapter.load(part or None)
    elif part:
        raise GateError(f"this adapter has no parts; give --impl {name}")
    modules = {*engines().values(), *(f"{PACKAGE}.{bundled}" for bundled in BUNDLED)} - {own}
    helpers = tuple(f"{module}." for module in modules)
    kernels = [kernel for kernel in DECLARED if not f"{kernel.module}.".startswith(helpers)]
    return kernels, getattr(adapter, "notes", list)()


def _from_file(impl: str) -> tuple[list[Kernel], list[str]]:
    """The kernels that the file declares or imports by name, and others' for other operations.

    The bundled ones are only ever its helpers. The notes name those that are left out.
    """
    if not (path := Path(impl)).is_file() or path.suffix != ".py":
        names = ", ".join([*BUNDLED, *engines()])
        raise GateError(f"no such Python file; --impl takes {names} or FILE.py")
    module = import_file(path)
    own = {kernel.op for kernel in DECLARED if kernel.module == module.__name__}
    by_name = set(map(id, vars(module).values()))
    kernels = [
        kernel
        for kernel in DECLARED
        if not _is_bundled(kernel)
        and (
            kernel.module == module.__name__
            or id(kernel.function) in by_name
            or kernel.op not in own
        )
    ]
    return kernels, list(_left_out(module, kernels))


def _left_out(module: ModuleType, kernels: Sequence[Kernel]) -> Iterator[str]:
    judged, by_name = set(map(id, kernels)), set(map(id, vars(module).values()))
    for kernel in (kernel for kernel in DECLARED if id(kernel) not in judged):
        name = f"{kernel.module}.{_name(kernel)}"
        if not _is_bundled(kernel):
            yield f"left out: {name}, another {kernel.op} kernel; import it by name to judge it"
        elif id(kernel.function) in by_name:
            yield f"left out: {name}, a bundled kernel"


def _is_bundled(kernel: Kernel) -> bool:
    return kernel.module.startswith(f"{PACKAGE}.")


def _name(kernel: Kernel) -> str:
    return getattr(kernel.function, "__name__", kernel.op)


def _describe(kernel: Kernel, name: str) -> KernelInfo:
    functions = list(filter(None, [kernel.function, kernel.plan, kernel.prepare]))
    requires = frozenset(required(kernel.function)) - ({SCRATCH} if kernel.scratch else set())
    later, may_be_prepared = frozenset(parameters(kernel.function)), frozenset[str]()
    for earlier in functions[1:]:  # what it adds is not known before it runs
        may_be_prepared |= later - set(parameters(earlier))
        requires = (requires - set(parameters(earlier))).union(required(earlier))
        later = frozenset(parameters(earlier))
    library = open_library(kernel.arrays)
    return KernelInfo(
        op=kernel.op,
        name=name,
        device=library.device(),
        promises=kernel.promises,
        takes=frozenset(name for function in functions for name in _named(function)),
        takes_more=any(map(takes_any_name, functions)),
        requires=requires,
        free_gpu_bytes=_free_gpu_bytes(library),
        may_be_prepared=may_be_prepared,
        on_gpu=library.ON_GPU,
        domain=_named(kernel.takes) if kernel.takes else None,
    )


def _named(function: Callable[..., object]) -> dict[str, bool]:
    """Its arguments, and whether each is required."""
    return {
        name: name in required(function)
        for name, one in parameters(function).items()
        if one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL)
    }


def _free_gpu_bytes(library: Library) -> int:
    """The first use of the GPU. If another process holds it, no kernel gets the blame."""
    try:
        return on_gpu(library).free_bytes() if library.ON_GPU else 0
    except RuntimeError as error:
        raise GateError(f"cannot use the GPU: {' '.join(str(error).split())}") from error
