"""ggml's CUDA back end for `gate bench`, as `make peers` builds it.

`--impl ggml:cuda` copies each tensor from the host. The functions of ggml_cuda.cu let this file
work on the caller's memory and stream instead. The timing holds all that ggml_mul_mat launches,
which includes quantizing x to 8 bits.
"""

from ctypes import c_int, c_void_p
from pathlib import Path

import cupy
from gguf import GGMLQuantizationType

import kernelgate
from kernelgate.kernels.engines.ggml.library import InitParams, Library

BUILT_TYPES = ("q3_K", "q4_K", "q5_K", "q6_K", "q8_0")
ROW_PADDING = 512  # unless cols is a multiple, ggml reads zeros that it keeps after a tensor
USAGE_WEIGHTS = 1
PATH = Path(__file__).parent.parent / "build/peers/libggml-cuda.so"

if not PATH.exists():
    raise kernelgate.GateError(f"no {PATH}; `make peers` builds it")
call = Library(PATH)
BACKEND = call("ggml_backend_cuda_init", 0)
if not BACKEND:
    raise kernelgate.GateError("ggml finds no GPU")
WEIGHTS, ACTIVATIONS = (call("ggml_backend_alloc_buffer", BACKEND, 256) for _ in range(2))
# As llama.cpp does. It lets ggml fetch weights while the previous kernel still runs.
call("ggml_backend_buffer_set_usage", WEIGHTS, USAGE_WEIGHTS)


@kernelgate.kernel("matvec", arrays="cupy", profile="q8")
def matvec(w: cupy.ndarray, x: cupy.ndarray, y: cupy.ndarray, *, qtype: str) -> None:
    if qtype not in BUILT_TYPES:
        raise kernelgate.Unsupported(f"only {', '.join(BUILT_TYPES)} are built")
    if x.shape[1] % ROW_PADDING:
        raise kernelgate.Unsupported(f"w lacks ggml's padding to {ROW_PADDING} columns")
    context = call("ggml_init", InitParams(1 << 17, None, True))
    weights, columns = (
        call("ggml_new_tensor_2d", context, GGMLQuantizationType[name.upper()], x.shape[1], rows)
        for name, rows in ((qtype, len(w)), ("f32", len(x)))
    )
    result, graph = call("ggml_mul_mat", context, weights, columns), call("ggml_new_graph", context)
    call("ggml_build_forward_expand", graph, result)
    for tensor, array in (weights, w), (columns, x), (result, y):
        call("use_memory", tensor, WEIGHTS if array is w else ACTIVATIONS, c_void_p(array.data.ptr))
    call("use_stream", BACKEND, c_void_p(cupy.cuda.get_current_stream().ptr))
    status = call("ggml_backend_graph_compute_async", BACKEND, graph, returns=c_int)
    call("ggml_free", context)
    if status:
        raise RuntimeError("ggml did not compute the graph")
