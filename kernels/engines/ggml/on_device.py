"""ggml_mul_mat on the caller's memory and stream, which `gate bench` and the guards need.

ggml's C interface cannot do that. The library that `make peers` builds has two functions for it,
and only the kernels of this product. A timing holds the quantizing of x to 8 bits.
"""

from ctypes import c_int, c_void_p
from typing import Any

from gguf import GGMLQuantizationType

import kernelgate

from .._engine import Engine, require
from .library import InitParams, backend

_CUPY = Engine("cupy", "cupy-cuda13x").find()
_TYPES = ("f32", "bf16", "q3_K", "q4_K", "q5_K", "q6_K", "q8_0")  # f16 would sum in f16
_ROW_PADDING = 512  # unless cols is a multiple, ggml reads zeros that it keeps after a tensor
_USAGE_WEIGHTS = 1

_call, _handle = backend().call, backend().handle
_WEIGHTS, _ACTIVATIONS = (_call("ggml_backend_alloc_buffer", _handle, 256) for _ in range(2))
# As llama.cpp does. It lets ggml fetch weights while the previous kernel still runs.
_call("ggml_backend_buffer_set_usage", _WEIGHTS, _USAGE_WEIGHTS)


def _takes(x: Any, qtype: str) -> bool:
    require(qtype in _TYPES, f"it takes {', '.join(_TYPES)}")
    return require(x.shape[1] % _ROW_PADDING == 0, f"ggml pads w to {_ROW_PADDING} columns")


@kernelgate.kernel("matvec", arrays="cupy", profile="q8", takes=_takes)
def matvec_on_device(w: Any, x: Any, y: Any, qtype: str) -> None:
    context = _call("ggml_init", InitParams(1 << 17, None, True))
    weights, columns = (
        _call("ggml_new_tensor_2d", context, GGMLQuantizationType[name.upper()], x.shape[1], rows)
        for name, rows in ((qtype, len(w)), ("f32", len(x)))
    )
    result = _call("ggml_mul_mat", context, weights, columns)
    graph = _call("ggml_new_graph", context)
    _call("ggml_build_forward_expand", graph, result)
    for tensor, array in (weights, w), (columns, x), (result, y):
        buffer = _WEIGHTS if array is w else _ACTIVATIONS
        _call("use_memory", tensor, buffer, c_void_p(array.data.ptr))
    _call("use_stream", _handle, c_void_p(_CUPY.cuda.get_current_stream().ptr))
    status = _call("ggml_backend_graph_compute_async", _handle, graph, returns=c_int)
    _call("ggml_free", context)
    if status:
        raise RuntimeError("ggml did not compute the graph")
