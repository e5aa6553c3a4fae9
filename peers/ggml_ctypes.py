"""What the adapters of ggml's back ends share: calling its C interface."""

from ctypes import CDLL, Structure, c_bool, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType

import kernelgate


class InitParams(Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


class Ggml:
    """A library of ggml. Symbols are also looked up in what it links to, such as libggml-base."""

    def __init__(self, path: Path, advice: str) -> None:
        if not path.exists():
            raise kernelgate.GateError(f"no {path.name} in {path.parent}; {advice}")
        self._library = CDLL(str(path))

    def __call__(self, name: str, *arguments: Any) -> c_void_p:
        """Arrays become pointers, and ints int64. The result is read as a pointer."""
        function = self._library[name]
        function.restype = c_void_p
        arguments = tuple(a.ctypes if isinstance(a, np.ndarray) else a for a in arguments)
        return c_void_p(function(*(c_int64(a) if isinstance(a, int) else a for a in arguments)))

    def product(self, context: c_void_p, w: Any, x: Any, qtype: str) -> tuple[c_void_p, ...]:
        """The graph of y = x @ w.T, and its tensors w, x and y, which hold no values yet."""
        weights, columns = (
            self("ggml_new_tensor_2d", context, _type_id(name), x.shape[1], len(array))
            for array, name in ((w, qtype), (x, "f32"))
        )
        result = self("ggml_mul_mat", context, weights, columns)
        graph = self("ggml_new_graph", context)
        self("ggml_build_forward_expand", graph, result)
        return graph, weights, columns, result


def _type_id(qtype: str) -> c_int:
    return c_int(GGMLQuantizationType[qtype.upper()])
