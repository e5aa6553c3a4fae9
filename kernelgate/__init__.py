"""Golden vectors and derived pass rules for LLM kernels."""

from __future__ import annotations

from collections.abc import Iterator
from os import PathLike
from typing import TYPE_CHECKING

from kernelgate.decorator import kernel
from kernelgate.errors import GateError, Mismatch, OutsideDomain, Unsupported
from kernelgate.layout_changes import untimed

if TYPE_CHECKING:
    from kernelgate.case import Case

__all__ = ["GateError", "Mismatch", "OutsideDomain", "Unsupported", "kernel", "load", "untimed"]
__version__ = "0.1.0"


def load(path: str | PathLike[str]) -> Iterator[Case]:
    """Yield each case of a vector file. Raises GateError if the file is damaged."""
    from kernelgate.reader import VectorFile  # h5py would double the time of `gate --help`

    with VectorFile(path) as vectors:
        vectors.verify()
        for entry in vectors.entries:
            yield vectors.read(entry)
