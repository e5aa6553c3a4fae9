"""A back end of the user's llama.cpp build: gate run vectors --impl ggml, or ggml:cuda and so on.

The libraries are looked for in $GGML_LIB_DIR, or else in ggml/lib inside the Python environment.
"""

import importlib

from . import library

_GRAPHS = "attention", "products", "recurrent", "rope", "router", "rows"

FINDINGS: list[tuple[str, str, str, str]] = []
_FINDINGS_BY_BACKEND = {
    "cpu": [
        ("quantize", "*/q8_K/degenerate/*", "", "a block of zeros leaves its bsums unwritten"),
        ("matvec", "*/q[45]_1/same-sign/*", "", "block_q8_1 keeps a sum in f16, which overflows"),
        ("glu", "*gelu_tanh*", "", "it looks GELU up in a table of f16"),
        ("unary", "*gelu_tanh*", "", "it looks GELU up in a table of f16"),
        ("quantize_fp4", "*nvfp4*", "got 448,", "nvfp4 scales from 256 on become 448"),
        (
            "quantize_fp4",
            "*nvfp4*",
            "got 0.013671875,",
            "a subnormal scale cannot round up to 2^-6",
        ),
    ],
    "vulkan": [
        ("norm", "*/offset/*", "", "its variance is E[x²] - E[x]², which cancels"),
        ("*rms_norm", "*", "Aborted", "it needs a workgroup a row, and a device may have 65,535"),
        ("argsort_top_k", "*/many-tokens/*", "Aborted", "topk_moe needs a workgroup for 4 tokens"),
        ("argsort_top_k", "*", "repeated id", "topk_moe repeats an id among NaN or -inf keys"),
    ],
    "cuda": [
        ("flash_attn_ext", "*x576v512", "", "at 576 channels it reads V from K"),
        ("flash_attn_ext", "*", "got nan, want 0", "a row without keys is 0 / 0"),
        ("flash_attn_ext", "*softcap*", "Aborted", "a softcap needs a D of 128, 256 or 512"),
    ],
}


def load(part: str | None) -> None:
    backend = library.choose(part or "cpu")
    FINDINGS[:] = _FINDINGS_BY_BACKEND.get(backend.name, [])
    for module in *_GRAPHS, *["quant"] * (backend.name == "cpu"):
        importlib.import_module(f"{__name__}.{module}")


def notes() -> list[str]:
    return [f"engine: {library.backend().description}"]
