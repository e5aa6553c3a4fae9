"""Calls a kernel: binds its arguments by name, gives it buffers, and collects its outputs."""

import copy
import inspect
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from kernelgate.decorator import Kernel
from kernelgate.dtypes import U8
from kernelgate.judge import misfit
from kernelgate.run.arrays import Library
from kernelgate.run.buffers import Buffer, fetch
from kernelgate.run.messages import Job, Outputs
from kernelgate.tiled import Layout, Tiled


class Fault(Exception):
    """The kernel broke its contract, whatever its values. The arguments are the lines to print."""


@cache
def parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(function).parameters


def _bind(
    function: Callable[..., Any], arguments: Mapping[str, Any], defaults: Mapping[str, Any]
) -> dict[str, Any]:
    named = parameters(function)
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in named.values())
    demanded = {
        name: default
        for name, default in defaults.items()
        if name in named and named[name].default is inspect.Parameter.empty
    }
    return demanded | {name: v for name, v in arguments.items() if takes_any or name in named}


class Weights:
    """A job's inputs that have no batch axis, uploaded and prepared once."""

    def __init__(self, kernel: Kernel, library: Library, job: Job) -> None:
        self.buffers = {
            name: Buffer.holding(library, tiled)
            for name, tiled in job.inputs.items()
            if name not in job.batch
        }
        self.arguments = copy.deepcopy(dict(job.params))
        self.arguments |= {name: buffer.array for name, buffer in self.buffers.items()}
        if kernel.prepare:
            self.arguments |= kernel.prepare(**_bind(kernel.prepare, self.arguments, job.defaults))


class Launch:
    """The batch inputs, outputs and scratch of a job, ready for any number of calls."""

    def __init__(self, kernel: Kernel, library: Library, job: Job, weights: Weights) -> None:
        self._kernel, self._library, self._job = kernel, library, job
        self.inputs = {
            name: Buffer.holding(library, tiled)
            for name, tiled in job.inputs.items()
            if name in job.batch
        }
        self.outputs = {
            name: Buffer(library, layout)
            for name, layout in job.outputs.items()
            if name in parameters(kernel.function)
        }
        self.returned = [name for name in job.outputs if name not in self.outputs]
        self._arguments = {name: b.array for name, b in (self.inputs | self.outputs).items()}
        self.scratch = {}
        if kernel.scratch:
            named = _bind(kernel.scratch, weights.arguments | self._arguments, job.defaults)
            size = (int(kernel.scratch(**named)),)
            self.scratch["scratch"] = Buffer(library, Layout(U8, size, size))
            self._arguments["scratch"] = self.scratch["scratch"].array

    def caller(self, weights: Weights) -> Callable[[], Any]:
        function, arguments = self._kernel.function, weights.arguments | self._arguments
        named = _bind(function, arguments, self._job.defaults)
        return lambda: function(**named)

    def poison(self, byte: int, *, scratch: bool = True) -> None:
        for buffer in (self.outputs | self.scratch if scratch else self.outputs).values():
            buffer.poison(byte)
        # The library's free pool may still hold the last right answer.
        freed = [self._library.empty(self._job.outputs[name].nbytes) for name in self.returned * 2]
        for block in freed:
            block[:] = byte

    def run(self, weights: Weights) -> Outputs:
        self._library.synchronize()  # the kernel may use a stream of its own
        return self.collect(self.caller(weights)())

    def collect(self, result: Any) -> Outputs:
        """The outputs, given what the last call returned."""
        self._library.synchronize()
        if not isinstance(result, Mapping):
            result = dict.fromkeys(self.returned, result) if len(self.returned) == 1 else {}
        if not result.keys() >= set(self.returned):
            raise Fault(f"must return a dict with {' and '.join(self.returned)}")
        returned = {name: self._fetch_returned(name, result[name]) for name in self.returned}
        return returned | {name: buffer.fetch() for name, buffer in self.outputs.items()}

    def _fetch_returned(self, name: str, array: Any) -> Tiled:
        layout = self._job.outputs[name]
        if (form := self._library.form(array, layout.dtype)) is None:
            kind = "None" if array is None else f"{type(array).__module__}.{type(array).__name__}"
            raise Fault(f"returned {kind} as {name}, want a {self._kernel.arrays} array")
        if problem := misfit(name, *form, layout):
            raise Fault(problem)
        return fetch(self._library, self._library.untyped(array), layout)
