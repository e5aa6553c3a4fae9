"""ggml's C interface: its libraries, a back end, and graphs of operations on it."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import (
    CDLL,
    CFUNCTYPE,
    Structure,
    c_bool,
    c_char_p,
    c_float,
    c_int,
    c_int64,
    c_size_t,
    c_void_p,
)
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

import kernelgate

_ADVICE = "set GGML_LIB_DIR to the folder with a llama.cpp build's shared libraries"
_SUFFIX = {"darwin": "dylib", "win32": "dll"}.get(sys.platform, "so")
_REGISTERED_AS = {"vulkan": "vk", "hip": "cuda", "musa": "cuda"}
_TYPES = {"float32": "f32", "float16": "f16", "bfloat16": "bf16", "int32": "i32"}
_CONTEXT_BYTES = 1 << 18  # for the records of one graph and its tensors, without their values
_SMALL_BYTES, _MOST_THREADS = 1 << 20, 8
_PREC_F32 = 10


class InitParams(Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


class Library:
    """Symbols are also looked up in what it links to, such as libggml-base."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._library = CDLL(str(path))
        except OSError as error:
            raise kernelgate.GateError(f"cannot load {path.name}: {error}") from error

    def first(self, *names: str) -> str:
        """The name that this version has for a function."""
        for name in names:
            if hasattr(self._library, name):
                return name
        raise kernelgate.GateError(f"{self.path} has no {names[0]}; use llama.cpp b9222 or later")

    def __call__(self, name: str, *arguments: Any, returns: Any = c_void_p) -> Any:
        """Arrays become pointers, ints int64, and floats float32."""
        function = self._library[self.first(name)]
        function.restype = returns
        result = function(*map(_to_c, arguments))
        return c_void_p(result) if returns is c_void_p else result

    def score(self) -> int:
        """How well one of several builds of a back end suits this host."""
        return self("ggml_backend_score", returns=c_int)


def _to_c(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.ctypes
    if isinstance(value, float):
        return c_float(value)
    return c_int64(value) if isinstance(value, int) else value


class Backend:
    """The first device of a back end's library."""

    def __init__(self, name: str, folder: Path) -> None:
        self.name = name
        self.call = call = _open(name, folder)
        registered_as = f"ggml_backend_{_REGISTERED_AS.get(name, name)}_reg"
        registry = call(call.first(registered_as, "ggml_backend_init"))
        if not (registry and call("ggml_backend_reg_dev_count", registry)):
            raise kernelgate.GateError(f"ggml's {name} back end finds no device")
        device = call("ggml_backend_reg_dev_get", registry, 0)
        self.handle = call("ggml_backend_dev_init", device, None)
        self._set_threads = call(
            "ggml_backend_reg_get_proc_address", registry, b"ggml_backend_set_n_threads"
        ).value
        self.version = call("ggml_version", returns=c_char_p).decode()
        named = call("ggml_backend_dev_description", device, returns=c_char_p).decode()
        self.description = f"ggml {self.version}, {call.path.name}, on {named.strip()}"

    def use_threads_for(self, nbytes: int) -> None:
        """On small tensors they would mostly wait for each other."""
        if self._set_threads:
            threads = min(os.cpu_count() or 1, _MOST_THREADS) if nbytes > _SMALL_BYTES else 1
            CFUNCTYPE(None, c_void_p, c_int)(self._set_threads)(self.handle, threads)


def _open(name: str, folder: Path) -> Library:
    """A release has several builds of the CPU back end, as libggml-cpu-haswell.so."""
    path = folder / f"libggml-{name}.{_SUFFIX}"
    if path.exists():
        return Library(path)
    if builds := sorted(folder.glob(f"libggml-{name}-*.{_SUFFIX}")):
        return max(map(Library, builds), key=Library.score)
    raise kernelgate.GateError(f"no {path.name} in {folder}; {_ADVICE}")


_CHOSEN: list[Backend] = []


def choose(name: str) -> Backend:
    folder = Path(os.environ.get("GGML_LIB_DIR", Path(sys.prefix, "ggml", "lib")))
    _CHOSEN[:] = [Backend(name, folder.absolute())]
    return backend()


def backend() -> Backend:
    return _CHOSEN[0]


class Graph:
    """Operations on arrays of the host. ggml lists a tensor's axes in the opposite order."""

    def __init__(self, on: Backend, context: c_void_p) -> None:
        self._backend, self._call, self._context = on, on.call, context
        self._inputs: list[tuple[c_void_p, np.ndarray]] = []

    def op(self, name: str, *arguments: Any) -> c_void_p:
        result = self._call(f"ggml_{name}", self._context, *arguments)
        if not self._call("ggml_backend_supports_op", self._backend.handle, result, returns=c_bool):
            raise kernelgate.Unsupported(f"ggml's {self._backend.name} back end declines {name}")
        return result

    def tensor(self, array: np.ndarray, qtype: str | None = None) -> c_void_p:
        """With `qtype`, the last axis holds the bytes of its blocks."""
        kind = GGMLQuantizationType[(qtype or _TYPES[array.dtype.name]).upper()]
        values, block_bytes = GGML_QUANT_SIZES[kind]
        width = array.shape[-1] * array.itemsize // block_bytes * values
        sizes = np.array([width, *array.shape[-2::-1]], np.int64)
        tensor = self._call("ggml_new_tensor", self._context, int(kind), len(sizes), sizes)
        self._inputs.append((tensor, np.ascontiguousarray(array)))
        return tensor

    def sum_in_float32(self, result: c_void_p, older_name: str) -> None:
        self._call(self._call.first("ggml_prec_set_acc", older_name), result, _PREC_F32)

    def compute(self, result: c_void_p, shape: tuple[int, ...]) -> np.ndarray:
        """The float32 values of `result`."""
        call, handle = self._call, self._backend.handle
        nodes = call("ggml_new_graph", self._context)
        call("ggml_build_forward_expand", nodes, result)
        if not (buffer := call("ggml_backend_alloc_ctx_tensors", self._context, handle)):
            raise kernelgate.Unsupported("ggml cannot allocate the tensors")
        try:
            out = np.full(shape, np.nan, np.float32)  # so that what is not written shows
            for tensor, array in *self._inputs, (result, out):
                call("ggml_backend_tensor_set", tensor, array, 0, array.nbytes)
            self._backend.use_threads_for(sum(array.nbytes for _, array in self._inputs))
            if call("ggml_backend_graph_compute", handle, nodes, returns=c_int):
                raise RuntimeError("ggml did not compute the graph")
            call("ggml_backend_tensor_get", result, out, 0, out.nbytes)
            return out
        finally:
            call("ggml_backend_buffer_free", buffer)


@contextmanager
def new_graph() -> Iterator[Graph]:
    call = backend().call
    context = call("ggml_init", InitParams(_CONTEXT_BYTES, None, True))
    try:
        yield Graph(backend(), context)
    finally:
        call("ggml_free", context)
