"""Where an engine's kernels can run: on a GPU, or for Triton's in its interpreter on the CPU.

PyTorch is imported only on a call, so that an adapter can first say that its engine is missing.
"""

import os
from functools import cache

import kernelgate

from ._engine import Engine

TORCH = Engine("torch", "torch>=2.11,<2.15")


@cache
def has_gpu() -> bool:
    return TORCH.call("accelerator:is_available")


def is_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1" and not has_gpu()


def runs_triton() -> bool:
    return has_gpu() or is_interpreted()


def need_gpu(or_interpreter: bool = False) -> None:
    """For an engine that has no kernel for the CPU."""
    if not (runs_triton() if or_interpreter else has_gpu()):
        advice = "; TRITON_INTERPRET=1 runs its Triton kernels on the CPU" * or_interpreter
        raise kernelgate.GateError(f"its kernels need a GPU, and PyTorch finds none{advice}")


def left_out(kernels: str) -> list[str]:
    """For `notes`."""
    return [] if has_gpu() else [f"left out, as there is no GPU: {kernels}"]
