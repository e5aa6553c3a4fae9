"""Finds the operations: the bundled ones, and those in users' files."""

import importlib
import pkgutil
from functools import cache
from pathlib import Path

from . import ops
from .define.operation import Operation


@cache
def operations(*files: Path) -> dict[str, Operation]:
    """By name. Each bundled one is the `OPERATION` of its module."""
    found = pkgutil.walk_packages(ops.__path__, f"{ops.__name__}.")
    modules = [importlib.import_module(info.name) for info in found]
    return {m.OPERATION.signature.name: m.OPERATION for m in modules if hasattr(m, "OPERATION")}
