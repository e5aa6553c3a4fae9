"""The `kernel` decorator: what a function implements, and what it promises."""

import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Promises:
    """What a kernel says of itself. A promise is tested, and only a promise."""

    profile: str | None = None
    batch_invariant: bool = False
    deterministic: bool = True
    strided: bool | tuple[str, ...] = False
    unaligned: bool | tuple[str, ...] = False
    in_place: tuple[tuple[str, str], ...] = ()  # each output, with the input that it may overwrite
    only_in_place: tuple[tuple[str, str], ...] = ()  # with the input that it does overwrite

    @property
    def tensors(self) -> set[str]:
        """Every name that these promises mention."""
        groups = (self.strided, self.unaligned, *self.in_place, *self.only_in_place)
        return {name for group in groups if isinstance(group, tuple) for name in group}


@dataclass(frozen=True)
class Kernel:
    op: str
    function: Callable[..., Any]
    module: str
    arrays: str
    promises: Promises
    prepare: Callable[..., Mapping[str, Any]] | None
    scratch: Callable[..., int] | None
    external: bool = False  # it hands copies to a program, and takes every output as an argument
    takes: Callable[..., object] | None = None  # its domain
    plan: Callable[..., Mapping[str, Any]] | None = None


DECLARED: list[Kernel] = []


def kernel(
    op: str,
    *,
    arrays: str = "numpy",
    profile: str | None = None,
    batch_invariant: bool = False,
    deterministic: bool = True,
    strided: bool | Collection[str] = False,
    unaligned: bool | Collection[str] = False,
    in_place: Mapping[str, str] | None = None,
    only_in_place: Mapping[str, str] | None = None,
    prepare: Callable[..., Mapping[str, Any]] | None = None,
    plan: Callable[..., Mapping[str, Any]] | None = None,
    scratch: Callable[..., int] | None = None,
    takes: Callable[..., object] | None = None,
) -> Callable[[Function], Function]:
    """Declare a function as an implementation of `op`. The function itself is left as it is.

    Inputs and parameters bind by name. Return the output (a dict for several), or name it as an
    argument to get a guarded buffer to fill. Update state in place, or return its new value in the
    dict.

    arrays: the library whose arrays it takes and gives: "numpy", "torch", "cupy" or "jax".
    profile: the arithmetic that it promises; by default the operation's first.
    batch_invariant: a row's bits do not depend on the rest of its batch.
    deterministic: the same inputs give the same bits. False admits atomics.
    strided: only the last axis need be contiguous, in the tensors named. True names every output
        and every input with a batch axis.
    unaligned: these tensors may start at any element. Others start on a 16-byte boundary.
    in_place: outputs that may be the same buffer as an input, as in {"y": "x"}.
    only_in_place: outputs that the function always leaves in the buffer of an input. It need not
        name or return them. Cases in which the two differ in type or shape are skipped.
    prepare: called once a case, outside the timing, with the weights and parameters that it names.
        It returns a dict of arguments that replace or join them.
    plan: the same once a batch, with any inputs that it names. It may read lengths and page tables
        on the host, as it runs outside the timing and outside a graph.
    scratch: called with the arguments that it names, and returns a size in bytes. The function's
        `scratch` argument is then a uint8 buffer of that size, with arbitrary contents.
    takes: called with the tensors and parameters that it names, and says whether the kernel is for
        such a case. The others are skipped and counted apart, and do not fail --strict.
    """
    if not isinstance(op, str):
        raise TypeError('name the operation, as in @kernelgate.kernel("act")')
    for name, pairs in ("in_place", in_place), ("only_in_place", only_in_place):
        if not isinstance(pairs or {}, Mapping):
            raise TypeError(f'{name} pairs outputs with inputs, as in {name}={{"y": "x"}}')
    for name, given in {
        "prepare": prepare,
        "plan": plan,
        "scratch": scratch,
        "takes": takes,
    }.items():
        if not (given is None or callable(given)):
            raise TypeError(
                f"{name} is a function of the names that it needs: {name}=lambda x: ..."
            )
    module = sys._getframe(1).f_globals.get("__name__", "")
    may, must = (tuple((pairs or {}).items()) for pairs in (in_place, only_in_place))
    layouts = _names(strided), _names(unaligned), may, must
    promises = Promises(profile, batch_invariant, deterministic, *layouts)

    def declare(function: Function) -> Function:
        DECLARED.append(
            Kernel(op, function, module, arrays, promises, prepare, scratch, takes=takes, plan=plan)
        )
        return function

    return declare


def _names(tensors: bool | Collection[str]) -> bool | tuple[str, ...]:
    if isinstance(tensors, bool):
        return tensors
    return (tensors,) if isinstance(tensors, str) else tuple(tensors)
