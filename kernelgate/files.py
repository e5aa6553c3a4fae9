"""Finding vector files, and replacing a file without ever leaving half of one."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from kernelgate.errors import GateError

_LFS_POINTER = b"version https://git-lfs"


def placeholder(stream: BinaryIO) -> str | None:
    """Why a file is not what its name promises, if its first bytes show that."""
    head = stream.read(len(_LFS_POINTER))
    if head == _LFS_POINTER:
        return "a Git LFS pointer, not the file; run `git lfs pull`"
    return None if head else "the file is empty"


def vector_files(paths: Iterable[Path]) -> list[Path]:
    """Each file once; a folder stands for the .h5 files in it."""
    found: dict[Path, Path] = {}
    for path in paths:
        # Hidden files are copies' side files, such as macOS's ._act.h5.
        files = sorted(path.glob("[!.]*.h5")) if path.is_dir() else [path]
        if not files:
            raise GateError(f"{path}: no .h5 files in this folder; `gate gen` makes them")
        found |= {file.resolve(): file for file in files}
    return list(found.values())


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which becomes `path` only if the block finishes."""
    try:
        if path.exists() and not path.is_file():
            raise GateError(f"{path}: cannot write it: not a regular file")
        target = path.resolve()  # a link stays a link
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
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error
        raise GateError(f"{path}: cannot write it: {cause}") from error


def write_report(path: Path, option: str, text: str) -> None:
    """Never over an input, as in `gate run --json vectors/*.h5` or `gate report --html *.json`."""
    if path.suffix in {".h5", ".py", ".json"} - {f".{option.lstrip('-')}"}:
        raise GateError(f"{path}: {option} would overwrite it; name a file of its own")
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def refuse_overwriting(source: Path, target: Path) -> None:
    if source.resolve() == target.resolve():
        raise GateError(f"{target}: -o would overwrite the file that is read")
