"""What a source gives the generator, and what the readers of model files share."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from kernelgate.errors import GateError
from kernelgate.files import placeholder

from ..define.draws import Draws
from ..define.geometry import require
from ..define.operation import Arrays, Draft, Operation

NEVER_COVERED = "embedding lookups and plain additions"


@dataclass(frozen=True)
class Source:
    origin: Mapping[str, str]  # recorded in each file
    drafts: Sequence[Draft]

    def drafts_of(self, operation: Operation) -> list[Draft]:
        return [d for d in self.drafts if d.id.partition("/")[0] == operation.signature.name]


def labelled(drafts: Iterable[Draft], label: str) -> list[Draft]:
    """The label sets a source's ids apart from the default cases'. It is never a user's text."""
    return [replace(draft, id=f"{draft.id}/{label}") for draft in drafts]


def with_weights(draft: Draft, name: str, real: Callable[[Arrays], Arrays]) -> Draft:
    """`real` is given the draft's random inputs, and returns a model's to take their places."""

    def inputs(draw: Draws) -> Arrays:
        random = draft.inputs(draw)
        return random | real(random)

    return replace(draft, inputs=inputs, hazard=f"{draft.hazard} The weights are from {name}.")


def and_others(names: Sequence[str]) -> str:
    return names[0] + (f" and {len(names) - 1:,} like it" if names[1:] else "")


def notable_first(scores: Sequence[np.ndarray]) -> np.ndarray:
    """All indices: of each score's greatest, of both ends, then of the rest, spread evenly."""
    total = len(scores[0])
    spread = np.argsort(np.arange(total, dtype=np.uint32) * np.uint32(0x9E3779B9))  # 2^32 / φ
    order = np.concatenate([[score.argmax() for score in scores], [0, total - 1], spread])
    return order[np.sort(np.unique(order, return_index=True)[1])]


@np.errstate(all="ignore")
def ranked(w: np.ndarray, limit: float) -> tuple[np.ndarray, float]:
    """The rows that every right kernel can take, the most notable first, and their peak."""
    sizes = np.abs(w)
    peak, least = sizes.max(axis=1), sizes.min(axis=1, initial=np.inf, where=sizes != 0)
    # Products stay normal float32 numbers, which no kernel flushes. A NaN fails both tests.
    usable = np.flatnonzero((peak < limit) & (least > 2.0**-100))
    if not usable.size:
        return usable, 0.0
    zeros, positive = np.count_nonzero(w == 0, axis=1), np.count_nonzero(w > 0, axis=1)
    one_sided = np.abs(2 * positive + zeros - w.shape[1])
    faintest = -np.where(peak == 0, np.inf, peak)
    scores = peak, faintest, -least, peak / least, zeros, one_sided
    return usable[notable_first([score[usable] for score in scores])], float(peak[usable].max())


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Every complaint in the block gets the file's name."""
    try:
        require(path.is_file() or not path.exists(), "not a regular file")
        with path.open("rb") as stream:
            if cause := placeholder(stream):
                raise GateError(cause)
        yield
    except OSError as error:
        raise GateError(f"{path}: {(error.strerror or str(error)).lower()}") from error
    except GateError as error:
        raise GateError(f"{path}: {error}") from error


def json_object(path: Path) -> dict[str, Any]:
    require(path.stat().st_size < 1 << 28, "too large to be a model's JSON file")
    try:
        found = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise GateError(f"not JSON, or cut short: {error}") from error
    require(isinstance(found, dict), "not a JSON object")
    return found
