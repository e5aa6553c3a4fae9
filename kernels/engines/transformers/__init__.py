"""The eager code of transformers' models: gate run vectors --impl transformers"""

from .._devices import TORCH
from .._engine import Engine

TRANSFORMERS = Engine("transformers", "transformers>=5.17,<5.28")
notes, refuse_if_changed = TRANSFORMERS.notes, TRANSFORMERS.refuse_if_changed
TRANSFORMERS.check_installed()
TORCH.find()
TRANSFORMERS.find()

from . import attention, experts, quant, recurrent, rope, router, rows, sampling, steps  # noqa: E402, F401
