"""Calls a kernel: binds its arguments by name, gives it buffers, and collects its outputs."""

import copy
import inspect
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any, Self

from kernelgate.decorator import Kernel
from kernelgate.dtypes import U8
from kernelgate.errors import Unsupported
from kernelgate.judge import misfit
from kernelgate.tiled import Layout

from ..job import Job
from ..protocol import Outputs
from ..spelling import near_miss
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


def overwritten(kernel: Kernel, job: Job) -> dict[str, str]:
    """The outputs that always take the place of an input, each with that input. State does."""
    pairs = {name: name for name in job.outputs if name in job.inputs}
    for output, name in kernel.promises.only_in_place:
        if output in job.outputs:
            layout, tiled = job.outputs[output], job.inputs.get(name)
            if tiled is None or (tiled.tile.dtype, tiled.shape) != (layout.dtype, layout.shape):
                raise Unsupported(f"the kernel works in place, but {output} does not fit in {name}")
            pairs[output] = name
    return pairs


def filled(kernel: Kernel, job: Job) -> list[str]:
    """The outputs that the kernel takes as arguments, in buffers of their own."""
    taken = job.outputs if kernel.external else parameters(kernel.function)
    elsewhere = overwritten(kernel, job)
    return [name for name in job.outputs if name in taken and name not in elsewhere]


def returned(kernel: Kernel, job: Job) -> list[str]:
    """The outputs that the kernel must return."""
    others = {*filled(kernel, job), *overwritten(kernel, job), *job.optional}
    return [name for name in job.outputs if name not in others]


def scratch_buffer(library: Library, size: int, placement: Placement) -> Buffer:
    placement = replace(placement, alignment=FULL_ALIGNMENT)  # as cuBLAS wants of a workspace
    return Buffer.blank(library, SCRATCH, Layout(U8, (size,), (size,)), placement)


class Resident:
    """A job's weights, uploaded and prepared once. Only `watched` ones can be checked or copied."""

    def __init__(self, kernel: Kernel, library: Library, job: Job, watched: bool = True) -> None:
        self.buffers = {
            name: Buffer.holding(library, name, tiled, Placement())
            for name, tiled in job.inputs.items()
            if job.is_resident(name)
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
            repacked = prepare.keywords.keys() & self.buffers  # perhaps, and in place
            for name in repacked if watched else ():
                self.buffers[name].content = self.buffers[name].read()

    def check_unchanged(self) -> None:
        for buffer in self.buffers.values():
            buffer.check_unchanged()


class Launch:
    """The batch inputs, state, outputs and scratch of a job, ready for any number of calls.

    placements: of the tensors that lie otherwise than usual. A weight named there is copied.
    in_place: further outputs that share a buffer with an input.
    buffers: all of them, if they exist already. `caller` must then be given the scratch.
    """

    def __init__(
        self,
        kernel: Kernel,
        library: Library,
        job: Job,
        resident: Resident,
        placements: Mapping[str, Placement] = {},
        in_place: Mapping[str, str] = {},
        buffers: Mapping[str, Buffer] = {},
    ) -> None:
        self._kernel, self._library, self._job, self._resident = kernel, library, job, resident
        placed, shared = (
            defaultdict(Placement, placements),
            {**overwritten(kernel, job), **in_place},
        )
        contents = {n: tiled for n, tiled in job.inputs.items() if n not in resident.buffers} | {
            name: buffer.content
            for name, buffer in resident.buffers.items()
            if name in shared.values() or (name in placements and name not in resident.prepared)
        }
        self.inputs = {
            name: buffers.get(name) or Buffer.holding(library, name, content, placed[name])
            for name, content in contents.items()
        }
        self.returned = returned(kernel, job)
        self.outputs = {
            name: buffers.get(name) or Buffer.blank(library, name, job.outputs[name], placed[name])
            for name in filled(kernel, job)
            if name not in in_place
        }
        if library.IMMUTABLE and self.outputs:
            name = next(iter(self.outputs))
            raise Fault(f"{kernel.arrays} arrays cannot be filled: return {name}, do not take it")
        self._buffers = self.inputs | self.outputs
        self.updated = {output: self.inputs.pop(name) for output, name in shared.items()}
        self._buffers |= self.updated
        self._is_spent = False
        self.gave_back = False  # whether the last call returned any output
        self.seconds = 0.0  # that the last call took on the host
        self._scratch = None
        self._planned: Mapping[str, Any] = {}
        if kernel.plan:
            library.synchronize()
            self._planned = bound(kernel.plan, self._arguments(resident), job)()
        if kernel.scratch and not buffers:
            self._scratch = scratch_buffer(library, self.scratch_bytes(), placed[SCRATCH])
            self._buffers[SCRATCH] = self._scratch

    def _arguments(self, resident: Resident) -> dict[str, Any]:
        arrays = {name: buffer.array for name, buffer in self._buffers.items()}
        return {**resident.arguments, **arrays, **self._planned}

    @property
    def written(self) -> dict[str, Buffer]:
        """The buffers that a call may change."""
        return self.outputs | self.updated | ({SCRATCH: self._scratch} if self._scratch else {})

    def writing_to(self, others: Mapping[str, Buffer]) -> Self:
        """The same launch, with other buffers for all of `written`."""
        swaps = {buffer: others[name] for name, buffer in self.written.items()}
        launch = copy.copy(self)
        launch.outputs, launch.updated, launch._buffers = (
            {name: swaps.get(buffer, buffer) for name, buffer in own.items()}
            for own in (self.outputs, self.updated, self._buffers)
        )
        launch._scratch = others.get(SCRATCH)
        return launch

    def scratch_bytes(self) -> int:
        assert self._kernel.scratch
        return int(bound(self._kernel.scratch, self._arguments(self._resident), self._job)())

    def caller(self, resident: Resident | None = None, scratch: Any = None) -> Callable[[], Any]:
        arguments = self._arguments(resident or self._resident)
        if scratch is not None:
            arguments[SCRATCH] = scratch
        return bound(self._kernel.function, arguments, self._job)

    def poison(self, byte: int, *, scratch: bool = True) -> None:
        for buffer in self.outputs.values():
            buffer.poison(byte)
        if scratch and self._scratch:
            self._scratch.poison(byte)
        self.poison_pool(byte)

    def poison_pool(self, byte: int) -> None:
        """The library's free pool may still hold the last right answer."""
        names = [*self.returned, *self._unnamed_optional] * 2
        freed = [self._library.empty(self._job.outputs[name].nbytes) for name in names]
        for block in freed:
            self._library.fill(block, byte)
        if self._library.IMMUTABLE:  # its blocks are on the host, and the pool is not
            freed = [self._library.typed(block, U8) for block in freed]
            self._library.synchronize()

    @property
    def _unnamed_optional(self) -> list[str]:
        job = self._job
        return [name for name in job.optional if name in job.outputs and name not in self._buffers]

    def restore(self) -> None:
        """Put back the state, and whatever else a call overwrites."""
        for buffer in self.updated.values():
            buffer.hold(buffer.content)

    def call(self) -> Any:
        if self._is_spent:
            self.restore()
        self._is_spent = True
        self._library.synchronize()  # the kernel may use a stream of its own
        caller, start = self.caller(), time.perf_counter()
        result = caller()
        self.seconds = time.perf_counter() - start
        return result

    def run(self) -> Outputs:
        return self.collect(self.call())

    def collect(self, result: Any) -> Outputs:
        """The outputs on the host, given what the last call returned."""
        outputs = {
            name: fetch(self._library, data, self._job.outputs[name])
            for name, data in self._finish(result).items()
        }
        return {name: b.read() for name, b in (self.outputs | self.updated).items()} | outputs

    def collect_on_device(self, result: Any) -> dict[str, Any]:
        """The outputs' bytes, where they lie."""
        outputs, buffers = self._finish(result), self.outputs | self.updated
        for buffer in buffers.values():
            buffer.check_canaries()
        return {name: buffer.data for name, buffer in buffers.items()} | outputs

    def check_inputs(self) -> None:
        for buffer in self.inputs.values():
            buffer.check_unchanged()

    def given_back(self, result: Any) -> dict[str, Any]:
        """The outputs among what a call returned. Raises Fault if one is missing."""
        job = self._job
        states = [name for name in job.outputs if name in job.inputs]
        needed = [*self.returned, *(states if self._library.IMMUTABLE else ())]
        if not isinstance(result, Mapping):
            values = result if isinstance(result, tuple) else (result,)
            is_the_state = not needed and states == list(job.outputs) and self._fit(states, values)
            is_one = len(needed) == 1 and not (values is result and len(job.outputs) > 1)
            result = (
                dict(zip(states, values, strict=True))
                if is_the_state
                else {needed[0]: result}
                if is_one
                else {}
            )
        if not result.keys() >= set(needed):
            raise Fault(f"must return a dict with {' and '.join(needed)}")
        for stray in map(str, result.keys() - job.outputs.keys()):
            for name in {*states, *self._unnamed_optional} - result.keys():
                if name.lower() in stray.lower().split("_") or near_miss(stray, [name]):
                    raise Fault(f"returned {stray}, which is no output; did you mean {name}?")
        offered = [
            name for name in (*states, *self._unnamed_optional) if result.get(name) is not None
        ]
        return {name: result[name] for name in (*needed, *offered)}

    def _fit(self, names: list[str], arrays: tuple[Any, ...]) -> bool:
        def fits(name: str, array: Any) -> bool:
            layout = self._job.outputs[name]
            form = self._library.form(array, layout.dtype)
            return form is not None and not misfit(name, *form, layout)

        return len(names) == len(arrays) and all(map(fits, names, arrays))

    def _finish(self, result: Any) -> dict[str, Any]:
        """Wait for the call, and give the bytes of the outputs that it returned."""
        self._library.synchronize()
        if self._scratch:
            self._scratch.check_canaries()
        self.gave_back = bool(arrays := self.given_back(result))
        return {name: self._bytes_of(name, array) for name, array in arrays.items()}

    def _bytes_of(self, name: str, array: Any) -> Any:
        layout = self._job.outputs[name]
        if (form := self._library.form(array, layout.dtype)) is None:
            kind = "None" if array is None else f"{type(array).__module__}.{type(array).__name__}"
            raise Fault(f"returned {kind} as {name}, want a {self._kernel.arrays} array")
        if problem := misfit(name, *form, layout):
            raise Fault(problem)
        return self._library.untyped(array) if layout.nbytes else self._library.empty(0)
