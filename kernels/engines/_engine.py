"""Reaches into an engine, so that one that is missing or has changed is never a wrong kernel."""

import inspect
import pkgutil
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import kernelgate

_signature = cache(inspect.signature)


@dataclass(frozen=True)
class Engine:
    package: str
    requirement: str  # a version that the adapter has run on, as pip takes it

    def find(self, name: str = "") -> Any:
        """`module:attribute` within the package, or the package itself."""
        path = f"{self.package}.{name}".replace(".:", ":").rstrip(".")
        try:
            return pkgutil.resolve_name(path)
        except (ImportError, AttributeError) as error:
            raise self._refusal(f"cannot import {path}: {error}") from error

    def call(self, entry: str | Callable[..., Any], /, *arguments: Any, **named: Any) -> Any:
        """Call an entry point, which may be given as a name for `find`."""
        function = self.find(entry) if isinstance(entry, str) else entry
        try:
            _accepts(function, arguments, named)
        except TypeError as error:
            raise self._refusal(f"{function.__qualname__} has changed: {error}") from error
        return function(*arguments, **named)

    def notes(self) -> list[str]:
        return [f"engine: {self.package} {self.find(':__version__')}"]

    def _refusal(self, problem: str) -> kernelgate.GateError:
        return kernelgate.GateError(f"{problem}; pip install '{self.requirement}'")


def _accepts(function: Any, arguments: tuple[Any, ...], named: Any) -> None:
    if inspect.ismethod(function):  # a cache of bound methods would keep their objects alive
        function, arguments = function.__func__, (None, *arguments)
    _signature(function).bind(*arguments, **named)


def require(condition: object, reason: str) -> bool:
    """For `takes`: a case that breaks the condition is outside the kernel's domain."""
    if not condition:
        raise kernelgate.Unsupported(reason)
    return True


class OnReading(Mapping[str, Any]):
    """Outputs that take the contract's type or base when the gate reads them, outside a timing."""

    def __init__(self, **conversions: Callable[[], Any]) -> None:
        self._conversions = conversions

    def __getitem__(self, name: str) -> Any:
        return self._conversions[name]()

    def __iter__(self) -> Iterator[str]:
        return iter(self._conversions)

    def __len__(self) -> int:
        return len(self._conversions)
