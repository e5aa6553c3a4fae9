"""A case as a worker gets it: tensors and their roles, but no expected value."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:  # the worker is started before NumPy is imported
    from kernelgate.batch import Batch
    from kernelgate.case import Case
    from kernelgate.roles import Role
    from kernelgate.tiled import Layout, Tiled

    from .protocol import Outcome

LARGE_ELEMENTS = 1 << 27  # a case with more needs the device's memory as a huge batch does
OTHER_SEEDS = "other-seeds"
_POOLED_DRAWS = 512  # enough to show that one token of a dozen is never drawn
_FEW_ROWS = 8

# The guards in the order in which they run. Workers can share a case by these parts.
Part = Literal["own size", "huge", "streams"]
PARTS: tuple[Part, ...] = ("own size", "huge", "streams")


@dataclass(frozen=True)
class Job:
    kernel: int  # its place in the worker's list
    inputs: Mapping[str, "Tiled"]
    params: Mapping[str, Any]
    defaults: Mapping[str, Any]  # of the options, for a function that names one without a default
    outputs: Mapping[str, "Layout"]
    roles: Mapping[str, "Role"]
    stress: bool = False
    timeout: float = math.inf  # for one launch
    keeps_reserve: bool = False  # the memory of its huge batches, since more of them follow
    locate: bool = False  # after a crash at a vague NextLaunch: take its parts one at a time
    id: str = ""  # the case's
    op: str = ""
    optional: Collection[str] = ()  # the outputs that a kernel may leave out
    marks: Collection[str] = ()  # the costly guards that it gets even without `stress`
    unspecified: Mapping[str, "Tiled"] = field(default_factory=dict)  # masks, where any bits do
    moved: int | None = None  # the bytes that a call must move, if not all of its tensors
    other_seeds: int = 0  # launches whose draws are pooled
    parts: Collection[Part] = PARTS
    earlier: "Outcome | None" = None  # of the parts before these

    @cached_property
    def batch(self) -> "Batch":
        from kernelgate.batch import Batch

        inputs = {name: tiled.layout for name, tiled in self.inputs.items()}
        return Batch({**inputs, **self.outputs}, self.roles, self.outputs)

    @property
    def moved_bytes(self) -> int:
        tensors = [*(tiled.layout for tiled in self.inputs.values()), *self.outputs.values()]
        return self.moved or sum(layout.nbytes for layout in tensors)

    def unjudged(self, given: Collection[str]) -> dict[str, str]:
        """The optional outputs that are not among these, each with the words for the summary."""
        words = "an optional output is not judged unless the kernel gives it"
        return {name: words for name in self.optional if name not in given}

    def is_resident(self, name: str) -> bool:
        """Whether an input is there before the batch arrives: a weight, or an index of one."""
        role = self.roles[name]
        return role.batch is None and role.kind in ("weight", "index")


def job_for(case: "Case", kernel: int = 0) -> Job:
    defaults = dict.fromkeys(case.signature.outputs) | dict(case.signature.options)
    return Job(
        kernel,
        case.tiles,
        case.params,
        defaults,
        case.outputs,
        case.roles,
        id=case.id,
        op=case.op,
        optional=[name for name in case.signature.optional_outputs if name in case.outputs],
        marks=case.marks,
        moved=case.moved,
        unspecified=case.unspecified,
        other_seeds=_other_seeds(case),
    )


def _other_seeds(case: "Case") -> int:
    """For a sampler's batch of a few copies of one row, or of a few rows."""
    for rule in case.draw_rules(case.profiles[0]):
        (rows,), period = case.outputs[rule.output].shape, len(rule.specified)
        if 0 < rows < (_POOLED_DRAWS if period == 1 else _FEW_ROWS) and rows % period == 0:
            return math.ceil(_POOLED_DRAWS * period / rows)
    return 0
