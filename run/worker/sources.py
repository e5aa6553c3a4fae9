"""The files that an implementation's code lies in. Shards of one run must agree on them."""

import hashlib
import importlib.machinery as machinery
import importlib.util
import os
import platform
import shutil
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from types import ModuleType

IMPL_FILE = "the --impl file"  # its key among the digests, as each host may name it otherwise
_INSTALLED = {"site-packages", "dist-packages"}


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
        if not (Path(place).is_dir() and _is_beside(Path(place), folder)):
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


def _is_beside(path: Path, folder: Path) -> bool:
    """A virtual environment or a Python may lie in the folder too, and is no part of its code."""
    return (
        path.is_relative_to(folder)
        and not _INSTALLED.intersection(path.relative_to(folder).parts)
        and not path.is_relative_to(Path(os.__file__).parent)
    )


class Sources:
    """A Python file, and the modules that it has imported so far from its folder and below."""

    def __init__(self, path: Path | None) -> None:
        self._path = path and path.resolve()
        self._digests = {IMPL_FILE: _digest(path)} if path else {}

    def digests(self) -> dict[str, str]:
        for module in list(sys.modules.values()) if self._path else ():
            # Not getattr, which would make a lazy module import itself.
            file = vars(module).get("__file__") if type(module) is ModuleType else None
            if isinstance(file, str) and file.endswith(".py"):
                self._add(Path(file))
        return dict(self._digests)

    def _add(self, file: Path) -> None:
        assert self._path
        if file != self._path and _is_beside(file, self._path.parent):
            name = str(file.relative_to(self._path.parent))
            self._digests[name] = self._digests.get(name) or _digest(file)


def program_digests(command: Sequence[str]) -> dict[str, str]:
    """Of the programs and scripts that it names. Each host may build a binary of its own."""
    digests = {}
    for word in command:
        path = Path(shutil.which(word) or word)
        with suppress(OSError):
            if path.is_file() and (os.access(path, os.X_OK) or path.suffix in (".py", ".sh")):
                is_binary = b"\0" in path.read_bytes()
                digests[word + f" on {platform.node()}" * is_binary] = _digest(path)
    return digests


def _digest(path: Path) -> str:
    with suppress(OSError):
        return hashlib.sha256(path.read_bytes()).hexdigest()
    return "unreadable"
