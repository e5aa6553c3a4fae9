"""The generator. These names define an operation, or make a case from a user's own arrays."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .define.axes import index, offsets, state, tensor
    from .define.faults import changed
    from .define.marks import decoded, may_narrow, may_quantize, may_split, product
    from .define.operation import operation
    from .define.traced import either, erf, may_round
    from .sources.from_arrays import case_from, save

__all__ = [
    "case_from",
    "changed",
    "decoded",
    "either",
    "erf",
    "index",
    "may_narrow",
    "may_quantize",
    "may_round",
    "may_split",
    "offsets",
    "operation",
    "product",
    "save",
    "state",
    "tensor",
]


def __getattr__(name: str) -> Any:
    """On demand, since `gate --help` imports this package and must not wait for NumPy."""
    if name not in __all__:
        raise AttributeError(f"kernelgate.gen has no {name!r}; it has {', '.join(__all__)}")
    homes = [f".define.{m}" for m in ("axes", "operation", "traced", "faults", "marks")]
    modules = (import_module(home, __name__) for home in [*homes, ".sources.from_arrays"])
    return next(getattr(module, name) for module in modules if hasattr(module, name))
