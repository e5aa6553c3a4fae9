"""The Triton kernels of flash-attention: gate run vectors --impl flash-attn"""

from .._devices import need_gpu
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
]


def notes() -> list[str]:
    return FLASH_ATTN.notes() + interpreter_notes()


from . import rope, rows  # noqa: E402, F401
