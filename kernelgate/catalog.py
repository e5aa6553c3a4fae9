"""What the runner asks of the generator, which it may not import. No verdict on a file needs it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

import numpy as np

from kernelgate.case import Signature
from kernelgate.entry import Entry
from kernelgate.reader import VectorFile
from kernelgate.space import Space

# Given a file, a profile, the wrong outputs by case id and the ids that passed, it answers for each
# case that it examined with the name of a known mistake, a description, or None.
Diagnose = Callable[
    [VectorFile, str, Mapping[str, dict[str, np.ndarray]], Collection[str]],
    Mapping[str, str | None],
]


@dataclass(frozen=True)
class Catalog:
    diagnose: Diagnose
    operations: Callable[[], Mapping[str, Signature]]  # by name
    space: Callable[[str], Space]  # of the operation with this name
    export_act_bin: Callable[[Sequence[tuple[VectorFile, Entry]], Path], None]


def load_catalog(ops: Sequence[Path] = ()) -> Catalog:
    """Of the bundled operations, and of those in the files that --ops names."""
    catalog: Catalog = import_module("kernelgate.gen.catalog").catalog(ops)
    return catalog
