"""The files that an implementation's code lies in. Shards of one run must agree on them."""

import hashlib
import importlib.machinery as machinery
import importlib.util
import os
import platform
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from types import ModuleType

from kernelgate.files import is_same_file

from ..options import named_files

IMPL_FILE = "the --impl file"  # its key among the digests, as each host may name it otherwise
_INSTALLED = {"site-packages", "dist-packages"}
_SCRIPTS = {".py", ".sh", ".bash", ".pl", ".rb", ".js", ".mjs", ".ts", ".jl", ".lua", ".mojo", ".R"}


class _WaryLoader(machinery.SourceFileLoader):
    """Python trusts its cached bytecode after an edit of the same length within the same second."""

    def get_data(self, path: str) -> bytes:
        edited = Path(self.path).stat().st_ctime_ns
        if path.endswith(".pyc") and Path(path).stat().st_mtime_ns <= edited:
            raise FileNotFoundError(path)  # Python then compiles the source, and caches that
        return super().get_data(path)


def import_file(path: Path) -> ModuleType:
    """It can import the modules beside it, and gets them as they are now."""
    folder = path.resolve().parent

    def find_neighbours(place: str) -> machinery.FileFinder:
        if not (Path(place).is_dir() and _within(Path(place), folder)):
            raise ImportError
        extensions = machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES
        return machinery.FileFinder(place, extensions, (_WaryLoader, [".py"]))

    sys.path.insert(0, str(folder))
    sys.path_hooks.insert(0, find_neighbours)
    sys.path_importer_cache.pop(str(folder), None)
    name = f"{path.stem}_kernels" if path.stem in sys.modules else path.stem
    spec = importlib.util.spec_from_file_location(name, path.absolute())
    assert spec
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    exec(compile(path.read_bytes(), str(path.absolute()), "exec"), vars(module))  # with no cache
    return module


def _within(place: Path, folder: Path) -> Path | None:
    """Where a folder lies in another, by its name or behind a link.

    A virtual environment or a Python may lie in there too, and is no part of its code.
    """
    for path in place, Path(os.path.realpath(place)):
        if path.is_relative_to(folder) and not path.is_relative_to(Path(os.__file__).parent):
            relative = path.relative_to(folder)
            return None if _INSTALLED.intersection(relative.parts) else relative
    return None


class Sources:
    """A Python file, and the modules that it has imported so far from its folder and below."""

    def __init__(self, path: Path | None) -> None:
        self._path = path and path.resolve()
        self._digests = {IMPL_FILE: _digest(path)} if path else {}
        self._seen: set[str] = set()

    def digests(self) -> dict[str, str]:
        for module in list(sys.modules.values()) if self._path else ():
            if issubclass(type(module), ModuleType):
                # Not getattr or vars, which would make a lazy module import itself.
                file = object.__getattribute__(module, "__dict__").get("__file__")
                if isinstance(file, str) and file not in self._seen and Path(file).is_file():
                    self._seen.add(file)
                    self._add(Path(file))
        return dict(self._digests)

    def _add(self, file: Path) -> None:
        assert self._path
        if (place := _within(file.parent, self._path.parent)) and not is_same_file(
            file, self._path
        ):
            self._digests |= _entry(str(place / file.name), file)


def program_digests(command: Sequence[str]) -> dict[str, str]:
    """Of the programs and scripts that it names, but not of other files, which it may write."""
    digests: dict[str, str] = {}
    for name, path in named_files(command).items():
        with suppress(OSError):
            if path.is_file() and (os.access(path, os.X_OK) or path.suffix in _SCRIPTS):
                digests |= _entry(name, path)
    return digests


def _entry(name: str, path: Path) -> dict[str, str]:
    """Each host may build a binary of its own, so that has the host in its name."""
    with suppress(OSError):
        if b"\0" in path.read_bytes():
            name += f" on {platform.node()}"
    return {name: _digest(path)}


def _digest(path: Path) -> str:
    with suppress(OSError):
        return hashlib.sha256(path.read_bytes()).hexdigest()
    return "unreadable"
