"""libggml's CPU back end, through ctypes: gate run vectors --impl peers/ggml_cpu.py

The libraries are looked for in $GGML_LIB_DIR, or else in ggml/lib inside the Python environment.
"""

import os
import sys
from ctypes import CDLL, Structure, c_bool, c_int, c_int64, c_size_t, c_void_p, memmove
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType

import kernelgate

FOLDER = Path(os.environ.get("GGML_LIB_DIR", Path(sys.prefix, "ggml", "lib")))
if not (FOLDER / "libggml-cpu.so").exists():
    raise kernelgate.GateError(f"no libggml-cpu.so in {FOLDER}; set GGML_LIB_DIR to its folder")
# Symbols are also looked up in what it links to, which is libggml-base.
LIBRARY = CDLL(str(FOLDER / "libggml-cpu.so"))
LIBRARY.ggml_cpu_init()
THREADS = os.cpu_count() or 1


class InitParams(Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


def call(name: str, *arguments: Any) -> c_void_p:
    """Arrays become pointers, and ints int64. The result is read as a pointer."""
    function = LIBRARY[name]
    function.restype = c_void_p
    arguments = tuple(a.ctypes if isinstance(a, np.ndarray) else a for a in arguments)
    return c_void_p(function(*(c_int64(a) if isinstance(a, int) else a for a in arguments)))


def type_id(qtype: str) -> c_int:
    return c_int(GGMLQuantizationType[qtype.upper()])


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

    def tensor(array: np.ndarray, qtype: str) -> c_void_p:
        made = call("ggml_new_tensor_2d", context, type_id(qtype), x.shape[1], len(array))
        memmove(call("ggml_get_data", made), array.ctypes.data, array.nbytes)
        return made

    result = call("ggml_mul_mat", context, tensor(w, qtype), tensor(x, "f32"))
    graph = call("ggml_new_graph", context)
    call("ggml_build_forward_expand", graph, result)
    threads = THREADS if w.size > 1 << 20 else 1
    call("ggml_graph_compute_with_ctx", context, graph, c_int(threads))
    memmove(y.ctypes.data, call("ggml_get_data", result), y.nbytes)
    call("ggml_free", context)
