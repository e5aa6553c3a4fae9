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
from kernelgate.tiled import Layout

from ..job import Job
from ..protocol import Outputs
from .arrays import Library
from .buffers import FULL_ALIGNMENT, Buffer, Fault, Placement, fetch

SCRATCH = "scratch"


@cache
def parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(function).parameters


@cache
def required(function: Callable[..., Any]) -> tuple[str, ...]:
    return tuple(
        name
        for name, parameter in parameters(function).items()
        if parameter.default is inspect.Parameter.empty
        and parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
    )


@cache
def takes_any_name(function: Callable[..., Any]) -> bool:
    return any(one.kind is one.VAR_KEYWORD for one in parameters(function).values())


def bound(function: Callable[..., Any], arguments: Mapping[str, Any], job: Job) -> partial[Any]:
    """The function, with those of the arguments that it names."""
    named = arguments if takes_any_name(function) else parameters(function)
    taken = {name: value for name, value in arguments.items() if name in named}
    for name in required(function):
        if name in taken:
            continue
        if name not in job.defaults:
            names = ", ".join(dict.fromkeys([*arguments, *job.defaults]))
            raise Fault(f"the kernel needs {name!r}, but there are only {names}")
        taken[name] = job.defaults[name]
    return partial(function, **taken)


def returned(kernel: Kernel, job: Job) -> list[str]:
    """The outputs that the kernel does not take as arguments."""
    taken = job.outputs if kernel.external else parameters(kernel.function)
    return [name for name in job.outputs if name not in taken]


def scratch_buffer(library: Library, size: int, placement: Placement) -> Buffer:
    placement = replace(placement, alignment=FULL_ALIGNMENT)  # as cuBLAS wants of a workspace
    return Buffer.blank(library, SCRATCH, Layout(U8, (size,), (size,)), placement)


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
            prepare = bound(kernel.prepare, self.arguments, job)
            library.synchronize()
            self.prepared = prepare()
            library.synchronize()
            self.arguments |= self.prepared
            for name in prepare.keywords.keys() & self.buffers:  # it may repack them in place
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
        self.returned = returned(kernel, job)
        self.outputs = {
            name: Buffer.blank(library, name, layout, placed[name])
            for name, layout in job.outputs.items()
            if name not in self.returned and name not in in_place
        }
        if library.IMMUTABLE and self.outputs:
            name = next(iter(self.outputs))
            raise Fault(f"{kernel.arrays} arrays cannot be filled: return {name}, do not take it")
        self._buffers = self.inputs | self.outputs
        self._overwritten = {output: self.inputs.pop(name) for output, name in in_place.items()}
        self._buffers |= self._overwritten
        self._scratch = None
        if kernel.scratch:
            size = int(bound(kernel.scratch, self._arguments(weights), job)())
            self._scratch = scratch_buffer(library, size, placed[SCRATCH])
            self._buffers[SCRATCH] = self._scratch

    def _arguments(self, weights: Weights) -> dict[str, Any]:
        return weights.arguments | {name: buffer.array for name, buffer in self._buffers.items()}

    def caller(self, weights: Weights | None = None) -> Callable[[], Any]:
        return bound(self._kernel.function, self._arguments(weights or self._weights), self._job)

    def poison(self, byte: int, *, scratch: bool = True) -> None:
        for buffer in self.outputs.values():
            buffer.poison(byte)
        if scratch and self._scratch:
            self._scratch.poison(byte)
        # The library's free pool may still hold the last right answer.
        freed = [self._library.empty(self._job.outputs[name].nbytes) for name in self.returned * 2]
        for block in freed:
            self._library.fill(block, byte)
        if self._library.IMMUTABLE:  # its blocks are on the host, and the pool is not
            freed = [self._library.typed(block, U8) for block in freed]
            self._library.synchronize()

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
        """The outputs' bytes, where they lie."""
        outputs = self._finish(result)
        for buffer in self.outputs.values():
            buffer.check_canaries()
        return outputs | {name: buffer.data for name, buffer in self.outputs.items()}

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
