"""Triton's interpreter has an arithmetic of its own for the types that NumPy lacks."""

import os
import sys

from kernelgate.dtypes import type_of

from ..job import Job


def interpreter_remarks(job: Job) -> list[str]:
    """For a failure. See `_convert_float` and `cast_impl` in triton/runtime/interpreter.py."""
    is_on = os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")
    if not (is_on and "triton" in sys.modules):
        return []
    if all(type_of(layout.dtype).is_standard for layout in job.batch.tensors.values()):
        return []
    return [
        "Triton's interpreter is on (TRITON_INTERPRET): it truncates to bf16, and rounds to fp8 "
        "otherwise than a GPU, so the compiled kernel may pass"
    ]
