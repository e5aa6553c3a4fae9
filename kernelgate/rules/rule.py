"""What every pass rule offers, and what it answers."""

from collections.abc import Mapping
from dataclasses import Field, dataclass
from typing import Any, ClassVar, Protocol

import numpy as np


@dataclass(frozen=True)
class Finding:
    """The worst that one rule found in one tile of the outputs."""

    output: str
    used: float = 0.0  # the share of its limit; over 1 fails, infinite where there is no scale
    limit: str = "wrong value"  # reads as "3x {limit} at y[0,1]", or alone if `used` is infinite
    index: tuple[int, ...] = ()
    detail: str = ""
    wrong: np.ndarray | None = None  # which elements of the output are at fault

    @property
    def passed(self) -> bool:
        return self.used <= 1

    def __str__(self) -> str:
        digits = ",.0f" if 100 <= self.used < 1e9 else ".3g"
        share = f"{self.used:{digits}}x " if np.isfinite(self.used) else ""
        index = ",".join(map(str, self.index))
        place = f"at {self.output}[{index}]" if index else f"in {self.output}"
        return f"{share}{self.limit} {place}: {self.detail}"


class Rule(Protocol):
    __dataclass_fields__: ClassVar[dict[str, Field[Any]]]
    kind: ClassVar[str]

    @property
    def outputs(self) -> tuple[str, ...]:
        """The outputs that the rule judges."""

    def judge(self, outputs: Mapping[str, np.ndarray]) -> Finding:
        """Judge one tile of each output, whose type and shape are known to be right."""


def worst_index(scores: np.ndarray) -> tuple[int, ...]:
    return tuple(int(i) for i in np.unravel_index(np.argmax(scores), scores.shape))
