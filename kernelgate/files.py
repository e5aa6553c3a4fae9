"""Finding vector files, and writing a file without losing one or leaving half of one."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, Literal

from kernelgate.errors import GateError

_LFS_POINTER = b"version https://git-lfs"
# What each writer leaves in its files.
_ORIGIN_KEYS = {"gate gen": "seed", "gate import": "imported from", "save": "arrays"}


def placeholder(stream: BinaryIO) -> str | None:
    """Why a file is not what its name promises, if its first bytes show that."""
    head = stream.read(len(_LFS_POINTER))
    if head == _LFS_POINTER:
        return "a Git LFS pointer, not the file; run `git lfs pull`"
    return None if head else "the file is empty"


def vector_files(paths: Iterable[Path]) -> list[Path]:
    """Each file once; a folder stands for the .h5 files in it."""
    found: dict[str, Path] = {}
    for path in paths:
        # Hidden files are copies' side files, such as macOS's ._act.h5.
        files = sorted(path.glob("[!.]*.h5")) if path.is_dir() else [path]
        if not files:
            raise GateError(f"{path}: no .h5 files in this folder; `gate gen` makes them")
        found |= {os.path.realpath(file): file for file in files}
    return list(found.values())


def is_same_file(one: Path, other: Path) -> bool:
    """By any name or link, and whether or not it exists yet."""
    with suppress(OSError):
        return one.samefile(other)
    return os.path.realpath(one) == os.path.realpath(other)


def check_target(target: Path, inputs: Iterable[Path] = ()) -> None:
    """Refuse to write, over an HDF5 file or an input of the command, what is no vector file."""
    import h5py  # it would double the time of `gate --help`

    with _write_errors(target):
        _refuse_files_in_use(target, inputs)
        if target.exists() and h5py.is_hdf5(target):
            raise GateError(f"{target}: that would overwrite an HDF5 file; name another")


def check_vector_target(
    target: Path, command: Literal["gate gen", "gate import", "save"], inputs: Iterable[Path] = ()
) -> dict[str, Any]:
    """Refuse to replace what this command did not write. Gives the origin of what it replaces."""
    from kernelgate.reader import VectorFile

    with _write_errors(target):
        _refuse_files_in_use(target, inputs)
        if not target.exists() or not target.stat().st_size:
            return {}
    refusal = f"`{command}` would overwrite it, and replaces only what it wrote"
    advice = "remove it, or give another " + ("path" if command == "save" else "-o")
    try:
        with VectorFile(target) as vectors:
            origin = dict(vectors.manifest.get("origin", {}))
    except GateError as error:
        raise GateError(f"{error}; {refusal}: {advice}") from error
    if _ORIGIN_KEYS[command] not in origin:
        raise GateError(f"{target}: its vectors came from elsewhere; {refusal}: {advice}")
    return origin


def _refuse_files_in_use(target: Path, inputs: Iterable[Path]) -> None:
    if target.exists() and not target.is_file():
        raise GateError(f"{target}: cannot write it: not a regular file")
    if any(is_same_file(target, path) for path in inputs):
        raise GateError(f"{target}: that would overwrite a file that this command reads")
    for descriptor in Path("/dev/fd").iterdir():
        with suppress(OSError):  # the listing's own descriptor is closed by now
            if os.get_inheritable(int(descriptor.name)) and descriptor.samefile(target):
                stream = "the file that a stream of this command is redirected to"
                raise GateError(f"{target}: that would overwrite {stream}; name another")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which becomes `path` only if the block finishes.

    A command first asks `check_target` or `check_vector_target` whether it may.
    """
    with _write_errors(path):
        _refuse_files_in_use(path, ())
        target = Path(os.path.realpath(path))  # a link stays a link
        partial = target.with_name(f".{target.name}.{os.getpid()}.partial")
        target.parent.mkdir(parents=True, exist_ok=True)
        partial.touch()
        try:
            yield partial
            with partial.open("rb") as written:
                os.fsync(written.fileno())
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)


def write_text(target: Path, text: str, inputs: Iterable[Path] = ()) -> None:
    check_target(target, inputs)
    with replacing(target) as partial:
        partial.write_text(text, encoding="utf-8")


@contextmanager
def _write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error
        raise GateError(f"{path}: cannot write it: {cause}") from error
