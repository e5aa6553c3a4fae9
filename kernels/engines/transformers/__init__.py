"""The eager code of transformers' models: gate run vectors --impl transformers"""

from .._engine import Engine

TRANSFORMERS = Engine("transformers", "transformers>=5.17")
notes = TRANSFORMERS.notes
TRANSFORMERS.find()

FINDINGS = [
    (
        "router_module",
        f"router/*/clamp/*-e{experts}-*",
        "",
        "Qwen3MoeTopKRouter divides by the top-k sum without the 2^-14 clamp",
    )
    for experts in (20000, 36000)
]

from . import attention, experts, recurrent, rope, router, rows, sampling  # noqa: E402, F401
