"""libggml's CPU back end, through ctypes: gate run vectors --impl peers/ggml_cpu.py

The libraries are looked for in $GGML_LIB_DIR, or else in ggml/lib inside the Python environment.
"""

import os
import sys
from ctypes import c_int, memmove
from pathlib import Path

import numpy as np
from ggml_ctypes import Ggml, InitParams

import kernelgate

FOLDER = Path(os.environ.get("GGML_LIB_DIR", Path(sys.prefix, "ggml", "lib")))
THREADS = os.cpu_count() or 1

call = Ggml(FOLDER / "libggml-cpu.so", "set GGML_LIB_DIR to its folder")
call("ggml_cpu_init")


@kernelgate.kernel("dequantize")
def dequantize(q: np.ndarray, y: np.ndarray, *, qtype: str) -> None:
    floats = {
        "f32": "ggml_cpu_fp32_to_fp32",
        "f16": "ggml_fp16_to_fp32_row",
        "bf16": "ggml_bf16_to_fp32_row",
    }
    call(floats.get(qtype, f"dequantize_row_{qtype}"), q, y, y.size)


@kernelgate.kernel("quantize", profile="search")
def quantize(x: np.ndarray, q: np.ndarray, *, qtype: str) -> None:
    call(f"quantize_row_{qtype}", x, q, x.size)


@kernelgate.kernel("matvec", profile="q8")
def matvec(w: np.ndarray, x: np.ndarray, y: np.ndarray, *, qtype: str) -> None:
    room = w.nbytes + 2 * x.nbytes + y.nbytes + (1 << 22)  # x twice: it is quantized on the way
    context = call("ggml_init", InitParams(room, None, False))
    graph, weights, columns, result = call.product(context, w, x, qtype)
    for tensor, array in (weights, w), (columns, x):
        memmove(call("ggml_get_data", tensor), array.ctypes.data, array.nbytes)
    threads = THREADS if w.size > 1 << 20 else 1
    call("ggml_graph_compute_with_ctx", context, graph, c_int(threads))
    memmove(y.ctypes.data, call("ggml_get_data", result), y.nbytes)
    call("ggml_free", context)
