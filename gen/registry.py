"""Finds the operations: the bundled ones, and those in users' files."""

import importlib
import pkgutil
import sys
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from types import ModuleType

from kernelgate.errors import GateError

from . import ops
from .define.complete import completed
from .define.operation import Operation
from .define.reading import blaming


@cache
def operations(*files: Path) -> dict[str, Operation]:
    """By name: those of these files, or without any the bundled ones."""
    found: dict[str, Operation] = {}
    for operation in (one for file in files for one in _from_file(file)) if files else _bundled():
        if first := found.get(operation.name):
            raise GateError(f"{operation.place}: {operation.name} is also in {first.place}")
        found[operation.name] = completed(operation)
    return found


def _bundled() -> Iterable[Operation]:
    """Each is the `OPERATION` of its module, or among its `OPERATIONS`."""
    found = pkgutil.walk_packages(ops.__path__, f"{ops.__name__}.")
    modules = [importlib.import_module(info.name) for info in found]
    listed = [one for module in modules for one in getattr(module, "OPERATIONS", ())]
    return [module.OPERATION for module in modules if hasattr(module, "OPERATION")] + listed


def _from_file(path: Path) -> Iterable[Operation]:
    """One that `using` has changed stands for the one that it was made from."""
    if not path.is_file():
        raise GateError(f"{path}: no such file of operations")
    sys.path.insert(0, str(path.resolve().parent))
    sys.modules[name] = module = ModuleType(name := f"{path.stem}_operations")
    module.__file__ = str(path)
    with blaming(str(path)):
        exec(compile(path.read_bytes(), str(path), "exec"), vars(module))
    found = [value for value in vars(module).values() if isinstance(value, Operation)]
    if not found:
        raise GateError(
            f'{path}: no operations; decorate a formula with @operation(x="rows n", ...)'
        )
    return {(one.formula, one.name): one for one in found}.values()
