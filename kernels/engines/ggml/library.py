"""ggml's C interface: its libraries, and a back end."""

import os
import re
import sys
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

import kernelgate

from .._engine import require

_ADVICE = "set GGML_LIB_DIR to the folder with a llama.cpp build's shared libraries"
_LOADING_ADVICE = "install what it links to, or add that to LD_LIBRARY_PATH"
_DEVICE_ADVICE = {"vulkan": ", or set GGML_VK_VISIBLE_DEVICES=0 for one that is no GPU"}
_SUFFIX = {"darwin": "dylib", "win32": "dll"}.get(sys.platform, "so")
_REGISTERED_AS = {"vulkan": "vk", "hip": "cuda", "musa": "cuda"}
_SMALL_BYTES, _MOST_THREADS = 1 << 20, 8


class InitParams(Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


class Library:
    """Symbols are also looked up in what it links to, such as libggml-base."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._library = CDLL(str(path))
        except OSError as error:
            raise kernelgate.GateError(
                f"cannot load {path.name}: {error}; {_LOADING_ADVICE}"
            ) from error

    def has(self, name: str) -> bool:
        return hasattr(self._library, name)

    def first(self, *names: str) -> str:
        """The name that this version has for a function."""
        for name in names:
            if self.has(name):
                return name
        raise kernelgate.GateError(f"{self.path} has no {names[0]}; use llama.cpp b9222 or later")

    def __call__(self, name: str, *arguments: Any, returns: Any = c_void_p) -> Any:
        """Arrays become pointers, ints int64, and floats float32."""
        function = self._library[self.first(name)]
        function.restype = returns
        result = function(*map(_to_c, arguments))
        return c_void_p(result) if returns is c_void_p else result

    def score(self) -> int:
        """How well one of several builds of a back end suits this host. At 0 it cannot run."""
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
        self.math_profile = "fast" if name == "cuda" else "f32"  # it is built with -use_fast_math
        self.call = call = _open(name, folder)
        registered_as = f"ggml_backend_{_REGISTERED_AS.get(name, name)}_reg"
        registry = call(call.first(registered_as, "ggml_backend_init"))
        if not (registry and call("ggml_backend_reg_dev_count", registry)):
            advice = f"install its driver{_DEVICE_ADVICE.get(name, '')}"
            raise kernelgate.GateError(f"ggml's {name} back end finds no device; {advice}")
        device = call("ggml_backend_reg_dev_get", registry, 0)
        self.handle = call("ggml_backend_dev_init", device, None)
        self._set_threads = call(
            "ggml_backend_reg_get_proc_address", registry, b"ggml_backend_set_n_threads"
        ).value
        version = call("ggml_version", returns=c_char_p).decode()
        self.version = tuple(map(int, re.findall(r"\d+", version)))
        named = call("ggml_backend_dev_description", device, returns=c_char_p).decode()
        self.description = f"ggml {version}, {call.path.name}, on {named.strip()}"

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
    builds = map(Library, sorted(folder.glob(f"libggml-{name}-*.{_SUFFIX}")))
    if suited := [build for build in builds if build.score()]:
        return max(suited, key=Library.score)
    raise kernelgate.GateError(
        f"no {path.name} in {folder}, nor a variant for this host; {_ADVICE}"
    )


_CHOSEN: list[Backend] = []


def choose(name: str) -> Backend:
    folder = Path(os.environ.get("GGML_LIB_DIR", Path(sys.prefix, "ggml", "lib")))
    _CHOSEN[:] = [Backend(name, folder.absolute())]
    return backend()


def backend() -> Backend:
    return _CHOSEN[0]


def has(symbol: str) -> bool:
    """For `takes`: what came after llama.cpp b9222."""
    return require(backend().call.has(symbol), f"this build has no {symbol}; use ggml 1.0 or later")
