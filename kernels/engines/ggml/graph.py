"""Describes a graph of ggml's operations on the host's arrays, and runs it on the back end.

    fill((y, op("mul", op("rms_norm", x, eps), weight)))

ggml lists a tensor's axes in the opposite order to NumPy.
"""

from contextlib import ExitStack
from ctypes import c_bool, c_int, c_int64, c_void_p
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from ml_dtypes import bfloat16

import kernelgate

from .library import InitParams, backend

_TYPES = {
    np.dtype(np.float32): GGMLQuantizationType.F32,
    np.dtype(np.float16): GGMLQuantizationType.F16,
    np.dtype(bfloat16): GGMLQuantizationType.BF16,
    np.dtype(np.int32): GGMLQuantizationType.I32,
    np.dtype(np.int64): GGMLQuantizationType.I64,
}
_DTYPES = {int(kind): dtype for dtype, kind in _TYPES.items()}
_CONTEXT_BYTES = 1 << 18  # for the records of one graph and its tensors, without their values
_PREC_F32 = 10


@dataclass(frozen=True)
class Stored:
    """An array that keeps its type. With `qtype`, its last axis holds the bytes of its blocks."""

    array: np.ndarray
    qtype: str | None = None


@dataclass(frozen=True)
class Node:
    name: str
    arguments: tuple[Any, ...]
    settings: tuple[tuple[Any, ...], ...] = ()

    def then(self, setter: str, *arguments: Any) -> "Node":
        return replace(self, settings=(*self.settings, (setter, *arguments)))

    def summed_in_float32(self, older_setter: str) -> "Node":
        return self.then(backend().call.first("ggml_prec_set_acc", older_setter), _PREC_F32)


def op(name: str, *arguments: Any) -> Node:
    """ggml_NAME. An array of floats becomes float32, as llama.cpp's activations are."""
    return Node(f"ggml_{name}", arguments)


def plus(node: Node, bias: np.ndarray | None) -> Node:
    return node if bias is None else op("add", node, bias)


class _Builder:
    """Makes each array's and each node's tensor once."""

    def __init__(self, context: c_void_p) -> None:
        self._context, self._call = context, backend().call
        self._made: dict[int, c_void_p] = {}
        self.inputs: list[tuple[c_void_p, np.ndarray]] = []

    def __call__(self, value: Any) -> Any:
        if not isinstance(value, Node | Stored | np.ndarray):
            return value
        if id(value) not in self._made:
            tensor = self._apply(value) if isinstance(value, Node) else self._input(value)
            self._made[id(value)] = tensor
        return self._made[id(value)]

    def _apply(self, node: Node) -> c_void_p:
        call, on = self._call, backend()
        result = call(node.name, self._context, *map(self, node.arguments))
        if not call("ggml_backend_supports_op", on.handle, result, returns=c_bool):
            raise kernelgate.OutsideDomain(f"ggml's {on.name} back end declines {node.name}")
        for setter, *arguments in node.settings:
            call(setter, result, *map(self, arguments))
        return result

    def _input(self, value: Any) -> c_void_p:
        if isinstance(value, np.ndarray):
            value = Stored(value if value.dtype.kind == "i" else np.asarray(value, np.float32))
        array = np.ascontiguousarray(value.array)
        kind = GGMLQuantizationType[value.qtype.upper()] if value.qtype else _TYPES[array.dtype]
        values, block_bytes = GGML_QUANT_SIZES[kind]
        width = array.shape[-1] * array.itemsize // block_bytes * values
        sizes = np.array([width, *array.shape[-2::-1]], np.int64)
        tensor = self._call("ggml_new_tensor", self._context, int(kind), len(sizes), sizes)
        self.inputs.append((tensor, array))
        return tensor


def _blank(tensor: c_void_p) -> np.ndarray:
    """NaN or -1, so that what is not written shows. A ggml_tensor begins with its type."""
    count = backend().call("ggml_nbytes", tensor, returns=c_int64)
    return np.full(count, 0xFF, np.uint8).view(_DTYPES[c_int.from_address(tensor.value or 0).value])


def compute(*nodes: Node) -> list[np.ndarray]:
    """The flat values of each node, from one graph. They must be contiguous."""
    call, handle = backend().call, backend().handle
    with ExitStack() as undo:
        context = call("ggml_init", InitParams(_CONTEXT_BYTES, None, True))
        undo.callback(call, "ggml_free", context)
        build, graph = _Builder(context), call("ggml_new_graph", context)
        outputs = [(tensor, _blank(tensor)) for tensor in map(build, nodes)]
        for tensor, _ in outputs:
            call("ggml_set_output", tensor)  # or a fusion may leave it out
            call("ggml_build_forward_expand", graph, tensor)
        if not (buffer := call("ggml_backend_alloc_ctx_tensors", context, handle)):
            raise kernelgate.Unsupported("ggml cannot allocate the tensors")
        undo.callback(call, "ggml_backend_buffer_free", buffer)
        for tensor, array in outputs + build.inputs:  # an output may be a view of an input
            call("ggml_backend_tensor_set", tensor, array, 0, array.nbytes)
        backend().use_threads_for(sum(array.nbytes for _, array in build.inputs))
        if call("ggml_backend_graph_compute", handle, graph, returns=c_int):
            raise RuntimeError("ggml did not compute the graph")
        for tensor, array in outputs:
            call("ggml_backend_tensor_get", tensor, array, 0, array.nbytes)
        return [array for _, array in outputs]


@np.errstate(over="ignore", invalid="ignore")
def fill(*outputs: tuple[np.ndarray, Node]) -> None:
    """Rounds each node's values into its array."""
    arrays, nodes = zip(*outputs, strict=True)
    for array, values in zip(arrays, compute(*nodes), strict=True):
        array[...] = values.reshape(array.shape)
