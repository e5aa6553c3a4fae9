"""A case as a worker gets it: tensors and their roles, but no expected value."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # the worker is started before NumPy is imported
    from kernelgate.case import Case
    from kernelgate.tiled import Layout, Tiled


@dataclass(frozen=True)
class Job:
    kernel: int  # its place in the worker's list
    inputs: Mapping[str, "Tiled"]
    params: Mapping[str, Any]
    defaults: Mapping[str, Any]  # of the options, for a function that names one without a default
    outputs: Mapping[str, "Layout"]
    batch: Mapping[str, int]
    stress: bool = False
    locate: bool = False  # after a crash at a vague NextLaunch: take its parts one at a time
    id: str = ""  # the case's
    op: str = ""


def job_for(case: "Case", kernel: int = 0) -> Job:
    defaults = dict.fromkeys(case.signature.outputs) | dict(case.signature.options)
    return Job(
        kernel, case.tiles, case.params, defaults, case.outputs, case.batch, id=case.id, op=case.op
    )
