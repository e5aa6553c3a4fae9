"""ggml's CUDA back end, as `make peers` builds it: gate run vectors --impl peers/ggml_cuda.py

The timing holds all that ggml_mul_mat launches, which includes quantizing x to 8 bits.
"""

from ctypes import c_int, c_void_p
from pathlib import Path

import cupy
from ggml_ctypes import Ggml, InitParams

import kernelgate

BUILT_TYPES = ("q3_K", "q4_K", "q5_K", "q6_K", "q8_0")
ROW_PADDING = 512  # unless cols is a multiple, ggml reads zeros that it keeps after a tensor
USAGE_WEIGHTS = c_int(1)

call = Ggml(Path(__file__).parent.parent / "build/peers/libggml-cuda.so", "`make peers` builds it")
BACKEND = call("ggml_backend_cuda_init", c_int(0))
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
    graph, *tensors = call.product(context, w, x, qtype)
    for tensor, array in zip(tensors, (w, x, y), strict=True):
        call("use_memory", tensor, WEIGHTS if array is w else ACTIVATIONS, c_void_p(array.data.ptr))
    call("use_stream", BACKEND, c_void_p(cupy.cuda.get_current_stream().ptr))
    status = call("ggml_backend_graph_compute_async", BACKEND, graph)
    call("ggml_free", context)
    if c_int(status.value or 0).value:
        raise RuntimeError("ggml did not compute the graph")
