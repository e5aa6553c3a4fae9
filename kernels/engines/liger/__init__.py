"""Liger's Triton kernels: gate run vectors --impl liger"""

from .._devices import need_gpu
from .._engine import Engine
from .._interpreter import interpreter_notes, ready_interpreter

LIGER = Engine("liger_kernel", "liger-kernel==0.8.*")
refuse_if_changed = LIGER.refuse_if_changed
LIGER.check_installed()
need_gpu(or_interpreter=True)
ready_interpreter()
LIGER.find("ops")

_FROM_65000 = "6[5-9]###", "[7-9]####", "######"
FINDINGS = [
    (
        "softmax",
        f"*mask*/*x{width.replace('#', '[0-9]')}*",
        "got nan",
        "a row whose first 65,536 logits are masked is NaN",
    )
    for width in _FROM_65000
]


def notes() -> list[str]:
    return LIGER.notes() + interpreter_notes()


from . import experts, rope, rows  # noqa: E402, F401
