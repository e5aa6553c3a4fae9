"""Reaches into an engine, so that one that is missing or has changed is never a wrong kernel."""

import importlib.metadata
import importlib.util
import inspect
import pkgutil
import re
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import FrameType, ModuleType, SimpleNamespace
from typing import Any

import kernelgate

# What Python and PyTorch say of a call that does not fit, in its arguments or in its results.
_MISFIT = re.compile(
    r"unexpected keyword argument|multiple values for argument|missing \d+ required"
    r"|takes .* arguments? (but|\()|invalid combination of arguments"
    r"|incompatible function arguments|\(\): argument '"
    r"|values to unpack|cannot unpack|Declaration: |Overloaded torch operator"
)


@dataclass(frozen=True)
class Engine:
    package: str
    requirement: str  # a version that the adapter has run on, as pip takes it
    installer: str = "pip install"

    def check_installed(self) -> None:
        """Imports nothing, so that this is said before what the machine lacks."""
        if not importlib.util.find_spec(self.package):
            raise self._refusal(f"{self.package} is not installed")

    def find(self, name: str = "") -> Any:
        """`module:attribute` within the package, or the package itself."""
        path = f"{self.package}.{name}".replace(".:", ":").rstrip(".")
        module, _, attribute = path.partition(":")
        try:
            return pkgutil.resolve_name(f"{module}:{attribute}")
        except Exception as error:  # a binary that does not load raises OSError, or anything
            raise self._refusal(f"cannot import {path}: {error}") from error

    def call(self, entry: str | Callable[..., Any], /, *arguments: Any, **named: Any) -> Any:
        """Call an entry point, which may be given as a name for `find`."""
        return (self.find(entry) if isinstance(entry, str) else entry)(*arguments, **named)

    def refuse_if_changed(self, error: BaseException) -> None:
        """The runner shows it each error of a kernel. One from within the engine stays a fault."""
        lacks_name = isinstance(getattr(error, "obj", None), ModuleType | SimpleNamespace)
        misfits = isinstance(error, AttributeError) or _MISFIT.search(str(error))
        said = f"{type(error).__name__}: {error}".splitlines()[0]
        if misfits and _is_at_entry(error):
            raise self.changed(said) from error
        if isinstance(error, ImportError) or lacks_name:
            raise self._refusal(f"{self.package} asks for what is not there: {said}") from error

    def require_names(self, owner: str, own: Iterable[str], names: Iterable[str]) -> None:
        """For names that would be ignored in silence if they had changed."""
        if lost := sorted({*names} - {*own}):
            raise self.changed(f"{owner} has no {lost[0]!r}")

    def changed(self, how: str) -> kernelgate.GateError:
        return self._refusal(f"an entry point of {self.package} has changed: {how}")

    def notes(self) -> list[str]:
        own = getattr(self.find(), "__version__", None)
        return [f"engine: {self.package} {own or importlib.metadata.version(self.package)}"]

    def _refusal(self, problem: str) -> kernelgate.GateError:
        return kernelgate.GateError(f"{problem}; {self.installer} '{self.requirement}'")


def is_an_adapters(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").startswith(f"{__package__}.")


def _is_at_entry(error: BaseException) -> bool:
    """Whether it came from an adapter's own line, or from wrappers that only pass a call on."""
    frames = reversed([frame for frame, _ in traceback.walk_tb(error.__traceback__)])
    for frame in frames:
        if is_an_adapters(frame):
            return True
        if not frame.f_code.co_flags & inspect.CO_VARARGS:
            break
    return False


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
