"""flash-linear-attention: gate run vectors --impl fla"""

from .._devices import has_gpu, left_out, need_gpu
from .._engine import Engine
from .._interpreter import interpreter_notes, ready_interpreter

FLA = Engine("fla", "fla-core==0.6.*")
refuse_if_changed = FLA.refuse_if_changed
FLA.check_installed()
need_gpu(or_interpreter=True)
ready_interpreter()
FLA.find()

FINDINGS = [
    ("causal_conv1d", "*", "-0 (0x8000) became 0", "its state loses the sign of a zero"),
]


def notes() -> list[str]:
    return FLA.notes() + interpreter_notes() + left_out("attention and the recurrences")


from . import rope, rows  # noqa: E402, F401

if has_gpu():
    from . import attention, recurrent  # noqa: F401
