"""What the runner asks of the generator, which it may not import."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

import numpy as np

from kernelgate.reader import VectorFile

# Given a file, a profile, the wrong outputs by case id and the ids that passed, it answers for each
# case that it examined with the name of a known mistake, or None.
Diagnose = Callable[
    [VectorFile, str, Mapping[str, dict[str, np.ndarray]], Collection[str]],
    Mapping[str, str | None],
]


@dataclass(frozen=True)
class Catalog:
    diagnose: Diagnose
    operations: Callable[[], Collection[str]]  # every name, to tell a misspelt one from the rest
