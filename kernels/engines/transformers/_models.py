"""Finds a function or class in a model's own file."""

from importlib.util import find_spec
from typing import Any

from . import TRANSFORMERS


def of_model(model: str, name: str) -> Any:
    return TRANSFORMERS.find(f"models.{model}.modeling_{model}:{name}")


def holding(module: Any, **tensors: Any) -> Any:
    """The module, with these in the place of its parameters and buffers."""
    TRANSFORMERS.require_names(type(module).__name__, module.state_dict(), tensors)
    module.requires_grad_(False).load_state_dict(tensors, strict=False, assign=True)
    return module


def has_model(model: str) -> bool:
    return find_spec(f"transformers.models.{model}") is not None
