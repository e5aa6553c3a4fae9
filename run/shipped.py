"""The names that --impl takes beside files: the bundled kernels, and the adapters of engines."""

import pkgutil
from functools import cache
from importlib.util import find_spec

PACKAGE = "kernelgate.kernels"
BUNDLED = {"cuda": "cupy", "cpu": "numpy"}  # each with its array library
_ENGINES = f"{PACKAGE}.engines"


@cache
def engines() -> dict[str, str]:
    """The module of each adapter, by the engine's name. None is imported."""
    package = find_spec(_ENGINES)
    modules = pkgutil.iter_modules((package and package.submodule_search_locations) or [])
    names = (module.name for module in modules if not module.name.startswith("_"))
    return {name.replace("_", "-"): f"{_ENGINES}.{name}" for name in names}


def is_engine(impl: str) -> bool:
    """NAME or NAME:PART."""
    return impl.partition(":")[0] in engines()
