"""Calls a kernel: binds its arguments by name, gives it buffers, and collects its outputs."""

import copy
import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any

from kernelgate.decorator import Kernel
from kernelgate.dtypes import U8
from kernelgate.judge import misfit
from kernelgate.run.arrays import Library
from kernelgate.run.buffers import FULL_ALIGNMENT, Buffer, Fault, Placement, fetch
from kernelgate.run.messages import Job, Outputs
from kernelgate.tiled import Layout

SCRATCH = "scratch"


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
            name: Buffer.holding(library, name, tiled, Placement())
            for name, tiled in job.inputs.items()
            if name not in job.batch
        }
        self.arguments = copy.deepcopy(dict(job.params))
        self.arguments |= {name: buffer.array for name, buffer in self.buffers.items()}
        self.prepared: Mapping[str, Any] = {}
        if kernel.prepare:
            named = _bind(kernel.prepare, self.arguments, job.defaults)
            library.synchronize()
            self.prepared = kernel.prepare(**named)
            library.synchronize()
            self.arguments |= self.prepared
            for name in named.keys() & self.buffers.keys():  # it may repack them in place
                self.buffers[name].content = self.buffers[name].read()

    def check_unchanged(self) -> None:
        for buffer in self.buffers.values():
            buffer.check_unchanged()


class Launch:
    """The batch inputs, outputs and scratch of a job, ready for any number of calls.

    placements: of the tensors that lie otherwise than usual. A weight named there is copied.
    in_place: the outputs that share a buffer with an input.
    """

    def __init__(
        self,
        kernel: Kernel,
        library: Library,
        job: Job,
        weights: Weights,
        placements: Mapping[str, Placement] = {},
        in_place: Mapping[str, str] = {},
    ) -> None:
        self._kernel, self._library, self._job, self._weights = kernel, library, job, weights
        placed = defaultdict(Placement, placements)
        contents = {name: tiled for name, tiled in job.inputs.items() if name in job.batch} | {
            name: buffer.content
            for name, buffer in weights.buffers.items()
            if name in placements and name not in weights.prepared
        }
        self.inputs = {n: Buffer.holding(library, n, c, placed[n]) for n, c in contents.items()}
        self.returned = [name for name in job.outputs if name not in parameters(kernel.function)]
        self.outputs = {
            name: Buffer.blank(library, name, layout, placed[name])
            for name, layout in job.outputs.items()
            if name not in self.returned and name not in in_place
        }
        self._arguments = {name: b.array for name, b in (self.inputs | self.outputs).items()}
        self._overwritten = {output: self.inputs.pop(name) for output, name in in_place.items()}
        self._arguments |= {name: buffer.array for name, buffer in self._overwritten.items()}
        self._scratch = None
        if kernel.scratch:
            named = _bind(kernel.scratch, weights.arguments | self._arguments, job.defaults)
            size = (int(kernel.scratch(**named)),)
            placement = replace(placed[SCRATCH], alignment=FULL_ALIGNMENT)
            self._scratch = Buffer.blank(library, SCRATCH, Layout(U8, size, size), placement)
            self._arguments[SCRATCH] = self._scratch.array

    def caller(self, weights: Weights | None = None) -> Callable[[], Any]:
        arguments = (weights or self._weights).arguments | self._arguments
        function = self._kernel.function
        return partial(function, **_bind(function, arguments, self._job.defaults))

    def poison(self, byte: int, *, scratch: bool = True) -> None:
        for buffer in self.outputs.values():
            buffer.poison(byte)
        if scratch and self._scratch:
            self._scratch.poison(byte)
        # The library's free pool may still hold the last right answer.
        freed = [self._library.empty(self._job.outputs[name].nbytes) for name in self.returned * 2]
        for block in freed:
            self._library.fill(block, byte)

    def call(self) -> Any:
        self._library.synchronize()  # the kernel may use a stream of its own
        return self.caller()()

    def run(self) -> Outputs:
        return self.collect(self.call())

    def collect(self, result: Any) -> Outputs:
        """The outputs on the host, given what the last call returned."""
        outputs = {
            name: fetch(self._library, data, self._job.outputs[name])
            for name, data in self._finish(result).items()
        }
        return outputs | {name: b.read() for name, b in (self.outputs | self._overwritten).items()}

    def collect_on_device(self, result: Any) -> dict[str, Any]:
        """The outputs as bytes or words, where they lie."""
        returned = self._finish(result)
        for buffer in self.outputs.values():
            buffer.check_canaries()
        return returned | {name: buffer.words() for name, buffer in self.outputs.items()}

    def check_inputs(self) -> None:
        for buffer in self.inputs.values():
            buffer.check_unchanged()

    def _finish(self, result: Any) -> dict[str, Any]:
        """Wait for the call, and give the bytes of the outputs that it returned."""
        self._library.synchronize()
        if self._scratch:
            self._scratch.check_canaries()
        if not isinstance(result, Mapping):
            result = dict.fromkeys(self.returned, result) if len(self.returned) == 1 else {}
        if not result.keys() >= set(self.returned):
            raise Fault(f"must return a dict with {' and '.join(self.returned)}")
        return {name: self._bytes_of(name, result[name]) for name in self.returned}

    def _bytes_of(self, name: str, array: Any) -> Any:
        layout = self._job.outputs[name]
        if (form := self._library.form(array, layout.dtype)) is None:
            kind = "None" if array is None else f"{type(array).__module__}.{type(array).__name__}"
            raise Fault(f"returned {kind} as {name}, want a {self._kernel.arrays} array")
        if problem := misfit(name, *form, layout):
            raise Fault(problem)
        return self._library.untyped(array)
