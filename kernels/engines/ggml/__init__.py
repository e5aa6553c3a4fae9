"""A back end of the user's llama.cpp build: gate run vectors --impl ggml, or ggml:cuda and so on.

The libraries are looked for in $GGML_LIB_DIR, or else in ggml/lib inside the Python environment.
"""

import importlib

from . import library

_GRAPHS = "attention", "products", "recurrent", "rope", "router", "rows"
_GELU_TABLE = "it looks GELU up in a table of f16"
_Q8_1_SUM = "block_q8_1 keeps a sum in f16, which overflows"
_DEVICE_LIMIT = "past a limit of the device it aborts, though supports_op says yes"
_VARIANCE = "its variance is E[x²] - E[x]², which cancels"
_INTEGER_SUMS = "it divides a block's sum as an integer"
_MANY_ROWS = "*[/t]" + "[0-9]" * 5 + "*"  # an id whose first size has five digits or more

FINDINGS: list[tuple[str, str, str, str]] = []
_FINDINGS_BY_BACKEND = {
    "cpu": [
        ("quantize", "*/q8_K/degenerate/*", "bsums", "a block of zeros leaves its bsums unwritten"),
        ("matvec", "*/q[45]_1/same-sign/*", "wrong value", _Q8_1_SUM),
        ("*", "*/f32/*gelu_tanh*", "out of bounds", _GELU_TABLE),
        ("glu", "*/bf16/extremes/*gelu_tanh*", "out of bounds", _GELU_TABLE),
        ("unary", "*/bf16/*gelu_tanh*", "out of bounds", _GELU_TABLE),
        ("quantize_fp4", "*nvfp4*", "got 448,", "nvfp4 scales from 256 on become 448"),
        ("quantize_fp4", "*nvfp4*", "got 0.013671875,", "a subnormal scale never rounds to 2^-6"),
    ],
    "vulkan": [
        ("*", "*", "Aborted\nin a batch of", _DEVICE_LIMIT),
        ("*", _MANY_ROWS, "Aborted", _DEVICE_LIMIT),
        ("norm", "*/offset/*", "", _VARIANCE),
        ("argsort_top_k", "*", "repeated id", "topk_moe repeats an id among keys of -inf or NaN"),
        ("mul_mat*", "*/f32/*", "wrong value", "its tiles overflow on operands past f16's range"),
    ],
    "cuda": [
        ("flash_attn_ext*", "*attention/*x576v512*", "", "at 576 channels it reads V from K"),
        ("flash_attn_ext*", "*", "got nan, want 0", "a row without keys is 0 / 0"),
        ("flash_attn_ext*", "*softcap*", "Aborted", "a softcap needs a D of 128, 256 or 512"),
        ("argsort_top_k", "*", "repeated id", "topk_moe repeats an id among keys of -inf"),
        ("norm", "*/offset/*", "", _VARIANCE),
        ("gated_delta_net", "*", "Aborted", "it aborts unless D is 16, 32, 64 or 128"),
        ("mul_mat_id", "*", "Aborted\nin a batch of", _DEVICE_LIMIT),
        ("mul_mat_id", _MANY_ROWS, "Aborted", _DEVICE_LIMIT),
        ("matvec", "*/iq2_*", "wrong value", _INTEGER_SUMS),
        ("matvec", "*/iq3_xxs/*", "wrong value", _INTEGER_SUMS),
        ("matvec_on_device", "*", "read past the end of w", "it reads whole blocks of rows"),
    ],
}


def load(part: str | None) -> None:
    backend = library.choose(part or "cpu")
    FINDINGS[:] = _FINDINGS_BY_BACKEND.get(backend.name, [])
    modules = *_GRAPHS, *["quant"] * (backend.name == "cpu")
    for module in ("on_device",) if backend.call.has("use_memory") else modules:
        importlib.import_module(f"{__name__}.{module}")


def notes() -> list[str]:
    return [f"engine: {library.backend().description}"]
