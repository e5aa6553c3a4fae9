"""PyTorch's own operators, on its accelerator if it has one: gate run vectors --impl torch"""

import importlib

import kernelgate

from .._devices import TORCH, left_out

refuse_if_changed = TORCH.refuse_if_changed
TORCH.check_installed()
TORCH.find()

FINDINGS = [
    ("cudnn", "*", "wrong value", "a row whose keys are all hidden attends to them"),
    ("flash_varlen", "*", "is invalid for input of size", "decode raises for an empty sequence"),
    (
        "*",
        "attention/f16/*",
        "got nan, want 0*; 0 keys",
        "with no keys, out is 0 times a sum that overflows",
    ),
]

_OPERATORS = "attention experts products rope router rows sampling state steps"


def load(part: str | None) -> None:
    if part not in (None, "compiled"):
        raise kernelgate.GateError("its only part is torch:compiled")
    for module in (part or _OPERATORS).split():
        importlib.import_module(f"{__name__}.{module}")


def notes() -> list[str]:
    return TORCH.notes() + left_out("cudnn, efficient, flash_varlen and two settings of cuBLAS")
