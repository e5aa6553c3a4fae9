"""vLLM's kernels, in Triton and in CUDA: gate run vectors --impl vllm"""

from .._engine import Engine

VLLM = Engine("vllm", "vllm==0.36.*")
notes = VLLM.notes
VLLM.find()

_LOST_SCALES = "subnormal scales become 0 when the layer also has large ones"
FINDINGS = [
    ("triton_unified", "*", "never written", "its split path leaves padding's output unwritten"),
    ("triton_mla", "*", "got nan, want 0", "a row without keys is 0 / 0"),
    ("triton_mla", "mla/*-1on1x*", "profile 'half'", "with one head it sums q·k in q's type"),
    ("fa3_*", "*/stale-nan/*", "got nan", "it multiplies the unused slots of a last page by 0"),
    ("marlin_fp4", "*/one-hot/*-nvfp4*", "", _LOST_SCALES),
    ("marlin_fp4", "*/holes/*-nvfp4*", "", _LOST_SCALES),
    ("quantize", "*-e4m3-*", "got 4.3596542e-06", "a row's scale is at least 1 / (448 · 512)"),
]

from . import attention, cache, experts, flash_attention, products  # noqa: E402, F401
