"""vLLM's kernels, in PyTorch, Triton and CUDA: gate run vectors --impl vllm"""

from .._devices import has_gpu, left_out, runs_triton
from .._engine import Engine
from .._interpreter import interpreter_notes, ready_interpreter

VLLM = Engine("vllm", "vllm==0.36.*")
refuse_if_changed = VLLM.refuse_if_changed
VLLM.check_installed()
ready_interpreter()
VLLM.find()

_LOST_SCALES = "subnormal scales become 0 when the layer also has large ones"
_REPEATS = "it repeats an id when fewer than k keys are finite"
_INFINITE = "it excludes an infinite logit"
_BELOW_MINUS_1 = "it never chooses a key below -1"
_NARROW_SUM = "it rounds the sum to f16 before it applies a scale for all of K"
FINDINGS = [
    ("triton_unified", "*", "never written", "its split path leaves padding's output unwritten"),
    ("triton_mla", "*", "got nan, want 0", "a row without keys is 0 / 0"),
    ("triton_mla", "mla/*-1on1x*", "profile 'half'", "with one head it sums q·k in q's type"),
    ("fa3_*", "*/stale-nan/*", "got nan", "it multiplies the unused slots of a last page by 0"),
    ("marlin_fp4", "*/one-hot/*-nvfp4*", "", _LOST_SCALES),
    ("marlin_fp4", "*/holes/*-nvfp4*", "", _LOST_SCALES),
    ("marlin", "int4_gemm/f16/*", "they are all infinite", _NARROW_SUM),
    ("quantize", "*-e4m3-*", "got 4.3596542e-06", "a row's scale is at least 1 / (448 · 512)"),
    ("grouped_topk*", "*excluded/*", "repeated id", _REPEATS),
    ("grouped_topk*", "*", "wrong group", "it ignores the groups after the eighth"),
    ("grouped_topk*", "*/paths/sigmoid*/biased/*", "ids[", _INFINITE),
    ("grouped_topk*", "*masked/*", "wrong choice", _INFINITE),
    ("grouped_topk*", "*/non-finite-rows/*", "wrong choice", _INFINITE),
    ("topk_softmax", "*negative-bias/*", "the output is all zeros", _BELOW_MINUS_1),
    ("topk_softmax", "*excluded/*", "the output is all zeros", _BELOW_MINUS_1),
    ("topk_softmax", "*excluded/*", "repeated id", _REPEATS),
    ("topk_softmax", "*", "id out of range", "a row of -inf gets ids out of range"),
    ("static_fp8", "*", "got 448, want nan", "it clamps a NaN to 448"),
    ("triton_awq", "*/same-sign/*", "its bound", "its accumulators are f16"),
]


def notes() -> list[str]:
    samplers = " but the samplers" if runs_triton() else "; TRITON_INTERPRET=1 runs the samplers"
    missing = left_out(f"its CUDA and Triton kernels{samplers}")
    return VLLM.notes() + interpreter_notes() + missing


from . import rope, router, rows  # noqa: E402, F401

if runs_triton():
    from . import sampling  # noqa: F401
if has_gpu():
    from . import (  # noqa: F401
        attention,
        cache,
        cuda_router,
        cuda_rows,
        experts,
        flash_attention,
        products,
        recurrent,
        steps,
    )
