"""PyTorch's own operators, on its accelerator if it has one: gate run vectors --impl torch"""

from .._engine import Engine

TORCH = Engine("torch", "torch>=2.11")
notes = TORCH.notes
TORCH.find()

FINDINGS = [
    ("cudnn", "*", "wrong value", "a row whose keys are all hidden attends to them"),
    ("flash_varlen", "*", "is invalid for input of size", "decode raises for an empty sequence"),
    (
        "*",
        "attention/f16/*",
        "got nan, want 0",
        "with no keys, out is 0 times a sum that overflows",
    ),
]

from . import attention, products, router, rows  # noqa: E402, F401
