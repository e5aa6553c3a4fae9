"""Lets Triton's interpreter stand in for a GPU, under TRITON_INTERPRET=1.

It supplies what engines ask of a GPU, mends where the interpreter departs from the compiler, and
skips the launches that it would get wrong. No kernel is changed.
"""

import math
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np

import kernelgate

from ._devices import TORCH, is_interpreted
from ._engine import Engine, is_an_adapters, require

_TRITON = Engine("triton", "triton>=3.8")
_MOST_PROGRAMS = 512  # each takes milliseconds
_FEW_ELEMENTS = 1 << 12
_WRONG_IN_BF16 = "Triton's interpreter is wrong in bf16"


def interpreter_notes() -> list[str]:
    if not is_interpreted():
        return []
    return [f"the interpreter of Triton {_TRITON.find(':__version__')} stands in for a GPU"]


def ready_interpreter(*binaries: str) -> None:
    """Call it before the engine is imported. `binaries` are the CUDA modules that it imports."""
    if not is_interpreted():
        return
    np.seterr(all="ignore")  # a GPU does not warn of overflow
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # else vLLM disables a Triton that has no driver
    sys.modules.update({name: ModuleType(name) for name in binaries})
    torch, properties = TORCH.find(), SimpleNamespace(warp_size=32, multi_processor_count=1)
    torch.cuda.get_device_properties = lambda *_: properties
    torch.cuda.current_device, torch.cuda.device = lambda: 0, nullcontext
    torch.library.wrap_triton = lambda kernel: kernel
    _TRITON.find("runtime.autotuner:Autotuner").run = _first_configuration
    interpreter = _TRITON.find("runtime.interpreter")
    interpreter._implicit_cvt = partial(_passed, interpreter._implicit_cvt)
    builder = interpreter.interpreter_builder
    builder.set_grid_dim = partial(_launched, builder.set_grid_dim)
    builder.create_splat = partial(_spread, builder.create_splat)
    libdevice = _TRITON.find("language.extra.libdevice")  # NVIDIA's, which it cannot call
    libdevice.rsqrt = lambda x: _tensor(np.asarray(1 / np.sqrt(x.handle.data)), x.type)
    libdevice.tanh = lambda x: _tensor(np.tanh(x.handle.data), x.type)


def _passed(convert: Callable[[Any], Any], value: Any) -> Any:
    """An argument of a kernel. It truncates to bf16, and adds the bits of bf16 as integers."""
    if _is_bf16(value):
        require(not any(map(_is_bf16, _case())), _WRONG_IN_BF16)
        raise kernelgate.GateError(
            f"the engine launches bf16 for a case that has none, and {_WRONG_IN_BF16}; use a GPU"
        )
    if isinstance(value, float):  # it would leave that a Python number
        return _tensor(np.array([value], np.float32), _TRITON.find("language:float32"))
    return convert(value)


def _is_bf16(value: Any) -> bool:
    """A tensor, or the name of an output's type."""
    return str(getattr(value, "dtype", value)) in ("torch.bfloat16", "bf16")


def _launched(set_grid: Callable[..., None], *sizes: int) -> None:
    if math.prod(sizes) > _MOST_PROGRAMS:
        shapes = [value.shape for value in _case() if hasattr(value, "shape")]
        is_small = all(
            math.prod(shape[:-1]) <= _MOST_PROGRAMS and math.prod(shape) <= _FEW_ELEMENTS
            for shape in shapes
        )
        require(is_small, f"over {_MOST_PROGRAMS} programs are too slow in Triton's interpreter")
    set_grid(*sizes)


def _case() -> list[Any]:
    """What the adapter's kernel was given. A skip must follow from that: an engine's own fault
    may be a launch in bf16, or too large a grid."""
    *_, outermost = (frame for frame, _ in traceback.walk_stack(None) if is_an_adapters(frame))
    return list(outermost.f_locals.values())


def compiled_range(*limits: Any) -> Iterator[Any]:
    """A kernel's loop counts in tensors, and the interpreter's in Python's numbers."""
    int32 = _TRITON.find("language:int32")
    return (_tensor(np.array([i], np.int32), int32) for i in range(*limits))


def _spread(splat: Callable[..., Any], kind: Any, scalar: Any) -> Any:
    """It would give the result of a comparison the type of the operands."""
    if scalar.data.dtype == bool:
        scalar = type(scalar)(scalar.data, _TRITON.find("language:int1"))
    return splat(kind, scalar)


def _first_configuration(tuner: Any, *arguments: Any, **named: Any) -> Any:
    return tuner.fn.run(*arguments, **named, **tuner.configs[0].all_kwargs())


def _tensor(values: np.ndarray, kind: Any) -> Any:
    handle = _TRITON.call("runtime.interpreter:TensorHandle", values, kind.scalar)
    return _TRITON.call("language:tensor", handle, kind)
