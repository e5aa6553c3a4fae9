"""flash-attention, and its Triton kernels: gate run vectors --impl flash-attn"""

from .._devices import has_gpu, left_out, need_gpu
from .._engine import Engine
from .._interpreter import interpreter_notes, ready_interpreter

FLASH_ATTN = Engine("flash_attn", "flash-attn==2.8.*")
refuse_if_changed = FLASH_ATTN.refuse_if_changed
FLASH_ATTN.check_installed()
need_gpu(or_interpreter=True)
ready_interpreter("flash_attn_2_cuda")
FLASH_ATTN.find()

FINDINGS = [
    ("rms_norm_into", "*", "never written", "a residual_out that the caller supplies is dropped"),
    ("*_norm*", "*", "needs more than 2^31", "it finds a row by a 32-bit offset"),
    ("varlen*", "*", "is invalid for input of size", "decode raises for an empty sequence"),
]


def notes() -> list[str]:
    return FLASH_ATTN.notes() + interpreter_notes() + left_out("attention and the activations")


from . import rope, rows  # noqa: E402, F401

if has_gpu():
    from . import activations, attention  # noqa: F401
